"""A named tensor."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

import tensorferry as ferry

from . import _host
from ._datatypes import BF16, BYTES, DTYPES, NUMBERS, pack_strings
from ._errors import TritonModelException, text

_NUMBERS_BY_NAME = {dtype.name: number for number, dtype in DTYPES.items()} | {"bfloat16": BF16}
_HOST = (1, 0)


class Tensor:
    """An input or an output. It shares the memory that it is made from until it is sent."""

    __slots__ = ("__weakref__", "_array", "_name", "_number", "_shared", "_strings", "_written")

    _name: str
    _number: int
    # At least one of these two is set. If both are, they have the same values.
    _array: NDArray[Any] | None
    _shared: ferry.Tensor | None
    # The wire form of a BYTES output, taken when it is made, as in Triton.
    _strings: bytes | None
    # For a device's `_shared`: it follows the work that was queued when the tensor was made.
    _written: "ferry.Future[ferry.Tensor] | None"

    def __init__(self, name: str, array: NDArray[Any], /) -> None:
        if type(array) is not np.ndarray:
            if not isinstance(array, np.ndarray):
                raise TypeError(f"tensor '{name}' needs a NumPy array, not {type(array).__name__}")
            array = np.asarray(array)
        self._name = name if type(name) is str and name else _checked_name(name)
        dtype = array.dtype
        number = NUMBERS.get(dtype)
        if number is None or DTYPES[number] is not dtype:
            array, number = _with_plain_dtype(array)
        if not array.flags.c_contiguous:
            array = array.copy()
        self._number, self._array, self._shared = number, array, None
        self._strings = pack_strings(array) if number == BYTES else None

    @classmethod
    def from_dlpack(cls, name: str, tensor: Any, /) -> Self:
        """Wraps a DLPack capsule, or anything with `__dlpack__`, on any device."""
        self = cls.__new__(cls)
        self._name = _checked_name(name)
        try:
            shared = (
                tensor._as_shared() if isinstance(tensor, Tensor) else ferry.from_dlpack(tensor)
            )
        except (ferry.Error, TypeError, BufferError) as error:
            raise TritonModelException(f"tensor '{name}' cannot be imported: {error}") from error
        if shared.dtype not in _NUMBERS_BY_NAME:
            raise TritonModelException(f"DLPack dtype {shared.dtype} is not supported.")
        self._number, self._array, self._strings = _NUMBERS_BY_NAME[shared.dtype], None, None
        self._set_shared(shared)
        if not self.is_cpu() and not hasattr(tensor, "__dlpack__"):
            # A bare capsule cannot say which stream is still writing it.
            ferry.backend(shared.device).synchronize(shared.device)
        return self

    def _set_shared(self, shared: ferry.Tensor) -> None:
        self._shared, self._written = shared, None
        if not self.is_cpu():
            self._written = ferry.Future()
            self._written.set_result(shared)

    def _upload(self, device: ferry.Device) -> None:
        """Moves an input. `as_numpy` keeps working, as it does for Triton's from the network."""
        if self._number != BYTES:
            self._set_shared(self._as_shared().to(device))

    def _move(self, device: ferry.Device) -> None:
        """Moves an output of a call."""
        if self._number != BYTES and (shared := self._as_shared()).device != device:
            self._set_shared(shared.to(device))
            self._array = None

    @classmethod
    def _received(cls, name: str, number: int, elements: Any) -> Self:
        """An input, or an output of a call, from what the `Link` gives for it."""
        self = cls.__new__(cls)
        self._name, self._number = name, number
        self._array = self._shared = self._strings = None
        if type(elements) is np.ndarray:
            self._array = elements
        elif number == BYTES:
            strings, shape = elements
            self._array = np.array(strings, dtype=object).reshape(shape)
        else:
            self._set_shared(elements)
            _host.backends.add(elements.device.type)
        return self

    def _parts(self, is_local: bool = False) -> tuple[str, object, tuple[int, ...] | None]:
        """As `Responder.send` takes it. `is_local` if the server is in this process."""
        array = self._array
        if array is None or self._shared is not None:
            shared = self._as_shared()
            travels = is_local or shared.device.type in _host.backends
            return self._name, shared if travels else shared.to("cpu"), None
        if self._number != BYTES:
            return self._name, array, None
        strings = pack_strings(array) if self._strings is None else self._strings
        return self._name, strings, array.shape

    def _as_shared(self) -> ferry.Tensor:
        """The elements, safe to use on the caller's current stream."""
        if self._number == BYTES:
            raise TritonModelException("DLPack does not have support for string tensors.")
        if self._shared is not None:
            return self._shared if self._written is None else self._written.wait()
        array = self.as_numpy()
        # NumPy 1 exports no read-only array, and older consumers import none.
        return ferry.from_dlpack(array if array.flags.writeable else array.copy())

    def name(self) -> str:
        """The name of the input or output that it is for."""
        return self._name

    def as_numpy(self) -> NDArray[Any]:
        """The same writable array each time. BYTES are objects of `bytes`."""
        if self._array is None:
            if not self.is_cpu():
                raise TritonModelException(
                    "Tensor is stored in GPU and cannot be converted to NumPy."
                )
            if self._number == BF16:
                raise TritonModelException(
                    "Tensor dtype is BF16 and cannot be converted to NumPy. "
                    "Use to_dlpack() and from_dlpack() instead."
                )
            self._array = self._as_shared().numpy()
        return self._array

    def shape(self) -> list[int]:
        """With the batch dimension, if the model has one."""
        return list((self._as_shared() if self._array is None else self._array).shape)

    def triton_dtype(self) -> int:
        """Triton's number for its type, as `triton_to_numpy_type` takes it."""
        return self._number

    def is_cpu(self) -> bool:
        """Whether its elements are on the host."""
        return self.__dlpack_device__() == _HOST

    def to_dlpack(self) -> Any:
        """A DLPack capsule over the same memory."""
        return self._as_shared().__dlpack__()

    def __dlpack__(self, stream: Any = None, **options: Any) -> Any:
        return self._as_shared().__dlpack__(stream=stream, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _HOST if self._shared is None else self._shared.__dlpack_device__()

    def __repr__(self) -> str:
        return f"<Tensor {self._name!r} of shape {self.shape()}>"


def _checked_name(name: object) -> str:
    if checked := text(name, "a tensor's name"):
        return checked
    raise TritonModelException("Tensor name cannot be an empty string.")


def _with_plain_dtype(array: NDArray[Any]) -> tuple[NDArray[Any], int]:
    """For NumPy's own strings, the other byte order, and NumPy's several names for one type."""
    if array.dtype.kind in "OSUT":
        return array, BYTES
    number = NUMBERS.get(array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
    if number is None:
        raise TritonModelException(f"NumPy dtype is not supported. It is {array.dtype}")
    return array.astype(DTYPES[number], copy=False).view(DTYPES[number]), number
