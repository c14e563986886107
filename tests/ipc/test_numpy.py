"""NumPy arrays, and the libraries that pickle their buffers out of band."""

import pickle

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tensorferry as ferry

DTYPES = [
    *"?bhilqBHILQefdgFDG",
    ">i4",
    "U3",
    "S5",
    "M8[ns]",
    "m8[s]",
    np.dtype([("a", "u1"), ("b", "f8")]),
    np.dtype("f4", metadata={"unit": "m"}),
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
]

LAYOUTS = {
    "contiguous": lambda a: a,
    "fortran": np.asfortranarray,
    "transposed": lambda a: a.transpose(1, 2, 0),
    "strided": lambda a: a[1:, ::2, 1],
    "reversed": lambda a: a[::-1, :, ::-1],
    "broadcast": lambda a: np.broadcast_to(a[0, 0], (5, 4)),
    "windows": lambda a: np.lib.stride_tricks.sliding_window_view(a.ravel(), 5),
    "0-d": lambda a: a[1, 1, 1, ...],
    "empty": lambda a: a[:, :0],
}


class Subclass(np.ndarray):
    pass


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_and_layout_arrives_intact_then_travels_with_no_copy(ferried, arena, dtype):
    for name, layout in LAYOUTS.items():
        sent = layout(np.arange(24).reshape(2, 3, 4).astype(dtype))
        first = ferried(sent)
        copied = arena.stats().copied_bytes
        again = ferried(first, copy=False)
        for got in (first, again):
            assert (type(got), got.shape, got.dtype) == (np.ndarray, sent.shape, sent.dtype), name
            # NumPy 1's pickle gives a date's type an empty dict.
            assert (got.dtype.metadata or None) == sent.dtype.metadata
            assert np.array_equal(got, sent) and got.flags.aligned, name
        assert (first.ctypes.data % 64, arena.stats().copied_bytes) == (0, copied)


@pytest.mark.parametrize(
    ("layout", "elements"), [("strided", 2), ("reversed", 24), ("broadcast", 20), ("windows", 100)]
)
def test_only_an_arrays_own_elements_are_copied(ferried, arena, layout, elements):
    received = ferried(LAYOUTS[layout](np.arange(24.0).reshape(2, 3, 4)))
    assert arena.stats().copied_bytes == arena.stats().live_bytes == 8 * elements
    assert received.flags.writeable


def test_a_copy_is_made_during_put(q):
    array = np.zeros(3)
    q.put(array)
    array[:] = 1
    assert q.get().tolist() == [0, 0, 0]


def test_copy_false_refuses_and_copy_true_takes_a_snapshot(q, ferried, arena):
    for outsider in (np.ones(3), ferry.share(np.ones(3), ferry.Arena())):
        with pytest.raises(ferry.CopyRequiredError, match="not shared in the queue's arena"):
            q.put({"x": outsider}, copy=False)
    shared = ferry.share(np.zeros(3), arena)
    reference, snapshot = ferried(shared[1:]), ferried(shared, copy=True)
    shared[:] = 1
    assert (reference.tolist(), snapshot.tolist()) == ([1, 1], [0, 0, 0])


def test_a_read_only_view_of_the_arena_stays_read_only(ferried, arena):
    view = ferry.share(np.zeros(3), arena)
    view.flags.writeable = False
    assert not ferried(view).flags.writeable
    assert ferried(np.frombuffer(bytes(8))).flags.writeable


def test_a_misaligned_array_arrives_aligned(ferried):
    packed = np.array([(1, 2.5), (3, 4.5)], dtype=[("a", "u1"), ("b", "f8")])
    for sent in (packed["b"], np.frombuffer(bytes(range(17)), "i8", offset=1)):
        received = ferried(sent)
        assert received.flags.aligned and received.tolist() == sent.tolist()


def test_shared_views_of_different_types_stay_tied_and_aligned():
    base = np.arange(8, dtype="f8")
    as_bytes, tail = ferry.share((base.view("u1")[3:20], base[2:]))
    assert tail.flags.aligned and tail.tolist() == base[2:].tolist()
    assert np.shares_memory(as_bytes, tail)


def test_columns_that_share_nothing_are_copied_apart(ferried, arena):
    matrix = np.arange(10_000.0).reshape(100, 100)
    left, right = ferried((matrix[:, 0], matrix[:, 1]))
    assert (left[1], right[1], arena.stats().live_bytes) == (100, 101, 1600)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(hnp.basic_indices((4, 5, 6), allow_ellipsis=False), min_size=2, max_size=4))
def test_views_share_after_the_trip_exactly_what_they_shared_before(indices):
    base = np.arange(120).reshape(4, 5, 6)
    sent = [base[(*np.index_exp[index], ...)] for index in indices]
    received = ferry.share(sent)
    for turn in range(len(sent)):
        assert [view.tolist() for view in received] == [view.tolist() for view in sent]
        sent[turn] += 1000
        received[turn] += 1000


def test_arrays_of_objects_go_by_pickle(ferried):
    text = getattr(np.dtypes, "StringDType", np.dtypes.ObjectDType)()
    for sent in (np.array([{"a": 1}, None]), np.array(["x", "yy"], text)):
        received = ferried(sent)
        assert (received.dtype, received.tolist()) == (sent.dtype, sent.tolist())


def test_subclasses_keep_their_type_and_ride_in_the_arena(ferried):
    masked = np.ma.array([1, 2, 3], mask=[0, 1, 0], fill_value=7)
    records = np.rec.array([(1, 2.0)], names="a,b")
    for sent in (np.arange(3).view(Subclass), records, masked, np.ma.array([1.0])):
        received = ferried(ferried(sent), copy=False)
        assert (type(received), repr(received)) == (type(sent), repr(pickle.loads(sent.dumps())))
    with pytest.raises(ferry.CopyRequiredError):
        ferried(masked, copy=False)


def test_a_memory_map_arrives_with_its_values(ferried, tmp_path):
    np.arange(5.0).tofile(tmp_path / "data")
    assert ferried(np.memmap(tmp_path / "data", "f8", "r")).tolist() == [0, 1, 2, 3, 4]


def test_arrow_strings_are_copied_once_however_often_they_are_sent(ferried, arena):
    table = pa.table({"text": [f"line {number}" for number in range(100_000)]})
    shared = ferry.share(table, arena)
    copied = arena.stats().copied_bytes
    assert copied >= table.nbytes
    assert all(ferried(shared, copy=False).equals(table) for _ in range(8))
    assert arena.stats().copied_bytes == copied


def test_a_data_frame_rides_in_the_arena(ferried, arena):
    frame = pd.DataFrame({"x": np.arange(1000.0), "when": pd.date_range("2020", periods=1000)})
    frame["name"] = frame["x"].astype(str)
    received = ferried(frame)
    pd.testing.assert_frame_equal(received, frame)
    assert arena.stats().live_bytes >= 16_000


def test_a_bare_pickle_buffer_keeps_its_bytes_and_its_read_only_flag(ferried):
    frozen, writable = ferried([pickle.PickleBuffer(b"abc"), pickle.PickleBuffer(bytearray(b"de"))])
    assert (bytes(frozen), frozen.readonly) == (b"abc", True)
    assert (bytes(writable), writable.readonly) == (b"de", False)
