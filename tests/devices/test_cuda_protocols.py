"""`__cuda_stream__`, `__cuda_array_interface__` and DLPack's stream numbers, on a simulated device
that declares CUDA's DLPack type. Each case has a process of its own, where no other does."""

import sys
import types

import numpy as np
import pytest
from simulated import Simulation, sim
from support import finish, start
from support.orderings import OLD, completed, filled, snapshot
from test_ordering import assert_ordered

import tensorferry as ferry

DEVICE = "cudalike:0"
cudalike = Simulation("cudalike", "dlpack=2")


class Foreign:
    def __init__(self, stream, version=0):
        self.stream, self.version = stream, version

    def __cuda_stream__(self):
        return self.version, self.stream.handle


def streams_go_both_ways():
    ours = ferry.Stream(DEVICE)
    assert ours.__cuda_stream__() == (0, ours.handle)
    assert ferry.Stream.wrap(Foreign(ours), DEVICE) == ours
    second = Foreign(ferry.Stream("cudalike:1"))
    second.device_index = 1
    assert ferry.Stream.wrap(second, "cudalike:1") == second.stream
    with pytest.raises(ferry.DeviceError, match="is not of cudalike:0"):
        ferry.Stream.wrap(second, DEVICE)
    with pytest.raises(ValueError, match="version 1"):
        ferry.Stream.wrap(Foreign(ours, version=1), DEVICE)

    def read(tensor, writer):
        with ferry.Stream(DEVICE) as reader:
            reader.wait_stream(Foreign(writer))
            return snapshot(tensor)

    assert_ordered(read, cudalike)


def the_array_interface_counts_bytes_and_names_the_stream():
    tensor = ferry.from_dlpack(np.zeros((2, 3), "float32").T).to(DEVICE)
    assert tensor.__cuda_array_interface__ == {
        "version": 3,
        "shape": (3, 2),
        "typestr": "<f4",
        "data": (tensor.data_ptr, False),
        "strides": (4, 12),
        "stream": 1,
    }
    backend = ferry.backend("cudalike")
    with ferry.Stream(DEVICE) as stream:
        empty = backend.empty(0, "bool").__cuda_array_interface__
    assert [empty[it] for it in ("typestr", "data", "strides")] == ["|b1", (0, False), None]
    assert empty["stream"] == stream.handle
    assert not hasattr(backend.empty(1, "bfloat16"), "__cuda_array_interface__")


def dlpack_numbers_the_default_stream_one():
    tensor, asked = filled(DEVICE, OLD), []
    assert tensor.__dlpack_device__() == (2, 0)
    for number in (0, -2):
        with pytest.raises(ValueError, match="is no stream"):
            tensor.__dlpack__(stream=number)

    def producer_of(tensor, writer):
        def export(**options):
            asked.append(options["stream"])
            with writer:
                return tensor.__dlpack__(**options)

        return types.SimpleNamespace(__dlpack__=export, __dlpack_device__=lambda: (2, 0))

    def read_on_default(tensor, writer):
        return snapshot(ferry.from_dlpack(producer_of(tensor, writer)))

    def read_on_side(tensor, writer):
        with side:
            return read_on_default(tensor, writer)

    side = ferry.Stream(DEVICE)
    assert_ordered(read_on_default, cudalike)
    assert_ordered(read_on_side, cudalike)
    assert asked == [1, 1, side.handle, side.handle]


def a_future_finds_cupys_arrays_and_orders_its_stream():
    class Array:
        def __init__(self, tensor):
            self.__dlpack__ = tensor.__dlpack__

    def get_current_stream(_):
        return types.SimpleNamespace(ptr=current[-1].handle)

    def read(tensor, writer):
        current.append(writer)
        future = completed([Array(tensor)], ferry.Stream(DEVICE))
        current.append(ferry.Stream(DEVICE))
        future.wait()
        with current[-1]:
            return snapshot(tensor)

    current, cuda = [], types.SimpleNamespace(get_current_stream=get_current_stream)
    sys.modules["cupy"] = types.SimpleNamespace(ndarray=Array, cuda=cuda, __version__="13.0")
    assert_ordered(read, cudalike)


def run(case):
    ferry.load_plugin(cudalike.path())
    case()


@pytest.mark.parametrize(
    "case",
    [
        streams_go_both_ways,
        the_array_interface_counts_bytes_and_names_the_stream,
        dlpack_numbers_the_default_stream_one,
        a_future_finds_cupys_arrays_and_orders_its_stream,
    ],
)
def test_a_device_of_cudas_type_speaks_its_protocols(case):
    finish(start("spawn", run, case))


def test_other_devices_do_not_claim_to():
    assert not hasattr(filled(f"{sim.name}:0", OLD), "__cuda_array_interface__")
    assert not hasattr(ferry.Stream("sim:0"), "__cuda_stream__")
