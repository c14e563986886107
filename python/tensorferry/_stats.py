"""The records that describe arenas, allocators and devices."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Stats:
    """What an arena holds, over all its members, on one device or on all."""

    live_bytes: int
    """The bytes of the tensors that are held or queued."""
    reserved_bytes: int
    """The bytes taken from the system, which are in use or kept warm for reuse."""
    copied_bytes: int
    """The tensor bytes copied so far. A copy by way of the host counts twice on the host."""
    members: int
    """The number of living processes that use the arena."""


@dataclass(frozen=True, slots=True)
class MemoryStats:
    """What a device's caching allocator has done in this process."""

    allocated_bytes: int
    """The bytes that tensors have, or that streams may still be using."""
    reserved_bytes: int
    """The allocated bytes plus those that are cached for reuse."""
    peak_allocated_bytes: int
    """The highest value that `allocated_bytes` has had."""
    hits: int
    """The number of allocations that were served from the cache."""
    misses: int
    """The number of allocations that were served by the backend."""
    retries: int
    """How often memory ran out and the cache was emptied to try again."""


@dataclass(frozen=True, slots=True)
class DeviceProperties:
    """The name, identity and sizes of one device."""

    __module__ = "tensorferry"

    name: str
    """The name of the product, for people to read."""
    uuid: bytes
    """16 bytes that are the same in every process, and different for each device."""
    total_memory: int
    """The size of its memory in bytes."""
    major: int = 0
    """The major part of its compute capability, or zero if it has none."""
    minor: int = 0
    """The minor part of its compute capability."""
    multi_processor_count: int = 0
    """The number of its multiprocessors, or zero if that is unknown."""
    segment_granularity: int = 0
    """Segments are multiples of this many bytes. Zero allows any multiple of the host's page."""
    is_software: bool = False
    """Whether the host emulates it. The server uses such a device only when asked to."""
