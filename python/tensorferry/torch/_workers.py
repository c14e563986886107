"""The loader's side of its workers: starting, replacing and ending them."""

import collections
import contextlib
import time
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from tensorferry import _native
from tensorferry._errors import ArenaFullError
from tensorferry._mp import overflow
from tensorferry._mp.spawning import Deferred, SharedArrays
from tensorferry._mp.workers import WorkerDiedError, describe_exit, has_ended, worker_process
from tensorferry._native import Arena, Queue
from tensorferry.torch._epoch import Epoch
from tensorferry.torch._fetching import NOTHING, SAMPLE, log
from tensorferry.torch._randomness import reachable
from tensorferry.torch._worker import BATCH, STOP, WORDS, Begin, Channels, Job, serve

_MAX_DEATHS_BY_A_SAMPLE = 3
# A worker may be killed by chance while it starts, but not this many in a row.
_MAX_FAILED_STARTS = 5

# How long the workers have to finish the batches that they are loading, as in torch.
_STOP_TIMEOUT = 5.0
_STOP_CHECK_INTERVAL = 0.05


class Worker:
    """One worker and its replacements."""

    process: BaseProcess
    channels: Channels

    def __init__(self, replies: Queue[Any]) -> None:
        self.replies = replies
        # Since its latest batch: by the place of the sample being loaded, or else by `None`.
        self.deaths: collections.Counter[int | None] = collections.Counter()

    def send(self, message: object) -> None:
        tasks = self.channels.tasks
        overflow.send(tasks._put_unshared, message, tasks.arena)


class Workers:
    def __init__(self, job: Job, context: Any, arena: Arena | None, in_order: bool) -> None:
        self._job, self._context, self._arena = job, context, arena
        self._arrays = SharedArrays(arena)
        # In order, the loader reads from the worker whose turn it is.
        common: Queue[Any] | None = None if in_order else Queue(0, arena)
        self.all = [Worker(common or Queue(0, arena)) for _ in range(job.num_workers)]
        self._started: list[Worker] = []
        near = reachable({"dataset": job.source.dataset})
        datasets = [it for _, it in near if issubclass(type(it), Dataset)]
        self._attributes = [(vars(it), dict(vars(it))) for it in datasets]

    def start(self) -> None:
        for worker_id, worker in enumerate(self.all):
            self._start(worker_id)
            self._started.append(worker)

    def _start(self, worker_id: int) -> None:
        worker = self.all[worker_id]
        words = _native.empty(WORDS, "int64", arena=self._arena)
        view = memoryview(words)
        view[SAMPLE], view[BATCH], view[STOP] = NOTHING, NOTHING, False
        channels = Channels(Queue(0, self._arena), worker.replies, words)
        arguments = (worker_id, Deferred(self._job, self._arrays), channels)
        process = worker_process(self._context, serve, arguments)
        process.daemon = True
        process.start()
        worker.process, worker.channels = process, channels

    @contextlib.contextmanager
    def _dataset_as_at_start(self) -> Iterator[None]:
        """The other workers have not seen what the program has set since, such as an epoch."""
        later = [
            (live, name, live[name], value)
            for live, saved in self._attributes
            for name, value in saved.items()
            if live.get(name, value) is not value
        ]
        for live, name, _, value in later:
            live[name] = value
        try:
            yield
        finally:
            for live, name, value, _ in later:
                live[name] = value

    def replace_the_dead(self, epoch: Epoch) -> bool:
        """Replaces each that owes a batch, once all that it sent has been read. True if any."""
        owing = {worker_id for worker_id, _ in epoch.pending.values()}
        dead = [it for it in owing if has_ended(self.all[it].process)]
        dead = [it for it in dead if self.all[it].replies.empty()]
        for worker_id in dead:
            self._replace(worker_id, epoch)
        return bool(dead)

    def _replace(self, worker_id: int, epoch: Epoch) -> None:
        worker = self.all[worker_id]
        tasks = [(number, it[1]) for number, it in epoch.pending.items() if it[0] == worker_id]
        words, ending = memoryview(worker.channels.words), describe_exit(worker.process.exitcode)
        sample = None if words[BATCH] == NOTHING else words[SAMPLE]
        deaths = worker.deaths
        deaths[sample] += 1
        if deaths[None] == _MAX_FAILED_STARTS:
            raise WorkerDiedError(f"no DataLoader worker can start: the last {ending}")
        if sample is not None and (
            sum(deaths[it] for it in {sample, NOTHING}) >= _MAX_DEATHS_BY_A_SAMPLE
        ):
            culprit = self._describe(worker_id, epoch, tasks[0][1], sample)
            raise WorkerDiedError(
                f"{_MAX_DEATHS_BY_A_SAMPLE} DataLoader workers died while loading {culprit}; "
                f"the last {ending}"
            )
        log.warning("DataLoader worker %d %s, and is being replaced", worker.process.pid, ending)
        with self._dataset_as_at_start():
            self._start(worker_id)
        died_loading = any(it is not None for it in deaths)
        position, steps = epoch.positions[worker_id], epoch.steps[worker_id]
        worker.send(Begin(position, epoch.pipe_seed, steps, True, died_loading))
        for task in tasks:
            worker.send(task)
        epoch.meter.replaced_workers += 1

    def _describe(self, worker_id: int, epoch: Epoch, indices: Any, sample: int) -> str:
        dataset, _, is_batched, _ = self._job.source
        if isinstance(dataset, IterableDataset):
            batches = epoch.positions[worker_id].batches
            index = batches * (len(indices) if is_batched else 1) + sample
            what = f"batch {batches}" if sample == NOTHING else f"the sample at index {index}"
            return f"{what} of worker {worker_id}'s stream"
        if sample == NOTHING:
            return f"the batch with the indices {indices}"
        return f"the sample at index {list(indices)[sample] if is_batched else indices}"

    def stop(self, *, at_once: bool = False) -> None:
        workers, self._started = self._started, []
        deadline = time.monotonic() + (0 if at_once else _STOP_TIMEOUT)
        try:
            for worker in workers:
                memoryview(worker.channels.words)[STOP] = True
                worker.channels.tasks.put_nowait(None)
            for worker in workers:
                while time.monotonic() < deadline:
                    worker.process.join(_STOP_CHECK_INTERVAL)
                    if has_ended(worker.process):
                        break
                    # It may be waiting for room to send a batch.
                    with contextlib.suppress(Exception):
                        worker.replies.get_nowait()
        except ArenaFullError:
            pass
        finally:
            for worker in workers:
                worker.process.kill()
            for worker in workers:
                worker.process.join()
            self.all, self._arrays = [], SharedArrays(self._arena)
