"""Models that tell how they were scheduled, and a client that lines their requests up."""

import contextlib
import json
import os
import uuid
from pathlib import Path

from support import eventually
from support.serving import DECOUPLED, ECHO, add_model, echoed, tensor

PORTS = """
backend: "python"
input { name: "gate" data_type: TYPE_STRING dims: [1] }
input { name: "data" data_type: TYPE_UINT8 dims: [-1] optional: true }
output { name: "text" data_type: TYPE_STRING dims: [1] }
"""

# A request with a gate holds up its batch until that file exists.
WITNESS = """
def initialize(self, args):
    self.instance, self.batches = args["model_instance_name"], []

def execute(self, requests):
    batch = [self.describe(request) for request in requests]
    self.batches.append(batch)
    for request in requests:
        if gate := pb.get_input_tensor_by_name(request, "gate").as_numpy().item().decode():
            pathlib.Path(gate + ".pid").write_text(str(os.getpid()))
            wait_for(gate)
    seen = {"instance": self.instance, "batch": batch, "batches": self.batches}
    return [text(json.dumps(seen | it)) for it in batch]

def describe(self, request):
    arrays = {it.name(): it.as_numpy() for it in request.inputs() if it.name() != "gate"}
    inputs = {name: f"{it.dtype} {it.tolist()}" for name, it in arrays.items()}
    return {
        "id": request.request_id(), "sequence": request.correlation_id(), "flags": request.flags()
    } | inputs
"""

# Spoils its input in each round, and runs as many rounds as the input's first byte says. With 255
# it never stops, but makes the gate's file once it sees that its client has left.
ITERATING = """
def initialize(self, args):
    self.streams = pb.using_decoupled_model_transaction_policy(json.loads(args["model_config"]))
    self.rounds = {}

def execute(self, requests):
    responses = [self.round(request) for request in requests]
    return None if self.streams else responses

def round(self, request):
    data = pb.get_input_tensor_by_name(request, "data").as_numpy()
    rounds = self.rounds.setdefault(request.correlation_id(), [])
    rounds.append([request.flags(), int(data.flat[0])])
    if request.is_cancelled():
        open(pb.get_input_tensor_by_name(request, "gate").as_numpy().item(), "w").close()
    data[...] = 0
    if self.streams:
        request.get_response_sender().send(text(json.dumps(rounds[-1])))
    if len(rounds) < rounds[0][1] or rounds[0][1] == 255:
        return request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
    del self.rounds[request.correlation_id()]
    if self.streams:
        request.get_response_sender().send(flags=FINAL)
    return text(json.dumps(rounds))
"""

CONTROLS = """control_input [
  { name: "START" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] } },
  { name: "END" control { kind: CONTROL_SEQUENCE_END int32_false_true: [5, 6] } },
  { name: "READY" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] } },
  { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }
]"""
LONG_IDLE = "max_sequence_idle_microseconds: 600000000"
ITERATIVE = "sequence_batching { iterative_sequence: true }"
WARM_UP = """max_batch_size: 2 model_warmup [
  { name: "zeroes" batch_size: 2 count: 2
    inputs { key: "gate" value { data_type: TYPE_STRING dims: [1] zero_data: true } }
    inputs { key: "data" value { data_type: TYPE_UINT8 dims: [3] zero_data: true } } },
  { name: "file" batch_size: 1
    inputs { key: "gate" value { data_type: TYPE_STRING dims: [1] random_data: true } }
    inputs { key: "data" value { data_type: TYPE_UINT8 dims: [2] input_data_file: "raw" } } }
]"""
WITNESSES = {
    "direct": f"max_batch_size: 3 sequence_batching {{ {LONG_IDLE} {CONTROLS} direct {{}} }}",
    "oldest": f"""max_batch_size: 2
        sequence_batching {{ {LONG_IDLE} {CONTROLS} oldest {{ max_candidate_sequences: 4 }} }}""",
    "named": f"""instance_group {{ count: 2 }}
        sequence_batching {{ {LONG_IDLE} {CONTROLS.replace("UINT64", "STRING")} }}""",
    "forgetful": "sequence_batching { max_sequence_idle_microseconds: 50000 }",
    "ranked": """max_batch_size: 1 dynamic_batching {
        priority_levels: 4 default_priority_level: 2
        priority_queue_policy [
          { key: 3 value { timeout_action: DELAY allow_timeout_override: true
                           default_timeout_microseconds: 600000000 } },
          { key: 4 value { max_queue_size: 1 } }
        ]
        default_queue_policy { default_timeout_microseconds: 600000000
                               allow_timeout_override: true }
    }""",
    "ordered": "instance_group { count: 2 } dynamic_batching { preserve_ordering: true }",
    "warm": WARM_UP,
}
SCORES = """backend: "python"
input { name: "FP32" data_type: TYPE_FP32 dims: [-1] optional: true }
output { name: "out_FP32" data_type: TYPE_FP32 dims: [-1] label_filename: "labels.txt" }
""" + "".join(echoed(it, it, [-1], "optional: true") for it in ("INT8", "BYTES", "UINT8"))
SCORING = f"""platform: "ensemble" max_batch_size: 4 {echoed("FP32", "FP32", [-1])}
ensemble_scheduling {{ step {{
  model_name: "batched_scores" model_version: -1
  input_map {{ key: "FP32" value: "FP32" }} output_map {{ key: "out_FP32" value: "out_FP32" }}
}} }}"""


def add_scheduling_models(repository):
    for name, settings in WITNESSES.items():
        add_model(repository, name, PORTS + settings, WITNESS)
    (repository / "warm/warmup").mkdir()
    (repository / "warm/warmup/raw").write_bytes(b"\7\11")
    ragged = PORTS.replace("optional", "allow_ragged_batch: true optional")
    add_model(repository, "ragged", ragged + "max_batch_size: 4 dynamic_batching {}", WITNESS)
    add_model(repository, "again", PORTS + ITERATIVE, ITERATING)
    add_model(repository, "tokens", PORTS + ITERATIVE + DECOUPLED, ITERATING)
    add_model(repository, "script")
    for name, more in (("scores", ""), ("batched_scores", "max_batch_size: 4")):
        folder = add_model(repository, name, SCORES + more, ECHO)
        (folder / "labels.txt").write_text("cat\nsea lion\n\ndog\n")
    add_model(repository, "scoring", SCORING)


class Line:
    """Requests to one model, each on a connection of its own."""

    def __init__(self, server, model, folder):
        self.server, self.model, self.folder = server, model, folder
        self.batch = [1] * bool(server.ask(f"{model}/config")[1]["max_batch_size"])

    def send(self, id="", gate="", data=None, start=False, end=False, **parameters):
        inputs = [tensor("gate", "BYTES", [*self.batch, 1], [str(gate)])]
        if data is not None:
            inputs.append(tensor("data", "UINT8", [*self.batch, len(data)], data))
        parameters |= {"sequence_start": start, "sequence_end": end}
        body = {"id": id, "inputs": inputs, "parameters": parameters}
        return self.server.send(f"/v2/models/{self.model}/infer", body)

    def ask(self, *arguments, **options):
        return answer(self.send(*arguments, **options))

    def pending(self):
        return self.server.count("nv_inference_pending_request_count", model=self.model)

    def queue(self, *arguments, **options):
        """Returns once the request waits in the server."""
        before, connection = self.pending(), self.send(*arguments, **options)
        eventually(lambda: self.pending() > before)
        return connection

    @contextlib.contextmanager
    def held(self, *arguments, **options):
        """Keeps an instance busy. Gives the request's connection, with the worker's `pid`."""
        gate = self.folder / uuid.uuid4().hex
        connection, note = self.send(*arguments, gate=gate, **options), Path(f"{gate}.pid")
        try:
            eventually(lambda: note.exists() and note.read_text())
            connection.pid = int(note.read_text())
            yield connection
        finally:
            gate.touch()


def answer(connection):
    """What the model saw, or the status and the error."""
    with contextlib.closing(connection):
        response = connection.getresponse()
        body = json.load(response)
    if response.status != 200:
        return response.status, body["error"]
    return json.loads(body["outputs"][0]["data"][0])


def fails(outcome, status, phrase):
    assert outcome[0] == status and phrase in outcome[1], outcome
    return True


@contextlib.contextmanager
def shared_file(contents):
    """A file of shared memory, with its `key`."""
    key = f"/tensorferry-test-{uuid.uuid4().hex}"
    with open(f"/dev/shm{key}", "w+b", buffering=0) as file:
        try:
            file.write(contents)
            file.key, file.contents = key, Path(file.name).read_bytes
            yield file
        finally:
            os.unlink(file.name)


def in_region(region, size, offset=0):
    return {
        "parameters": {
            "shared_memory_region": region,
            "shared_memory_byte_size": size,
            "shared_memory_offset": offset,
        }
    }


def register(server, name, key, size, offset=0):
    body = {"key": key, "offset": offset, "byte_size": size}
    return server.ask(f"/v2/systemsharedmemory/region/{name}/register", body)
