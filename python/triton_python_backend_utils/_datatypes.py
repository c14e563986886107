"""Triton's element types beside NumPy's, and the wire form of BYTES."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._errors import TritonModelException

BYTES = 13
BF16 = 14

TRITON_STRING_TO_NUMPY: dict[str, Any] = {
    "TYPE_BOOL": bool,
    "TYPE_UINT8": np.uint8,
    "TYPE_UINT16": np.uint16,
    "TYPE_UINT32": np.uint32,
    "TYPE_UINT64": np.uint64,
    "TYPE_INT8": np.int8,
    "TYPE_INT16": np.int16,
    "TYPE_INT32": np.int32,
    "TYPE_INT64": np.int64,
    "TYPE_FP16": np.float16,
    "TYPE_FP32": np.float32,
    "TYPE_FP64": np.float64,
    "TYPE_STRING": np.object_,
}
"""The NumPy type for each of Triton's type names, in the order of Triton's numbers, from 1."""

DTYPES = {number: np.dtype(it) for number, it in enumerate(TRITON_STRING_TO_NUMPY.values(), 1)}
NUMBERS = {dtype: number for number, dtype in DTYPES.items()}

_LENGTH = struct.Struct("<I")


def triton_string_to_numpy(triton_type_string: str) -> Any:
    """The NumPy type for a config's `data_type`, such as `"TYPE_FP32"`."""
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    """The NumPy type for one of Triton's type numbers, or None."""
    return DTYPES[data_type].type if data_type in DTYPES else None


def numpy_to_triton_type(data_type: Any) -> int | None:
    """Triton's number for a NumPy type, or None."""
    dtype = np.dtype(data_type)
    return BYTES if dtype.kind in "SUT" else NUMBERS.get(dtype)


def pack_strings(array: NDArray[Any]) -> bytes:
    """Each element after its length. One that is not bytes becomes its text, in UTF-8."""
    pieces = []
    for element in array.ravel().tolist():
        encoded = element if isinstance(element, bytes) else str(element).encode()
        pieces += [_LENGTH.pack(len(encoded)), encoded]
    return b"".join(pieces)


def serialize_byte_tensor(input_tensor: NDArray[Any]) -> bytes | tuple[()]:
    """The wire form of an array of objects, bytes or text. As in Triton, `()` if it is empty."""
    if input_tensor.size == 0:
        return ()
    if input_tensor.dtype.kind not in "OSUT":
        raise TritonModelException("cannot serialize bytes tensor: invalid datatype")
    return pack_strings(input_tensor)


def deserialize_bytes_tensor(encoded_tensor: Any) -> NDArray[np.object_]:
    """The inverse of `serialize_byte_tensor`, as a flat array."""
    rest = memoryview(encoded_tensor).cast("B")
    strings: list[bytes] = []
    while rest:
        end = _LENGTH.size + int.from_bytes(rest[: _LENGTH.size], "little")
        if end > len(rest):
            raise TritonModelException(f"string {len(strings)} of a bytes tensor is cut short")
        strings.append(bytes(rest[_LENGTH.size : end]))
        rest = rest[end:]
    return np.array(strings, dtype=object)
