"""The long-lived processes of pools, executors and loaders.

Each ends with its parent, however that ends, and pins none of the parent's memory in vain.
"""

import fcntl
import os
import signal
import weakref
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, Pipe
from multiprocessing.process import BaseProcess
from typing import Any

from tensorferry._mp.inheritance import release_unreachable

# The parent's end of a pipe to each worker. Nothing is ever written to it.
_lifelines: weakref.WeakKeyDictionary[BaseProcess, Connection] = weakref.WeakKeyDictionary()


def worker_process(
    context: Any, target: Callable[..., object], args: Iterable[Any], *, sheds: bool = True
) -> BaseProcess:
    """A process that is yet to be started. If forked, it `sheds` the memory it cannot reach."""
    theirs, ours = Pipe(duplex=False)
    sheds = sheds and context.get_start_method() == "fork"
    process: BaseProcess = context.Process(target=_work, args=(theirs, sheds, target, *args))
    _lifelines[process] = ours
    return process


def _work(lifeline: Connection, sheds: bool, target: Callable[..., object], *args: Any) -> None:
    _end_with(lifeline)
    if sheds:
        release_unreachable()
    target(*args)


def _end_with(lifeline: Connection) -> None:
    """Has the kernel kill this process when the pipe's other end closes.

    Unlike a watching thread, that needs no GIL. Unlike `PR_SET_PDEATHSIG`, it is not set off by the
    end of the thread that forked, and works under a fork server.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if lifeline.poll():
        signal.raise_signal(signal.SIGKILL)


def _close_lifelines() -> None:
    """Or any forked child would keep the workers of its dead parent alive."""
    while _lifelines:
        _lifelines.popitem()[1].close()


os.register_at_fork(after_in_child=_close_lifelines)
