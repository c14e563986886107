"""`pin_memory=True`: a batch in the arena is pinned where it lies."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data._utils.pin_memory import pin_memory

from tensorferry._errors import Error
from tensorferry._native import from_dlpack, keeps_arena_memory

# Registering pages with a driver takes longer than copying this many bytes.
_SMALL = 64 << 10


def pinner(loader: Any) -> Callable[[Any], Any] | None:
    """What pins a loader's batches, if anything must."""
    if not loader.pin_memory:
        return None
    if (device := _accelerator()) is None:
        warnings.warn(
            "'pin_memory' argument is set as true but no accelerator is found",
            stacklevel=2,
        )
        return None
    return functools.partial(_pin, device)


def _accelerator() -> str | None:
    if hasattr(torch, "accelerator") and torch.accelerator.is_available():
        index = getattr(torch.accelerator, "current_device_index", None)
        index = index or torch.accelerator.current_device_idx
        return f"{torch.accelerator.current_accelerator().type}:{index()}"
    return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else None


def _pin(device: str, batch: Any) -> Any:
    with _InPlace(device):
        return pin_memory(batch)


class _InPlace(TorchFunctionMode):  # type: ignore[misc]
    """Changes `Tensor.pin_memory`, so it also reaches a batch's own `pin_memory` method."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) == "pin_memory" and _can_stay(tensor := args[0]):
            # torch pins a copy for a device that we have no backend for.
            with contextlib.suppress(Error):
                return torch.from_dlpack(from_dlpack(tensor).pin_memory(self._device))
        return func(*args, **(kwargs or {}))


def _can_stay(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and keeps_arena_memory(tensor) and tensor.nbytes >= _SMALL
