"""Sending a task, a result, a batch or a pipe's message for which the arena has no room.

It is pickled into a file in memory, and only the descriptor travels. What must stay shared is left
out of that pickle, and goes beside it in the usual way.
"""

import copyreg
import pickle
import socket
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any, BinaryIO

from tensorferry._errors import ArenaFullError
from tensorferry._interop.pickling import has_registered_reducer
from tensorferry._mp.memfd import memory_file
from tensorferry._native import Arena, File, Queue, Subscription, Topic, arena_of


def send(put: Callable[[Any], None], message: object, arena: Arena) -> None:
    """Calls `put` with the message, or else with a small one that arrives as it."""
    try:
        return put(message)
    except ArenaFullError as error:
        full_error = error.with_traceback(None)
    send_in_a_file(put, message, arena.limit, full_error)


def send_in_a_file(
    put: Callable[[Any], None], message: object, limit: float, full_error: ArenaFullError
) -> None:
    """For a message that `put` has refused with `full_error`. A tensor over `limit` raises that."""
    with memory_file("tensorferry-overflow") as file:
        pickler = _Pickler(file, limit, full_error)
        pickler.dump(message)
        file.flush()
        put(_Pickled(file.fileno(), pickler.attachments))


def _must_travel_by_arena(obj: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(obj, torch.Tensor):
        return not obj.is_cpu or (obj.layout == torch.strided and bool(obj.is_shared()))
    is_on_a_device = hasattr(type(obj), "__dlpack_device__") and obj.__dlpack_device__()[0] != 1
    is_a_channel = isinstance(
        obj, Arena | Queue | Topic | Subscription | Connection | socket.socket
    )
    return is_a_channel or is_on_a_device or arena_of(obj) is not None


class _Pickler(pickle.Pickler):
    def __init__(self, file: BinaryIO, limit: float, full_error: ArenaFullError) -> None:
        registered = ForkingPickler._extra_reducers.items()  # type: ignore[attr-defined]
        self.dispatch_table = {
            **copyreg.dispatch_table,
            **{cls: reducer for cls, reducer in registered if has_registered_reducer(cls)},
        }
        # The protocol of `multiprocessing`, with which every array arrives writable.
        super().__init__(file, 4)
        self.attachments: list[object] = []
        self._limit, self._full_error = limit, full_error

    def persistent_id(self, obj: Any) -> int | None:
        if _must_travel_by_arena(obj):
            self.attachments.append(obj)
            return len(self.attachments) - 1
        # The limit still refuses a tensor that the whole arena could not hold.
        if hasattr(type(obj), "__dlpack__") and getattr(obj, "nbytes", 0) > self._limit:
            raise self._full_error
        return None


class _Pickled:
    def __init__(self, fd: int, attachments: list[object]) -> None:
        self._fd, self._attachments = fd, attachments

    def __reduce__(self) -> Any:
        return _load, (File(self._fd), self._attachments)


class _Unpickler(pickle.Unpickler):
    attachments: list[object]

    def persistent_load(self, index: int) -> object:
        return self.attachments[index]


def _load(descriptor: File, attachments: list[object]) -> object:
    with open(descriptor.detach(), "rb") as file:
        file.seek(0)
        unpickler = _Unpickler(file)
        unpickler.attachments = attachments
        return unpickler.load()
