"""Tasks that a spawned worker imports quickly, and checks that every kind of worker must pass."""

import signal
import subprocess
import sys

from support import eventually, is_alive


def double(value):
    return value * 2


def fill(array, value):
    array[:] = value


def die():
    signal.raise_signal(signal.SIGKILL)


def assert_no_orphans(setup):
    """Kills a program whose `setup` has set `pids`. It also has a child that is no worker."""
    program = f"""if True:
        import os, sys, tensorferry as ferry
        {setup}
        if os.fork():
            print(*pids, flush=True)
        sys.stdin.read()
        os._exit(0)
    """
    with subprocess.Popen(
        [sys.executable, "-W", "ignore", "-c", program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as parent:
        pids = [int(pid) for pid in parent.stdout.readline().split()]
        assert pids and all(map(is_alive, pids))
        parent.kill()
        eventually(lambda: not any(map(is_alive, pids)))


class FailsToUnpickle:
    def __reduce__(self):
        return divmod, (1, 0)
