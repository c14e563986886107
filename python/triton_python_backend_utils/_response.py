"""One response of a model."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ._errors import TritonError, TritonModelException, items
from ._tensor import Tensor

Parameter = bool | int | float | str


class InferenceResponse:
    """Outputs, or an error, which overrides them."""

    __slots__ = ("__weakref__", "_by_name", "_error", "_outputs", "_parameters")

    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | None = None,
        parameters: Mapping[str, Parameter] | None = None,
    ) -> None:
        self._outputs = checked_tensors(output_tensors, "Output tensor for inference response")
        if error is not None and not isinstance(error, TritonError):
            raise TypeError(f"error must be a TritonError, not {type(error).__name__}")
        self._error = error
        self._parameters = None if parameters is None else checked_parameters(parameters)

    def _parts(self) -> object:
        """As `Responder.send` takes it."""
        if self._error is not None:
            return [], None, (self._error.code(), self._error.message())
        return [tensor._parts() for tensor in self._outputs], self._parameters, None

    def output_tensors(self) -> list[Tensor]:
        """Its tensors, in a new list."""
        return list(self._outputs)

    def has_error(self) -> bool:
        """Whether it is an error rather than outputs."""
        return self._error is not None

    def error(self) -> TritonError | None:
        """None for a success."""
        return self._error

    def parameters(self) -> str:
        """As JSON, or empty if it was given none."""
        return "" if self._parameters is None else json.dumps(self._parameters)


def checked_tensors(tensors: Iterable[Tensor], what: str) -> list[Tensor]:
    checked = items(tensors, "the tensors")
    for tensor in checked:
        if not isinstance(tensor, Tensor):
            if tensor is None:
                raise TritonModelException(f"{what} should not be empty.")
            raise TypeError(f"{what} must be a Tensor, not {type(tensor).__name__}")
    return checked


def checked_parameters(parameters: Mapping[str, Parameter]) -> dict[str, Parameter]:
    if not isinstance(parameters, Mapping):
        raise TritonModelException(f"Expect parameters to be a dict, got {type(parameters)}")
    checked = dict(parameters)
    for key, value in checked.items():
        if not isinstance(key, str):
            raise TritonModelException(
                f"Expect parameters keys to have type str, found type {type(key)}"
            )
        if not isinstance(value, Parameter):
            raise TritonModelException(
                "Expect parameters values to have type bool/int/float/str, "
                f"found type {type(value)}"
            )
    return checked


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    """None if the response has no such output."""
    if type(inference_response) is InferenceResponse:
        return find_tensor(inference_response._outputs, name, inference_response)
    return find_tensor(inference_response.output_tensors(), name)


def find_tensor(tensors: list[Tensor], name: str, owner: Any = None) -> Tensor | None:
    """A long list gets an index, which its `owner` keeps."""
    if owner is not None and len(tensors) > 16:
        if not hasattr(owner, "_by_name"):
            owner._by_name = {tensor.name(): tensor for tensor in reversed(tensors)}
        found: Tensor | None = owner._by_name.get(name)
        return found
    for tensor in tensors:
        if tensor.name() == name:
            return tensor
    return None
