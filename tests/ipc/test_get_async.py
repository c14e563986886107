"""`Queue.get_async` loses no message, whatever becomes of its futures."""

import asyncio
import concurrent.futures
import contextlib
import random
import threading
import time

import numpy as np
import pytest
from support import TIMEOUT, eventually, finish, start

import tensorferry as ferry

COUNT = 1500


def trickle(q, count):
    pauses = random.Random(1)
    for number in range(count):
        q.put(number)
        time.sleep(pauses.choice([0, 0, 0.0002, 0.001]))


def test_it_gives_the_next_message_once_there_is_one(q):
    future = q.get_async()
    assert isinstance(future, ferry.Future) and not future.done()
    with pytest.raises(TimeoutError):
        future.wait(0.01)
    with pytest.raises(ferry.Error, match="only its queue"):
        future.set_result(1)
    threading.Timer(0.02, q.put, [np.arange(3)]).start()
    assert future.result(TIMEOUT).tolist() == [0, 1, 2]
    assert future.value() is future.wait() and not future.cancel()


def test_cancelled_and_forgotten_futures_take_nothing(q):
    cancelled, with_callback = q.get_async(), q.get_async()
    with_callback.add_done_callback(id)
    assert cancelled.cancel() and with_callback.cancel()
    q.put(1)
    q.get_async()
    with pytest.raises(concurrent.futures.CancelledError):
        cancelled.wait()
    assert q.get(timeout=TIMEOUT) == 1


def test_callbacks_are_served_in_turn_with_nobody_waiting(q):
    received = []
    for place in range(50):
        q.get_async().add_done_callback(
            lambda it, place=place: received.append((place, it.value()))
        )
    trickle(q, 50)
    eventually(lambda: len(received) == 50)
    assert received == [(number, number) for number in range(50)]
    eventually(lambda: all(it.name != "tensorferry" for it in threading.enumerate()))


def test_a_callback_may_wait_for_the_next_message(q):
    pair = q.get_async().then(lambda it: (it.value(), q.get_async().wait(TIMEOUT)))
    threading.Thread(target=trickle, args=(q, 2)).start()
    assert pair.wait(TIMEOUT) == (0, 1)


def test_closing_the_queue_fails_the_futures_that_wait(q):
    waiting = q.get_async().then(ferry.Future.value)
    q.close()
    with pytest.raises(ValueError, match="closed"):
        waiting.wait(TIMEOUT)


def test_a_cancellation_that_races_with_delivery_either_wins_or_leaves_the_message_in_hand(q):
    sender, received, choices = start("spawn", trickle, q, COUNT), [], random.Random(2)
    while len(received) < COUNT:
        future = q.get_async()
        future.add_done_callback(id)
        time.sleep(choices.choice([0, 0.0001, 0.0005]))
        if not future.cancel():
            received.append(future.wait(TIMEOUT))
    finish(sender)
    assert received == list(range(COUNT))


def test_timeouts_and_cancelled_tasks_lose_nothing(q):
    received, choices = [], random.Random(3)

    async def receive():
        received.append(await q.get_async())

    async def impatient():
        while len(received) < COUNT:
            with contextlib.suppress(TimeoutError):
                timeout = choices.choice([0, 0.0001, 0.002])
                received.append(await asyncio.wait_for(q.get_async(), timeout))

    async def fickle():
        while len(received) < COUNT:
            task = asyncio.create_task(receive())
            q.get_async()
            await asyncio.sleep(choices.choice([0, 0.0001, 0.002]))
            task.cancel()

    async def main():
        await asyncio.wait_for(asyncio.gather(impatient(), impatient(), fickle()), TIMEOUT)

    sender = start("spawn", trickle, q, COUNT)
    asyncio.run(main())
    finish(sender)
    assert sorted(received) == list(range(COUNT))


@pytest.mark.parametrize("stall", [0, 0.35])
def test_gather_gets_the_messages_in_order_even_if_the_loop_stalls(q, stall):
    async def main():
        gathered = asyncio.gather(*(q.get_async() for _ in range(200)))
        await asyncio.sleep(0)
        q.put(0)
        time.sleep(stall)
        await asyncio.sleep(0.01)
        for number in range(1, 200):
            q.put(number)
        return await asyncio.wait_for(gathered, TIMEOUT)

    assert asyncio.run(main()) == list(range(200))


@pytest.mark.parametrize("closes", [True, False])
def test_a_loop_that_was_abandoned_holds_nobody_up(q, closes):
    abandoned = q.get_async()

    async def begin():
        steps = abandoned.__await__()
        next(steps)
        return steps

    async def receive_all():
        return [await q.get_async() for _ in range(1000)]

    loop = asyncio.new_event_loop()
    steps = loop.run_until_complete(begin())
    if closes:
        loop.close()
    for number in range(1000):
        q.put(number)
    assert asyncio.run(asyncio.wait_for(receive_all(), TIMEOUT)) == list(range(1000))
    assert abandoned.cancelled() == closes
    steps.close()
    loop.close()
