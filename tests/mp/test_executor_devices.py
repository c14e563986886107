"""`Executor` with tensors on the simulated device. A driver does not survive a fork."""

import os
import signal

import numpy as np
import pytest
from simulated import sim
from support import TIMEOUT, eventually, values

import tensorferry as ferry


@pytest.fixture
def pool(arena):
    with ferry.Executor(1, ferry.get_context("spawn", arena)) as pool:
        assert pool.submit(filled, 0).result(TIMEOUT).device == ferry.Device("sim:0")
        yield pool


def filled(byte):
    return ferry.empty(4, "uint8", "sim:0").copy_(np.full(4, byte, "uint8"))


def fill_slowly(tensor, byte, seconds):
    """Returns while its stream has yet to write."""
    stream = ferry.backend("sim").current_stream(0)
    stream._sleep(seconds)
    sim.fill(stream, tensor, byte)
    return tensor


def test_a_task_gets_what_the_submitters_stream_will_write(pool, arena):
    tensor, stream = ferry.share(filled(1), arena), ferry.Stream("sim:0")
    ferry.backend("sim").synchronize(0)
    with sim.held(stream), stream:
        sim.fill(stream, tensor, 9)
        with sim.without_waits():
            assert pool.submit(values, tensor).result(TIMEOUT) == [1] * 4
        ordered = pool.submit(values, tensor)
        with pytest.raises(TimeoutError):
            ordered.result(0.1)
    assert ordered.result(TIMEOUT) == [9] * 4


def test_a_result_is_finished_and_lives_as_long_as_its_reader_needs_it(pool, arena):
    future = pool.submit(fill_slowly, filled(0), 7, 0.1)
    copy, stream = filled(0), ferry.Stream("sim:0")
    with sim.held(stream):
        with stream:
            sim.copy(stream, copy, future.result(TIMEOUT))
        # The worker lets go of it too, and then takes whatever blocks are free.
        del future
        others = [pool.submit(fill_slowly, filled(0), 2, 0) for _ in range(4)]
        assert [values(it.result(TIMEOUT)) for it in others] == [[2] * 4] * 4
    stream.synchronize()
    assert values(copy) == [7] * 4


def test_a_worker_that_dies_before_its_device_has_written_fails_the_task(pool, arena):
    pid = pool.submit(os.getpid).result(TIMEOUT)
    future = pool.submit(fill_slowly, ferry.share(filled(0), arena), 7, 10 * TIMEOUT)
    (worker,) = pool._dispatcher._open_workers
    eventually(lambda: worker._replies.qsize() == 1)
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(ferry.PeerDiedError):
        future.result(TIMEOUT)
    assert values(pool.submit(filled, 3).result(TIMEOUT)) == [3] * 4
