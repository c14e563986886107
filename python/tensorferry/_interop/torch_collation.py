"""torch's default collation, with each batch stacked straight into the arena.

torch's own function walks the samples, so containers and the types that a program has registered
come out as ever. Only the functions that make tensors are exchanged, in a copy of its table.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils import collate as torch_collate

from tensorferry._errors import ArenaFullError, InvalidError
from tensorferry._native import Arena, as_tensor, empty_implicit, to_framework

_NUMBERS = (
    torch_collate.collate_int_fn,
    torch_collate.collate_float_fn,
    torch_collate.collate_numpy_scalar_fn,
)

# Below this many bytes, the C library reuses memory too, and is quicker about it.
_LARGE = 1 << 20


def collate(batch: Sequence[Any], arena: Arena | None = None) -> Any:
    """Works like `torch.utils.data.default_collate`, but stacks the samples into the arena.

    Call it from your own `collate_fn`. `batch` is a list of samples, and `arena` defaults to
    `default_arena()`. If the arena has no room, the tensors are ordinary ones.

    >>> from tensorferry.torch import collate
    >>> collate([{"label": 1}, {"label": 2}])
    {'label': tensor([1, 2])}
    """
    table = {kind: _ours(fn, arena) for kind, fn in torch_collate.default_collate_fn_map.items()}
    return torch_collate.collate(batch, collate_fn_map=table)


def collate_in_process(batch: Sequence[Any]) -> Any:
    """For a loader with no worker. It need share nothing, so it uses the arena only for speed."""
    table = torch_collate.default_collate_fn_map
    if table.get(torch.Tensor) is torch_collate.collate_tensor_fn:
        table = {**table, torch.Tensor: _stack_if_large}
    return torch_collate.collate(batch, collate_fn_map=table)


def _stack_if_large(samples: Any, **_: Any) -> Any:
    first = samples[0]
    is_large = first.layout == torch.strided and first.nbytes * len(samples) >= _LARGE
    # From four dimensions on, torch keeps a channels-last layout.
    if is_large and (first.dim() < 4 or first.is_contiguous()):
        return _stack(None, samples, is_private=True)
    return torch_collate.collate_tensor_fn(samples)


def _ours(fn: Callable[..., Any], arena: Arena | None) -> Callable[..., Any]:
    if fn is torch_collate.collate_tensor_fn:
        return functools.partial(_stack, arena)
    return functools.partial(_gather, arena, fn) if fn in _NUMBERS else fn


@functools.cache
def _torch_flavor() -> int:
    """For `to_framework`, which is several times quicker than `torch.from_dlpack`."""
    return as_tensor(torch.empty(0, device="cpu"))[1]  # type: ignore[index]


def _empty(shape: Sequence[int], dtype: Any, arena: Arena | None, is_private: bool = False) -> Any:
    """`None` if the arena has no room, or does not know the type of element."""
    carrier = _carrier(dtype)
    try:
        tensor = to_framework(empty_implicit(shape, carrier, arena, is_private), _torch_flavor())
    except (ArenaFullError, InvalidError):
        return None
    return tensor if carrier is dtype else tensor.view(dtype)


@functools.cache
def _carrier(dtype: Any) -> Any:
    """Older versions of torch take no 8-bit floats through DLPack, but can view bytes as those."""
    return torch.uint8 if dtype.is_floating_point and dtype.itemsize == 1 else dtype


def _gather(arena: Arena | None, fn: Callable[..., Any], numbers: Any, **_: Any) -> Any:
    private = fn(numbers)
    shared = _empty(private.shape, private.dtype, arena) if private.is_cpu else None
    return private if shared is None else shared.copy_(private)


def _stack(arena: Arena | None, samples: Any, is_private: bool = False, **_: Any) -> Any:
    first = samples[0]
    if first.is_nested or first.layout != torch.strided:
        # It has the words for what cannot be collated.
        return torch_collate.collate_tensor_fn(samples)
    is_wrapper = type(first).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or not first.is_cpu or first.is_quantized or _needs_plain_stack(samples):
        return torch.stack(samples)
    shape = (len(samples), *first.shape)
    return torch.stack(samples, out=_empty(shape, first.dtype, arena, is_private))


def _needs_plain_stack(samples: Any) -> bool:
    """Outside a worker, torch promotes mixed types and keeps the graph. `out=` does neither.

    What is no tensor is left for `stack` to refuse.
    """
    if get_worker_info() is not None:
        return False
    dtype = samples[0].dtype
    return any(getattr(it, "dtype", None) is not dtype or it.requires_grad for it in samples)
