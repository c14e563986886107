"""`get_context`: a `multiprocessing` context whose queues are in an arena."""

import multiprocessing
from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from typing import Any

from tensorferry import _native
from tensorferry._mp.queues import JoinableQueue, SimpleQueue
from tensorferry._native import Arena


class Context(BaseContext):
    """What `get_context` returns. All but its queues and its `Pool` are `multiprocessing`'s own."""

    def __init__(self, method: str | None, arena: Arena | None) -> None:
        if not isinstance(arena, Arena | None):
            raise TypeError(f"{arena!r} is not a tensorferry.Arena")
        plain: Any = multiprocessing.get_context(method)
        self._plain, self._name, self._arena = plain, plain.get_start_method(), arena
        self.Process: type[multiprocessing.Process] = plain.Process

    def get_context(self, method: str | None = None) -> "Context":  # type: ignore[override]
        """This context, or its like for another start method."""
        return self if method is None else Context(method, self._arena)

    def Queue(self, maxsize: int = 0) -> _native.Queue[Any]:  # type: ignore[override]
        """A `tensorferry.Queue`."""
        return _native.Queue(maxsize, self._arena)

    def SimpleQueue(self) -> SimpleQueue[Any]:  # type: ignore[override]
        """A queue with only `put`, `get`, `empty` and `close`."""
        return SimpleQueue(self._arena)

    def JoinableQueue(self, maxsize: int = 0) -> JoinableQueue[Any]:  # type: ignore[override]
        """A queue that also has `task_done` and `join`."""
        return JoinableQueue(maxsize, self._arena)

    def Pool(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
    ) -> "multiprocessing.pool.Pool":
        """A `multiprocessing.pool.Pool` that uses the arena, and that answers a worker's death."""
        from tensorferry._mp.pool import Pool

        return Pool(processes, initializer, initargs, maxtasksperchild, self._plain, self._arena)


def get_context(method: str | None = None, arena: Arena | None = None) -> Context:
    """Returns a `multiprocessing` context whose queues and pools send tensors through an arena.

    `method` is `"fork"`, `"spawn"` or `"forkserver"`, and defaults to `multiprocessing`'s start
    method. Any other raises `ValueError`. `arena` defaults to `default_arena()`. The context's
    `Queue`, `SimpleQueue`, `JoinableQueue` and `Pool` use the arena, and the rest is
    `multiprocessing`'s own.

    >>> with ferry.get_context("spawn").Pool(1) as pool:
    ...     pool.map(np.sum, [np.ones(2), np.ones(3)]) == [2, 3]
    True
    """
    return Context(method, arena)


def unwrap(context: Any) -> tuple[Any, Arena | None]:
    """For a context of any kind, the one that starts its processes, and its arena."""
    if isinstance(context, Context):
        return context._plain, context._arena
    return context or multiprocessing.get_context(), None
