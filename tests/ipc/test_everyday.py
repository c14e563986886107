"""Views of images, large copies, and memory and wake-ups in programs that pause."""

import itertools
import re
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support import MIB, TIMEOUT, eventually, finish, start

import tensorferry as ferry


def views(image):
    planes = np.ascontiguousarray(image.transpose(2, 0, 1))
    for base, order in itertools.product((image, planes), itertools.permutations(range(3))):
        for steps in itertools.product((1, -1), repeat=3):
            yield base[tuple(slice(None, None, step) for step in steps)].transpose(order)
    yield from (image[3:-2, 5:-7], image[3:-2, 5:-7, ::-1], image[::2, ::3], image[..., 1:])
    yield from (image[..., 0], image[2:, 1:].transpose(2, 0, 1), image[None, :1, :, ::-1])
    yield np.broadcast_to(image[:, :, :1], image.shape)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64", "complex128"])
@pytest.mark.parametrize("channels", [2, 3, 4, 5])
def test_every_view_of_an_image_arrives(ferried, dtype, channels):
    image = np.random.default_rng(0).integers(0, 256, (37, 71, channels)).astype(dtype)
    for view in views(image):
        assert np.array_equal(ferried(view), view), view.strides


def test_a_copy_that_is_large_enough_for_threads_arrives(ferried):
    image = np.random.default_rng(0).integers(0, 1 << 31, (701, 1103, 3), np.int32)
    for view in (image, image[..., ::-1], image.transpose(2, 0, 1), image[1:, 1:], image[::-1]):
        assert np.array_equal(ferried(view), view)


def test_memory_stays_for_a_program_that_comes_back_and_goes_when_it_does_not(arena):
    weights = np.ones(16 * MIB, np.uint8)
    arena.store.put("weights", weights)
    time.sleep(3)
    arena.store.put("weights", weights)
    # Without the interval, the old version's memory would be gone after four seconds.
    started, kept_for = time.monotonic(), 0
    while arena.stats().reserved_bytes >= 32 * MIB and kept_for < TIMEOUT:
        time.sleep(0.05)
        kept_for = time.monotonic() - started
    assert 5 < kept_for < TIMEOUT


def sleeps():
    statuses = "".join(path.read_text() for path in Path("/proc/self/task").glob("*/status"))
    return sum(map(int, re.findall(r"^voluntary_ctxt_switches:\s+(\d+)", statuses, re.MULTILINE)))


def wait_and_count(reports):
    queue = ferry.Queue(arena=reports.arena)
    (reader := threading.Thread(target=queue.get, args=(True, TIMEOUT))).start()
    deadline = time.monotonic() + TIMEOUT / 2
    time.sleep(2)
    while time.monotonic() < deadline:
        before = sleeps()
        time.sleep(2)
        if (count := sleeps() - before) <= 5:
            break
    queue.put(None)
    reader.join()
    reports.put(count)


def test_an_idle_reader_and_the_upkeep_thread_seldom_wake(arena, q):
    _large = ferry.empty(16 * MIB, "uint8", arena=arena)
    child = start("spawn", wait_and_count, q)
    eventually(lambda: not q.empty())
    assert q.get() <= 5
    finish(child)
