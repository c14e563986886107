"""A quick checksum of a batch, to tell whether loading it again gave the same."""

import ctypes
import itertools
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

# It looks at about this many elements of a tensor, items of a list, and objects in all.
_MAX_ELEMENTS = 1024
_MAX_ITEMS = 64
_MAX_OBJECTS = 256


def checksum(batch: Any, start: int = 0) -> int:
    """Continues the checksum `start`. What it cannot read, it leaves out."""
    found = [batch]
    for value in itertools.islice(found, _MAX_OBJECTS):
        if isinstance(value, list | tuple):
            found += value[:: len(value) // _MAX_ITEMS + 1]
        elif (sample := _sample(value)) is not None:
            start = zlib.crc32(sample, start)
        else:
            found += itertools.islice(_parts(value), _MAX_ITEMS)
    return start


def _sample(value: Any) -> bytes | None:
    if isinstance(value, torch.Tensor):
        return _tensor_sample(value)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return np.asarray(value).flat[:: _step(value.size)].tobytes()
    if isinstance(value, bytes):
        return value[:: _step(len(value))]
    if isinstance(value, str):
        return value[:: _step(len(value))].encode(errors="replace")
    if isinstance(value, int | float):
        return b"%d" % hash(value) if value == value else b"nan"
    return None


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, np.ndarray):
        return value.flat
    if isinstance(value, dict):
        return value.values()
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        return ()


def _step(count: int) -> int:
    """Odd, so that it does not keep to one column."""
    return count // _MAX_ELEMENTS | 1


def _tensor_sample(tensor: Any) -> bytes:
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout != torch.strided:
        return b""
    try:
        count = tensor.numel()
        if not tensor.is_contiguous():
            tensor = tensor.take(torch.arange(0, count, _step(count)))
        elif count > _MAX_ELEMENTS:
            tensor = tensor.view(-1)[:: _step(count)].contiguous()
        return ctypes.string_at(tensor.data_ptr(), tensor.nbytes) if count else b""
    except RuntimeError:
        return b""
