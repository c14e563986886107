"""Processes whose start never waits for the child.

`multiprocessing` writes a spawned child's arguments to a pipe that holds 64 KiB. With more, `start`
waits until the child has imported the program, and for ever if the child fails meanwhile. So the
arguments go into a file in memory, and only its descriptor goes through the pipe.
"""

import contextlib
import multiprocessing
import pickle
import sys
from collections.abc import Callable, Iterator
from multiprocessing import context, reduction
from multiprocessing.process import BaseProcess
from typing import Any, BinaryIO

from tensorferry._errors import ArenaFullError
from tensorferry._interop.pickling import attached
from tensorferry._mp.memfd import memory_file
from tensorferry._mp.torch_worker import with_arena
from tensorferry._native import Arena, Queue, arena_of

METHODS = ("fork", "spawn", "forkserver")

# Only from this size on can an array be forwarded without a copy.
_LARGE_ARRAY = 64 << 10


class Deferred:
    """The one argument that a child unpickles only when it is ready for that to fail."""

    def __init__(self, value: object, arrays: "SharedArrays | None" = None) -> None:
        self.value, self.arrays = value, arrays

    def load(self) -> Any:
        return self.value


class _Unread:
    """What a `Deferred` arrives as: the rest of the file."""

    file: BinaryIO
    unpickler: pickle.Unpickler

    def load(self) -> Any:
        with self.file:
            return vars(self).pop("unpickler").load()


class SharedArrays:
    """One copy in the arena of each large NumPy array that several children are given.

    Each child sees it copy-on-write, and so as if it had been pickled. Tensors are left to torch,
    which shares them with the parent: programs count on that, and only torch can move a storage.
    """

    def __init__(self, arena: Arena | None) -> None:
        self._arena = arena
        # By `id`. Keeping the original keeps that from being reused.
        self._copies: dict[int, tuple[object, object]] = {}

    def reducer(self, otherwise: Callable[[object], Any]) -> Callable[[object], Any]:
        """For one pickle, which takes the arrays from a queue in the order they were put."""
        queue: Queue[Any] = Queue(0, self._arena)
        numpy = sys.modules["numpy"]

        def reduce(obj: Any) -> Any:
            if type(obj) is numpy.ndarray and obj.nbytes >= _LARGE_ARRAY:
                is_plain = not obj.dtype.hasobject and arena_of(obj) is None
                if is_plain and self._put(queue, obj):
                    return Queue.get_nowait, (queue,)
            return otherwise(obj)

        return reduce

    def _put(self, queue: Queue[Any], array: object) -> bool:
        """False if the arena has no room."""
        try:
            if id(array) not in self._copies:
                staging: Queue[Any] = Queue(0, self._arena)
                staging._put_if_room(array)
                self._copies[id(array)] = array, staging.get_nowait()
            queue.put_nowait(self._copies[id(array)][1])
        except ArenaFullError:
            return False
        return True


class _StandIn:
    """All that a launcher needs of a process. It unpickles as that process."""

    def __init__(self, process: BaseProcess, file: BinaryIO) -> None:
        self._name, self._process, self._file = process.name, process, file

    def __reduce__(self) -> Any:
        # One pickler writes all the parts, so that what they share arrives once.
        pickler: Any = reduction.ForkingPickler(self._file)
        otherwise, unread = pickler.reducer_override, _Unread()
        deferred: list[Deferred] = []

        def reduce(obj: object) -> Any:
            if type(obj) is not Deferred:
                return otherwise(obj)
            deferred.append(obj)
            return attached, (unread,)

        pickler.reducer_override = reduce
        pickler.dump((self._process, unread))
        for part in deferred:
            pickler.reducer_override = part.arrays.reducer(otherwise) if part.arrays else otherwise
            pickler.dump(part.value)
        self._file.flush()
        return _load_process, (reduction.DupFd(self._file.fileno()), bool(deferred))


def _load_process(fd: Any, has_more: bool) -> Any:
    file = open(fd.detach(), "rb")  # noqa: SIM115
    file.seek(0)
    unpickler = pickle.Unpickler(file)
    process, unread = unpickler.load()
    if has_more:
        unread.file, unread.unpickler = file, unpickler
    else:
        file.close()
    return process


def _launch(standard: Any, process: BaseProcess) -> Any:
    with (
        memory_file("tensorferry-arguments") as file,
        _standard_default(standard._start_method),
    ):
        return standard._Popen(_StandIn(process, file))


@contextlib.contextmanager
def _standard_default(method: str) -> Iterator[None]:
    """A child is told the default start method, and would not know one such as joblib's."""
    default = multiprocessing.get_start_method(allow_none=True)
    if default is None or default in METHODS:
        yield
        return
    multiprocessing.set_start_method(method, force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(default, force=True)


class _Process(BaseProcess):
    def run(self) -> None:
        self._args: tuple[Any, ...] = with_arena(self._target, self._args)  # type: ignore[attr-defined]
        super().run()


# A process is named after its class, so these have the standard names.
class ForkProcess(_Process, context.ForkProcess):
    pass


class SpawnProcess(_Process, context.SpawnProcess):
    @staticmethod
    def _Popen(process: Any) -> Any:
        return _launch(context.SpawnProcess, process)


class ForkServerProcess(_Process, context.ForkServerProcess):
    @staticmethod
    def _Popen(process: Any) -> Any:
        return _launch(context.ForkServerProcess, process)


def process_class(plain: Any) -> Any:
    """Ours for one of `multiprocessing`'s contexts, and its own for any other."""
    ours = {
        context.ForkProcess: ForkProcess,
        context.SpawnProcess: SpawnProcess,
        context.ForkServerProcess: ForkServerProcess,
    }
    return ours.get(plain.Process, plain.Process)
