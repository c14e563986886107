"""Writable tensors by key, stored tensors as a new process's arguments, and the default limit."""

import uuid

import numpy as np
import pytest
from support import MIB, TIMEOUT, finish, run_python, start

import tensorferry as ferry


def test_separate_programs_write_one_tensor_even_if_the_first_has_gone():
    name = str(uuid.uuid4())
    opening = f"import tensorferry as ferry; arena = ferry.Arena.open({name!r});"
    run_python(opening + "arena.tensor('replay', (4, 2), 'int32').numpy()[0] = 1")
    replay = ferry.Arena.open(name).tensor("replay").numpy()
    run_python(opening + "arena.tensor('replay', (4, 2), 'int32').numpy()[1] = 2")
    assert replay.tolist() == [[1, 1], [2, 2], [0, 0], [0, 0]]


def test_racing_callers_get_one_tensor_of_zeros_in_an_arena_with_room_for_one():
    def mark(index):
        arena.tensor("replay", 9 * MIB, "uint8").numpy()[index] = 1

    arena = ferry.Arena(12 * MIB)
    ferry.empty(10 * MIB, "uint8", arena=arena).numpy()[:] = 7
    for child in [start("fork", mark, index) for index in range(4)]:
        finish(child)
    assert arena.tensor("replay").numpy().sum() == 4


def test_a_tensor_that_is_missing_or_different_is_an_error(arena):
    with pytest.raises(KeyError, match="no tensor has the key"):
        arena.tensor("replay")
    arena.tensor("replay", 4)
    for other in [(5,), (4, "int8")]:
        with pytest.raises(ValueError, match="not a tensor of shape"):
            arena.tensor("replay", *other)
    with pytest.raises(ValueError, match="needs a shape"):
        arena.tensor("replay", dtype="int8")
    assert arena.tensor("empty", (0, 3)).shape == (0, 3) and arena.store.keys() == []


def spoil(weights, reports, go):
    total = sum(float(weight.sum()) for weight in weights)
    weights[0][:] = 0
    reports.put((total, float(weights[1].sum())))
    go.get(timeout=TIMEOUT)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_stored_tensor_goes_to_a_spawned_process_by_reference(arena, q, library):
    ones = __import__(library).ones(MIB)
    arena.store.put("weights", [ones, ones[: MIB // 2]])
    weights, go = arena.store.get("weights"), ferry.Queue(arena=arena)
    arena.store.delete("weights")
    child = start("spawn", spoil, weights, q, go)
    # As with pickle, only torch's views stay tied.
    assert q.get(timeout=TIMEOUT) == (1.5 * MIB, 0 if library == "torch" else MIB // 2)
    assert weights[0].sum() == MIB
    del weights
    assert arena.stats().live_bytes >= arena.stats().copied_bytes == ones.nbytes
    go.put(None)
    finish(child)
    assert arena.stats().live_bytes == 0


def test_a_stored_tensor_that_was_written_goes_as_it_is_now(arena, q):
    arena.store.put("weights", np.ones(MIB))
    subscription = (topic := ferry.Topic(arena=arena)).subscribe()
    topic.publish(np.ones(MIB))
    (written := subscription.get())[0] = 2
    (go := ferry.Queue(arena=arena)).put(None)
    finish(start("spawn", spoil, [written, arena.store.get("weights")[::2]], q, go))
    assert q.get_nowait() == (1.5 * MIB + 1, MIB // 2)


@pytest.mark.parametrize(
    ("text", "outcome"),
    [("64MiB", str(64 * MIB)), ("1000000", "1000000"), ("much", "such as 4GiB"), ("5", "not 5")],
)
def test_the_environment_sets_the_default_arenas_limit(text, outcome):
    program = """
        import tensorferry as ferry
        try:
            print(ferry.default_arena().limit)
        except ValueError as error:
            assert "TENSORFERRY_ARENA_LIMIT" in str(error)
            print(error)
    """
    assert outcome in run_python(program, env={"TENSORFERRY_ARENA_LIMIT": text})
