"""What several test modules need. It imports no torch, so spawned children start quickly."""

import contextlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
MIB = 1 << 20

# The environment in which another process finds the plug-ins that the tests do.
WITH_PLUGINS = {"PYTHONPATH": f"{ROOT}/tests/site:{os.getenv('PYTHONPATH', '')}".rstrip(":")}

# Only a hang takes this long, however busy the machine is.
TIMEOUT = 60

# Python 3.12 and later warn of a fork beside any thread, a driver's too.
_FORK_WARNING = "ignore:This process:DeprecationWarning"


def start(method, target, *args):
    process = multiprocessing.get_context(method).Process(target=target, args=args)
    process.start()
    return process


def finish(process):
    process.join(TIMEOUT)
    assert process.exitcode == 0


def kill(process):
    process.kill()
    process.join()


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def keepers(mark):
    """The keepers of named arenas that were started with `mark` in the environment."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            environment = (process / "environ").read_bytes()
            if b"TENSORFERRY_KEEPER=" in environment and mark.encode() in environment:
                found.append(int(process.name))
    return found


def eventually(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def run_python(program, *, prefix=(), env=None):
    """Runs a program in a new interpreter. It must succeed in silence on stderr."""
    done = subprocess.run(
        [*prefix, sys.executable, "-W", _FORK_WARNING, "-c", textwrap.dedent(program)],
        capture_output=True,
        text=True,
        timeout=2 * TIMEOUT,
        env={**os.environ, **(env or {})},
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def values(tensor):
    """The elements of a `ferry.Tensor` on any device."""
    return tensor.to("cpu").numpy().tolist()


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def with_small_dev_shm():
    """A prefix for a command, which gives it a /dev/shm of 1 MB where the system allows that."""
    prefix = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none /dev/shm && "$@"', "-"]
    works = shutil.which("unshare") and not subprocess.run([*prefix, "true"]).returncode
    return prefix if works else []


def require(program):
    """`make test` installs no system package. CI does, so there a missing one is a failure."""
    if shutil.which(program) is None:
        import pytest

        (pytest.fail if os.getenv("CI") == "true" else pytest.skip)(f"install {program}")
