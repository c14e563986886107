"""The random generators that a dataset or a sampler draws from, and their states as plain data."""

import array
import ctypes
import functools
import itertools
import random
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

# Longer collections hold samples or file names, and would only delay the epoch.
_MAX_ITEMS = 256
_MAX_OBJECTS = 1000

PROCESS_GENERATORS: dict[str, Any] = {
    "python": random.getstate.__self__,  # type: ignore[attr-defined]
    "numpy": np.random,
    "torch": torch.default_generator,
}

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_LEAVES = (str, bytes, int, float, type(None), type, ModuleType, np.ndarray, torch.Tensor)
_LIBRARIES = {"numpy", "torch", *sys.stdlib_module_names}

# The key of NumPy's MT19937, and the position in it.
_MT19937_BYTES = 625 * 4
_RANDOM_BYTES = random.Random.__mro__[1].__basicsize__ - object.__basicsize__


def reachable(roots: Mapping[str, object]) -> Iterator[tuple[str, Any]]:
    """The objects near `roots`, nearest first, each with a path that is the same in every run."""
    found, seen = list(roots.items()), set()
    for path, obj in itertools.islice(found, _MAX_OBJECTS):
        if id(obj) not in seen:
            seen.add(id(obj))
            yield path, obj
            for name, part in _parts(obj) if len(found) < _MAX_OBJECTS else ():
                if not issubclass(type(part), _LEAVES):
                    found.append((f"{path}.{name}", part))


def _parts(obj: Any) -> list[tuple[object, object]]:
    """Only `type` is asked, since a proxy may run any code for an attribute."""
    cls = type(obj)
    if issubclass(cls, dict):
        return list(dict.items(obj)) if dict.__len__(obj) <= _MAX_ITEMS else []
    if cls in (list, tuple):
        return list(enumerate(obj)) if len(obj) <= _MAX_ITEMS else []
    if cls is functools.partial:
        return list(enumerate([obj.func, obj.args, obj.keywords]))
    if cls is MethodType:
        return [("self", obj.__self__)]
    try:
        if cls is FunctionType:
            return list(enumerate(cell.cell_contents for cell in obj.__closure__ or ()))
        return list(object.__getattribute__(obj, "__dict__").items())
    except (AttributeError, ValueError):
        return []


def _is_generator(obj: Any) -> bool:
    """A subclass may have any state, and a forked worker cannot ask a GPU for its generator's."""
    return type(obj) in _GENERATORS or (type(obj) is torch.Generator and obj.device.type == "cpu")


class Generators:
    """The process's three generators, and those near some objects or in their modules."""

    def __init__(self, **roots: object) -> None:
        self._all = dict(PROCESS_GENERATORS)
        modules = set()
        for path, obj in reachable(roots):
            if _is_generator(obj):
                self._all[path] = obj
            modules.add(str((obj if type(obj) is FunctionType else type(obj)).__module__))
        for name in modules:
            if name.partition(".")[0] not in _LIBRARIES and name in sys.modules:
                variables = list(vars(sys.modules[name]).items())
                self._all |= {f"{name}:{key}": it for key, it in variables if _is_generator(it)}
        self._marks: dict[str, object] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._all

    def states(self) -> dict[str, Any]:
        return {name: _state(generator) for name, generator in self._all.items()}

    def restore(self, states: Mapping[str, Any]) -> None:
        for name in self._all.keys() & states.keys():
            _set_state(self._all[name], states[name])
        self._marks.clear()

    def changes(self) -> dict[str, Any]:
        """The states that differ from those at the last call. It runs after every batch."""
        changes = {}
        for name, generator in self._all.items():
            mark = _mark(generator)
            if mark is None or mark != self._marks.get(name):
                changes[name] = state = _state(generator)
                # NumPy makes normal variates in pairs. Taking the second changes no mark.
                has_spare = generator is np.random and state["has_gauss"]
                self._marks[name] = None if has_spare else mark
        return changes


def _mark(generator: Any) -> object:
    """What changes when a generator is used, and is quicker to get than its state, or `None`."""
    if generator is np.random:
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined,no-untyped-call,unused-ignore]
        if type(bits) is not np.random.MT19937:
            return None
        return ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
    if type(generator) is random.Random:
        # The object's own bytes. `getstate` is slow, since it makes 625 integers.
        fields = ctypes.string_at(id(generator) + object.__basicsize__, _RANDOM_BYTES)
        return fields, generator.gauss_next  # type: ignore[attr-defined]
    return _state(generator)


def _state(generator: Any) -> Any:
    """Made of what `torch.load` accepts by default."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        version, words, spare = generator.getstate()
        return version, array.array("I", words).tobytes(), spare
    if isinstance(generator, np.random.Generator):
        return _without_arrays(generator.bit_generator.state)
    return _without_arrays(generator.get_state(legacy=False))


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        version, words, spare = state
        generator.setstate((version, tuple(array.array("I", words)), spare))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _with_arrays(state)
    else:
        generator.set_state(_with_arrays(state))


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return (value.tobytes(), value.dtype.str) if isinstance(value, np.ndarray) else value


def _with_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_arrays(item) for key, item in value.items()}
    return np.frombuffer(*value) if isinstance(value, tuple | list) else value
