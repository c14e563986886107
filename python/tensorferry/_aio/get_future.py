"""`get_async`, of a queue or a subscription.

A message leaves the queue only at the moment when somebody is given it: in `done`, `wait` or
`await`, or for a callback. So cancelling a future, or forgetting it, has nothing to lose.
"""

import collections
import os
import queue
import threading
import time
from collections.abc import Callable, Container, Generator
from typing import Any, Self, TypeVar

from tensorferry._aio.futures import loop_waker
from tensorferry._errors import Error, InvalidError
from tensorferry._native import Future, Queue, mark_background_thread

U = TypeVar("U")

# How soon a thread that waits for a message notices that it no longer needs one.
_CHECK_INTERVAL = 0.1


class _Awaiter:
    """A coroutine that awaits a future. It takes the message itself, when it is woken."""

    def __init__(self) -> None:
        self.has_polled = threading.Event()
        self.rearm()
        self.loop = self.woken.get_loop()
        self.has_polled.set()

    def rearm(self) -> None:
        self.woken, self.wake = loop_waker()

    def wake_and_wait(self) -> bool:
        """False if its event loop has not got round to this wake-up, or to an earlier one."""
        if not self.has_polled.is_set():
            return False
        self.has_polled.clear()
        self.wake()
        return self.has_polled.wait(_CHECK_INTERVAL)


class GetFuture(Future[Any]):
    """The future of a queue's next message."""

    _queue: Queue[Any]
    _take_lock: threading.RLock
    _is_settled: bool
    _has_callbacks: bool
    _awaiter: _Awaiter | None

    def __new__(cls, source: Queue[Any]) -> Self:
        self = super().__new__(cls)
        self._queue, self._take_lock = source, threading.RLock()
        self._is_settled, self._has_callbacks, self._awaiter = False, False, None
        return self

    def _take(self) -> bool:
        """Takes a message if there is one. Returns whether it needs no more."""
        with self._take_lock:
            if self._is_settled:
                return True
            try:
                finish, outcome = super().set_result, self._queue.get_nowait()
            except queue.Empty:
                return False
            except Exception as error:
                finish, outcome = super().set_exception, error  # type: ignore[assignment]
            self._is_settled = True
        _QueueWatcher.remove(self)
        finish(outcome)
        return True

    def set_result(self, result: Any) -> None:
        raise InvalidError("only its queue can complete this future")

    def set_exception(self, exception: Any) -> None:
        self.set_result(exception)

    def cancel(self) -> bool:
        with self._take_lock:
            was_settled, self._is_settled = self._is_settled, True
        if was_settled:
            return self.cancelled()
        _QueueWatcher.remove(self)
        return super().cancel()

    def done(self) -> bool:
        if not self._has_callbacks:
            self._take()
        return super().done()

    def value(self) -> Any:
        self.done()
        return super().value()

    def wait(self, timeout: float | None = None) -> Any:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        if not self._has_callbacks or isinstance(threading.current_thread(), _QueueWatcher):
            while not self._take() and (left := deadline - time.monotonic()) > 0:
                self._queue._await_message(min(left, _CHECK_INTERVAL))
        return super().wait(deadline - time.monotonic())

    def _take_for_callbacks(self) -> None:
        if not self._has_callbacks:
            self._has_callbacks = True
            if _QueueWatcher.has_waiters(self._queue) or not self._take():
                _QueueWatcher.add(self)

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        super().add_done_callback(fn)
        self._take_for_callbacks()

    def then(self, fn: Callable[[Future[Any]], U]) -> Future[U]:
        child = super().then(fn)
        self._take_for_callbacks()
        return child

    def _notify(self, fn: Callable[[Future[Any]], object]) -> None:
        super()._notify(fn)
        self._take_for_callbacks()

    def __await__(self) -> Generator[Any, None, Any]:
        if self._has_callbacks or self._awaiter:
            return (yield from super().__await__())
        try:
            if _QueueWatcher.has_waiters(self._queue) or not self._take():
                yield from self._await_turn()
        except BaseException:
            self.cancel()
            raise
        return super().wait()

    def _await_turn(self) -> Generator[Any, None, None]:
        self._awaiter = awaiter = _Awaiter()
        super()._notify(lambda _: awaiter.wake())
        _QueueWatcher.add(self)
        try:
            while not self._is_settled:
                yield from awaiter.woken
                awaiter.rearm()
                self._take()
                awaiter.has_polled.set()
        finally:
            self._awaiter = None
            awaiter.has_polled.set()

    def _loop(self) -> object:
        """The event loop that must run for it to take a message, if any."""
        awaiter = self._awaiter
        return awaiter.loop if awaiter and not self._has_callbacks else None

    def _offer(self) -> bool:
        """Has it look for a message. False if its event loop did not get round to that."""
        if self._has_callbacks:
            self._take()
        elif awaiter := self._awaiter:
            if not awaiter.loop.is_closed():
                return awaiter.wake_and_wait()
            self.cancel()
        return True


class _QueueWatcher(threading.Thread):
    """The futures of one queue that have a callback or are awaited, served in turn."""

    _all: dict[Queue[Any], "_QueueWatcher"]
    _lock: threading.RLock

    def __init__(self, source: Queue[Any]) -> None:
        super().__init__(name="tensorferry", daemon=True)
        self._queue = source
        self._futures: collections.OrderedDict[GetFuture, None] = collections.OrderedDict()

    @classmethod
    def reset(cls) -> None:
        cls._all, cls._lock = {}, threading.RLock()

    @classmethod
    def has_waiters(cls, source: Queue[Any]) -> bool:
        watcher = cls._all.get(source)
        return watcher is not None and watcher._first() is not None

    @classmethod
    def add(cls, future: GetFuture) -> None:
        with cls._lock:
            if (watcher := cls._all.get(future._queue)) is None:
                watcher = cls(future._queue)
                watcher.start()
                cls._all[future._queue] = watcher
            if not future._is_settled:
                watcher._futures[future] = None

    @classmethod
    def remove(cls, future: GetFuture) -> None:
        with cls._lock:
            if watcher := cls._all.get(future._queue):
                watcher._futures.pop(future, None)

    def _first(self, stalled: Container[object] = ()) -> GetFuture | None:
        with self._lock:
            return next((it for it in self._futures if it._loop() not in stalled), None)

    def run(self) -> None:
        mark_background_thread()
        while True:
            with self._lock:
                if not self._futures:
                    del self._all[self._queue]
                    return
            try:
                is_ready = self._queue._await_message(_CHECK_INTERVAL)
            except Error:
                # Each future meets it for itself. Ending this thread would leave them waiting.
                is_ready = True
            if is_ready:
                self._serve()

    def _serve(self) -> None:
        """An event loop that is busy or stopped holds up no other, and its futures keep their
        places."""
        stalled: set[object] = set()
        while future := self._first(stalled):
            loop = future._loop()
            if future._offer():
                return
            stalled.add(loop)
        if stalled:
            time.sleep(_CHECK_INTERVAL / 20)


_QueueWatcher.reset()
os.register_at_fork(after_in_child=_QueueWatcher.reset)
