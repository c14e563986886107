"""What bad models and bad clients do in the soak test, beside the traffic that must all succeed."""

import contextlib
import gzip
import os
import signal
import time

from support import MIB, eventually
from support.serving import (
    DECOUPLED,
    FILL_ARENA,
    KEEP_INPUTS,
    SCRIPTED,
    SCRIPTED_CONFIG,
    add_model,
    binary,
    control,
    script,
    tensor,
)

FLAGS = [f"--arena-size={256 * MIB}", "--execute-timeout-secs=3"]
# The models that are loaded throughout, with one worker each.
WORKING = ["greedy", "blocked", "edited", "stuck"]

SENDER = "sender = request.get_response_sender()\n"
FREE = "self.kept = []\nreturn [text('')]"
BOMB = gzip.compress(bytes(100 * MIB))


def add_models(repository):
    for name in WORKING:
        add_model(repository, name, SCRIPTED_CONFIG + DECOUPLED * (name in ("blocked", "stuck")))
    add_model(repository, "hung", code=SCRIPTED + "\ndef initialize(self, _): time.sleep(999)")


def keep_inputs(server, rng):
    request = binary("data", "UINT8", [8 * MIB], bytes(8 * MIB), **script(KEEP_INPUTS))
    while (answer := server.ask("greedy/infer", *request))[0] == 200:
        pass
    assert "model 'greedy' is over its share" in answer[1]["error"], answer
    time.sleep(rng.random())
    server.run(FREE, "greedy")
    yield "shares used up"


def waste_connections(server, rng):
    body, headers = binary("a", "UINT8", [15 * MIB], bytes(1000), 15 * MIB)
    headers["Content-Length"] = len(body) - 1000 + 15 * MIB
    with contextlib.ExitStack() as connections:
        for _ in range(20):
            upload = server.send("/v2/models/steady/infer", body, headers)
            connections.enter_context(contextlib.closing(upload))
            connections.enter_context(server.connect()).sendall(b"GET /v2 HTTP/1.1\r\nHo")
            connections.enter_context(server.connect(server.grpc))
        assert server.ask("steady/infer", BOMB, {"Content-Encoding": "gzip"})[0] == 400
        time.sleep(rng.random())
    yield from 60 * ["wasted connections"]


def stop_reading(server, _):
    flood = SENDER + "while not sender.is_cancelled(): sender.send(text('x' * 250_000))"
    with contextlib.closing(server.open_stream(flood, "blocked")) as stopped:
        unread = stopped.getresponse()
        assert server.stream(SENDER + "sender.send(text(1), FINAL)", "blocked") == ["1"]
        unread.close()
    yield "stopped readers"


def edit_and_kill(server, rng):
    file, pid = server.models / "edited/1/model.py", server.evaluate("os.getpid()", "edited")
    loaded = file.read_text()
    file.write_text("raise SystemExit('this was never loaded')")
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: time.sleep(0.05) or server.ask("edited/infer", script(FREE))[0] == 200)
    file.write_text(loaded)
    time.sleep(rng.random())
    yield "restarts past an edit"


def hang(server, _):
    loading = server.send("/v2/repository/models/hung/load", b"")
    moving = "for it in range(16): sender.send(text(it)); time.sleep(0.25)\ntime.sleep(999)"
    *responses, end = server.stream(SENDER + moving, "stuck")
    assert len(responses) == 16 and "execute timed out" in str(end), (responses, end)
    assert control(server, "unload", "hung")[0] == 200
    with contextlib.closing(loading):
        assert loading.getresponse().status == 400
    eventually(lambda: time.sleep(0.05) or server.is_ready("stuck"))
    yield "hangs"


ACTIVITIES = [keep_inputs, waste_connections, stop_reading, edit_and_kill, hang]


def fill_the_arena(server):
    """All that needs no room goes on while a model has taken every byte."""
    server.run(FILL_ARENA, "greedy")
    for model in ("steady", "chain", "caller"):
        status, answer = server.ask(f"{model}/infer", {"inputs": [tensor("a", "UINT8", [1], [7])]})
        assert status == 200 and answer["outputs"][0]["data"] == [7], answer
    assert "dropped" in str(server.stream(SENDER, "blocked")[0])
    assert server.is_ready()
    server.run(FREE, "greedy")
    yield "full arenas"
