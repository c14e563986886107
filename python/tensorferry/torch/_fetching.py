"""Turning a dataset into batches as torch does, and saying how far that has got."""

import contextlib
import inspect
import itertools
import logging
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, IterDataPipe, graph_settings

from tensorferry._errors import Error
from tensorferry.torch._checksum import checksum
from tensorferry.torch._randomness import Generators

# The states of random generators by name, and the dataset's and its iterator's own.
Snapshot = dict[str, Any]
DATASET, ITERATOR = OWN_STATES = "state of the dataset", "state of the iterator"

# Where a fetcher writes which sample of the batch it is loading, or else `NOTHING`.
SAMPLE, NOTHING = 0, -1

log = logging.getLogger("tensorferry")


class ReplayError(Error, RuntimeError):
    """A dataset or a sampler did not give again what it gave before."""


class EndOfStream(Exception):
    """An iterable dataset has no further batch."""


class Source(NamedTuple):
    dataset: Any
    collate_fn: Any
    is_batched: bool
    drop_last: bool


class Position(NamedTuple):
    """How far one copy of the dataset is in an epoch. With no snapshot, it is as it was seeded."""

    at_start: Snapshot
    snapshot: Snapshot
    batches: int = 0
    # `None` if this process cannot expect the same batches.
    checksum: int | None = 0
    has_ended: bool = False


class Step(NamedTuple):
    """A batch that was loaded, for a later process to check itself against."""

    before: Position
    indices: Any
    checksum: int


# A worker's first batch and its latest.
Steps = tuple[Step, Step]


def has_state(obj: object) -> bool:
    """Whether it has torchdata's two methods. Some datasets have a `state_dict` with arguments."""
    if not all(hasattr(type(obj), name) for name in ("state_dict", "load_state_dict")):
        return False
    try:
        inspect.signature(obj.state_dict).bind()  # type: ignore[attr-defined]
    except (TypeError, ValueError):
        return False
    return True


def seed_pipe(dataset: Any, seed: int | None) -> None:
    if isinstance(dataset, IterDataPipe):
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def _pickled_state(owner: Any) -> bytes:
    """A program that never needs the state must not fail for it, so an error waits in its place."""
    try:
        return pickle.dumps(owner.state_dict())
    except Exception as error:
        return pickle.dumps(ReplayError(f"cannot save {type(owner).__name__}'s state: {error!r}"))


def own_state(pickled: bytes) -> Any:
    if isinstance(state := pickle.loads(pickled), ReplayError):
        raise state
    return state


class Fetcher:
    """One copy of the dataset, in a worker or in the main process."""

    def __init__(self, source: Source, progress: Any = None) -> None:
        self._dataset, self._collate_fn, self._is_batched, self._drop_last = source
        self.is_stream = isinstance(self._dataset, IterableDataset)
        self.name = type(self._dataset).__name__
        self._is_checked = progress is not None or self.is_stream
        self._progress = [NOTHING] if progress is None else progress
        self._owners = {DATASET: self._dataset} if has_state(self._dataset) else {}
        self._items: Iterator[Any] = iter(())
        self._generators: Generators | None = None
        # Some datasets take the state from the last epoch's end to mean that nothing is left.
        self._may_be_spent = False
        self.batches, self.checksum, self.has_ended = 0, 0, False

    @property
    def generators(self) -> Generators:
        if self._generators is None:
            self._generators = Generators(dataset=self._dataset, collate_fn=self._collate_fn)
        return self._generators

    def forget_generators(self) -> None:
        """For when the dataset may have made new ones."""
        self._generators = None

    def begin(self, pipe_seed: int | None = None) -> None:
        """Starts an epoch."""
        self.batches, self.checksum, self.has_ended = 0, 0, False
        if pipe_seed is not None:
            seed_pipe(self._dataset, pipe_seed)
        if self.is_stream:
            self._items = iter(self._dataset)
            self._owners.pop(ITERATOR, None)
            if self._items is not self._dataset and has_state(self._items):
                self._owners[ITERATOR] = self._items

    def release(self) -> None:
        """Lets a generator of the dataset clean up. The position can still be asked for."""
        self._items = iter(())

    def fetch(self, indices: Any) -> Any:
        """For an iterable dataset, only the number of `indices` matters."""
        if self.has_ended:
            raise EndOfStream
        if not self.batches:
            # The first batch may make generators.
            self.forget_generators()
        self.batches += 1
        samples = self._next_samples(indices) if self.is_stream else self._samples_at(indices)
        self._progress[SAMPLE] = NOTHING
        batch = self._collate_fn(samples)
        if self._is_checked:
            self.checksum = checksum(batch, self.checksum)
        return batch

    def _samples_at(self, indices: Any) -> Any:
        dataset, progress = self._dataset, self._progress
        if not self._is_batched:
            progress[SAMPLE] = 0
            return dataset[indices]
        if get_items := getattr(dataset, "__getitems__", None):
            return get_items(indices)
        return [dataset[index] for progress[SAMPLE], index in enumerate(indices)]

    def _next_samples(self, indices: Any) -> Any:
        size = len(indices) if self._is_batched else 1
        progress, items = self._progress, itertools.islice(self._items, size)
        progress[SAMPLE] = 0
        samples = [sample for progress[SAMPLE], sample in enumerate(items, 1)]
        may_be_spent, self._may_be_spent = self._may_be_spent, False
        if may_be_spent and not samples:
            self.begin()
            self.batches = 1
            return self._next_samples(indices)
        self.has_ended = len(samples) < size
        if not samples or (self.has_ended and self._drop_last):
            raise EndOfStream
        return samples if self._is_batched else samples[0]

    def load_singly(self, indices: Any) -> None:
        """Loads a batch of `__getitems__` sample by sample, so that a crash has an index."""
        if self._is_batched and not self.is_stream and getattr(self._dataset, "__getitems__", None):
            before = self.snapshot()
            for self._progress[SAMPLE], index in enumerate(indices):
                with contextlib.suppress(Exception):
                    self._dataset.__getitems__([index])
            self._progress[SAMPLE] = NOTHING
            self.restore(before)

    def _own_states(self) -> Snapshot:
        return {name: _pickled_state(owner) for name, owner in self._owners.items()}

    def snapshot(self) -> Snapshot:
        return self.generators.states() | self._own_states()

    def snapshot_before_epoch(self) -> Snapshot:
        """Some datasets cannot tell their state until they are iterated."""
        snapshot = self.snapshot()
        if DATASET in snapshot and isinstance(pickle.loads(snapshot[DATASET]), ReplayError):
            del snapshot[DATASET]
        return snapshot

    def changes(self) -> Snapshot:
        """At least those parts of the snapshot that have changed since the last call."""
        return self.generators.changes() | self._own_states()

    def restore(self, snapshot: Snapshot) -> None:
        # First, since a generator's `finally` may reset the dataset.
        self.release()
        if DATASET in snapshot:
            self._dataset.load_state_dict(own_state(snapshot[DATASET]))
        self.generators.restore(snapshot)

    def seek(self, position: Position, pipe_seed: int | None, indices: Any) -> None:
        """Starts an epoch at a position, unchecked. `indices` are those of the next batch."""
        snapshot = position.snapshot
        missing = [it for it in snapshot if it not in self.generators and it not in OWN_STATES]
        if missing and not self.is_stream and indices is not None:
            # The dataset makes these generators when it is first used.
            with contextlib.suppress(Exception):
                self.fetch(indices)
            self.forget_generators()
        self.restore(snapshot)
        self.begin(pipe_seed)
        if position.batches:
            if ITERATOR in snapshot:
                self._owners[ITERATOR].load_state_dict(own_state(snapshot[ITERATOR]))
            self.generators.restore(snapshot)
        self._may_be_spent = DATASET in snapshot and not position.batches
        self.batches, self.has_ended = position.batches, position.has_ended
        self.checksum = position.checksum or 0
