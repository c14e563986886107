"""All of `torch.multiprocessing`, with queues, pipes and pools that use the default arena.

>>> import tensorferry.torch.multiprocessing as mp
>>> isinstance(mp.get_context("spawn").Queue(), ferry.Queue)
True
"""

import importlib as _importlib
import sys as _sys
import typing as _typing

import torch.multiprocessing as _theirs

from tensorferry._mp import context as _context

_default = _context.DefaultContext()

Queue = _default.Queue
SimpleQueue = _default.SimpleQueue
JoinableQueue = _default.JoinableQueue
Pipe = _default.Pipe
Pool = _default.Pool

__all__ = [*_theirs.__all__, "spawn", "start_processes"]  # noqa: F822

for _name in ("pool", "queue", "reductions", "spawn"):
    _sys.modules[f"{__name__}.{_name}"] = _importlib.import_module(f"{_theirs.__name__}.{_name}")


def get_context(method: str | None = None) -> _context.Context:
    """Returns `ferry.get_context(method)`."""
    return _context.get_context(method)


def __getattr__(name: str) -> _typing.Any:
    # With torch's `__path__`, this would pass for a package.
    if name.startswith("__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_theirs, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *dir(_theirs)} - {"__path__"})
