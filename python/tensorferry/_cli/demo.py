"""`tensorferry demo`: video frames from a producer process, checked, timed and then killed."""

import itertools
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensorferry as ferry

Frame = NDArray[np.uint8]

SHAPE = (1080, 1920, 3)
FRAME_BYTES = 1080 * 1920 * 3
DEPTH = 4
SECONDS = 1.5
TIMEOUT = 30


def _ordinary_frame() -> Frame:
    return np.empty(SHAPE, np.uint8)


def _arena_frame() -> Frame:
    return ferry.empty(SHAPE, "uint8").numpy()


def _word(number: int) -> np.uint64:
    """The eight bytes that frame `number` repeats. No two frames have the same."""
    return np.uint64((number + 1) * 0x9E3779B97F4A7C15 % 2**64)


def _produce(queue: Any, new_frame: Callable[[], Frame], sent: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for number in itertools.count():
        frame = new_frame()
        frame.reshape(-1).view(np.uint64).fill(_word(number))
        queue.put({"number": number, "pixels": frame}, timeout=TIMEOUT)
        sent[0] = number + 1


def _consume(queue: Any, number: int) -> None:
    """Takes frame `number` and checks every byte of it."""
    message = queue.get(timeout=TIMEOUT)
    words = message["pixels"].reshape(-1).view(np.uint64)
    if message["number"] != number or not (words == _word(number)).all():
        raise ferry.Error(f"frame {number} arrived wrong")


@contextmanager
def _producer(queue: Any, new_frame: Callable[[], Frame], sent: Any) -> Iterator[BaseProcess]:
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=_produce, args=(queue, new_frame, sent), daemon=True)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def _frames_per_second(queue: Any, new_frame: Callable[[], Frame]) -> float:
    with _producer(queue, new_frame, [0]):
        warm_up = 3 * DEPTH
        for number in range(warm_up):
            _consume(queue, number)
        started, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < SECONDS:
            _consume(queue, warm_up + count)
            count += 1
        return count / elapsed


def _compare_rates() -> None:
    print(f"A producer process draws 1080p frames ({FRAME_BYTES / 1e6:.1f} MB each).")
    print("This process checks every byte of every frame.\n")
    standard = multiprocessing.get_context("spawn").Queue
    routes: list[tuple[str, Callable[[int], Any], Callable[[], Frame]]] = [
        ("multiprocessing.Queue", standard, _ordinary_frame),
        ("tensorferry, ordinary arrays", ferry.Queue, _ordinary_frame),
        ("tensorferry, born in the arena", ferry.Queue, _arena_frame),
    ]
    rates = []
    for name, new_queue, new_frame in routes:
        rates.append(rate := _frames_per_second(new_queue(DEPTH), new_frame))
        speed = f"{rate:7,.0f} frames/s {rate * FRAME_BYTES / 1e9:6.2f} GB/s"
        print(f"  {name:32}{speed} {rate / rates[0]:6.1f}x", flush=True)


def _kill_the_producer() -> bool:
    arena = ferry.default_arena()
    queue: ferry.Queue[Any] = ferry.Queue(2 * DEPTH)
    sent = ferry.share(np.zeros(1, np.int64))
    before, read = arena.stats().live_bytes, 50
    with _producer(queue, _arena_frame, sent) as producer:
        for number in range(read):
            _consume(queue, number)
        while queue.qsize() < DEPTH and producer.is_alive():
            time.sleep(0.0005)
    waiting = queue.qsize()
    print(f"\nNow the producer gets SIGKILL in mid-stream, with {waiting} frames unread.\n")
    for number in range(read, read + waiting):
        _consume(queue, number)
    lost, leaked = max(0, int(sent[0]) - read - waiting), arena.stats().live_bytes - before
    print(f"  frames received intact  {read + waiting}")
    print(f"  frames lost             {lost}")
    print(f"  bytes leaked            {leaked}")
    return lost == leaked == 0


def demo() -> int:
    _compare_rates()
    return 0 if _kill_the_producer() else 1
