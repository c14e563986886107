"""`tensorferry doctor`."""

import json
import os
import subprocess
import sys

import numpy as np
from support import TIMEOUT, WITH_PLUGINS

import tensorferry as ferry
from tensorferry._cli import doctor, doctor_checks


def examine(*flags, **env):
    command = [sys.executable, "-m", "tensorferry", "doctor", *flags]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=2 * TIMEOUT, env=os.environ | env
    )


def add_package(folder, name, version, entry_points=""):
    (info := folder / f"{name}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(f"[tensorferry.backends]\n{entry_points}\n")
    return f"{folder}:{os.getenv('PYTHONPATH', '')}".rstrip(":")


def test_a_healthy_machine():
    done = examine("--json", **WITH_PLUGINS)
    checks = {it["name"]: it for it in json.loads(done.stdout)["checks"]}
    assert done.returncode == 0, done.stdout
    names = "python memory cgroup ulimit /proc arena fork spawn forkserver sim:0 unshared:0"
    assert {checks[name]["status"] for name in names.split()} == {"ok"}
    assert checks["numpy"]["detail"] == np.__version__
    assert checks["tensorferry"]["detail"].startswith(ferry.__version__)


def test_each_failure_says_what_to_do(tmp_path):
    path = add_package(tmp_path, "torch", "2.3.1+cpu", "broken = no_such_module:path")
    done = examine(PYTHONPATH=path, TENSORFERRY_ARENA_LIMIT="8MiB")
    lines = done.stdout.splitlines()
    advice = {
        it.split()[1]: lines[at + 1] for at, it in enumerate(lines) if it.startswith("FAILED")
    }
    assert (done.returncode, sorted(advice)) == (1, ["arena", "broken", "torch"])
    assert "TENSORFERRY_ARENA_LIMIT" in advice["arena"] and "2.4 or later" in advice["torch"]
    assert "Reinstall" in advice["broken"] and lines[-1].startswith("3 of ")


def test_a_library_that_is_installed_but_broken_fails(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise OSError('libtorch.so is missing')")
    monkeypatch.setenv("PYTHONPATH", add_package(tmp_path, "torch", "2.9"))
    failure = "import torch", "failed", "OSError: libtorch.so is missing", "Reinstall torch."
    assert doctor._run("import torch") == [failure]


def test_too_few_descriptors_are_named():
    command = ["prlimit", "--nofile=8", sys.executable, "-m", "tensorferry", "doctor"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * TIMEOUT)
    assert (done.returncode, done.stderr) == (1, "") and "ulimit -n" in done.stdout


def test_a_driver_that_crashes_costs_only_its_own_check(tmp_path):
    (tmp_path / "crashing.py").write_text("import signal; signal.raise_signal(signal.SIGKILL)")
    done = examine("--json", PYTHONPATH=add_package(tmp_path, "bad", "1", "bad = crashing:path"))
    checks = {it["name"]: it for it in json.loads(done.stdout)["checks"]}
    assert checks["devices"]["detail"] == "the check crashed: Killed"
    assert (done.returncode, checks["spawn"]["status"]) == (1, "ok")


def test_a_check_that_hangs_is_ended(tmp_path, monkeypatch):
    (tmp_path / "hanging.py").write_text("import time; time.sleep(999)")
    monkeypatch.setenv("PYTHONPATH", add_package(tmp_path, "bad", "1", "bad = hanging:path"))
    monkeypatch.setattr(doctor, "_TIMEOUT", 1)
    assert doctor._run("devices")[-1][:3] == ("devices", "failed", "the check hung for 1 s")


def test_the_least_limit_of_the_groups_above_counts(monkeypatch):
    files = {
        "/proc/self/cgroup": "4:cpu:/other\n3:memory:/old\n0::/pod/box",
        "/sys/fs/cgroup/memory/old/memory.limit_in_bytes": str(2**63 - 4096),
        "/sys/fs/cgroup/pod/box/memory.max": "max",
        "/sys/fs/cgroup/pod/memory.high": str(2**30),
        "/sys/fs/cgroup/memory.max": str(2**32),
    }
    monkeypatch.setattr(doctor_checks, "_read", lambda path: files.get(str(path), ""))
    assert ("cgroup", "ok", "memory.high is 1.0 GiB", None) in doctor_checks._limits()
