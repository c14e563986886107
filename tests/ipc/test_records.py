"""Dataclasses, named tuples and ordered dicts arrive as pickle would make them."""

import collections
import copyreg
import dataclasses
import pickle
import sys
import typing

import numpy as np
import pytest

import tensorferry as ferry


@dataclasses.dataclass
class Plain:
    value: object
    built: typing.ClassVar[int] = 0

    def __post_init__(self):
        Plain.built += 1

    @dataclasses.dataclass(frozen=True)
    class Nested:
        value: object


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


@dataclasses.dataclass
class Both(Slotted):
    other: object = 2


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenSlotted:
    value: object


@dataclasses.dataclass
class WithState:
    value: object

    def __getstate__(self):
        return {"value": "from the hook"}


@dataclasses.dataclass
class AlsoAList(list):
    value: object


class Step(typing.NamedTuple):
    value: object
    reward: float = 1.0


class HasFields(tuple):
    __slots__ = ()
    _fields = ("first", "second")


class Doubling(tuple):
    __slots__ = ()
    _fields = ("first", "second")

    def __new__(cls, first, second):
        return super().__new__(cls, (2 * first, second))

    def __getnewargs__(self):
        return self[0] // 2, self[1]


def ordered(value):
    (made := collections.OrderedDict(value=value, other=2)).move_to_end("value")
    made._metadata = {"version": 1}
    return made


def also_a_list(value):
    (made := AlsoAList(value)).append(1)
    return made


FAST = [Plain, Plain.Nested, Slotted, Both, Step, ordered]


@pytest.mark.parametrize("make", [*FAST, FrozenSlotted, WithState, also_a_list])
def test_it_arrives_as_pickle_makes_it(ferried, make):
    message = [make(1), make([make("text")]), {Plain.Nested(1): make(None)}]
    built, arrived = Plain.built, ferried(message)
    assert Plain.built == built
    for ours, theirs in zip(arrived, pickle.loads(pickle.dumps(message)), strict=True):
        assert (type(ours), repr(ours)) == (type(theirs), repr(theirs))
        assert ours.__reduce_ex__(2)[2] == theirs.__reduce_ex__(2)[2]
    assert not isinstance(message[0], list) or list(arrived[0]) == [1]


@pytest.mark.parametrize("make", FAST)
def test_it_needs_no_pickler(ferried, monkeypatch, make):
    monkeypatch.setattr("tensorferry._interop.pickling._Pickler", None)
    assert repr(ferried(make(np.arange(3)))) == repr(make(np.arange(3)))


def test_an_object_that_is_there_twice_or_in_itself_stays_one(ferried):
    first, second = ferried([record := Plain(1), record])
    assert first is second
    record.value = [record]
    assert (arrived := ferried(record)).value[0] is arrived


def test_a_reducer_that_is_registered_later_counts(ferried, monkeypatch):
    assert ferried(Plain(1)) == Plain(1)
    monkeypatch.setitem(copyreg.dispatch_table, Plain, lambda it: (str, (it.value,)))
    assert ferried(Plain(1)) == "1"


@pytest.mark.parametrize("record", [HasFields((1, 2)), Doubling(1, 2)])
def test_a_tuple_that_only_looks_named_arrives_unchanged(ferried, record):
    assert (type(arrived := ferried(record)), arrived) == (type(record), record)


@pytest.mark.parametrize(
    ("name", "hook"),
    [
        ("__getstate__", lambda it: {"value": 2}),
        ("__setstate__", lambda it, state: vars(it).update(value=2)),
    ],
)
def test_a_hook_that_is_added_later_counts(ferried, monkeypatch, name, hook):
    assert ferried(Plain(1)) == Plain(1)
    monkeypatch.setattr(Plain, name, hook, raising=False)
    assert ferried(Plain(1)) == Plain(2)


@pytest.mark.parametrize("name", ["__getnewargs__", "__getnewargs_ex__"])
def test_a_hook_for_new_that_is_added_later_is_called(ferried, monkeypatch, name):
    assert ferried(Plain(1)) == Plain(1)
    monkeypatch.setattr(Plain, name, lambda it: 1 / 0, raising=False)
    with pytest.raises(ZeroDivisionError):
        ferried(Plain(1))


Pair = collections.namedtuple("Pair", "left right")


def test_a_named_tuple_arrives_although_its_receivers_class_has_a_hook(q, monkeypatch):
    q.put(Pair(1, 2))
    monkeypatch.setattr(Pair, "__setstate__", lambda it, state: 1 / 0, raising=False)
    assert q.get_nowait() == Pair(1, 2)


def test_a_class_that_cannot_be_found_gives_pickles_error(q, monkeypatch):
    local = dataclasses.make_dataclass("Local", ["value"])
    with pytest.raises(pickle.PicklingError):
        q.put(local(1))
    q.put(Plain.Nested(1))
    monkeypatch.delattr(sys.modules[__name__], "Plain")
    with pytest.raises(AttributeError, match="Nested"):
        q.get_nowait()


def test_a_receiver_imports_the_class(q, tmp_path, monkeypatch):
    source = (
        "import dataclasses\nclass Outer:\n @dataclasses.dataclass\n class Inner:\n  value: int"
    )
    (tmp_path / "late_records.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    q.put(__import__("late_records").Outer.Inner(ferry.share(np.ones(1), q.arena)))
    del sys.modules["late_records"]
    assert type(q.get_nowait()) is sys.modules.pop("late_records").Outer.Inner
