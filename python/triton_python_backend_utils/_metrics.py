"""A model's own metrics. The server keeps their values, so all instances add to the same ones."""

import itertools
import json
import math
import os
import re
import struct
import weakref
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import SupportsFloat

from . import _host
from ._errors import TritonModelException, member, text

_numbers = itertools.count()
# With no server to compare them.
_families: "weakref.WeakSet[MetricFamily]" = weakref.WeakSet()


class MetricKind(IntEnum):
    COUNTER = 0
    GAUGE = 1
    HISTOGRAM = 2


def _bits(value: float) -> int:
    """JSON has no infinity."""
    return int.from_bytes(struct.pack(">d", value), "big")


def _tell(**update: object) -> None:
    """It does not wait, but the server gets it before any response that is sent later."""
    if _host.link is not None:
        _host.link.tell(json.dumps({"metric": update}))


def _release(number: int, owner: int) -> None:
    if os.getpid() == owner:
        _tell(release=number)


def _hold(holder: object, what: str, action: str, *description: object) -> int:
    """Has the server keep a family or a series while `holder` lives, and returns its number."""
    number = next(_numbers)
    if _host.link is not None:
        _host.ask(what, {"metric": {action: [number, *description]}})
        weakref.finalize(holder, _release, number, os.getpid()).atexit = False
    return number


class MetricFamily:
    """The metrics of one name on the server's `/metrics` page, told apart by their labels.

    `kind` is `COUNTER`, which only rises, `GAUGE`, which you can also set, or `HISTOGRAM`.
    Families of one name must be of one kind, and have the first one's description.
    """

    COUNTER = MetricKind.COUNTER
    GAUGE = MetricKind.GAUGE
    HISTOGRAM = MetricKind.HISTOGRAM

    def __init__(self, name: str, description: str, kind: int) -> None:
        self._name, description = text(name, "name"), text(description, "description")
        self._kind = member(kind, MetricKind, "kind")
        if not re.fullmatch(r"(?!__)[a-zA-Z_:][a-zA-Z0-9_:]*", self._name):
            raise TritonModelException(f"Invalid metric name {name!r}: use letters, digits, _ or :")
        _hold(self, "MetricFamily()", "declare", self._name, description, self._kind.name)
        if _host.link is None:
            if any(it._name == self._name and it._kind != self._kind for it in _families):
                raise TritonModelException(
                    f"Family name already exists with different type: '{self._name}'"
                )
            _families.add(self)

    def Metric(
        self,
        labels: Mapping[str, str] | None = None,
        buckets: Iterable[SupportsFloat] | None = None,
    ) -> "Metric":
        """The metric with these labels. A histogram needs the upper bounds of its `buckets`."""
        is_histogram = self._kind is MetricKind.HISTOGRAM
        if is_histogram != (buckets is not None):
            cause = "Missing required buckets" if is_histogram else "Unexpected buckets found"
            raise TritonModelException(f"Failed to create metric. {cause}.")
        bounds = [] if buckets is None else [float(bound) for bound in buckets]
        # Every histogram has that bucket.
        bounds = bounds[:-1] if bounds[-1:] == [math.inf] else bounds
        if not all(low < high for low, high in itertools.pairwise([*bounds, math.inf])):
            raise TritonModelException(f"Bucket Boundaries must be strictly sorted: {bounds}")
        labels = dict(labels or {})
        for key, value in labels.items():
            is_name = isinstance(key, str) and re.fullmatch(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*", key)
            if not is_name or (is_histogram and key == "le"):
                raise TritonModelException(f"Invalid label name {key!r}")
            if not isinstance(value, str):
                raise TritonModelException(f"the label {key} is {value!r}, a non-string")
        definition = {
            "name": self._name,
            # To Prometheus, an empty label is no label.
            "labels": {key: value for key, value in labels.items() if value},
            "bounds": [_bits(bound) for bound in bounds],
        }
        return Metric(self._kind, definition)


class Metric:
    """One series, from `MetricFamily.Metric`. It is on the page while any worker keeps it.

    With no server, a counter or a gauge keeps its own value, for a test to read.
    """

    def __init__(self, kind: MetricKind, definition: Mapping[str, object]) -> None:
        self._kind, self._value = kind, 0.0
        self._number = _hold(self, "Metric()", "hold", definition)

    def _require(self, action: str, *kinds: MetricKind) -> None:
        if self._kind not in kinds:
            raise TritonModelException(
                f"TRITONSERVER_METRIC_KIND_{self._kind.name} does not support {action}"
            )

    def increment(self, value: SupportsFloat, /) -> None:
        """Adds to a counter or a gauge."""
        self._require("Increment", MetricKind.COUNTER, MetricKind.GAUGE)
        value = float(value)
        if self._kind is MetricKind.COUNTER and not value >= 0:
            raise TritonModelException(
                "TRITONSERVER_METRIC_KIND_COUNTER can only be incremented monotonically by "
                f"non-negative values, not by {value}"
            )
        self._value += value
        _tell(add=[self._number, _bits(value)])

    def set(self, value: SupportsFloat, /) -> None:
        """Sets a gauge."""
        self._require("Set", MetricKind.GAUGE)
        self._value = float(value)
        _tell(set=[self._number, _bits(self._value)])

    def observe(self, value: SupportsFloat, /) -> None:
        """Counts a value in a histogram."""
        self._require("Observe", MetricKind.HISTOGRAM)
        _tell(add=[self._number, _bits(float(value))])

    def value(self) -> float:
        """The value of a counter or a gauge, with what other instances have added."""
        self._require("Value", MetricKind.COUNTER, MetricKind.GAUGE)
        if _host.link is None:
            return self._value
        bits = _host.ask("value()", {"metric": {"read": self._number}})
        return float(struct.unpack(">d", bits.to_bytes(8, "big"))[0])
