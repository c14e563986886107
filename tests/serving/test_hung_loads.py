"""Loads that hang, and loads of a model that hangs."""

import os
import re
import signal

import pytest
from support import eventually, is_alive
from support.pipelines import add_ensemble, add_step
from support.serving import SCRIPTED, SCRIPTED_CONFIG, add_model, control, parameter, script, tensor

EXPLICIT = "--model-control-mode=explicit"


class Trap:
    """A model's code that hangs if the trap is set when it gets there."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.set()

    def code(self, hang="time.sleep(999)"):
        mark = f"open(f'{self.folder}/{{os.getpid()}}', 'w')"
        return f"if os.path.exists('{self.folder}.set'): {mark}; {hang}"

    def in_initialize(self):
        return SCRIPTED.replace("self.args = args", self.code())

    def set(self):
        self.folder.with_suffix(".set").touch()

    def caught(self, count=1):
        """Waits for that many workers, lets later ones pass, and returns their pids."""
        eventually(lambda: len(os.listdir(self.folder)) == count)
        self.folder.with_suffix(".set").unlink()
        return [int(it) for it in os.listdir(self.folder)]


@pytest.fixture
def trap(tmp_path):
    return Trap(tmp_path / "trap")


def begin_load(server, name):
    return server.send(f"/v2/repository/models/{name}/load", b"")


def is_called_off(load, by):
    response = load.getresponse()
    return response.status == 400 and f"called off by {by}" in response.read().decode()


@pytest.mark.parametrize("step", ["environment", "import", "initialize", "warm-up"])
def test_an_unload_calls_off_a_load(repository, serve, trap, tmp_path, step):
    config, code = SCRIPTED_CONFIG, trap.in_initialize()
    if step == "environment":
        (python := tmp_path / "environment/bin/python").parent.mkdir(parents=True)
        python.write_text(f"#!/bin/sh\ntouch {trap.folder}/$$; exec sleep 999")
        python.chmod(0o755)
        config += parameter("EXECUTION_ENV_PATH", tmp_path / "environment")
    elif step == "import":
        code = trap.code()
    elif step == "warm-up":
        config, code = "model_warmup { batch_size: 1 }", f"def execute(self, _):\n  {trap.code()}"
    add_model(repository, "hung", config, code)
    server = serve(EXPLICIT)
    load = begin_load(server, "hung")
    (pid,) = trap.caught()
    assert control(server, "unload", "hung")[0] == 200 and is_called_off(load, "an unload")
    eventually(lambda: not is_alive(pid))
    assert server.is_ready() and server.states() == {"hung": None}


def test_a_load_of_other_files_calls_off_a_load(repository, serve, trap):
    folder = add_model(repository, "script", code=trap.in_initialize())
    server = serve(EXPLICIT)
    load = begin_load(server, "script")
    (pid,) = trap.caught()
    (folder / "1/weights").touch()
    assert control(server, "load", "script")[0] == 200 and is_called_off(load, "a newer load")
    eventually(lambda: not is_alive(pid))
    assert server.evaluate("1") == 1


def test_after_ten_seconds_a_hang_is_logged_and_a_load_replaces_it(repository, serve, trap):
    """One test, so that its cases share the wait."""
    add_model(repository, "plain", code=trap.in_initialize())
    waits = f"\nasync def fetch(self):\n  {trap.code('await asyncio.sleep(999)')}"
    waits += "\nasync def initialize(self, _): await self.fetch()"
    add_model(repository, "async", code=SCRIPTED + waits)
    add_model(repository, "script")
    server = serve(EXPLICIT, "--load-model=script")
    loads = [begin_load(server, name) for name in ("plain", "async")]
    stuck = server.send("/v2/models/script/infer", script(trap.code()))
    pids = trap.caught(3)
    reload = begin_load(server, "script")

    for name, innermost in (("plain", "initialize"), ("async", "fetch")):
        stack = rf"\[{name}_0\] still loading after 10 s.* is at:.*model.py\(\d+\): {innermost}"
        eventually(lambda stack=stack: re.search(stack, server.log))
        eventually(lambda name=name: f"'{name}' has waited 10 s for initialize" in server.log)
        loads.append(begin_load(server, name))
    assert [load.getresponse().status for load in (*loads, reload)] == [200] * 5
    assert not {server.evaluate("os.getpid()", it) for it in ("plain", "async", "script")} & {*pids}
    stuck.close()


def test_a_load_replaces_workers_that_say_that_they_are_not_ready(repository, serve):
    add_model(
        repository, "script", code=SCRIPTED + "\nok = True\ndef is_ready(self): return self.ok"
    )
    server = serve(EXPLICIT, "--load-model=script")
    server.evaluate("setattr(self, 'ok', False)")
    assert not server.is_ready()
    assert control(server, "load", "script")[0] == 200 and server.is_ready()


def test_a_load_keeps_a_worker_that_is_only_busy(repository, serve, trap):
    add_model(repository, "script")
    server = serve(EXPLICIT, "--load-model=script")
    code = trap.code("time.sleep(0.3)") + "\nreturn [text('')]"
    busy = server.send("/v2/models/script/infer", script(code))
    pids = trap.caught()
    assert control(server, "load", "script")[0] == 200 and busy.getresponse().status == 200
    assert [server.evaluate("os.getpid()")] == pids


def test_an_unload_ends_a_restart_that_hangs(repository, serve, trap):
    trap.caught(0)
    add_model(repository, "script", code=trap.in_initialize())
    server = serve(EXPLICIT, "--load-model=script")
    trap.set()
    os.kill(*server.children(), signal.SIGKILL)
    (pid,) = trap.caught()
    control(server, "unload", "script")
    eventually(lambda: server.states() == {"script": "unloaded"} and not is_alive(pid))


def test_in_poll_mode_a_load_that_hangs_holds_up_no_other(repository, serve, trap, tmp_path):
    server = serve("--model-control-mode=poll", "--repository-poll-secs=0.05")
    batch = tmp_path / "batch"
    for name in ("mended", "removed"):
        add_model(batch, name, code=trap.in_initialize())
    add_step(batch, "step", "return [out(y=x + 1)]")
    add_ensemble(batch, "pipeline", "step x=x -> y=y")
    batch.replace(repository)
    pids = trap.caught(2)
    add_model(tmp_path, "later").rename(repository / "later")
    eventually(lambda: server.is_ready("pipeline") and server.is_ready("later"))
    assert server.ask("pipeline/infer", {"inputs": [tensor("x", "INT32", [1], [0])]})[0] == 200

    (repository / "mended/1/weights").touch()
    (repository / "removed").rename(tmp_path / "removed")
    eventually(lambda: server.is_ready("mended") and not any(map(is_alive, pids)))
    assert "removed" not in server.states() and server.stop() == 0


def test_in_poll_mode_an_ensemble_waits_for_a_step_from_an_earlier_poll(
    repository, serve, trap, tmp_path
):
    server = serve("--model-control-mode=poll", "--repository-poll-secs=0.05")
    add_step(tmp_path, "step", "return [out(y=x + 1)]")
    with (tmp_path / "step/1/model.py").open("a") as file:
        file.write("\n" + trap.code(f"wait_for('{tmp_path}/gate')"))
    (tmp_path / "step").rename(repository / "step")
    trap.caught()
    add_ensemble(tmp_path, "pipeline", "step x=x -> y=y")
    (tmp_path / "pipeline").rename(repository / "pipeline")
    add_model(tmp_path, "script").rename(repository / "script")
    eventually(lambda: server.is_ready("script"))
    assert server.is_ready()
    (tmp_path / "gate").touch()
    eventually(lambda: server.is_ready("pipeline"))
    assert "failed to load" not in server.log
