"""Topics, pipes and keyed tensors on a device. Children are spawned, as a driver needs."""

import os
import queue
import signal

import numpy as np
import pytest
from support import TIMEOUT, eventually, finish, kill, start
from support.orderings import bytes_in

import tensorferry as ferry


def private(device, value):
    return ferry.backend(device).empty(1000, "int64", device).copy_(np.full(1000, value))


def _report(subscription, reports):
    tensor = subscription.get(timeout=TIMEOUT)
    reports.put((str(tensor.device), bytes_in(tensor)))


def test_a_device_tensor_reaches_all_subscribers_for_one_copy_and_none_can_write_it(
    device, arena, q
):
    topic = ferry.Topic(arena=arena)
    ours, child = topic.subscribe(), start("spawn", _report, topic.subscribe(), q)
    topic.publish(private(device, 1))
    with pytest.raises(ValueError, match="read-only"):
        ours.get(timeout=TIMEOUT).copy_(np.full(1000, 2))
    assert q.get(timeout=TIMEOUT) == (str(device), {1})
    finish(child)
    assert arena.stats().copied_bytes == arena.stats(device).copied_bytes == 8000
    eventually(lambda: arena.stats().live_bytes == 0)


def test_no_subscribers_write_through_torch_reaches_another(device, arena):
    if device.type != "cuda":
        pytest.skip("torch does not have this device")
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    topic = ferry.Topic(arena=arena)
    first, second = topic.subscribe(), topic.subscribe()
    weight = torch.ones(1000, device="cuda")
    topic.publish({"weight": weight, "half": weight[:500]})
    ours = first.get(timeout=TIMEOUT)
    ours["weight"] += 1
    assert ours["half"].sum().item() == 1000
    assert second.get(timeout=TIMEOUT)["weight"].sum().item() == 1000


def _hold_back(topic, device, reports):
    device = ferry.Device(device)
    tensor, new = private(device, 1), private(device, 2)
    topic.publish(tensor)
    with ferry.Stream(device) as stream:
        stream.synchronize()
        ferry.backend(device).synchronize(device)
        stream._sleep(TIMEOUT)
        topic.publish(tensor.copy_(new, non_blocking=True))
    reports.put(None)
    signal.pause()


def test_an_unwritten_message_replaces_none_and_is_lost_with_its_publisher(device, arena, q):
    topic = ferry.Topic(arena=arena)
    subscription, child = topic.subscribe(), start("spawn", _hold_back, topic, str(device), q)
    q.get(timeout=TIMEOUT)
    assert bytes_in(subscription.get(timeout=TIMEOUT)) == {1}
    assert ferry.wait([subscription], 0.05) == []
    with pytest.raises(queue.Empty, match="still writing"):
        subscription.get_nowait()
    kill(child)
    assert ferry.wait([subscription], TIMEOUT) == [subscription]
    with pytest.raises(ferry.PeerDiedError):
        subscription.get_nowait()
    topic.publish(private(device, 3))
    assert bytes_in(subscription.get(timeout=TIMEOUT)) == {3}


def test_a_subscriber_and_a_pipe_get_what_the_stream_has_yet_to_write(device, arena):
    topic, (reader, writer) = ferry.Topic(arena=arena), ferry.Pipe(False, arena)
    subscription, tensor, new = topic.subscribe(), private(device, 1), private(device, 2)
    with ferry.Stream(device) as stream:
        stream._sleep(0.2)
        topic.publish(tensor.copy_(new, non_blocking=True))
        writer.send(tensor)
    assert ferry.wait([subscription], TIMEOUT) == [subscription]
    assert bytes_in(subscription.get_nowait()) == bytes_in(reader.recv()) == {2}


def _write_and_die(end, arena, device):
    device = ferry.Device(device)
    arena.tensor("buffer").copy_(end.recv())
    end.send(private(device, 6))
    ferry.backend(device).synchronize(device)
    end.recv()
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_pipe_and_a_keyed_tensor_carry_device_memory(device, arena):
    buffer, (ours, theirs) = arena.tensor("buffer", 1000, "int64", device), ferry.Pipe(True, arena)
    assert bytes_in(buffer) == {0}
    child = start("spawn", _write_and_die, theirs, arena, str(device))
    theirs.close()
    ours.send(private(device, 5))
    assert ours.poll(TIMEOUT)
    received = ours.recv()
    ours.send(None)
    child.join(TIMEOUT)
    assert (received.device, bytes_in(received), bytes_in(buffer)) == (device, {6}, {5})
    with pytest.raises(EOFError):
        ours.recv()
