"""NumPy arrays that are more than a plain tensor, taken apart into plain ones.

NumPy is imported where it is used: importing it starts threads.
"""

from typing import Any

from tensorferry._errors import InvalidError
from tensorferry._interop.pickling import has_registered_reducer
from tensorferry._native import array_bytes, array_over

_PICKLE_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")


def array_parts(array: Any) -> Any:
    """A `__reduce__` value, or `NotImplemented` to leave the array to its own."""
    import numpy as np

    cls = type(array)
    if array.dtype.hasobject or array.dtype.itemsize == 0 or has_registered_reducer(cls):
        return NotImplemented
    if cls is np.ndarray and array.flags.f_contiguous and not array.flags.c_contiguous:
        # The bytes of an element come last, so only a row-major order would survive.
        return np.transpose, (array.T,)
    if cls is np.ndarray:
        return array_over, (array_bytes(array), array.dtype)
    if all(getattr(cls, hook) is getattr(np.ndarray, hook) for hook in _PICKLE_HOOKS):
        return _as_subclass, (np.ndarray.view(array, np.ndarray), cls)
    if cls is np.ma.MaskedArray:
        # As pickle makes it: with a whole mask, and a soft one.
        return _masked, (array.data, np.ma.getmaskarray(array), array._fill_value)
    return NotImplemented


def _as_subclass(array: Any, cls: type) -> Any:
    """As pickle makes it: `__array_finalize__` is given no array to inherit from."""
    import numpy as np

    ends = [(length - 1) * step for length, step in zip(array.shape, array.strides, strict=True)]
    if array.size == 0 or array.ndim == 0:
        return np.ndarray.__new__(cls, array.shape, array.dtype, array.reshape(-1).view("u1"))
    lowest = array[tuple(slice(-1, None) if end < 0 else slice(1) for end in ends)]
    span = np.lib.stride_tricks.as_strided(
        lowest.reshape(1).view("u1"), (sum(map(abs, ends)) + array.itemsize,), (1,)
    )
    offset = -sum(end for end in ends if end < 0)
    return np.ndarray.__new__(cls, array.shape, array.dtype, span, offset, array.strides)


def _masked(data: Any, mask: Any, fill_value: Any) -> Any:
    import numpy as np

    masked = np.ma.MaskedArray(data, mask)
    # The public setter would cast a default such as 999999 to the array's type.
    masked._fill_value = fill_value  # type: ignore[attr-defined]
    return masked


def dtype_name(dtype: Any) -> str:
    """Our name for a torch dtype, or for whatever NumPy takes as one."""
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    import numpy as np

    try:
        described = np.dtype(dtype)
    except TypeError:
        return str(dtype)
    return str(described.name if described.isnative else described)


def extension_dtype(name: str) -> Any:
    """The NumPy dtype for an element type that NumPy itself lacks."""
    import numpy as np

    try:
        import ml_dtypes
    except ImportError:
        raise InvalidError(f"NumPy has no {name}; install ml_dtypes, or use DLPack") from None
    if not hasattr(ml_dtypes, name):
        raise InvalidError(f"neither NumPy nor ml_dtypes has {name}; use DLPack")
    return np.dtype(getattr(ml_dtypes, name))
