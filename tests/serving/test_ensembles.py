"""Ensembles."""

import time

import numpy as np
import pytest
from support import MIB, TIMEOUT, eventually
from support.pipelines import add_ensemble, add_ensembles, add_step, ensemble
from support.serving import DECOUPLED, Endpoint, tensor

import tensorferry as ferry

WIDE = MIB // 4

# Each of two steps with this code ends only once the other has begun.
MEET = """
folder = json.loads(request.parameters())["folder"]
open(f"{folder}/%s", "w")
while not (os.path.exists(f"{folder}/%s") or request.is_cancelled()):
    time.sleep(0.005)
if request.is_cancelled():
    open(f"{folder}/cancelled", "w")
return [out(y=x)]
"""
FLOOD = """
sender = request.get_response_sender()
while not sender.is_cancelled():
    sender.send(out(y=x))
sender.send(flags=FINAL)
"""
# Holds up the request whose first element is 0 until a file exists.
DAWDLE = """
if x[0] == 0:
    wait_for(json.loads(request.parameters())["gate"])
return [out(y=x)]
"""
# Answers with all that its sequence has been given.
RECALL = """
self.seen = ([] if request.flags() & 1 else self.seen) + x.tolist()
request.get_response_sender().send(out(y=np.int32(self.seen)), FINAL)
"""
STATEFUL = ["recall", "recall_stream", "recall_nested"]
SEND = "request.get_response_sender().send(out(y=x), FINAL)"
SEQUENCES = "sequence_batching { max_sequence_idle_microseconds: 600000000 }\n"
BROKEN = {
    "missing_step": (["absent x=x -> y=y"], "the step's model 'absent' is not available"),
    "cycle": (["add a=x b=c -> y=y", "bump x=y -> y=c"], "a cycle keeps these steps"),
    "itself": (["itself x=x -> y=y"], "circular dependency"),
    "unwritten": (["bump x=nothing -> y=y"], "tensor 'nothing' is not written"),
    "no_output": (["bump x=x -> y=other"], "tensor 'y' is not written"),
    "unmapped": (["add b=x -> y=y"], "input 'a' in model 'add' is not mapped"),
    "wrong_input": (["bump x=x q=x -> y=y"], "non-existing input 'q'"),
    "wrong_output": (["bump x=x -> q=y"], "non-existing output 'q'"),
    "two_writers": (["bump x=x -> y=y", "check x=x -> y=y"], "written by both"),
    "unused": (["bump x=x -> y=y", "check x=x -> y=z"], "step 'check' is unused"),
    "wrong_shape": (["square x=x -> y=y"], "inconsistent shape"),
    "two_streams": (
        ["spread x=x -> y=a", "flood x=x -> y=b", "add a=a b=b -> y=y"],
        "different decoupled models",
    ),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    add_ensembles(folder := tmp_path_factory.mktemp("ensembles"))
    add_step(folder, "left", MEET % ("left", "right"))
    add_step(folder, "right", MEET % ("right", "left"))
    add_step(folder, "flood", FLOOD, more=DECOUPLED)
    add_step(folder, "square", "return [out(y=x.T)]", dims="[-1, -1]")
    add_step(folder, "batched", "return [out(y=x[:, ::-1])]", more="max_batch_size: 4")
    announce = (MEET % ("left", "right")).replace("return [out(y=x)]", SEND)
    add_step(folder, "left_stream", announce, more=DECOUPLED)
    add_step(folder, "dawdle", DAWDLE, more="instance_group { count: 2 }")
    add_step(folder, "recall", RECALL, more=SEQUENCES)
    add_step(folder, "recall_stream", RECALL, more=SEQUENCES + DECOUPLED)
    add_ensemble(folder, "recall_nested", "recall x=x -> y=y")
    for name in STATEFUL:
        steps = "dawdle x=x -> y=a", "check x=a -> y=b", f"{name} x=b -> y=y"
        add_ensemble(folder, f"late_{name}", *steps)
    beside = "left_stream x=x -> y=l", "right x=x -> y=r", "add a=l b=r -> y=y"
    add_ensemble(folder, "both_streamed", *beside)
    add_ensemble(folder, "both", "left x=x -> y=l", "right x=x -> y=r", "add a=l b=r -> y=y")
    add_ensemble(folder, "doomed", "left x=x -> y=l", "check x=w -> y=r", "add a=l b=r -> y=y",
                 inputs="x w")  # fmt: skip
    add_ensemble(folder, "flooded", "flood x=x -> y=a", "chain x=a -> y=y")
    add_ensemble(folder, "flooded_twice", "flood x=x -> y=a", "flood x=a -> y=y")
    add_ensemble(folder, "twice", "spread x=x -> y=a", "spread x=a -> y=y")
    add_ensemble(folder, "rebatched", "batched x=x -> y=a", "bump x=a -> y=y")
    add_ensemble(folder, "wrong_type", "bump x=x -> y=y", datatype="FP32")
    add_ensemble(folder, "wrong_batch", "batched x=x -> y=y", more="max_batch_size: 8")
    add_ensemble(folder, "warmed", "bump x=x -> y=y", more='model_warmup { name: "sample" }')
    for name, (steps, _) in BROKEN.items():
        add_ensemble(folder, name, *steps)
    (folder / "bare").mkdir()
    (folder / "bare/config.pbtxt").write_text(ensemble("bump x=x -> y=y"))
    settings = {"arena_size": 256 * MIB, "stream_buffer_size": MIB, "exit_on_error": False}
    with ferry.Server(folder, http_port=0, metrics_port=0, **settings) as server:
        yield server


@pytest.fixture
def http(server):
    return Endpoint(server.http_address, None, server.metrics_address)


@pytest.fixture(autouse=True)
def everything_is_freed(server):
    yield
    eventually(lambda: server.arena.stats().live_bytes == 0)


def ints(*values):
    return np.array(values, "i4")


def run(server, model, inputs, **options):
    outputs = server.infer(model, inputs, **options).wait(TIMEOUT)
    return {name: array.tolist() for name, array in outputs.items()}


def test_an_ensemble_is_a_model_to_its_clients(http):
    status, answer = http.ask("chain/infer", {"inputs": [tensor("x", "INT32", [2], [1, 5])]})
    assert (status, answer["model_name"], answer["outputs"][0]["data"]) == (200, "chain", [4, 8])
    assert http.ask("chain")[1]["platform"] == "ensemble"
    assert http.ask("streamed/config")[1]["model_transaction_policy"] == {"decoupled": True}
    assert http.is_ready("chain")
    assert http.is_ready("bare")
    assert http.count("nv_inference_request_success", model="chain") >= 1


def test_no_byte_is_copied_between_steps(server):
    x = ferry.share(np.zeros(4 * WIDE, "i4"), arena=server.arena)
    before = server.arena.stats().copied_bytes
    assert set(run(server, "chain", {"x": x})["y"]) == {3}
    assert server.arena.stats().copied_bytes == before


@pytest.mark.parametrize("length", [1, WIDE])
def test_a_step_that_writes_its_input_disturbs_no_other_reader(server, length):
    x = np.full(length, 10, "i4")
    assert set(run(server, "diamond", {"x": x})["y"]) == {11 + 13}
    assert {name: set(it) for name, it in run(server, "fork", {"x": x}).items()} == {
        "y": {11},
        "z": {10},
    }


@pytest.mark.parametrize("model", ["both", "both_streamed"])
def test_branches_run_side_by_side(server, model, tmp_path):
    responses = server.stream(model, {"x": ints(2)}, parameters={"folder": str(tmp_path)})
    assert [it["y"].tolist() for it in responses] == [[4]]


@pytest.mark.parametrize("step", STATEFUL)
def test_a_sequence_reaches_its_step_in_order_whatever_came_before(server, http, step, tmp_path):
    def send(value, **flags):
        parameters = {"sequence_id": 7, "gate": str(tmp_path / "gate"), **flags}
        return server.stream(f"late_{step}", {"x": ints(value)}, parameters=parameters)

    checked = http.count("nv_inference_exec_count", model="check")
    first, held, refused = send(5, sequence_start=True), send(0), send(-1)
    last = send(6, sequence_end=True)
    eventually(lambda: http.count("nv_inference_exec_count", model="check") == checked + 3)
    (tmp_path / "gate").touch()
    with pytest.raises(ferry.Error, match="negative"):
        next(refused)
    assert [next(it)["y"].tolist() for it in (first, held, last)] == [[5], [5, 0], [5, 0, 6]]


def test_only_the_steps_that_lead_to_the_outputs_asked_for_run(server):
    assert run(server, "fork", {"x": ints(-5)}, outputs=["y"]) == {"y": [-4]}


def test_an_optional_input_stays_absent_for_its_step(server):
    assert run(server, "optional", {"x": ints(1)}) == {"y": [1]}
    assert run(server, "optional", {"x": ints(1), "w": ints(2)}) == {"y": [3]}


def test_a_step_that_batches_takes_a_tensor_as_a_batch_of_one(server):
    x = np.arange(WIDE, dtype="i4")
    assert run(server, "rebatched", {"x": x}) == {"y": (x[::-1] + 1).tolist()}


def test_a_failing_step_fails_its_own_request_only(server):
    answers = [server.infer("fork", {"x": np.full(WIDE, it, "i4")}) for it in (1, -1, 2)]
    with pytest.raises(ferry.Error, match="in ensemble 'fork', negative") as caught:
        answers[1].wait(TIMEOUT)
    assert caught.value.code == "INVALID_ARG"
    assert [it.wait(TIMEOUT)["z"][0] for it in answers[::2]] == [1, 2]
    answers.clear()


def test_a_failure_or_the_clients_leaving_cancels_the_running_steps(server, tmp_path):
    options = {"parameters": {"folder": str(tmp_path)}}
    answer = server.infer("doomed", {"x": np.zeros(WIDE, "i4"), "w": ints(1)}, **options)
    eventually((tmp_path / "left").exists)
    answer.cancel()
    eventually((tmp_path / "cancelled").exists)
    with pytest.raises(ferry.Error, match="negative"):
        run(server, "doomed", {"x": np.zeros(WIDE, "i4"), "w": ints(-1)}, **options)


def test_responses_stream_through_later_steps_in_order(server):
    responses = server.stream("streamed", {"x": np.arange(300, dtype="i4"), "w": ints(9)})
    assert [it["y"][0] for it in responses] == list(range(10, 310))
    assert list(server.stream("streamed", {"x": ints(), "w": ints(9)})) == []


def test_a_stream_ends_at_its_first_failure(server):
    responses = server.stream("streamed", {"x": ints(1, -1, 2), "w": ints(0)})
    assert next(responses)["y"] == 2
    with pytest.raises(ferry.Error, match="negative"):
        next(responses)
    assert list(responses) == []


def test_one_instance_can_stream_to_itself(server):
    x = np.arange(5000, dtype="i4")
    assert [it["y"][0] for it in server.stream("twice", {"x": x})] == x.tolist()


def test_such_a_stream_is_read_only_so_far_ahead(server):
    with server.stream("flooded_twice", {"x": np.zeros(WIDE, "i4")}):
        eventually(lambda: server.arena.stats().live_bytes >= 16 * MIB)
        time.sleep(0.3)
        assert 16 * MIB <= server.arena.stats().live_bytes <= 40 * MIB


def test_a_slow_client_slows_the_first_step(server):
    with server.stream("flooded", {"x": np.zeros(WIDE, "i4")}) as responses:
        for _ in range(300):
            assert next(responses)["y"][-1] == 3
            assert server.arena.stats().live_bytes <= 24 * MIB


def test_a_mistake_is_reported_at_load_with_its_line(http):
    reasons = {it["name"]: it.get("reason") for it in http.ask("/v2/repository/index", b"")[1]}
    causes = {name: cause for name, (_, cause) in BROKEN.items()}
    causes |= {"wrong_type": "inconsistent data type", "wrong_batch": "maximum batch size 4"}
    causes["warmed"] = "model_warmup can not be specified"
    assert {name for name, reason in reasons.items() if reason} == causes.keys()
    for name, cause in causes.items():
        assert cause in reasons[name]
    assert "missing_step/config.pbtxt:6:" in reasons["missing_step"]
