"""Logs where a worker is: at SIGUSR1, and while its load is slow."""

import faulthandler
import os
import select
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

from triton_python_backend_utils import Logger

# The server logs which step it waits for at the same times.
FIRST_INTERVAL = 10
MAX_INTERVAL = 600

# `faulthandler` writes in many pieces, and is done once none has come for this long.
QUIET_TIME = 0.05


class Watchdog:
    """A thread that takes the GIL to read the stacks. `faulthandler` needs no GIL, but reading
    other threads' stacks without it can crash a process that is only slow."""

    def __init__(self) -> None:
        self.is_loading = True
        self._signalled, wake = os.pipe()
        os.set_blocking(wake, False)
        # Only to wake the thread. A handler in Python would wait for the main one, which is stuck.
        faulthandler.register(signal.SIGUSR1, wake, all_threads=False)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def _wait(self, timeout: float | None) -> bool:
        poll = select.poll()
        poll.register(self._signalled, select.POLLIN)
        return bool(poll.poll(timeout and 1000 * timeout) and os.read(self._signalled, 1 << 16))

    def _watch(self) -> None:
        waited, interval = 0, FIRST_INTERVAL
        while True:
            if self._wait(interval if self.is_loading else None):
                while self._wait(QUIET_TIME):
                    pass
                Logger.log_warn("asked for its stacks\n" + "".join(_stacks()))
            elif self.is_loading:
                waited += interval
                interval = min(waited, MAX_INTERVAL)
                Logger.log_warn(f"still loading after {waited} s\n" + "".join(_stacks()))


def _stacks() -> Iterator[str]:
    frames = sys._current_frames()
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and (frame := frames.get(thread.ident or 0)):
            yield _format(f"Thread {thread.name}", [it for it, _ in traceback.walk_stack(frame)])
    # A coroutine that waits is on no thread's stack.
    if "asyncio" in sys.modules:
        from tensorferry._stub.execution import _runner

        if _runner.cache_info().currsize:
            for task in sys.modules["asyncio"].all_tasks(_runner().get_loop()):
                yield _format(task.get_name(), list(_awaited(task.get_coro()))[::-1])


def _awaited(coroutine: object) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = getattr(coroutine, "cr_await", None)


def _format(title: str, frames: list[FrameType]) -> str:
    """Innermost first, as in the report of an exception."""
    lines = [
        f"  {frame.f_code.co_filename}({frame.f_lineno}): {frame.f_code.co_name}\n"
        for frame in frames
        if not frame.f_code.co_filename.startswith("<frozen importlib")
    ]
    return f"{title} is at:\n" + "".join(lines)
