"""Dataclasses, named tuples and ordered dicts, which travel as a class's name and plain contents.

That is several times faster than pickle, so it is done for those that pickle would treat so too.
"""

import collections
import copyreg
import functools
import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

_HOOKS = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs_ex__"}

# Every named tuple has a function of its own with this code.
_NAMED_TUPLE_ARGUMENTS = vars(collections.namedtuple("_", ""))["__getnewargs__"].__code__

# What programs have registered, which they may change at any time.
REDUCER_TABLES = (copyreg.dispatch_table, ForkingPickler._extra_reducers)  # type: ignore[attr-defined]


def describe_record(cls: Any) -> tuple[str, str, Any, Any] | None:
    """Its module, its name, and the functions that take one apart and rebuild it.

    The functions are `None` if an object is just its `__dict__`. All is `None` if it needs pickle.
    """
    if cls is collections.OrderedDict:
        return "collections", "OrderedDict", _ordered_parts, _ordered
    # A program may give a class a hook at any time, so this is not cached. `hasattr` is slow for
    # what a class lacks.
    arguments = None
    for base in cls.__mro__[:-1]:
        if not (names := base.__dict__).keys().isdisjoint(_HOOKS):
            return None
        arguments = arguments or names.get("__getnewargs__")
    return _describe(cls, arguments)


@functools.lru_cache(1024)
def _describe(cls: Any, arguments: object) -> tuple[str, str, Any, Any] | None:
    if getattr(arguments, "__code__", None) is _NAMED_TUPLE_ARGUMENTS and not cls.__dictoffset__:
        return cls.__module__, cls.__qualname__, tuple, _named_tuple
    is_plain = cls.__new__ is object.__new__ and arguments is None
    if not is_plain or not hasattr(cls, "__dataclass_fields__") or type(cls) is not type:
        return None
    if not copyreg._slotnames(cls):  # type: ignore[attr-defined]
        return (cls.__module__, cls.__qualname__, None, None) if cls.__dictoffset__ else None
    return cls.__module__, cls.__qualname__, object.__getstate__, rebuild_record


def find_class(module: str, name: str) -> Any:
    """As pickle finds it, with pickle's errors."""
    unpickler = pickle.Unpickler(io.BytesIO(pickle.dumps(None, 5)))
    unpickler.load()  # It learns the protocol, without which it refuses nested classes.
    return unpickler.find_class(module, name)


def rebuild_record(cls: Any, state: Any) -> object:
    """As pickle does. It also serves a receiver whose version of a class has other hooks."""
    if issubclass(cls, tuple):
        return _named_tuple(cls, state)
    obj = cls.__new__(cls)
    if state is not None and hasattr(obj, "__setstate__"):
        obj.__setstate__(state)
        return obj
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(obj).update(attributes)
    for name, value in slots.items():
        setattr(obj, name, value)
    return obj


def _named_tuple(cls: Any, items: tuple[object, ...]) -> object:
    return cls.__new__(cls, *items)


def _ordered_parts(ordered: Any) -> object:
    return dict(ordered), vars(ordered)


def _ordered(cls: Any, parts: tuple[Any, Any]) -> object:
    vars(ordered := cls(parts[0])).update(parts[1])
    return ordered
