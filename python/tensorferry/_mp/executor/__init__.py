"""`Executor`: a process pool that outlives its workers.

Each worker has two queues and, in the parent, a thread that gives it one task at a time. So it is
always known whose task a death has cost, and a task can be cancelled until a worker is free for it.
"""

import concurrent.futures
import contextlib
import functools
import itertools
import multiprocessing
import signal
from collections.abc import Callable, Generator, Iterable, Iterator
from multiprocessing.context import BaseContext
from multiprocessing.util import Finalize
from typing import Any, ParamSpec, TypeVar

from tensorferry._mp.context import unwrap
from tensorferry._mp.executor.dispatcher import Dispatcher
from tensorferry._mp.executor.task import TaskFuture, as_call
from tensorferry._mp.executor.worker import WorkerConfig, positive
from tensorferry._mp.workers import cpu_count

P = ParamSpec("P")
T = TypeVar("T")


def _call_each(fn: Callable[..., T], chunk: list[tuple[Any, ...]]) -> list[T]:
    return [fn(*args) for args in chunk]


def _flatten(chunks: Any) -> Generator[Any, None, None]:
    """Closing this cancels the chunks that wait. It keeps no result that it has given out."""
    with contextlib.closing(chunks):
        for chunk in chunks:
            chunk.reverse()
            while chunk:
                yield chunk.pop()


class Executor(concurrent.futures.Executor):
    """A `ProcessPoolExecutor` whose arguments and results travel through an arena.

    It takes the same arguments. `max_workers` defaults to the number of CPUs that this process may
    use. If a worker dies, only its task fails, with `PeerDiedError`, and the worker is replaced.
    For an arena other than the default, pass `mp_context=ferry.get_context(method, arena)`.

    >>> with ferry.Executor(1, ferry.get_context("spawn")) as executor:
    ...     executor.submit(np.ones, 3).result().tolist()
    [1.0, 1.0, 1.0]
    """

    __module__ = "tensorferry"

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: BaseContext | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
    ) -> None:
        if not isinstance(mp_context, BaseContext | None):
            raise TypeError(f"mp_context must be what get_context returns, not {mp_context!r}")
        if max_tasks_per_child is not None:
            positive("max_tasks_per_child", max_tasks_per_child)
            mp_context = mp_context or multiprocessing.get_context("spawn")
        size = cpu_count() if max_workers is None else max_workers
        # Libraries that take an executor look here for its size.
        self._max_workers = positive("max_workers", size)
        config = WorkerConfig(initializer, tuple(initargs), max_tasks_per_child)
        self._dispatcher = Dispatcher(size, *unwrap(mp_context), config)
        Finalize(self, self._dispatcher.shutdown)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> TaskFuture[T]:
        """Has a worker call `fn(*args, **kwargs)`, and returns a future of the result.

        The future is both a `concurrent.futures.Future` and a `ferry.Future`. The arguments are
        sent when a worker is free, so do not change them until the future is done. Device tensors
        are sent after the current streams have written them. After `shutdown`, the call raises
        `RuntimeError`.
        """
        return self._dispatcher.submit(as_call(fn, args, kwargs))

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[T]:
        """Returns an iterator of the results of `fn` over the iterables, in order.

        Each task makes `chunksize` calls. The iterator raises `TimeoutError` if a result is not
        ready `timeout` seconds after this call.
        """
        if positive("chunksize", chunksize) == 1:
            return super().map(fn, *iterables, timeout=timeout, **options)
        calls = zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(calls, chunksize)), [])
        results = super().map(functools.partial(_call_each, fn), chunks, timeout=timeout, **options)
        return _flatten(results)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuses new tasks, and ends the workers once the submitted tasks are done.

        With `wait`, it returns only then. With `cancel_futures`, it first cancels the tasks that
        have not started.
        """
        self._dispatcher.shutdown(cancel=cancel_futures)
        if wait:
            self._dispatcher.join()

    def terminate_workers(self) -> None:
        """Shuts the executor down and sends SIGTERM to its workers, without waiting for them.

        Waiting tasks are cancelled, and running ones fail with `BrokenProcessPool`. A worker that
        is still alive after 10 s is killed.
        """
        self._dispatcher.abort(signal.SIGTERM)

    def kill_workers(self) -> None:
        """Works like `terminate_workers`, but sends SIGKILL."""
        self._dispatcher.abort(signal.SIGKILL)
