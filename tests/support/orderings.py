"""Ways to read a tensor that a slow stream is still writing, each of which must wait for it.

Each takes the tensor and that stream, and returns a copy and the stream after which it is ready.
`portable/test_runtime.py` runs them on any backend, and `devices/test_ordering.py` shows that
each goes wrong once its wait is taken out.
"""

import asyncio
import threading
import types

import numpy as np

import tensorferry as ferry

OLD, NEW = 1, 7
ORDERINGS = []


def filled(device, byte, nbytes=256):
    return ferry.backend(device).empty(nbytes, "uint8", device).copy_(np.full(nbytes, byte, "u1"))


def bytes_in(tensor):
    return set(tensor.to("cpu").numpy().tolist())


def snapshot(tensor):
    backend = ferry.backend(tensor.device)
    copy = backend.empty(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)
    return copy, backend.current_stream(tensor.device)


def completed(value, writer):
    future = ferry.Future()
    with writer:
        future.set_result(value)
    return future


def ordering(read):
    ORDERINGS.append(read)
    return read


@ordering
def wait_stream(tensor, writer):
    with ferry.Stream(tensor.device) as reader:
        reader.wait_stream(writer)
        return snapshot(tensor)


@ordering
def wait_event(tensor, writer):
    with ferry.Stream(tensor.device) as reader:
        reader.wait_event(writer.record_event())
        return snapshot(tensor)


@ordering
def event_wait(tensor, writer):
    event = ferry.Event(tensor.device)
    with writer:
        event.record()
    event.wait()
    return snapshot(tensor)


@ordering
def stream_synchronize(tensor, writer):
    writer.synchronize()
    return snapshot(tensor)


@ordering
def event_synchronize(tensor, writer):
    writer.record_event().synchronize()
    return snapshot(tensor)


@ordering
def device_synchronize(tensor, writer):
    ferry.backend(tensor.device).synchronize(tensor.device)
    return snapshot(tensor)


@ordering
def copy_to_the_host(tensor, writer):
    with writer:
        copy = ferry.from_dlpack(np.zeros(tensor.shape, "u1")).copy_(tensor)
    return copy, ferry.backend("cpu").current_stream()


@ordering
def future_wait(tensor, writer):
    return snapshot(completed(tensor, writer).wait())


@ordering
def future_of_a_nested_value(tensor, writer):
    value = {"outputs": [(1, types.SimpleNamespace(logits=tensor))]}
    value["itself"] = value
    completed(value, writer).result()
    return snapshot(tensor)


@ordering
def future_on_another_thread(tensor, writer):
    future = ferry.Future(devices=[tensor.device])

    def complete():
        with writer:
            future.set_result(tensor)

    threading.Thread(target=complete).start()
    return snapshot(future.wait())


@ordering
def future_awaited(tensor, writer):
    async def read():
        return snapshot(await completed(tensor, writer))

    return asyncio.run(read())


@ordering
def future_callback(tensor, writer):
    return completed(tensor, writer).then(lambda it: snapshot(it.value())).value()


@ordering
def future_chain(tensor, writer):
    future = ferry.Future()
    last = future.then(ferry.Future.value).then(ferry.Future.value)
    with writer:
        future.set_result(tensor)
    return snapshot(last.wait())


@ordering
def wait_all(tensor, writer):
    return snapshot(ferry.wait_all([completed(1, writer), completed(tensor, writer)])[1])


@ordering
def collect_all(tensor, writer):
    return snapshot(ferry.collect_all([completed(tensor, writer)]).wait()[0].wait())


@ordering
def dlpack_with_the_consumers_stream(tensor, writer):
    reader = ferry.Stream(tensor.device)
    with writer:
        capsule = tensor.__dlpack__(stream=reader.handle, max_version=(1, 0))
    with reader:
        return snapshot(ferry.from_dlpack(capsule))


@ordering
def dlpack_with_no_stream(tensor, writer):
    with writer:
        capsule = tensor.__dlpack__()
    return snapshot(ferry.from_dlpack(capsule))
