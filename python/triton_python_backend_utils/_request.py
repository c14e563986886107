"""One request to a model."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import tensorferry as ferry
from tensorferry._native import BlsCall, IncomingRequest, Responder

from . import _calls, _host
from ._calls import OutgoingRequest, ResponseIterator
from ._errors import TritonModelException, instance, integer, items, member, text
from ._response import (
    InferenceResponse,
    Parameter,
    checked_parameters,
    checked_tensors,
    find_tensor,
)
from ._sender import InferenceResponseSender
from ._tensor import Tensor

if TYPE_CHECKING:
    import asyncio

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
"""The bit in a request's flags that marks the first request of a sequence."""
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
"""The bit in a request's flags that marks the last request of a sequence."""
TRITONSERVER_REQUEST_RELEASE_ALL = 1
"""The release flag for a request that the model has finished with. This is the default."""
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2
"""The release flag for a request that a later call of `execute` should get again."""


class MemoryType(IntEnum):
    TRITONSERVER_MEMORY_GPU = 0
    TRITONSERVER_MEMORY_CPU = 1


TRITONSERVER_MEMORY_GPU = MemoryType.TRITONSERVER_MEMORY_GPU
"""A device's memory, for `PreferredMemory`."""
TRITONSERVER_MEMORY_CPU = MemoryType.TRITONSERVER_MEMORY_CPU
"""The host's memory, for `PreferredMemory`."""


@dataclass(frozen=True)
class PreferredMemory:
    """Where a call would like its outputs. Without one, they stay where the model left them."""

    preferred_memory_type: MemoryType
    """`TRITONSERVER_MEMORY_CPU` or `TRITONSERVER_MEMORY_GPU`."""
    preferred_device_id: int = 0
    """The number of the device, for `TRITONSERVER_MEMORY_GPU`."""

    def __post_init__(self) -> None:
        member(self.preferred_memory_type, MemoryType, "preferred_memory_type")
        integer(self.preferred_device_id, "preferred_device_id", -(2**63), 2**63)

    def _move_output(self, tensor: Tensor) -> None:
        if self.preferred_memory_type == TRITONSERVER_MEMORY_CPU:
            return tensor._move(ferry.Device("cpu"))
        # As in Triton, it is only a wish: with no device to be had, the output stays.
        device = _host.device if tensor.is_cpu() else tensor._as_shared().device
        if device is not None:
            tensor._move(ferry.Device(f"{device.type}:{self.preferred_device_id}"))


class InferenceTrace:
    """The span of a request. Give it to an `InferenceRequest` to make that call a part of it."""

    _context: dict[str, str] | None = None

    def get_context(self) -> str | None:
        """A JSON object with `traceparent`, for OpenTelemetry's `extract`. None if not traced."""
        return None if self._context is None else json.dumps(self._context, separators=(",", ":"))


# Triton refuses `None` for these two, so their defaults are known by identity.
_NO_PREFERENCE = PreferredMemory(TRITONSERVER_MEMORY_CPU)
_NO_TRACE = InferenceTrace()
_ZERO, _HIGHEST = 0, -1


@dataclass(frozen=True)
class RequestContext:
    """What all the requests that one worker receives have in common."""

    outputs: frozenset[str]
    new_sender: Callable[[Responder], InferenceResponseSender]
    # Those that this call of `execute` wants back, and whether each is in a sequence. None if the
    # model may not ask for that.
    rescheduled: dict[Responder, bool] | None


class InferenceRequest:
    """What `execute` gets a list of. A test, or a model that calls another, makes its own."""

    __slots__ = (
        "__weakref__",
        "_by_name",
        "_context",
        "_correlation_id",
        "_flags",
        "_id",
        "_inputs",
        "_move_output",
        "_outputs",
        "_parameters",
        "_responder",
        "_sender",
        "_target",
        "_timeout",
        "_trace",
    )

    _responder: Responder
    _context: RequestContext
    _sender: InferenceResponseSender | None
    _outputs: Iterable[str]
    _trace: dict[str, str] | None
    _move_output: _calls.MoveOutput

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] | None = None,
        requested_output_names: Iterable[str] | None = None,
        model_name: str | None = None,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory = _NO_PREFERENCE,
        trace: InferenceTrace = _NO_TRACE,
        parameters: Mapping[str, Parameter] | None = None,
    ) -> None:
        if inputs is None or requested_output_names is None or model_name is None:
            raise TypeError("InferenceRequest needs inputs, requested_output_names and model_name")
        if not isinstance(correlation_id, (int, str)):
            if correlation_id is None:
                raise TypeError("correlation_id must be an integer or a string, not None")
            raise TritonModelException("Correlation ID must be integer or string")
        self._id, self._correlation_id = text(request_id, "request_id"), correlation_id
        self._inputs = checked_tensors(inputs, "Input tensor for request")
        self._outputs = outputs = set()
        for name in items(requested_output_names, "requested_output_names"):
            outputs.add(text(name, "an output's name"))
        checked = {} if parameters is None else checked_parameters(parameters)
        self._parameters = json.dumps(checked) if checked else "{}"
        # Checking the defaults would take a tenth of a small call's time.
        if not (flags is timeout is _ZERO and model_version is _HIGHEST):
            flags = integer(flags, "flags", 0, 2**32)
            timeout = integer(timeout, "timeout", 0, 2**64)
            model_version = integer(model_version, "model_version", -(2**63), 2**63)
        self._flags, self._timeout = flags, timeout
        self._target = text(model_name, "model_name"), str(model_version)
        self._move_output = None
        if preferred_memory is not _NO_PREFERENCE:
            instance(preferred_memory, PreferredMemory, "preferred_memory")
            self._move_output = preferred_memory._move_output
        self._trace = None
        if trace is not _NO_TRACE:
            self._trace = instance(trace, InferenceTrace, "trace")._context
        self._sender = InferenceResponseSender()

    @classmethod
    def _received(cls, context: RequestContext, request: IncomingRequest) -> Self:
        self = cls.__new__(cls)
        self._responder, self._id, self._flags = request.responder, request.id, request.flags
        self._inputs = [Tensor._received(*it) for it in request.inputs]
        self._outputs = request.outputs or context.outputs
        self._parameters, self._timeout = request.parameters or "{}", request.timeout_microseconds
        correlation_id = request.correlation_id
        self._correlation_id = 0 if correlation_id is None else correlation_id
        self._context, self._target, self._trace = context, _host.model, request.trace
        self._sender = self._move_output = None
        return self

    def inputs(self) -> list[Tensor]:
        """Its tensors, a sequence's control inputs among them."""
        return list(self._inputs)

    def request_id(self) -> str:
        """The id that the client gave it, or an empty string."""
        return self._id

    def correlation_id(self) -> int | str:
        """The id of its sequence, or zero."""
        return self._correlation_id

    def flags(self) -> int:
        """Its `TRITONSERVER_REQUEST_FLAG_SEQUENCE_*` bits."""
        return self._flags

    def set_flags(self, flags: int, /) -> None:
        """Replaces the flags that `exec` sends."""
        self._flags = integer(flags, "flags", 0, 2**32)

    def timeout(self) -> int:
        """In microseconds, or zero for none."""
        return self._timeout

    def parameters(self) -> str:
        """As a JSON object."""
        return self._parameters

    def trace(self) -> InferenceTrace:
        """Its span in the server's trace."""
        trace = InferenceTrace()
        trace._context = self._trace
        return trace

    def requested_output_names(self) -> set[str]:
        """All of the model's, if the client named none."""
        return set(self._outputs)

    def get_response_sender(self) -> InferenceResponseSender:
        """The same sender each time. It works after `execute` has returned too."""
        if self._sender is None:
            self._sender = self._context.new_sender(self._responder)
        return self._sender

    def is_cancelled(self) -> bool:
        """Whether the client has left."""
        return self.get_response_sender().is_cancelled()

    def set_release_flags(self, flags: int, /) -> None:
        """With RESCHEDULE, a later call of `execute` gets the request again, inputs unchanged."""
        flags = integer(flags, "flags", 0, 2**32)
        if flags not in (TRITONSERVER_REQUEST_RELEASE_ALL, TRITONSERVER_REQUEST_RELEASE_RESCHEDULE):
            raise TritonModelException(f"{flags!r} is not a release flag")
        if not hasattr(self, "_context"):
            return
        rescheduled = self._context.rescheduled
        if flags == TRITONSERVER_REQUEST_RELEASE_ALL:
            (rescheduled or {}).pop(self._responder, None)
        elif rescheduled is not None:
            rescheduled[self._responder] = bool(self._correlation_id)
        else:
            raise TritonModelException(
                "Request is released with TRITONSERVER_REQUEST_RELEASE_RESCHEDULE, while the model "
                "is not configured to handle such a flag: it needs sequence_batching with "
                "iterative_sequence"
            )

    def _call(self, stream: bool | None) -> BlsCall:
        if stream is None:
            raise TypeError("decoupled must be a bool, not None")
        parameters = None if self._parameters == "{}" else json.loads(self._parameters)
        inputs = [tensor._parts() for tensor in self._inputs]
        contents = self._id, inputs, list(self._outputs), parameters
        routing = self._correlation_id or None, self._flags, self._timeout
        sent = OutgoingRequest(*contents, *routing, self._trace or _calls.trace.get())
        return _calls.start(self._target, sent, bool(stream))

    @overload
    def exec(self, decoupled: Literal[False] = False) -> InferenceResponse: ...
    @overload
    def exec(self, decoupled: Literal[True]) -> ResponseIterator: ...
    @overload
    def exec(self, decoupled: bool) -> InferenceResponse | ResponseIterator: ...

    def exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        """Calls the model that the request names. A failure is a response with an error."""
        call = self._call(decoupled)
        if decoupled:
            return ResponseIterator(call, self._move_output)
        return _calls.only_response(call, self._move_output)

    @overload
    def async_exec(
        self, decoupled: Literal[False] = False
    ) -> asyncio.Future[InferenceResponse]: ...
    @overload
    def async_exec(self, decoupled: Literal[True]) -> asyncio.Future[ResponseIterator]: ...
    @overload
    def async_exec(self, decoupled: bool) -> asyncio.Future[Any]: ...

    def async_exec(self, decoupled: bool = False) -> asyncio.Future[Any]:
        """As `exec`, with a future of the running loop. Cancelling that cancels the call."""
        import asyncio

        future = asyncio.get_running_loop().create_future()
        call = self._call(decoupled)
        _calls.resolve(
            future, call, ResponseIterator if decoupled else _calls.only_response, self._move_output
        )
        return future


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    """None for an optional input that was left out."""
    if type(inference_request) is InferenceRequest:
        return find_tensor(inference_request._inputs, name, inference_request)
    return find_tensor(inference_request.inputs(), name)
