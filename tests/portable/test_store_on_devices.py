"""Versions of device tensors. Children are spawned: a driver does not survive a fork."""

import uuid

import numpy as np
from support import TIMEOUT, eventually, finish, kill, start
from support.orderings import bytes_in

import tensorferry as ferry


def private(device, value):
    return ferry.backend(device).empty(1000, "int64", device).copy_(np.full(1000, value))


def test_a_device_version_is_copied_once_and_freed_with_its_last_holder(device, arena):
    arena.store.put("w", private(device, 1))
    first, again = arena.store.get("w"), arena.store.get("w")
    assert (first.device, first.data_ptr) == (device, again.data_ptr)
    arena.store.put("w", private(device, 2))
    assert (bytes_in(first), bytes_in(arena.store.get("w"))) == ({1}, {2})
    assert arena.stats(device).copied_bytes == 16_000
    del first, again
    eventually(lambda: arena.stats().live_bytes == 8000)
    arena.store.delete("w")
    eventually(lambda: arena.stats().live_bytes == 0)


def _publish(name, device):
    arena = ferry.Arena.open(name)
    device = ferry.Device(device)
    tensor, new = private(device, 1), private(device, 2)
    with ferry.Stream(device) as stream:
        stream._sleep(0.2)
        arena.store.put("w", tensor.copy_(new, non_blocking=True))
    arena.queue("done").put(None)
    arena.queue("never").get()


def _read(name, device):
    tensor = ferry.Arena.open(name).store.get("w")
    assert (str(tensor.device), bytes_in(tensor)) == (device, {2})


def test_a_version_has_its_streams_work_and_outlives_its_writer(device):
    arena = ferry.Arena.open(name := str(uuid.uuid4()))
    writer = start("spawn", _publish, name, str(device))
    arena.queue("done").get(timeout=TIMEOUT)
    kill(writer)
    finish(start("spawn", _read, name, str(device)))
