"""`install`, the one call that changes what other libraries' names mean."""

import functools
import multiprocessing
import multiprocessing.pool
import sys
from typing import Any

from tensorferry._interop.imports import when_imported
from tensorferry._mp.context import ARENA_NAMES, DefaultContext

_is_installed = False


def install() -> None:
    """Makes torch's own `DataLoader` and `multiprocessing`'s default context use the arena.

    It is for code that you cannot change, such as a trainer that builds its own loaders. torch's
    loader then runs on the workers of `tensorferry.torch.DataLoader`. `Queue`, `SimpleQueue`,
    `JoinableQueue`, `Pipe`, `Pool` and `get_context()` become those of `ferry.get_context()`, in
    `multiprocessing` and in `torch.multiprocessing`.

    Call it at the top of your program, before any `from multiprocessing import ...`, so that
    spawned children call it too. It does not import torch, and a second call does nothing.
    """
    global _is_installed
    if _is_installed:
        return
    _is_installed = True
    default = DefaultContext()
    # If torch is imported later, it copies these names from the first module.
    for module in filter(None, (multiprocessing, sys.modules.get("torch.multiprocessing"))):
        for name in ARENA_NAMES:
            setattr(module, name, getattr(default, name))
    when_imported("torch.utils.data.dataloader", _replace_iterator)


def _replace_iterator(module: Any) -> None:
    original = module.DataLoader._get_iterator

    @functools.wraps(original)
    def get_iterator(loader: Any) -> Any:
        from tensorferry.torch._iterator import iterate

        return iterate(loader)

    module.DataLoader._get_iterator = get_iterator
