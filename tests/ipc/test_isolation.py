"""What was asked to be shared is written through. Any other array behaves as if it was pickled."""

import multiprocessing
import pickle
import random
import zlib

import numpy as np
import pytest
from support import MIB, TIMEOUT, finish, run_python, start

import tensorferry as ferry
from tensorferry._mp.memfd import memory_file

# On either side of the size from which an array is sent on with no copy.
SIZES = [600, 120_000]

VIEWS = [
    lambda a: a[: len(a) * 3 // 4],
    lambda a: a[len(a) // 4 :],
    lambda a: a[::-1],
    lambda a: a[::2],
    lambda a: a.T,
    lambda a: a.reshape(-1, 2, 3).transpose(2, 0, 1) if a.size % 6 == 0 else a[:],
    lambda a: a.reshape(2, -1) if a.size % 2 == 0 else a[:],
    lambda a: np.broadcast_to(a, (2, *a.shape)) if a.size < 200_000 else a[:],
    lambda a: a.view([("x", a.dtype)]).view(a.dtype),
]


def describe(arrays):
    return [
        (
            a.shape,
            a.flags.c_contiguous,
            a.flags.f_contiguous,
            a.flags.writeable,
            zlib.crc32(a.copy()),
        )
        for a in arrays
    ]


def write(arrays, rng):
    array = rng.choice(arrays)
    if array.flags.writeable and array.size:
        array[rng.choice([..., 0, -1])] += rng.randrange(1, 100)


def fork(arrays, rng):
    """Both sides write while the other lives. Returns what the child then has."""
    (ours, theirs), seed = multiprocessing.Pipe(), rng.random()

    def child():
        own = random.Random(seed)
        theirs.send([write(arrays, own) for _ in range(3)])
        theirs.recv()
        theirs.send(describe(arrays))

    process = start("fork", child)
    ours.recv()
    ours.send([write(arrays, rng) for _ in range(3)])
    seen = ours.recv()
    finish(process)
    return seen


def play(me, inboxes, barrier, seed):
    """One of three processes, which all draw the same steps. Returns what it saw after each."""
    steps, rng, log = random.Random(seed), random.Random(seed + me), []
    arrays = [np.arange(size, dtype="int32") + me for size in SIZES]
    for _ in range(80):
        actor, other = steps.randrange(3), steps.randrange(3)
        (step,) = steps.choices(["send", "view", "write", "drop", "fork"], [12, 4, 6, 4, 1])
        if step == "send" and actor != other:
            if me == actor:
                inboxes[other].put(rng.choices(arrays[-3:], k=rng.randrange(1, 3)))
            elif me == other:
                arrays += inboxes[me].get()
        elif me == actor and step == "view":
            arrays.append(rng.choice(VIEWS)(rng.choice(arrays)))
        elif me == actor and step == "write":
            write(arrays, rng)
        elif me == actor and step == "drop" and len(arrays) > 2:
            del arrays[rng.randrange(2, len(arrays))]
        elif me == actor and step == "fork":
            log.append(fork(arrays, rng))
        barrier.wait(TIMEOUT)
        log.append(describe(arrays))
        barrier.wait(TIMEOUT)
    return log


def run_program(context, seed):
    inboxes, barrier = [context.SimpleQueue() for _ in range(3)], context.Barrier(3)
    pipes = [multiprocessing.Pipe(duplex=False) for _ in range(3)]
    players = [
        start("fork", lambda me=me: pipes[me][1].send(play(me, inboxes, barrier, seed)))
        for me in range(3)
    ]
    for _, theirs in pipes:
        theirs.close()
    logs = [ours.recv() for ours, _ in pipes]
    for player in players:
        finish(player)
    return logs


@pytest.mark.parametrize("seed", range(0, 60, 10))
def test_random_programs_see_the_values_that_multiprocessing_gives(seed, arena):
    expected = run_program(multiprocessing.get_context("fork"), seed)
    assert run_program(ferry.get_context("fork", arena), seed) == expected
    assert arena.stats().live_bytes == 0


def double_in_place(array):
    array *= 2
    return float(array.sum())


@pytest.fixture(params=["Executor", "Pool"])
def call_each(request, arena):
    context = ferry.get_context("fork", arena)
    with ferry.Executor(2, context) if request.param == "Executor" else context.Pool(2) as pool:
        yield lambda fn, items, chunksize=1: list(pool.map(fn, items, chunksize=chunksize))


@pytest.mark.parametrize("size", [5000, MIB])
def test_tasks_that_write_an_earlier_result_each_have_their_own(call_each, size):
    (result,) = call_each(np.ones, [size])
    assert call_each(double_in_place, [result] * 3) == [2 * size] * 3
    assert result.sum() == size


def test_a_task_writes_through_what_was_shared(call_each, arena):
    for array in (ferry.share(np.ones(8), arena), ferry.empty(8, "float64", arena=arena).numpy()):
        array[:] = 1
        call_each(double_in_place, [array[:4]])
        assert array.tolist() == [2] * 4 + [1] * 4


@pytest.mark.parametrize("chunksize", [1, 4])
def test_sliding_windows_do_not_spoil_each_other(call_each, chunksize):
    signal = np.arange(18.0)
    windows = [signal[i : i + 3] for i in range(16)]
    assert call_each(double_in_place, windows, chunksize) == [6 * i + 6 for i in range(16)]


def test_a_task_that_only_reads_a_large_result_costs_no_copy(call_each, arena):
    (result,) = call_each(np.ones, [MIB])
    copied = arena.stats().copied_bytes
    assert call_each(np.sum, [result] * 5) == [MIB] * 5
    assert arena.stats().copied_bytes == copied


def test_a_relay_costs_no_copy_even_if_it_writes_first(ferried, arena):
    array = ferried(np.zeros(MIB, "uint8"))
    for _ in range(3):
        array += 1
        q = ferry.Queue(arena=arena)
        q.put(array, copy=False)
        del array
        array = q.get_nowait()
    assert (array == 3).all() and arena.stats().copied_bytes == MIB


def test_an_array_that_was_written_after_it_was_sent_goes_as_a_copy(ferried, q):
    array = ferried(np.zeros(MIB, "uint8"))
    first = ferried(array)
    array[MIB // 2] = 1
    with pytest.raises(ferry.CopyRequiredError):
        q.put(array, copy=False)
    assert (first.sum(), ferried(array).sum(), ferried(first, copy=False).sum()) == (0, 1, 0)


def test_keeping_a_column_keeps_only_the_column(ferried, arena):
    table = np.ones((1000, 500))
    for source in (table, ferried(table)):
        labels = ferried({"table": source, "label": source[:, -1]})["label"]
        del source
    assert arena.stats().live_bytes == labels.nbytes == 8000


@pytest.mark.parametrize("dtype", ["float32", "U3", "datetime64[s]"])
def test_an_array_has_the_layout_and_flags_that_pickle_gives(ferried, dtype):
    whole = np.arange(24).astype(dtype).reshape(2, 3, 4)
    (frozen := whole.copy()).flags.writeable = False
    for array in (whole.transpose(2, 0, 1), whole.T, np.broadcast_to(whole, (2, 2, 3, 4)), frozen):
        ours, theirs = ferried(array), pickle.loads(pickle.dumps(array, 4))
        assert (ours.strides, ours.flags.writeable) == (theirs.strides, True)
        assert np.array_equal(ours, theirs)


def test_a_forked_child_that_has_closed_our_descriptors_has_its_own_arrays():
    program = """
        import os, numpy as np, tensorferry as ferry
        q = ferry.Queue()
        q.put(np.ones(100_000))
        array = q.get()
        os.closerange(3, 1000)
        if os.fork() == 0:
            array *= 2
            os._exit(int(array.mean()))
        print(os.waitstatus_to_exitcode(os.wait()[1]), array.mean())
    """
    assert run_python(program) == "2 1.0\n"


def test_far_apart_elements_cost_what_the_elements_do(ferried, tmp_path):
    with memory_file("sparse") as opened:
        opened.truncate(1 << 40)
        sparse = np.memmap(opened, "uint8").view(np.ndarray)
    pair = (sparse[:: 1 << 34], sparse[1 :: 1 << 34])
    pair[1][:] = 5
    for message in (pair, tuple(map(ferry.from_dlpack, pair))):
        assert [np.asarray(it).tolist() for it in ferried(message)] == [[0] * 64, [5] * 64]
