"""Calling a model's `execute`, and seeing that each of its requests ends."""

import functools
import os
import sys
import traceback
from collections.abc import Coroutine
from types import CoroutineType
from typing import TYPE_CHECKING, Any, NoReturn

from tensorferry._errors import ArenaFullError
from tensorferry._native import Device, IncomingRequest, Link, Responder
from triton_python_backend_utils import (
    InferenceRequest,
    InferenceResponse,
    Logger,
    TritonError,
    TritonModelException,
    _calls,
    _host,
    using_decoupled_model_transaction_policy,
)
from triton_python_backend_utils._request import RequestContext
from triton_python_backend_utils._sender import CLOSED, SingleSender, StreamSender

if TYPE_CHECKING:
    from asyncio import Runner

    from tensorferry._stub.background_loop import BackgroundLoop


class PlainError(Exception):
    """A fault of the model that we have found. A traceback would show only our own code."""


def explain(error: BaseException) -> str:
    """An exception as Triton reports it: its type and text, then the frames, innermost first."""
    if isinstance(error, PlainError):
        return str(error)
    frames = [
        f"  {frame.f_code.co_filename}({line}): {frame.f_code.co_name}\n"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith(("tensorferry._stub", "importlib"))
    ]
    text = str(error)
    if isinstance(error, ArenaFullError):
        # What follows the semicolon is advice for callers of the library.
        text = text.partition("; ")[0] + "; the server's limit is --arena-size"
    return f"{type(error).__name__}: {text}" + "\n\nAt:\n" * bool(frames) + "".join(frames[::-1])


def exit_now(error: BaseException) -> NoReturn:
    """Ends the worker now. An ordinary exit would wait for the model's threads, serving nobody."""
    try:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            sys.stdout.flush()
            os._exit((error.code or 0) & 0xFF)
        traceback.print_exception(error)
    finally:
        os._exit(1)


@functools.cache
def _runner() -> "Runner":
    # Importing asyncio takes a third as long as the rest of a worker's start.
    import asyncio

    return asyncio.Runner()


_background: "BackgroundLoop | None" = None


def _in_background() -> "BackgroundLoop":
    """Gives the loop a thread of its own, for good."""
    global _background
    if _background is None:
        from tensorferry._stub.background_loop import BackgroundLoop

        _background = BackgroundLoop(_runner().get_loop())
    return _background


def run_coroutine(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Always in the same loop, since a model may keep sessions that are bound to it. That runs on
    the main thread until a task has to outlive a call."""
    import asyncio

    loop = _runner().get_loop()
    if _background is not None:
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()
    try:
        return loop.run_until_complete(coroutine)
    finally:
        if asyncio.all_tasks(loop):
            _in_background()


def _windows(responder: Responder) -> int:
    return 1 if _background is None else _background.windows(responder)


def _upload(requests: list[InferenceRequest], device: Device) -> None:
    for request in requests:
        for tensor in request.inputs():
            tensor._upload(device)


class Execution:
    def __init__(self, link: Link, model: Any, name: str, config: dict[str, Any]) -> None:
        self._link, self._model, self._name = link, model, name
        self._decoupled = using_decoupled_model_transaction_policy(config)
        states = config.get("sequence_batching", {}).get("state", [])
        outputs = frozenset(
            [it["name"] for it in config["output"]] + [it["output_name"] for it in states]
        )
        streaming = functools.partial(StreamSender, windows=_windows)
        iterative = config.get("sequence_batching", {}).get("iterative_sequence")
        self._rescheduled: dict[Responder, bool] = {}
        sender = streaming if self._decoupled else SingleSender
        self._context = RequestContext(outputs, sender, self._rescheduled if iterative else None)
        # Which requests come back is known only once a call is over.
        self._overlaps = self._decoupled and not iterative
        forced = config["parameters"].get("FORCE_CPU_ONLY_INPUT_TENSORS", {}).get("string_value")
        self._inputs_device = _host.device if forced == "no" else None

    def run(self, batch: int, incoming: list[IncomingRequest]) -> None:
        """Empties `incoming`, so that nothing of ours keeps an input or a sender."""
        _calls.serving.set(batch)
        if self._call(batch, incoming):
            self._link.returned()

    def _call(self, batch: int, incoming: list[IncomingRequest]) -> bool:
        """False if the call goes on in the background."""
        responders = [it.responder for it in incoming]
        try:
            requests = [InferenceRequest._received(self._context, it) for it in incoming]
            # In a batch there is no telling which request a call is for.
            _calls.trace.set(requests[0]._trace if len(requests) == 1 else None)
            incoming.clear()
            if self._inputs_device is not None:
                _upload(requests, self._inputs_device)
            returned = self._model.execute(requests)
            if isinstance(returned, CoroutineType):
                if self._overlaps:
                    self._detach(batch, returned, responders)
                    return False
                returned = run_coroutine(returned)
            if returned is not None:
                self._stage(returned, responders)
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            failure = self._failure(error)
            for responder in responders:
                responder.stage(failure)
        if self._rescheduled:
            for responder in filter(self._rescheduled.__contains__, responders):
                responder.reschedule(self._rescheduled[responder])
            self._rescheduled.clear()
        return True

    def _stage(self, returned: object, responders: list[Responder]) -> None:
        if self._decoupled:
            raise PlainError(
                f"Python model '{self._name}' is using the decoupled mode and the execute "
                "function must return None."
            )
        if not isinstance(returned, list):
            raise PlainError(
                f"Expected a list in the execute return, found type '{type(returned)}'."
            )
        if len(returned) != len(responders):
            raise PlainError(
                "Number of InferenceResponse objects do not match the number of InferenceRequest "
                f"objects. InferenceRequest(s) size is:{len(responders)}, and InferenceResponse(s) "
                f"size is:{len(returned)}"
            )
        for response, responder in zip(returned, responders, strict=True):
            if response is not None and responder in self._rescheduled:
                raise PlainError(
                    "Expected a None object in the execute function return list for a rescheduled "
                    f"request, found type '{type(response)}'."
                )
            if isinstance(response, InferenceResponse):
                if not responder.stage(response._parts()):
                    raise TritonModelException(CLOSED)
            elif response is not None:
                raise PlainError(
                    "Expected an 'InferenceResponse' object in the execute function return list, "
                    f"found type '{type(response)}'."
                )

    def _failure(self, error: BaseException) -> object:
        message = (
            f"Failed to process the request(s) for model '{self._name}', message: {explain(error)}"
        )
        Logger.log_error(message)
        return InferenceResponse(error=TritonError(message))._parts()

    def _detach(
        self, batch: int, call: Coroutine[Any, Any, object], responders: list[Responder]
    ) -> None:
        async def run_to_end() -> None:
            try:
                if (returned := await call) is not None:
                    self._stage(returned, responders)
            except (SystemExit, KeyboardInterrupt) as error:
                exit_now(error)
            except BaseException as error:
                failure = self._failure(error)
                for responder in responders:
                    responder.send(failure, True, 1)
            finally:
                responders.clear()
                self._link.finished(batch)

        self._link.detached()
        _in_background().start(run_to_end())
