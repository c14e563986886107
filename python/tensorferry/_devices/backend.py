"""What a backend that is written in Python derives from."""

from collections.abc import Callable
from typing import Literal

from tensorferry._stats import DeviceProperties

Direction = Literal["upload", "download", "within"]


class Backend:
    """One kind of device, for `register_backend`.

    Implement the five required methods, and each optional group whole. Devices, addresses, streams
    and events are integers; no address is zero, and stream zero is a device's default. Methods are
    called from any thread, and need not validate. `tensorferry check-plugin` tests the rest.
    """

    __module__ = "tensorferry"

    dlpack_device_type: int = 12
    torch_name: str | None = None

    def device_count(self) -> int:
        """Required. Raises, saying why, if the backend cannot be used. It creates no context."""
        raise NotImplementedError

    def properties(self, device: int) -> DeviceProperties:
        """Required."""
        raise NotImplementedError

    def allocate(self, device: int, nbytes: int) -> int:
        """Required. Returns an address aligned to 64, or raises `MemoryError`."""
        raise NotImplementedError

    def free(self, device: int, address: int, nbytes: int) -> None:
        """Required."""
        raise NotImplementedError

    def copy(
        self, device: int, stream: int, to: int, source: int, nbytes: int, direction: Direction
    ) -> None:
        """Required. Copies after the stream's earlier work; with no streams, before it returns."""
        raise NotImplementedError

    def set_device(self, device: int) -> None:
        """Makes a device the calling thread's current one in the vendor's own runtime."""

    def current_device(self) -> int | None:
        """That device, if the vendor's runtime has one. It does not start the driver."""
        return None

    def device_of(self, address: int) -> int | None:
        """Pointer look-up. The device that has this byte. It does not start the driver."""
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
        """Row copies. Like `copy`, repeated at even steps."""
        raise NotImplementedError

    def copy_peer(
        self, device: int, stream: int, to: int, source: int, nbytes: int, source_device: int
    ) -> None:
        """Peer access. With it, `wait_event` also takes the events of other devices."""
        raise NotImplementedError

    def create_stream(self, device: int) -> int:
        """Streams."""
        raise NotImplementedError

    def destroy_stream(self, device: int, stream: int) -> None:
        """Streams. Does not block: the stream's pending work still runs."""
        raise NotImplementedError

    def query_stream(self, device: int, stream: int) -> bool:
        """Streams. Whether all of a stream's work has finished."""
        raise NotImplementedError

    def synchronize_stream(self, device: int, stream: int) -> None:
        """Streams. Blocks until the work that a stream has now is finished."""
        raise NotImplementedError

    def synchronize(self, device: int) -> None:
        """Streams. The same for every stream of this process on the device, whoever made it."""
        raise NotImplementedError

    def launch_callback(self, device: int, stream: int, callback: Callable[..., None]) -> None:
        """Streams. Calls `callback()` on another thread, between the stream's earlier work and its
        later work; or `callback(reason)`, if the earlier work failed."""
        raise NotImplementedError

    def create_event(self, device: int, timing: bool) -> int:
        """Streams."""
        raise NotImplementedError

    def destroy_event(self, device: int, event: int) -> None:
        """Streams. Does not block: waits that are pending stay in force."""
        raise NotImplementedError

    def record_event(self, device: int, stream: int, event: int) -> None:
        """Streams. Makes an event stand for the work that a stream has now."""
        raise NotImplementedError

    def wait_event(self, device: int, stream: int, event: int) -> None:
        """Streams. Holds a stream's later work back until the work that the event stands for now
        is finished. Does not block."""
        raise NotImplementedError

    def query_event(self, device: int, event: int) -> bool:
        """Streams. Whether an event's work has finished."""
        raise NotImplementedError

    def synchronize_event(self, device: int, event: int) -> None:
        """Streams. Blocks until an event's work has finished."""
        raise NotImplementedError

    def elapsed_time(self, device: int, start: int, end: int) -> float:
        """Timing. The milliseconds between two finished events."""
        raise NotImplementedError

    def create_segment(self, device: int, nbytes: int) -> int:
        """Sharing. Gives away the descriptor of memory that lives while that descriptor, or a
        mapping of it, does in any process."""
        raise NotImplementedError

    def map_segment(self, device: int, descriptor: int, nbytes: int) -> int:
        """Sharing. Maps a whole segment, aligned to 256. The descriptor stays the caller's."""
        raise NotImplementedError

    def unmap_segment(self, device: int, address: int, nbytes: int) -> None:
        """Sharing."""
        raise NotImplementedError

    def lend(self, device: int, address: int, nbytes: int) -> tuple[bytes, int]:
        """Lending. A handle of up to 128 bytes for the whole allocation, and the offset in it."""
        raise NotImplementedError

    def borrow(self, device: int, handle: bytes) -> int:
        """Lending. Maps another process's allocation. The handle is padded with zeroes."""
        raise NotImplementedError

    def give_back(self, device: int, address: int) -> None:
        """Lending. Undoes one `borrow`."""
        raise NotImplementedError

    def pin(self, device: int, address: int, nbytes: int) -> None:
        """Pinning. With it, host memory that is not pinned may be read as early as `copy`."""
        raise NotImplementedError

    def unpin(self, device: int, address: int, nbytes: int) -> None:
        """Pinning."""
        raise NotImplementedError


def implemented(backend: Backend) -> list[str]:
    """The methods that a backend has of its own."""
    return [
        name
        for name, ours in vars(Backend).items()
        if callable(ours) and getattr(getattr(backend, name), "__func__", None) is not ours
    ]
