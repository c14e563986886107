"""Letting a forked worker give up the arena memory that it inherited and cannot reach.

A forked child holds all that its parent held. Much of that belongs to the local variables of the
calls that led to the fork, and the child never returns to those. Simply clearing them would run the
parent's destructors in the child, which delete its temporary files and the like. So this reasons as
the cycle collector does: an object is out of reach if objects that are out of reach account for its
whole reference count. Whatever that cannot prove is kept. No destructor runs, and nothing that an
array points to is unmapped.
"""

import collections
import contextlib
import gc
import inspect
import itertools
import sys
import weakref
from collections.abc import Iterable, Iterator
from multiprocessing.process import BaseProcess
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any

from tensorferry._native import Queue, Tensor, abandon_blocks, keeps_arena_memory

# Following a reference writes to its object, and so copies a page that was shared with the parent.
_MAX_REFERENCES = 100_000

# A longer collection is judged by its first item, and by this many of the objects behind that.
_SAMPLE_SIZE = 256

# After this many references, so is one that is longer than that. Many short ones add up.
_UNHURRIED_REFERENCES, _HURRIED_SIZE = 2000, 16

# From 3.14 on a frame may borrow a reference from a caller's, so only one of them is sure to count.
_FRAMES_OWN_THEIR_LOCALS = sys.version_info < (3, 14)

# These lead to local variables, which must not be counted twice.
_WITH_LOCALS = (AsyncGeneratorType, CoroutineType, FrameType, GeneratorType)

_parent_only: weakref.WeakSet[object] = weakref.WeakSet()

# A destructor would read blocks that were given up.
_kept_from_the_collector: list[object] = []


def mark_parent_only(obj: object) -> None:
    """Declares an object useless to workers that are forked later, whoever refers to it."""
    _parent_only.add(obj)


def release_unreachable() -> None:
    """For a `multiprocessing` child that has just been forked, and has one thread."""
    counts = _ReferenceCounts()
    counts.count(_abandoned_references())
    _kept_from_the_collector.extend(counts.unreachable(list(_parent_only)))
    for obj in _kept_from_the_collector:
        _release(obj)
    # Last, since a torch tensor may have shared a block with these.
    abandon_blocks([obj for obj in _kept_from_the_collector if type(obj) is Tensor])


def _abandoned_references() -> Iterable[object]:
    references = [obj for frame in _abandoned_frames() for obj in _locals_of(frame)]
    return references if _FRAMES_OWN_THEIR_LOCALS else {id(it): it for it in references}.values()


def _abandoned_frames() -> Iterator[FrameType]:
    """The callers of the fork. The child exits where `_bootstrap` returns."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not BaseProcess._bootstrap.__code__:  # type: ignore[attr-defined]
        frame = frame.f_back
    while frame and (frame := frame.f_back):
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            yield frame


def _locals_of(frame: FrameType) -> list[object]:
    """One item for each reference that a function's frame has. A closure may share its cells."""
    code, variables = frame.f_code, frame.f_locals
    names = set(code.co_varnames).difference(code.co_cellvars).intersection(variables)
    # Before Python 3.13, asking made the frame keep a dict of them too.
    snapshot = [variables] if type(variables) is dict else []
    return [*(variables[name] for name in names), *snapshot]


def _is_instance(obj: object, module: str, name: str) -> bool:
    """Without importing the module, or running a proxy's `__class__`."""
    return issubclass(type(obj), getattr(sys.modules.get(module), name, ()))


def _is_long(obj: Any, limit: int = _SAMPLE_SIZE) -> bool:
    return type(obj) in (list, tuple, dict, set) and len(obj) > limit


def _first(collection: Any) -> object:
    return next(iter(collection.values() if type(collection) is dict else collection))


def _is_arena_tensor(obj: Any) -> bool:
    if not _is_instance(obj, "torch", "Tensor"):
        return False
    with sys.modules["torch"]._C.DisableTorchFunctionSubclass(), contextlib.suppress(RuntimeError):
        return obj.is_cpu and keeps_arena_memory(obj.data)
    return False


def _seems_to_hold_memory(collection: object) -> bool:
    """Most long collections are of file names, records or ordinary tensors."""
    sample = [collection]
    for obj in itertools.islice(sample, _SAMPLE_SIZE):
        if type(obj) in (Queue, Tensor) or _is_arena_tensor(obj):
            return True
        if not issubclass(type(obj), type):
            sample += [_first(obj)] if _is_long(obj, _HURRIED_SIZE) else _referents(obj)
    return False


def _referents(obj: Any, limit: int = _SAMPLE_SIZE) -> list[object]:
    if _is_long(obj, limit) and (len(obj) > _MAX_REFERENCES or not _seems_to_hold_memory(obj)):
        return []
    if _is_instance(obj, "numpy", "ndarray"):
        return [sys.modules["numpy"].ndarray.base.__get__(obj)]
    is_opaque = type(obj) in _WITH_LOCALS or _is_instance(obj, "torch", "Tensor")
    return [] if is_opaque else gc.get_referents(obj)


class _ReferenceCounts:
    """The references that unreachable objects have to others, by `id`."""

    def __init__(self) -> None:
        self._objects: dict[int, object] = {0: object()}
        self._counts: collections.Counter[int] = collections.Counter()
        self._recounted: set[int] = set()
        self._budget = _MAX_REFERENCES

    def count(self, referents: Iterable[object]) -> None:
        for obj in referents:
            self._objects[key := id(obj)] = obj
            self._counts[key] += 1
            self._recounted.add(key)
            self._budget -= 1

    def _references(self, key: int) -> int:
        """Without those that this class has, which are all that object 0 has."""
        return sys.getrefcount(self._objects[key]) - sys.getrefcount(self._objects[0])

    def unreachable(self, given: list[object]) -> Iterable[object]:
        found = {id(obj): obj for obj in given}
        for obj in given:
            self.count(_referents(obj))
        while self._recounted and self._budget > 0:
            key = self._recounted.pop()
            if key in found or self._references(key) != self._counts[key]:
                continue
            if not weakref.getweakrefcount(self._objects[key]):
                found[key] = self._objects[key]
                is_hurried = _MAX_REFERENCES - self._budget > _UNHURRIED_REFERENCES
                self.count(_referents(found[key], _HURRIED_SIZE if is_hurried else _SAMPLE_SIZE))
        return found.values()


def _release(obj: Any) -> None:
    if type(obj) is Queue:
        obj.close()
    elif _is_arena_tensor(obj):
        torch = sys.modules["torch"]
        # A tensor that torch will not rebind keeps its memory.
        with torch._C.DisableTorchFunctionSubclass(), contextlib.suppress(RuntimeError):
            # torch has references of its own, from views and graphs, which Python does not count.
            if obj._use_count() == 1:
                obj.data = obj.new_empty(0)
