"""What runs in an executor's child processes."""

import contextlib
import functools
import math
import multiprocessing
import operator
import os
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.pool import MaybeEncodingError  # type: ignore[attr-defined]
from typing import Any, NamedTuple

from tensorferry._errors import ArenaFullError, InvalidError
from tensorferry._mp import overflow
from tensorferry._mp.executor.task import Call, pack, perform
from tensorferry._mp.spawning import Deferred
from tensorferry._mp.workers import worker_process
from tensorferry._native import Queue

# A notice this short is written whole or not at all, even by a process that is being killed.
_MAX_NOTICE_LENGTH = 2000


class WorkerConfig(NamedTuple):
    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]
    max_tasks: int | None
    # The worker is to look like one of `multiprocessing.Pool`.
    is_pool: bool = False


def positive(name: str, value: int) -> int:
    if (count := operator.index(value)) < 1:
        raise InvalidError(f"{name} must be at least 1, not {value}")
    return count


class Channels(NamedTuple):
    """A worker's connections to the parent, which its replacement takes over."""

    # Each with a number. `None` ends the worker.
    calls: Queue[tuple[int, Call] | None]
    # The call's number if it could be read, whether it returned, and its result or its exception.
    replies: Queue[tuple[int | None, bool, Any]]
    # For what must get through even if the arena is full. Each has a kind and a detail.
    notices: Connection


def serve(channels: Channels, deferred_config: Deferred) -> None:
    # Ctrl-C reaches every process of the terminal, and the parent has enough to say about it.
    with contextlib.suppress(KeyboardInterrupt):
        try:
            config: WorkerConfig = deferred_config.load()
            if config.is_pool:
                process = multiprocessing.current_process()
                process.name, process.daemon = process.name.replace("Process", "PoolWorker"), True
            if config.initializer is not None:
                config.initializer(*config.initargs)
        except (Exception, SystemExit):
            channels.notices.send(("init_failed", traceback.format_exc()[-_MAX_NOTICE_LENGTH:]))
            return
        channels.notices.send(("ready", os.getpid()))
        while _serve_one(channels, config):
            pass


def _serve_one(channels: Channels, config: WorkerConfig) -> bool:
    """False when told to stop."""
    # Not in the `try`: what a signal handler raises in an idle worker is no task's failure.
    channels.calls._await_message(math.inf)
    number, replies = None, channels.replies
    try:
        if (message := channels.calls._get_result()) is None:
            return False
        number, call = message
        result = perform(call)
        # The result may need the room that the arguments have.
        del message, call
    except BaseException as error:
        # Interrupted while it was read, the call is still queued, for the next worker.
        if number is None and not channels.calls.empty():
            raise
        failure = pack(error)
    else:
        try:
            # Other workers' results may be about to be read.
            put = functools.partial(replies._put_if_room, room_seconds=5)
            overflow.send(put, (number, True, result), replies.arena)
            return True
        except Exception as error:
            is_encoding = config.is_pool and not isinstance(error, ArenaFullError)
            failure = pack(MaybeEncodingError(error, result) if is_encoding else error)
    try:
        replies.put((number, False, failure))
    except ArenaFullError as error:
        channels.notices.send(("full", (str(error), failure[1][-_MAX_NOTICE_LENGTH:])))
    return True


def run_template(channels: Channels, config: Deferred) -> None:
    """Runs the template process, which under `fork` forks a worker and each of its replacements.

    Forked from the parent, a replacement would pin the results that the parent had by then, and
    inherit its taken locks and started drivers. This process stays as it was at the first task.
    """
    template: Any = multiprocessing.current_process()
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)

    def work() -> None:
        signal.signal(signal.SIGINT, on_interrupt)
        serve(channels, config)

    while True:
        worker = worker_process(multiprocessing.get_context("fork"), work, (), release=False)
        # Programs take a worker's number from these.
        worker.name, worker._identity = template.name, template._identity
        worker.start()
        worker.join()
        channels.notices.send(("ended", worker.exitcode))
        if not channels.notices.recv():
            return
