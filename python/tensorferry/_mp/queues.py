"""`multiprocessing`'s other two queues, over ours. Neither has a lock for a kill to leave taken."""

import os
import queue
import time
from multiprocessing.context import get_spawning_popen
from typing import Any, Generic, TypeVar

from tensorferry import _native
from tensorferry._errors import InvalidError, PeerDiedError
from tensorferry._native import Arena, Queue, atomic_add, atomic_replace

T = TypeVar("T")

_MAX_POLL_INTERVAL = 0.02

# A process may take a task and end, and leave `task_done` to another. That has this long.
_HAND_OVER_TIMEOUT = 1.0

_MEMBER_SLOTS = 1088


class Counter:
    """A number that processes share."""

    def __init__(self, arena: Arena | None) -> None:
        self._word = _native.empty(1, "int64", arena=arena)
        memoryview(self._word)[0] = 0

    def add(self, amount: int) -> None:
        atomic_add(self._word, 0, amount)

    @property
    def value(self) -> int:
        return atomic_add(self._word, 0, 0)


class _PerProcessCounter:
    """A number for each process, which counts only while that process lives."""

    def __init__(self, arena: Arena) -> None:
        # For each slot, a member's id and then its number, in 32 bits each.
        self._arena, self._words = arena, _native.empty(_MEMBER_SLOTS, "int64", arena=arena)
        memoryview(self._words).cast("B")[:] = bytes(self._words.nbytes)

    def add(self, amount: int, owner: tuple[int, int] | None = None) -> bool:
        """Changes a slot's and member's number, by default ours, unless it would be negative."""
        slot, member = owner or self._arena._member()
        while True:
            word = atomic_add(self._words, slot, 0)
            number = amount + (word % (1 << 32) if word >> 32 == member else 0)
            if number < 0 or atomic_replace(self._words, slot, word, member << 32 | number):
                return number >= 0

    def numbers(self) -> dict[tuple[int, int], int]:
        """By slot and member."""
        words = [(slot, word) for slot, word in enumerate(memoryview(self._words).tolist()) if word]
        lives = self._arena._member_lives
        return {(slot, word >> 32): word % (1 << 32) for slot, word in words if lives(word >> 32)}


class SimpleQueue(Generic[T]):
    """`multiprocessing.SimpleQueue`, with the promises of `tensorferry.Queue`."""

    def __init__(self, arena: Arena | None) -> None:
        from multiprocessing.connection import Connection

        self._queue: Queue[T] = Queue(0, arena)
        # It counts the messages for `_reader`. A connection can be passed to a new process.
        self._event_fd: Any = Connection(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_SEMAPHORE))

    def put(self, obj: T) -> None:
        """Sends `obj`, or raises and sends nothing."""
        self._queue.put(obj)
        if self._event_fd is not None:
            os.eventfd_write(self._event_fd.fileno(), 1)

    def get(self) -> T:
        """Takes the oldest message, waiting for one."""
        return self._queue.get()

    def empty(self) -> bool:
        """Whether there is no unread message."""
        return self._queue.empty()

    def close(self) -> None:
        """Gives up this handle. Other processes go on."""
        self._queue.close()
        if self._event_fd is not None:
            self._event_fd.close()

    @property
    def _reader(self) -> "_Reader":
        return _Reader(self)

    def __getstate__(self) -> dict[str, Any]:
        # In a message, a descriptor would need its sender to stay alive.
        return vars(self) | ({} if get_spawning_popen() else {"_event_fd": None})


class _Reader:
    """What `ProcessPoolExecutor` selects on, beside its workers' sentinels."""

    def __init__(self, source: SimpleQueue[Any]) -> None:
        self.fileno, self._get = source._event_fd.fileno, source.get

    def recv(self) -> Any:
        os.eventfd_read(self.fileno())
        return self._get()


class JoinableQueue(Generic[T]):
    """`multiprocessing.JoinableQueue`, with the promises of `tensorferry.Queue`.

    A task is unfinished while it is queued or in progress. Only consumers count, so a producer may
    be killed at any point of `put`, and so may a consumer that is waiting.
    """

    def __init__(self, maxsize: int, arena: Arena | None) -> None:
        self._queue: Queue[T] = Queue(maxsize, arena)
        # Both only rise. Their difference is the number in progress.
        self._taken, self._finished = Counter(arena), Counter(arena)
        # Never less than that difference, unless a process has died with a task.
        self._in_progress = _PerProcessCounter(self._queue.arena)

    def put(
        self, obj: T, block: bool = True, timeout: float | None = None, copy: bool | None = None
    ) -> None:
        """Sends a task, as `tensorferry.Queue.put` does."""
        self._queue.put(obj, block, timeout, copy)

    def get(self, block: bool = True, timeout: float | None = None) -> T:
        """Takes the oldest task. If it raises, no `task_done` is due."""
        limit = 0 if not block else float("inf") if timeout is None else timeout
        deadline = time.monotonic() + limit
        while self._queue._await_message(deadline - time.monotonic()):
            # Before it leaves the queue, or `join` could find it in neither place.
            self._in_progress.add(1)
            self._taken.add(1)
            try:
                return self._queue.get_nowait()
            except BaseException as error:
                self._finish()
                if not isinstance(error, queue.Empty) or time.monotonic() >= deadline:
                    raise
        raise queue.Empty("the queue is empty")

    def task_done(self) -> None:
        """Finishes a task that some process took."""
        if self._finished.value >= self._taken.value:
            raise InvalidError("task_done() called too many times")
        self._finish()

    def _finish(self) -> None:
        self._finished.add(1)
        # Another took it. If that one lives, its number would hide a later death.
        if not self._in_progress.add(-1) and self._count_lost() < 0:
            any(self._in_progress.add(-1, owner) for owner in self._in_progress.numbers())

    def _count_lost(self) -> int:
        # In this order, a task that was taken is found in progress or finished.
        return self._taken.value - sum(self._in_progress.numbers().values()) - self._finished.value

    def join(self) -> None:
        """Waits until every task has been taken and finished.

        Raises `PeerDiedError` if a process has ended between `get` and `task_done`.
        """
        interval, deadline = _MAX_POLL_INTERVAL / 256, time.monotonic() + _HAND_OVER_TIMEOUT
        while not self._is_idle():
            if (lost := self._count_lost()) <= 0:
                deadline = time.monotonic() + _HAND_OVER_TIMEOUT
            elif time.monotonic() > deadline:
                raise PeerDiedError(
                    f"{lost} of the queue's tasks will never be finished, since whoever took them "
                    "has ended; to go on without them, call task_done() once for each"
                )
            time.sleep(interval := min(2 * interval, _MAX_POLL_INTERVAL))

    def _is_idle(self) -> bool:
        # In this order, nothing was in progress when the queue was empty. A task may put more.
        finished = self._finished.value
        return self._queue.empty() and self._taken.value <= finished

    def put_nowait(self, obj: T) -> None:
        """`put(obj, block=False)`."""
        self.put(obj, False)

    def get_nowait(self) -> T:
        """`get(block=False)`."""
        return self.get(False)

    def qsize(self) -> int:
        """The number of tasks that nobody has taken."""
        return self._queue.qsize()

    def empty(self) -> bool:
        """Whether every task has been taken."""
        return self._queue.empty()

    def full(self) -> bool:
        """Whether the queue is at its bound."""
        return self._queue.full()

    def close(self) -> None:
        """Gives up this handle. Other processes go on."""
        self._queue.close()

    def join_thread(self) -> None:
        """Does nothing: there is no feeder thread."""

    def cancel_join_thread(self) -> None:
        """Does nothing: there is no feeder thread."""
