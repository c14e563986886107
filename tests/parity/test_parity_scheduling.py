"""Scheduling, shared memory and classification, on us and on the real tritonserver."""

import contextlib
import shutil

import grpc
import pytest
from google.protobuf.json_format import MessageToDict
from parity_support import answers, both_serving, same
from support.scheduling import Line, add_scheduling_models, answer, in_region, register, shared_file
from support.serving import events, tensor
from tritonclient.grpc import service_pb2
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    add_scheduling_models(models := tmp_path_factory.mktemp("scheduling") / "models")
    for unused in ("ordered", "ragged", "script"):
        shutil.rmtree(models / unused)
    with both_serving("scheduling", models, ours_too=["--allow-client-shm"]) as servers:
        yield servers


@pytest.fixture
def on_both(both, tmp_path):
    return lambda model, observe: same(both, lambda it: observe(Line(it, model, tmp_path)))


def refusal(outcome, phrase):
    status, error = outcome
    assert phrase in str(error)
    return status


@pytest.mark.parametrize("model", ["direct", "oldest", "again", "ranked", "warm", "scores"])
def test_configs(both, model):
    fields = ("sequence_batching", "dynamic_batching", "model_warmup")
    same(both, lambda it: list(map(it.ask(f"{model}/config")[1].get, fields)))


@pytest.mark.parametrize("model", ["direct", "oldest"])
def test_control_inputs(on_both, model):
    steps = ({"start": True}, {}, {"start": True}, {"end": True}, {"start": True, "end": True})
    on_both(model, lambda line: [line.ask(sequence_id=7, **it)["batch"] for it in steps])


def test_the_slots_of_direct_sequences(on_both):
    def slots(line):
        steps = [(1, "start"), (2, "start"), (3, "start"), (2, "end"), (4, "start")]
        steps += [(3, "end"), (4, "end"), (1, "end")]
        batches = [line.ask(sequence_id=id, **{flag: True})["batch"] for id, flag in steps]
        return [[(it["sequence"], it["READY"], it["START"]) for it in batch] for batch in batches]

    on_both("direct", slots)


def test_requests_outside_a_sequence(on_both):
    on_both("direct", lambda it: refusal(it.ask(start=True), "non-zero or non-empty correlation"))
    on_both("oldest", lambda it: refusal(it.ask(sequence_id=99), "must specify the START flag"))


def test_an_idle_sequence_is_forgotten(on_both):
    def forgotten(line):
        line.ask(sequence_id=1, start=True)
        line.ask(sequence_id=2, start=True, end=True)
        return refusal(line.ask(sequence_id=1), "must specify the START flag")

    on_both("forgetful", forgotten)


def test_rescheduling(both, on_both):
    on_both("again", lambda line: line.ask(data=[3]))

    def streamed(server):
        connection = server.send("/v2/models/tokens/generate_stream", {"gate": "", "data": 3})
        with contextlib.closing(connection):
            return list(events(connection.getresponse()))

    same(both, streamed)


def test_priorities_and_limits(on_both):
    def order(line):
        with line.held() as busy:
            # Triton takes the next batch out of its queue ahead of time.
            waiting = [line.queue("first", priority=1)]
            waiting += [line.queue(str(it), priority=it) for it in (4, 9, 3, 1, 0)]
            full = refusal(line.ask(priority=4), "Exceeds maximum queue size")
            late = line.send(timeout=1)
        batches = max((answer(it)["batches"] for it in (busy, *waiting)), key=len)
        return full, refusal(answer(late), "timeout expired"), [it[0]["id"] for it in batches]

    on_both("ranked", order)


def test_warm_up(on_both):
    on_both("warm", lambda it: [[it["data"] for it in batch] for batch in it.ask()["batches"][:-1]])


@pytest.mark.parametrize(
    ("model", "datatype", "shape", "data"),
    [
        ("scores", "FP32", [5], [0.1, 3, -2, 1e10, 2.5]),
        ("scores", "INT8", [2], [-1, 3]),
        ("batched_scores", "FP32", [2, 4], [1, 2, 3, 4, 8, 7, 6, 5]),
        ("scoring", "FP32", [1, 4], [1, 2, 3, 4]),
    ],
)
def test_classification(both, model, datatype, shape, data):
    outputs = [{"name": f"out_{datatype}", "parameters": {"classification": 3}}]
    body = {"inputs": [tensor(datatype, datatype, shape, data)], "outputs": outputs}
    same(both, lambda it: it.ask(f"{model}/infer", body)[1]["outputs"])


@pytest.fixture
def file(both):
    with shared_file(bytes(range(16))) as file:
        assert same(both, lambda it: register(it, "r", file.key, 12)) == [200, None]
        yield file
        same(both, lambda it: it.ask("/v2/systemsharedmemory/unregister", b""))


def echo(source, target):
    return {
        "inputs": [{"name": "UINT8", "datatype": "UINT8", "shape": [4], **in_region(*source)}],
        "outputs": [{"name": "out_UINT8", **in_region(*target)}],
    }


def test_shared_memory(both, file):
    def through(server):
        file.seek(0)
        file.write(bytes(range(16)))
        return server.ask("scores/infer", echo(("r", 4, 1), ("r", 5, 7))), file.contents()

    same(both, through)
    for path in ("status", "region/r/status"):
        same(both, lambda it, path=path: it.ask(f"/v2/systemsharedmemory/{path}"))


def test_shared_memory_over_grpc(both, file):
    request = service_pb2.ModelInferRequest(model_name="scores")
    for port in (
        request.inputs.add(name="UINT8", datatype="UINT8", shape=[4]),
        request.outputs.add(name="out_UINT8"),
    ):
        port.parameters["shared_memory_region"].string_param = "r"
        port.parameters["shared_memory_byte_size"].int64_param = 4

    def through(server):
        with grpc.insecure_channel(server.grpc) as channel:
            stub = GRPCInferenceServiceStub(channel)
            status = stub.SystemSharedMemoryStatus(service_pb2.SystemSharedMemoryStatusRequest())
            return MessageToDict(status), MessageToDict(stub.ModelInfer(request))

    same(both, through)


@pytest.mark.parametrize(
    ("path", "body", "phrase"),
    [
        ("scores/infer", echo(("s", 4), ("r", 4)), "Unable to find shared memory region: 's'"),
        ("scores/infer", echo(("r", 4), ("s", 4)), "Unable to find shared memory region: 's'"),
        ("scores/infer", echo(("r", 4, 12), ("r", 4)), "Invalid offset for shared memory region"),
        ("scores/infer", echo(("r", 4, 9), ("r", 4)), "Invalid offset + byte size for shared"),
        ("scores/infer", echo(("r", 3), ("r", 4)), "input byte size mismatch"),
        ("/v2/systemsharedmemory/region/s/status", None, "Unable to find system shared memory"),
    ],
)
def test_wrong_ranges(both, file, path, body, phrase):
    same(both, lambda it: refusal(it.ask(path, body), phrase))


def test_where_we_differ_on_purpose(both, file, tmp_path):
    found = answers(both, lambda it: it.ask("scores/infer", echo(("r", 4), ("r", 3))))
    assert [refusal(it, "should be at least 4 bytes to hold") for it in found] == [400, 500]
    assert answers(both, lambda it: register(it, "s", file.key, 4, offset=4)[0]) == [200, 500]
    request = {"sequence_id": "é", "start": True, "end": True}
    ours, theirs = answers(both, lambda it: Line(it, "named", tmp_path).ask(**request))
    assert ours["sequence"] == "é" and refusal(theirs, "number of string elements") == 400


def test_wrong_regions(both, file):
    same(both, lambda it: refusal(register(it, "r", file.key, 4), "already in manager"))
    for key, size, phrase in [
        (file.key, 17, "Invalid shared memory region"),
        (file.key + "-absent", 4, "Unable to open"),
    ]:
        found = answers(both, lambda it, key=key, size=size: register(it, "s", key, size))
        assert [refusal(it, phrase) for it in found] == [400, 500]
