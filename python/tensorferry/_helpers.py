"""Everything that the native module looks up by name."""

from pickle import loads
from queue import Empty, Full

from tensorferry._backend import DeviceProperties
from tensorferry._errors import (
    ArenaFullError,
    BacklogError,
    CopyRequiredError,
    DeniedError,
    DeviceError,
    Error,
    InvalidError,
    MissingArenaError,
    MissingKeyError,
    OutOfMemoryError,
    PeerDiedError,
    SystemCallError,
    TimedOutError,
    log_failure,
)
from tensorferry._exit import note_fence, note_loan
from tensorferry._frameworks import (
    all_torch_streams,
    cuda_stream,
    current_streams,
    is_called_by_torch,
    record_torch_streams,
    torch_has_devices,
)
from tensorferry._futures import awaiting, parts_of
from tensorferry._linger import keeper_command
from tensorferry._native import tensor_from_bytes
from tensorferry._numpy_parts import array_parts, dtype_name, extension_dtype
from tensorferry._pickling import PLACEHOLDER, attached, dumps, refuse_pickled_copy
from tensorferry._receipts import Receipt
from tensorferry._reduction import reduce_arena, reduce_queue
from tensorferry._registry import discover
from tensorferry._stats import MemoryStats, Stats
from tensorferry._torch_parts import move_to_storage, shared_parts, torch_exportable, torch_parts
