"""As much of CuPy as the tests use, over the fake driver: flat arrays of bytes, a current stream of
its own, a pool that reuses memory at once, and DLPack."""

import contextlib
import ctypes
import threading
import types

import cuda_driver as cu

import tensorferry as ferry

__version__ = "13.0.0"

uint8 = "uint8"

_local = threading.local()
_pool = {}

_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Stream:
    def __init__(self, non_blocking=False, ptr=None):
        cu.start()
        self.ptr = cu.new_stream() if ptr is None else ptr
        self.device_id = 0 if ptr is None else -1

    def __cuda_stream__(self):
        return 0, self.ptr

    def synchronize(self):
        cu.call("cuStreamSynchronize", self.ptr)

    def __enter__(self):
        self._previous, _local.stream = get_current_stream(), self
        return self

    def __exit__(self, *exception):
        _local.stream = self._previous


Stream.null, Stream.ptds = Stream(ptr=0), Stream(ptr=2)


def get_current_stream(device_id=-1):
    return getattr(_local, "stream", Stream.null)


cuda = types.SimpleNamespace(
    Device=contextlib.nullcontext,
    ExternalStream=lambda ptr, _: Stream(ptr=ptr),
    Stream=Stream,
    get_current_stream=get_current_stream,
)


class ndarray:
    def __init__(self, address, nbytes, owner=None):
        self.data, self.nbytes, self._owner = types.SimpleNamespace(ptr=address), nbytes, owner

    def __del__(self):
        if self._owner is None and _pool is not None:
            _pool.setdefault(self.nbytes, []).append(self.data.ptr)

    def fill(self, byte):
        cu.fill(get_current_stream().ptr, self.data.ptr, self.nbytes, byte)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None, max_version=None):
        assert stream != 0
        if stream != -1:
            cu.call("cuEventRecord", event := cu.ask("cuEventCreate", 2), get_current_stream().ptr)
            cu.call("cuStreamWaitEvent", stream or 1, event, 0)
        view = ferry.from_blob(self.data.ptr, self.nbytes, uint8, owner=self)
        return view.__dlpack__(stream=-1, max_version=max_version)


def empty(nbytes, dtype):
    cu.start()
    free = _pool.get(nbytes)
    return ndarray(free.pop() if free else cu.allocate(nbytes), nbytes)


def copyto(target, source):
    cu.copy(get_current_stream().ptr, target.data.ptr, source.data.ptr, target.nbytes)


def from_dlpack(source):
    """The capsule stays unconsumed, so dropping it calls the deleter."""
    cu.start()
    assert source.__dlpack_device__() == (2, 0)
    capsule = source.__dlpack__(stream=get_current_stream().ptr or 1)
    data, _, _, shape, _, offset = (ctypes.c_size_t * 6).from_address(
        _pointer_of(capsule, b"dltensor")
    )
    return ndarray(data + offset, ctypes.c_size_t.from_address(shape).value, capsule)
