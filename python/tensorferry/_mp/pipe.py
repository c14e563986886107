"""`Pipe`: `multiprocessing`'s pipe, with its messages in an arena.

Each direction is a queue. The descriptor is a socket that carries no message: it only becomes
readable with the queue, and tells of the other end's closing or death.
"""

import functools
import io
import math
import multiprocessing.connection
import pickle
from collections.abc import Callable
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import TYPE_CHECKING, Any

from tensorferry._errors import ArenaFullError
from tensorferry._interop.pickling import FILE_REDUCERS
from tensorferry._mp import overflow
from tensorferry._mp.reduction import _ticket_for
from tensorferry._native import (
    Arena,
    File,
    Queue,
    RedeemedTicket,
    pipe_discard,
    pipe_pair,
    pipe_poll,
    pipe_receive,
    pipe_send,
    pipe_send_bytes,
)

if TYPE_CHECKING:
    _Base = multiprocessing.connection.Connection[Any, Any]
else:
    _Base = multiprocessing.connection.Connection


class _SentBytes(bytes):
    """What `send_bytes` was given, when that travels as an object."""


def _as_bytes(message: object) -> bytes:
    return message if type(message) is _SentBytes else bytes(ForkingPickler.dumps(message))


class Connection(_Base):
    """One end of a `Pipe`. It is a `multiprocessing.connection.Connection`."""

    _handle: Any
    _incoming: Any
    _outgoing: Any

    def __init__(self, fd: int, incoming: Queue[Any] | None, outgoing: Queue[Any] | None) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        super().__init__(fd, incoming is not None, outgoing is not None)

    def send(self, obj: Any) -> None:
        """Sends `obj` as `Queue.put` does, or raises `BrokenPipeError` if nobody can read it."""
        if self._handle is None or self._outgoing is None:
            return super().send(None)  # It raises the usual error.
        try:
            return pipe_send(self._outgoing, self._handle, obj)
        except ArenaFullError as error:
            full_error = error.with_traceback(None)
        self._send_in_a_file(obj, full_error)

    def _send_in_a_file(self, obj: object, full_error: ArenaFullError) -> None:
        put = functools.partial(pipe_send, self._outgoing, self._handle)
        overflow.send_in_a_file(put, obj, math.inf, full_error)

    def recv(self) -> Any:
        """Returns the oldest message, or raises `EOFError` once no more can come."""
        if self._handle is None or not self.readable:
            return super().recv()  # It raises the usual error.
        message = self._receive(None)
        return pickle.loads(message) if type(message) is _SentBytes else message

    def _receive(self, dumps: Callable[[object], bytes] | None) -> Any:
        try:
            return pipe_receive(self._incoming, self._handle, dumps)
        except EOFError:
            if self._outgoing is not None:
                pipe_discard(self._outgoing, self._handle)
            raise

    def _send_bytes(self, buffer: memoryview) -> None:
        try:
            return pipe_send_bytes(self._outgoing, self._handle, bytes(buffer))
        except ArenaFullError as error:
            full_error = error.with_traceback(None)
        self._send_in_a_file(_SentBytes(buffer), full_error)

    def _recv_bytes(self, maxsize: int | None = None) -> io.BytesIO | None:
        buffer = io.BytesIO(self._receive(_as_bytes))
        size = buffer.seek(0, io.SEEK_END)
        return None if maxsize is not None and size > maxsize else buffer

    def _poll(self, timeout: float | None) -> bool:
        return pipe_poll(self._incoming, self._handle, timeout)

    def _close(self) -> None:
        for queue in (self._incoming, self._outgoing):
            if queue is not None:
                queue.close()
        super()._close()  # type: ignore[misc]

    def __reduce__(self) -> Any:
        raise TypeError(
            "the end of a pipe cannot be pickled; pass it as an argument of "
            "multiprocessing.Process, or send it through a queue or a pipe"
        )


def Pipe(duplex: bool = True, arena: Arena | None = None) -> tuple[Connection, Connection]:
    """Returns the two ends of a pipe whose messages travel through an arena.

    They behave as those of `multiprocessing.Pipe` do, and carry what a `Queue` does. If `duplex` is
    false, the first end only receives and the second only sends. What was sent arrives even if the
    sender dies, and after that `recv` raises `EOFError`.

    >>> ours, theirs = ferry.Pipe()
    >>> theirs.send({"pixels": np.ones(3)})
    >>> ours.recv()["pixels"].shape
    (3,)
    """
    first, second = pipe_pair(arena)
    if not duplex:
        first._outgoing, first._writable = None, False
        second._incoming, second._readable = None, False
    return first, second


def _rebuild(fd: Any, incoming: Queue[Any] | None, outgoing: Queue[Any] | None) -> Connection:
    return Connection(fd.detach(), incoming, outgoing)


def _reduce_for_an_arena(end: Connection) -> Any:
    return _rebuild, (File(end.fileno()), end._incoming, end._outgoing)


def _redeem(fd: Any, redeemed: RedeemedTicket | Exception, *numbers: int | None) -> Connection:
    if isinstance(redeemed, Exception):
        raise redeemed
    return _rebuild(fd, *(None if number is None else redeemed.queue(number) for number in numbers))


def _reduce_for_multiprocessing(end: Connection) -> Any:
    fd, queues = DupFd(end.fileno()), (end._incoming, end._outgoing)
    sent = _ticket_for((end._incoming or end._outgoing).arena, {})
    return _redeem, (fd, sent, *(queue and sent.ticket.carry_queue(queue) for queue in queues))


FILE_REDUCERS[Connection] = _reduce_for_an_arena
ForkingPickler.register(Connection, _reduce_for_multiprocessing)
