"""What a model's author has: stacks, a verbose log, `--dev`, `check-models` and `top`."""

import contextlib
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys

import pytest
from support import TIMEOUT, eventually
from support.serving import (
    ECHO,
    SCRIPTED,
    SCRIPTED_CONFIG,
    Endpoint,
    add_model,
    echoed,
    script,
    serve_command,
    serving,
)

PARKED = (
    "def parked(): threading.Event().wait()\nthreading.Thread(target=parked, daemon=True).start()\n"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("debugging") / "models"
    for name in ("script", "crashing", "stuck"):
        add_model(models, name)
    add_model(models, "batched", "max_batch_size: 4 " + echoed("a", "INT32", [1]), ECHO)
    with serving(models, "--execute-timeout-secs=3", "--log-verbose=1") as server:
        yield server


def entry(server, start):
    eventually(lambda: start in server.log)
    return next(line for line in server.log.splitlines() if start in line)


@pytest.mark.parametrize(
    ("model", "code"),
    [
        ("crashing", "import ctypes; ctypes.string_at(0)"),
        ("stuck", "import ctypes; ctypes.PyDLL(None).sleep(600)"),
    ],
)
def test_a_worker_that_crashes_or_times_out_leaves_each_threads_stack(server, model, code):
    assert server.ask(f"{model}/infer", script(PARKED + code))[0] == 503
    dump = entry(server, f"[{model}_0] ")
    assert "in parked" in dump and "in run" in dump and "in execute" in dump


def test_a_signal_asks_a_live_worker_for_its_stacks(server):
    pid = server.evaluate("os.getpid()")
    server.run(PARKED + "return [text('')]")
    server.process.send_signal(signal.SIGUSR1)
    assert "parked" in entry(server, "[script_0] asked for its stacks")
    assert server.evaluate("os.getpid()") == pid


def test_a_verbose_log_shows_each_request(server):
    server.ask("script/infer", script("1 / 0", id="mine"))
    assert "code BYTES [1]" in entry(server, "request 'mine' to 'script' version 1 has")
    assert "ZeroDivisionError" in entry(server, "request 'mine' to 'script' version 1 took")
    server.ask("pair/infer", b"{")
    assert entry(server, "POST /v2/models/pair/infer 404")


def test_top_shows_what_each_model_does(server):
    request = {"inputs": [{"name": "a", "datatype": "INT32", "shape": [3, 1], "data": [1, 2, 3]}]}
    command = [sys.executable, "-m", "tensorferry", "top", server.metrics]
    server.ask("batched/infer", request)
    with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE) as top:
        while top.poll() is None:
            server.ask("batched/infer", request)
        row = json.load(top.stdout)["models"][0]
    assert (row["model"], row["batch_size"], row["workers"]) == ("batched/1", 3, 1)
    assert row["rate"] > 0 and 0 < row["p50_seconds"] <= row["p99_seconds"] and row["bytes"] > 1e6
    assert re.search(r"P99.*MODEL\n.* MiB  batched/1", subprocess.check_output(command, text=True))
    wrong = subprocess.run([*command[:-1], server.http], capture_output=True, text=True)
    assert wrong.returncode == 1 and "not the metrics port" in wrong.stderr


def test_dev_gives_breakpoint_the_terminal_and_reloads_on_save(tmp_path):
    folder = add_model(
        tmp_path, "script", SCRIPTED_CONFIG + "instance_group { count: 3 kind: KIND_CPU }"
    )
    add_model(tmp_path, "unwanted", code="syntax error")
    (ours, theirs), shown = pty.openpty(), ""

    def read_until(text):
        nonlocal shown
        while text not in shown:
            assert select.select([ours], [], [], TIMEOUT)[0], shown
            shown += os.read(ours, 4096).decode()

    command = ["setsid", "--ctty", *serve_command(tmp_path, "--dev", "--load-model=script")]
    with (
        subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(process.kill)
        os.close(theirs)
        read_until("\r\n\r\nServing HTTP")
        read_until(")\r\n\r\n")
        server = Endpoint(*re.findall(r"Serving \w+ on (\S+)", shown))
        waiting = server.send(
            "/v2/models/script/infer", script("x = 6\nbreakpoint()\nreturn [text(x)]")
        )
        read_until("(Pdb)")
        os.write(ours, b"p x * 1111\nc\n")
        read_until("6666")
        assert waiting.getresponse().status == 200
        (file := folder / "1/model.py").write_text(file.read_text() + "\nSAVED = 1\n")
        eventually(lambda: server.evaluate("'SAVED' in globals()"))
        assert "unwanted" not in shown
        os.close(ours)
        assert process.wait(TIMEOUT) == 0


def ensemble(step, theirs="text"):
    return f"""platform: "ensemble"
        input {{ name: "code" data_type: TYPE_STRING dims: 1 }}
        output {{ name: "text" data_type: TYPE_STRING dims: 1 }}
        ensemble_scheduling {{ step {{ model_name: "{step}" model_version: -1
          input_map {{ key: "code" value: "code" }}
          output_map {{ key: "{theirs}" value: "text" }} }} }}"""


def test_check_models_says_why_each_would_not_load_and_runs_none(tmp_path):
    models, trap = tmp_path / "models", f"\nopen('{tmp_path}/ran', 'w')\n"
    warmup = """model_warmup { name: "w" batch_size: 1
        inputs { key: "code" value { data_type: TYPE_STRING dims: 1 input_data_file: "gone" } } }"""
    cases = {
        "good": (SCRIPTED_CONFIG, "ok", ""),
        "bare": (None, "ok", ""),
        "chain": (ensemble("good"), "ok", ""),
        "unsure": (ensemble("bare"), "unknown", "'bare'"),
        "unsure_too": (ensemble("unsure"), "unknown", "'bare'"),
        "misfit": (ensemble("good", "txt"), "FAILS", "txt"),
        "typo": ("max_batch: 1", "FAILS", "config.pbtxt:1"),
        "cold": (SCRIPTED_CONFIG + warmup, "FAILS", "gone"),
        "syntax": (SCRIPTED_CONFIG, "FAILS", "SyntaxError"),
        "lacking": (SCRIPTED_CONFIG, "FAILS", "helper.py:1: "),
        "relative": (SCRIPTED_CONFIG, "FAILS", "'.absent'"),
        "nested": (SCRIPTED_CONFIG, "FAILS", "util.py: SyntaxError"),
        "extended": (SCRIPTED_CONFIG, "ok", ""),
        "graph": ('backend: "onnxruntime"', "FAILS", "model.onnx"),
    }
    for name, (config, *_) in cases.items():
        add_model(models, name, config, "def (" if name == "syntax" else SCRIPTED + trap)
    (models / "graph/1/model.onnx").write_text("version https://git-lfs")
    (models / "lacking/1/helper.py").write_text("import no_such_package" + trap)
    (models / "nested/1/lib").mkdir()
    (models / "nested/1/lib/util.py").write_text("def (")
    for name, start in {
        "lacking": "import helper",
        "relative": "from .absent import x",
        "nested": "from lib import util",
        "extended": "from sys import path; path.append('elsewhere'); import from_there",
    }.items():
        (file := models / name / "1/model.py").write_text(f"{start}\n{file.read_text()}")
    command = [sys.executable, "-m", "tensorferry", "check-models", models]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    found = {it[1]: (it[0], it[2]) for it in re.findall(r"^(\w+) +(\w+)(.*)", done.stdout, re.M)}
    for name, (_, verdict, cause) in cases.items():
        assert found[name][0] == verdict and cause in found[name][1], done.stdout
    assert done.returncode == 1 and not (tmp_path / "ran").exists()
