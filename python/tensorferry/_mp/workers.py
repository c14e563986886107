"""The long-lived processes of pools, executors and loaders.

Each ends with its parent, however that ends, and pins none of the parent's memory in vain.
"""

import fcntl
import os
import signal
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection, Pipe
from multiprocessing.process import BaseProcess
from typing import Any

from tensorferry._errors import PeerDiedError
from tensorferry._mp.inheritance import release_unreachable
from tensorferry._mp.spawning import process_class

# The parent's end of a pipe to each worker. Nothing is ever written to it.
_parent_pipes: weakref.WeakKeyDictionary[BaseProcess, Connection] = weakref.WeakKeyDictionary()


class WorkerDiedError(PeerDiedError, BrokenProcessPool):
    """Also what `ProcessPoolExecutor` and torch's loader raise, so that `except` still works."""


def cpu_count() -> int:
    """The CPUs that this process may use. Since Python 3.13, `PYTHON_CPU_COUNT` overrides it."""
    count = getattr(os, "process_cpu_count", None)
    return (count() or 1) if count else len(os.sched_getaffinity(0))


def describe_exit(code: int | None) -> str:
    if code is None:
        return "ended"
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"


def has_ended(process: BaseProcess) -> bool:
    """A process has no exit code if the program ignores SIGCHLD, or has itself waited for it."""
    if process.exitcode is not None:
        return True
    assert process.pid is not None
    try:
        os.kill(process.pid, 0)
    except ProcessLookupError:
        # A fork server may be about to send the code.
        process.join()
        return True
    except PermissionError:
        pass
    return False


def worker_process(
    context: Any, target: Callable[..., object], args: Iterable[Any], *, release: bool = True
) -> BaseProcess:
    """An unstarted process. With `release`, a fork gives up memory it cannot reach."""
    theirs, ours = Pipe(duplex=False)
    release = release and context.get_start_method() == "fork"
    arguments = (theirs, release, target, *args)
    process: BaseProcess = process_class(context)(target=_work, args=arguments)
    _parent_pipes[process] = ours
    return process


def _work(
    parent_pipe: Connection, release: bool, target: Callable[..., object], *args: Any
) -> None:
    _end_with(parent_pipe)
    if release:
        release_unreachable()
    target(*args)


def _end_with(parent_pipe: Connection) -> None:
    """Has the kernel kill this process when the pipe's other end closes.

    Unlike a watching thread, that needs no GIL. Unlike `PR_SET_PDEATHSIG`, it is not set off by the
    end of the thread that forked, and works under a fork server.
    """
    fcntl.fcntl(parent_pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(parent_pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(parent_pipe, fcntl.F_SETFL, os.O_ASYNC)
    if parent_pipe.poll():
        signal.raise_signal(signal.SIGKILL)


def _close_parent_pipes() -> None:
    """Or any forked child would keep the workers of its dead parent alive."""
    while _parent_pipes:
        _parent_pipes.popitem()[1].close()


os.register_at_fork(after_in_child=_close_parent_pipes)
