import asyncio
import os
import queue
import signal
import threading
import time

import numpy as np
import pytest
from support import MIB, TIMEOUT, eventually, finish, kill, start

import tensorferry as ferry


@pytest.fixture
def topic(arena):
    return ferry.Topic(arena=arena)


def spoil_and_report(subscription, reports):
    frame = subscription.get(timeout=TIMEOUT)
    total = int(frame.sum())
    frame[:] = 9
    reports.put(total)


def subscribe_and_report(topic, reports):
    spoil_and_report(topic.subscribe(), reports)


def hold_one_and_sleep(topic):
    subscription = topic.subscribe()
    _held = subscription.get()
    time.sleep(TIMEOUT)


def test_all_subscribers_get_a_frame_for_one_copy_and_keep_their_writes(method, arena, topic, q):
    ours = topic.subscribe()
    children = [
        start(method, subscribe_and_report, topic, q),
        start(method, spoil_and_report, topic.subscribe(), q),
    ]
    eventually(lambda: topic.subscribers == 3)
    topic.publish(frame := np.ones(MIB, np.uint8))
    frame[:] = 7
    assert [q.get(timeout=TIMEOUT) for _ in children] == [MIB, MIB]
    for child in children:
        finish(child)
    assert ours.get_nowait().sum() == MIB
    stats = arena.stats()
    assert (stats.copied_bytes, stats.live_bytes) == (MIB, 0)


def test_torch_tensors_are_each_subscribers_own_and_stay_tied(topic):
    import torch

    first, second, weight = topic.subscribe(), topic.subscribe(), torch.zeros(4)
    topic.publish({"weight": weight, "half": weight[:2]})
    ours = first.get()
    ours["weight"] += 1
    assert ours["half"].tolist() == [1, 1]
    assert second.get()["weight"].tolist() == [0] * 4


def test_a_shared_tensor_is_snapshot_unless_the_publisher_says_otherwise(arena, topic):
    subscription, shared = topic.subscribe(), ferry.share(np.zeros(100), arena)
    topic.publish(shared)
    shared[:] = 1
    assert not subscription.get().any()
    copied = arena.stats().copied_bytes
    topic.publish(shared, copy=False)
    subscription.get()[:] = 2
    assert (shared == 1).all() and arena.stats().copied_bytes == copied
    with pytest.raises(ferry.CopyRequiredError):
        topic.publish(np.ones(3), copy=False)


def test_a_slow_subscriber_keeps_the_newest_and_a_quick_one_gets_all(arena):
    topic = ferry.Topic(3, arena)
    slow, quick = topic.subscribe(), topic.subscribe()
    for number in range(10):
        topic.publish(np.full(100, number, np.uint8))
        assert quick.get_nowait()[0] == number
    late = topic.subscribe()
    assert (slow.dropped, quick.dropped, arena.stats().live_bytes) == (7, 0, 300)
    assert [slow.get_nowait()[0] for _ in range(3)] == [7, 8, 9]
    assert (slow.dropped, late.dropped, arena.stats().live_bytes) == (7, 0, 0)
    for subscription in (slow, quick, late):
        with pytest.raises(queue.Empty):
            subscription.get(timeout=0.01)


def test_a_stopped_subscriber_holds_up_nobody_and_a_dead_one_pins_nothing():
    arena = ferry.Arena(16 * MIB)
    topic = ferry.Topic(2, arena)
    child = start("fork", hold_one_and_sleep, topic)
    eventually(lambda: topic.subscribers == 1)
    topic.publish(np.ones(MIB, np.uint8))
    eventually(lambda: [row[1] for row in arena._usage()[1]] == [0])
    os.kill(child.pid, signal.SIGSTOP)
    for _ in range(100):
        topic.publish(np.ones(MIB, np.uint8))
    assert arena.stats().live_bytes == 3 * MIB
    kill(child)
    assert (arena.stats().live_bytes, topic.subscribers) == (0, 0)


def test_nothing_is_copied_or_kept_without_a_subscriber(arena, topic):
    topic.publish(np.ones(100))
    assert arena.stats().copied_bytes == 0
    with topic.subscribe():
        topic.publish(np.ones(100))
    assert arena.stats().live_bytes == 0


def test_a_message_outlives_its_publisher_and_its_topics_handle(arena):
    def publish():
        topic.publish(np.arange(3))
        os.kill(os.getpid(), signal.SIGKILL)

    topic = ferry.Topic(arena=arena)
    subscription = topic.subscribe()
    start("fork", publish).join(TIMEOUT)
    topic = None
    arena.stats()
    assert subscription.get_nowait().tolist() == [0, 1, 2]


def test_a_subscriber_that_keeps_everything_leaves_the_publisher_room():
    topic = ferry.Topic(arena=ferry.Arena(8 * MIB))
    subscription, kept = topic.subscribe(), []
    for number in range(30):
        topic.publish(np.full(MIB, number, np.uint8))
        kept.append(subscription.get_nowait())
    assert [frame[-1] for frame in kept] == list(range(30))


def test_a_loop_ends_when_its_subscription_is_closed(arena):
    topic, received = ferry.Topic(5, arena), []
    subscription = topic.subscribe()
    (reader := threading.Thread(target=received.extend, args=(subscription,))).start()
    for number in range(5):
        topic.publish(number)
    eventually(lambda: len(received) == 5)
    subscription.close()
    reader.join(TIMEOUT)
    assert received == list(range(5)) and not reader.is_alive()
    with pytest.raises(ValueError, match="closed"):
        subscription.get()


def test_get_async_is_awaited_and_loses_nothing_when_cancelled(topic):
    async def main():
        subscription.get_async().cancel()
        asyncio.get_running_loop().call_later(0.02, topic.publish, "hello")
        return await subscription.get_async()

    subscription = topic.subscribe()
    assert asyncio.run(main()) == "hello"


class Interrupting:
    interrupts = 0

    def __reduce__(self):
        return interrupt_once, ()


def interrupt_once():
    Interrupting.interrupts += 1
    if Interrupting.interrupts == 1:
        raise KeyboardInterrupt
    return "whole"


def test_ctrl_c_while_unpickling_keeps_the_message(topic):
    subscription = topic.subscribe()
    topic.publish((Interrupting(), np.arange(3)))
    with pytest.raises(KeyboardInterrupt):
        subscription.get()
    text, numbers = subscription.get_nowait()
    assert (text, numbers.tolist(), subscription.dropped) == ("whole", [0, 1, 2], 0)


def test_topics_and_subscriptions_travel_in_messages(topic, ferried):
    arrived, subscription = ferried([topic, {ferry.Topic: topic.subscribe()}])
    arrived.publish(1)
    assert subscription[ferry.Topic].get_nowait() == 1


def test_a_key_names_one_topic_with_one_depth(arena):
    subscription = arena.topic("frames").subscribe()
    assert arena.topic("frames").depth == 1
    assert arena.topic("frames", 2).depth == arena.topic("frames").depth == 2
    arena.queue("frames").put("another thing")
    arena.topic("frames").publish(1)
    assert subscription.get_nowait() == 1
    for make in (
        lambda: arena.topic("frames", 3),
        lambda: arena.topic("a", 0),
        lambda: ferry.Topic(0),
    ):
        with pytest.raises(ValueError, match="depth"):
            make()


@pytest.mark.parametrize("size", [100, 10_000])
def test_a_write_to_one_message_never_shows_in_a_later_one(topic, size):
    subscription = topic.subscribe()
    for number in range(20):
        topic.publish(np.full(size, number, np.uint8))
        frame = subscription.get_nowait()
        assert (frame == number).all()
        frame[:] = 99


def test_a_message_takes_the_room_of_the_one_that_it_replaces():
    topic = ferry.Topic(arena=ferry.Arena(8 * MIB))
    idle = topic.subscribe()
    for number in range(3):
        topic.publish(np.full(5 * MIB, number, np.uint8))
    with pytest.raises(ferry.ArenaFullError):
        topic.publish(np.ones(9 * MIB, np.uint8))
    assert (idle.get_nowait()[0], idle.dropped) == (2, 2)
