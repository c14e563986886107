"""Calls from one model to another."""

from __future__ import annotations

import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import tensorferry as ferry
from tensorferry._aio.futures import Notifier, loop_waker

from . import _host
from ._errors import TritonError, TritonModelException
from ._response import InferenceResponse, Parameter
from ._tensor import Tensor

if TYPE_CHECKING:
    import asyncio

    from tensorferry._native import BlsCall

# The number of the batch that the running `execute` was given.
serving: ContextVar[int | None] = ContextVar("serving", default=None)
# The context of that batch's trace, if it is one request and that is traced.
trace: ContextVar[dict[str, str] | None] = ContextVar("trace", default=None)
# True from the end of `initialize` until `finalize`.
allowed = False
# The threads that were there before any request, and so may work for none.
early_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
# The thread of the event loop in which the calls of `execute` overlap.
loop_thread: int | None = None

_MAIN = threading.main_thread().ident

MoveOutput = Callable[[Tensor], None] | None


class OutgoingRequest(NamedTuple):
    """A request as the native module takes it, from a model or from `ferry.Server`."""

    id: str
    inputs: list[Any]
    outputs: list[str]
    parameters: dict[str, Parameter] | None
    correlation_id: int | str | None = None
    flags: int = 0
    timeout_microseconds: int = 0
    trace: dict[str, str] | None = None


def start(target: tuple[str, str], request: OutgoingRequest, stream: bool) -> BlsCall:
    link = _host.server("a call to another model")
    if not allowed:
        raise TritonModelException(
            "BLS is only supported during the 'execute' function, not in 'initialize', "
            "'finalize' or 'auto_complete_config'"
        )
    batch = serving.get()
    cancellable = batch is not None or threading.current_thread() not in early_threads
    return link.call(target, request, stream, batch, cancellable)


def _waiter() -> tuple[bool, bool]:
    thread = threading.get_ident()
    return thread == _MAIN, thread == loop_thread


def _response(parts: Any, move_output: MoveOutput) -> InferenceResponse:
    response = InferenceResponse.__new__(InferenceResponse)
    described, response._parameters, error = parts or ((), None, None)
    response._outputs = [Tensor._received(*it) for it in described]
    response._error = error and TritonError(error[1], error[0])
    if move_output is not None:
        try:
            for tensor in response._outputs:
                move_output(tensor)
        except ferry.Error as cause:
            message = f"an output cannot be put in the preferred memory: {cause}"
            return InferenceResponse(error=TritonError(message))
    return response


def only_response(call: BlsCall, move_output: MoveOutput) -> InferenceResponse:
    arrival = call.take(_waiter())
    return _response(arrival and arrival[0], move_output)


@functools.cache
def _notifier() -> Notifier:
    link = _host.server("a call to another model")
    return Notifier("async_exec", itertools.chain.from_iterable(iter(link.ready_calls, None)))


def _reset_in_child() -> None:
    """A pool's process may be forked in `initialize`, and has none of its parent's threads."""
    global allowed
    allowed = True
    _notifier.cache_clear()


os.register_at_fork(after_in_child=_reset_in_child)


def _arrival(call: BlsCall) -> asyncio.Future[None]:
    """A future of the running loop, done once `take` would not wait."""
    if (number := call.number) is None:
        woken, wake = loop_waker()
        wake()
    else:
        woken = _notifier().when_ready(number)
        call.watch(serving.get())
    return woken  # type: ignore[no-any-return]


def resolve(
    future: asyncio.Future[Any],
    call: BlsCall,
    take: Callable[[BlsCall, MoveOutput], Any],
    move_output: MoveOutput,
) -> None:
    """Gives the future what `take` does, once that would not wait."""

    def finish(_: object) -> None:
        try:
            if not future.done():
                future.set_result(take(call, move_output))
        except Exception as error:
            future.set_exception(error)

    _arrival(call).add_done_callback(finish)
    future.add_done_callback(lambda future: call.cancel() if future.cancelled() else None)


class ResponseIterator:
    """The responses of a decoupled call, for `for` or `async for`. As in Triton, an end that comes
    alone is a last response with no outputs. Dropping the iterator cancels the call."""

    def __init__(self, call: BlsCall, move_output: MoveOutput) -> None:
        self._call, self._move_output, self._ended = call, move_output, False

    def cancel(self) -> None:
        """Asks the model to stop. What it goes on to send still comes. A call that it has not begun
        ends with a CANCELLED error."""
        self._call.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> InferenceResponse:
        if self._ended:
            raise StopIteration
        return self._unpack(self._call.take(_waiter()))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> InferenceResponse:
        if self._ended:
            raise StopAsyncIteration
        while (arrival := self._call.take(None)) is None:
            await _arrival(self._call)
        return self._unpack(arrival)

    def _unpack(self, arrival: Any) -> InferenceResponse:
        parts, self._ended = arrival
        return _response(parts, self._move_output)
