"""The parent's handle on one worker and its replacements. Only one thread uses it at a time."""

import contextlib
import math
import os
import queue
import signal
import sys
import time
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Pipe
from multiprocessing.process import BaseProcess
from typing import Any

from tensorferry._errors import ArenaFullError
from tensorferry._mp import overflow
from tensorferry._mp.executor.task import Call, caused_by, unpack
from tensorferry._mp.executor.worker import Channels, WorkerConfig, run_template, serve
from tensorferry._mp.spawning import Deferred
from tensorferry._mp.workers import WorkerDiedError, describe_exit, has_ended, worker_process
from tensorferry._native import Arena, Queue

# How soon a death is noticed.
_DEATH_CHECK_INTERVAL = 0.05

# A worker may be killed by chance while it starts, but not this many in a row.
_MAX_FAILED_STARTS = 5

# A task fails once this many workers have ended before taking it. Unpickling it may be the cause.
_MAX_DELIVERY_ATTEMPTS = 3

# How long an idle worker has to end by itself, and flush its output, when its pool is terminated.
_ABORT_TIMEOUT = 1.0
_TERMINATE_TIMEOUT = 10.0


class WorkerHandle:
    def __init__(self, context: Any, arena: Arena | None, config: WorkerConfig) -> None:
        self._context, self._config = context, config
        self._calls: Queue[tuple[int, Call] | None] = Queue(0, arena)
        self._replies: Queue[tuple[int | None, bool, Any]] = Queue(0, arena)
        # A standard pool's replacements see the program as it is by then.
        self._has_template = context.get_start_method() == "fork" and not config.is_pool
        # The worker's, once it is ready.
        self._pid: int | None = None
        self._task_count = 0
        self._number = 0
        self._aborted_at = math.inf
        self._script = getattr(sys.modules["__main__"], "__file__", None)
        self._start_process()

    def _start_process(self) -> None:
        # Python forgets this at the script's end, when tasks that it defines may still be waiting.
        if self._script is not None:
            vars(sys.modules["__main__"]).setdefault("__file__", self._script)
        self._notices, theirs = Pipe()
        arguments = (Channels(self._calls, self._replies, theirs), Deferred(self._config))
        target = run_template if self._has_template else serve
        process = worker_process(self._context, target, arguments)
        with theirs:
            process.start()
        self.process: BaseProcess = process

    def _notice(self, timeout: float = 0) -> tuple[str | None, Any]:
        # Asked first, so that the last notice of a dead process is not missed.
        is_dead = has_ended(self.process)
        try:
            if self._notices.poll(0 if is_dead else timeout):
                notice: tuple[str, Any] = self._notices.recv()
                return notice
        except (EOFError, ConnectionError):
            self.process.join(timeout)
        return ("ended", self.process.exitcode) if is_dead else (None, None)

    def _await_notice(self, *kinds: str) -> tuple[str | None, Any]:
        while (notice := self._notice(_DEATH_CHECK_INTERVAL))[0] not in kinds:
            self._check_not_aborted(_ABORT_TIMEOUT if kinds == ("ended",) else 0)
        return notice

    def abort(self, number: int | None = None) -> None:
        """Makes the thread that uses this handle stop waiting. Any thread may call it.

        With a signal's number, a worker that is ready gets that signal, and time to handle it.
        """
        pid = self._pid if number else None
        self._aborted_at = time.monotonic() + (_TERMINATE_TIMEOUT if pid else 0)
        if pid and number and not self._notices.closed:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _check_not_aborted(self, delay: float = 0) -> None:
        if time.monotonic() > self._aborted_at + delay:
            raise BrokenProcessPool("the pool was terminated")

    def _tell_template(self, wants_another: bool) -> bool:
        """False if there is no template process to tell."""
        if self._has_template and self.process.is_alive():
            with contextlib.suppress(ConnectionError):
                self._notices.send(wants_another)
                return True
        return False

    def _replace(self) -> None:
        """For a worker that has ended. The next one is not ready yet."""
        self._pid, self._task_count = None, 0
        if self._aborted_at < math.inf:
            raise BrokenProcessPool("the pool was terminated")
        if not self._tell_template(True):
            self.process.join()
            try:
                self._start_process()
            except Exception as error:
                raise BrokenProcessPool(f"cannot replace a worker: {error}") from error

    def await_worker(self) -> None:
        """Returns when a worker is ready, or raises `BrokenProcessPool` if none can be."""
        if self._task_count == self._config.max_tasks:
            self._stop_worker()
            self._replace()
        failed_starts = 0
        while self._pid is None:
            kind, detail = self._await_notice("ready", "init_failed", "ended")
            if kind == "ready":
                self._pid = detail
            elif kind == "init_failed":
                raise caused_by(BrokenProcessPool("a worker's initializer failed"), detail)
            elif (failed_starts := failed_starts + 1) < _MAX_FAILED_STARTS:
                self._replace()
            else:
                raise BrokenProcessPool(f"no worker can start: the last {describe_exit(detail)}")

    def check(self) -> None:
        """Replaces an idle worker that has died."""
        if self._notice()[0] == "ended":
            self._replace()

    def send(self, call: Call, may_overflow: bool) -> None:
        self._number += 1
        if may_overflow:
            overflow.send(self._calls._put_if_room, (self._number, call), self._calls.arena)
        else:
            self._calls.put((self._number, call))

    def receive(self) -> tuple[bool, Any]:
        """Whether the call that was sent returned, and its result or exception."""
        attempts = 0
        while (outcome := self._reply(_DEATH_CHECK_INTERVAL)) is None:
            self._check_not_aborted()
            kind, detail = self._notice()
            if kind == "full":
                outcome = False, caused_by(ArenaFullError(detail[0]), detail[1])
                break
            if kind != "ended":
                continue
            death = WorkerDiedError(f"the task's worker, pid {self._pid}, {describe_exit(detail)}")
            if self._calls.empty():
                outcome = self._reply(0) or (False, death)
                self._replace()
                return outcome
            if (attempts := attempts + 1) == _MAX_DELIVERY_ATTEMPTS:
                # The only way to be rid of a message without unpickling it.
                self._calls = Queue(0, self._calls.arena)
                self.process.kill()
                self.process.join()
                self._replace()
                return False, death
            self._replace()
            self.await_worker()
        self._task_count += 1
        return outcome

    def _reply(self, timeout: float) -> tuple[bool, Any] | None:
        try:
            number, returned, value = self._replies._get_result(timeout)
        except queue.Empty:
            return None
        except Exception as error:
            return False, error.with_traceback(None)
        # A worker that is interrupted just after it replies reports that too.
        if number not in (self._number, None):
            return self._reply(0)
        return (True, value) if returned else (False, unpack(*value))

    def _stop_worker(self) -> None:
        try:
            self._calls.put(None)
        except ArenaFullError:
            # Not by way of its template process, which must live to say when the worker is gone.
            if self._pid is not None and self.process.is_alive() and not self._notices.poll():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._pid, signal.SIGKILL)
        self._await_notice("ended")
        # It may have died before it read that.
        with contextlib.suppress(queue.Empty):
            self._calls.get_nowait()

    def close(self, *, at_once: bool = False) -> None:
        if at_once:
            if self._config.is_pool:
                # As a standard pool does, so that a handler can clean up.
                self.process.terminate()
                self.process.join(_TERMINATE_TIMEOUT)
            self.process.kill()
        else:
            self._stop_worker()
            self._tell_template(False)
        self.process.join()
        for channel in (self._calls, self._replies, self._notices):
            channel.close()
