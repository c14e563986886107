"""The streams of torch and CuPy. Neither is imported, or has its driver started, from here."""

import sys
import types
from contextlib import ExitStack
from typing import Any

from tensorferry._errors import InvalidError

_CUPY_DEVICE_TYPES = (2, 10)

# torch hands out this many streams of each priority, in turn.
_POOL_SIZE = 32


def _torch_module(name: str | None) -> Any:
    """`torch.cuda` or its like, if torch has started on that type of device."""
    # Asking torch for an attribute that it lacks is slow.
    module = getattr(sys.modules.get("torch"), "__dict__", {}).get(name)
    return module if module and getattr(module, "is_initialized", lambda: True)() else None


def has_cupy() -> bool:
    """Before 13, CuPy cannot name a device's current stream. Its arrays are then pickled."""
    return int(getattr(sys.modules.get("cupy"), "__version__", "0").partition(".")[0]) >= 13


def _cupy_module(dlpack_type: int) -> Any:
    """`cupy.cuda`, if it works on that type of device."""
    return sys.modules["cupy"].cuda if dlpack_type in _CUPY_DEVICE_TYPES and has_cupy() else None


def torch_has_devices() -> bool:
    vendors = sys.modules["torch"]._C._get_privateuse1_backend_name()
    return any(map(_torch_module, ("cuda", "xpu", "mtia", vendors)))


def _torch_with_current_device(name: str | None) -> Any:
    module = _torch_module(name)
    return module if all(hasattr(module, it) for it in ("device", "current_device")) else None


def torch_device(torch_name: str | None) -> int | None:
    """torch's current device, once it has started. The driver's may be another: torch switches
    back from a device only when it next has work for the one before."""
    module = _torch_with_current_device(torch_name)
    return module and module.current_device()  # type: ignore[no-any-return]


def set_torch_device(torch_name: str | None, index: int) -> None:
    if module := _torch_with_current_device(torch_name):
        module.set_device(index)


def enter_torch_device(torch_name: str | None, index: int) -> ExitStack:
    """Makes a device torch's current one, until the result is closed."""
    undo = ExitStack()
    if module := _torch_with_current_device(torch_name):
        undo.enter_context(module.device(index))
    return undo


def current_streams(torch_name: str | None, dlpack_type: int, index: int) -> list[tuple[int, Any]]:
    """The handle of each library's current stream on a device, and what keeps it valid."""
    streams = []
    if module := _torch_module(torch_name):
        if ask := getattr(sys.modules["torch"]._C, f"_{torch_name}_getCurrentRawStream", None):
            streams.append((ask(index), None))
        elif hasattr(module, "current_stream"):
            stream = module.current_stream(index)
            handle = getattr(stream, f"{torch_name}_stream", None)
            if handle is None:
                # A stream that we cannot name can still be waited for.
                stream.synchronize()
            else:
                streams.append((handle, stream))
    if cuda := _cupy_module(dlpack_type):
        stream = cuda.get_current_stream(index)
        streams.append((stream.ptr, stream))
    return streams


def switch_streams(torch_name: str | None, dlpack_type: int, index: int, handle: int) -> ExitStack:
    """Makes a stream each library's current one on its device. The current device stays."""
    with ExitStack() as undo:
        if hasattr(module := _torch_module(torch_name), "ExternalStream"):

            def set_stream(stream: Any) -> None:
                with module.device(index):
                    module.set_stream(stream)

            undo.callback(set_stream, module.current_stream(index))
            set_stream(module.ExternalStream(handle, index))
        if cuda := _cupy_module(dlpack_type):
            with cuda.Device(index):
                # CuPy 14 warns of the older way.
                if hasattr(cuda.Stream, "from_external"):
                    ours = types.SimpleNamespace(__cuda_stream__=lambda: (0, handle))
                    undo.enter_context(cuda.Stream.from_external(ours))
                else:
                    undo.enter_context(cuda.ExternalStream(handle, index))
        return undo.pop_all()


def all_torch_streams(torch_name: str | None, index: int) -> list[int] | None:
    """The handle of every stream that torch has on a device, or none if they cannot be listed.

    `None` until torch has started there. Going once round its pools leaves them as they were.
    """
    if (module := _torch_module(torch_name)) is None:
        return None
    if torch_name != "cuda" or not hasattr(getattr(module, "Stream", None), "priority_range"):
        return []
    least, greatest = module.Stream.priority_range()
    handles = [0]
    for priority in range(greatest, least + 1):
        rounds = [module.Stream(index, priority).cuda_stream for _ in range(2 * _POOL_SIZE)]
        # A larger pool, or another thread that takes streams, would leave some unseen.
        if len(set(rounds)) != _POOL_SIZE:
            return []
        handles += set(rounds)
    return handles


def is_called_by_torch() -> bool:
    """Whether the caller of a native `__dlpack__` is `torch.from_dlpack`."""
    caller = sys._getframe().f_back
    return caller is not None and caller.f_globals.get("__name__") == "torch.utils.dlpack"


def record_torch_streams(tensors: list[Any]) -> None:
    """Tells torch's own allocator that its current streams use these tensors."""
    for tensor in tensors:
        module = _torch_module(tensor.device.type)
        # What torch has only imported cannot be resized, and one of its allocators refuses that.
        if hasattr(module, "current_stream") and tensor.untyped_storage().resizable():
            tensor.record_stream(module.current_stream(tensor.device))


def cuda_stream(stream: Any) -> tuple[int, int | None]:
    """The handle of an object with `__cuda_stream__`, and its device's number if it tells that."""
    version, handle = stream.__cuda_stream__()
    if version != 0:
        raise InvalidError(f"version {version} of __cuda_stream__ is not supported, only 0")
    index = getattr(stream, "device_index", getattr(stream, "device_id", -1))
    return handle, index if index >= 0 else None
