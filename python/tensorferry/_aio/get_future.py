"""`Queue.get_async`.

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

from tensorferry._aio.futures import doorbell
from tensorferry._errors import Error, InvalidError
from tensorferry._native import Future, Queue, mark_background_thread

U = TypeVar("U")

# How soon a thread that waits for a message notices that it no longer needs one.
_GLANCE = 0.1


class _Awaiter:
    """A coroutine that awaits a receipt. It takes the message itself, when it is rung."""

    def __init__(self) -> None:
        self.looked = threading.Event()
        self.rearm()
        self.loop = self.bell.get_loop()
        self.looked.set()

    def rearm(self) -> None:
        self.bell, self.ring = doorbell()

    def nudge(self) -> bool:
        """False if its event loop has not got round to this ring, or to an earlier one."""
        if not self.looked.is_set():
            return False
        self.looked.clear()
        self.ring()
        return self.looked.wait(_GLANCE)


class Receipt(Future[Any]):
    """The future of a queue's next message."""

    _queue: Queue[Any]
    _taking: threading.RLock
    _spent: bool
    _has_callbacks: bool
    _awaiter: _Awaiter | None

    def __new__(cls, source: Queue[Any]) -> Self:
        self = super().__new__(cls)
        self._queue, self._taking = source, threading.RLock()
        self._spent, self._has_callbacks, self._awaiter = False, False, None
        return self

    def _take(self) -> bool:
        """Takes a message if there is one. Returns whether it needs no more."""
        with self._taking:
            if self._spent:
                return True
            try:
                finish, outcome = super().set_result, self._queue.get_nowait()
            except queue.Empty:
                return False
            except Exception as error:
                finish, outcome = super().set_exception, error  # type: ignore[assignment]
            self._spent = True
        _Line.leave(self)
        finish(outcome)
        return True

    def set_result(self, result: Any) -> None:
        raise InvalidError("only its queue can complete this future")

    def set_exception(self, exception: Any) -> None:
        self.set_result(exception)

    def cancel(self) -> bool:
        with self._taking:
            was_spent, self._spent = self._spent, True
        if was_spent:
            return self.cancelled()
        _Line.leave(self)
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
        if not self._has_callbacks or isinstance(threading.current_thread(), _Line):
            while not self._take() and (left := deadline - time.monotonic()) > 0:
                self._queue._await_message(min(left, _GLANCE))
        return super().wait(deadline - time.monotonic())

    def _want(self) -> None:
        if not self._has_callbacks:
            self._has_callbacks = True
            if _Line.exists(self._queue) or not self._take():
                _Line.enter(self)

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        super().add_done_callback(fn)
        self._want()

    def then(self, fn: Callable[[Future[Any]], U]) -> Future[U]:
        child = super().then(fn)
        self._want()
        return child

    def _notify(self, fn: Callable[[Future[Any]], object]) -> None:
        super()._notify(fn)
        self._want()

    def __await__(self) -> Generator[Any, None, Any]:
        if self._has_callbacks or self._awaiter:
            return (yield from super().__await__())
        try:
            if _Line.exists(self._queue) or not self._take():
                yield from self._await_turn()
        except BaseException:
            self.cancel()
            raise
        return super().wait()

    def _await_turn(self) -> Generator[Any, None, None]:
        self._awaiter = awaiter = _Awaiter()
        super()._notify(lambda _: awaiter.ring())
        _Line.enter(self)
        try:
            while not self._spent:
                yield from awaiter.bell
                awaiter.rearm()
                self._take()
                awaiter.looked.set()
        finally:
            self._awaiter = None
            awaiter.looked.set()

    def _loop(self) -> object:
        """The event loop that must run for it to take a message, if any."""
        awaiter = self._awaiter
        return awaiter.loop if awaiter and not self._has_callbacks else None

    def _nudge(self) -> bool:
        """Has it look for a message. False if its event loop did not get round to that."""
        if self._has_callbacks:
            self._take()
        elif awaiter := self._awaiter:
            if not awaiter.loop.is_closed():
                return awaiter.nudge()
            self.cancel()
        return True


class _Line(threading.Thread):
    """The receipts of one queue that have a callback or are awaited, served in turn."""

    _all: dict[Queue[Any], "_Line"]
    _lock: threading.RLock

    def __init__(self, source: Queue[Any]) -> None:
        super().__init__(name="tensorferry", daemon=True)
        self._queue = source
        self._receipts: collections.OrderedDict[Receipt, None] = collections.OrderedDict()

    @classmethod
    def reset(cls) -> None:
        cls._all, cls._lock = {}, threading.RLock()

    @classmethod
    def exists(cls, source: Queue[Any]) -> bool:
        line = cls._all.get(source)
        return line is not None and line._first() is not None

    @classmethod
    def enter(cls, receipt: Receipt) -> None:
        with cls._lock:
            if (line := cls._all.get(receipt._queue)) is None:
                line = cls(receipt._queue)
                line.start()
                cls._all[receipt._queue] = line
            if not receipt._spent:
                line._receipts[receipt] = None

    @classmethod
    def leave(cls, receipt: Receipt) -> None:
        with cls._lock:
            if line := cls._all.get(receipt._queue):
                line._receipts.pop(receipt, None)

    def _first(self, stalled: Container[object] = ()) -> Receipt | None:
        with self._lock:
            return next((it for it in self._receipts if it._loop() not in stalled), None)

    def run(self) -> None:
        mark_background_thread()
        while True:
            with self._lock:
                if not self._receipts:
                    del self._all[self._queue]
                    return
            try:
                is_ready = self._queue._await_message(_GLANCE)
            except Error:
                # Each receipt meets it for itself. Ending this thread would leave them waiting.
                is_ready = True
            if is_ready:
                self._serve()

    def _serve(self) -> None:
        """An event loop that is busy or stopped holds up no other, and its receipts keep their
        places."""
        stalled: set[object] = set()
        while receipt := self._first(stalled):
            loop = receipt._loop()
            if receipt._nudge():
                return
            stalled.add(loop)
        if stalled:
            time.sleep(_GLANCE / 20)


_Line.reset()
os.register_at_fork(after_in_child=_Line.reset)
