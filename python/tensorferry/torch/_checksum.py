"""A quick checksum of a batch, to tell whether loading it again gave the same."""

import collections
import ctypes
import enum
import itertools
import os
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

# It looks at about this many elements of a tensor, items of a list, and objects in all.
_MAX_ELEMENTS = 1024
_MAX_ITEMS = 64
_MAX_OBJECTS = 256


def checksum(batch: Any, start: int = 0, unread: list[Any] | None = None) -> int:
    """Continues the checksum `start`. What it cannot read, it leaves out and adds to `unread`."""
    found = [batch]
    for value in itertools.islice(found, _MAX_OBJECTS):
        if isinstance(value, list | tuple):
            found += value[:: len(value) // _MAX_ITEMS + 1]
        elif type(content := _content(value)) is bytes:
            start = zlib.crc32(content, start)
        elif content is not None:
            found += itertools.islice(content, _MAX_ITEMS)
        elif unread is not None:
            unread.append(value)
    return start


def _content(value: Any) -> bytes | Iterable[Any] | None:
    """Some of its bytes, or the objects in it, or `None` if it cannot be read."""
    if isinstance(value, torch.Tensor):
        return _tensor_sample(value)
    if isinstance(value, np.ndarray | np.generic):
        elements = np.asarray(value).flat
        return elements if value.dtype.hasobject else elements[:: _step(value.size)].tobytes()
    if isinstance(value, bytes | bytearray):
        return bytes(value[:: _step(len(value))])
    if isinstance(value, str):
        return value[:: _step(len(value))].encode(errors="replace")
    if isinstance(value, int | float):
        return b"%d" % hash(value) if value == value else b"nan"
    if isinstance(value, dict):
        return value.values()
    if value is None:
        return ()
    try:
        return _object_content(value)
    except Exception:
        return None


def _object_content(value: Any) -> bytes | Iterable[Any] | None:
    if isinstance(value, collections.deque):
        return value
    if isinstance(value, set | frozenset):
        # Their order differs between processes.
        return [sum(map(checksum, value))]
    if isinstance(value, type | enum.Enum | os.PathLike):
        return [repr(value)]
    if hasattr(type(value), "tobytes"):
        return [value.tobytes()]
    if hasattr(type(value), "__dlpack__"):
        return [np.from_dlpack(value)]
    # Its `__dict__` and its slots. Its own `__getstate__` could do anything.
    if attributes := object.__getstate__(value):
        return [attributes] if isinstance(attributes, tuple) else _content(attributes)
    # Dates, decimals and the like show their value. Others show only where they are.
    return None if " at 0x" in (text := repr(value)) else [text]


def _step(count: int) -> int:
    """Odd, so that it does not keep to one column."""
    return count // _MAX_ELEMENTS | 1


def _tensor_sample(tensor: Any) -> bytes | None:
    if not tensor.is_cpu or tensor.layout != torch.strided:
        return None
    try:
        if type(tensor) is not torch.Tensor:
            tensor = torch.Tensor.as_subclass(tensor, torch.Tensor)
        if not (count := tensor.numel()):
            return b""
        if not tensor.is_contiguous():
            tensor = tensor.take(torch.arange(0, count, _step(count)))
        elif count > _MAX_ELEMENTS:
            tensor = tensor.view(-1)[:: _step(count)].contiguous()
        # A subclass that only wraps other tensors has no memory.
        return ctypes.string_at(address, tensor.nbytes) if (address := tensor.data_ptr()) else None
    except RuntimeError:
        return None
