"""One model or client that wants all the memory hurts no other, and a full arena stops nothing."""

import contextlib
import gzip
import json
import resource
import statistics
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from support import MIB, eventually
from support.grpc import scripted
from support.serving import (
    DECOUPLED,
    ECHO,
    FILL_ARENA,
    KEEP_INPUTS,
    SCRIPTED,
    SCRIPTED_CONFIG,
    add_model,
    binary,
    control,
    echoed,
    script,
    tensor,
)
from tritonclient.grpc.service_pb2 import ModelInferRequest
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

ARENA = f"--arena-size={64 * MIB}"


@pytest.fixture
def repository(repository):
    add_model(repository, "script")
    add_model(repository, "echo", echoed("a", "UINT8", [-1]), ECHO)
    return repository


def upload(code, size):
    return binary("data", "UINT8", [size], bytes(size), **script(code))


def to_echo(size):
    return binary("a", "UINT8", [size], bytes(size), parameters={"binary_data_output": True})


def echoes(server, size=4 * MIB):
    return server.fetch("/v2/models/echo/infer", *to_echo(size)).status == 200


def test_a_model_that_keeps_its_inputs_is_refused_alone_and_by_name(serve):
    server = serve(ARENA)
    answers = [server.ask("script/infer", *upload(KEEP_INPUTS, 4 * MIB)) for _ in range(16)]
    assert [status for status, _ in answers] == [200] * 11 + [503] * 5
    assert "model 'script' is over its share" in answers[-1][1]["error"]
    assert echoes(server)
    assert server.log.count("model 'script' is over its share") == 1
    assert server.count("tensorferry_memory_refusals_total", model="script") == 5
    assert server.count("tensorferry_model_arena_bytes", model="script") >= 44 * MIB
    server.run("del self.kept; return [text('')]")
    assert server.ask("script/infer", *upload(KEEP_INPUTS, 4 * MIB))[0] == 200


TAKE = """
import multiprocessing, tensorferry as ferry
self.kept, queue, store = [], ferry.Queue(), ferry.default_arena().store
array = np.ones(4 << 20, "u1")
def take():
    try:
        for number in range(16):
            self.kept.append({})
    except ferry.ArenaFullError as error:
        return str(error)
"""


@pytest.mark.parametrize(
    "way",
    [
        "ferry.empty(4 << 20, 'uint8')",
        "ferry.share(array)",
        "queue.put(array) or queue.get()",
        "store.put(str(number), array)",
    ],
)
def test_a_model_cannot_allocate_past_its_share(serve, way):
    server = serve(ARENA)
    assert "over its share" in server.run(TAKE.format(way) + "return [text(take())]")
    assert echoes(server)


def test_a_models_children_use_its_share(serve):
    code = TAKE.format("ferry.empty(4 << 20, 'uint8')") + textwrap.dedent("""
    multiprocessing.Process(target=lambda: [queue.put(take()), time.sleep(60)]).start()
    queue.get()
    take()
    return [text(str(len(self.kept)))]
    """)
    server = serve(ARENA)
    assert server.run(code) == "0"
    assert echoes(server)


def test_the_only_model_may_allocate_nearly_all(serve):
    server = serve(ARENA, "--model-control-mode=explicit", "--load-model=script")
    code = (
        TAKE.format("ferry.empty(4 << 20, 'uint8')") + "take(); return [text(str(len(self.kept)))]"
    )
    assert server.run(code) == "15"


def test_the_only_model_may_use_nearly_all(serve):
    server = serve(ARENA, "--model-control-mode=explicit", "--load-model=script")
    assert all(
        server.ask("script/infer", *upload(KEEP_INPUTS, 4 * MIB))[0] == 200 for _ in range(15)
    )


def test_a_backlog_leaves_room_for_other_models(serve, tmp_path):
    server, slow = serve(ARENA), f"wait_for('{tmp_path}/gate'); return [text('')]"
    waiting = [server.send("/v2/models/script/infer", *upload(slow, 4 * MIB)) for _ in range(30)]
    eventually(lambda: server.count("tensorferry_memory_refusals_total", model="script") >= 18)
    assert echoes(server)
    (tmp_path / "gate").touch()
    assert {it.getresponse().status for it in waiting} == {200, 503}


def test_a_backlog_of_calls_leaves_room_for_other_models(repository, serve, tmp_path):
    add_model(repository, "caller")
    server, slow = serve(ARENA), f"wait_for('{tmp_path}/gate'); return [text('')]"
    code = f"""
    inputs = [pb.Tensor("code", np.array([{slow!r}], object))]
    inputs.append(pb.Tensor("data", np.zeros(4 << 20, "u1")))
    call = pb.InferenceRequest(model_name="script", inputs=inputs, requested_output_names=[])
    self.calls = [call.exec(decoupled=True) for _ in range(13)]
    return [text(next(call.exec(decoupled=True)).error().message())]
    """
    assert "model 'script' is over its share" in server.run(code, "caller")
    assert echoes(server)


@pytest.mark.parametrize("keeper", ["script", "caller"])
def test_a_model_that_keeps_what_other_models_give_it_is_refused_too(repository, serve, keeper):
    add_model(repository, "caller")
    server, large = serve(ARENA), "np.zeros(4 << 20, 'u1')"
    theirs = KEEP_INPUTS if keeper == "script" else f"return [blob({large})]"
    code = f"""
    inputs = [pb.Tensor("code", np.array([{theirs!r}], object))]
    inputs += [pb.Tensor("data", {large})] if {keeper == "script"} else []
    call = pb.InferenceRequest(model_name="script", inputs=inputs, requested_output_names=[])
    self.kept = [call.exec() for _ in range(16)]
    return [text(self.kept[-1].error().message())]
    """
    assert f"model '{keeper}' is over its share" in server.run(code, "caller")
    assert echoes(server)


@pytest.mark.parametrize("sent", [0, 1000])
def test_uploads_whose_body_never_comes_hold_next_to_nothing(serve, sent):
    server, (body, headers) = serve(ARENA), to_echo(15 * MIB)
    start, headers = body[: len(body) - 15 * MIB + sent], headers | {"Content-Length": len(body)}
    stalled = [server.send("/v2/models/echo/infer", start, headers) for _ in range(4)]
    assert echoes(server, 15 * MIB)
    eventually(lambda: server.count("tensorferry_arena_live_bytes") == 0)
    stalled[0].send(body[len(start) :])
    assert stalled[0].getresponse().status == 200


def test_json_is_parsed_into_the_arena_or_refused_before_it_is_parsed(repository, serve):
    add_model(repository, "wide", echoed("a", "INT64", [-1]), ECHO)
    server, count = serve(f"--arena-size={8 * MIB}"), 2_000_000
    before, zeroes = server.memory("VmHWM"), [0] * count
    for route, body in [
        ("infer", {"inputs": [tensor("a", "INT64", [count], zeroes)]}),
        ("generate", {"a": zeroes}),
    ]:
        text = json.dumps(body, separators=(",", ":")).encode()
        status, answer = server.ask(f"wide/{route}", text)
        assert status == 503 and "--arena-size" in answer["error"]
    assert server.memory("VmHWM") - before < 8 * count
    numbers = list(range(5000))
    answer = server.ask("wide/infer", {"inputs": [tensor("a", "INT64", [5000], numbers)]})[1]
    assert answer["outputs"][0]["data"] == numbers


def test_bodies_that_unpack_share_one_budget_under_a_cap(serve):
    sizes = [f"--{it}-max-input-size={32 * MIB}" for it in ("http", "grpc")]
    server = serve(ARENA, *sizes)
    before = server.memory("VmHWM")
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (256 * MIB, 256 * MIB))
    packed = gzip.compress(b"[" + bytes(30 * MIB))
    message = ModelInferRequest(model_name="absent", raw_input_contents=[bytes(30 * MIB)])

    def over_http(_):
        return server.ask("echo/infer", packed, {"Content-Encoding": "gzip"})[0]

    def over_grpc(_):
        with grpc.insecure_channel(server.grpc) as channel, pytest.raises(grpc.RpcError) as raised:
            GRPCInferenceServiceStub(channel).ModelInfer(message, compression=grpc.Compression.Gzip)
        return raised.value.code().name

    with ThreadPoolExecutor(12) as pool:
        outcomes = [pool.map(ask, range(6)) for ask in (over_http, over_grpc)]
        assert {*outcomes[0], *outcomes[1]} <= {400, 503, "NOT_FOUND", "UNAVAILABLE"}
    assert server.memory("VmHWM") - before < 2 * 96 * MIB
    assert echoes(server) and server.count("tensorferry_buffered_bytes") == 0


def test_a_config_in_a_request_is_charged_for_what_it_becomes(serve):
    server = serve(ARENA, "--model-control-mode=explicit")
    before, config = server.memory("VmHWM"), '{"input":[' + "{}," * 2 * MIB + "{}]}"
    status, answer = control(server, "load", "echo", config=config)
    assert status == 503 and "its config is too large" in answer["error"]
    assert server.memory("VmHWM") - before < 10 * len(config)


def test_an_error_quotes_only_so_much_of_a_request(serve):
    request = {"inputs": [tensor("é" * MIB, "UINT8", [1], [0])]}
    error = serve().ask("echo/infer", request)[1]["error"]
    assert error.startswith("unexpected inference input 'éé") and len(error) < MIB // 4


def test_requests_that_wait_on_the_heap_are_charged_to_their_model(serve, tmp_path):
    sizes = [f"--{it}-max-input-size={8 * MIB}" for it in ("http", "grpc")]
    server = serve(ARENA, *sizes)
    slow = script(f"wait_for('{tmp_path}/gate'); return [text('')]", parameters={"p": "x" * MIB})
    waiting = [server.send("/v2/models/script/infer", slow) for _ in range(40)]
    eventually(lambda: "model 'script' is over its share of the server's buffers" in server.log)
    (tmp_path / "gate").touch()
    assert {it.getresponse().status for it in waiting} == {200, 503}


def test_grpc_responses_that_nobody_takes_are_charged_to_their_model(serve):
    sizes = [f"--{it}-max-input-size={8 * MIB}" for it in ("http", "grpc")]
    server = serve(ARENA, *sizes)
    request = scripted(f"return [blob(np.zeros({12 * MIB}, 'u1'))]", "script")
    options, unread = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)], []
    ended, failed = "nv_inference_request_(success|failure)", "nv_inference_request_failure"
    with contextlib.ExitStack() as channels:
        while not server.count(failed):
            assert len(unread) < 10
            channel = channels.enter_context(grpc.insecure_channel(server.grpc, options))
            unread.append(GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request])))
            eventually(lambda: server.count(ended) == len(unread))
        assert echoes(server)
        assert server.count("tensorferry_model_arena_bytes", model="script") >= 36 * MIB
    eventually(lambda: server.count("tensorferry_model_arena_bytes", model="script") < MIB)


def test_a_full_arena_stops_only_what_needs_room_in_it(repository, serve, tmp_path):
    add_model(repository, "hog")
    finalize = "\ndef finalize(self): pb.Logger.log('finalized')"
    add_model(repository, "stream", SCRIPTED_CONFIG + DECOUPLED, SCRIPTED + finalize)
    server = serve(ARENA, "--model-control-mode=explicit", "--load-model=*")
    server.run(FILL_ARENA, "hog")

    (dropped,) = server.stream("request.get_response_sender()")
    assert "dropped the request's response sender" in str(dropped)
    assert server.evaluate("pb.is_model_ready('echo')") is True
    cancelled = f"""
    request.get_response_sender().send(text('begun'))
    while not request.is_cancelled(): time.sleep(0.005)
    open('{tmp_path}/cancelled', 'w')
    """
    with contextlib.closing(server.open_stream(cancelled)) as connection:
        connection.getresponse().close()
    eventually((tmp_path / "cancelled").exists)

    status, answer = server.ask("echo/infer", *to_echo(MIB))
    assert status == 503 and "model 'hog' holds" in answer["error"] and "'hog'" in server.log
    (unsent,) = server.stream(f"request.get_response_sender().send(blob(np.zeros({MIB}, 'u1')))")
    unreturned = server.ask("script/infer", script(f"return [blob(np.zeros({MIB}, 'u1'))]"))[1]
    for message in (str(unsent), unreturned["error"]):
        assert "--arena-size" in message and "limit=" not in message and "maxsize=" not in message

    assert control(server, "unload", "stream")[0] == 200
    eventually(lambda: "[stream_0] finalized" in server.log)


def test_liveness_answers_at_once_while_requests_meet_a_full_arena(repository, serve, tmp_path):
    add_model(repository, "hog")
    server = serve(ARENA, "--http-thread-count=1")
    slow = script(f"wait_for('{tmp_path}/gate'); return [text('')]")
    waiting = [server.send("/v2/models/script/infer", slow) for _ in range(2)]
    server.run(FILL_ARENA, "hog")
    times = []
    for _ in range(15):
        waiting.append(server.send("/v2/models/script/infer", slow))
        started = time.monotonic()
        assert server.ask("/v2/health/live")[0] == 200
        times.append(time.monotonic() - started)
    (tmp_path / "gate").touch()
    assert statistics.median(times) < 0.05
    assert {it.getresponse().status for it in waiting} == {200}
