"""`tensorferry devices`."""

import dataclasses
import json
import uuid
from typing import Any

from tensorferry._devices import registry
from tensorferry._errors import DeviceError


def _describe(name: str) -> dict[str, Any]:
    backend = registry.backend(name)
    devices, reason = [], backend.unavailable_reason()
    try:
        for index in range(backend.device_count()):
            properties = backend.get_device_properties(index)
            identity = {"index": index, "uuid": str(uuid.UUID(bytes=properties.uuid))}
            devices.append(dataclasses.asdict(properties) | identity)
    except DeviceError as error:
        reason = str(error)
    return _entry(name, reason, sorted(backend.abilities), devices)


def _entry(name: str, reason: str | None, abilities: list[str], devices: Any) -> dict[str, Any]:
    return {
        "name": name,
        "available": reason is None,
        "reason": reason,
        "abilities": abilities,
        "devices": devices,
    }


def list_devices(as_json: bool) -> int:
    entries = [_describe(name) for name in registry.backends()]
    for name, why in registry.failures.items():
        entries.append(_entry(name, f"the plug-in failed to load: {why}", [], []))
    if as_json:
        print(json.dumps({"backends": entries}, indent=2))
        return 0
    for entry in entries:
        print(f"{entry['name']}: {entry['reason'] or ', '.join(entry['abilities']) or 'copies'}")
        for device in entry["devices"]:
            name, memory = f"{entry['name']}:{device['index']}", device["total_memory"] / 2**30
            print(f"  {name}  {device['name']}  {memory:.1f} GiB  {device['uuid']}")
    return 0
