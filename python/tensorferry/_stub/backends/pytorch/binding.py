"""Which argument of `forward` each input is, and which of its results each output."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tensorferry._stub.backends.ports import Port
from tensorferry._stub.execution import PlainError

# Stands for the default of an argument that has none.
REQUIRED = object()


def _number(name: str) -> int | None:
    found = re.search(r"__(\d+)$", name)
    return int(found[1]) if found else None


def positions(ports: list[Port], names: Sequence[str], side: str) -> dict[str, int]:
    """Binds by name, or else by the number in `anything__N`, or else by the config's order."""
    by_name = {it.name: names.index(it.name) for it in ports if it.name in names}
    by_number = {it.name: number for it in ports if (number := _number(it.name)) is not None}
    by_order = {it.name: index for index, it in enumerate(ports)}
    if len(by_name) == len(ports):
        return by_name
    # A sequence's controls and states have no order, and need not be named like the others.
    suggested = by_number | by_name
    listed = {it.name for it in ports if not it.is_implicit}
    rule = next(it for it in (by_name, by_number, by_order) if listed <= it.keys())
    chosen = {name: (rule if name in listed else by_order | suggested)[name] for name in by_order}
    # A name must not end up at another place than the one that it suggests.
    doubtful = [name for name, place in suggested.items() if chosen[name] != place]
    if len(ports) > 1:
        doubtful += [name for name in chosen if name not in listed and name not in suggested]
    if side == "input":
        doubtful += [
            name for name, place in chosen.items() if list(chosen.values()).count(place) > 1
        ]
    if doubtful:
        own = f" as the model does ({', '.join(names)}), or" if names else ""
        raise PlainError(
            f"{side} '{doubtful[0]}' could be bound to the wrong place; name all {side}s{own} with "
            f"their positions, as in {side.upper()}__0"
        )
    return chosen


class Arguments:
    """Turns inputs into the positional arguments of a `forward`."""

    def __init__(
        self, ports: list[Port], defaults: dict[str, Any], takes_more: bool = False
    ) -> None:
        """`defaults` has each argument's default, or `REQUIRED`. `takes_more` is for `*args`."""
        names, self._defaults = list(defaults), list(defaults.values())
        self._positions = positions(ports, names, "input")
        last = max(self._positions.values())
        if last >= len(names) and not takes_more:
            raise PlainError(
                f"the config has an input at position {last}, but forward takes only "
                f"({', '.join(names)})"
            )
        self._defaults += [REQUIRED] * (last + 1 - len(names))
        given = {self._positions[it.name] for it in ports if not it.is_optional}
        for place, default in enumerate(self._defaults):
            if default is REQUIRED and place not in given:
                name = names[place] if place < len(names) else place
                raise PlainError(
                    f"forward needs the argument '{name}', which no required input gives"
                )

    def __call__(self, inputs: dict[str, Any]) -> list[Any]:
        arguments = self._defaults.copy()
        for name, value in inputs.items():
            arguments[self._positions[name]] = value
        return arguments


class Results:
    """Picks outputs from what a `forward` returns: a tensor, a tuple, a list or a dict."""

    def __init__(self, ports: list[Port]) -> None:
        self._ports = ports
        self._positions: dict[tuple[str, ...], dict[str, int]] = {}

    def __call__(self, result: Any, outputs: list[str]) -> list[Any]:
        names = tuple(result) if isinstance(result, Mapping) else getattr(result, "_fields", ())
        if isinstance(result, Mapping):
            result = list(result.values())
        elif not isinstance(result, tuple | list) or (
            result and isinstance(result[0], str) and isinstance(result, list)
        ):
            result = [result]
        if names not in self._positions:
            self._positions[names] = positions(self._ports, names, "output")
        places = [self._positions[names][name] for name in outputs]
        if max(places) >= len(result):
            raise PlainError(
                f"the config has an output at position {max(places)}, but the model returns "
                f"only {len(result)}"
            )
        return [result[place] for place in places]
