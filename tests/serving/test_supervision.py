"""Workers that die or hang, and servers that are stopped or killed."""

import os
import queue
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from support import TIMEOUT, eventually, is_alive
from support.grpc import scripted, summary
from support.serving import (
    DECOUPLED,
    SCRIPTED,
    SCRIPTED_ASYNC,
    SCRIPTED_CONFIG,
    add_model,
    events,
    script,
    serve_command,
)
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

OPEN_STREAM = (
    "self.__dict__[object()] = s = request.get_response_sender(); s.send(text(os.getpid()))"
)
INFER = "/v2/models/script/infer"
# The encoded answers of gRPC's health check.
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"


def with_initialize(body):
    return SCRIPTED.replace("self.args = args", body)


def busy(server, folder):
    """A request that is in `execute` until `gate` is made in the folder."""
    code = f"open('{folder}/busy', 'w').close(); wait_for('{folder}/gate'); return [text('done')]"
    connection = server.send(INFER, script(code))
    eventually((folder / "busy").exists)
    return connection


@pytest.mark.parametrize(
    ("code", "how"),
    [
        ("os.kill(os.getpid(), 9)", "was killed by signal 9 (SIGKILL)"),
        ("import ctypes; ctypes.string_at(0)", "was killed by signal 11 (SIGSEGV)"),
        ("sys.exit(3)", "exited with code 3"),
    ],
)
def test_a_worker_that_dies_fails_its_request_with_how_and_is_replaced(
    repository, serve, code, how
):
    add_model(repository, "script")
    server = serve()
    status, answer = server.ask("script/infer", script(code))
    assert status == 503 and how in answer["error"] and "'script_0'" in answer["error"]
    eventually(server.is_ready)
    assert server.run("return [text('back')]") == "back"
    assert len(server.children()) == 1


def test_a_death_ends_open_streams_and_readiness_while_other_models_go_on(
    repository, serve, tmp_path
):
    (gate := tmp_path / "gate").touch()
    add_model(
        repository, "stream", SCRIPTED_CONFIG + DECOUPLED, with_initialize(f"wait_for('{gate}')")
    )
    add_model(repository, "script")
    server = serve()
    over_http = events(server.open_stream(OPEN_STREAM).getresponse())
    with grpc.insecure_channel(server.grpc) as channel:
        over_grpc = GRPCInferenceServiceStub(channel).ModelStreamInfer(
            iter([scripted(OPEN_STREAM)])
        )
        (pid,) = {next(over_http), summary(next(over_grpc))[1]}
        gate.unlink()
        os.kill(int(pid), signal.SIGKILL)
        (error,), ((_, text, final),) = over_http, map(summary, over_grpc)
    assert "SIGKILL" in str(error) and "SIGKILL" in text and final
    assert not server.is_ready() and not server.is_ready("stream")
    assert server.ask("stream/generate", {"code": "pass"})[0] == 503
    assert server.ask("/v2/health/live")[0] == 200 and server.run("return [text('on')]") == "on"
    gate.touch()
    eventually(server.is_ready)
    assert next(events(server.open_stream(OPEN_STREAM).getresponse())) != pid


def test_requests_that_had_not_begun_survive_a_death(repository, serve, tmp_path):
    add_model(repository, "script")
    server = serve()
    victim = busy(server, tmp_path)
    waiting = [server.send(INFER, script(f"return [text({it})]")) for it in range(50)]
    eventually(lambda: server.count("nv_inference_pending_request_count", model="script") == 50)
    os.kill(*server.children(), signal.SIGKILL)
    assert victim.getresponse().status == 503
    for number, connection in enumerate(waiting):
        assert f'"data":["{number}"]' in connection.getresponse().read().decode()


def test_a_crash_loop_backs_off_and_recovers(repository, serve, tmp_path):
    broken = tmp_path / "broken"
    add_model(
        repository, "script", code=with_initialize(f"assert not os.path.exists('{broken}'), 'no'")
    )
    server = serve("--strict-readiness=false")
    broken.touch()
    os.kill(*server.children(), signal.SIGKILL)
    pauses = lambda: re.findall(r"restarting in (\w+)", server.log)  # noqa: E731
    eventually(lambda: len(pauses()) >= 3)
    assert pauses()[:3] == ["100ms", "200ms", "400ms"] and "AssertionError: no" in server.log
    assert server.is_ready() and not server.is_ready("script")
    broken.unlink()
    eventually(lambda: server.is_ready("script"))


def test_every_request_ends_once_while_workers_are_killed(repository, serve):
    add_model(repository, "script", SCRIPTED_CONFIG + "instance_group { count: 2 }")
    server = serve()

    def ask(number):
        code = "os._exit(1)" if number % 40 == 7 else f"return [text({number})]"
        eventually(server.is_ready)
        status, answer = server.ask("script/infer", script(code))
        assert status == 503 or answer["outputs"][0]["data"] == [str(number)]
        return status

    with ThreadPoolExecutor(6) as pool:
        statuses = list(pool.map(ask, range(200)))
    assert statuses.count(200) == server.count("nv_inference_request_success") > 150
    assert statuses.count(503) == server.count("nv_inference_request_failure") >= 5


@pytest.mark.parametrize(
    ("config", "model", "hang"),
    [("", SCRIPTED, "time.sleep(999)"), (DECOUPLED, SCRIPTED_ASYNC, "await asyncio.sleep(999)")],
    ids=["plain", "async"],
)
def test_a_hung_execute_is_timed_out(repository, serve, config, model, hang):
    add_model(repository, "script", SCRIPTED_CONFIG + config, model)
    server = serve("--execute-timeout-secs=0.5")
    (first,) = server.children()
    status, answer = server.ask("script/generate", {"code": hang})
    assert status == 503 and "timed out" in answer["error"]
    eventually(server.is_ready)
    assert not is_alive(first)


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_is_ready_is_asked_even_while_execute_runs(repository, serve, tmp_path, kind):
    hook = f"\n{kind} is_ready(self): return not os.path.exists('{tmp_path}/unwell')"
    add_model(repository, "script", code=SCRIPTED + hook)
    server = serve()
    with_a_client = busy(server, tmp_path)
    with grpc.insecure_channel(server.grpc) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        assert server.is_ready("script") and server.is_ready() and check(b"") == SERVING
        (tmp_path / "unwell").touch()
        assert not server.is_ready("script") and not server.is_ready()
        assert check(b"") == NOT_SERVING
    with_a_client.close()


def test_sigterm_drains_then_finalizes(repository, serve, tmp_path):
    add_model(repository, "script", code=SCRIPTED + "\ndef finalize(self): pb.Logger.log('bye')")
    server = serve()
    idle, running = server.send("/v2"), busy(server, tmp_path)
    queued = server.send(INFER, script("return [text('done')]"))
    with grpc.insecure_channel(server.grpc) as channel:
        (requests := queue.Queue()).put(scripted("return [text('done')]", "script"))
        requests.put(scripted("", "absent"))
        stream = GRPCInferenceServiceStub(channel).ModelStreamInfer(iter(requests.get, None))
        assert "unknown model" in next(stream).error_message
        # As a service manager does.
        for pid in (server.process.pid, *server.children()):
            os.kill(pid, signal.SIGTERM)
        eventually(lambda: "draining" in server.log)
        (tmp_path / "gate").touch()
        assert summary(next(stream))[1] == "done"
        with pytest.raises(grpc.RpcError, match="the server is stopping"):
            next(stream)
        requests.put(None)
    assert [it.getresponse().status for it in (idle, running, queued)] == [200] * 3
    assert server.process.wait(TIMEOUT) == 0 and "[script_0] bye" in server.log


def test_an_async_finalize_runs_in_the_loop_where_calls_overlap(repository, serve):
    hook = "\nasync def finalize(self): pb.Logger.log(f'{self.loop is asyncio.get_running_loop()}')"
    add_model(repository, "stream", SCRIPTED_CONFIG + DECOUPLED, SCRIPTED_ASYNC + hook)
    server = serve()
    server.stream("""
        self.loop = await asyncio.sleep(0, asyncio.get_running_loop())
        request.get_response_sender().send(flags=FINAL)
    """)
    assert server.stop() == 0 and "[stream_0] True" in server.log


def test_draining_has_a_time_limit(repository, serve, tmp_path):
    add_model(repository, "script")
    server = serve("--exit-timeout-secs=0")
    running, (worker,) = busy(server, tmp_path), server.children()
    assert server.stop() == 0
    assert running.getresponse().status == 503
    eventually(lambda: not is_alive(worker))


def test_a_signal_stops_a_server_that_is_still_loading(repository, tmp_path):
    stuck = f"pathlib.Path('{tmp_path}/pid').write_text(f'{{os.getpid()}} '); time.sleep(999)"
    add_model(repository, "script", code=with_initialize(stuck))
    with subprocess.Popen(serve_command(repository)) as server:
        eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        server.send_signal(signal.SIGINT)
        assert server.wait(TIMEOUT) == 0
    eventually(lambda: not is_alive(int((tmp_path / "pid").read_text())))


def test_sigkill_of_the_server_leaves_no_process_or_file(repository, serve, tmp_path):
    add_model(repository, "script", SCRIPTED_CONFIG + "instance_group { count: 3 }")
    (scratch := tmp_path / "scratch").mkdir()
    before = set(os.listdir("/dev/shm"))
    server = serve(env={"TMPDIR": str(scratch)})
    helper = server.evaluate("__import__('subprocess').Popen(['sleep', '999']).pid")
    running, workers = busy(server, tmp_path), server.children()
    os.kill(workers[-1], signal.SIGSTOP)
    server.process.kill()
    eventually(lambda: not any(map(is_alive, [*workers, helper])))
    assert len(workers) == 3 and not os.listdir(scratch) and set(os.listdir("/dev/shm")) <= before
    running.close()
