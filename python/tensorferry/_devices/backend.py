"""What a backend that is written in Python derives from."""

from collections.abc import Callable
from typing import Literal

from tensorferry._stats import DeviceProperties

Direction = Literal["upload", "download", "within"]


class Backend:
    """The base class of a device backend that is written in Python. See `register_backend`.

    Implement the five required methods. The other methods come in groups, such as streams and
    sharing, and you implement either all of a group or none of it.

    Devices, addresses, streams and events are integers. No address is zero, and stream zero is a
    device's default stream. A method may be called from any thread, and need not check its
    arguments. Test the backend with `tensorferry check-plugin`.
    """

    __module__ = "tensorferry"

    dlpack_device_type: int = 12
    """The number that DLPack has for these devices. The default is `kDLExtDev`."""
    torch_name: str | None = None
    """The name that torch has for these devices, if torch supports them."""

    def device_count(self) -> int:
        """Required. Returns the number of devices, without creating a context on any.

        If the backend cannot be used, it raises an exception that says why.
        """
        raise NotImplementedError

    def properties(self, device: int) -> DeviceProperties:
        """Required. Returns the name, identity and sizes of a device."""
        raise NotImplementedError

    def allocate(self, device: int, nbytes: int) -> int:
        """Required. Returns the address of `nbytes` aligned to 64, or raises `MemoryError`."""
        raise NotImplementedError

    def free(self, device: int, address: int, nbytes: int) -> None:
        """Required. Frees the memory that `allocate` returned at `address`."""
        raise NotImplementedError

    def copy(
        self, device: int, stream: int, to: int, source: int, nbytes: int, direction: Direction
    ) -> None:
        """Required. Copies `nbytes` from the address `source` to the address `to`.

        `direction` says whether that is from the host, to the host or within the device. The copy
        runs after the stream's earlier work. A backend with no streams finishes it before
        returning.
        """
        raise NotImplementedError

    def set_device(self, device: int) -> None:
        """Optional. Makes a device the calling thread's current one in the vendor's runtime."""

    def current_device(self) -> int | None:
        """Optional. Returns the vendor's current device or `None`, without starting the driver."""
        return None

    def device_of(self, address: int) -> int | None:
        """Optional. Returns the device that has `address` or `None`. It must start no driver."""
        raise NotImplementedError

    def copy_rows(
        self,
        device: int,
        stream: int,
        to: int,
        source: int,
        nbytes: int,
        direction: Direction,
        rows: int,
        to_pitch: int,
        source_pitch: int,
    ) -> None:
        """Optional. Works like `copy` for `rows` rows of `nbytes`, which start a pitch apart."""
        raise NotImplementedError

    def copy_peer(
        self, device: int, stream: int, to: int, source: int, nbytes: int, source_device: int
    ) -> None:
        """Optional. Copies from `source_device` to `device`.

        If you implement it, `wait_event` must also take the events of other devices.
        """
        raise NotImplementedError

    def create_stream(self, device: int) -> int:
        """For streams. Returns the handle of a new stream."""
        raise NotImplementedError

    def destroy_stream(self, device: int, stream: int) -> None:
        """For streams. Destroys a stream without blocking. Its pending work must still run."""
        raise NotImplementedError

    def query_stream(self, device: int, stream: int) -> bool:
        """For streams. Returns whether all of a stream's work has finished."""
        raise NotImplementedError

    def synchronize_stream(self, device: int, stream: int) -> None:
        """For streams. Blocks until the work that a stream has now is finished."""
        raise NotImplementedError

    def synchronize(self, device: int) -> None:
        """For streams. Blocks until all of this process's work on the device is finished."""
        raise NotImplementedError

    def launch_callback(self, device: int, stream: int, callback: Callable[..., None]) -> None:
        """For streams. Calls `callback()` on another thread, after the stream's earlier work.

        The stream's later work waits for it. If the earlier work failed, the call is
        `callback(reason)`.
        """
        raise NotImplementedError

    def create_event(self, device: int, timing: bool) -> int:
        """For streams. Returns the handle of a new event, which `timing` lets you time."""
        raise NotImplementedError

    def destroy_event(self, device: int, event: int) -> None:
        """For streams. Destroys an event without blocking. Pending waits for it stay in force."""
        raise NotImplementedError

    def record_event(self, device: int, stream: int, event: int) -> None:
        """For streams. Makes an event mark the end of the work that a stream has now."""
        raise NotImplementedError

    def wait_event(self, device: int, stream: int, event: int) -> None:
        """For streams. Makes a stream's later work wait for an event, without blocking.

        It waits for the point that the event marks now, even if the event is recorded again.
        """
        raise NotImplementedError

    def query_event(self, device: int, event: int) -> bool:
        """For streams. Returns whether the work before an event has finished."""
        raise NotImplementedError

    def synchronize_event(self, device: int, event: int) -> None:
        """For streams. Blocks until the work before an event has finished."""
        raise NotImplementedError

    def elapsed_time(self, device: int, start: int, end: int) -> float:
        """For timing. Returns the milliseconds between two finished events."""
        raise NotImplementedError

    def create_segment(self, device: int, nbytes: int) -> int:
        """For sharing. Allocates `nbytes`, and returns a file descriptor that the caller then owns.

        The memory must last while any process has that descriptor or a mapping of it.
        """
        raise NotImplementedError

    def map_segment(self, device: int, descriptor: int, nbytes: int) -> int:
        """For sharing. Maps a whole segment, and returns its address, aligned to 256.

        The caller still owns the descriptor.
        """
        raise NotImplementedError

    def unmap_segment(self, device: int, address: int, nbytes: int) -> None:
        """For sharing. Removes the mapping that `map_segment` returned at `address`."""
        raise NotImplementedError

    def lend(self, device: int, address: int, nbytes: int) -> tuple[bytes, int]:
        """For lending. Returns a handle for the whole allocation, and the offset of `address` in
        it.

        The handle has at most 128 bytes.
        """
        raise NotImplementedError

    def borrow(self, device: int, handle: bytes) -> int:
        """For lending. Maps the allocation that another process lent, and returns its address.

        The handle arrives padded with zeroes.
        """
        raise NotImplementedError

    def give_back(self, device: int, address: int) -> None:
        """For lending. Undoes the `borrow` that returned `address`."""
        raise NotImplementedError

    def pin(self, device: int, address: int, nbytes: int) -> None:
        """For pinning. Pins host memory, so that the device can copy it directly.

        A backend with this group may read host memory that is not pinned as soon as `copy` is
        called.
        """
        raise NotImplementedError

    def unpin(self, device: int, address: int, nbytes: int) -> None:
        """For pinning. Undoes `pin` for the same range of host memory."""
        raise NotImplementedError


def implemented(backend: Backend) -> list[str]:
    """The methods that a backend has of its own."""
    return [
        name
        for name, ours in vars(Backend).items()
        if callable(ours) and getattr(getattr(backend, name), "__func__", None) is not ours
    ]
