"""`get_context`: a `multiprocessing` context whose queues and pipes are in an arena."""

import functools
import multiprocessing
import sys
from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from typing import Any

from tensorferry import _native
from tensorferry._mp.queues import JoinableQueue, SimpleQueue
from tensorferry._mp.spawning import METHODS, process_class
from tensorferry._native import Arena

_PREFIX = "ferry-"

# `multiprocessing`'s default context, whatever `install` has done to the module's names.
_standard: Any = multiprocessing.context._default_context


class Context(BaseContext):
    """What `get_context` returns. Its locks, values and managers are `multiprocessing`'s own."""

    def __init__(self, method: str | None, arena: Arena | None) -> None:
        if not isinstance(arena, Arena | None):
            raise TypeError(f"{arena!r} is not a tensorferry.Arena")
        self._plain, _ = unwrap(None if method is None else _standard.get_context(method))
        self._name, self._arena = self._plain.get_start_method(), arena
        self.Process: type[multiprocessing.Process] = process_class(self._plain)

    def get_context(self, method: str | None = None) -> "Context":  # type: ignore[override]
        """This context, or its like for another start method."""
        return self if method is None else Context(method, self._arena)

    def Queue(self, maxsize: int = 0) -> _native.Queue[Any]:  # type: ignore[override]
        """A `tensorferry.Queue`."""
        return _native.Queue(maxsize, self._arena)

    def SimpleQueue(self) -> SimpleQueue[Any]:  # type: ignore[override]
        """A queue with only `put`, `get`, `empty` and `close`."""
        # The standard pools, which may be given this context, reach into their queues' pipes.
        if sys._getframe(1).f_globals.get("__name__") == "multiprocessing.pool":
            return self._plain.SimpleQueue()  # type: ignore[no-any-return]
        return SimpleQueue(self._arena)

    def JoinableQueue(self, maxsize: int = 0) -> JoinableQueue[Any]:  # type: ignore[override]
        """A queue that also has `task_done` and `join`."""
        return JoinableQueue(maxsize, self._arena)

    def Pipe(self, duplex: bool = True) -> tuple[Any, Any]:
        """A `tensorferry.Pipe`."""
        from tensorferry._mp.pipe import Pipe

        return Pipe(duplex, self._arena)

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


# The names of `multiprocessing` whose meaning differs in `DefaultContext`.
ARENA_NAMES = ("Queue", "SimpleQueue", "JoinableQueue", "Pipe", "Pool", "get_context")


class DefaultContext(Context):
    """Has the program's start method, which it fixes no sooner than `multiprocessing` would."""

    def __init__(self) -> None:
        self._arena = None

    @property
    def _plain(self) -> Any:
        return unwrap(None)[0]

    @property
    def _name(self) -> Any:
        return self._plain.get_start_method()

    @property
    def Process(self) -> Any:  # type: ignore[override]
        return process_class(self._plain)

    def get_context(self, method: str | None = None) -> Any:
        """A start method that is asked for by name keeps its meaning."""
        return Context(None, None) if method is None else _standard.get_context(method)


def register_start_methods() -> None:
    """Lets libraries that take only a start method's name use our contexts."""
    contexts: Any = multiprocessing.context._concrete_contexts  # type: ignore[attr-defined]
    ours = {_PREFIX + method: Context(method, None) for method in METHODS}
    contexts.update(ours)
    standard = multiprocessing.get_all_start_methods

    # torch and Lightning check a name against this list, which is fixed before Python 3.14.
    @functools.wraps(standard)
    def get_all_start_methods() -> list[str]:
        return list(dict.fromkeys([*standard(), *ours]))

    for module in filter(None, (multiprocessing, sys.modules.get("torch.multiprocessing"))):
        module.get_all_start_methods = get_all_start_methods  # type: ignore[attr-defined]


def get_context(method: str | None = None, arena: Arena | None = None) -> Context:
    """Returns a `multiprocessing` context whose queues and pools send tensors through an arena.

    `method` is `"fork"`, `"spawn"` or `"forkserver"`, and defaults to `multiprocessing`'s start
    method. Any other raises `ValueError`. `arena` defaults to `default_arena()`. The context's
    `Queue`, `SimpleQueue`, `JoinableQueue`, `Pipe` and `Pool` use the arena, and the rest is
    `multiprocessing`'s own. Where a library takes only a name, `"ferry-fork"`, `"ferry-spawn"` and
    `"ferry-forkserver"` stand for these contexts on the default arena.

    >>> with ferry.get_context("spawn").Pool(1) as pool:
    ...     pool.map(np.sum, [np.ones(2), np.ones(3)]) == [2, 3]
    True
    """
    return Context(method, arena)


def unwrap(context: Any) -> tuple[Any, Arena | None]:
    """For a context of any kind, the one that starts its processes, and its arena."""
    if context is None or context is _standard:
        context = _standard.get_context()
        # Inside a task of joblib's, the default starts only that library's own processes.
        if context.get_start_method() not in METHODS:
            context = _standard.get_context("fork")
    if isinstance(context, Context):
        return context._plain, context._arena
    return context, None
