"""An executor's waiting tasks, and the threads that give them to its workers.

Nothing here refers to the `Executor`, so dropping that can shut the dispatcher down.
"""

import concurrent.futures
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any

from tensorferry._errors import ArenaFullError
from tensorferry._mp.executor.handle import WorkerHandle
from tensorferry._mp.executor.task import Call, Task, TaskFuture
from tensorferry._mp.executor.worker import WorkerConfig
from tensorferry._mp.inheritance import mark_parent_only
from tensorferry._native import Arena, Future, mark_background_thread

# Ahead of `multiprocessing`'s own finalizers, and of its wait for our workers.
EXIT_PRIORITY = 20

_IDLE_CHECK_INTERVAL = 0.5
_ROOM_CHECK_INTERVAL = 0.002

# Ctrl-C reaches the program too. It has this long to cancel the next task before that begins.
_PAUSE_AFTER_INTERRUPT = 0.25


def _try_to_send(worker: WorkerHandle, task: Task, may_overflow: bool = False) -> Exception | None:
    try:
        worker.send(task.call.wait(), may_overflow)
    except Exception as error:
        # The traceback would keep the arguments, in a cycle with the future.
        return error.with_traceback(None)
    return None


class Dispatcher:
    """Gives tasks to workers, with one thread for each worker."""

    def __init__(self, size: int, context: Any, arena: Arena | None, config: WorkerConfig) -> None:
        if config.initializer is not None and not callable(config.initializer):
            raise TypeError(f"initializer must be callable, and {config.initializer!r} is not")
        self._size, self._context, self._arena, self._config = size, context, arena, config
        self._owner = os.getpid()
        # After the last task comes `None`, which each thread passes on to the next.
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        mark_parent_only(self._tasks)
        # A finalizer or a signal handler may call `shutdown` on a thread that has the lock.
        self._lock = threading.RLock()
        self._threads: list[threading.Thread] = []
        self._workers: list[WorkerHandle] = []
        self._open_workers: set[WorkerHandle] = set()
        self._busy_workers: set[WorkerHandle] = set()
        # Whoever waits for room in the arena has this, so that no other task takes the room.
        self._room_lock = threading.Lock()
        self._is_shut_down = False
        self._failure: BrokenProcessPool | None = None

    def submit(self, call: Call, on_sent: Callable[[], None] | None = None) -> TaskFuture[Any]:
        if os.getpid() != self._owner:
            raise RuntimeError("an executor takes tasks only from the process that made it")
        with self._lock:
            if self._failure is not None:
                raise self._broken_error()
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if not self._threads:
                self.start()
            task = Task(TaskFuture(), Future(), on_sent)
            task.call.set_result(call)
            self._tasks.put(task)
        return task.future

    def start(self) -> None:
        with contextlib.ExitStack() as undo:
            workers = []
            for _ in range(self._size):
                workers.append(worker := WorkerHandle(self._context, self._arena, self._config))
                undo.callback(worker.close, at_once=True)
            undo.pop_all()
        self._at_exit = Finalize(None, self._finish, exitpriority=EXIT_PRIORITY)
        self._workers = workers
        self._open_workers.update(workers)
        # Only now: a fork copies the locks that other threads have, but not those threads.
        for worker in workers:
            thread = threading.Thread(
                target=self._run, args=(worker,), name="tensorferry-executor", daemon=True
            )
            thread.start()
            self._threads.append(thread)

    def shutdown(self, *, cancel: bool = False) -> None:
        if os.getpid() != self._owner:
            return
        with self._lock:
            self._is_shut_down = True
            waiting = self._take_all() if cancel else []
            self._tasks.put(None)
        for task in waiting:
            task.future.cancel()
            task.future.set_running_or_notify_cancel()

    def abort(self, signal: int | None = None) -> None:
        """Ends the workers in the middle of their tasks, beginning with `signal` if it is given."""
        if os.getpid() != self._owner:
            return
        self.shutdown(cancel=True)
        for worker in self._workers:
            worker.abort(signal)

    def processes(self) -> list[BaseProcess]:
        return [worker.process for worker in self._workers]

    def join(self) -> None:
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _finish(self) -> None:
        self.shutdown()
        self.join()

    def _take_all(self) -> list[Task]:
        tasks = []
        with contextlib.suppress(queue.Empty):
            while True:
                tasks.append(self._tasks.get_nowait())
        return [task for task in tasks if task is not None]

    def _broken_error(self) -> BrokenProcessPool:
        """A new one for each caller, or its traceback would grow."""
        assert self._failure is not None
        error = BrokenProcessPool(*self._failure.args)
        error.__cause__ = self._failure.__cause__
        return error

    def _run(self, worker: WorkerHandle) -> None:
        mark_background_thread()
        try:
            while self._run_one(worker):
                pass
            worker.close()
        except BaseException as error:
            self._fail(error)
            worker.close(at_once=True)
        self._open_workers.discard(worker)
        if not self._open_workers:
            self._at_exit.cancel()

    def _run_one(self, worker: WorkerHandle) -> bool:
        """False after the last task. Returning drops this one, so an idle thread keeps nothing."""
        worker.await_worker()
        try:
            task = self._tasks.get(timeout=_IDLE_CHECK_INTERVAL)
        except queue.Empty:
            worker.check()
            return True
        if task is None:
            self._tasks.put(None)
            return False
        future = task.future
        if not future.set_running_or_notify_cancel():
            return True
        try:
            send_error = self._send(worker, task)
            if task.on_sent:
                task.on_sent()
            del task
            returned, value = (False, send_error) if send_error is not None else worker.receive()
        except BaseException as error:
            self._fail(error)
            future.set_exception(self._broken_error())
            raise
        finally:
            self._busy_workers.discard(worker)
        # Its holder may have completed it.
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            (future.set_result if returned else future.set_exception)(value)
        if not returned and isinstance(value, KeyboardInterrupt):
            time.sleep(_PAUSE_AFTER_INTERRUPT)
        return True

    def _send(self, worker: WorkerHandle, task: Task) -> Exception | None:
        """Returns why the task cannot be sent. It waits for room while others may make some."""
        with self._room_lock:
            self._busy_workers.add(worker)
        if not isinstance(send_error := _try_to_send(worker, task), ArenaFullError):
            return send_error
        self._busy_workers.discard(worker)
        with self._room_lock:
            while True:
                # Look first, or the last of them could finish between the failure and the look.
                running = len(self._busy_workers)
                send_error = _try_to_send(worker, task, may_overflow=not running)
                if not isinstance(send_error, ArenaFullError):
                    self._busy_workers.add(worker)
                    return send_error
                if not running:
                    return send_error
                while len(self._busy_workers) == running:
                    time.sleep(_ROOM_CHECK_INTERVAL)

    def _fail(self, error: BaseException) -> None:
        """Fails the waiting tasks. Those that other workers have begun go on."""
        if not isinstance(error, BrokenProcessPool):
            cause, error = error, BrokenProcessPool(f"the executor failed: {error!r}")
            error.__cause__ = cause
        with self._lock:
            self._failure = self._failure or error
            waiting = self._take_all()
            self._tasks.put(None)
        for task in waiting:
            if task.future.set_running_or_notify_cancel():
                task.future.set_exception(self._broken_error())
