"""Tensors as arrays of bytes, which Ray's object store carries between nodes without pickling."""

from typing import Any, NamedTuple

import numpy as np

import tensorferry as ferry


class SerializedTensor(NamedTuple):
    contents: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device_type: str

    @classmethod
    def of(cls, tensor: ferry.Tensor) -> "SerializedTensor":
        contents = np.empty(tensor.nbytes, np.uint8)
        serialized = cls(contents, tensor.shape, _dense(tensor), tensor.dtype, tensor.device.type)
        serialized._over(contents).copy_(tensor)
        return serialized

    def to_tensor(self) -> ferry.Tensor:
        """In this process's own memory, on its current device of the same type."""
        if self.device_type == "cpu":
            return self._over(self.contents.copy())
        return self._over(self.contents).to(self.device_type)

    def _over(self, contents: Any) -> ferry.Tensor:
        address = contents.ctypes.data
        return ferry.from_blob(address, self.shape, self.dtype, self.strides, "cpu", owner=contents)


def _dense(tensor: ferry.Tensor) -> tuple[int, ...]:
    """Strides with no gaps that keep the order of the dimensions, such as channels last."""
    strides, step = [0] * len(tensor.shape), 1
    for axis in sorted(range(len(strides)), key=lambda it: (abs(tensor.strides[it]), -it)):
        strides[axis] = step
        step *= max(1, tensor.shape[axis])
    return tuple(strides)
