"""Each ordering on the simulated device holds, and fails once the backend's waits are taken out.

The writer is held back, not slow, so the failure does not depend on timing.
"""

import contextlib
import time
import types

import pytest
from simulated import sim
from support import TIMEOUT, eventually
from support.orderings import NEW, OLD, ORDERINGS, bytes_in, completed, filled, snapshot

import tensorferry as ferry


def bytes_read(read, waits, simulation=sim):
    device = f"{simulation.name}:0"
    tensor, writer = filled(device, OLD), ferry.Stream(device)
    with simulation.held(writer, 0.02 if waits else TIMEOUT):
        simulation.fill(writer, tensor, NEW)
        with contextlib.nullcontext() if waits else simulation.without_waits():
            seen, reader = read(tensor, writer)
        reader.synchronize()
        found = bytes_in(seen)
    writer.synchronize()
    return found


def assert_ordered(read, simulation=sim):
    assert bytes_read(read, True, simulation) == {NEW}
    assert NEW not in bytes_read(read, False, simulation)


@pytest.mark.parametrize("read", ORDERINGS)
def test_a_read_is_right_only_because_it_waits(read):
    assert_ordered(read)


def test_a_copy_to_a_peer_waits_for_its_source():
    def read(tensor, writer):
        with writer:
            return tensor.to("sim:1"), ferry.backend("sim").current_stream(1)

    assert_ordered(read)


def test_a_producer_that_cannot_be_told_a_stream_is_waited_for():
    def read(tensor, writer):
        producer = types.SimpleNamespace(
            __dlpack__=lambda **_: tensor.__dlpack__(stream=-1),
            __dlpack_device__=tensor.__dlpack_device__,
        )
        return snapshot(ferry.from_dlpack(producer))

    assert_ordered(read)


def test_the_current_stream_of_torch_is_ordered_at_both_ends_of_a_future(monkeypatch):
    import torch

    current = []
    module = types.SimpleNamespace(
        current_stream=lambda _: types.SimpleNamespace(sim_stream=current[-1].handle)
    )
    monkeypatch.setattr(torch, "sim", module, raising=False)

    def read(tensor, writer):
        future, reader = ferry.Future(), ferry.Stream(tensor.device)
        current.append(writer)
        future.set_result(tensor)
        current.append(reader)
        future.wait()
        with reader:
            return snapshot(tensor)

    assert_ordered(read)


def test_wait_does_not_block_on_the_device_and_value_orders_nothing():
    tensor, writer = filled("sim:0", OLD), ferry.Stream("sim:0")
    with sim.held(writer), ferry.Stream("sim:0") as reader:
        future = completed(tensor, writer)
        assert future.done() and future.value() is tensor and reader.query()
        assert future.wait() is tensor and not reader.query()


def record(tensor, stream):
    tensor.record_stream(stream)


def wait_for(tensor, stream):
    future = completed(tensor, ferry.Stream(tensor.device))
    with stream:
        future.wait()


def export(tensor, stream):
    """The consumer's stream is not named, so only a fence of the whole device covers it."""
    tensor.__dlpack__(stream=-1)


@pytest.mark.parametrize("use", [record, wait_for, export])
@pytest.mark.parametrize("waits", [True, False])
def test_a_deleter_runs_only_after_pending_work(use, waits):
    memory, stream, deleted = filled("sim:0", OLD), ferry.Stream("sim:0"), []
    # No earlier test's fence may be left to get stuck behind the stream that is held.
    ferry.backend("sim").empty_cache(0)
    with sim.held(stream):
        with contextlib.nullcontext() if waits else sim.without_waits():
            use(ferry.from_blob(memory.data_ptr, 256, "uint8", deleter=deleted.append), stream)
            if waits:
                # Time for a wrong deleter to run.
                time.sleep(0.02)
            else:
                eventually(lambda: deleted)
        assert bool(deleted) != waits
    eventually(lambda: deleted == [memory.data_ptr])
