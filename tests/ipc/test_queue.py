"""The queue's methods and exceptions, and what it carries besides tensors."""

import collections
import dataclasses
import multiprocessing
import pickle
import queue
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import eventually

import tensorferry as ferry

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Batch:
    name: str
    images: object


class Unwelcome:
    def __reduce__(self):
        return int, ("not a number",)


def test_it_has_the_methods_of_the_standard_queue():
    standard = {name for name in dir(multiprocessing.Queue()) if not name.startswith("_")}
    assert standard <= set(dir(ferry.Queue))


def test_a_bounded_queue_fills_and_empties(arena):
    q = ferry.Queue(2, arena)
    assert (q.empty(), q.full(), q.qsize()) == (True, False, 0)
    q.put(1)
    q.put_nowait(2)
    assert (q.empty(), q.full(), q.qsize()) == (False, True, 2)
    for refused in (lambda: q.put_nowait(3), lambda: q.put(3, False), lambda: q.put(3, True, 0.01)):
        with pytest.raises(queue.Full):
            refused()
    assert [q.get(), q.get_nowait()] == [1, 2]
    for refused in (q.get_nowait, lambda: q.get(0, 100), lambda: q.get(timeout=-1)):
        with pytest.raises(queue.Empty):
            refused()


def test_a_timeout_is_waited_out(q):
    started = time.monotonic()
    with pytest.raises(queue.Empty):
        q.get(timeout=0.25)
    assert time.monotonic() - started >= 0.25


def test_odd_timeouts(q):
    q.put(1, timeout=float("inf"))
    assert q.get(timeout=1e300) == 1
    with pytest.raises(ValueError, match="timeout"):
        q.get(timeout=float("nan"))


plain_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.binary()
    | st.text(st.characters()),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(st.text() | st.integers(), inner)
    ),
)


@settings(derandomize=True, database=None, deadline=None)
@given(plain_values)
def test_plain_values_arrive_as_they_were(value):
    assert repr(ferry.share(value)) == repr(value)


@pytest.mark.parametrize(
    "message",
    [
        Point(1, 2),
        collections.OrderedDict(a=1),
        {1, 2},
        bytearray(b"x"),
        1j,
        2**64,
        "\ud800",
        range(3),
    ],
    ids=ascii,
)
def test_other_types_keep_their_type(ferried, message):
    received = ferried([message])[0]
    assert (type(received), received) == (type(message), message)


def test_tensors_are_found_in_any_object(ferried, arena):
    shared = ferry.share(np.arange(3), arena)
    batch, error = ferried((Batch("b", {"x": [shared]}), KeyError("k", shared)), copy=False)
    shared[0] = 9
    assert batch.images["x"][0][0] == error.args[1][0] == 9
    assert type(error) is KeyError


def test_each_of_many_pickled_attachments_arrives_in_its_own_place(q, ferried):
    parts = [np.full(2, 0), pickle.PickleBuffer(b"\1"), q, np.full(2, 3, ">i2"), np.full(2, 4)]
    zero, one, queue_again, three, four = ferried(Batch("b", parts)).images
    assert [zero[0], one[0], queue_again.qsize(), three[0], four[0]] == [0, 1, 0, 3, 4]


def test_an_object_that_is_there_twice_arrives_once(ferried):
    inner, circle = [1], []
    circle.append(circle)
    first, second = ferried([inner, inner])
    assert first is second
    received = ferried(circle)
    assert received[0] is received


def test_deep_nesting_arrives_or_raises(ferried):
    nested = []
    for _ in range(100):
        nested = [nested]
    assert ferried(nested) == nested
    for _ in range(100_000):
        nested = [nested]
    with pytest.raises(RecursionError):
        ferried(nested)


def test_a_connection_travels_as_in_the_standard_queue(ferried):
    ours, theirs = multiprocessing.Pipe()
    ferried(theirs).send("hello")
    assert ours.recv() == "hello"


def test_an_unpicklable_message_raises_in_put_and_leaks_nothing(q, arena, no_gc):
    with pytest.raises(TypeError, match="lock"):
        q.put([ferry.empty(100, arena=arena), np.ones(100), threading.Lock()])
    assert (q.qsize(), arena.stats().live_bytes) == (0, 0)


def test_a_message_that_cannot_be_rebuilt_does_not_block_the_next(q, arena, no_gc):
    q.put([np.ones(100), Unwelcome()])
    q.put("next")
    with pytest.raises(ValueError, match="not a number"):
        q.get()
    assert (q.get(), arena.stats().live_bytes) == ("next", 0)


def test_a_closed_handle_raises_and_other_handles_go_on(q, ferried):
    other = ferried(q)
    q.put(1)
    q.close()
    q.close()
    q.join_thread()
    for call in (q.get, lambda: q.put(2), lambda: other.put(q)):
        with pytest.raises(ValueError, match="closed"):
            call()
    assert other.get() == 1


def test_closing_ends_a_blocked_get(q):
    errors = []

    def get():
        with pytest.raises(ValueError, match="closed") as error:
            q.get()
        errors.append(error)

    threading.Thread(target=get).start()
    time.sleep(0.05)
    q.close()
    eventually(lambda: errors)


def test_dropping_a_queue_frees_its_unread_messages(arena):
    q = ferry.Queue(arena=arena)
    q.put(np.ones(1000))
    assert arena.stats().live_bytes == 8000
    del q
    assert arena.stats().live_bytes == 0


def test_a_cycle_of_queues_is_freed(arena):
    first, second = ferry.Queue(arena=arena), ferry.Queue(arena=arena)
    first.put((second, np.ones(10)))
    second.put(first)
    del second
    assert arena.stats().live_bytes == 80
    del first
    assert arena.stats().live_bytes == 0


def test_queues_and_arenas_travel_only_in_their_own_arena(q, ferried, arena):
    assert ferried(Batch("a", arena)).images == arena
    for stranger in (ferry.Queue(), ferry.Arena(), Batch("q", ferry.Queue())):
        with pytest.raises(ValueError, match="same arena"):
            q.put(stranger)
    for thing in (q, arena):
        with pytest.raises(ferry.Error, match="cannot be pickled"):
            pickle.dumps(thing)
