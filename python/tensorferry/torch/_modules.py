"""Moving a module or an optimizer into an arena."""

import inspect
from typing import Any, TypeVar

import torch

from tensorferry._errors import InvalidError
from tensorferry._native import Arena, share

M = TypeVar("M", bound=torch.nn.Module | torch.optim.Optimizer)


def share_(module: M, arena: Arena | None = None) -> M:
    """Moves a module's or an optimizer's tensors into the arena, and returns that object.

    For a module, those are its parameters, gradients and buffers. Use it in place of
    `module.share_memory()`. For an optimizer, they are its state, so that processes which step it
    share their moments and their count of steps. An optimizer that has not stepped yet is first
    given the state that it would start from.

    The tensors stay the same objects, so an optimizer keeps working and tied weights stay tied. If
    they do not fit, it raises `ArenaFullError` and moves nothing. Other types raise `TypeError`.
    """
    if isinstance(module, torch.optim.Optimizer):
        _create_state(module)
        tensors = _tensors_in(list(module.state.values()))
    elif isinstance(module, torch.nn.Module):
        tensors = [*module.parameters(), *module.buffers()]
        tensors += [it.grad for it in module.parameters() if it.grad is not None]
    else:
        raise TypeError(
            f"share_ takes a torch.nn.Module or an optimizer, not a {type(module).__name__}; "
            "tensorferry.share copies anything else into the arena"
        )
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


def _tensors_in(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _create_state(optimizer: Any) -> None:
    """An optimizer makes its state in its first step, so each process would make its own.

    torch's own classes do that in `_init_group`, which changes nothing else.
    """
    for group in optimizer.param_groups:
        new = [it for it in group["params"] if it.requires_grad and not optimizer.state.get(it)]
        if not new:
            continue
        if isinstance(optimizer, torch.optim.SGD):
            if not group["momentum"]:
                continue
            # Its first step takes the whole gradient, which is what a buffer of zeros gives.
            if not group["dampening"]:
                for parameter in new:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
                continue
        elif hasattr(optimizer, "_init_group"):
            _init_group(optimizer, {**group, "params": new})
            continue
        if not optimizer.state:
            raise InvalidError(
                f"this {type(optimizer).__name__} has no state to share until its first step; "
                "call step() once, and then share_"
            )


def _init_group(optimizer: Any, group: dict[str, Any]) -> None:
    gradients = [it.grad for it in group["params"]]
    try:
        for parameter in group["params"]:
            parameter.grad = torch.zeros_like(parameter)
        lists = len(inspect.signature(optimizer._init_group).parameters) - 1
        with torch.no_grad():
            optimizer._init_group(group, *([] for _ in range(lists)))
    finally:
        for parameter, gradient in zip(group["params"], gradients, strict=True):
            parameter.grad = gradient
