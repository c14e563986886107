"""`arena.store`: whole versions, for readers and writers that are slow, many or dead."""

import copy
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support import MIB, TIMEOUT, descriptors, eventually, finish, kill, start

import tensorferry as ferry


@pytest.fixture
def store(arena):
    return arena.store


def weights(value, count=1000):
    return {"first": np.full(count, value), "step": value, "last": np.full(count, value)}


def value_of(state):
    assert set(state["first"]) == set(state["last"]) == {state["step"]}, "a mix of versions"
    return state["step"]


def test_each_put_is_a_snapshot_with_the_next_number(arena, store):
    state = ferry.share(weights(1), arena)
    assert store.put("w", state) == 1
    state["first"][:] = 9
    first = store.get("w")
    assert store.put("w", weights(2)) == 2
    assert (value_of(first), value_of(store.get("w"))) == (1, 2)
    assert (store.keys(), "w" in store, "x" in store) == (["w"], True, False)


def test_reading_copies_nothing_and_cannot_change_a_version(arena, store):
    store.put("w", [np.arange(4), ferry.from_dlpack(np.arange(4)), {1, np.int8(2)}])
    copied = arena.stats().copied_bytes
    array, tensor, _ = store.get("w")
    assert (array.tolist(), arena.stats().copied_bytes) == ([0, 1, 2, 3], copied)
    for view in (array, tensor.numpy()):
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 1


def test_what_was_read_can_be_sent_on_and_is_then_the_receivers_own(arena, store, ferried):
    store.put("w", np.arange(4))
    received = ferried(store.get("w"), copy=False)
    received += 1
    assert (received.tolist(), store.get("w").tolist()) == ([1, 2, 3, 4], [0, 1, 2, 3])


def test_arena_tensors_can_be_stored_by_reference(arena, store, no_gc):
    state = ferry.share(weights(1), arena)
    copied = arena.stats().copied_bytes
    store.put("w", state, copy=False)
    assert (store.get("w")["last"] == state["last"]).all()
    del state
    assert (arena.stats().live_bytes, arena.stats().copied_bytes) == (16_000, copied)
    with pytest.raises(ferry.CopyRequiredError):
        store.put("w", weights(2), copy=False)
    assert value_of(store.get("w")) == 1


def test_a_version_is_freed_with_its_last_holder(arena, store, no_gc):
    store.put("w", weights(1))
    piece = store.get("w")["last"][:1]
    store.put("w", weights(2))
    assert arena.stats().live_bytes == 24_000
    store.delete("w")
    assert (arena.stats().live_bytes, piece[0]) == (8000, 1)
    del piece
    assert arena.stats().live_bytes == 0


def test_a_deleted_key_never_comes_back_with_a_number_that_was_seen(store):
    seen = [store.put("w", it) for it in range(3)][-1]
    store.delete("w")
    store.put("w", "again")
    assert store.wait("w", seen, timeout=0) == (4, "again")


def test_thousands_of_keys_are_kept_apart(arena, store):
    keys = [f"é{number}" for number in range(10_000)]
    for number, key in enumerate(keys):
        store.put(key, np.array([number]))
    for key in keys[::2]:
        store.delete(key)
    assert store.keys() == sorted(keys[1::2])
    assert [store.get(key)[0] for key in keys[1::2]] == list(range(1, 10_000, 2))
    assert arena.stats().live_bytes == 5000 * 8


def _follow(store, last, opens):
    version = 0
    while version < last:
        version, state = store.wait("w", version, timeout=TIMEOUT)
        held = [store.get("w") for _ in range(opens)]
        assert value_of(state) == version <= min(map(value_of, held), default=version)


def test_five_hundred_versions_take_flat_memory_however_often_they_are_opened(arena, store):
    readers = [start("fork", _follow, store, 500, opens) for opens in (0, 1, 8)]
    before = descriptors()
    for version in range(1, 501):
        assert store.put("w", weights(version, 4096)) == version
        # Each reader has at most its nine, and one more while it swaps them.
        assert arena.stats().live_bytes <= 24 * 65_536
    assert descriptors() == before
    for reader in readers:
        finish(reader)
    assert arena.stats().live_bytes == 65_536
    assert arena.stats().reserved_bytes < 4 * MIB


def _hold(store, q):
    state = store.get("w")
    q.put(value_of(state))
    time.sleep(TIMEOUT)


def test_a_stopped_or_dead_reader_blocks_no_writer_and_leaks_nothing(arena, store, q, method):
    store.put("w", weights(1))
    reader = start(method, _hold, store, q)
    assert q.get(timeout=TIMEOUT) == 1
    os.kill(reader.pid, signal.SIGSTOP)
    for version in range(2, 20):
        store.put("w", weights(version))
    assert arena.stats().live_bytes == 32_000
    kill(reader)
    assert arena.stats().live_bytes == 16_000


def test_wait_gives_the_newest_version_or_times_out(store):
    with pytest.raises(TimeoutError, match='nothing was stored under "w"') as late:
        store.wait("w", timeout=0.01)
    assert isinstance(late.value, ferry.Error)
    threading.Timer(0.05, store.put, ("w", "one")).start()
    assert store.wait("w", None, TIMEOUT) == (1, "one")
    with pytest.raises(TimeoutError, match="no version newer than 1"):
        store.wait("w", newer_than=1, timeout=0)
    for value in ("two", "three"):
        store.put("w", value)
    assert store.wait("w", 1) == (3, "three")


def test_ctrl_c_ends_a_wait(store):
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        store.wait("w", timeout=TIMEOUT)


def _create(store, barrier, q):
    def make():
        q.put("made")
        time.sleep(0.05)
        return weights(os.getpid())

    barrier.wait()
    threads = [threading.Thread(target=store.get_or_create, args=("w", make)) for _ in range(2)]
    for thread in threads:
        thread.start()
    q.put(value_of(store.get_or_create("w", make)))
    for thread in threads:
        thread.join()


def test_get_or_create_runs_its_function_once_in_all(store, q):
    barrier = multiprocessing.get_context("fork").Barrier(4, timeout=TIMEOUT)
    for creator in [start("fork", _create, store, barrier, q) for _ in range(4)]:
        finish(creator)
    assert [q.get_nowait() for _ in range(q.qsize())] == ["made"] + [value_of(store.get("w"))] * 4


def _hang_while_creating(store, q):
    def make():
        # A child that outlives the creator must not keep its turn.
        if (child := os.fork()) != 0:
            q.put(child)
        time.sleep(TIMEOUT)
        os._exit(0)

    store.get_or_create("w", make)


def test_another_takes_over_from_a_creator_that_dies(store, q):
    creator = start("fork", _hang_while_creating, store, q)
    orphan = q.get(timeout=TIMEOUT)
    try:
        with pytest.raises(TimeoutError, match="still creating"):
            store.get_or_create("w", pytest.fail, timeout=0.05)
        assert store.get_or_create("other", lambda: 5) == 5
        threading.Timer(0.05, creator.kill).start()
        assert value_of(store.get_or_create("w", lambda: weights(2), TIMEOUT / 2)) == 2
    finally:
        os.kill(orphan, signal.SIGKILL)


def test_a_function_that_fails_stores_nothing_and_gives_up_its_turn(store):
    with pytest.raises(ZeroDivisionError):
        store.get_or_create("w", lambda: 1 / 0)
    with pytest.raises(ValueError, match="asks for that same key"):
        store.get_or_create("w", lambda: store.get_or_create("w", int))
    assert store.keys() == []
    assert store.get_or_create("w", lambda: None, timeout=0) is None
    assert store.get_or_create("w", pytest.fail) is None


def test_a_put_that_comes_first_wins_over_the_function(arena, store):
    assert store.get_or_create("w", lambda: (store.put("w", "put"), np.ones(9))) == "put"
    assert arena.stats().live_bytes == 0


def test_bad_input_leaves_the_versions_untouched():
    store = (arena := ferry.Arena(limit=MIB)).store
    store.put("w", weights(1, 40_000))
    calls = [store.get, store.delete, store.wait, arena.queue, lambda key: store.put(key, 1)]
    for call in [*calls, lambda key: store.get_or_create(key, int)]:
        for key in ("", "x" * 1025, "\ud800"):
            with pytest.raises(ValueError, match=r"1 to 1024 bytes|surrogates"):
                call(key)
        with pytest.raises(TypeError):
            call(7)
    for call in (store.get, store.delete):
        with pytest.raises(KeyError, match='nothing is stored under "W"') as missing:
            call("W")
        assert isinstance(missing.value, ferry.Error)
    with pytest.raises(ferry.ArenaFullError, match=r"the store holds.*delete keys"):
        store.put("w", weights(2, 40_000))
    with pytest.raises(TypeError, match="pickle"):
        store.put("w", [np.ones(9), threading.Lock()])
    with pytest.raises(TypeError, match="must be a function"):
        store.get_or_create("x", {})
    with pytest.raises(ValueError, match="timeout"):
        store.wait("w", timeout=float("nan"))
    version, state = store.wait("w")
    assert (store.keys(), version, value_of(state)) == (["w"], 1, 1)
    assert arena.stats().live_bytes == 640_000


class TestTorch:
    @pytest.fixture
    def torch(self):
        import torch

        return torch

    def test_a_write_to_what_was_read_is_seen_by_nobody_else(self, torch, arena, store):
        store.put("w", {"plain": torch.ones(5000), "p": torch.nn.Parameter(torch.ones(3))})
        mine, copied = store.get("w"), arena.stats().copied_bytes
        mine["plain"].mul_(2)
        mine["p"].data.zero_()
        theirs = store.get("w")
        assert (mine["plain"].sum(), theirs["plain"].sum(), theirs["p"].sum()) == (10_000, 5000, 3)
        assert arena.stats().copied_bytes == copied

    def test_a_module_takes_a_state_dict_with_its_ties(self, torch, arena, store, no_gc):
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
        model[1].weight = model[0].weight
        store.put("w", model.state_dict())
        assert arena.stats().live_bytes == 4 * (64 + 8 + 8)
        twin, ones = copy.deepcopy(model).to("meta"), torch.ones(8)
        twin.load_state_dict(store.get("w"), assign=True)
        store.delete("w")
        assert twin[0].weight.data_ptr() == twin[1].weight.data_ptr()
        assert torch.equal(twin(ones), model(ones))
        del twin
        eventually(lambda: arena.stats().live_bytes == 0)

    def test_mappings_level_off_however_many_versions_are_held(self, torch, store):
        def mappings():
            return Path("/proc/self/maps").read_text().count("\n")

        store.put("w", torch.arange(4))
        before, held = mappings(), [store.get("w") for _ in range(5000)]
        assert mappings() - before < 1200
        held[0] += 1
        held[-1] += 1
        assert {it.sum().item() for it in held[1:-1]} == {6}
