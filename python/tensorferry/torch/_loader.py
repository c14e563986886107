"""`DataLoader`: torch's arguments and attributes, with our iterator and a state."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from tensorferry._errors import InvalidError
from tensorferry._mp.context import Context, DefaultContext, unwrap
from tensorferry._mp.spawning import METHODS
from tensorferry.torch._epoch import Epoch, State, is_from_this_rank, world
from tensorferry.torch._iterator import iterate
from tensorferry.torch._sampling import sampler_generators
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
            "generators": sampler_generators(self).states(),
        }
        if self._latest_epoch is not None:
            state |= self._latest_epoch.state()
            state["_iterator_finished"] = self._latest_epoch.is_finished or _lightning_is_done()
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next iteration give the batches that were left when the state was saved.

        If that epoch had ended, the next iteration is the epoch after it. The call also restores
        the generators of torch, NumPy and `random`, from which the later epochs' orders come. An
        empty state starts afresh, and one from another kind of loader raises `ValueError`.
        """
        state = copy.deepcopy(dict(state_dict))
        if state and state.get("tensorferry") != _STATE_VERSION:
            raise InvalidError("this is not a state from tensorferry.torch.DataLoader.state_dict")
        self._iterator = self._latest_epoch = None
        self._loaded_state = state if "sampler" in state else None
        if state and is_from_this_rank(state):
            sampler_generators(self).restore(state["generators"])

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
