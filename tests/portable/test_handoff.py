"""Device tensors between real processes. Children are spawned: a driver does not survive a fork."""

import os
import queue
import random
import time

import numpy as np
import pytest
from support import MIB, TIMEOUT, descriptors, eventually, finish, kill, start, values

import tensorferry as ferry


def private(device, values):
    values = np.asarray(values)
    return ferry.backend(device).empty(values.shape, values.dtype, device).copy_(values)


def shared(device, arena, values):
    values = np.asarray(values)
    return ferry.empty(values.shape, values.dtype, device, arena).copy_(values)


def part(tensor, first, shape, strides=None):
    address = tensor.data_ptr + first * np.dtype(tensor.dtype).itemsize
    return ferry.from_blob(address, shape, tensor.dtype, strides, tensor.device, owner=tensor)


def test_a_tensor_in_the_arena_travels_by_reference(device, arena, q):
    tensor = shared(device, arena, range(100))
    q.put({"tensor": tensor}, copy=False)
    received = q.get(timeout=TIMEOUT)["tensor"]
    assert (received.device, received.data_ptr) == (device, tensor.data_ptr)
    assert (arena.stats().copied_bytes, arena.stats(device).live_bytes) == (0, 800)
    assert arena.stats("cpu").live_bytes == 0
    del tensor, received
    eventually(lambda: arena.stats().live_bytes == 0)


def test_any_other_has_its_own_elements_copied_once(device, arena, q):
    matrix = private(device, np.arange(100 * 100).reshape(100, 100))
    q.put(part(matrix, 3, [100], [100]))
    matrix.copy_(np.zeros((100, 100), "int64"))
    column = q.get(timeout=TIMEOUT)
    assert (column.device, values(column)) == (device, list(range(3, 10_000, 100)))
    assert arena.stats(device).copied_bytes == arena.stats().copied_bytes == 800
    with pytest.raises(ferry.CopyRequiredError, match=str(device)):
        q.put(matrix, copy=False)


def test_a_snapshot_is_a_copy_and_share_is_one_too(device, arena, q):
    tensor = ferry.share([private(device, [1, 2])], arena)[0]
    q.put(tensor, copy=True)
    tensor.copy_(np.array([3, 4]))
    assert values(q.get(timeout=TIMEOUT)) == [1, 2]
    assert ferry.share(tensor, arena).data_ptr == tensor.data_ptr
    assert arena.stats().copied_bytes == 32


def test_tied_empty_and_host_tensors_travel_together(device, q):
    whole = private(device, range(10))
    q.put([whole, part(whole, 4, [2]), ferry.empty((0, 3), "int8", device), np.arange(3)])
    whole, piece, nothing, array = q.get(timeout=TIMEOUT)
    assert (piece.data_ptr - whole.data_ptr, values(piece)) == (32, [4, 5])
    assert (nothing.device, nothing.shape, array.tolist()) == (device, (0, 3), [0, 1, 2])


def test_put_does_not_wait_for_the_device_and_get_does(device, q):
    tensor, later = private(device, [0] * 9), private(device, [7] * 9)
    q.put(tensor)
    q.get(timeout=TIMEOUT)
    with ferry.Stream(device) as stream:
        stream._sleep(2)
        q.put(tensor.copy_(later))
        with pytest.raises(queue.Empty, match="still writing"):
            q.get(timeout=0.01)
        assert (stream.query(), q.qsize()) == (False, 1)
    assert values(q.get(timeout=TIMEOUT)) == [7] * 9


def refill(device, requests):
    buffer = private(device, [0] * 256)
    generations = [private(device, [number] * 256) for number in range(10)]
    with ferry.Stream(device) as stream:
        for number in range(1000):
            stream._sleep(0.0002)
            requests.put(buffer.copy_(generations[number % 10]))


def test_each_generation_of_a_refilled_buffer_arrives_although_the_sender_exits(device, arena):
    q = ferry.Queue(50, arena)
    sender = start("spawn", refill, str(device), q)
    for number in range(1000):
        assert values(q.get(timeout=TIMEOUT)) == [number % 10] * 256
    finish(sender)


def test_a_block_is_not_reused_while_the_receivers_stream_reads_it(device, arena, q):
    q.put(private(device, [1] * 500))
    result = private(device, [0] * 500)
    with ferry.Stream(device) as stream:
        received = q.get(timeout=TIMEOUT)
        stream._sleep(0.3)
        # This view tells tensorferry nothing, as a kernel would not.
        result.copy_(ferry.from_blob(received.data_ptr, 500, "int64", device=device))
        del received
    others = [shared(device, arena, [2] * 500) for _ in range(3)]
    stream.synchronize()
    assert (values(result), values(others[0])) == ([1] * 500, [2] * 500)


def send_and_stay(device, q, ready, behind=0):
    tensors = [private(device, [number] * 50) for number in range(20)]
    stream = ferry.backend(device).current_stream(device)
    for tensor in tensors:
        q.put(tensor)
    stream.synchronize()
    if behind:
        stream._sleep(behind)
        q.put(ferry.empty(50, "int64", device, q.arena).copy_(tensors[0]))
    q.put("last")
    ready.put(True)
    time.sleep(10 * TIMEOUT)


@pytest.mark.parametrize("behind", [0, 10 * TIMEOUT])
def test_a_killed_senders_messages_arrive_unless_its_device_had_not_written_them(
    device, arena, q, behind
):
    ready = ferry.Queue(arena=arena)
    sender = start("spawn", send_and_stay, str(device), q, ready, behind)
    ready.get(timeout=TIMEOUT)
    kill(sender)
    assert [values(q.get(timeout=TIMEOUT))[0] for _ in range(20)] == list(range(20))
    if behind:
        with pytest.raises(ferry.PeerDiedError, match="before its device had written"):
            q.get(timeout=TIMEOUT)
    assert q.get(timeout=TIMEOUT) == "last"
    eventually(lambda: arena.stats().live_bytes == 0)


def relay(inbox, outbox):
    outbox.put(part(inbox.get(timeout=TIMEOUT), 2, [3]), copy=False)


def overwrite(inbox):
    tensor = inbox.get(timeout=TIMEOUT)
    assert values(tensor) == [2, 3, 4]
    tensor.copy_(np.array([-1, -1, -1]))


@pytest.mark.parametrize("lent", [False, True])
def test_a_slice_is_relayed_by_a_process_that_exits(backend, device, arena, q, lent):
    if lent and "lending" not in backend.abilities:
        with pytest.raises(ferry.DeviceError, match="cannot lend"):
            ferry.lend(private(device, [1]))
        return
    tensor = private(device, range(6)) if lent else shared(device, arena, range(6))
    onward = ferry.Queue(arena=arena)
    q.put(ferry.lend(tensor) if lent else tensor, copy=False)
    finish(start("spawn", relay, q, onward))
    finish(start("spawn", overwrite, onward))
    assert (values(tensor), arena.stats().copied_bytes) == ([0, 1, -1, -1, -1, 5], 0)


def overwrite_argument(tensor):
    assert values(tensor) == [5, 5]
    tensor.copy_(np.array([6, 6]))


def test_an_argument_of_a_process_stays_shared(device, arena):
    tensor, later = shared(device, arena, [0, 0]), private(device, [5, 5])
    with ferry.Stream(device) as stream:
        stream._sleep(1)
        child = start("spawn", overwrite_argument, tensor.copy_(later))
    finish(child)
    assert values(tensor) == [6, 6]


def test_each_device_has_a_limit(device):
    arena = ferry.Arena(32 * MIB)
    assert arena.device_limit(device) == 32 * MIB
    held = ferry.empty(24 * MIB, "uint8", device, arena)
    with pytest.raises(ferry.ArenaFullError, match=f"on {device}: 16.0 MiB.*pid {os.getpid()}"):
        ferry.empty(16 * MIB, "uint8", device, arena)
    ferry.empty(24 * MIB, "uint8", "cpu", arena)
    del held
    assert ferry.empty(30 * MIB, "uint8", device, arena).nbytes == 30 * MIB
    assert arena.stats(device).reserved_bytes <= 32 * MIB
    arena.set_device_limit(device, 64 * MIB)
    assert ferry.empty(60 * MIB, "uint8", device, arena).nbytes == 60 * MIB


def test_idle_segments_go_back_and_descriptors_do_not_grow(device, arena):
    ferry.empty(1, "uint8", device, arena)
    before = descriptors()
    tensors = [ferry.empty(16, "uint8", device, arena) for _ in range(5000)]
    assert descriptors() <= before
    del tensors
    eventually(lambda: arena.stats(device).reserved_bytes == 0)


def churn(device, q, results, seed):
    """Sends and receives tensors whose elements all have the value that the message states."""
    choices = random.Random(seed)
    results.put("started")
    while True:
        value, length = choices.randrange(1 << 40), choices.choice([1, 100, 20_000])
        source = private(device, np.full(length, value))
        try:
            q.put((value, source if value % 2 else ferry.share(source, q.arena)), timeout=0.01)
            value, tensor = q.get(timeout=0.01)
            if set(values(tensor)) != {value}:
                results.put("wrong bytes")
        except (queue.Full, queue.Empty, ferry.PeerDiedError):
            pass


def test_kills_at_random_moments_leave_no_wrong_byte_and_no_leak(device):
    arena, moments = ferry.Arena(256 * MIB), random.Random(4)
    q, results = ferry.Queue(8, arena), ferry.Queue(arena=arena)
    for wave in range(6):
        workers = [start("spawn", churn, str(device), q, results, 3 * wave + n) for n in range(3)]
        assert [results.get(timeout=TIMEOUT) for _ in workers] == ["started"] * 3
        for worker in workers:
            time.sleep(moments.uniform(0.05, 0.15))
            assert worker.is_alive()
            kill(worker)
    while not q.empty():
        try:
            value, tensor = q.get(timeout=TIMEOUT)
            assert set(values(tensor)) == {value}
            del tensor
        except ferry.PeerDiedError:
            pass
    assert results.empty()
    eventually(lambda: arena.stats().live_bytes == 0)
