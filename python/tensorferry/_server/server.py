"""`ferry.Server`: the server of `tensorferry serve`, in the caller's process."""

import contextlib
import functools
import itertools
import json
import os
import threading
import weakref
from collections.abc import Generator, Iterable, Mapping
from typing import Any, Self

import numpy as np

from tensorferry._aio.futures import Notifier, collect_all
from tensorferry._errors import Error, InvalidError
from tensorferry._native import Arena, Engine, Future, Inference, default_arena
from tensorferry._server.options import options_from_keywords
from triton_python_backend_utils import Tensor, TritonModelException
from triton_python_backend_utils._calls import OutgoingRequest
from triton_python_backend_utils._datatypes import BF16
from triton_python_backend_utils._errors import ErrorCode
from triton_python_backend_utils._response import Parameter, checked_parameters

_Path = str | os.PathLike[str]

# After Ctrl-C, models get this long to finalize.
_INTERRUPT_TIMEOUT = 2.0


class InferenceError(Error):
    """A request failed. `code` is the name of Triton's code for it, such as `"INVALID_ARG"`."""

    def __init__(self, message: str, code: str = "INTERNAL") -> None:
        super().__init__(message)
        self.code = code


class Outputs(dict[str, Any]):
    """One response's tensors by name, and its `parameters`. Those on the host are NumPy arrays.
    Those on a device, and bfloat16 ones, are `ferry.Tensor`s."""

    parameters: dict[str, Parameter]


def _outputs(response: Any) -> Outputs:
    described, parameters, error = response
    if error is not None:
        raise InferenceError(error[1], ErrorCode(error[0]).name)
    outputs = Outputs()
    for tensor in (Tensor._received(*it) for it in described):
        has_array = tensor.is_cpu() and tensor.triton_dtype() != BF16
        outputs[tensor.name()] = tensor.as_numpy() if has_array else tensor._as_shared()
    outputs.parameters = parameters or {}
    return outputs


def _input(name: str, value: Any) -> Tensor:
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        return Tensor.from_dlpack(name, value)
    is_text = (array := np.asarray(value)).dtype.kind in "SUT"
    # NumPy's own strings lose their trailing zeros.
    return Tensor(name, np.asarray(value, dtype=object) if is_text else array)


class _Answer(Future[Outputs]):
    def __await__(self) -> Generator[Any, None, Outputs]:
        try:
            return (yield from super().__await__())
        finally:
            # The task that awaits it was cancelled, if it is not done.
            self.cancel()


class _ServerState:
    """What the server's two Python threads share. They must not keep the `Server` alive."""

    def __init__(self, options: dict[str, Any], arena: Arena) -> None:
        self.engine = Engine(json.dumps(options), arena)
        self.pid, self.closing = os.getpid(), False
        self.exit_timeout: float = options["exit_timeout_secs"]
        self.ports: Future[list[tuple[str, str]]] = Future()
        self.stopped: Future[None] = Future()
        # The answers that are awaited, by token.
        self.answers: dict[int, _Answer] = {}
        self.streams: weakref.WeakSet[Responses] = weakref.WeakSet()
        self.notifier = Notifier("tensorferry.Server_listen", iter(self.engine.next_ready, None))
        serving = threading.Thread(target=self._serve, name="tensorferry.Server_serve", daemon=True)
        self.threads = [serving, self.notifier]
        serving.start()

    def _serve(self) -> None:
        try:
            self.engine.run(self.ports.set_result)
        except BaseException as error:
            if not self.ports.done():
                self.ports.set_exception(error)
        finally:
            self.stopped.set_result(None)

    def deliver(self, token: int, inference: Inference, answer: _Answer) -> None:
        """Completes the answer if its response has come, and otherwise when it does."""
        # Before the poll, or the response could come between the two.
        self.notifier.callbacks[token] = functools.partial(self.deliver, token, inference, answer)
        # It may have been cancelled meanwhile.
        with contextlib.suppress(InvalidError):
            try:
                arrival = inference.poll()
                if arrival is not None and arrival[0] is not None:
                    answer.set_result(_outputs(arrival[0]))
            except Exception as error:
                answer.set_exception(error.with_traceback(None))
        if answer.done():
            self.notifier.callbacks.pop(token, None)

    def close(self, interrupted: bool = False) -> None:
        if self.pid != os.getpid():
            return
        was_closing, self.closing = self.closing, True
        # A callback that closes the server cannot wait for the answers that it holds up.
        others = [it for it in self.threads if it is not threading.current_thread()]
        if was_closing:
            return self.stopped.wait()
        try:
            for stream in list(self.streams):
                stream._interrupt()
            if not interrupted and others == self.threads:
                with contextlib.suppress(TimeoutError):
                    collect_all(list(self.answers.values())).wait(self.exit_timeout)
            self._abandon_answers()
            self.engine.stop()
            with contextlib.suppress(TimeoutError):
                self.stopped.wait(_INTERRUPT_TIMEOUT if interrupted else None)
        finally:
            self._abandon_answers()
            self.engine.stop()
            self.engine.stop()
            for thread in others:
                thread.join()

    def _abandon_answers(self) -> None:
        for answer in list(self.answers.values()):
            with contextlib.suppress(InvalidError):
                answer.set_exception(_closed())


def _closed() -> InferenceError:
    return InferenceError("the server was closed", "UNAVAILABLE")


class Responses:
    """The responses to one request, for `for` or `async for`. One with an error is raised as a
    `ferry.Error`, and more may follow it. Dropping the iterator cancels the request."""

    def __init__(self, server: "Server", inference: Inference, token: int) -> None:
        self._server, self._inference, self._token = server, inference, token
        self._ended = self._interrupted = False

    def cancel(self) -> None:
        """Cancels the request, and ends the iteration. Any thread may call it."""
        self._inference.cancel()

    def _interrupt(self) -> None:
        self._interrupted = not self._ended
        self.cancel()

    def _unpack(self, response: Any, last: bool, stop: type[Exception]) -> Outputs:
        self._ended = last
        if response is not None:
            return _outputs(response)
        if self._interrupted:
            self._interrupted = False
            raise _closed()
        raise stop

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Outputs:
        self._server._check_process()
        return self._unpack(*self._inference.wait(), StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Outputs:
        self._server._check_process()
        notifier = self._server._state.notifier
        try:
            while True:
                woken = notifier.when_ready(self._token)
                if (arrival := self._inference.poll()) is not None:
                    return self._unpack(*arrival, StopAsyncIteration)
                await woken
        finally:
            notifier.callbacks.pop(self._token, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class Server:
    """Serves a Triton repository of Python models to this process, each from a worker of its own.

    `settings` are the flags of `tensorferry serve`, as in `exit_timeout_secs=5`. No port is opened
    unless one is named, as in `http_port=0`. It returns once the models are loaded, and raises
    `ferry.Error` if one is not. Any thread may use it.
    """

    __module__ = "tensorferry"

    def __init__(self, model_repository: _Path | list[_Path], **settings: Any) -> None:
        options = options_from_keywords(model_repository=model_repository, **settings)
        size = options["arena_size"]
        self._arena = default_arena() if size is None else Arena(size)
        self._tokens = itertools.count()
        self._state = _ServerState(options, self._arena)
        # Also when the interpreter exits.
        weakref.finalize(self, self._state.close)
        try:
            self._addresses = dict(self._state.ports.wait())
        except BaseException:
            self._state.close(interrupted=True)
            raise

    @property
    def arena(self) -> Arena:
        """The one that the workers share: the default arena, unless `arena_size` was given."""
        return self._arena

    @property
    def http_address(self) -> str | None:
        """As `host:port`, if the port is open."""
        return self._addresses.get("HTTP")

    @property
    def grpc_address(self) -> str | None:
        """As `host:port`, if the port is open."""
        return self._addresses.get("gRPC")

    @property
    def metrics_address(self) -> str | None:
        """As `host:port`, if the port is open."""
        return self._addresses.get("metrics")

    def is_ready(self, model: str | None = None, version: int | None = None) -> bool:
        """Whether every model, or one, has a living worker and does not deny being ready."""
        self._check_process()
        target = None if model is None else (model, _text(version))
        return not self._state.closing and self._state.engine.is_ready(target)

    def infer(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Iterable[str] = (),
        version: int | None = None,
        parameters: Mapping[str, Parameter] | None = None,
        request_id: str = "",
        copy: bool | None = None,
    ) -> Future[Outputs]:
        """Starts a request. The future has its outputs by name, or a `ferry.Error` with a `code`.

        Inputs are arrays, strings, or tensors of any library on any device. One in `arena`, as from
        `ferry.empty`, `ferry.share` or a queue, is handed to the model itself, which may write it.
        Any other, and an earlier output, is copied before the call returns. `copy=True` copies all.
        `copy=False` hands over earlier outputs too, and raises rather than copy. Up to 16 KiB on
        the host is always copied.

        Cancelling the future, or a task that awaits it, cancels the request. Its callbacks run on
        the thread that delivers every answer, and must not wait.
        """
        state, token, answer = self._state, next(self._tokens), _Answer()
        request = request_id, inputs, outputs, parameters
        inference = self._start((model, _text(version)), request, False, copy, token)

        def forget(_: object) -> None:
            del state.answers[token]
            state.notifier.callbacks.pop(token, None)
            inference.cancel()

        state.answers[token] = answer
        answer._notify(forget)
        state.deliver(token, inference, answer)
        if state.closing:
            with contextlib.suppress(InvalidError):
                answer.set_exception(_closed())
        return answer

    def stream(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Iterable[str] = (),
        version: int | None = None,
        parameters: Mapping[str, Parameter] | None = None,
        request_id: str = "",
        copy: bool | None = None,
    ) -> Responses:
        """As `infer`, for a model with any number of responses: an iterator of their outputs, for
        `for` or `async for`. The model's `send` waits while the reader is far behind."""
        token, request = next(self._tokens), (request_id, inputs, outputs, parameters)
        inference = self._start((model, _text(version)), request, True, copy, token)
        self._state.streams.add(responses := Responses(self, inference, token))
        return responses

    def _start(
        self, target: tuple[str, str], request: Any, stream: bool, copy: bool | None, token: int
    ) -> Inference:
        self._check_process()
        if self._state.closing:
            raise _closed()
        request_id, inputs, outputs, parameters = request
        try:
            tensors = [_input(*it)._parts(is_local=True) for it in inputs.items()]
            parameters = checked_parameters(parameters or {})
        except TritonModelException as error:
            raise InvalidError(str(error)) from None
        outputs = [outputs] if isinstance(outputs, str) else list(outputs)
        outgoing = OutgoingRequest(request_id, tensors, outputs, parameters)
        return self._state.engine.start(target, outgoing, stream, copy, token)

    def _check_process(self) -> None:
        if self._state.pid != os.getpid():
            raise Error("a Server cannot be used in a forked child; give it an HTTP or gRPC port")

    def close(self) -> None:
        """Cancels open streams, waits for the answers to `infer`, and finalizes the models. Each
        wait is for `exit_timeout_secs` at most, and Ctrl-C ends it by killing the workers."""
        self._state.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._state.close(interrupted=kind is not None and issubclass(kind, KeyboardInterrupt))


def _text(version: int | None) -> str:
    return "" if version is None else str(version)
