"""Everything that the native module looks up by name."""

from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from pickle import loads
from queue import Empty, Full
from typing import Any

from tensorferry._aio.futures import awaiting, parts_of
from tensorferry._aio.get_future import GetFuture
from tensorferry._devices.registry import discover
from tensorferry._errors import *
from tensorferry._interop.numpy_parts import array_parts, dtype_name, extension_dtype
from tensorferry._interop.pickling import PLACEHOLDER, attached, dumps, refuse_pickled_copy
from tensorferry._interop.records import REDUCER_TABLES, describe_record, find_class, rebuild_record
from tensorferry._interop.streams import (
    all_torch_streams,
    cuda_stream,
    current_streams,
    enter_torch_device,
    has_cupy,
    is_called_by_torch,
    record_torch_streams,
    set_torch_device,
    switch_streams,
    torch_device,
    torch_has_devices,
)
from tensorferry._interop.torch_parts import (
    move_to_storage,
    shared_parts,
    torch_exportable,
    torch_parts,
)
from tensorferry._mp.exit import note_fence, note_loan
from tensorferry._mp.keeper import keeper_command
from tensorferry._mp.reduction import reduce_arena, reduce_queue
from tensorferry._native import Queue, restore_channel, tensor_from_bytes
from tensorferry._stats import DeviceProperties, MemoryStats, Stats


def connection(fd: int, incoming: Queue[Any], outgoing: Queue[Any]) -> object:
    # Most programs never need `multiprocessing.connection`, which is slow to import.
    from tensorferry._mp.pipe import Connection

    return Connection(fd, incoming, outgoing)
