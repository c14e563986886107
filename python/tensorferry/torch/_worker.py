"""What runs in a loader's worker, and the messages that it exchanges with the loader."""

import contextlib
import pickle
import random
import signal
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings
from torch.utils.data._utils import worker as torch_worker

from tensorferry._mp import overflow
from tensorferry._mp.spawning import Deferred
from tensorferry._native import Queue, Tensor
from tensorferry.torch._fetching import (
    NOTHING,
    SAMPLE,
    EndOfStream,
    Fetcher,
    Position,
    Source,
    Steps,
    seed_pipe,
)
from tensorferry.torch._recovery import Recovery

# The shared words of a worker, after `SAMPLE`: the batch that it is loading, and whether to stop.
BATCH, STOP = 1, 2
WORDS = 3

# The kinds of reply. After `FAILED` the worker is of no use.
LOADED, RAISED, ENDED, FAILED = range(4)


class Job(NamedTuple):
    """The same for all workers."""

    source: Source
    init_fn: Callable[[int], None] | None
    num_workers: int
    base_seed: int
    world: tuple[int, int]


class Begin(NamedTuple):
    """Precedes an epoch's tasks, each of which is a batch's number and its indices."""

    position: Position
    pipe_seed: int | None
    # For a worker that takes over from another, which may have died, and that in the next batch.
    steps: Steps | None = None
    after_death: bool = False
    died_loading: bool = False


class Channels(NamedTuple):
    # `None` ends the worker.
    tasks: Queue[Any]
    # A batch's number, the kind of reply, the batch or an error, the changes to the snapshot, the
    # rest of the position, and the seconds that it took on the clock and on a CPU.
    replies: Queue[Any]
    words: Tensor


def serve(worker_id: int, job: Deferred, channels: Channels) -> None:
    # Ctrl-C is for the program, which may catch it and go on. Unlike `SIG_IGN`, a handler is not
    # inherited by what the dataset runs.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    worker = _Worker(worker_id, job, channels)
    while (message := channels.tasks.get()) is not None:
        if type(message) is Begin:
            worker.begin = message
        else:
            worker.perform(*message)


class _Worker:
    def __init__(self, worker_id: int, job: Deferred, channels: Channels) -> None:
        self._id, self._job, self._replies = worker_id, job, channels.replies
        self._words = memoryview(channels.words)
        self._fetcher: Fetcher | None = None
        # An epoch begins with its first task, so that an error has a task to answer.
        self.begin: Begin | None = None
        self._is_done = False

    def _set_up(self, pipe_seed: int | None) -> Fetcher:
        """Seeds everything as a worker of torch's does."""
        job: Job = self._job.load()
        dataset, seed = job.source.dataset, job.base_seed + self._id
        torch.set_num_threads(1)
        random.seed(seed)
        torch.manual_seed(seed)
        high, low = divmod(job.base_seed, 1 << 32)
        np.random.seed(np.random.SeedSequence([self._id, low, high, 0]).generate_state(4))
        seed_pipe(dataset, pipe_seed)
        # What `get_worker_info` returns. torch has no public way to set it.
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=self._id, num_workers=job.num_workers, seed=seed, dataset=dataset
        )
        if isinstance(dataset, IterDataPipe | MapDataPipe):
            ranks, rank = job.world
            graph_settings.apply_sharding(dataset, job.num_workers * ranks, self._id * ranks + rank)
        if job.init_fn is not None:
            job.init_fn(self._id)
        return Fetcher(job.source, self._words)

    def _begin(self, begin: Begin, number: int, indices: Any) -> None:
        position, pipe_seed, steps, after_death, died_loading = begin
        if self._fetcher is not None:
            return self._fetcher.begin(pipe_seed)
        fetcher = self._fetcher = self._set_up(pipe_seed)
        if not (position.snapshot or position.batches or after_death):
            # `_set_up` has seeded a DataPipe, and the program may have done so again.
            return fetcher.begin()
        recovery = Recovery(fetcher, pipe_seed, indices)
        if died_loading and fetcher.is_stream and not position.batches:
            self._words[BATCH] = number
            recovery.check_stream_start(position)
            self._words[BATCH] = NOTHING
        recovery.go_to(position, steps, after_death)
        if died_loading:
            self._words[BATCH] = number
            fetcher.load_singly(indices)

    def perform(self, number: int, indices: Any) -> None:
        words = self._words
        if words[STOP] or (self._is_done and self.begin is None):
            return
        if (begin := self.begin) is not None:
            self.begin, self._is_done = None, False
            try:
                self._begin(begin, number, indices)
            except Exception:
                self._is_done = True
                return self._replies.put((number, FAILED, self._error(), {}, (), (0, 0)))
        fetcher = self._fetcher
        assert fetcher is not None
        words[SAMPLE], words[BATCH] = NOTHING, number
        clock, cpu = time.perf_counter(), time.process_time()
        try:
            kind, value = LOADED, fetcher.fetch(indices)
        except EndOfStream:
            kind, value, self._is_done = ENDED, None, True
        except Exception:
            kind, value = RAISED, self._error()
        progress = (fetcher.batches, fetcher.checksum, fetcher.has_ended)
        seconds = (time.perf_counter() - clock, time.process_time() - cpu)
        rest = (fetcher.changes(), progress, seconds)
        words[BATCH] = NOTHING
        try:
            self._send((number, kind, value, *rest))
        except Exception:
            self._send((number, RAISED, self._error(), *rest))

    def _send(self, reply: tuple[Any, ...]) -> None:
        overflow.send(self._replies._put_unshared, reply, self._replies.arena)

    def _error(self) -> Any:
        """The exception that is being handled, to be raised as torch raises a worker's."""
        error = ExceptionWrapper(where=f"in DataLoader worker process {self._id}")
        with contextlib.suppress(Exception):
            pickle.dumps(error)
            return error
        # Its class is local to a function. The text still names it.
        error.exc_type = RuntimeError
        return error
