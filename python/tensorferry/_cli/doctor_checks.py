"""The checks of `tensorferry doctor`. Run as a program, this prints one check's findings."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import json
import os
import platform
import queue
import re
import resource
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import tensorferry as ferry
from tensorferry._devices import registry
from tensorferry._mp.memfd import memory_file

# The libraries that matter to a report, with the oldest version that works where there is one.
_LIBRARIES = {
    "numpy": (1, 26),
    "torch": (2, 4),
    "cupy": (13,),
    "onnxruntime": (),
    "tensorflow": (),
    "ray": (),
}

_ELEMENTS = 1 << 16
_SMALLEST_USEFUL_ARENA = 32 << 20
_RAISE_THE_LIMIT = (
    "Raise the container's memory limit, `ulimit -v` or `ulimit -f`, or set "
    "TENSORFERRY_ARENA_LIMIT to a size that the machine can give, such as 1GiB."
)
_REPORT_IT = "Please report this, with all that this command has printed."
_CHECK_THE_DRIVER = (
    "Check the device's driver. `tensorferry check-plugin NAME` tests a backend in detail."
)


class Finding(NamedTuple):
    name: str
    # "ok", "absent" or "failed".
    status: str
    detail: str
    # What to do about a failure.
    advice: str | None = None


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def _versions() -> Iterator[Finding]:
    yield Finding("tensorferry", "ok", f"{ferry.__version__} in {Path(ferry.__file__).parent}")
    yield Finding("python", "ok", f"{platform.python_version()} at {sys.executable}")
    yield Finding("system", "ok", f"{platform.platform()}, {len(os.sched_getaffinity(0))} CPUs")
    # Reversed, so that the first on the path wins.
    found = reversed(list(importlib.metadata.distributions()))
    installed = {str(it.name).lower(): it.version for it in found}
    for name, oldest in _LIBRARIES.items():
        # CuPy and others have one distribution for each kind of machine.
        pattern = re.compile(rf"{name}([-_](cpu|gpu|cuda\w+))?")
        version = next((installed[it] for it in installed if pattern.fullmatch(it)), None)
        if version is None:
            yield Finding(name, "absent", "not installed")
        elif tuple(map(int, re.findall(r"\d+", version))) < oldest:
            advice = f"Upgrade {name} to {'.'.join(map(str, oldest))} or later."
            yield Finding(name, "failed", f"{version} is too old", advice)
        else:
            yield Finding(name, "ok", version)


def _import(name: str) -> Iterator[Finding]:
    if importlib.util.find_spec(name):
        yield Finding(f"import {name}", "ok", f"from {importlib.import_module(name).__file__}")


def _cgroup_limits() -> Iterator[tuple[int, str]]:
    """Those of this process's group and of the groups above it, in either version of cgroups."""
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root = Path("/sys/fs/cgroup", "memory" if controllers else "")
        names = ["memory.limit_in_bytes"] if controllers else ["memory.max", "memory.high"]
        own = PurePosixPath(group.lstrip("/"))
        for folder in (own, *own.parents):
            for name in names:
                # Version 1 writes "no limit" as a huge number.
                if (text := _read(root / folder / name)).isdigit() and int(text) < 1 << 60:
                    yield int(text), name


def _limits() -> Iterator[Finding]:
    kib = dict(re.findall(r"(\w+): +(\d+) kB", _read("/proc/meminfo")))
    total, free = (
        _size(int(kib[it]) << 10) if it in kib else "unknown" for it in ("MemTotal", "MemAvailable")
    )
    overcommit = _read("/proc/sys/vm/overcommit_memory") or "unknown"
    yield Finding("memory", "ok", f"{total}, {free} available, overcommit mode {overcommit}")
    least = min(_cgroup_limits(), default=None)
    yield Finding(
        "cgroup", "ok", f"{least[1]} is {_size(least[0])}" if least else "no memory limit"
    )
    kinds = {"-n": "NOFILE", "-v": "AS", "-d": "DATA", "-f": "FSIZE"}
    limits = []
    for flag, kind in kinds.items():
        soft, _ = resource.getrlimit(getattr(resource, f"RLIMIT_{kind}"))
        shown = soft if kind == "NOFILE" else _size(soft)
        limits.append(f"{flag} {'unlimited' if soft == resource.RLIM_INFINITY else shown}")
    yield Finding("ulimit", "ok", ", ".join(limits))
    with contextlib.suppress(OSError):
        free = _size(shutil.disk_usage("/dev/shm").free)
        yield Finding("/dev/shm", "ok", f"{free} free, which arenas do not need")


def _proc() -> Iterator[Finding]:
    with memory_file("tensorferry-doctor") as file:
        os.close(os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDWR))
    has_pagemap = os.access("/proc/self/pagemap", os.R_OK)
    without = "" if has_pagemap else ", but with no pagemap, forwarding an array is slower"
    yield Finding("/proc", "ok", f"a descriptor can be reopened{without}")


def _arena() -> Iterator[Finding]:
    limit = ferry.default_arena().limit
    if limit < _SMALLEST_USEFUL_ARENA:
        yield Finding("arena", "failed", f"the limit is only {_size(limit)}", _RAISE_THE_LIMIT)
        return
    ferry.empty(_ELEMENTS).numpy()[:] = 1
    yield Finding("arena", "ok", f"the default arena's limit is {_size(limit)}")


def _named_arena() -> Iterator[Finding]:
    ferry.Arena.open(f"doctor-{uuid.uuid4().hex}", linger=0)
    yield Finding("named arena", "ok", "a name can be taken")


def _answer(requests: ferry.Queue[Any], replies: ferry.Queue[Any]) -> None:
    """Adds 1 to a tensor where it lies."""
    try:
        tensor = requests.get()
        tensor.copy_(tensor.to("cpu").numpy() + 1)
        replies.put(tensor)
    except Exception as error:
        replies.put(RuntimeError(f"in the child: {error}"))


def _hand_off(method: str, tensor: ferry.Tensor) -> None:
    import numpy as np

    context = ferry.get_context(method)
    requests, replies = context.Queue(), context.Queue()
    pattern = np.arange(_ELEMENTS, dtype=np.float32)
    requests.put(tensor.copy_(pattern))
    child = context.Process(target=_answer, args=(requests, replies), daemon=True)
    child.start()
    child.join()
    try:
        reply = replies.get_nowait()
    except queue.Empty:
        raise RuntimeError(f"the child ended with code {child.exitcode}") from None
    if isinstance(reply, Exception):
        raise reply
    if not np.array_equal(reply.to("cpu").numpy(), pattern + 1):
        raise RuntimeError("the tensor came back with wrong values")


def _start_method(method: str) -> Iterator[Finding]:
    _hand_off(method, tensor := ferry.empty(_ELEMENTS))
    if tensor.numpy()[0] != 1:
        raise RuntimeError("the child wrote to a copy")
    yield Finding(method, "ok", "a child wrote to a shared tensor")


def _devices() -> Iterator[Finding]:
    for name in registry.backends():
        backend = registry.backend(name)
        if reason := backend.unavailable_reason():
            yield Finding(name, "absent", reason)
            continue
        for index in range(0 if name == "cpu" else backend.device_count()):
            device = f"{name}:{index}"
            try:
                properties = backend.get_device_properties(index)
                _hand_off("spawn", backend.empty(_ELEMENTS, "float32", index))
            except Exception as error:
                yield Finding(device, "failed", str(error), _CHECK_THE_DRIVER)
            else:
                what = f"{properties.name}, {_size(properties.total_memory)}"
                yield Finding(device, "ok", f"{what}: a tensor went to a child and back")
    for name, why in registry.failures.items():
        advice = "Reinstall or remove the package that has this plug-in."
        yield Finding(name, "failed", f"the plug-in failed to load: {why}", advice)


class Check(NamedTuple):
    run: Callable[[], Iterator[Finding]]
    # For when it raises, crashes or hangs.
    advice: str


CHECK_PROCESSES = (
    "Mend any failure above first. Otherwise check `ulimit -u`, `ulimit -n`, the container's limit "
    "on processes, and that the temporary folder is writable."
)

CHECKS = {
    "versions": Check(_versions, "Reinstall the package whose metadata is damaged."),
    **{
        f"import {name}": Check(functools.partial(_import, name), f"Reinstall {name}.")
        for name in ("torch", "cupy")
    },
    "limits": Check(_limits, _REPORT_IT),
    "/proc": Check(_proc, "Mount /proc for this PID namespace, and allow memfd_create."),
    "arena": Check(_arena, f"Mend any failure above first. {_RAISE_THE_LIMIT}"),
    "named arena": Check(_named_arena, "Mend any failure above, and allow Unix sockets."),
    **{
        method: Check(functools.partial(_start_method, method), CHECK_PROCESSES)
        for method in ("fork", "spawn", "forkserver")
    },
    "devices": Check(_devices, _CHECK_THE_DRIVER),
}


def _print_findings(name: str) -> None:
    try:
        for finding in CHECKS[name].run():
            print(json.dumps(finding), flush=True)
    except Exception as error:
        detail = f"{type(error).__name__}: {error}"
        print(json.dumps(Finding(name, "failed", detail, CHECKS[name].advice)))


if __name__ == "__main__":
    _print_findings(sys.argv[1])
