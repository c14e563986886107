"""An object as a pickle, and beside it what a pickle must not hold."""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import ray

from tensorferry._interop.pickling import PLACEHOLDER, attached, dumps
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


class _Extractor:
    def __init__(self, counted: tuple[type, ...]) -> None:
        self._counted = counted
        self.attachments: list[Any] = []
        self.tensors: list[Tensor] = []

    def reduce(self, part: object) -> Any:
        if isinstance(part, self._counted):
            self.attachments.append(part)
        elif plain := as_tensor(part):
            self.tensors.append(plain[0])
            self.attachments.append(plain[1])
        else:
            return reduce_tensor(part)
        return attached, (PLACEHOLDER,)

    def take_buffer(self, buffer: pickle.PickleBuffer) -> None:
        if buffer is not PLACEHOLDER:
            self.reduce(np.frombuffer(buffer.raw(), np.uint8))


def pack(obj: object, counted: tuple[type, ...]) -> tuple[Packed, list[Tensor]]:
    """Ray's own pickler is used, since it knows classes that only the driver's script defines."""
    extractor = _Extractor(counted)
    pickled = dumps(obj, extractor, may_carry_files=False, cls=ray.cloudpickle.Pickler)
    return Packed(pickled, extractor.attachments), extractor.tensors
