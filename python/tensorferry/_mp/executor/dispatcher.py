"""An executor's waiting tasks, and the threads that see them done.

Nothing here refers to the `Executor`, so dropping that can dismiss the crew.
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
from tensorferry._mp.executor.handle import Post
from tensorferry._mp.executor.task import Call, Task, TaskFuture
from tensorferry._mp.executor.worker import Terms
from tensorferry._mp.inheritance import leave_behind
from tensorferry._native import Arena, Future, mark_background_thread

# Ahead of `multiprocessing`'s own finalizers, and of its wait for our workers.
EXIT_PRIORITY = 20

_IDLE_GLANCE = 0.5
_NAP = 0.002

# Ctrl-C reaches the program too. It has this long to cancel the next task before that begins.
_PAUSE_AFTER_INTERRUPT = 0.25


def _try_to_send(post: Post, task: Task, may_overflow: bool = False) -> Exception | None:
    try:
        post.send(task.call.wait(), may_overflow)
    except Exception as error:
        # The traceback would keep the arguments, in a cycle with the future.
        return error.with_traceback(None)
    return None


class Crew:
    def __init__(self, size: int, context: Any, arena: Arena | None, terms: Terms) -> None:
        self._size, self._context, self._arena, self._terms = size, context, arena, terms
        self._owner = os.getpid()
        # After the last task comes `None`, which each thread passes on to the next.
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        leave_behind(self._tasks)
        # A finalizer or a signal handler may dismiss the crew on a thread that has the lock.
        self._lock = threading.RLock()
        self._threads: list[threading.Thread] = []
        self._posts: list[Post] = []
        self._open_posts: set[Post] = set()
        self._busy_posts: set[Post] = set()
        # Whoever waits for room in the arena has this, so that no other task takes the room.
        self._turn = threading.Lock()
        self._is_dismissed = False
        self._breakage: BrokenProcessPool | None = None

    def accept(self, call: Call, on_sent: Callable[[], None] | None = None) -> TaskFuture[Any]:
        if os.getpid() != self._owner:
            raise RuntimeError("an executor takes tasks only from the process that made it")
        with self._lock:
            if self._breakage is not None:
                raise self._broken()
            if self._is_dismissed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if not self._threads:
                self.start()
            task = Task(TaskFuture(), Future(), on_sent)
            task.call.set_result(call)
            self._tasks.put(task)
        return task.future

    def start(self) -> None:
        with contextlib.ExitStack() as undo:
            posts = []
            for _ in range(self._size):
                posts.append(post := Post(self._context, self._arena, self._terms))
                undo.callback(post.close, at_once=True)
            undo.pop_all()
        self._at_exit = Finalize(None, self._finish, exitpriority=EXIT_PRIORITY)
        self._posts = posts
        self._open_posts.update(posts)
        # Only now: a fork copies the locks that other threads have, but not those threads.
        for post in posts:
            thread = threading.Thread(
                target=self._attend, args=(post,), name="tensorferry-executor", daemon=True
            )
            thread.start()
            self._threads.append(thread)

    def dismiss(self, *, cancel: bool = False) -> None:
        if os.getpid() != self._owner:
            return
        with self._lock:
            self._is_dismissed = True
            waiting = self._take_all() if cancel else []
            self._tasks.put(None)
        for task in waiting:
            task.future.cancel()
            task.future.set_running_or_notify_cancel()

    def abort(self) -> None:
        """Ends the workers in the middle of their tasks."""
        self.dismiss(cancel=True)
        for post in self._posts:
            post.abort()

    def processes(self) -> list[BaseProcess]:
        return [post.process for post in self._posts]

    def join(self) -> None:
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _finish(self) -> None:
        self.dismiss()
        self.join()

    def _take_all(self) -> list[Task]:
        tasks = []
        with contextlib.suppress(queue.Empty):
            while True:
                tasks.append(self._tasks.get_nowait())
        return [task for task in tasks if task is not None]

    def _broken(self) -> BrokenProcessPool:
        """A new one for each caller, or its traceback would grow."""
        assert self._breakage is not None
        error = BrokenProcessPool(*self._breakage.args)
        error.__cause__ = self._breakage.__cause__
        return error

    def _attend(self, post: Post) -> None:
        mark_background_thread()
        try:
            while self._attend_once(post):
                pass
            post.close()
        except BaseException as error:
            self._break(error)
            post.close(at_once=True)
        self._open_posts.discard(post)
        if not self._open_posts:
            self._at_exit.cancel()

    def _attend_once(self, post: Post) -> bool:
        """False after the last task. Returning drops this one, so an idle thread keeps nothing."""
        post.await_worker()
        try:
            task = self._tasks.get(timeout=_IDLE_GLANCE)
        except queue.Empty:
            post.check()
            return True
        if task is None:
            self._tasks.put(None)
            return False
        future = task.future
        if not future.set_running_or_notify_cancel():
            return True
        try:
            refusal = self._send(post, task)
            if task.on_sent:
                task.on_sent()
            del task
            returned, value = (False, refusal) if refusal is not None else post.receive()
        except BaseException as error:
            self._break(error)
            future.set_exception(self._broken())
            raise
        finally:
            self._busy_posts.discard(post)
        # Its holder may have completed it.
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            (future.set_result if returned else future.set_exception)(value)
        if not returned and isinstance(value, KeyboardInterrupt):
            time.sleep(_PAUSE_AFTER_INTERRUPT)
        return True

    def _send(self, post: Post, task: Task) -> Exception | None:
        """Returns why the task cannot be sent. It waits for room while others may make some."""
        with self._turn:
            self._busy_posts.add(post)
        if not isinstance(refusal := _try_to_send(post, task), ArenaFullError):
            return refusal
        self._busy_posts.discard(post)
        with self._turn:
            while True:
                # Look first, or the last of them could finish between the failure and the look.
                running = len(self._busy_posts)
                if not isinstance(refusal := _try_to_send(post, task, not running), ArenaFullError):
                    self._busy_posts.add(post)
                    return refusal
                if not running:
                    return refusal
                while len(self._busy_posts) == running:
                    time.sleep(_NAP)

    def _break(self, error: BaseException) -> None:
        """Fails the waiting tasks. Those that other workers have begun go on."""
        if not isinstance(error, BrokenProcessPool):
            cause, error = error, BrokenProcessPool(f"the executor failed: {error!r}")
            error.__cause__ = cause
        with self._lock:
            self._breakage = self._breakage or error
            waiting = self._take_all()
            self._tasks.put(None)
        for task in waiting:
            if task.future.set_running_or_notify_cancel():
                task.future.set_exception(self._broken())
