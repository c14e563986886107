"""A topic beside one copy, and a pipe beside `multiprocessing`'s."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

import tensorferry as ferry
from harness import Row, faster, median_time, partner, side_by_side, within

FRAME = 1080, 1920, 3
SUBSCRIBERS = 8


def broadcast() -> float:
    """From `publish` until every subscriber has read a pixel of the frame and said so."""
    topic, acks, frame = ferry.Topic(), ferry.Queue(), np.ones(FRAME, np.uint8)

    def receive() -> None:
        frames = topic.subscribe()
        acks.put(None)
        while True:
            acks.put(int(frames.get()[0, 0, 0]))

    def step() -> None:
        topic.publish(frame)
        assert sum(acks.get() for _ in range(SUBSCRIBERS)) == SUBSCRIBERS

    with ExitStack() as stack:
        for _ in range(SUBSCRIBERS):
            stack.enter_context(partner(receive))
            acks.get()
        return median_time(step)


def publishing() -> float:
    """`publish` alone. The subscriptions are read between the calls, outside the timing."""
    topic, frame = ferry.Topic(), np.ones(FRAME, np.uint8)
    subscriptions, taken = [topic.subscribe() for _ in range(SUBSCRIBERS)], []
    for _ in range(300):
        started = time.perf_counter()
        topic.publish(frame)
        taken.append(time.perf_counter() - started)
        assert all(subscription.get()[0, 0, 0] for subscription in subscriptions)
    return statistics.median(taken)


def one_copy() -> float:
    return median_time(partial(np.copyto, np.ones(FRAME, np.uint8), np.ones(FRAME, np.uint8)))


def echo(pipe: Callable[[], Any], nbytes: int) -> float:
    """An array goes to another process, which sends it back."""
    # Once malloc has freed a larger block, it keeps the memory of the peer's pickles.
    np.ones(16 << 20, np.uint8)
    near, far = pipe()
    array = np.ones(nbytes, np.uint8)

    def answer() -> None:
        while True:
            far.send(far.recv())

    def trip() -> None:
        near.send(array)
        assert near.recv()[-1] == 1

    with partner(answer):
        return median_time(trip)


def rows() -> Iterator[Row]:
    times = side_by_side({"ours": broadcast, "alone": publishing, "copy": one_copy}, 5)
    case = f"a 1080p frame to {SUBSCRIBERS} subscribers"
    yield Row(case, times["ours"], times["copy"], "one warm copy", within(1.5))
    yield Row(
        "the same, `publish` alone", times["alone"], times["copy"], "one warm copy", within(1.5)
    )

    for size, nbytes, target in [("4 KiB", 4 << 10, 2), ("1 MiB", 1 << 20, 10)]:
        pipes = {"ours": ferry.Pipe, "peer": multiprocessing.Pipe}
        times = side_by_side({name: partial(echo, it, nbytes) for name, it in pipes.items()}, 5)
        case = f"{size} array through a pipe and back"
        yield Row(case, times["ours"], times["peer"], "multiprocessing.Pipe", faster(target))
