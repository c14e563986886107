"""Telling torch that a storage in an arena is shared.

torch has no extension point for that. Left alone, `share_memory_()` would move such a storage to
torch's own shared memory, and those who had it would stop seeing its writes. So two methods of its
storage are wrapped, and for any other memory they do just what they did.
"""

import functools
import sys
from importlib.machinery import ModuleSpec
from typing import Any

from tensorferry._interop.torch_parts import bytes_of
from tensorferry._native import arena_of, is_in_arena, share

_MODULE = "torch.storage"


def _is_ours(storage: Any) -> bool:
    return storage.device.type == "cpu" and is_in_arena(storage.data_ptr(), storage.nbytes())


def _wrap(module: Any) -> None:
    cls = module.UntypedStorage
    original_is_shared, original_share_memory = cls.is_shared, cls.share_memory_

    @functools.wraps(original_is_shared)
    def is_shared(self: Any) -> bool:
        return original_is_shared(self) or _is_ours(self)

    @functools.wraps(original_share_memory)
    def share_memory_(self: Any, *args: Any, **options: Any) -> Any:
        if not _is_ours(self):
            return original_share_memory(self, *args, **options)
        # It stays where it is, and from now on counts as asked for.
        share(bytes_of(self), arena_of(bytes_of(self)))
        return self

    cls.is_shared, cls.share_memory_ = is_shared, share_memory_


class _WrapOnImport:
    """A finder that leaves the finding to the others, which may ask it in turn."""

    _is_asking = False

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name != _MODULE or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = next(
                filter(None, (it.find_spec(name, *where) for it in sys.meta_path)), None
            )
        finally:
            self._is_asking = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: Any) -> None:
                execute(module)
                # Some loaders serve many modules.
                if module.__name__ == _MODULE:
                    _wrap(module)

            spec.loader.exec_module = execute_and_wrap
        return spec  # type: ignore[no-any-return]


def install() -> None:
    """Wraps the methods now, or when torch is imported. It does not import torch."""
    if _MODULE in sys.modules:
        _wrap(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _WrapOnImport())
