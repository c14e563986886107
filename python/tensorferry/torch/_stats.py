"""Where an epoch's time went."""

import os
import time
from dataclasses import dataclass

# Below this share of the time, waiting is not worth a process.
_NOTICEABLE_WAIT = 0.05
# Workers that load for less than this share of the time are held up by something else.
_BUSY = 0.4
# Above this share of their time, the CPUs have none to spare.
_SATURATED = 0.8


@dataclass(frozen=True, slots=True)
class LoaderStats:
    """How the loader kept up with the loop in the latest epoch, up to its latest batch."""

    __module__ = "tensorferry.torch"

    batches: int = 0
    """The number of batches that were delivered."""
    startup_seconds: float = 0.0
    """The time until the first batch. The other figures start from there."""
    elapsed_seconds: float = 0.0
    """The time from the first batch to the latest."""
    waited_seconds: float = 0.0
    """How much of that the loop spent waiting for data."""
    worker_utilization: float = 0.0
    """The share of that time which the workers spent loading, from 0 to 1."""
    replaced_workers: int = 0
    """The number of workers that died and were replaced."""
    more_workers_would_help: bool = False
    """Whether the loop waited noticeably, the workers were busy, and a CPU was free for more."""


class Meter:
    def __init__(self, num_workers: int) -> None:
        self._num_workers = num_workers
        self._began = self._first = self._latest = time.perf_counter()
        self._first_cpu = self._latest_cpu = self._waited = self._busy = self._worker_cpu = 0.0
        self._batches = self.replaced_workers = 0
        self._worker_batches = 0

    def count_work(self, seconds: float, cpu_seconds: float) -> None:
        """For each batch of a worker's."""
        self._worker_batches += 1
        self._busy += seconds
        self._worker_cpu += cpu_seconds

    def count_batch(self, asked_at: float) -> None:
        self._latest, self._latest_cpu = time.perf_counter(), time.process_time()
        if self._batches:
            self._waited += self._latest - asked_at
        else:
            self._first, self._first_cpu = self._latest, self._latest_cpu
        self._batches += 1

    def stats(self) -> LoaderStats:
        elapsed, workers = self._latest - self._first, self._num_workers
        utilization, would_help = 0.0, False
        if elapsed:
            # Each worker's first batch was loaded before that time.
            timed = max(1 - workers / max(self._worker_batches, 1), 0) / elapsed
            utilization = min(self._busy * timed / workers, 1.0) if workers else 0.0
            cpus = self._worker_cpu * timed + (self._latest_cpu - self._first_cpu) / elapsed
            would_help = (
                self._waited > _NOTICEABLE_WAIT * elapsed
                and (not workers or utilization > _BUSY)
                and cpus < _SATURATED * len(os.sched_getaffinity(0))
            )
        return LoaderStats(
            self._batches,
            self._first - self._began,
            elapsed,
            self._waited,
            utilization,
            self.replaced_workers,
            would_help,
        )
