"""`tensorferry top`."""

import json
import os
import pty
import subprocess
import sys
import uuid

import numpy as np
import pytest
from support import MIB, TIMEOUT

import tensorferry as ferry

TOP = [sys.executable, "-m", "tensorferry", "top"]


def top(*arguments):
    return subprocess.run([*TOP, *arguments], capture_output=True, text=True, timeout=TIMEOUT)


@pytest.fixture
def name():
    return str(uuid.uuid4())


def test_it_says_who_holds_the_memory(name):
    arena = ferry.Arena.open(name, limit=64 * MIB)
    arena.store.put("weights\x1b[2J", np.zeros(2 * MIB, "uint8"))
    _held = ferry.empty(MIB, "uint8", arena=arena), arena.store.get("weights\x1b[2J")
    for _ in range(3):
        arena.queue("frames", maxsize=8).put(np.zeros(1024, "uint8"))
    _keyless = ferry.Queue(arena=arena)

    report = json.loads(top(name, "--json").stdout)
    (member,) = report.pop("members")
    assert member.pop("command").split() == " ".join(sys.orig_argv).split()
    assert member == {"pid": os.getpid(), "bytes": 3 * MIB, "unshared_bytes": MIB}
    assert report.pop("reserved_bytes") >= 3 * MIB
    assert report == {
        "name": name,
        "limit": 64 * MIB,
        "live_bytes": 3 * MIB + 3072,
        "copied_bytes": 2 * MIB + 3072,
        "queues": [
            {"key": "frames", "depth": 3, "maxsize": 8, "bytes": 3072},
            {"key": None, "depth": 0, "maxsize": 0, "bytes": 0},
        ],
        "store": [{"key": "weights\x1b[2J", "version": 1, "bytes": 2 * MIB}],
    }

    text = " ".join(top(name).stdout.split())
    assert f"{os.getpid()} 3.0 MiB 1.0 MiB" in text
    assert "3 8 3.0 KiB frames" in text and r"1 2.0 MiB weights\x1b[2J" in text


def test_text_that_the_output_cannot_encode_is_escaped(name, monkeypatch):
    (arena := ferry.Arena.open(name + "é")).store.put("重み", 1)
    arena.queue("ß")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    text = top(name + "é").stdout
    assert all(it in text for it in (r"\xe9:", r"\u91cd\u307f", r"\xdf"))


def test_on_a_terminal_it_follows_the_arena_and_does_not_keep_it_alive(name, no_gc):
    arena = ferry.Arena.open(name, linger=0)
    screen, terminal = pty.openpty()
    hurried = "from tensorferry._cli import main, top; top.REFRESH_INTERVAL = 0.05; exit(main())"
    command = [sys.executable, "-c", hurried, "top", name]
    with subprocess.Popen(command, stdout=terminal, stderr=subprocess.PIPE) as live:
        os.close(terminal)
        with open(screen, "rb") as lines:
            assert b"0 B live" in lines.readline()
            arena.store.put("later", 1)
            next(line for line in lines if b"later" in line)
            del arena
            assert live.wait(TIMEOUT) == 1
        assert b"no arena is named" in live.stderr.read()


def test_a_missing_or_bad_name_is_an_error_and_creates_nothing(name):
    causes = {name: "no arena is named", "": "cannot name an arena", "\udcff": "not UTF-8"}
    for bad, cause in causes.items():
        done = top(bad)
        assert (done.returncode, done.stdout) == (1, "")
        assert done.stderr.startswith("tensorferry: ") and cause in done.stderr


def test_a_reader_that_leaves_early_gets_no_traceback(name):
    arena = ferry.Arena.open(name)
    for number in range(5000):
        arena.store.put(str(number), None)
    assert "and 4,985 more" in top(name).stdout
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*TOP, name, "--json"], **pipes) as long:
        assert long.stdout.readline() == b"{\n"
        long.stdout.close()
        assert long.stderr.read() == b""
