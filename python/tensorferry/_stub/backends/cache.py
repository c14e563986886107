"""Work that only the first worker of a version does, for all the others and for restarts."""

import fcntl
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tensorferry._stub import setup
from triton_python_backend_utils import Logger

T = TypeVar("T")

# Below this, a copy of the weights in each worker costs less than sharing them.
MIN_SHARED_BYTES = 1 << 20


def once(name: str, work: Callable[[Path], object]) -> Path | None:
    """The folder that `work` has filled, in this process or another. `None` if the server has no
    room for one, and then `work` does not run."""
    if (cache := setup.current.cache_folder) is None:
        return None
    done, partial = Path(cache, name), Path(cache, f"{name}.partial")
    # A cleaner of temporary files may have been here.
    done.parent.mkdir(0o700, exist_ok=True)
    with Path(cache, f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                work(partial)
                partial.rename(done)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return done


def check_once(name: str, check: Callable[[], object]) -> None:
    """Runs a check, unless it has passed in another worker."""
    if once(name, lambda _: check()) is None:
        check()


def load_shared(
    write: Callable[[Path], object], read: Callable[[Path], T], load_private: Callable[[], T]
) -> T:
    """A model whose weights are mapped from files that `write` makes once and `read` opens. If it
    is small, or that fails, the model has weights of its own."""
    files = Path(setup.current.version_folder).rglob("*")
    if sum(it.stat().st_size for it in files if it.is_file()) < MIN_SHARED_BYTES:
        return load_private()
    try:
        if folder := once("weights", write):
            return read(folder)
        cause = "TMPDIR is not writable"
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
    # First, since a fault of the model's own file is for this to report.
    model = load_private()
    Logger.log_warn(f"this instance has a copy of the weights of its own: {cause}")
    return model
