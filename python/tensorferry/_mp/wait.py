"""`wait`: sleeping until one of many channels has something to read."""

from collections.abc import Iterable
from typing import Any, TypeVar

from tensorferry._mp.pipe import Connection
from tensorferry._mp.queues import JoinableQueue, SimpleQueue
from tensorferry._native import select

T = TypeVar("T")


def wait(objects: Iterable[T], timeout: float | None = None) -> list[T]:
    """Waits until some of `objects` have something to read, and returns those.

    They may be queues, subscriptions and pipes of any arenas, and whatever
    `multiprocessing.connection.wait` takes, such as a socket or a process's `sentinel`. A pipe is
    also ready once its other end is closed. After `timeout` seconds the call returns an empty list.
    It takes no message, so another reader of the same queue may still be quicker.

    >>> commands, frames = ferry.Queue(), ferry.Queue()
    >>> frames.put(1)
    >>> ferry.wait([commands, frames]) == [frames]
    True
    """
    listed = list(objects)
    return [listed[index] for index in select([*map(_source, listed)], timeout)]


def _source(obj: Any) -> tuple[object, int | None]:
    if isinstance(obj, JoinableQueue | SimpleQueue):
        return obj._queue, None
    if isinstance(obj, Connection):
        return obj._incoming, obj.fileno()
    fd = obj.fileno() if hasattr(obj, "fileno") else obj
    return (None, fd) if isinstance(fd, int) and fd >= 0 else (obj, None)
