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
    """The tensors of one response, in a dict by name.

    Those on the host are NumPy arrays. Those on a device, and bfloat16 ones, are `ferry.Tensor`
    objects.
    """

    parameters: dict[str, Parameter]
    """The parameters that the model gave the response."""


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
    """An iterator of the `Outputs` of one request, for `for` or `async for`.

    A response with an error is raised as a `ferry.Error`, and more responses may follow it.
    Dropping the iterator, or leaving its `with` block, cancels the request.
    """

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
    """Serves a Triton model repository to this process. Each model runs in a worker.

    `model_repository` is a folder of models, or a list of folders. `settings` are the flags of
    `tensorferry serve`, as in `exit_timeout_secs=5`, and an unknown one raises `ValueError`. No
    port is opened unless you name one, as in `http_port=0`. The call returns once the models are
    loaded, and raises `ferry.Error` if one fails to load. Any thread may use the server.

    >>> settings = {"model_control_mode": "explicit", "load_model": "countdown"}
    >>> with ferry.Server("examples/models", **settings) as server:
    ...     responses = server.stream("countdown", {"start": np.array([2], "int32")})
    ...     [outputs["left"].item() for outputs in responses]
    [2, 1]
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
        """The arena that the workers share. It is the default one, unless you set `arena_size`."""
        return self._arena

    @property
    def http_address(self) -> str | None:
        """The HTTP address as `host:port`, or `None` if that port is not open."""
        return self._addresses.get("HTTP")

    @property
    def grpc_address(self) -> str | None:
        """The gRPC address as `host:port`, or `None` if that port is not open."""
        return self._addresses.get("gRPC")

    @property
    def metrics_address(self) -> str | None:
        """The address of the metrics as `host:port`, or `None` if that port is not open."""
        return self._addresses.get("metrics")

    def is_ready(self, model: str | None = None, version: int | None = None) -> bool:
        """Returns whether `model`, or by default every model, has a living worker and is ready."""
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
        """Starts a request to `model`, and returns a future of its outputs.

        `inputs` maps names to arrays, strings, or tensors of any library on any device. `outputs`
        names the outputs that you want, and `version` the model's version. The defaults are all
        outputs and the highest version. The model can read `parameters` and `request_id`. If the
        request fails, the future raises a `ferry.Error` whose `code` is Triton's, such as
        `"INVALID_ARG"`.

        An input that is in `arena`, such as one from `ferry.empty`, `ferry.share` or a queue, is
        given to the model itself, which may write to it. Any other input, and any earlier output,
        is copied before the call returns. `copy=True` copies every input. `copy=False` passes
        earlier outputs without a copy too, and raises `CopyRequiredError` for an input that needs
        one. A host input of up to 16 KiB is always copied.

        Cancelling the future, or a task that awaits it, cancels the request. The future's callbacks
        run on the thread that delivers every response, so they must not wait.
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
        """Starts a request that may have any number of responses, and iterates over them.

        It takes the same arguments as `infer`. The model's `send` waits while you are far behind in
        reading.
        """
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
        """Cancels open streams, waits for the answers to `infer`, and finalizes the models.

        Each wait lasts at most `exit_timeout_secs`. Ctrl-C ends the wait and kills the workers.
        """
        self._state.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._state.close(interrupted=kind is not None and issubclass(kind, KeyboardInterrupt))


def _text(version: int | None) -> str:
    return "" if version is None else str(version)
