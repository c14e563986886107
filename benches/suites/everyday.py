"""The paths that programs take as people write them: cold memory, pauses, classes and views."""

import dataclasses
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import tensorferry as ferry
from harness import Row, faster, isolated, median_time, partner, side_by_side

MIB = 1 << 20


def timed(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def periodic_put() -> tuple[float, float]:
    """With 6 s between the puts, and then with none. The first two of all need new memory."""
    store, weights = ferry.Arena().store, [np.ones(8 * MIB, np.uint8) for _ in range(64)]

    def put_after(pause: float) -> float:
        time.sleep(pause)
        return timed(partial(store.put, "weights", weights))

    paused = [put_after(pause) for pause in (0, 6, 6, 6, 6)][2:]
    return statistics.median(paused), statistics.median(put_after(0) for _ in range(5))


def first_put() -> float:
    queue, array = ferry.Queue(arena=ferry.Arena()), np.ones(256 * MIB, np.uint8)
    return timed(partial(queue.put, array))


def first_copy() -> float:
    array, copies = np.ones(256 * MIB, np.uint8), []
    return timed(lambda: copies.append(array.copy()))


@dataclasses.dataclass
class Sample:
    pixels: Any


def put_and_get(message: object) -> float:
    queue = ferry.Queue()

    def step() -> None:
        queue.put(message)
        queue.get()

    return median_time(step)


def views() -> Iterator[Row]:
    frame = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)
    for name, view, target in [
        ("[:, :, ::-1]", frame[:, :, ::-1], faster(2)),
        ("CHW", frame.transpose(2, 0, 1), None),
        ("a crop of 720p", frame[180:900, 320:1600], None),
    ]:
        peer = partial(median_time, partial(np.ascontiguousarray, view))
        times = side_by_side({"ours": partial(put_and_get, view), "peer": peer})
        case = f"a 1080p frame as {name}, put and get"
        yield Row(case, times["ours"], times["peer"], "np.ascontiguousarray", target)


def two_streams() -> tuple[float, float]:
    """The messages in a second that two processes put and get, each with a queue and a core.

    Both change between one arena and two every 10 ms, so that drift hits both figures alike.
    """
    common, (results, report) = ferry.Arena(), multiprocessing.Pipe(False)
    array, start = np.ones(1024, np.float32), time.monotonic() + 0.1

    def stream(core: int) -> None:
        os.sched_setaffinity(0, [core])
        queues, counts = [ferry.Queue(arena=it) for it in (common, ferry.Arena())], [0, 0]
        time.sleep(max(0, start - time.monotonic()))
        while (elapsed := time.monotonic() - start) < 1:
            queue = queues[turn := int(elapsed * 100) % 2]
            for _ in range(20):
                queue.put(array)
                queue.get()
            counts[turn] += 20
        report.send(counts)

    cores = sorted(os.sched_getaffinity(0))
    with partner(stream, cores[0]), partner(stream, cores[-1]):
        one, two = 2 * np.add(results.recv(), results.recv())
    return float(one), float(two)


def rows() -> Iterator[Row]:
    case = "store.put of 512 MiB every 6 s"
    yield Row(case, *isolated(periodic_put), "ours with no pause", faster(0.8))

    times = side_by_side({"ours": first_put, "peer": first_copy}, 7)
    case = "the first put of 256 MiB into an arena"
    yield Row(case, times["ours"], times["peer"], "NumPy's copy", faster(0.7))

    array = np.ones(1024, np.float32)
    messages = {"class": Sample(array), "dict": {"pixels": array}}
    times = side_by_side({name: partial(put_and_get, it) for name, it in messages.items()}, 5)
    case = "a dataclass with one array, put and get"
    yield Row(case, times["class"], times["dict"], "ours with a dict", faster(0.4))

    yield from views()

    runs = [isolated(two_streams) for _ in range(7)]
    one, two = min(runs, key=lambda rates: rates[0] / rates[1])
    case = "two queues in one arena, the worst of 7 runs"
    yield Row(case, one, two, "ours in two arenas", faster(0.85), "/s")
