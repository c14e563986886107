"""What is left of an epoch. It refers to no process, so a loader can keep it for `state_dict`."""

import pickle
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, IterDataPipe

from tensorferry._errors import InvalidError
from tensorferry.torch._fetching import (
    OWN_STATES,
    Fetcher,
    Position,
    Snapshot,
    Step,
    Steps,
    own_state,
    seed_pipe,
)
from tensorferry.torch._randomness import PROCESS_GENERATORS
from tensorferry.torch._sampling import Sampling
from tensorferry.torch._stats import Meter

State = dict[str, Any]


def world() -> tuple[int, int]:
    """The number of ranks, and ours."""
    is_distributed = dist.is_available() and dist.is_initialized()
    return (dist.get_world_size(), dist.get_rank()) if is_distributed else (1, 0)


def is_from_this_rank(state: State) -> bool:
    """Lightning gives every rank the state of rank 0, whose seeds and checksums are its own."""
    return bool(state["rank"] == world()[1])


def _draw_seed(loader: Any) -> Any:
    return torch.empty((), dtype=torch.int64).random_(generator=loader.generator)


def _draw_pipe_seed(loader: Any) -> int | None:
    """A DataPipe shuffles alike in all workers of all ranks."""
    if not isinstance(loader.dataset, IterDataPipe):
        return None
    seeds = [int(_draw_seed(loader))]
    if world()[0] > 1:
        dist.broadcast_object_list(seeds)
    seed_pipe(loader.dataset, seeds[0])
    return seeds[0]


class Epoch:
    def __init__(self, loader: Any, is_resumable: bool) -> None:
        self.sampling = Sampling(loader, is_resumable)
        self.meter = Meter(loader.num_workers)
        self._num_workers: int = loader.num_workers
        self.base_seed = 0
        self.pipe_seed: int | None = None
        # The batches that were asked for and not yet delivered, by number: the worker and indices.
        self.pending: dict[int, tuple[int, Any]] = {}
        # The worker whose turn it is to be asked.
        self.turn = 0
        # Each worker's, after the last batch of its that was delivered.
        self.positions = [Position({}, {})] * max(loader.num_workers, 1)
        self.steps: list[Steps | None] = [None] * len(self.positions)
        # With no worker, this knows the position.
        self.fetcher: Fetcher | None = None
        self.is_finished = False

    def begin(self, loader: Any) -> None:
        """Draws what torch's loader draws, in its order, when it starts workers or has none."""
        self.pipe_seed = _draw_pipe_seed(loader)
        self.sampling.begin()
        self.base_seed = int(_draw_seed(loader))
        if self._num_workers:
            self.sampling.begin()
            _draw_pipe_seed(loader)

    def follow(self, loader: Any, base_seed: int, positions: list[Position]) -> None:
        """Begins on workers that persist from an earlier epoch."""
        self.sampling.begin()
        self.base_seed, self.pipe_seed = base_seed, _draw_pipe_seed(loader)
        self.positions = [Position(it.snapshot, it.snapshot) for it in positions]

    @property
    def oldest_needed(self) -> int:
        return next(iter(self.pending), self.sampling.drawn)

    def state(self) -> State:
        positions = self.positions
        if (fetcher := self.fetcher) is not None:
            progress = (fetcher.batches, fetcher.checksum, fetcher.has_ended)
            positions = [Position(positions[0].at_start, fetcher.snapshot(), *progress)]
        return {
            "num_workers": self._num_workers,
            "base_seed": self.base_seed,
            "pipe_seed": self.pipe_seed,
            "sampler": self.sampling.state(self.oldest_needed),
            "pending": [[number, worker] for number, (worker, _) in self.pending.items()],
            "turn": self.turn,
            "workers": [_saved(position) for position in positions],
            "steps": [_saved_steps(steps) for steps in self.steps],
            # torchdata's name, which Accelerate writes to.
            "_iterator_finished": self.is_finished,
        }

    def load(self, loader: Any, state: State) -> bool:
        """Takes a state's seeds and positions. True if `resume_sampling` is to follow."""
        is_ours, fits = is_from_this_rank(state), state["num_workers"] == self._num_workers
        positions = [_loaded(it, is_ours) for it in state["workers"]] if fits else self.positions
        if state["_iterator_finished"]:
            Sampling(loader, is_resumable=True).finish(state["sampler"])
            if loader.persistent_workers and fits and is_ours:
                self.follow(loader, state["base_seed"], positions)
            else:
                self.begin(loader)
            if not self._num_workers:
                # The process's own generators have moved on with the draws above.
                kept = positions[0].snapshot.keys() - PROCESS_GENERATORS.keys()
                snapshot = {key: positions[0].snapshot[key] for key in kept}
                self.positions = [Position(snapshot, snapshot)]
            return False
        if not fits and isinstance(loader.dataset, IterableDataset):
            raise InvalidError(
                f"the state is of an iterable dataset with num_workers={state['num_workers']}, "
                f"and cannot go on with num_workers={self._num_workers}"
            )
        self.base_seed = state["base_seed"] if is_ours else int(_draw_seed(loader))
        self.pipe_seed, self.positions = state["pipe_seed"], positions
        if fits and is_ours:
            self.steps = [_loaded_steps(it) for it in state["steps"]]
        self.turn = state["turn"] % len(positions)
        return True

    def resume_sampling(self, state: State) -> None:
        oldest = min((number for number, _ in state["pending"]), default=state["sampler"]["drawn"])
        draws = self.sampling.resume(state["sampler"], oldest, is_from_this_rank(state))
        self.pending = {
            number: (worker % len(self.positions), draws[number])
            for number, worker in state["pending"]
        }


def _convert(snapshot: Snapshot, convert: Any) -> Snapshot:
    return {key: convert(it) if key in OWN_STATES else it for key, it in snapshot.items()}


def _saved(position: Position) -> State:
    """With no pickle inside, so that `torch.load` can vouch for all of it."""
    at_start, snapshot = (_convert(it, own_state) for it in position[:2])
    return position._replace(at_start=at_start, snapshot=snapshot)._asdict()


def _saved_steps(steps: Steps | None) -> list[Any] | None:
    try:
        return [[_saved(it.before), _plain(it.indices), it.checksum] for it in steps or ()] or None
    except TypeError:
        # `torch.load` would refuse the whole checkpoint for such indices.
        return None


def _loaded_steps(saved: list[Any] | None) -> Steps | None:
    if saved is None:
        return None
    first, last = (Step(_loaded(at, True), _indices(plain), crc) for at, plain, crc in saved)
    return first, last


def _plain(indices: Any) -> Any:
    if type(indices) in (list, tuple):
        return type(indices)(map(_plain, indices))
    if isinstance(indices, np.ndarray | np.generic):
        return {"values": _plain(indices.tolist()), "dtype": indices.dtype.str}
    if indices is None or type(indices) in (int, float, bool, str, torch.Tensor):
        return indices
    raise TypeError


def _indices(plain: Any) -> Any:
    if type(plain) in (list, tuple):
        return type(plain)(map(_indices, plain))
    return np.array(plain["values"], plain["dtype"])[()] if type(plain) is dict else plain


def _loaded(saved: State, is_ours: bool) -> Position:
    position = Position(**saved)
    at_start, snapshot = (_convert(it, pickle.dumps) for it in position[:2])
    if is_ours:
        return position._replace(at_start=at_start, snapshot=snapshot)
    own = {key: it for key, it in snapshot.items() if key in OWN_STATES}
    return position._replace(at_start={}, snapshot=own, checksum=None)
