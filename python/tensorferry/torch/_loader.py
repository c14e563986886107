"""`DataLoader`: torch's arguments and attributes, with our iterator and a state."""

import copy
import inspect
from collections.abc import Mapping, Sized
from typing import Any, TypeVar

import torch
from torch.utils.data import BatchSampler, IterableDataset, SequentialSampler

from tensorferry._errors import InvalidError
from tensorferry._mp.context import Context, DefaultContext, unwrap
from tensorferry._mp.spawning import METHODS
from tensorferry.torch._epoch import Epoch, State, is_from_this_rank, world
from tensorferry.torch._fetching import has_state
from tensorferry.torch._iterator import iterate
from tensorferry.torch._randomness import PROCESS_GENERATORS
from tensorferry.torch._sampling import index_sampler, sampler_generators
from tensorferry.torch._stats import LoaderStats

T_co = TypeVar("T_co", covariant=True)

_STATE_VERSION = 1
_given_context: Any = torch.utils.data.DataLoader.multiprocessing_context


class DataLoader(torch.utils.data.DataLoader[T_co]):  # type: ignore[misc]
    """A `torch.utils.data.DataLoader` that is faster, outlives its workers and can resume.

    It takes the same arguments as torch's loader, and gives the same batches, in reused arena
    memory. You can keep a batch for as long as you like. A worker that dies is replaced. For an
    arena other than the default, pass `multiprocessing_context=ferry.get_context(method, arena)`.

    >>> from tensorferry.torch import DataLoader
    >>> [batch.tolist() for batch in DataLoader(range(4), batch_size=2, num_workers=1)]
    [[0, 1], [2, 3]]
    """

    __module__ = "tensorferry.torch"

    _iterator: Any
    _latest_epoch: Epoch | None = None
    # What `load_state_dict` was given, until an epoch begins from it.
    _loaded_state: State | None = None

    @property
    def multiprocessing_context(self) -> Any:
        """The context that starts the workers, as one of ours.

        Accelerate builds torch's loader from our attributes, and this keeps that in the arena.
        """
        given = _given_context.fget(self)
        if not self.num_workers or isinstance(given, Context):
            return given
        if given is None:
            return DefaultContext()
        method = unwrap(given)[0].get_start_method()
        return Context(method, None) if method in METHODS else given

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        _given_context.fset(self, context)

    def __iter__(self) -> Any:
        iterator = super().__iter__()
        # A subclass may have an iterator of its own.
        self._latest_epoch = getattr(iterator, "epoch", self._latest_epoch)
        return iterator

    def _get_iterator(self) -> Any:
        iterator = iterate(self, self._loaded_state, is_resumable=True)
        self._latest_epoch, self._loaded_state = iterator.epoch, None
        return iterator

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest_epoch": None, "_iterator": None}

    def state_dict(self) -> dict[str, Any]:
        """Returns where the latest epoch is, after the last batch that it delivered.

        The result is plain data for `torch.save`. It includes the states of the random generators,
        and those of a dataset or a sampler that has `state_dict` and `load_state_dict`.

        >>> from tensorferry.torch import DataLoader
        >>> loader = DataLoader(range(6), batch_size=2)
        >>> next(iter(loader)).tolist()
        [0, 1]
        >>> resumed = DataLoader(range(6), batch_size=2)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> [batch.tolist() for batch in resumed]
        [[2, 3], [4, 5]]
        """
        if self._loaded_state is not None:
            return copy.deepcopy(self._loaded_state)
        state = {
            "tensorferry": _STATE_VERSION,
            "rank": world()[1],
            "shape": self._shape(),
            "generators": sampler_generators(self).states(),
        }
        if self._latest_epoch is not None:
            state |= self._latest_epoch.state()
            state["_iterator_finished"] = self._latest_epoch.is_finished or _lightning_is_done()
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next iteration give the batches that were left when the state was saved.

        If that epoch had ended, the next iteration is the epoch after it. Where the batches to come
        depend on them, the call also restores the generators of torch, NumPy and `random`. An
        empty state starts afresh, and one that does not fit this loader raises `ValueError`.
        """
        state = copy.deepcopy(dict(state_dict))
        if state and state.get("tensorferry") != _STATE_VERSION:
            raise InvalidError("this is not a state from tensorferry.torch.DataLoader.state_dict")
        has_epoch = "sampler" in state
        is_mid_epoch = has_epoch and not state["_iterator_finished"]
        if has_epoch:
            self._check_shape(state, is_mid_epoch)
        self._iterator = self._latest_epoch = None
        self._loaded_state = state if has_epoch else None
        if state and is_from_this_rank(state):
            # A validation loader must not undo the program's own restoring of the generators.
            is_stream = isinstance(self.dataset, IterableDataset)
            sampler = index_sampler(self)
            sampler = sampler.sampler if type(sampler) is BatchSampler else sampler
            may_shuffle = has_epoch if is_stream else type(sampler) is not SequentialSampler
            kept = () if is_mid_epoch or may_shuffle else PROCESS_GENERATORS
            states = {name: it for name, it in state["generators"].items() if name not in kept}
            sampler_generators(self).restore(states)

    def _shape(self) -> dict[str, Any]:
        dataset, is_stream = self.dataset, isinstance(self.dataset, IterableDataset)
        # A dataset's own state may set its length.
        has_length = isinstance(dataset, Sized) and not is_stream and not has_state(dataset)
        batch_size = getattr(self.batch_sampler, "batch_size", None)
        return {
            "kind of dataset": "iterable" if is_stream else "indexed",
            "batch size": batch_size if isinstance(batch_size, int) else None,
            "dataset length": len(dataset) if has_length else None,
        }

    def _check_shape(self, state: State, is_mid_epoch: bool) -> None:
        names = ["kind of dataset"]
        if is_mid_epoch:
            names += (
                ["batch size", "dataset length"] if is_from_this_rank(state) else ["batch size"]
            )
        saved, ours = state["shape"], self._shape()
        for name in names:
            if saved[name] != ours[name]:
                raise InvalidError(f"the state's {name} is {saved[name]}, not {ours[name]}")

    def stats(self) -> LoaderStats:
        """Returns how long the loop waited for data in the latest epoch, and what would help."""
        return LoaderStats() if self._latest_epoch is None else self._latest_epoch.meter.stats()


def _lightning_is_done() -> bool:
    """Whether the caller is Lightning's trainer, at the end of an epoch.

    It counts batches and never asks for one more, so the loader cannot tell otherwise. Resumed
    with what was left, its next epoch would be empty.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module = str(frame.f_globals.get("__name__"))
        if "lightning" in module and module.endswith(".loops.fit_loop"):
            return bool(frame.f_locals["self"].trainer.is_last_batch)
    return False
