"""Hands tensors between processes with no copy, and survives any of them being killed.

| Layer | Job |
|---|---|
| `_errors`, `_stats` | Exceptions and plain records |
| `_native` | The Rust extension, which has `Arena`, `Queue`, `Tensor` and `Future` |
| `_interop/`, `_devices/`, `_aio/` | NumPy, torch and CuPy; device backends; waiting |
| `_mp/` | `multiprocessing`'s pickles, queues and pools, and `Executor` |
| `_hooks`, `_server/` | All that the extension calls back; `Server` and its options |
| `torch/` | The loader, and what else needs torch |
| `_install` | Putting those in place of other libraries' own |
| `__init__` | The public names |
| `_stub/`, `ray/`, `_cli/` | A served model's process; Ray; the command |
| `__main__` | `python -m tensorferry` |

A layer imports only from the rows above it.

>>> import numpy as np, tensorferry as ferry
>>> queue = ferry.Queue()                 # pass it to a multiprocessing.Process
>>> queue.put({"frame": np.zeros((2, 3))})
>>> queue.get()["frame"].shape
(2, 3)
"""

import importlib as _importlib
import typing as _typing

from tensorferry import _native
from tensorferry._aio.futures import collect_all, wait_all
from tensorferry._devices.backend import Backend
from tensorferry._devices.registry import backend, backends, load_plugin, register_backend
from tensorferry._errors import (
    ArenaFullError,
    CopyRequiredError,
    DeviceError,
    Error,
    PeerDiedError,
)
from tensorferry._interop import torch_sharing as _torch_sharing
from tensorferry._mp.context import get_context
from tensorferry._mp.context import register_start_methods as _register_start_methods
from tensorferry._native import (
    Arena,
    Device,
    Event,
    Future,
    Queue,
    Stream,
    Subscription,
    Tensor,
    Topic,
    __version__,
    default_arena,
    device_of,
    empty,
    from_blob,
    from_dlpack,
    lend,
    share,
)
from tensorferry._stats import DeviceProperties

if _typing.TYPE_CHECKING:
    from tensorferry._install import install
    from tensorferry._mp.executor import Executor
    from tensorferry._mp.pipe import Pipe
    from tensorferry._mp.wait import wait
    from tensorferry._server.server import Server

__all__ = [
    "Arena",
    "ArenaFullError",
    "Backend",
    "CopyRequiredError",
    "Device",
    "DeviceError",
    "DeviceProperties",
    "Error",
    "Event",
    "Executor",
    "Future",
    "PeerDiedError",
    "Pipe",
    "Queue",
    "Server",
    "Stream",
    "Subscription",
    "Tensor",
    "Topic",
    "__version__",
    "backend",
    "backends",
    "collect_all",
    "default_arena",
    "device_of",
    "empty",
    "from_blob",
    "from_dlpack",
    "get_context",
    "install",
    "lend",
    "load_plugin",
    "register_backend",
    "share",
    "wait",
    "wait_all",
]

# Names that are imported on first use, each with its module, so that this import stays light.
_LAZY: dict[str, str] = {
    "Executor": "tensorferry._mp.executor",
    "Pipe": "tensorferry._mp.pipe",
    "Server": "tensorferry._server.server",
    "install": "tensorferry._install",
    "wait": "tensorferry._mp.wait",
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(_importlib.import_module(_LAZY[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})


_native.initialize()
_torch_sharing.install()
_register_start_methods()
