"""Programs that pull something out from under a call."""

import copy
import copyreg
import io
import random
import threading
import time

import numpy as np
import pyarrow as pa
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from support import MIB, TIMEOUT, eventually, finish, run_python, start

import tensorferry as ferry


def test_a_daemon_that_reuses_our_descriptors_frees_nobodys_memory_and_keeps_its_files():
    printed = run_python("""
        import os, tempfile, time, numpy as np, tensorferry as ferry
        mine, q = ferry.share(np.full(1000, 7)), ferry.Queue()
        time.sleep(0.05)
        if (pid := os.fork()) == 0:
            os.closerange(3, 256)
            files = [tempfile.TemporaryFile() for _ in range(8)]
            q.put(ferry.share(np.full(100_000, 9)))
            os.waitpid(os.fork() or os._exit(0), 0)
            os._exit(not all(os.fstat(file.fileno()).st_size == 0 for file in files))
        print(os.waitpid(pid, 0)[1], set(mine.tolist()), set(q.get().tolist()))
    """)
    assert printed == "0 {7} {9}\n"


def test_a_blocked_put_keeps_the_memory_that_its_tensor_had(arena):
    q, tensor = ferry.Queue(1, arena), torch.ones(20_000_000, dtype=torch.uint8)
    q.put(None)
    sender = threading.Thread(target=q.put, args=(tensor,))
    sender.start()
    time.sleep(0.2)
    tensor.data = torch.ones_like(tensor)
    q.get()
    assert q.get(timeout=TIMEOUT).all()
    sender.join()


def test_a_daemon_thread_may_be_putting_torch_tensors_at_exit():
    printed = run_python("""
        import threading, time, torch, tensorferry as ferry
        tensor, q = torch.ones(4, dtype=torch.complex64), ferry.Queue()
        def send():
            while True:
                q.put(tensor)
        threading.Thread(target=send, daemon=True).start()
        print(q.get().shape)
    """)
    assert printed == "torch.Size([4])\n"


class Interrupting:
    interruptions = 0

    def __reduce__(self):
        return Interrupting.rebuild, ()

    @staticmethod
    def rebuild():
        Interrupting.interruptions += 1
        if Interrupting.interruptions == 1:
            raise KeyboardInterrupt
        return "rebuilt"


def test_ctrl_c_while_a_message_is_rebuilt_leaves_it_first_in_the_queue(arena, q):
    q.put([np.arange(3), ferry.Queue(arena=arena), Interrupting()])
    q.put("second")
    with pytest.raises(KeyboardInterrupt):
        q.get()
    scribbles = [ferry.share(np.full(3, 9), arena) for _ in range(4)]
    array, inner, text = q.get_nowait()
    assert (array.tolist(), inner.qsize(), text, q.get_nowait()) == (
        [0, 1, 2],
        0,
        "rebuilt",
        "second",
    )
    del array, scribbles
    eventually(lambda: arena.stats().live_bytes == 0)


def test_a_killed_members_memory_comes_back_to_a_process_that_only_waits():
    printed = run_python("""
        import os, queue, tensorferry as ferry
        q = ferry.Queue()
        def resident():
            files = [f"/proc/self/fd/{it}" for it in os.listdir("/proc/self/fd")]
            ours = [it for it in files if "memfd" in os.path.realpath(it)]
            return max(os.stat(it).st_blocks * 512 for it in ours)
        if (pid := os.fork()) == 0:
            held = ferry.empty(100 << 20, "uint8")
            os.kill(os.getpid(), 9)
        os.waitpid(pid, 0)
        print(resident() >> 20 >= 100)
        while resident() > 10 << 20:
            try:
                q.get(timeout=0.2)
            except queue.Empty:
                pass
    """)
    assert printed == "True\n"


def test_overlapping_columns_of_a_wide_matrix_take_only_their_own_room(arena):
    matrix = np.arange(1000 * 2500, dtype="f4").reshape(1000, 2500)
    ids, pairs = ferry.share([matrix[:, 1], matrix[::-1, :2]], arena)
    assert (ids == matrix[:, 1]).all() and (pairs == matrix[::-1, :2]).all()
    assert np.shares_memory(ids, pairs) and arena.stats().live_bytes == 8000
    windows = sliding_window_view(matrix[:, 5], 200)
    received = ferry.share(windows, arena)
    assert (received == windows).all() and arena.stats().live_bytes == 12_000


def test_any_views_of_a_matrix_keep_their_values_and_share_what_they_did():
    matrix, choices = np.arange(12 * 40, dtype="i4").reshape(12, 40), random.Random(6)

    def some(length):
        first, last = sorted(choices.sample(range(length + 1), 2))
        return choices.choice([slice(first, last, choices.randint(1, 3)), slice(last, first, -1)])

    for _ in range(2000):
        views = [matrix[some(12), some(choices.choice([5, 40]))] for _ in range(3)]
        views[2] = views[2].T if choices.random() < 0.5 else views[2]
        received = ferry.share(views)
        assert [it.tolist() for it in received] == [it.tolist() for it in views]
        received[0][...] = -1
        for got, view in zip(received, views, strict=True):
            assert ((got == -1) == np.isin(view, views[0])).all()


def test_tied_views_of_any_width_stay_aligned():
    times = np.zeros(10, "M8[s]")
    assert ferry.share((times.view("u1")[1:], times[1:]))[1].flags.aligned


def test_tied_weights_stay_tied_through_torchs_own_copies(ferried):
    weight = torch.zeros(1000, 100)
    state = ferried({"input": weight, "output": weight.detach()})
    torch.save(state, saved := io.BytesIO())
    twin = copy.deepcopy(state)
    assert len(saved.getvalue()) < 1.1 * weight.nbytes
    assert twin["input"].data_ptr() == twin["output"].data_ptr()


def send_uncopied(table, q):
    q.put(table, copy=False)


def test_a_shared_arrow_array_stays_shared_as_an_argument(arena, q, method):
    table = ferry.share(pa.array(range(1000)), arena)
    finish(start(method, send_uncopied, table, q))
    assert q.get_nowait().buffers()[1].address == table.buffers()[1].address


class Labelled(np.ndarray):
    def __array_finalize__(self, source):
        if source is not None:
            self.label = source.label


class Registered(np.ndarray):
    pass


def registered(values, label):
    array = np.array(values).view(Registered)
    array.label = label
    return array


copyreg.pickle(Registered, lambda array: (registered, (array.tolist(), array.label)))


@pytest.mark.parametrize("index", [np.s_[:], np.s_[::-2, 1:], np.s_[:0], np.s_[1, 1, ...]])
def test_a_subclass_is_rebuilt_as_pickle_would(arena, ferried, index):
    array = Labelled((4, 3), "i2", ferry.share(np.arange(12, dtype="i2"), arena))
    array.label = "metres"
    received = ferried(array[index], copy=False)
    assert (type(received), received.tolist()) == (Labelled, array[index].tolist())


def test_a_registered_reducer_is_used_and_is_a_copy(q, ferried):
    assert ferried(registered([1], "metres")).label == "metres"
    with pytest.raises(ferry.CopyRequiredError, match="Registered of int64"):
        q.put(registered([1], "metres"), copy=False)


def test_a_masked_array_keeps_a_fill_value_that_its_dtype_could_not_hold(ferried):
    masked = np.ma.masked_array(np.zeros(2, "u1"), [0, 1])
    assert ferried(masked).astype(float).filled().tolist() == masked.astype(float).filled().tolist()


def test_a_string_that_is_repeated_is_stored_once():
    q = ferry.Queue(arena=ferry.Arena(MIB))
    q.put(["p" * 1000] * 100_000)
    assert q.get() == ["p" * 1000] * 100_000


def test_a_backlog_in_another_queue_is_named_with_its_remedy():
    arena = ferry.Arena(MIB)
    jobs, results = ferry.Queue(arena=arena), ferry.Queue(arena=arena)
    jobs.put(np.zeros(900_000, "u1"))
    with pytest.raises(ferry.ArenaFullError, match=r"unread messages hold.*maxsize="):
        results.put(np.zeros(500_000, "u1"))


def test_a_default_arena_fits_the_address_limit_and_a_larger_one_says_why_not():
    printed = run_python("""
        import resource, tensorferry as ferry
        resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
        print(ferry.Queue().arena.limit <= 1 << 29)
        try:
            ferry.Arena(4 << 30)
        except MemoryError as error:
            print("ulimit" in str(error))
    """)
    assert printed == "True\nTrue\n"


def test_integers_of_less_than_a_byte_are_not_passed_off_as_bytes():
    with pytest.raises(ValueError, match="uint4"):
        ferry.from_dlpack(torch.zeros(2, dtype=torch.uint8).view(torch.uint4))
