"""Models that load at their first request, and unload when they are idle or must make room."""

import itertools
import queue
import time

import numpy as np
import pytest
import tritonclient.grpc as grpcclient
from support import MIB, TIMEOUT, eventually
from support.frameworks import at_once
from support.serving import (
    ECHO,
    SCRIPTED,
    SCRIPTED_CONFIG,
    add_model,
    control,
    echoed,
    script,
    tensor,
)

import tensorferry as ferry

ON_DEMAND = "--model-control-mode=on-demand"
PID = "os.getpid()"
HEAVY = SCRIPTED.replace("self.args = args", "self.weights = np.ones(100 << 20, 'u1')")
BYTE = {"inputs": [tensor("a", "UINT8", [1], [7])]}


def loaded(server):
    index = server.ask("/v2/repository/index", b"")[1]
    return {it["name"] for it in index if it.get("state") == "READY"}


def add_chain(repository, name, step):
    config = f"""platform: "ensemble" {echoed("a", "UINT8", [-1])} ensemble_scheduling {{ step {{
        model_name: "{step}" model_version: -1
        input_map {{ key: "a" value: "a" }} output_map {{ key: "out_a" value: "out_a" }} }} }}"""
    add_model(repository, name, config, versions=[1])


def test_a_thousand_models_cost_no_process_until_one_is_asked_for(repository, serve):
    for number in range(1000):
        add_model(repository, f"m{number}")
    server = serve(ON_DEMAND)
    assert server.is_ready() and server.is_ready("m7") and not server.is_ready("absent")
    assert not server.is_ready("m7/versions/2") and server.children() == []
    assert len(set(at_once(lambda _: server.evaluate(PID, "m7"), *range(16)))) == 1
    assert loaded(server) == {"m7"} and server.log.count("successfully loaded") == 1
    assert server.ask("m8")[1]["name"] == "m8"
    assert "'absent' is not found" in server.ask("absent/infer", script(""))[1]["error"]
    assert "version 2 is not found" in server.ask("m7/versions/2/infer", script(""))[1]["error"]


def test_no_request_is_lost_while_its_model_comes_and_goes(repository, serve):
    add_model(repository, "script")
    server, pids = serve(ON_DEMAND, "--model-idle-secs=0"), set()

    def ask(seed):
        for pause in np.random.default_rng(seed).random(1000):
            pids.add(server.evaluate(PID))
            if len(pids) >= 5:
                return True
            time.sleep(pause / 10)

    assert at_once(ask, 1, 2, 3) == [True] * 3
    eventually(lambda: server.children() == [])


def test_a_model_is_not_idle_during_a_request_or_a_sequence(repository, serve):
    add_model(repository, "script")
    sequences = "sequence_batching { max_sequence_idle_microseconds: 60000000 }"
    add_model(repository, "stateful", SCRIPTED_CONFIG + sequences)
    server = serve(ON_DEMAND, "--model-idle-secs=0.1", "--model-memory-limit=1")
    pid = server.evaluate(PID, "stateful", parameters={"sequence_id": 1, "sequence_start": True})
    assert server.run("time.sleep(1.5); return [text(pb.is_model_ready('script'))]") == "True"
    eventually(lambda: loaded(server) == {"stateful"})
    assert server.log.count("unloading") == 1
    assert (
        server.evaluate(PID, "stateful", parameters={"sequence_id": 1, "sequence_end": True}) == pid
    )
    eventually(lambda: not loaded(server))


def test_the_model_least_recently_used_makes_room(repository, serve):
    for name in "abc":
        add_model(repository, name, code=HEAVY)
    server = serve(ON_DEMAND, f"--model-memory-limit={300 * MIB}")
    for name in "abac":
        server.evaluate(PID, name)
    assert loaded(server) == {"a", "c"}
    # Its size is known by now, so room is made before it loads.
    server.evaluate(PID, "b")
    log = server.log
    assert loaded(server) == {"b", "c"} and log.index("unloading 'a'") < log.rindex("loaded 'b'")


def test_models_that_do_not_fit_together_take_turns(repository, serve):
    for name in "ab":
        add_model(repository, name, code=HEAVY)
    server = serve(ON_DEMAND, f"--model-memory-limit={150 * MIB}")
    ask = lambda name: [server.evaluate("1", name) for _ in range(8)]  # noqa: E731
    assert at_once(ask, *"abab") == [[1] * 8] * 4
    eventually(lambda: len(loaded(server)) == 1)


def test_ensembles_and_calls_load_what_they_need(repository, serve):
    add_model(repository, "script")
    add_model(repository, "echo", echoed("a", "UINT8", [-1]), ECHO)
    add_chain(repository, "inner", "echo")
    add_chain(repository, "outer", "inner")
    server = serve(ON_DEMAND, "--model-idle-secs=0", "--model-memory-limit=1")
    assert server.ask("outer/infer", BYTE)[1]["outputs"][0]["data"] == [7]
    eventually(lambda: not loaded(server))
    code = """
    inputs = [pb.Tensor("a", np.array([9], "u1"))]
    call = pb.InferenceRequest(model_name="outer", inputs=inputs, requested_output_names=[])
    return [text(call.exec().output_tensors()[0].as_numpy()[0])]
    """
    assert server.run(code) == "9"


def test_a_warm_up_that_calls_its_own_model_fails_and_does_not_hang(repository, serve):
    warmup = """model_warmup { name: "w" batch_size: 1
        inputs { key: "a" value { data_type: TYPE_UINT8 dims: 1 zero_data: true } } }"""
    code = """
    def execute(self, requests):
        inputs = requests[0].inputs()
        call = pb.InferenceRequest(model_name="m", inputs=inputs, requested_output_names=[])
        return [call.exec()]
    """
    add_model(repository, "m", echoed("a", "UINT8", [-1]) + warmup, code)
    assert "failed to run warmup sample" in serve(ON_DEMAND).ask("m/infer", BYTE)[1]["error"]


def test_a_broken_model_fails_its_own_requests_until_it_is_mended(repository, serve):
    file = add_model(repository, "script") / "1/model.py"
    good = file.read_text()
    file.write_text("raise ValueError('no weights')")
    server = serve(ON_DEMAND)
    assert all("no weights" in server.ask("script/infer", script(""))[1]["error"] for _ in range(3))
    assert server.log.count("failed to load") == 1
    assert server.is_ready() and not server.is_ready("script")
    file.write_text(good)
    pid = server.evaluate(PID)
    assert control(server, "unload", "script")[0] == 200 and server.evaluate(PID) != pid


def test_a_request_that_waits_for_a_load_outlasts_an_unload(repository, serve, tmp_path):
    slow = f"open('{tmp_path}/begun', 'w'); wait_for('{tmp_path}/gate')"
    add_model(repository, "script", code=SCRIPTED.replace("self.args = args", slow))
    server = serve(ON_DEMAND)
    waiting = server.send("/v2/models/script/infer", script("return [text('')]"))
    eventually((tmp_path / "begun").exists)
    assert control(server, "unload", "script")[0] == 200
    (tmp_path / "gate").touch()
    assert waiting.getresponse().status == 200 and "called off by an unload" in server.log


def test_a_grpc_stream_keeps_its_order_across_loads(repository, serve):
    for name in "ab":
        add_model(repository, name, echoed("a", "UINT8", [-1]), ECHO)
    results, server = queue.Queue(), serve(ON_DEMAND)
    with grpcclient.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: results.put(error or result.as_numpy("out_a")[0]))
        for number, model in zip(range(10), itertools.cycle("ab")):
            data = grpcclient.InferInput("a", [1], "UINT8").set_data_from_numpy(np.uint8([number]))
            client.async_stream_infer(model, [data])
        assert [results.get(timeout=TIMEOUT) for _ in range(10)] == list(range(10))


def test_an_embedded_server_loads_on_demand_too(repository):
    add_model(repository, "echo", echoed("a", "UINT8", [-1]), ECHO)
    with ferry.Server(repository, model_control_mode="on-demand") as server:
        assert server.infer("echo", {"a": np.uint8([3])}).wait(TIMEOUT)["out_a"] == 3
    with pytest.raises(ValueError, match="needs --model-control-mode=on-demand"):
        ferry.Server(repository, model_idle_secs=5)
