"""Pickling a message, with its tensors, queues and large buffers taken out."""

import copyreg
import functools
import io
import pickle
import socket
import sys
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from tensorferry._errors import CopyRequiredError
from tensorferry._native import File, reduce_tensor


def attached(attachment: object) -> object:
    return attachment


# The buffer is writable, or pickle would wrap what takes its place in a read-only view.
PLACEHOLDER = pickle.PickleBuffer(bytearray())


def dumps(message: object, extractor: Any, may_carry_files: bool) -> bytes:
    file = io.BytesIO()
    # This pickler knows what programs have registered for `multiprocessing.Queue`.
    pickler: Any = _Pickler(file, 5, True, extractor.take_buffer)
    pickler.dispatch_table = {
        **copyreg.dispatch_table,
        **ForkingPickler._extra_reducers,  # type: ignore[attr-defined]
        **(_file_reducers() if may_carry_files else {}),
    }
    pickler.reducer_override = extractor.reduce
    if theirs := class_override(weakref.proxy(pickler)):
        pickler.reducer_override = functools.partial(_either, extractor.reduce, theirs)
    try:
        pickler.dump(message)
    finally:
        # A traceback keeps this frame, which must not keep the message's tensors.
        del pickler, message
    return file.getvalue()


class _Pickler(ForkingPickler):
    """Without the hook for `multiprocessing`'s own messages."""

    __init__ = pickle.Pickler.__init__


def class_override(pickler: Any) -> Callable[[object], Any] | None:
    """The `reducer_override` that another library has given the pickler's class."""
    override = getattr(pickler.__class__, "reducer_override", None)
    return functools.partial(override, pickler) if override else None


def _either(ours: Callable[[object], Any], theirs: Callable[[object], Any], obj: object) -> Any:
    parts = ours(obj)
    return theirs(obj) if parts is NotImplemented else parts


def _file_reducers() -> dict[type, Callable[[Any], Any]]:
    """`multiprocessing`'s own would need the sender to live until the message is read."""
    reducers: dict[type, Callable[[Any], Any]] = {socket.socket: _reduce_socket}
    if connection := sys.modules.get("multiprocessing.connection"):
        reducers[connection.Connection] = _reduce_connection
    return reducers


def _reduce_socket(it: socket.socket) -> Any:
    return _socket, (File(it.fileno()), it.family, it.type, it.proto)


def _socket(file: File, *kind: int) -> socket.socket:
    return socket.socket(*kind, fileno=file.detach())  # type: ignore[misc]


def _reduce_connection(it: Any) -> Any:
    rebuild = sys.modules["multiprocessing.connection"].rebuild_connection
    return rebuild, (File(it.fileno()), it.readable, it.writable)


def has_registered_reducer(cls: type) -> bool:
    """Whether the program has said how to pickle a class. What torch registers does not count."""
    reducer = ForkingPickler._extra_reducers.get(cls) or copyreg.dispatch_table.get(cls)  # type: ignore[attr-defined]
    return reducer is not None and not str(getattr(reducer, "__module__", "")).startswith("torch.")


def refuse_pickled_copy(array: Any) -> None:
    """For `copy=False`: raises if an array's elements would be written into the pickle."""
    if reduce_tensor(array) is NotImplemented and array.nbytes:
        raise CopyRequiredError(
            f"a {type(array).__name__} of {array.dtype} can travel only inside a pickle, which is "
            "a copy; send a plain array of numbers, or allow the copy"
        )
