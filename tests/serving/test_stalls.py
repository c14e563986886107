"""Streams that stop are ended, on either side, and those that move are left alone."""

import contextlib
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MIB, eventually
from support.serving import DECOUPLED, SCRIPTED_ASYNC, SCRIPTED_CONFIG, add_model, events, script

SENDER = "sender = request.get_response_sender()\n"
STEADY = """
for number in range(15):
    sender.send(text(number))
    {sleep}(0.1)
sender.send(flags=FINAL)
"""
FLOOD = """
while not sender.is_cancelled():
    sender.send({response})
sender.send(flags=FINAL)
"""
OTHER = SENDER + "sender.send(text('other'), FINAL)\n"


def on_a_thread(code):
    return f"threading.Thread(target=exec, args=({code!r}, globals() | locals())).start()"


def add_streams(repository, *names):
    for name in names:
        code = {"code": SCRIPTED_ASYNC} if "async" in name else {}
        add_model(repository, name, SCRIPTED_CONFIG + DECOUPLED, **code)


def test_the_timeout_counts_from_a_requests_last_response(repository, serve):
    add_streams(repository, "plain", "async", "threads")
    server = serve("--execute-timeout-secs=1")
    blocking, awaiting = (STEADY.format(sleep=it) for it in ("time.sleep", "await asyncio.sleep"))
    silent = SENDER + "self.kept = sender\nsender.send(text(0))"
    requests = [(blocking, "plain"), (awaiting, "async"), (on_a_thread(blocking), "threads")]
    with ThreadPoolExecutor(4) as pool:
        moving = [pool.submit(server.stream, SENDER + code, model) for code, model in requests]
        first, last = server.stream(silent, "threads")
    assert first == "0" and "--execute-timeout-secs" in str(last)
    assert [it.result() for it in moving] == [list(map(str, range(15)))] * 3
    assert "model 'threads' was ended" in server.log and "restarting" not in server.log


def test_a_warm_up_that_streams_is_timed_in_the_same_way(repository, serve):
    sample = """model_warmup { batch_size: 1
      inputs { key: "code" value { data_type: TYPE_STRING dims: [1] input_data_file: "code" } } }"""
    folder = add_model(repository, "plain", SCRIPTED_CONFIG + DECOUPLED + sample) / "warmup"
    folder.mkdir()
    code = (SENDER + STEADY.format(sleep="time.sleep")).encode()
    (folder / "code").write_bytes(len(code).to_bytes(4, "little") + code)
    assert serve("--execute-timeout-secs=1").is_ready("plain")


def test_a_stuck_event_loop_is_replaced_and_a_wait_for_a_client_is_not(repository, serve):
    add_streams(repository, "async", "plain")
    server = serve("--execute-timeout-secs=1", f"--stream-buffer-size={MIB}")
    flood = SENDER + FLOOD.format(response="text('x' * 250_000)")
    with contextlib.closing(server.open_stream(flood, "plain")) as paused:
        responses = events(paused.getresponse())
        for _ in range(2):
            (end,) = server.stream("await asyncio.sleep(0); time.sleep(999)", "async")
            assert "was killed: execute timed out" in str(end)
            eventually(lambda: server.is_ready("async"))
        assert {len(next(responses)) for _ in range(60)} == {250_000}


def test_a_model_has_only_so_many_open_requests(repository, serve):
    add_streams(repository, "async")
    server = serve("--max-open-requests=3")
    waits = (
        SENDER + "sender.send(text(0))\nwhile not sender.is_cancelled(): await asyncio.sleep(0.01)"
    )
    streams = [server.open_stream(waits, "async").getresponse() for _ in range(3)]
    status, answer = server.ask("async/generate_stream", {"code": waits})
    assert status == 503 and "--max-open-requests" in answer["error"]
    streams.pop().close()
    other = {"code": OTHER + "await asyncio.sleep(0)"}
    eventually(lambda: server.ask("async/generate", other)[0] == 200)


@pytest.fixture
def small_windows(monkeypatch):
    """With a large buffer, TCP would tell the server of a slow reader only now and then."""

    def connect(address, timeout, *_):
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 << 10)
        connection.settimeout(timeout)
        connection.connect(address)
        return connection

    monkeypatch.setattr(socket, "create_connection", connect)


def test_a_client_that_stops_reading_gives_way_and_a_slow_one_is_kept(
    repository, serve, small_windows
):
    add_streams(repository, "stopped", "async_stopped", "slow")
    server = serve(f"--stream-buffer-size={MIB}")
    flood, pause = SENDER + FLOOD.format(response="text('x' * 250_000)"), "await asyncio.sleep(0)"
    slow = server.open_stream(flood, "slow").getresponse()
    behind_slow = server.open_stream(OTHER, "slow")
    eventually(lambda: server.count("nv_inference_pending_request_count", model="slow"))
    done = threading.Event()

    def read_slowly():
        while not done.wait(0.25):
            slow.read(8 << 10)

    def is_answered_past_a_stopped_client(model, suffix):
        stopped = server.open_stream(flood + suffix, model).getresponse()
        assert server.stream(OTHER + suffix, model) == ["other"]
        return "its client took nothing" in str(list(events(stopped))[-1])

    with ThreadPoolExecutor(3) as pool:
        reader = pool.submit(read_slowly)
        try:
            models, suffixes = ["stopped", "async_stopped"], ["", pause]
            assert all(pool.map(is_answered_past_a_stopped_client, models, suffixes))
            time.sleep(1)
        finally:
            done.set()
    reader.result()
    assert "model 'stopped' was ended" in server.log and "model 'slow'" not in server.log
    slow.close()
    assert list(events(behind_slow.getresponse())) == ["other"]


def test_clients_that_sit_on_responses_are_closed_once_memory_is_short(repository, serve):
    add_model(repository, "script")
    add_model(repository, "other")
    server, binary = serve(f"--arena-size={64 * MIB}"), {"binary_data_output": True}
    large = script(f"return [blob(np.zeros({12 * MIB}, 'u1'))]", parameters=binary)
    unread = [server.send("/v2/models/script/infer", large).getresponse() for _ in range(5)]
    assert [it.status for it in unread] == [200] * 4 + [503]
    assert server.fetch("/v2/models/other/infer", large).status == 200
    eventually(
        lambda: time.sleep(0.1) or server.fetch("/v2/models/script/infer", large).status == 200
    )
    assert "took nothing for 10s while memory is short" in server.log
