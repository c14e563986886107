"""Finding, loading and registering backends."""

import os
import threading
from typing import Any

from tensorferry import _native
from tensorferry._devices.backend import Backend, implemented
from tensorferry._devices.interface import DeviceInterface, interface
from tensorferry._errors import DeviceError
from tensorferry._native import Device, DeviceType

failures: dict[str, str] = {}
"""Why installed plug-ins could not be loaded, by name."""

_tried: set[str] = set()
_discovering = threading.RLock()
os.register_at_fork(after_in_child=_discovering._at_fork_reinit)  # type: ignore[attr-defined]


def backends() -> list[str]:
    """Returns the name of every backend, including those that have no device on this machine.

    >>> ferry.backends()[0]
    'cpu'
    """
    discover()
    return _native.registered()


def backend(name: str | Device) -> DeviceInterface:
    """Returns the backend of a device type such as `"cuda"`, or of a device such as `"cuda:1"`.

    An unknown name raises `DeviceError`.

    >>> ferry.backend("cpu").device_count()
    1
    """
    name = str(name)
    return interface(DeviceType(Device(name).type if ":" in name else name))


def load_plugin(path: str | os.PathLike[str]) -> DeviceInterface:
    """Loads the shared library at `path`, registers its backend and returns that.

    The library must have been built against `tensorferry.h`. The call raises `ferry.Error` if the
    file cannot be loaded or is not a plug-in.
    """
    return interface(DeviceType.load(path))


def register_backend(name: str, backend: Backend | type[Backend]) -> DeviceInterface:
    """Registers a backend that is written in Python, for the life of this process, and returns it.

    `name` becomes the type of its devices, as in `"name:0"`. `backend` is a subclass of `Backend`
    or an instance of one, and anything else raises `TypeError`. The call raises `ferry.Error` if
    the name is taken, or if the backend implements only part of a group of methods.
    """
    if isinstance(backend, type) and issubclass(backend, Backend):
        backend = backend()
    if not isinstance(backend, Backend):
        raise TypeError(f"{backend!r} does not derive from tensorferry.Backend")
    return interface(DeviceType.register(name, backend, implemented(backend)))


def resolve(target: str) -> DeviceType:
    """The backend of a name, or of a plug-in's path."""
    if target.endswith(".py"):
        raise DeviceError(
            f"{target} is not a library: install a backend that is written in Python with an "
            "entry point in the group tensorferry.backends, and give that entry's name"
        )
    is_path = os.sep in target or "." in target
    return DeviceType.load(target) if is_path else DeviceType(target)


def discover() -> str:
    """Registers what installed packages announce, and describes the failures."""
    from importlib.metadata import entry_points

    with _discovering:
        for entry in entry_points(group="tensorferry.backends"):
            if entry.name not in _tried and entry.name not in _native.registered():
                _tried.add(entry.name)
                try:
                    _register(entry.name, entry.load())
                except (Exception, SystemExit) as error:
                    failures[entry.name] = f"{type(error).__name__}: {error}"
        return "".join(f"; the plug-in {name} failed ({why})" for name, why in failures.items())


def _register(name: str, found: Any) -> None:
    if callable(found):
        found = found()
    if isinstance(found, Backend):
        register_backend(name, found)
    elif (actual := load_plugin(found).name) != name:
        raise DeviceError(f"it calls itself {actual}")
