"""Calls from one model to another."""

import ast
import os
import signal
import textwrap

import numpy as np
import pytest
from support import MIB, TIMEOUT, descriptors, eventually
from support.pipelines import CALLING, COUNT, add_caller, add_callers, ensemble
from support.serving import DECOUPLED, SCRIPTED_ASYNC, SCRIPTED_CONFIG, add_model, until_cancelled

import tensorferry as ferry
import triton_python_backend_utils as pb

HELLO = "return [text('hello')]"
INCREMENT = "data = given(request)\ndata += 1\nreturn [blob(data)]"
FLOOD = """
sender = request.get_response_sender()
while not sender.is_cancelled():
    sender.send(blob(np.zeros(1 << 20, "u1")))
sender.send(flags=FINAL)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    add_callers(folder := tmp_path_factory.mktemp("calls"))
    add_caller(folder, "twins", "instance_group { count: 2 }")
    policy = "dynamic_batching { default_queue_policy { allow_timeout_override: true } }"
    add_caller(folder, "impatient", policy)
    add_caller(folder, "stateful", "instance_group { count: 2 } sequence_batching {}")
    add_caller(folder, "overlapping", DECOUPLED, SCRIPTED_ASYNC)
    (folder / "around").mkdir()
    around = ensemble("first code=code -> text=y", inputs="code", datatype="STRING", dims="[1]")
    (folder / "around/config.pbtxt").write_text(around)
    with ferry.Server(folder, arena_size=64 * MIB, stream_buffer_size=MIB) as server:
        yield server


@pytest.fixture(autouse=True)
def everything_is_freed(server):
    yield
    eventually(lambda: server.arena.stats().live_bytes == 0)


def start(server, code, model="first", **inputs):
    return server.infer(model, {"code": [textwrap.dedent(code)], **inputs})


def run(server, code, model="first", **inputs):
    """The value that the code gives to `text`."""
    return ast.literal_eval(start(server, code, model, **inputs).wait(TIMEOUT)["text"][0].decode())


def through(models, code):
    """Code that calls the first model, which calls the next, and so on. The last runs `code`."""
    for model in reversed(models):
        code = f"return [text(show(call({model!r}, {code!r}).exec()))]"
    return code


def said(server, code, model="first"):
    return start(server, code, model).wait(TIMEOUT)["text"][0].decode()


def test_a_call_carries_all_of_its_request_and_its_response(server):
    callee = """
seen = (request.request_id(), request.correlation_id(), request.flags(), request.timeout(),
        json.loads(request.parameters()))
both = text(seen).output_tensors() + blob(np.zeros(1, "u1")).output_tensors()
return [pb.InferenceResponse(both, parameters={"spent": 3})]
"""
    code = f"""
    response = call("second", {callee!r}, outputs=["text"], model_version=1, request_id="r",
        correlation_id="c", flags=3, timeout=9, parameters={{"k": True}}).exec()
    return [text((show(response), len(response.output_tensors()), response.parameters()))]
    """
    assert run(server, code) == (str(("r", "c", 3, 9, {"k": True})), 1, '{"spent": 3}')


@pytest.mark.parametrize(
    ("request_", "code", "cause"),
    [
        ("call('absent', '')", "NOT_FOUND", "Model 'absent' is not ready"),
        ("call('second', '', model_version=7)", "NOT_FOUND", "version 7"),
        ("call('second', '', np.zeros(1))", "INVALID_ARG", "data-type is 'FP64'"),
        ("call('second', '', outputs=['no'])", "INVALID_ARG", "unexpected inference output"),
        ("call('second', '1 / 0')", "INTERNAL", "ZeroDivisionError"),
        ("call('stream', '')", "INVALID_ARG", "Pass decoupled=True"),
        ("call('second', '', np.empty(80 << 20, 'u1'))", "UNAVAILABLE", "arena is full"),
    ],
)
def test_a_failed_call_is_a_response_with_an_error(server, request_, code, cause):
    ask = f"error = {request_}.exec().error()\nreturn [text((error.code().name, error.message()))]"
    seen, message = run(server, ask)
    assert (seen, cause in message) == (code, True), message


def test_neither_side_of_a_call_sees_the_others_writes(server):
    keep = "self.kept = given(request)\nreturn [blob(self.kept)]"
    spoil = "self.kept[:] = 9\ndel self.kept\nreturn [text('')]"
    code = f"""
    def out(code, data):
        return call("second", code, data).exec().output_tensors()[0].as_numpy()
    data, own = given(request), np.full(1 << 20, 5, "u1")
    once = out({INCREMENT!r}, data)
    arrays = [data, once, out({INCREMENT!r}, once), own, out({INCREMENT!r}, own)]
    arrays.append(out({keep!r}, data))
    out({spoil!r}, None)
    return [text([np.unique(it).tolist() for it in arrays])]
    """
    assert run(server, code, data=np.ones(MIB, "u1")) == [[1], [2], [3], [5], [6], [1]]


def test_a_tensor_born_in_the_arena_goes_down_and_up_with_no_copy(server):
    code = f"""
    import tensorferry as ferry
    data = ferry.empty(1 << 20, "uint8").numpy()
    data[:] = 1
    return [call("second", {INCREMENT!r}, data).exec()]
    """
    before = server.arena.stats().copied_bytes
    assert set(start(server, code).wait(TIMEOUT)["blob"]) == {2}
    assert server.arena.stats().copied_bytes == before


def test_async_calls_run_side_by_side(server, tmp_path):
    def meet(ours, theirs):
        return f"open('{tmp_path}/{ours}', 'w')\nwait_for('{tmp_path}/{theirs}')\n{HELLO}"

    code = f"""
    calls = call("second", {meet("a", "b")!r}), call("third", {meet("b", "a")!r}), call("no", "")
    responses = await asyncio.gather(*(it.async_exec() for it in calls))
    return [text([show(it)[:5] for it in responses])]
    """
    assert run(server, code, "awaiting") == ["hello", "hello", "error"]


def test_threads_of_one_model_each_get_their_own_responses(server):
    code = """
    from concurrent.futures import ThreadPoolExecutor
    def ask(number):
        return int(show(call(("second", "twins")[number % 2], f"return [text({number})]").exec()))
    with ThreadPoolExecutor(8) as threads:
        return [text(list(threads.map(ask, range(400))))]
    """
    assert run(server, code) == list(range(400))


@pytest.mark.parametrize(
    ("model", "responses"),
    [
        ("first", "for it in ours.exec(decoupled=True)"),
        ("awaiting", "for it in await ours.async_exec(decoupled=True)"),
        ("awaiting", "async for it in await ours.async_exec(decoupled=True)"),
    ],
)
def test_a_decoupled_call_gives_each_response_and_then_an_empty_one(server, model, responses):
    code = f"ours = call('stream', {COUNT!r})\nreturn [text([show(it) {responses}])]"
    assert run(server, code, model) == ["0", "1", "2", None]


def test_a_slow_caller_slows_the_stream_and_cancel_ends_it(server):
    code = f"""
    import tensorferry as ferry
    responses, most = call("stream", {FLOOD!r}).exec(decoupled=True), 0
    for _ in range(100):
        next(responses)
        time.sleep(0.001)
        most = max(most, ferry.default_arena().stats().live_bytes)
    responses.cancel()
    return [text((most >> 20, list(responses)[-1].output_tensors()))]
    """
    most, last = run(server, code)
    assert (most <= 5, last) == (True, []), most


def test_a_cancelled_stream_still_brings_what_its_model_goes_on_to_send(server):
    stubborn = """
sender = request.get_response_sender()
sender.send(text("before"))
while not sender.is_cancelled():
    time.sleep(0.005)
sender.send(text("after"), FINAL)
"""
    code = f"""
    begun, queued = [call("stream", {stubborn!r}).exec(decoupled=True) for _ in range(2)]
    first = show(next(begun))
    queued.cancel()
    begun.cancel()
    return [text(([first, *map(show, begun)], next(queued).error().code().name))]
    """
    assert run(server, code) == (["before", "after"], "CANCELLED")


def test_the_tasks_of_a_forked_pool_call_other_models(repository):
    add_caller(repository, "second")
    code = f"""
    @staticmethod
    def task(number):
        def ask():
            return call("second", {INCREMENT!r}, np.full(1 << number, number, "u1"))
        async def awaited():
            return await ask().async_exec()
        response = asyncio.run(awaited()) if number % 2 else ask().exec()
        return np.unique(response.output_tensors()[0].as_numpy()).tolist()

    def initialize(self, _):
        exec({CALLING!r}, globals())
        self.pool = __import__("multiprocessing").get_context("fork").Pool(2, maxtasksperchild=2)

    def execute(self, requests):
        return [text(self.pool.map(self.task, range(20), 3))]
    """
    add_model(repository, "pooled", code=textwrap.dedent(code))
    with ferry.Server(repository, arena_size=64 * MIB) as server:
        assert run(server, "", "pooled") == [[number + 1] for number in range(20)]
        eventually(lambda: server.arena.stats().live_bytes == 0)


def test_streams_from_one_instance_can_be_read_in_any_order(server):
    some = FLOOD.replace("while not sender.is_cancelled()", "for _ in range(6)")
    code = f"""
    streams = [call("stream", {some!r}).exec(decoupled=True) for _ in range(2)]
    return [text([sum(1 for _ in it) for it in reversed(streams)])]
    """
    assert run(server, code) == [7, 7]


def test_dropping_an_iterator_or_cancelling_a_future_cancels_its_call(server, tmp_path):
    for name, begin, end in [
        ("iterator", "exec(decoupled=True)", "del pending"),
        ("future", "async_exec()", "pending.cancel()"),
    ]:
        (folder := tmp_path / name).mkdir()
        code = f"""
        pending = call("second", {until_cancelled(folder) + HELLO!r}).{begin}
        wait_for('{folder}/begun')
        {end}
        await asyncio.to_thread(wait_for, '{folder}/cancelled')
        return [text(1)]
        """
        assert run(server, code, "awaiting") == 1


@pytest.mark.parametrize("how", ["{}.exec()", "await {}.async_exec()", "on_thread({}.exec)"])
def test_every_level_sees_that_the_client_left(server, tmp_path, how):
    nested = through(["third"], until_cancelled(tmp_path) + HELLO)
    queued = f"open('{tmp_path}/started', 'w')"
    code = f"""
    from concurrent.futures import ThreadPoolExecutor
    on_thread = lambda work: ThreadPoolExecutor().submit(work).result()
    codes = [({how.format(f"call('second', {nested!r})")}).error().code().name]
    codes.append(({how.format(f"call('second', {queued!r})")}).error().code().name)
    assert request.is_cancelled()
    codes.append(show({how.format(f"call('second', {HELLO!r})")}))
    pathlib.Path('{tmp_path}/codes').write_text(str(codes))
    return [text('')]
    """
    model = "awaiting" if "await" in how else "first"
    answer = start(server, code, model)
    eventually((tmp_path / "begun").exists)
    answer.cancel()
    eventually((tmp_path / "cancelled").exists)
    eventually(lambda: (tmp_path / "codes").exists() and (tmp_path / "codes").read_text())
    assert (tmp_path / "codes").read_text() == str(["CANCELLED", "CANCELLED", "hello"])
    assert not (tmp_path / "started").exists()


@pytest.mark.parametrize(
    "path", [["first"], ["second", "third", "first"], ["twins", "twins", "twins"]], ids="-".join
)
def test_a_call_that_can_only_deadlock_is_an_error(server, path):
    answer = said(server, through(path, HELLO))
    assert "would deadlock" in answer
    assert f"'{path[-1]}'" in answer
    assert said(server, HELLO, path[-1]) == "hello"


def test_a_deadlock_through_an_ensemble_or_an_await_is_found_too(server):
    assert "would deadlock" in said(server, through(["around"], HELLO))
    code = f"return [text(show(await call('awaiting', {HELLO!r}).async_exec()))]"
    assert "would deadlock" in said(server, code, "awaiting")


def test_a_call_in_its_own_sequence_is_a_deadlock_though_another_instance_is_idle(server):
    def ask(other):
        code = f"call('stateful', {HELLO!r}, correlation_id={other}, flags=3).exec()"
        inputs = {"code": [f"return [text(show({code}))]"]}
        flags = {"sequence_id": 1, "sequence_start": True, "sequence_end": True}
        return server.infer("stateful", inputs, parameters=flags).wait(TIMEOUT)["text"][0].decode()

    assert "would deadlock" in ask(1)
    assert ask(2) == "hello"


def test_two_models_that_call_each_other_at_once_lose_one_call(server, tmp_path):
    def cross(ours, theirs):
        meet = f"open('{tmp_path}/{ours}', 'w')\nwait_for('{tmp_path}/{theirs}')\n"
        return start(server, meet + through([theirs], HELLO), ours)

    answers = ferry.wait_all([cross("first", "second"), cross("second", "first")], TIMEOUT)
    assert sorted(it["text"][0][:5] for it in answers) == [b"error", b"hello"]


def test_a_slow_call_to_itself_is_no_deadlock_if_an_instance_can_take_it(server):
    slow = "time.sleep(0.6)\n"
    twice = start(server, through(["twins"], slow + HELLO), "twins")
    reply = "request.get_response_sender().send({}, FINAL)"
    inner = "await asyncio.sleep(0.6)\n" + reply.format("text('hello')")
    outer = reply.format(f"next(await call('overlapping', {inner!r}).async_exec(decoupled=True))")
    (overlapped,) = server.stream("overlapping", {"code": [outer]})
    assert [it["text"][0] for it in (twice.wait(TIMEOUT), overlapped)] == [b"hello"] * 2


def test_the_death_of_either_side_ends_the_call(server, tmp_path):
    die = "os.kill(os.getpid(), 9)"
    assert "SIGKILL" in said(server, through(["third"], die))
    pid = run(server, "return [text(os.getpid())]")
    answer = start(server, through(["second"], until_cancelled(tmp_path) + HELLO))
    eventually((tmp_path / "begun").exists)
    os.kill(pid, signal.SIGKILL)
    eventually((tmp_path / "cancelled").exists)
    with pytest.raises(ferry.Error, match="SIGKILL"):
        answer.wait(TIMEOUT)
    eventually(server.is_ready)


def test_memory_and_descriptors_level_off_over_many_calls_some_raising(server):
    code = """
    import resource
    data = np.zeros(1 << 15, "u1")
    fail = "return [pb.InferenceResponse(error=pb.TritonError('no'))]"
    def size():
        for number in range(2000):
            code = fail if number % 10 == 0 else "return [blob(given(request))]"
            assert call("second", code, data).exec().has_error() == (code == fail)
        return sys.getallocatedblocks(), len(os.listdir("/proc/self/fd"))
    return [text((size(), size()))]
    """
    before = descriptors()
    (blocks, files), (more_blocks, more_files) = run(server, code)
    assert (more_blocks - blocks < 200, more_files, descriptors()) == (True, files, before)


def test_there_are_no_calls_in_initialize_or_without_a_server(repository):
    request = "pb.InferenceRequest(model_name='m', inputs=[], requested_output_names=[])"
    code = f"def initialize(self, _): {request}.exec()\ndef execute(self, _): pass"
    add_model(repository, "early", SCRIPTED_CONFIG, code)
    with pytest.raises(ferry.Error, match="BLS is only supported during the 'execute'"):
        ferry.Server(repository)
    with pytest.raises(pb.TritonModelException, match="needs a server"):
        pb.InferenceRequest(model_name="m", inputs=[], requested_output_names=[]).exec()


def test_a_call_that_outwaits_its_timeout_fails_and_never_runs(server, tmp_path):
    busy = f"open('{tmp_path}/begun', 'w')\nwait_for('{tmp_path}/go')\n{HELLO}"
    answer = start(server, busy, "impatient")
    eventually((tmp_path / "begun").exists)
    late = f"open('{tmp_path}/ran', 'w')"
    code = f"return [text(show(call('impatient', {late!r}, timeout=1000).exec()))]"
    assert "Request timeout expired" in said(server, code)
    (tmp_path / "go").touch()
    answer.wait(TIMEOUT)
    assert (said(server, HELLO, "impatient"), (tmp_path / "ran").exists()) == ("hello", False)
