"""A model's inputs and outputs, as its file describes them and as its config declares them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensorferry._stub.execution import PlainError

FREE = -1

Config = dict[str, Any]

_CONTROL_TYPES = {
    "int32_false_true": "TYPE_INT32",
    "fp32_false_true": "TYPE_FP32",
    "bool_false_true": "TYPE_BOOL",
}
_TYPES = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BF16"} | {
    name: name.upper()
    for name in "bool string int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()
}


def datatype(name: str) -> str:
    """Triton's name for an element type such as `float32`, or the same name if it has none."""
    return f"TYPE_{_TYPES[name]}" if name in _TYPES else name


@dataclass(frozen=True)
class Port:
    name: str
    datatype: str
    # As the model sees it, with the batch dimension. `None` if the file does not tell.
    shape: tuple[int, ...] | None
    is_optional: bool = False
    # Other names by which a config may know it.
    aliases: tuple[str, ...] = ()
    # The server supplies or keeps it: it is a sequence's control or state.
    is_implicit: bool = False

    def __str__(self) -> str:
        return f"{self.datatype} {'of any shape' if self.shape is None else list(self.shape)}"

    def has_name(self, name: str) -> bool:
        return name == self.name or name in self.aliases


def declared(config: Config, side: str) -> list[Port]:
    """All that the model is given (`side` is `input`), or must give (`output`)."""
    batch = (FREE,) if config["max_batch_size"] > 0 else ()
    ports = []
    for it in config[side]:
        shape = (*batch, *(it["reshape"]["shape"] if it.get("reshape") else it["dims"]))
        ports.append(Port(it["name"], it["data_type"], shape, it.get("optional", False)))
    for name, element, dims in _implicit(config, side):
        if all(port.name != name for port in ports):
            ports.append(Port(name, element, (*batch, *dims), is_implicit=True))
    return ports


def _implicit(config: Config, side: str) -> Iterator[tuple[str, str, list[int]]]:
    sequences = config.get("sequence_batching", {})
    for it in sequences.get("control_input", []) if side == "input" else []:
        for control in it["control"]:
            types = (element for key, element in _CONTROL_TYPES.items() if control[key])
            yield it["name"], next(types, control["data_type"]), [1]
    for it in sequences.get("state", []):
        yield it[f"{side}_name"], it["data_type"], it["dims"]


def find(name: str, described: list[Port], side: str) -> Port:
    for port in described:
        if port.has_name(name):
            return port
    known = ", ".join(" or ".join(map(repr, (it.name, *it.aliases))) for it in described)
    raise PlainError(f"the config has the {side} '{name}', but the model's {side}s are {known}")


def match(ports: list[Port], described: list[Port], side: str) -> dict[str, Port]:
    """The file's port for each of the config's, by the config's name. They must agree."""
    matched: dict[str, Port] = {}
    for port in ports:
        actual = find(port.name, described, side)
        if side == "input" and actual in matched.values():
            raise PlainError(f"the config has the input '{actual.name}' under two names")
        if port.datatype != actual.datatype or not _fits(port, actual.shape):
            raise PlainError(
                f"{side} '{port.name}' is {actual} in the model, but {port} in the config, where "
                "-1 is any size and max_batch_size adds a first dimension"
            )
        if port.is_optional and not actual.is_optional:
            raise PlainError(f"input '{port.name}' is optional in the config, but not in the model")
        matched[port.name] = actual
    for actual in described if side == "input" else []:
        if not actual.is_optional and actual not in matched.values():
            raise PlainError(f"the model needs the input '{actual.name}', which the config lacks")
    return matched


def _fits(port: Port, actual: tuple[int, ...] | None) -> bool:
    shape = port.shape or ()
    if actual is None or (actual, shape) == ((), (1,)):
        return True
    # A state's sizes come from its initial_state and from the model, so it may leave them free.
    return len(shape) == len(actual) and all(
        theirs in (ours, FREE) or (port.is_implicit and ours == FREE)
        for ours, theirs in zip(shape, actual, strict=True)
    )
