"""An object as a pickle, and beside it what a pickle must not hold."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import ray

from tensorferry._interop.pickling import attached
from tensorferry._native import Tensor, as_tensor, reduce_tensor


class Packed(NamedTuple):
    """All of an object but its tensors' memory. Ray carries this as it does any argument."""

    pickled: bytes
    # For each out-of-band buffer, a tensor's flavor, or a reference that Ray has to count.
    attachments: list[Any]

    def flavors(self) -> list[int]:
        return [it for it in self.attachments if isinstance(it, int)]

    def unpack(self, tensors: Sequence[Any]) -> Any:
        rest = iter(tensors)
        buffers = [next(rest) if isinstance(it, int) else it for it in self.attachments]
        return pickle.loads(self.pickled, buffers=buffers)


def pack(obj: object, counted: tuple[type, ...]) -> tuple[Packed, list[Tensor]]:
    """Ray's own pickler is used, since it knows classes that only the driver's script defines."""
    attachments: list[Any] = []
    tensors: list[Tensor] = []
    placeholder = pickle.PickleBuffer(bytearray())

    def lift(part: object) -> bool:
        if isinstance(part, counted):
            attachments.append(part)
        elif plain := as_tensor(part):
            tensors.append(plain[0])
            attachments.append(plain[1])
        else:
            return False
        return True

    def take_buffer(buffer: pickle.PickleBuffer) -> None:
        if buffer is not placeholder:
            lift(np.frombuffer(buffer.raw(), np.uint8))

    def reduce(part: object) -> Any:
        if lift(part):
            return attached, (placeholder,)
        parts = reduce_tensor(part)
        return fallback(pickler, part) if parts is NotImplemented else parts

    file, fallback = io.BytesIO(), ray.cloudpickle.Pickler.reducer_override
    pickler = ray.cloudpickle.Pickler(file, 5, take_buffer)
    pickler.reducer_override = reduce
    try:
        pickler.dump(obj)
    finally:
        # The cycle would keep the caller's tensors until the next collection.
        del pickler.reducer_override
    return Packed(file.getvalue(), attachments), tensors
