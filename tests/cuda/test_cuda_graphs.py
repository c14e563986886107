"""Nothing that tensorferry does in the background ruins a graph that is being captured."""

import contextlib
import queue
import sys
import threading
import time
import types
from ctypes import byref, c_size_t

import cuda_driver as cu
import pytest
from support import MIB, eventually, finish, start

import tensorferry as ferry

N = 4096
GLOBAL_MODE, CAPTURE_INVALIDATED = 0, 901


@contextlib.contextmanager
def capture(stream, expected=0):
    cu.call("cuStreamBeginCapture_v2", stream, GLOBAL_MODE)
    try:
        yield
    finally:
        code = cu.attempt("cuStreamEndCapture", stream, byref(c_size_t()))
    assert code == expected


def watched(freed):
    return ferry.from_blob(cu.allocate(N), N, "uint8", deleter=freed.append)


def exported(freed):
    """As a library has it whose streams we cannot list."""
    return watched(freed).__dlpack__()


@pytest.mark.parametrize("question", ["context", "stream", "event"])
def test_the_driver_ruins_a_capture_that_is_waited_for_or_asked_about(question):
    stream, event = cu.new_stream(), cu.ask("cuEventCreate", 2)
    with capture(stream):
        cu.call("cuEventRecord", event, stream)
        cu.call("cuStreamIsCapturing", stream, byref(c_size_t()))
    calls = {
        "context": ["cuCtxSynchronize"],
        "stream": ["cuStreamQuery", stream],
        "event": ["cuEventQuery", event],
    }
    with capture(stream, expected=CAPTURE_INVALIDATED):
        cu.call("cuEventRecord", event, stream)
        assert cu.attempt(*calls[question]) != 0


def test_no_drop_ruins_a_capture_and_each_is_released_at_the_programs_next_wait(q):
    freed, stream = [], cu.new_stream()
    ours, others = [exported(freed), watched(freed)], [exported(freed)]
    ours[-1].record_stream(ferry.Stream.wrap(stream, "cuda:0"))
    with capture(stream):
        ours.clear()
        (other := threading.Thread(target=others.clear)).start()
        other.join()
        # Time for a wrong wait to happen.
        time.sleep(0.05)
        assert not freed
    eventually(lambda: len(freed) == 1)

    def get_in_vain():
        with pytest.raises(queue.Empty):
            q.get_nowait()
        return len(freed) == 3

    eventually(get_in_vain)


def test_a_thread_that_is_waiting_in_get_ruins_no_capture(q):
    given, stream = exported([]), cu.new_stream()
    (reader := threading.Thread(target=q.get)).start()
    time.sleep(0.2)
    try:
        with capture(stream):
            del given
            time.sleep(0.3)
    finally:
        q.put(None)
        reader.join()


def test_exports_alone_release_earlier_ones():
    freed = []
    for _ in range(20):
        exported(freed)
    eventually(lambda: freed)


def test_a_stream_that_is_capturing_keeps_what_its_earlier_work_uses():
    freed, stream = [], cu.new_stream()
    tensor = watched(freed)
    tensor.record_stream(ferry.Stream.wrap(stream, "cuda:0"))
    with cu.held(stream):
        with capture(stream):
            del tensor
        time.sleep(0.05)
        assert not freed
    eventually(lambda: freed)


def check_torchs_streams():
    """In a process of its own, with a stand-in that has torch's pools of streams."""
    cu.start()
    pools = {priority: [cu.new_stream() for _ in range(32)] for priority in (-1, 0)}

    class Stream:
        priority_range = staticmethod(lambda: (0, -1))

        def __init__(self, index, priority):
            pools[priority].append(pools[priority].pop(0))
            self.cuda_stream = pools[priority][-1]

    sys.modules["torch"] = types.SimpleNamespace(cuda=types.SimpleNamespace(Stream=Stream))
    freed, side, capturing = [], pools[-1][7], pools[0][3]
    given = eval(
        "export()", {"__name__": "torch.utils.dlpack", "export": watched(freed).__dlpack__}
    )
    waits = cu.calls("cuCtxSynchronize")
    with cu.held(side):
        with capture(capturing):
            del given
            time.sleep(0.05)
        time.sleep(0.05)
        assert not freed
    eventually(lambda: freed)
    assert cu.calls("cuCtxSynchronize") == waits


def test_what_torch_had_outlasts_its_side_streams_with_no_wait_for_the_context(fake):
    finish(start("spawn", check_torchs_streams))


def test_what_any_thread_drops_during_an_announced_capture_is_released_after_it(cuda):
    freed, stream = [], cu.new_stream()
    ours, others = [exported(freed)], [exported(freed)]
    ours.append(ferry.from_blob(cu.allocate(N), N, "uint8", deleter=freed.append))
    ours[-1].record_stream(ferry.Stream.wrap(stream, "cuda:0"))
    with cuda.capturing():
        with cuda.capturing(0), capture(stream):
            ours.clear()
            (other := threading.Thread(target=others.clear)).start()
            other.join()
        # Time for a wrong deleter to run.
        time.sleep(0.05)
        assert not freed
    cuda.synchronize()
    eventually(lambda: len(freed) == 3)


def test_giving_idle_memory_back_ruins_no_capture(fake, cuda, arena):
    ferry.empty(N, "uint8", "cuda:0", arena)
    ferry.empty(MIB, "uint8", arena=arena).pin_memory("cuda:0")
    cuda.empty_cache()
    unmapped, unpinned = cu.calls("cuMemUnmap"), cu.calls("cuMemHostUnregister")
    with capture(cu.new_stream()):
        eventually(lambda: cu.calls("cuMemUnmap") > unmapped)
        eventually(lambda: cu.calls("cuMemHostUnregister") > unpinned)
