"""`multiprocessing`'s pool, on the executor's workers.

Its calls and its results are the standard ones. Only what lies between them is ours: the standard
workers share one queue, so nobody can tell whose task a death has cost.
"""

import functools
import multiprocessing.pool
import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.pool import CLOSE, INIT, RUN, TERMINATE
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any

from tensorferry._errors import InvalidError, log_failure
from tensorferry._mp.executor.dispatcher import EXIT_PRIORITY, Dispatcher
from tensorferry._mp.executor.task import Call, TaskFuture, as_call, from_queue
from tensorferry._mp.executor.worker import WorkerConfig, positive
from tensorferry._mp.inheritance import mark_parent_only
from tensorferry._mp.workers import cpu_count
from tensorferry._native import Arena, Queue, mark_background_thread

# Bytes of tasks that are read before a worker is free. A standard pool's pipe holds 64 KiB.
_READ_AHEAD = 256 << 10


class Pool(multiprocessing.pool.Pool):
    """A pool whose arguments and results travel by an arena.

    A task whose worker dies fails with `PeerDiedError`, and the worker is replaced.
    """

    def __init__(
        self,
        processes: int | None,
        initializer: Callable[..., object] | None,
        initargs: Iterable[Any],
        maxtasksperchild: int | None,
        context: Any,
        arena: Arena | None,
    ) -> None:
        self._state = INIT
        # The standard pool counts all the machine's CPUs before Python 3.13.
        default = cpu_count() if sys.version_info >= (3, 13) else os.cpu_count() or 1
        size = default if processes is None else processes
        self._processes = positive("processes", size)
        if maxtasksperchild is not None:
            positive("maxtasksperchild", maxtasksperchild)
        config = WorkerConfig(initializer, tuple(initargs), maxtasksperchild, is_pool=True)
        self._dispatcher = Dispatcher(self._processes, context, arena, config)
        self._dispatcher.start()
        self._jobs = _Jobs(self._dispatcher, arena)
        # What the standard methods use.
        self._taskqueue, self._cache = self._jobs.waiting, self._jobs.results
        # As a standard pool, it does not hold up the program's exit.
        self._terminate = Finalize(self, self._jobs.abort, exitpriority=EXIT_PRIORITY + 1)
        self._state = RUN

    @property
    def _pool(self) -> list[BaseProcess]:
        return self._dispatcher.processes()

    def close(self) -> None:
        """Takes no more tasks, and ends the workers once they have done those that they have."""
        if self._state == RUN:
            self._state = CLOSE
            self._taskqueue.put(None)

    def terminate(self) -> None:
        """Ends the workers now."""
        self._state = TERMINATE
        self._terminate()

    def join(self) -> None:
        """Waits until the workers have ended, after `close` or `terminate`."""
        if self._state == RUN:
            raise InvalidError("Pool is still running")
        self._jobs.join()


class _Jobs:
    """Gives the tasks of each call to the dispatcher, and their outcomes to the call's result.

    Nothing here refers to the `Pool` but those results, so dropping it ends the workers.
    """

    def __init__(self, dispatcher: Dispatcher, arena: Arena | None) -> None:
        # Each call's tasks, and a function to tell their number to. `None` comes last.
        self.waiting: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.results: dict[int, Any] = {}
        self._outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._dispatcher, self._arena, self._is_aborted = dispatcher, arena, False
        self._unsent: deque[tuple[threading.Event, int]] = deque()
        self._unsent_bytes = 0
        mark_parent_only(self.waiting)
        self._feeder, self._collector = (
            threading.Thread(target=work, name="tensorferry-pool", daemon=True)
            for work in (self._feed, self._collect)
        )
        self._feeder.start()
        self._collector.start()

    def _feed(self) -> None:
        mark_background_thread()
        while (call := self.waiting.get()) is not None:
            self._feed_one(*call)
            del call
        self._dispatcher.shutdown()
        self._dispatcher.join()
        self._outcomes.put(None)

    def _feed_one(self, tasks: Iterable[Any], set_length: Callable[[int], None] | None) -> None:
        count = 0
        for job, index, fn, args, kwargs in tasks:
            count += 1
            try:
                call, nbytes = self._stage(as_call(fn, args, kwargs))
                sent = threading.Event()
                future = self._dispatcher.submit(call, sent.set)
            except RuntimeError as error:
                self._outcomes.put((job, index, (False, error)))
                # An iterable may have no end, but a map needs an answer to each of its tasks.
                if set_length or not isinstance(error, BrokenProcessPool):
                    break
                continue
            future._notify(functools.partial(self._report, job, index, sent))
            del call
            self._unsent.append((sent, nbytes))
            self._unsent_bytes += nbytes
            while self._unsent and (
                self._unsent_bytes > _READ_AHEAD or self._unsent[0][0].is_set()
            ):
                oldest, nbytes = self._unsent.popleft()
                oldest.wait()
                self._unsent_bytes -= nbytes
        if set_length:
            set_length(count)

    def _stage(self, call: Call) -> tuple[Call, int]:
        """Writes a call into the arena now, as the program may go on to reuse its arguments.

        Returns the call that stands for it, and its size.
        """
        try:
            staged: Queue[Call] = Queue(0, self._arena)
            staged._put_if_room(call)
            return as_call(from_queue, (staged,), {}), staged._unread_bytes()
        except Exception:
            # Sending it will wait for room, or say what is wrong. Nothing more is read meanwhile.
            return call, _READ_AHEAD + 1

    def _report(self, job: int, index: int, sent: threading.Event, future: TaskFuture[Any]) -> None:
        sent.set()
        if not future.cancelled():
            error = future.exception()
            outcome = (True, future.value()) if error is None else (False, error)
            self._outcomes.put((job, index, outcome))

    def _collect(self) -> None:
        """The program's callbacks run here, one at a time."""
        while (item := self._outcomes.get()) is not None and not self._is_aborted:
            try:
                self.results[item[0]]._set(*item[1:])
            except Exception as error:
                # The standard pool would never answer again.
                log_failure("a pool's callback", error)
                self.results.pop(item[0])._event.set()
            del item

    def abort(self) -> None:
        self._is_aborted = True
        self._dispatcher.abort()
        self.waiting.put(None)
        self._outcomes.put(None)
        self._dispatcher.join()

    def join(self) -> None:
        if self._collector is not threading.current_thread():
            self._collector.join()
