"""A registered backend, under the method names of PyTorch's `DeviceInterface`."""

import contextlib
import multiprocessing
import operator
from collections.abc import Iterator
from typing import Any, SupportsIndex

from tensorferry import _native
from tensorferry._errors import DeviceError
from tensorferry._native import Device, DeviceType, Stream, Tensor
from tensorferry._stats import DeviceProperties, MemoryStats

_interfaces: dict[str, "DeviceInterface"] = {}
_inherited: dict[str, bytes] = {}


def _index(kind: DeviceType, device: object) -> int | None:
    """The number in a device's name, if it has one. The driver is not asked."""
    if device is None:
        return None
    if isinstance(device, SupportsIndex):
        name, number = kind.name, str(operator.index(device))
    elif (text := str(device)) == kind.name:
        return None
    else:
        name, _, number = text.partition(":")
    if name != kind.name or not number.isdecimal() or len(number) > 9:
        raise DeviceError(f"{device!r} is not a device of {kind.name}")
    return int(number)


class Worker:
    """A snapshot of a backend's devices, which a helper process can read without the driver.

    A process takes the snapshot when it first uses the driver, or first asks this view without
    having one. Its `multiprocessing` children get it under every start method; pickle this object
    for any other.
    """

    def __init__(self, kind: DeviceType) -> None:
        self._kind = kind

    def _index(self, device: object) -> int:
        index = _index(self._kind, device)
        return self.current_device() if index is None else index

    def set_device(self, device: object) -> None:
        """Chooses what this view calls current, until the real `set_device` is next called."""
        self._kind.worker_set_device(self._index(device))

    def current_device(self) -> int:
        """Returns the device that was chosen here, or else the thread's last current one."""
        return self._kind.worker_current_device()

    def get_device_properties(self, device: object = None) -> DeviceProperties:
        """Returns a device's properties from the snapshot."""
        return self._kind.worker_properties(self._index(device))

    def __reduce__(self) -> Any:
        self.get_device_properties()
        return _worker, (self._kind.name, self._kind.snapshot())


def _worker(name: str, snapshot: bytes) -> Worker:
    _inherited[name] = snapshot
    return interface(DeviceType(name)).Worker


class _Snapshots:
    """Rides in the settings that `multiprocessing` pickles for each child that it spawns."""

    def __reduce__(self) -> Any:
        taken = {name: DeviceType(name).snapshot() for name in _native.registered()}
        snapshots = _inherited | {name: it for name, it in taken.items() if it}
        # With nothing to inherit, the child is spared importing this package.
        return (_inherit, (snapshots,)) if snapshots else (tuple, ())


def _inherit(snapshots: dict[str, bytes]) -> _Snapshots:
    _inherited.update(snapshots)
    return _Snapshots()


def _pass_snapshots_on() -> None:
    process: Any = multiprocessing.current_process()
    process._config["tensorferry"] = _Snapshots()


_pass_snapshots_on()


def interface(kind: DeviceType) -> "DeviceInterface":
    if (snapshot := _inherited.pop(kind.name, None)) is not None:
        kind.adopt(snapshot)
    if kind.name not in _interfaces:
        # A spawned child imports this module before it has its own settings.
        _pass_snapshots_on()
    return _interfaces.setdefault(kind.name, DeviceInterface(kind))


class DeviceInterface:
    """The devices of one type, as `ferry.backend` returns them.

    A `device` argument is a number, a name or a `Device`. It defaults to this thread's current
    device, and an unknown one raises `DeviceError`.

    >>> cpu = ferry.backend("cpu")
    >>> cpu.is_available(), cpu.current_device()
    (True, 0)
    """

    def __init__(self, kind: DeviceType) -> None:
        self._kind = kind
        self._host = kind.device(0) if kind.name == "cpu" else None
        self.Worker = Worker(kind)
        """A view of this backend that a helper process can use without starting the driver."""

    def _device(self, device: object) -> Device:
        if device is None and self._host:
            return self._host
        return self._kind.device(_index(self._kind, device))

    @property
    def name(self) -> str:
        """The device type, as in `"cuda"`."""
        return self._kind.name

    @property
    def abilities(self) -> frozenset[str]:
        """The optional parts that the backend implements, such as `"streams"` and `"sharing"`."""
        return frozenset(self._kind.abilities)

    def is_available(self) -> bool:
        """Returns whether the backend has a device. Asking creates no context."""
        return self.unavailable_reason() is None

    def unavailable_reason(self) -> str | None:
        """Returns why the backend has no device, or `None` if it has one."""
        try:
            self._kind.devices()
        except DeviceError as error:
            return str(error)
        return None

    def device_count(self) -> int:
        """Returns the number of devices, which is zero if the backend is unavailable."""
        return len(self._kind.devices()) if self.is_available() else 0

    def current_device(self) -> int:
        """Returns the number of this thread's current device."""
        return self._device(None).index

    def set_device(self, device: object) -> None:
        """Makes a device this thread's current one."""
        self._device(device)._set_current()

    @contextlib.contextmanager
    def device(self, device: object) -> Iterator[None]:
        """Makes a device this thread's current one for the length of a `with` block."""
        chosen = self._device(device)
        # Unlike `set_device`, torch's guard makes no context on the device that it goes back to.
        with chosen._enter_in_torch() or contextlib.nullcontext():
            previous = self._device(None)
            chosen._set_current()
            try:
                yield
            finally:
                previous._set_current()

    def _own(self, stream: object) -> Stream:
        wrapped = Stream.wrap(stream)
        self._device(wrapped.device)
        return wrapped

    def stream(self, stream: object) -> contextlib.AbstractContextManager[object]:
        """Makes a stream and its device current for the length of a `with` block."""
        return contextlib.nullcontext() if stream is None else self._own(stream)

    def set_stream(self, stream: object) -> None:
        """Makes a stream and its device this thread's current ones."""
        self._own(stream)._set_current()

    def current_stream(self, device: object = None) -> Stream:
        """Returns this thread's current stream on a device."""
        return self._device(device)._current_stream()

    def default_stream(self, device: object = None) -> Stream:
        """Returns the stream that is current on a device until you choose another."""
        return self._device(device)._default_stream()

    def get_raw_stream(self, device: object = None) -> int:
        """Returns the handle that the vendor's own runtime has for the current stream."""
        return self.current_stream(device).handle

    def synchronize(self, device: object = None) -> None:
        """Blocks until all the work that this process has given a device is finished."""
        self._device(device)._synchronize()

    def get_device_properties(self, device: object = None) -> DeviceProperties:
        """Returns a device's name, identity and sizes."""
        return self._device(device)._properties()

    def get_compute_capability(self, device: object = None) -> int:
        """Returns ten times the major version plus the minor, as in 90, or zero if it has none."""
        properties = self.get_device_properties(device)
        return 10 * properties.major + properties.minor

    def empty(self, shape: Any, dtype: object = "float32", device: object = None) -> Tensor:
        """Allocates a tensor that is private to this process, for use on the current stream."""
        return self._device(device)._empty(shape, dtype)

    def memory_stats(self, device: object = None) -> MemoryStats:
        """Returns what the caching allocator has done for a device, in this process."""
        return self._device(device)._memory_stats()

    def empty_cache(self, device: object = None) -> None:
        """Waits for a device, and gives it back every cached block."""
        self._device(device)._empty_cache()

    @contextlib.contextmanager
    def capturing(self, device: object = None) -> Iterator[None]:
        """Holds back all releases on a device for the length of a `with` block.

        A graph that torch captures needs none of this. It is for a plug-in's graphs, and for one
        that CuPy captures while another thread calls tensorferry.
        """
        found = self._device(device)
        found._pause_releases()
        try:
            yield
        finally:
            found._resume_releases()

    def __reduce__(self) -> Any:
        return _named, (self.name,)

    def __repr__(self) -> str:
        return f"tensorferry.backend({self.name!r})"


def _named(name: str) -> DeviceInterface:
    return interface(DeviceType(name))
