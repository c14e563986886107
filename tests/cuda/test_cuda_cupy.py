"""CuPy arrays: CuPy's own on a real driver, and a stand-in's on the fake."""

import cuda_driver as cu
import pytest
from support import TIMEOUT, eventually, finish, start

import tensorferry as ferry

N = 1 << 20


def full(cupy, byte):
    array = cupy.empty(N, cupy.uint8)
    # So that the kernels are loaded before any stream is held. Filling with zero needs none.
    array.fill(1)
    array.fill(byte)
    cupy.copyto(cupy.empty(N, cupy.uint8), array)
    cupy.cuda.get_current_stream().synchronize()
    return array


def describe_arrival(q, back):
    array = q.get(timeout=TIMEOUT)
    import cupy

    seen = cupy.empty(N, cupy.uint8)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.copyto(seen, array)
        stream.synchronize()
    cu.start()
    back.put((type(array) is cupy.ndarray, cu.read(seen.data.ptr, N)))


@pytest.mark.parametrize("route", ["copied", "shared", "lent"])
def test_an_array_arrives_as_one_after_the_work_on_cupys_stream(cupy, arena, q, back, route):
    array = full(cupy, 0)
    receiver = start("spawn", describe_arrival, q, back)
    if route == "shared":
        array = ferry.share(array, arena)
        assert type(array) is cupy.ndarray
        cu.call("cuCtxSynchronize")
    with cupy.cuda.Stream(non_blocking=True) as stream, cu.held(stream.ptr):
        array.fill(7)
        q.put(ferry.lend(array) if route == "lent" else array)
    assert back.get(timeout=TIMEOUT) == (True, {7})
    assert arena.stats().copied_bytes == (0 if route == "lent" else N)
    finish(receiver)


def test_the_sender_may_overwrite_its_array_as_soon_as_put_returns(cupy, q):
    array = full(cupy, 1)
    with cupy.cuda.Stream(non_blocking=True) as stream, cu.held(stream.ptr):
        q.put(array)
        array.fill(2)
    received = q.get(timeout=TIMEOUT)
    assert cu.read(received.data.ptr, N) == {1}


def test_an_array_may_be_overwritten_as_soon_as_a_copy_of_it_has_begun(cupy, cuda):
    array, target = full(cupy, 1), cuda.empty(N, "uint8")
    with cupy.cuda.Stream(non_blocking=True) as stream, cu.held(0):
        target.copy_(array)
        assert not cu.is_idle(stream.ptr)
        array.fill(2)
    assert cu.read(target.data_ptr, N) == {1}
    stream.synchronize()


def test_a_block_is_not_reused_while_cupys_kernel_still_reads_it(cupy, arena, q):
    seen = full(cupy, 0)
    q.put(full(cupy, 1))
    array = q.get(timeout=TIMEOUT)
    address, stream = array.data.ptr, cupy.cuda.Stream(non_blocking=True)
    with cu.held(stream.ptr):
        with stream:
            cupy.copyto(seen, array)
        del array
        others = [ferry.empty(N, "uint8", "cuda:0", arena) for _ in range(3)]
        assert address not in [it.data_ptr for it in others]
    assert cu.read(seen.data.ptr, N, stream.ptr) == {1}
    del others
    eventually(lambda: arena.stats().live_bytes == 0)


def test_a_future_orders_cupys_streams(cupy):
    array, seen, future = full(cupy, 0), full(cupy, 0), ferry.Future()
    with cupy.cuda.Stream(non_blocking=True) as writing, cu.held(writing.ptr):
        array.fill(3)
        future.set_result(array)
        with cupy.cuda.Stream(non_blocking=True) as reading:
            cupy.copyto(seen, future.wait())
            assert not cu.is_idle(reading.ptr)
    assert cu.read(seen.data.ptr, N, reading.ptr) == {3}


def test_a_callback_runs_on_a_fresh_stream_for_cupy_too(cupy, cuda):
    future, before = ferry.Future(), cupy.cuda.get_current_stream().ptr
    seen = future.then(lambda _: (cupy.cuda.get_current_stream().ptr, cuda.current_stream().handle))
    future.set_result(full(cupy, 3))
    theirs, ours = seen.wait()
    assert theirs == ours != before == cupy.cuda.get_current_stream().ptr


def test_an_older_cupy_hinders_no_other_tensor(cupy, ferried, monkeypatch):
    monkeypatch.setattr(cupy, "__version__", "12.3.0")
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: cupy.cuda.Stream.null)
    assert ferried(ferry.empty(N, "uint8", device="cuda:0")).shape == (N,)


def test_dlpack_goes_both_ways_uncopied_and_in_order(cupy, cuda):
    array = full(cupy, 0)
    with cupy.cuda.Stream(non_blocking=True) as stream, cu.held(stream.ptr):
        array.fill(4)
        tensor = ferry.from_dlpack(array)
        assert not cuda.current_stream().query()
    assert set(tensor.to("cpu").numpy()) == {4}
    assert cupy.from_dlpack(tensor).data.ptr == tensor.data_ptr == array.data.ptr


def test_strided_arrays_and_the_array_interface_work_with_real_kernels(real, cupy, ferried):
    array = cupy.arange(6000, dtype=cupy.float32).reshape(20, 300)
    for view in (array, array.T, array[3:, ::7], array[::-1], array[0, 0], array[:0]):
        assert cupy.array_equal(ferried(view), view)
    tensor = ferry.from_dlpack(array.T)
    assert cupy.asarray(tensor).data.ptr == array.data.ptr
    assert cupy.array_equal(cupy.asarray(tensor), array.T)
