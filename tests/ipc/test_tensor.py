"""`ferry.Tensor`, `empty` and `from_dlpack`."""

import copy
import hashlib
import pickle
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorferry as ferry


def test_empty_describes_itself():
    tensor = ferry.empty((2, 3))
    assert (tensor.shape, tensor.strides, tensor.nbytes) == ((2, 3), (3, 1), 24)
    assert (tensor.dtype, tensor.device) == ("float32", "cpu")
    assert [ferry.empty(shape).shape for shape in (5, (), [0, 2], torch.Size([1]))] == [
        (5,),
        (),
        (0, 2),
        (1,),
    ]


def test_dtypes_of_numpy_and_torch_are_understood():
    spellings = ["int16", "i2", np.int16, np.dtype("int16"), torch.int16]
    assert {ferry.empty(1, dtype).dtype for dtype in spellings} == {"int16"}
    assert ferry.empty(1, torch.bfloat16).numpy().dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        (((2**40, 2**40),), ValueError, "overflows"),
        (((0, 2**62, 2**62),), ValueError, "overflows"),
        ((2**100,), ValueError, "overflows"),
        (((2, -1),), ValueError, "negative"),
        (((1,) * 65,), ValueError, "64 dimensions"),
        (((1.5,),), TypeError, "integers"),
        ((1, "float33"), ValueError, "float33"),
        ((1, ">f4"), ValueError, ">f4"),
        ((1, object), ValueError, "object"),
        ((1, "float32", "abacus"), ferry.DeviceError, "abacus"),
        ((2**60, "uint8"), ferry.ArenaFullError, "asked"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, error, cause):
    with pytest.raises(error, match=cause):
        ferry.empty(*arguments)


def test_every_protocol_shows_the_same_memory(ferried, arena):
    tensor = ferry.empty((2, 3), "int32", arena=arena)
    received = ferried(tensor, copy=False)
    assert type(received) is ferry.Tensor
    tensor.numpy()[:] = [[1, 2, 3], [4, 5, 6]]
    # In older versions, what NumPy takes by DLPack is always read-only.
    is_writable = np.from_dlpack(np.ones(1)).flags.writeable
    by_numpy = np.from_dlpack if is_writable else np.asarray
    for way in (np.asarray, by_numpy, torch.from_dlpack, memoryview, ferry.Tensor.numpy):
        view = way(received)
        view[1, 2] += 1
        assert view.tolist() == tensor.numpy().tolist()
    assert tensor.numpy()[1, 2] == 11


def test_from_dlpack_wraps_without_a_copy_and_lets_go():
    array = np.arange(12.0).reshape(3, 4)[::-1, 1::2]
    references = sys.getrefcount(array)
    tensor = ferry.from_dlpack(array)
    assert (tensor.data_ptr, tensor.strides) == (array.ctypes.data, (-4, 2))
    unused_capsule = tensor.__dlpack__()
    del tensor
    assert sys.getrefcount(array) > references
    del unused_capsule
    assert sys.getrefcount(array) == references


def test_from_dlpack_outlives_a_torch_tensor_being_rebound():
    original = torch.arange(100_000.0)
    tensor = ferry.from_dlpack(original)
    original.set_(torch.zeros(100_000))
    assert tensor.numpy()[-1] == 99_999


def test_from_dlpack_refuses_what_is_not_dlpack():
    capsule = np.ones(1).__dlpack__()
    assert ferry.from_dlpack(capsule).shape == (1,)
    with pytest.raises(ValueError, match="unused DLPack capsule"):
        ferry.from_dlpack(capsule)
    with pytest.raises(TypeError, match="list does not support DLPack"):
        ferry.from_dlpack([1])


def test_read_only_is_kept_by_every_protocol():
    tensor = ferry.from_dlpack(np.frombuffer(bytes(16)))
    assert not tensor.numpy().flags.writeable
    assert memoryview(tensor).readonly
    with pytest.raises(BufferError, match="read-only"):
        tensor.__dlpack__()
    # Older versions do not take the flag from DLPack.
    if np.lib.NumpyVersion(np.__version__) >= "2.3.0":
        assert not np.from_dlpack(tensor).flags.writeable
        assert np.from_dlpack(tensor, copy=True).flags.writeable


def test_a_buffer_that_must_be_contiguous_is_refused_rather_than_wrong():
    array = np.arange(6, dtype="u1").reshape(2, 3)
    assert hashlib.md5(ferry.from_dlpack(array)).digest() == hashlib.md5(array).digest()
    assert bytes(ferry.from_dlpack(array.T)) == array.T.tobytes()
    with pytest.raises(BufferError, match="not contiguous"):
        hashlib.md5(ferry.from_dlpack(array.T))


def test_outside_a_queue_a_tensor_is_pickled_by_value():
    tensor = ferry.from_dlpack(np.arange(6).reshape(2, 3).T)
    for twin in (pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor)):
        assert twin.data_ptr != tensor.data_ptr
        assert twin.numpy().tolist() == tensor.numpy().tolist()
