"""Telling torch that a storage in an arena is shared.

torch has no extension point for that. Left alone, `share_memory_()` would move such a storage to
torch's own shared memory, and those who had it would stop seeing its writes. So two methods of its
storage are wrapped, and for any other memory they do just what they did.
"""

import functools
from typing import Any

from tensorferry._interop.imports import when_imported
from tensorferry._interop.torch_parts import bytes_of
from tensorferry._native import arena_of, is_in_arena, share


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


def install() -> None:
    """Wraps the methods now, or when torch is imported. It does not import torch."""
    when_imported("torch.storage", _wrap)
