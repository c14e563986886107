"""An error as a value and as an exception, and the checks of arguments that Triton makes."""

import operator
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Any, TypeVar

T = TypeVar("T")
E = TypeVar("E", bound=IntEnum)


class TritonModelException(Exception):
    """Raised by this package, and by models."""

    __module__ = "triton_python_backend_utils"

    def message(self) -> str:
        """What went wrong."""
        return str(self)


class ErrorCode(IntEnum):
    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


class TritonError:
    """The error of one `InferenceResponse`.

    `code` is one of this class's constants, and decides the status that the client gets. For
    example, `TritonError("no such label", TritonError.INVALID_ARG)` blames the request.
    """

    UNKNOWN = ErrorCode.UNKNOWN
    INTERNAL = ErrorCode.INTERNAL
    NOT_FOUND = ErrorCode.NOT_FOUND
    INVALID_ARG = ErrorCode.INVALID_ARG
    UNAVAILABLE = ErrorCode.UNAVAILABLE
    UNSUPPORTED = ErrorCode.UNSUPPORTED
    ALREADY_EXISTS = ErrorCode.ALREADY_EXISTS
    CANCELLED = ErrorCode.CANCELLED

    __slots__ = ("_code", "_message")

    def __init__(self, message: str | bytes, code: int = ErrorCode.INTERNAL) -> None:
        self._message = text(message, "an error's message")
        self._code = member(code, ErrorCode, "an error's code")

    def message(self) -> str:
        """What went wrong."""
        return self._message

    def code(self) -> ErrorCode:
        """One of this class's constants."""
        return self._code

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, TritonError.{self._code.name})"


def text(value: object, what: str) -> str:
    """Triton takes bytes wherever it takes a string."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    raise TypeError(f"{what} must be a string, not {type(value).__name__}")


def integer(value: Any, what: str, low: int, high: int) -> int:
    """Triton raises `TypeError` for a number out of range too."""
    if not hasattr(value, "__index__") or not low <= (number := operator.index(value)) < high:
        raise TypeError(f"{what} must be an integer from {low} to {high - 1}, not {value!r}")
    return number


def member(value: Any, kind: type[E], what: str) -> E:
    """One of an enumeration's constants, or its number."""
    return kind(integer(value, what, 0, len(kind)))


def instance(value: object, kind: type[T], what: str) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be a {kind.__name__}, not {type(value).__name__}")
    return value


def items(values: Iterable[T], what: str) -> list[T]:
    if type(values) is not list and (
        isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable)
    ):
        raise TypeError(f"{what} must be a list, not {type(values).__name__}")
    return list(values)
