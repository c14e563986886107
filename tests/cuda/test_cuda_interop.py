"""Pointers, streams and tensors that other CUDA libraries give and take."""

import contextlib
import sys
import threading
import time
import types
from ctypes import byref, c_int

import cuda_driver as cu
import pytest
from support import eventually, finish, start

import tensorferry as ferry

N = 4096


def zeroes(cuda):
    tensor = cuda.empty(N, "uint8")
    cu.fill(0, tensor.data_ptr, N, 0)
    cuda.synchronize()
    return tensor


def test_a_foreign_pointer_is_found_and_freed_after_the_work_on_it():
    address, stream, freed = cu.allocate(N, 3), cu.new_stream(), []
    tensor = ferry.from_blob(address + 96, (10, 100), "int32", deleter=freed.append)
    assert tensor.device == ferry.device_of(address) == ferry.Device("cuda:0")
    assert set(tensor.to("cpu").numpy().flat) == {0x03030303}
    tensor.record_stream(ferry.Stream.wrap(stream, "cuda:0"))
    with cu.held(stream):
        del tensor
        assert not freed
    eventually(lambda: freed == [address + 96])


def test_the_per_thread_stream_is_outlasted_whichever_thread_drops_the_tensor(cuda):
    freed = []
    tensors = [ferry.from_blob(cu.allocate(N), N, "uint8", deleter=freed.append)]
    tensors[0].record_stream(ferry.Stream.wrap(2, "cuda:0"))
    with cu.held(2):
        (other := threading.Thread(target=tensors.clear)).start()
        other.join()
        assert not freed
    cuda.synchronize()
    eventually(lambda: freed)


def test_the_array_interface_describes_the_view_and_names_the_current_stream():
    address = cu.allocate(N)
    tensor = ferry.from_blob(address + 8, (3, 4), "float16", strides=(1, 10))
    assert tensor.__cuda_array_interface__ == {
        "version": 3,
        "shape": (3, 4),
        "typestr": "<f2",
        "data": (address + 8, False),
        "strides": (2, 20),
        "stream": 1,
    }
    with ferry.Stream("cuda:0") as stream:
        assert tensor.__cuda_array_interface__["stream"] == stream.handle > 2
        assert stream.__cuda_stream__() == (0, stream.handle)
    assert not hasattr(ferry.from_blob(address, 1, "bfloat16"), "__cuda_array_interface__")


@pytest.mark.parametrize("number", [None, 1, 2, "a handle"])
def test_dlpack_holds_the_consumers_stream_back_and_not_the_host(cuda, number):
    number = cu.new_stream() if number == "a handle" else number
    tensor, seen = zeroes(cuda), cu.allocate(N, 0)
    assert tensor.__dlpack_device__() == (2, 0)
    with ferry.Stream("cuda:0") as ours, cu.held(ours.handle):
        cu.fill(ours.handle, tensor.data_ptr, N, 1)
        capsule = tensor.__dlpack__(stream=number)
        cu.copy(number or 0, seen, tensor.data_ptr, N)
        assert not cu.is_idle(number or 0)
    assert cu.read(seen, N, number or 0) == {1}
    del capsule


def test_dlpack_orders_nothing_for_minus_one_and_refuses_zero(cuda):
    tensor = zeroes(cuda)
    with ferry.Stream("cuda:0") as ours, cu.held(ours.handle):
        cu.fill(ours.handle, tensor.data_ptr, N, 1)
        capsule = tensor.__dlpack__(stream=-1)
        assert cu.read(tensor.data_ptr, N) == {0}
    with pytest.raises(ValueError, match="0 is no stream of cuda:0"):
        tensor.__dlpack__(stream=0)
    del capsule


def test_a_producer_is_told_the_current_stream_and_one_for_the_default(cuda):
    tensor, told = zeroes(cuda), []

    class Producer:
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, *, stream, **options):
            told.append(stream)
            return tensor.__dlpack__(stream=-1, **options)

    assert ferry.from_dlpack(Producer()).data_ptr == tensor.data_ptr
    with ferry.Stream("cuda:0") as stream:
        ferry.from_dlpack(Producer())
    assert told == [1, stream.handle]


def check_the_current_device():
    """In a process of its own, with a stand-in that switches devices as late as torch does."""
    cuda, pending = ferry.backend("cuda"), []

    def has_context(index):
        cu.call("cuDevicePrimaryCtxGetState", index, byref(c_int()), byref(is_active := c_int()))
        return is_active.value

    def current_device():
        return pending[0] if pending else cu.ask("cuCtxGetDevice")

    def set_device(index):
        pending.clear()
        cu.start(index)

    @contextlib.contextmanager
    def device(index):
        previous = current_device()
        set_device(index)
        yield
        set_device(previous) if has_context(previous) else pending.append(previous)

    def agreed():
        assert ferry.Device("cuda").index == cuda.current_device() == current_device()
        return current_device()

    calls = {"current_device": current_device, "set_device": set_device, "device": device}
    sys.modules["torch"] = types.SimpleNamespace(cuda=types.SimpleNamespace(**calls))
    # As after `torch.ones(1, device="cuda:1")`.
    cu.start(1)
    pending.append(0)
    assert agreed() == 0
    for guard in (cuda.device(1), ferry.Stream("cuda:1")):
        with guard:
            assert agreed() == 1
        assert agreed() == 0 and not has_context(0)
    cuda.set_device(1)
    assert agreed() == 1


def test_once_torch_has_started_both_mean_the_same_gpu_by_cuda(two_gpus):
    finish(start("spawn", check_the_current_device))


def test_waiting_for_the_gpu_takes_no_core(cuda):
    stream, spent = cu.new_stream(), []

    def wait():
        cuda.synchronize(0)
        spent.append(time.thread_time())

    cuda.synchronize(0)
    waits = cu.is_fake() and cu.calls("cuCtxSynchronize")
    with cu.held(stream):
        (waiter := threading.Thread(target=wait)).start()
        waiter.join(0.5)
        # The fake does not spin in that call, as the real driver does.
        assert waiter.is_alive() and waits == (cu.is_fake() and cu.calls("cuCtxSynchronize"))
    waiter.join()
    assert spent[0] < 0.1
