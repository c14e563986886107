"""Connections have limits in number, time and memory, and none keeps the server from stopping."""

import contextlib
import resource
import signal
import socket
import subprocess
from pathlib import Path

import grpc
import pytest
from support import MIB, TIMEOUT, eventually
from support.grpc import scripted, summary
from support.serving import SCRIPTED, add_model, binary, script, serve_command
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

INFER = "/v2/models/script/infer"
HALF_A_HEADER = b"GET /v2 HTTP/1.1\r\nHost: "
# That of HTTP/2, and an empty frame of settings.
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
PING, GOAWAY = 6, 7
NO_BODY = f"POST {INFER} HTTP/1.1\r\nContent-Length: 9\r\n\r\n".encode()
# A frame of headers that says POST, http and /, with no message behind it.
NO_MESSAGE = PREFACE + bytes([0, 0, 3, 1, 4, 0, 0, 0, 1, 0x83, 0x86, 0x84])


@pytest.fixture
def repository(repository):
    add_model(repository, "script", code=SCRIPTED + "\ndef finalize(self): pb.Logger.log('bye')")
    return repository


@pytest.fixture
def connect():
    with contextlib.ExitStack() as sockets:

        def connect(server, first_bytes, address=None):
            connection = sockets.enter_context(server.connect(address))
            connection.sendall(first_bytes)
            return connection

        yield connect


def until_closed(connection):
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(MIB):
            pass


def frame_types(connection):
    with connection.makefile("rb") as frames:
        while head := frames.read(9):
            frames.read(int.from_bytes(head[:3]))
            yield head[3]


def gated(folder, answer="text('done')"):
    return f"open('{folder}/begun', 'w'); wait_for('{folder}/gate'); return [{answer}]"


def test_unfinished_headers_time_out_and_an_idle_connection_does_not(serve, connect):
    server = serve()
    (idle := server.send("/v2")).getresponse().read()
    (reused := server.send("/v2")).getresponse().read()
    reused.sock.sendall(HALF_A_HEADER)
    unfinished = [connect(server, HALF_A_HEADER), connect(server, b"", server.grpc), reused.sock]
    unfinished.append(connect(server, HALF_A_HEADER, server.metrics))
    for connection in unfinished:
        until_closed(connection)
    idle.request("GET", "/v2")
    assert idle.getresponse().status == 200


@pytest.mark.parametrize(
    "first_bytes", [HALF_A_HEADER, NO_BODY, NO_BODY.replace(b"script", b"absent"), NO_MESSAGE]
)
def test_at_the_limit_connections_that_only_wait_make_room(serve, connect, tmp_path, first_bytes):
    server = serve("--max-connections=8")
    running = server.send(INFER, script(gated(tmp_path)))
    eventually((tmp_path / "begun").exists)
    for _ in range(40):
        connection = connect(server, first_bytes, server.grpc if PREFACE in first_bytes else None)
        # Where the server says something, it has then seen the request.
        if PREFACE in first_bytes or b"absent" in first_bytes:
            assert connection.recv(1)
    assert server.is_ready()
    assert server.count("tensorferry_dropped_connections_total") >= 30
    assert server.log.count("--max-connections") == 1
    (tmp_path / "gate").touch()
    assert running.getresponse().status == 200


def test_idle_connections_hold_little_memory(serve):
    server, count = serve(), min(400, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
    request = binary("data", "UINT8", [600_000], bytes(600_000), **script("return [text('')]"))
    before, connections = server.memory("RssAnon"), []
    for _ in range(count):
        connections.append(server.send(INFER, *request))
        connections[-1].getresponse().read()
    eventually(lambda: server.memory("RssAnon") - before < count * 40_000)
    for connection in connections:
        connection.request("POST", INFER, *request)
        assert connection.getresponse().status == 200
        connection.close()
    eventually(lambda: server.memory("RssAnon") - before < 8 * MIB)


def test_tcp_probes_a_silent_client(serve, connect):
    server = serve()
    port = connect(server, PREFACE, server.grpc).getsockname()[1]

    def has_keepalive_timer():
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        return any(row[2].endswith(f":{port:04X}") and row[5].startswith("02:") for row in rows)

    eventually(has_keepalive_timer)


def test_a_grpc_client_that_answers_no_ping_is_closed(serve, connect):
    server = serve("--grpc-keepalive-time=100", "--grpc-keepalive-timeout=100")
    assert PING in list(frame_types(connect(server, PREFACE, server.grpc)))
    assert "ignoring" not in server.log


def test_an_old_grpc_connection_is_sent_away_and_its_requests_finish(serve, connect, tmp_path):
    server = serve("--grpc-max-connection-age=100")
    with grpc.insecure_channel(server.grpc) as channel:
        request = scripted(gated(tmp_path), "script")
        responses = GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request]))
        eventually((tmp_path / "begun").exists)
        assert GOAWAY in frame_types(connect(server, PREFACE, server.grpc))
        (tmp_path / "gate").touch()
        assert summary(next(responses))[1] == "done"


def test_the_grace_of_an_old_grpc_connection_ends(serve, tmp_path):
    server = serve("--grpc-max-connection-age=100", "--grpc-max-connection-age-grace=100")
    with grpc.insecure_channel(server.grpc) as channel, pytest.raises(grpc.RpcError) as raised:
        GRPCInferenceServiceStub(channel).ModelInfer(scripted(gated(tmp_path), "script"), TIMEOUT)
    assert raised.value.code() == grpc.StatusCode.UNAVAILABLE


def test_connections_with_no_request_do_not_delay_the_exit(serve, connect):
    server = serve("--exit-timeout-secs=1000")
    connect(server, HALF_A_HEADER)
    connect(server, b"", server.grpc)
    connect(server, PREFACE, server.grpc)
    assert server.is_ready() and server.stop() == 0 and "[script_0] bye" in server.log


def test_a_body_that_never_comes_does_not_use_up_the_time_to_exit(serve, connect):
    server = serve("--exit-timeout-secs=1000")
    connect(server, NO_BODY)
    connect(server, NO_MESSAGE, server.grpc)
    assert server.is_ready() and server.stop() == 0 and "[script_0] bye" in server.log


def test_no_number_of_sigterms_loses_a_request_or_the_end_of_a_response(serve, connect, tmp_path):
    server, size = serve(), 16 * MIB
    code = gated(tmp_path, f"blob(np.zeros({size}, 'u1'))")
    running = server.send(INFER, script(code, parameters={"binary_data_output": True}))
    eventually((tmp_path / "begun").exists)
    unfinished = connect(server, HALF_A_HEADER)
    server.process.terminate()
    eventually(lambda: "draining" in server.log)
    server.process.terminate()
    until_closed(unfinished)
    (tmp_path / "gate").touch()
    response = running.getresponse()
    server.process.terminate()
    assert len(response.read()) > size
    assert server.stop() == 0 and "[script_0] bye" in server.log


def test_sigint_during_the_drain_stops_at_once(serve, tmp_path):
    server = serve("--exit-timeout-secs=1000")
    with contextlib.closing(server.send(INFER, script(gated(tmp_path)))):
        eventually((tmp_path / "begun").exists)
        server.process.send_signal(signal.SIGINT)
        eventually(lambda: "draining" in server.log)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(TIMEOUT) == 1


def test_why_a_start_failed_is_in_the_log_file(repository, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flag, cause in [
            (f"--http-port={taken.getsockname()[1]}", "cannot serve HTTP"),
            ("--arena-size=1", "--arena-size"),
            (f"--model-repository={tmp_path}/absent", "absent"),
        ]:
            command = serve_command(repository, flag, f"--log-file={tmp_path}/file")
            assert subprocess.run(command, capture_output=True, timeout=TIMEOUT).returncode == 1
            assert cause in (tmp_path / "file").read_text()
