"""`ferry.Server`: the server in the caller's process."""

import asyncio
import concurrent.futures
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from support import TIMEOUT, eventually, is_alive
from support.serving import (
    DECOUPLED,
    SCRIPTED,
    SCRIPTED_CONFIG,
    Endpoint,
    add_common_models,
    add_model,
    until_cancelled,
)

import tensorferry as ferry

LARGE = 1 << 20
DATA = 'data = pb.get_input_tensor_by_name(request, "data").as_numpy()\n'
INCREMENT = DATA + "data += 1\nreturn [blob(data)]"
COUNT = """
sender = request.get_response_sender()
for number in range(3):
    sender.send(text(number))
sender.send(flags=FINAL)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    add_common_models(folder := tmp_path_factory.mktemp("embedded"))
    with ferry.Server(folder, arena_size=64 << 20, stream_buffer_size=LARGE) as server:
        yield server


def run(server, code, model="script", copy=None, **inputs):
    return server.infer(model, {"code": [code], **inputs}, copy=copy)


def test_tensors_of_any_library_shape_and_layout_come_back_unchanged(server):
    large = np.arange(LARGE, dtype="i4").reshape(1024, -1)
    inputs = {
        "INT32": large.T,
        "INT64": np.broadcast_to(np.arange(4096), (3, 4096)),
        "FP32": torch.arange(6.0).reshape(2, 3)[:, 1:],
        "FP64": [[0.5]],
        "UINT8": np.empty((0, 3), "u1"),
        "BYTES": [[b"ends in zero\0", b"x" * LARGE]],
    }
    halves = torch.tensor([[1.5, -2]], dtype=torch.bfloat16)
    outputs = server.infer("echo", inputs | {"BF16": halves}).wait(TIMEOUT)
    for name, value in inputs.items():
        assert outputs[f"out_{name}"].tolist() == np.asarray(value, object).tolist()
    assert torch.from_dlpack(outputs["out_BF16"]).equal(halves)


def test_a_request_has_its_id_parameters_and_choice_of_outputs(server):
    code = """
seen = request.request_id(), request.parameters(), request.timeout()
both = text(seen).output_tensors() + blob(np.zeros(1, "u1")).output_tensors()
return [pb.InferenceResponse(both, parameters={"spent": 3})]
"""
    options = {"outputs": ["text"], "parameters": {"k": 1, "timeout": 9}, "request_id": "r"}
    outputs = server.infer("script", {"code": [code]}, version=1, **options).wait(TIMEOUT)
    assert {name: it[0].decode() for name, it in outputs.items()} == {
        "text": str(("r", '{"k":1}', 9))
    }
    assert outputs.parameters == {"spent": 3}


def test_an_arena_tensor_goes_to_the_model_and_back_with_no_copy(server):
    data = ferry.empty(LARGE, "uint8", arena=server.arena).numpy()
    data[:] = 1
    before = server.arena.stats().copied_bytes
    result = run(server, INCREMENT, data=data).wait(TIMEOUT)["blob"]
    assert server.arena.stats().copied_bytes == before
    assert np.shares_memory(result, data)
    assert (result == 2).all()


def test_a_model_writes_into_no_other_input_of_its_caller(server):
    plain = np.ones(LARGE, "u1")
    earlier = run(server, INCREMENT, data=plain).wait(TIMEOUT)["blob"]
    shared = ferry.share(plain, arena=server.arena)
    assert (run(server, INCREMENT, data=earlier).wait(TIMEOUT)["blob"] == 3).all()
    assert (run(server, INCREMENT, copy=True, data=shared).wait(TIMEOUT)["blob"] == 2).all()
    assert [it.max() for it in (plain, earlier, shared)] == [1, 2, 1]

    run(server, INCREMENT, copy=False, data=earlier).wait(TIMEOUT)
    assert earlier.min() == 3
    with pytest.raises(ferry.CopyRequiredError, match="input 'data'"):
        run(server, INCREMENT, copy=False, data=plain)


def test_an_input_may_be_overwritten_as_soon_as_infer_returns(server, tmp_path):
    busy = run(server, f"wait_for('{tmp_path}/go')\nreturn [text('')]")
    data, answers = np.empty(LARGE, "u1"), []
    for value in range(4):
        data[:] = value
        answers.append(run(server, INCREMENT, data=data))
    (tmp_path / "go").touch()
    outputs = ferry.wait_all([*answers, busy], TIMEOUT)
    assert [set(it["blob"]) for it in outputs[:4]] == [{1}, {2}, {3}, {4}]


@pytest.mark.parametrize(
    ("model", "inputs", "code", "cause"),
    [
        ("absent", {}, "NOT_FOUND", "unknown model"),
        ("script", {}, "INVALID_ARG", "missing required input"),
        ("script", {"code": [1]}, "INVALID_ARG", "data-type is 'INT64'"),
        ("script", {"code": ["1 / 0"]}, "INTERNAL", "ZeroDivisionError"),
        ("stream", {"code": [""]}, "UNSUPPORTED", r"needs stream\(\)"),
    ],
)
def test_a_failure_is_the_futures_exception(server, model, inputs, code, cause):
    with pytest.raises(ferry.Error, match=cause) as caught:
        server.infer(model, inputs).wait(TIMEOUT)
    assert caught.value.code == code


def test_a_stream_is_read_with_for_or_async_for_and_goes_on_after_an_error(server):
    async def read():
        return [it["text"][0] async for it in server.stream("stream", {"code": [COUNT]})]

    assert asyncio.run(read()) == [b"0", b"1", b"2"]
    failure = "request.get_response_sender().send(pb.InferenceResponse(error=pb.TritonError('no')))"
    responses = server.stream("stream", {"code": [failure + COUNT]})
    with pytest.raises(ferry.Error, match="no"):
        next(responses)
    assert [it["text"][0] for it in responses] == [b"0", b"1", b"2"]


def test_a_slow_reader_bounds_its_stream_and_leaving_frees_it(server):
    code = """
sender = request.get_response_sender()
while not sender.is_cancelled():
    sender.send(blob(np.zeros(1 << 20, "u1")))
sender.send(flags=FINAL)
"""
    with server.stream("stream", {"code": [code]}) as responses:
        for _ in range(200):
            next(responses)
            assert server.arena.stats().live_bytes <= 4 * LARGE
    eventually(lambda: server.arena.stats().live_bytes == 0)


def test_cancelling_the_future_or_its_task_reaches_the_model(server, tmp_path):
    answer = run(server, until_cancelled(tmp_path))
    eventually((tmp_path / "begun").exists)
    assert answer.cancel()
    eventually((tmp_path / "cancelled").exists)
    (folder := tmp_path / "task").mkdir()

    async def give_up():
        task = asyncio.ensure_future(run(server, until_cancelled(folder)))
        await asyncio.to_thread(eventually, (folder / "begun").exists)
        task.cancel()

    asyncio.run(give_up())
    eventually((folder / "cancelled").exists)


def test_many_threads_each_get_their_own_answers(server):
    def ask(number):
        pair = {"a": np.full((1, 2), number, "i4"), "b": np.zeros((1, 1), "i4")}
        return server.infer("pair", pair).wait(TIMEOUT)["out_a"][0, 0]

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert list(threads.map(ask, range(1000))) == list(range(1000))


def test_a_forked_child_is_refused_and_disturbs_nothing(server):
    responses = server.stream("stream", {"code": [COUNT]})
    if (child := os.fork()) == 0:
        try:
            del responses
            run(server, "")
        except ferry.Error:
            server.close()
            os._exit(7)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert len(list(responses)) == 3


def test_closing_answers_what_was_asked_finalizes_and_leaves_nothing(repository, tmp_path):
    finalize = f"def finalize(self): pathlib.Path('{tmp_path}/finalized').touch()"
    add_model(repository, "script", code=SCRIPTED + finalize)
    add_model(repository, "stream", SCRIPTED_CONFIG + DECOUPLED)
    threads, handler = set(threading.enumerate()), signal.getsignal(signal.SIGINT)
    with ferry.Server(repository, http_port=0) as server:
        assert (server.is_ready(), server.is_ready("absent")) == (True, False)
        assert (server.grpc_address, signal.getsignal(signal.SIGINT)) == (None, handler)
        pid = Endpoint(server.http_address, None, None).evaluate("os.getpid()")
        answer = run(server, "time.sleep(0.2)\nreturn [text('late')]")
        responses = server.stream("stream", {"code": [until_cancelled(tmp_path)]})
    assert answer.value()["text"][0] == b"late"
    for use in (lambda: next(responses), lambda: run(server, "")):
        with pytest.raises(ferry.Error, match="closed"):
            use()
    assert (tmp_path / "finalized").exists()
    assert not (is_alive(pid) or server.is_ready())
    assert set(threading.enumerate()) <= threads


def test_a_bad_setting_or_model_raises_with_its_cause(repository):
    with pytest.raises(ValueError, match="--http-prot=1"):
        ferry.Server(repository, http_prot=1)
    add_model(repository, "broken", code="raise KeyError('no weights')")
    with pytest.raises(ferry.Error, match=r"broken .*no weights"):
        ferry.Server(repository)


ASK = """
import sys, tensorferry as ferry
def ask(server, code):
    return server.infer("script", {"code": [code]})
def show_worker(server):
    print(int(ask(server, "return [text(os.getpid())]").wait()["text"][0]), flush=True)
"""
UNCLOSED = "show_worker(server := ferry.Server(sys.argv[1]))"
STUCK = """
with ferry.Server(sys.argv[1]) as server:
    show_worker(server)
    ask(server, "os.kill(os.getppid(), 2); time.sleep(600)").wait()
"""


@pytest.mark.parametrize(
    ("program", "status"), [(UNCLOSED, 0), (STUCK, -signal.SIGINT)], ids=["exit", "ctrl-c"]
)
def test_a_program_that_ends_takes_its_workers_along(repository, program, status):
    add_model(repository, "script")
    command = [sys.executable, "-c", ASK + program, repository]
    ended = subprocess.run(command, stdout=subprocess.PIPE, timeout=20, check=False)
    assert ended.returncode == status
    eventually(lambda: not is_alive(int(ended.stdout)))
