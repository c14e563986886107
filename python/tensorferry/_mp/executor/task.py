"""A task, its future, and how its exception crosses over."""

import concurrent.futures
import pickle
import traceback
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

from tensorferry._native import Future, Queue

T = TypeVar("T")

# The function or else its pickled name, and the arguments.
Call = tuple[Any, bytes | None, tuple[Any, ...], dict[str, Any]]
_Standard = concurrent.futures.Future


def as_call(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Pickles a plain function apart, so that plain arguments take the queue's quicker path."""
    if type(fn) is FunctionType:
        try:
            return None, pickle.dumps(fn), args, kwargs
        except Exception:
            # Sending it will fail in the same way, and the future will say so.
            pass
    return fn, None, args, kwargs


def from_queue(staged: Queue[Call]) -> Any:
    """Performs a call that was written ahead of time."""
    return perform(staged._get_result())


def perform(call: Call) -> Any:
    fn, name, args, kwargs = call
    return (fn if name is None else pickle.loads(name))(*args, **kwargs)


class TaskFuture(Future[T], _Standard[T]):  # type: ignore[misc]
    """A future of both kinds. The standard half has the state, and ours the streams and callbacks.

    The standard half completes first, so that a callback finds both done.
    """

    def __init__(self) -> None:
        _Standard.__init__(self)

    done = _Standard.done
    cancelled = _Standard.cancelled
    __repr__ = _Standard.__repr__

    def set_result(self, result: T) -> None:
        _Standard.set_result(self, result)
        Future.set_result(self, result)

    def set_exception(self, exception: Any) -> None:
        _Standard.set_exception(self, exception)
        Future.set_exception(self, exception)

    def cancel(self) -> bool:
        return _Standard.cancel(self) and Future.cancel(self)

    def wait(self, timeout: float | None = None) -> T:
        try:
            # Our half alone could time out after `done` has said yes.
            return Future.wait(self, None if self.done() else timeout)
        finally:
            # The traceback of the task's exception would make a cycle with it.
            del self

    result = wait

    def value(self) -> T:
        return _Standard.result(self) if self.done() else Future.value(self)


class Task(NamedTuple):
    future: TaskFuture[Any]
    # Done from the start. Waiting for it puts the sender's streams behind the submitter's.
    call: Future[Call]
    on_sent: Callable[[], None] | None


class RemoteTraceback(Exception):
    """The cause of an exception from a worker. It shows where that was raised."""


def pack(error: BaseException) -> tuple[bytes, str]:
    """The traceback goes beside the pickle, so that it arrives even if the exception cannot."""
    text = "".join(traceback.format_exception(error))
    try:
        return pickle.dumps(error), text
    except Exception as cause:
        return pickle.dumps(pickle.PicklingError(f"cannot pickle {error!r}: {cause}")), text


def unpack(pickled: bytes, text: str) -> BaseException:
    try:
        error: BaseException = pickle.loads(pickled)
    except Exception as cause:
        error = pickle.UnpicklingError(f"cannot rebuild the task's exception: {cause}")
    return caused_by(error, text)


def caused_by(error: BaseException, text: str) -> BaseException:
    # A frozen dataclass refuses plain assignment.
    BaseException.__setattr__(error, "__cause__", RemoteTraceback(f"\n\n{text.rstrip()}"))
    return error
