"""The loader's iterators. They give the batches of torch's, in its order and from its seeds."""

import functools
import time
from collections.abc import Callable
from multiprocessing.util import Finalize
from typing import Any, Self

import torch
from torch.utils.data import (
    IterDataPipe,
    MapDataPipe,
    default_collate,
    graph_settings,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter

from tensorferry._errors import InvalidError
from tensorferry._interop.torch_collation import collate, collate_in_process
from tensorferry._mp.context import unwrap
from tensorferry._mp.inheritance import mark_parent_only
from tensorferry.torch._checksum import checksum
from tensorferry.torch._epoch import Epoch, State, world
from tensorferry.torch._fetching import EndOfStream, Fetcher, Position, Snapshot, Source, Step
from tensorferry.torch._pinning import pinner
from tensorferry.torch._recovery import Recovery
from tensorferry.torch._sampling import index_sampler, sampler_generators
from tensorferry.torch._worker import ENDED, FAILED, LOADED, RAISED, Begin, Job
from tensorferry.torch._workers import Workers

# How soon a death is noticed.
_DEATH_CHECK_INTERVAL = 0.05


def iterate(loader: Any, state: State | None = None, is_resumable: bool = False) -> "Iterator":
    """An iterator for one of torch's loaders or ours, from the start or from a saved state."""
    cls = WorkerIterator if loader.num_workers else InProcessIterator
    return cls(loader, state, is_resumable)


def _source(loader: Any, default: Callable[[Any], Any]) -> Source:
    collate_fn = default if loader.collate_fn in (default_collate, collate) else loader.collate_fn
    return Source(loader.dataset, collate_fn, loader.batch_sampler is not None, loader.drop_last)


class Iterator(_BaseDataLoaderIter):  # type: ignore[misc]
    """It uses nothing of its base class, by which Lightning tells what it must not pickle."""

    epoch: Epoch

    def __init__(self, loader: Any) -> None:
        self._index_sampler = index_sampler(loader)
        self._pin = pinner(loader)

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._index_sampler)

    def __getstate__(self) -> None:
        raise NotImplementedError("a loader's iterator cannot be pickled; see state_dict")

    def __next__(self) -> Any:
        asked_at = time.perf_counter()
        if torch.autograd._profiler_enabled():
            # The profiler's tools look for this prefix.
            with torch.profiler.record_function("enumerate(DataLoader)#tensorferry.__next__"):
                batch = self._next()
        else:
            batch = self._next()
        self.epoch.meter.count_batch(asked_at)
        return batch

    def _next(self) -> Any:
        raise NotImplementedError


class InProcessIterator(Iterator):
    def __init__(self, loader: Any, state: State | None, is_resumable: bool) -> None:
        self._fetcher: Fetcher | None = None
        super().__init__(loader)
        if loader.timeout:
            raise InvalidError("a DataLoader with a timeout needs workers")
        self.epoch = epoch = Epoch(loader, is_resumable)
        if state is None:
            epoch.begin(loader)
        elif epoch.load(loader, state):
            epoch.resume_sampling(state)
        if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
            graph_settings.apply_sharding(loader.dataset, *world())
        # A batch that is to be pinned where it lies cannot be copy-on-write.
        fetcher = Fetcher(_source(loader, collate if self._pin else collate_in_process))
        # Until the first batch: the part of the epoch's start that `iter` has moved on from.
        self._start: Snapshot | None = None
        if epoch.positions[0].batches:
            self._recover(loader, fetcher)
        elif is_resumable:
            self._begin(loader, fetcher)
        else:
            fetcher.begin()
        epoch.fetcher = self._fetcher = fetcher

    def _begin(self, loader: Any, fetcher: Fetcher) -> None:
        # Empty, unless it is from a state.
        saved = self.epoch.positions[0]
        if saved.snapshot and not fetcher.is_stream:
            self._recover(loader, fetcher)
        start = fetcher.snapshot_before_epoch()
        if saved.snapshot and fetcher.is_stream:
            start |= saved.snapshot | saved.at_start
            fetcher.seek(Position({}, start), self.epoch.pipe_seed, None)
        else:
            fetcher.begin()
        now = fetcher.generators.states()
        self._start = {name: it for name, it in start.items() if now.get(name) != it}
        self.epoch.positions = [Position(start, {})]

    def _fetch_first(self, fetcher: Fetcher, indices: Any) -> Any:
        """Only this batch is noted for a resumed run to check, since snapshots take time."""
        start, self._start = fetcher.generators.states() | (self._start or {}), None
        self.epoch.positions = [Position(start, {})]
        batch = fetcher.fetch(indices)
        step = Step(Position({}, start), indices, checksum(batch))
        self.epoch.steps = [(step, step)]
        return batch

    def _recover(self, loader: Any, fetcher: Fetcher) -> None:
        epoch = self.epoch
        self._draw()
        # The program and the sampler draw from these too, so they stay as they are.
        others = sampler_generators(loader)
        now = others.states()
        try:
            recovery = Recovery(fetcher, epoch.pipe_seed, epoch.sampling.last)
            recovery.go_to(epoch.positions[0], epoch.steps[0])
        finally:
            others.restore(now)

    def _draw(self) -> bool:
        """Makes sure that a batch is pending. False at the sampler's end."""
        epoch = self.epoch
        if not epoch.pending:
            number = epoch.sampling.drawn
            try:
                epoch.pending[number] = 0, epoch.sampling.draw(number)
            except StopIteration:
                return False
        return True

    def _next(self) -> Any:
        epoch = self.epoch
        assert self._fetcher is not None
        if not epoch.is_finished and self._draw():
            number = epoch.oldest_needed
            try:
                if self._start is None:
                    batch = self._fetcher.fetch(epoch.pending[number][1])
                else:
                    batch = self._fetch_first(self._fetcher, epoch.pending[number][1])
            except EndOfStream:
                del epoch.pending[number]
            except Exception:
                # After Ctrl-C, by contrast, the batch is still to come.
                del epoch.pending[number]
                raise
            else:
                del epoch.pending[number]
                return self._pin(batch) if self._pin else batch
        epoch.is_finished = True
        raise StopIteration

    def __del__(self) -> None:
        if self._fetcher is not None:
            self._fetcher.release()


class WorkerIterator(Iterator):
    """With `persistent_workers`, one iterator serves all epochs."""

    def __init__(self, loader: Any, state: State | None, is_resumable: bool) -> None:
        super().__init__(loader)
        if loader.prefetch_factor < 1:
            raise InvalidError("a DataLoader with workers needs a prefetch_factor of at least 1")
        loader.check_worker_number_rationality()
        self._is_resumable = is_resumable
        self._in_order: bool = getattr(loader, "in_order", True)
        self._timeout: float = loader.timeout
        self._prefetch: int = loader.prefetch_factor
        self._persists: bool = loader.persistent_workers
        self._context, self._arena = unwrap(loader.multiprocessing_context)
        source = _source(loader, functools.partial(collate, arena=self._arena))
        self._job = Job(source, loader.worker_init_fn, loader.num_workers, 0, world())
        self._workers: Workers | None = None
        self._next_check = 0.0
        self._begin(loader, state)

    def _begin(self, loader: Any, state: State | None) -> None:
        self.epoch = epoch = Epoch(loader, self._is_resumable)
        if state is None:
            epoch.begin(loader)
        is_mid_epoch = state is not None and epoch.load(loader, state)
        try:
            self._start_workers()
            # Only now, so that the workers start meanwhile.
            if state is not None and is_mid_epoch:
                epoch.resume_sampling(state)
            self._send_epoch()
        except BaseException:
            self._shutdown_workers(at_once=True)
            raise

    def _reset(self, loader: Any) -> None:
        """torch's loader calls this to begin another epoch on persistent workers."""
        # As in torch, the workers load what they were asked for, which moves their generators on.
        while self._workers is not None and self.epoch.pending:
            self._take(is_wanted=False)
        if self._workers is None:
            return self._begin(loader, None)
        previous, self.epoch = self.epoch, Epoch(loader, self._is_resumable)
        try:
            self.epoch.follow(loader, previous.base_seed, previous.positions)
            self.epoch.steps = previous.steps
            self._send_epoch()
        except BaseException:
            self._shutdown_workers(at_once=True)
            raise

    def _start_workers(self) -> None:
        job = self._job._replace(base_seed=self.epoch.base_seed)
        self._workers = workers = Workers(job, self._context, self._arena, self._in_order)
        self._finalizer = Finalize(self, workers.stop)
        # Or the workers of other loaders would pin the batches that these have loaded ahead.
        mark_parent_only(workers)
        workers.start()

    def _shutdown_workers(self, *, at_once: bool = False) -> None:
        """It has torch's name, by which programs end persistent workers."""
        workers, self._workers = self._workers, None
        if workers is not None:
            self._finalizer.cancel()
            workers.stop(at_once=at_once)

    def _send_epoch(self) -> None:
        epoch, workers = self.epoch, self._running().all
        self._has_ended = [False] * len(workers)
        for worker, position, steps in zip(workers, epoch.positions, epoch.steps, strict=True):
            worker.send(Begin(position, epoch.pipe_seed, steps if position.batches else None))
        for number, (worker_id, indices) in epoch.pending.items():
            workers[worker_id].send((number, indices))
        self._ask_ahead()

    def _running(self) -> Workers:
        assert self._workers is not None
        return self._workers

    def _ask_ahead(self, arrived: int | None = None) -> None:
        """Keeps `prefetch_factor` batches pending for each worker, besides one that has arrived."""
        epoch, workers, has_ended = self.epoch, self._running().all, self._has_ended
        while len(epoch.pending) - (arrived is not None) < self._prefetch * has_ended.count(False):
            worker_id = epoch.turn
            while has_ended[worker_id]:
                worker_id = (worker_id + 1) % len(workers)
            if not self._in_order:
                owners = [it[0] for number, it in epoch.pending.items() if number != arrived]
                active = [it for it in range(len(workers)) if not has_ended[it]]
                worker_id = min(active, key=owners.count)
            number = epoch.sampling.drawn
            try:
                indices = epoch.sampling.draw(epoch.oldest_needed)
            except StopIteration:
                return
            epoch.pending[number], epoch.turn = (worker_id, indices), (worker_id + 1) % len(workers)
            workers[worker_id].send((number, indices))

    def _next(self) -> Any:
        epoch = self.epoch
        if self._workers is None and epoch.pending:
            # They were ended after an error, and the program has chosen to go on.
            self._start_workers()
            self._send_epoch()
        while epoch.pending:
            kind, value = self._take(is_wanted=True)
            if kind == RAISED:
                value.reraise()
            if kind != ENDED:
                return value
        epoch.is_finished = True
        if not self._persists:
            self._shutdown_workers()
        raise StopIteration

    def _take(self, is_wanted: bool) -> tuple[int, Any]:
        """Takes the next reply. If that fails, the workers end and the epoch is as before."""
        epoch, workers = self.epoch, self._running().all
        replies = workers[epoch.pending[epoch.oldest_needed][0]].replies
        # Ctrl-C nearly always comes here, where it disturbs nothing.
        if not replies._await_message(0):
            self._await(replies)
        try:
            number, kind, value, changes, progress, seconds = replies._get_result(0)
            if kind == FAILED:
                value.reraise()
            worker_id, indices = epoch.pending[number]
            worker, before = workers[worker_id], epoch.positions[worker_id]
            snapshot = before.snapshot | changes if changes else before.snapshot
            after = Position(before.at_start, snapshot, *progress)
            epoch.meter.count_work(*seconds)
            worker.deaths.clear()
            if kind == ENDED:
                self._has_ended[worker_id], epoch.positions[worker_id] = True, after
                epoch.pending = {n: it for n, it in epoch.pending.items() if it[0] != worker_id}
                if is_wanted:
                    self._ask_ahead()
                return kind, None
            if is_wanted and self._pin and kind != RAISED:
                value = self._pin(value)
            if is_wanted:
                self._ask_ahead(arrived=number)
            if kind == LOADED:
                step, steps = Step(before, indices, progress[1]), epoch.steps[worker_id]
                epoch.steps[worker_id] = (steps[0] if steps else step, step)
            epoch.positions[worker_id] = after
            del epoch.pending[number]
            return kind, value
        except BaseException:
            self._shutdown_workers(at_once=True)
            raise

    def _await(self, replies: Any) -> None:
        workers, unread = self._running(), 0
        deadline = time.monotonic() + self._timeout
        while True:
            if (now := time.monotonic()) >= self._next_check:
                self._next_check = now + _DEATH_CHECK_INTERVAL
                try:
                    # As in torch, the time counts from any worker's latest batch.
                    before, unread = unread, sum(it.replies.qsize() for it in workers.all)
                    if workers.replace_the_dead(self.epoch) or unread != before:
                        deadline = time.monotonic() + self._timeout
                    elif self._timeout and now >= deadline:
                        raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
                except BaseException:
                    self._shutdown_workers(at_once=True)
                    raise
            if replies._await_message(_DEATH_CHECK_INTERVAL):
                return
