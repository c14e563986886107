"""torch tensors that are more than a plain tensor, taken apart into plain ones.

Each step peels off one property and keeps the memory, so what is in the arena still travels by
reference. No step falls to torch's `multiprocessing` reducers, which would move the caller's
tensor into torch's own shared memory. torch is imported where it is used.
"""

import pickle
import re
from operator import methodcaller
from typing import Any

from tensorferry._errors import InvalidError
from tensorferry._interop.pickling import has_registered_reducer
from tensorferry._native import File


def torch_parts(obj: Any) -> Any:
    """A `__reduce__` value for a tensor or a storage."""
    import torch

    if not isinstance(obj, torch.Tensor):
        return _storage_parts(obj)
    cls: Any = type(obj)
    if has_registered_reducer(cls):
        return NotImplemented
    reducers = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
    is_wrapper = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if cls.__reduce_ex__ not in reducers or is_wrapper:
        return obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    if cls is not torch.Tensor or obj.requires_grad or obj.__dict__:
        with torch._C.DisableTorchFunctionSubclass():
            arguments = (torch.Tensor.detach(obj), cls, obj.requires_grad)
        return _with_class, arguments, obj.__getstate__(), None, None, _set_state
    return _bare_parts(obj) or obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _bare_parts(tensor: Any) -> Any:
    import torch

    if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return None
    if tensor.is_mkldnn:
        return methodcaller("to_mkldnn"), (tensor.to_dense(),)
    if tensor.is_conj():
        return methodcaller("conj"), (tensor.conj(),)
    if tensor.is_neg():
        return methodcaller("_neg_view"), (tensor._neg_view(),)
    if tensor.layout == torch.sparse_coo:
        return _coo, (tensor._indices(), tensor._values(), tensor.shape, tensor.is_coalesced())
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = (tensor.crow_indices(), tensor.col_indices())
        return _compressed, (*indices, tensor.values(), tensor.shape, tensor.layout)
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        indices = (tensor.ccol_indices(), tensor.row_indices())
        return _compressed, (*indices, tensor.values(), tensor.shape, tensor.layout)
    carriers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    carrier = carriers.get(tensor.element_size(), tensor.dtype)
    if carrier != tensor.dtype:
        return methodcaller("view", tensor.dtype), (tensor.view(carrier),)
    return None


def _storage_parts(storage: Any) -> Any:
    import torch

    if isinstance(storage, torch.TypedStorage):
        return _typed_storage, (storage._untyped_storage, storage.dtype)
    return methodcaller("untyped_storage"), (bytes_of(storage),)


def bytes_of(storage: Any) -> Any:
    import torch

    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def view_parts(tensor: Any) -> Any:
    """A plain tensor as its storage, which pickle keeps one for all its views."""
    place = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    return _view, (tensor.untyped_storage(), tensor.dtype, *place)


def _view(storage: Any, dtype: Any, *place: Any) -> Any:
    import torch

    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *place)


def shared_parts(obj: Any) -> Any:
    """For a plain tensor or a storage that torch calls shared. `None` if it must be copied."""
    import torch
    from torch.multiprocessing import reductions

    is_tensor = isinstance(obj, torch.Tensor)
    storage = obj.untyped_storage() if is_tensor else obj
    try:
        fd = storage._get_shared_fd()
    except RuntimeError:
        # It is shared by name, which torch counts a reference to for each message.
        return view_parts(obj) if is_tensor else reductions.reduce_storage(storage)
    if fd < 0:
        # A mapped file, as of `torch.load(mmap=True)`, which torch cannot send either.
        return None
    if is_tensor:
        return view_parts(obj)
    return reductions.rebuild_storage_fd, (type(storage), File(fd), storage.nbytes())


def move_to_storage(tensor: Any, storage: Any, offset: int) -> None:
    """Makes a new tensor a view of `storage`, in which it lies `offset` bytes in."""
    index, misalignment = divmod(offset, tensor.element_size())
    if not misalignment:
        tensor.set_(storage, index, tensor.shape, tensor.stride())


def _with_class(tensor: Any, cls: Any, requires_grad: bool) -> Any:
    import torch

    if cls is torch.Tensor:
        return tensor.requires_grad_(requires_grad)
    return torch.Tensor._make_subclass(cls, tensor, requires_grad)


def _set_state(tensor: Any, state: Any) -> None:
    import torch

    # torch's own `__setstate__` reads a format that has nothing to do with attributes.
    if type(tensor).__setstate__ is not torch.Tensor.__setstate__:
        tensor.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    tensor.__dict__.update(attributes or {})
    for name, value in slots.items():
        setattr(tensor, name, value)


def _coo(indices: Any, values: Any, shape: Any, is_coalesced: bool) -> Any:
    import torch

    return torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=is_coalesced, check_invariants=False
    )


def _compressed(compressed: Any, plain: Any, values: Any, shape: Any, layout: Any) -> Any:
    import torch

    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=layout, check_invariants=False
    )


def _typed_storage(untyped: Any, dtype: Any) -> Any:
    import torch

    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def torch_exportable(tensor: Any) -> Any:
    """An alias that is safe to export: rebinding the original's data cannot free it."""
    if tensor.is_neg():
        raise InvalidError("DLPack would lose this view's sign; call resolve_neg() first")
    if re.fullmatch(r"torch\.u?int[1-7]", str(tensor.dtype)):
        raise InvalidError(f"DLPack would pass {tensor.dtype} off as whole bytes; view() it first")
    if tensor.is_conj():
        raise BufferError("DLPack would lose this view's conjugation; call resolve_conj() first")
    if tensor.requires_grad:
        raise BufferError("DLPack would lose this tensor's gradient; call detach() first")
    return tensor.detach()
