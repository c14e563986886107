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


def dumps(message: object, extractor: Any, may_carry_files: bool, cls: Any = None) -> bytes:
    """Pickles a message without the objects that `extractor` takes out.

    Its `reduce` gives `attached, (PLACEHOLDER,)` for each of those, and its `take_buffer` is shown
    every out-of-band buffer. To unpickle, pass the objects as `buffers`. `cls` is a class of
    pickler. The default one knows what programs have registered for `multiprocessing.Queue`.
    """
    file = io.BytesIO()
    pickler = (cls or _Pickler)(file, 5, buffer_callback=extractor.take_buffer)
    if cls is None:
        pickler.dispatch_table = {
            **copyreg.dispatch_table,
            **ForkingPickler._extra_reducers,  # type: ignore[attr-defined]
            **(_file_reducers() if may_carry_files else {}),
        }
    add_reducer(pickler, extractor.reduce)
    try:
        pickler.dump(message)
    finally:
        # A traceback keeps this frame, which must not keep the message's tensors.
        del pickler, message
    return file.getvalue()


class _Pickler(ForkingPickler):
    """Without the hook for `multiprocessing`'s own messages."""

    __init__ = pickle.Pickler.__init__


def add_reducer(pickler: Any, reduce: Callable[[object], Any]) -> None:
    """Has a pickler ask `reduce` first, and then any `reducer_override` that its class has."""
    if override := getattr(type(pickler), "reducer_override", None):
        # A cycle would keep what was pickled until the next collection.
        theirs = functools.partial(override, weakref.proxy(pickler))
        reduce = functools.partial(_either, reduce, theirs)
    pickler.reducer_override = reduce


def _either(ours: Callable[[object], Any], theirs: Callable[[object], Any], obj: object) -> Any:
    parts = ours(obj)
    return theirs(obj) if parts is NotImplemented else parts


def _file_reducers() -> dict[type, Callable[[Any], Any]]:
    """`multiprocessing`'s own would need the sender to live until the message is read."""
    if connection := sys.modules.get("multiprocessing.connection"):
        FILE_REDUCERS[connection.Connection] = _reduce_connection
    return FILE_REDUCERS


def _reduce_socket(it: socket.socket) -> Any:
    return _socket, (File(it.fileno()), it.family, it.type, it.proto)


def _socket(file: File, *kind: int) -> socket.socket:
    return socket.socket(*kind, fileno=file.detach())  # type: ignore[misc]


def _reduce_connection(it: Any) -> Any:
    rebuild = sys.modules["multiprocessing.connection"].rebuild_connection
    return rebuild, (File(it.fileno()), it.readable, it.writable)


FILE_REDUCERS: dict[type, Callable[[Any], Any]] = {socket.socket: _reduce_socket}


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
