"""The records that describe arenas, allocators and devices."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Stats:
    """What an arena holds, over all its members, on one device or on all."""

    live_bytes: int
    """Tensor payload that is held or queued."""
    reserved_bytes: int
    """Memory taken from the system: all that is in use, and what is kept warm for reuse."""
    copied_bytes: int
    """Tensor bytes copied so far. A detour through the host counts twice, there."""
    members: int
    """Living processes."""


@dataclass(frozen=True, slots=True)
class MemoryStats:
    """What a device's caching allocator has done in this process."""

    allocated_bytes: int
    """Blocks that tensors have, or that streams may still be using."""
    reserved_bytes: int
    """Those, and the blocks that are cached."""
    peak_allocated_bytes: int
    hits: int
    """Allocations that were served from the cache."""
    misses: int
    """Allocations that were served by the backend."""
    retries: int
    """How often memory ran out and the cache was emptied to try again."""


@dataclass(frozen=True, slots=True)
class DeviceProperties:
    """What there is to know about one device."""

    __module__ = "tensorferry"

    name: str
    uuid: bytes
    """16 bytes: the same in every process that sees the device, and different for each device."""
    total_memory: int
    major: int = 0
    minor: int = 0
    multi_processor_count: int = 0
    segment_granularity: int = 0
    """Segments are multiples of this many bytes. Zero allows any multiple of the host's page."""
    is_software: bool = False
    """Whether the host emulates it. The server uses such a device only when asked to."""
