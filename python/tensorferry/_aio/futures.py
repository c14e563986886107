"""Waiting for futures: several at once, and from asyncio."""

import contextlib
import gc
import itertools
import threading
import time
import types
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from tensorferry._errors import log_failure
from tensorferry._native import Future

T = TypeVar("T")

# These lead to the whole program. A future orders its own tensors, when it is waited for.
_OPAQUE = (
    type,
    types.BuiltinFunctionType,
    types.CodeType,
    types.FrameType,
    types.FunctionType,
    types.ModuleType,
    Future,
)


def parts_of(obj: object, reduced: Any) -> Iterable[object]:
    """Where to look further for tensors. `reduced` takes a tensor that is not plain apart."""
    if isinstance(reduced, tuple):
        return reduced[1:]
    return () if isinstance(obj, _OPAQUE) else gc.get_referents(obj)


def _checked(futures: Iterable[Future[T]]) -> list[Future[T]]:
    futures = list(futures)
    for future in futures:
        if not isinstance(future, Future):
            raise TypeError(f"{future!r} is not a tensorferry.Future")
    return futures


def wait_all(futures: Iterable[Future[T]], timeout: float | None = None) -> list[T]:
    """Waits for every future, and returns their values in order.

    If any failed, it raises the first one's exception, but only after all are done. It raises
    `TimeoutError` after `timeout` seconds in all.

    >>> future = ferry.Future()
    >>> future.set_result(1)
    >>> ferry.wait_all([future])
    [1]
    """
    futures = _checked(futures)
    deadline = None if timeout is None else time.monotonic() + timeout
    for future in futures:
        try:
            future.wait(None if deadline is None else deadline - time.monotonic())
        except Exception:
            if not future.done():
                raise
    return [future.wait() for future in futures]


def collect_all(futures: Iterable[Future[T]]) -> Future[list[Future[T]]]:
    """Returns a future that is done when all of `futures` are, even if some of them fail.

    Its value is a list of those futures. Anything but a `ferry.Future` raises `TypeError`.

    >>> future = ferry.Future()
    >>> collected = ferry.collect_all([future])
    >>> future.set_result(1)
    >>> [done.value() for done in collected.wait()]
    [1]
    """
    futures = _checked(futures)
    collected: Future[list[Future[T]]] = Future()
    finished = itertools.count()

    def count(_: object) -> None:
        if next(finished) == len(futures) and not collected.done():
            collected.set_result(futures)

    for future in futures:
        future._notify(count)
    count(None)
    return collected


def loop_waker() -> tuple[Any, Callable[..., None]]:
    """An asyncio future of the running loop, and a function that completes it from any thread."""
    import asyncio

    loop = asyncio.get_running_loop()
    woken = loop.create_future()

    def wake(*_: object) -> None:
        # Nobody waits on a loop that is closed.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(lambda: None if woken.done() else woken.set_result(None))

    return woken, wake


class Notifier(threading.Thread):
    """A started thread that waits for tokens from Rust, and calls each one's callback once."""

    def __init__(self, name: str, ready_tokens: Iterable[int]) -> None:
        super().__init__(name=name, daemon=True)
        self.callbacks: dict[int, Callable[[], None]] = {}
        self._ready_tokens = ready_tokens
        self.start()

    def run(self) -> None:
        for token in self._ready_tokens:
            try:
                self.callbacks.pop(token, bool)()
            except BaseException as error:
                log_failure("the delivery of a response", error)

    def when_ready(self, token: int) -> Any:
        """An asyncio future of the running loop, done when the token next comes."""
        woken, self.callbacks[token] = loop_waker()
        return woken


def awaiting(future: Future[T]) -> Generator[Any, None, T]:
    if not future.done():
        woken, wake = loop_waker()
        future._notify(wake)
        yield from woken
    return future.wait()
