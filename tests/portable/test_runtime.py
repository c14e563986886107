"""What the device runtime does on every backend."""

import asyncio
import concurrent.futures
import itertools
import multiprocessing
import pickle
import threading
import time

import numpy as np
import pytest
from support.orderings import NEW, OLD, ORDERINGS, bytes_in, filled

import tensorferry as ferry

SLOW = 0.05
TIMEOUT = 60


def on_another_thread(work):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def in_child(method, work, *arguments):
    context = multiprocessing.get_context(method)
    with concurrent.futures.ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(work, *arguments).result(TIMEOUT)


def view(tensor, shape, strides=None, offset=0, **options):
    """`offset` counts bytes."""
    address = tensor.data_ptr + offset
    return ferry.from_blob(address, shape, tensor.dtype, strides, tensor.device, **options)


def test_the_backend_describes_its_devices(backend, device):
    assert backend.name in ferry.backends()
    assert (backend.is_available(), backend.unavailable_reason()) == (True, None)
    assert ferry.backend(device) is backend
    assert pickle.loads(pickle.dumps((backend, device))) == (backend, device)
    described = [backend.get_device_properties(it) for it in range(backend.device_count())]
    assert len({it.uuid for it in described}) == len(described)
    first = backend.get_device_properties(device)
    assert first == described[0] and first.name and first.total_memory > 0
    assert backend.get_compute_capability(0) == 10 * first.major + first.minor
    with pytest.raises(ferry.DeviceError, match="the last one is"):
        backend.set_device(backend.device_count())


def test_guards_nest_and_put_back_what_was_current_even_after_an_exception(backend):
    last = backend.device_count() - 1
    outer, inner = (ferry.Stream(f"{backend.name}:{last}") for _ in range(2))
    with pytest.raises(KeyError), backend.stream(outer):
        assert (backend.current_device(), backend.get_raw_stream()) == (last, outer.handle)
        with inner, backend.device(0), backend.stream(None):
            assert (backend.current_device(), backend.current_stream(last)) == (0, inner)
        assert (backend.current_device(), backend.current_stream()) == (last, outer)
        raise KeyError
    assert backend.current_device() == 0
    assert backend.current_stream(last) == backend.default_stream(last)


def test_what_is_current_belongs_to_one_thread(backend):
    last = backend.device_count() - 1
    stream = ferry.Stream(f"{backend.name}:{last}")

    def current():
        return backend.current_device(), backend.current_stream(last)

    assert on_another_thread(lambda: backend.set_stream(stream) or current()) == (last, stream)
    assert current() == (0, backend.default_stream(last))
    with stream:
        assert on_another_thread(current) == (0, backend.default_stream(last))


@pytest.mark.parametrize("read", ORDERINGS)
def test_a_read_comes_after_slow_work_on_another_stream(device, read):
    tensor, new, writer = filled(device, OLD), filled(device, NEW), ferry.Stream(device)
    writer._sleep(SLOW)
    with writer:
        tensor.copy_(new)
    seen, reader = read(tensor, writer)
    reader.synchronize()
    assert bytes_in(seen) == {NEW}


def test_slow_work_is_not_reported_as_finished_early(device):
    stream, began = ferry.Stream(device), time.monotonic()
    stream._sleep(SLOW)
    event = stream.record_event()
    while not (event.query() or stream.query()):
        time.sleep(0.001)
    assert time.monotonic() - began >= SLOW


def test_events_time_the_work_between_them_or_say_that_they_cannot(backend, device):
    if "streams" in backend.abilities and "timing" not in backend.abilities:
        with pytest.raises(ferry.DeviceError, match="cannot time"):
            ferry.Event(device, enable_timing=True)
        return
    stream = ferry.Stream(device)
    start = stream.record_event(ferry.Event(device, enable_timing=True))
    stream._sleep(SLOW)
    end = stream.record_event(ferry.Event(device, enable_timing=True))
    end.synchronize()
    assert start.elapsed_time(end) >= SLOW * 900


def test_a_raw_handle_wraps_as_the_same_stream(device):
    stream = ferry.Stream(device)
    assert {ferry.Stream.wrap(stream.handle, device)} == {stream}
    with pytest.raises(ValueError, match="needs its device"):
        ferry.Stream.wrap(stream.handle)


GRID = np.arange(120 * 90, dtype="int32").reshape(120, 90)


@pytest.mark.parametrize(
    "array",
    [GRID, GRID.T, GRID[::-1, ::3], GRID[5:9, 7:], GRID[:0], GRID[3, 4, ...], GRID % 3 == 0],
    ids=["plain", "transposed", "reversed", "window", "empty", "scalar", "bool"],
)
def test_any_layout_goes_round_every_device_unchanged(backend, array):
    tensor = ferry.from_dlpack(array)
    for index in range(backend.device_count()):
        tensor = tensor.to(f"{backend.name}:{index}", non_blocking=True)
        assert (tensor.device.index, tensor.shape) == (index, array.shape)
    np.testing.assert_array_equal(tensor.to("cpu").numpy(), array, strict=True)


def test_writing_through_a_view_leaves_its_gaps_alone(device):
    whole, expected = ferry.from_dlpack(GRID.copy()).to(device), GRID.copy()
    view(whole, (60, 10), (180, 3), offset=4, owner=whole).copy_(-GRID[:60, :10])
    expected[::2, 1:31:3] = -GRID[:60, :10]
    np.testing.assert_array_equal(whole.to("cpu").numpy(), expected)


def test_a_freed_block_is_cached_until_the_cache_is_emptied(backend):
    backend.empty_cache()
    before, address = backend.memory_stats(), backend.empty(3 << 20, "uint8").data_ptr
    assert backend.empty(3 << 20, "uint8").data_ptr == address
    after = backend.memory_stats()
    assert (after.hits - before.hits, after.misses - before.misses) == (1, 1)
    assert after.reserved_bytes - after.allocated_bytes == 3 << 20
    backend.empty_cache()
    assert backend.memory_stats().reserved_bytes <= before.reserved_bytes


def test_running_out_of_memory_is_an_error_that_the_device_survives(backend, device):
    retries = backend.memory_stats().retries
    with pytest.raises(MemoryError, match="out of memory") as caught:
        backend.empty(1 << 56, "uint8")
    assert isinstance(caught.value, ferry.Error)
    assert backend.memory_stats().retries == retries + 1
    assert bytes_in(filled(device, NEW)) == {NEW}


def test_a_block_is_not_reused_under_a_copy_that_has_yet_to_read_it(device):
    source, target, side = filled(device, NEW), filled(device, 0), ferry.Stream(device)
    side._sleep(SLOW)
    with side:
        target.copy_(source)
    del source
    successors = [filled(device, OLD) for _ in range(4)]
    side.synchronize()
    assert (bytes_in(target), bytes_in(successors[0])) == ({NEW}, {OLD})


def test_a_pointer_is_traced_to_its_device_if_the_backend_can_tell(backend, device):
    tensor, host = filled(device, NEW), np.zeros(4, "u1")
    assert ferry.device_of(host.ctypes.data) == "cpu"
    if "pointer_lookup" in backend.abilities:
        assert ferry.device_of(tensor.data_ptr + 255) == device
        assert ferry.from_blob(tensor.data_ptr, 256, "uint8").device == device
        with pytest.raises(ferry.DeviceError, match=f"of {device}, not of cpu"):
            ferry.from_blob(tensor.data_ptr, 256, "uint8", device="cpu")
        with pytest.raises(ferry.DeviceError, match=f"of cpu, not of {device}"):
            ferry.from_blob(host.ctypes.data, 4, "uint8", device=device)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[::5])
def test_the_deleter_runs_once_after_every_view_and_export(backend, device, order):
    memory, deleted = filled(device, NEW), []
    views = [view(memory, 256, deleter=deleted.append)]
    views.append(view(views[0], 10, 2, offset=5, owner=views[0]))
    views.append(views[1].__dlpack__())
    views.append(ferry.from_dlpack(views[0].__dlpack__(max_version=(1, 0))))
    for index in order:
        backend.empty_cache()
        assert deleted == []
        views[index] = None
    # Each export that is let go may hand the next hold to the device's thread.
    for _ in views:
        backend.empty_cache()
    assert deleted == [memory.data_ptr]


def test_the_deleter_runs_after_the_work_of_a_recorded_stream(device):
    memory, side, deleted = filled(device, NEW), ferry.Stream(device), threading.Event()
    tensor, began = view(memory, 256, deleter=lambda _: deleted.set()), time.monotonic()
    side._sleep(SLOW)
    tensor.record_stream(side)
    del tensor
    assert deleted.wait(TIMEOUT)
    assert time.monotonic() - began >= SLOW


def test_dlpack_describes_the_same_memory_or_a_copy_on_request(device):
    tensor = ferry.from_dlpack(GRID.T).to(device)
    same = ferry.from_dlpack(tensor.__dlpack__(max_version=(1, 0)))
    for name in ("data_ptr", "device", "shape", "strides", "dtype"):
        assert getattr(same, name) == getattr(tensor, name)
    assert ferry.from_dlpack(tensor.__dlpack__(copy=True)).data_ptr != tensor.data_ptr
    on_host = ferry.from_dlpack(tensor.__dlpack__(dl_device=(1, 0)))
    np.testing.assert_array_equal(on_host.numpy(), GRID.T)


def test_a_pickled_tensor_comes_back_on_its_device(device):
    copy = pickle.loads(pickle.dumps(filled(device, NEW)))
    assert (copy.device, bytes_in(copy)) == (device, {NEW})


def test_callbacks_get_a_fresh_stream_that_is_put_away_afterwards(backend, device):
    future = ferry.Future(devices=[device])
    child = future.then(lambda _: backend.current_stream(device))
    future.set_result(None)
    assert child.wait() != backend.current_stream(device) == backend.default_stream(device)


def test_awaiting_a_queue_gives_a_tensor_that_is_finished(device):
    queue, writer = ferry.Queue(arena=ferry.Arena()), ferry.Stream(device)
    tensor, new = filled(device, OLD), filled(device, NEW)
    writer._sleep(SLOW)
    with writer:
        queue.put(tensor.copy_(new))
    assert bytes_in(asyncio.run(asyncio.wait_for(queue.get_async(), TIMEOUT))) == {NEW}


def ask_worker(name):
    worker = ferry.backend(name).Worker
    inherited = worker.current_device()
    worker.set_device(0)
    return inherited, worker.current_device(), worker.get_device_properties(inherited)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_helper_process_has_its_parents_view(backend, method):
    last = backend.device_count() - 1
    with backend.device(last):
        answers = in_child(method, ask_worker, backend.name)
    assert answers == (last, 0, backend.get_device_properties(last))


def test_a_child_forked_after_the_driver_started_gets_an_error(device):
    filled(device, NEW)
    with pytest.raises(ferry.DeviceError, match=r"forked.*spawn"):
        in_child("fork", filled, device, NEW)
