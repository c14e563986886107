"""The conformance checks that need a second process."""

import contextlib
import multiprocessing
import queue
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tensorferry as ferry
from tensorferry._devices.registry import resolve
from tensorferry._mp.workers import worker_process

_TIMEOUT = 30


def _pattern(seed: int) -> Any:
    return np.arange(seed, seed + 100_000, dtype=np.int32)


def _ensure_has(tensor: ferry.Tensor, seed: int, complaint: str) -> None:
    if not np.array_equal(tensor.to("cpu").numpy(), _pattern(seed)):
        raise ferry.DeviceError(complaint)


def _serve(target: str, requests: ferry.Queue[Any], replies: ferry.Queue[Any]) -> None:
    resolve(target)
    while True:
        try:
            function, *arguments = requests.get()
            replies.put(function(*arguments))
        except Exception as error:
            replies.put(ferry.DeviceError(f"in the other process: {error}"))


@contextlib.contextmanager
def _other_process(target: str) -> Iterator[tuple[ferry.Queue[Any], Callable[[], Any], Any]]:
    """Its queue of calls to make, a function that gives the next result, and the process."""
    arena = ferry.Arena()
    requests, replies = ferry.Queue[Any](arena=arena), ferry.Queue[Any](arena=arena)
    # It ends with this process, or a check that crashes would leave it holding the device.
    process = worker_process(
        multiprocessing.get_context("spawn"), _serve, (target, requests, replies)
    )

    def reply() -> Any:
        deadline = time.monotonic() + _TIMEOUT
        while time.monotonic() < deadline:
            try:
                result = replies.get(timeout=0.1)
            except queue.Empty:
                if (status := process.exitcode) is None:
                    continue
                raise ferry.DeviceError(f"the other process ended with status {status}") from None
            if isinstance(result, Exception):
                raise result
            return result
        raise ferry.DeviceError(f"the other process hung for {_TIMEOUT} s")

    process.start()
    try:
        yield requests, reply, process
    finally:
        process.kill()
        process.join()


def _overwrite(tensor: ferry.Tensor, expected: int, seed: int) -> None:
    _ensure_has(tensor, expected, "the bytes that arrived are not those that were sent")
    tensor.copy_(_pattern(seed))


def _make(device: str, seed: int, arena: ferry.Arena) -> ferry.Tensor:
    return ferry.empty(_pattern(0).shape, "int32", device, arena).copy_(_pattern(seed))


def _private(device: ferry.Device, seed: int) -> ferry.Tensor:
    return ferry.backend(device).empty(_pattern(0).shape, "int32", device).copy_(_pattern(seed))


def a_tensor_arrives_as_its_stream_will_leave_it(target: str, device: ferry.Device) -> None:
    with _other_process(target) as (requests, reply, _):
        tensor, source = _private(device, 0), _private(device, 1)
        requests.put((int,))
        reply()
        with ferry.Stream(device) as stream:
            stream._sleep(0.2)
            requests.put((_overwrite, tensor.copy_(source), 1, 2))
        reply()


def a_write_is_seen_in_the_other_process(target: str, device: ferry.Device) -> None:
    with _other_process(target) as (requests, reply, _):
        tensor = _make(str(device), 1, requests.arena)
        requests.put((_overwrite, tensor, 1, 2), copy=False)
        reply()
        _ensure_has(tensor, 2, "the other process's write is not seen here")


def a_segment_outlives_the_process_that_made_it(target: str, device: ferry.Device) -> None:
    with _other_process(target) as (requests, reply, process):
        results = ferry.Queue[Any](arena=requests.arena)
        requests.put((_send_one, str(device), results))
        reply()
        process.kill()
        process.join()
        time.sleep(0.1)
        _ensure_has(results.get(timeout=_TIMEOUT), 3, "the bytes went with their maker")


def _send_one(device: str, results: ferry.Queue[Any]) -> None:
    results.put(_make(device, 3, results.arena))


def a_borrower_reads_and_writes_what_was_lent(target: str, device: ferry.Device) -> None:
    with _other_process(target) as (requests, reply, _):
        tensor = _private(device, 1)
        requests.put((_overwrite, ferry.lend(tensor), 1, 2), copy=False)
        reply()
        _ensure_has(tensor, 2, "the borrower's write is not seen here")


CHECKS: list[tuple[Callable[[str, ferry.Device], None], set[str]]] = [
    (a_tensor_arrives_as_its_stream_will_leave_it, set()),
    (a_write_is_seen_in_the_other_process, {"sharing"}),
    (a_segment_outlives_the_process_that_made_it, {"sharing"}),
    (a_borrower_reads_and_writes_what_was_lent, {"lending"}),
]
"""Each with the abilities that it needs."""
