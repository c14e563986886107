"""Moving a module into an arena."""

from typing import TypeVar

import torch

from tensorferry._native import Arena, share

M = TypeVar("M", bound=torch.nn.Module)


def share_(module: M, arena: Arena | None = None) -> M:
    """Moves a module's parameters, gradients and buffers into the arena, and returns the module.

    Use it in place of `module.share_memory()`. The tensors stay the same objects, so an optimizer
    keeps working and tied weights stay tied. If they do not fit, it raises `ArenaFullError` and
    moves nothing. Anything but a `torch.nn.Module` raises `TypeError`.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(
            f"share_ takes a torch.nn.Module, not a {type(module).__name__}; "
            "tensorferry.share copies anything else into the arena"
        )
    tensors = [*module.parameters(), *module.buffers()]
    tensors += [it.grad for it in module.parameters() if it.grad is not None]
    with torch.inference_mode(False):
        moved = share([it.detach() for it in tensors], arena)
    # A tensor is for inference only if the mode was on when it was made, and must stay as it is.
    for index, tensor in enumerate(tensors):
        if tensor.is_inference():
            with torch.inference_mode():
                moved[index] = share(moved[index], arena)
    for tensor, shared in zip(tensors, moved, strict=True):
        tensor.data = shared
    return module
