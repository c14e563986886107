"""Drawing an epoch's indices from the loader's sampler, and finding the same place again."""

import collections
import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset

from tensorferry.torch._checksum import checksum
from tensorferry.torch._fetching import ReplayError, has_state
from tensorferry.torch._randomness import Generators, reachable


def index_sampler(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def sampler_generators(loader: Any) -> Generators:
    return Generators(generator=loader.generator, sampler=index_sampler(loader))


class Sampling:
    """One pass over a sampler. Its draws are numbered from 0.

    A sampler with no state of its own is run again from the random states that it began with.
    """

    def __init__(self, loader: Any, is_resumable: bool) -> None:
        self._sampler = sampler = index_sampler(loader)
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._is_resumable = is_resumable and not self._is_stream
        self._generators = sampler_generators(loader) if self._is_resumable else None
        owners = [sampler, sampler.sampler] if type(sampler) is BatchSampler else [sampler]
        self._owner = next(filter(has_state, owners), None) if self._is_resumable else None
        self._has_state = False
        self._iterator: Iterator[Any] = iter(())
        # What `iter` and the first draw started from. A generator function waits for the latter.
        self._began: dict[str, Any] = {}
        # The sampler's own states before the latest draws, by number.
        self._states: dict[int, Any] = {}
        self.last: Any = None
        self.drawn, self._is_exhausted = 0, False

    def _with_epochs(self) -> dict[str, Any]:
        """The samplers that have `set_epoch`, which libraries may call only after `iter`."""
        found = reachable({"sampler": self._sampler})
        return {
            path: obj
            for path, obj in found
            if hasattr(type(obj), "set_epoch") and type(getattr(obj, "epoch", None)) is int
        }

    def begin(self) -> None:
        if self._generators:
            self._began = {"at_iter": self._generators.states()}
        self._iterator = iter(self._sampler)
        self._has_state = self._is_resumable and (
            self._owner is not None or has_state(self._iterator)
        )

    def draw(self, oldest_needed: int) -> Any:
        """Raises `StopIteration` at the end. A state may yet be asked for at `oldest_needed`."""
        if self._is_exhausted:
            raise StopIteration
        if not self.drawn and self._generators:
            self._began["at_first_draw"] = self._generators.states()
            self._began["epochs"] = {path: it.epoch for path, it in self._with_epochs().items()}
        if self._has_state:
            self._states = {n: it for n, it in self._states.items() if n >= oldest_needed - 1}
            self._states[self.drawn] = self._own_state()
        try:
            indices = next(self._iterator)
        except StopIteration:
            self._is_exhausted = True
            raise
        # A sampler may reuse its list.
        self.last = indices = indices[:] if type(indices) is list else indices
        self.drawn += 1
        return indices

    def _own_state(self) -> list[Any]:
        owners: list[Any] = [self._owner, self._iterator]
        return [copy.deepcopy(it.state_dict()) if has_state(it) else None for it in owners]

    def state(self, oldest_needed: int) -> dict[str, Any]:
        state = {**self._began, "drawn": self.drawn, "checksum": checksum(self.last)}
        state["is_exhausted"] = self._is_exhausted
        if self._has_state:
            # Filling a short last batch ends the sampler, which may then have reset itself.
            is_short = type(self.last) is list and len(self.last) < getattr(
                self._sampler, "batch_size", 0
            )
            if (is_short or self._is_exhausted) and self.drawn > 1:
                oldest_needed = min(oldest_needed, self.drawn - 1)
            own = self._states.get(oldest_needed) or self._own_state()
            state |= {"own": copy.deepcopy(own), "own_at": oldest_needed}
        return state

    def resume(self, state: dict[str, Any], oldest_needed: int, is_checked: bool) -> dict[int, Any]:
        """Goes to a saved place. Returns the draws from `oldest_needed` on, by number."""
        drawn = state["drawn"]
        if not self._generators:
            self.begin()
            self.drawn = drawn
            return {number: next(self._iterator) for number in range(oldest_needed, drawn)}
        now = self._generators.states()
        for path, sampler in self._with_epochs().items():
            if path in state.get("epochs", ()):
                sampler.set_epoch(state["epochs"][path])
        of_sampler, of_iterator = copy.deepcopy(state.get("own", (None, None)))
        if of_sampler is not None and self._owner is not None:
            self._owner.load_state_dict(of_sampler)
        self._generators.restore(state["at_iter"])
        self.begin()
        self._generators.restore(state.get("at_first_draw", now))
        if of_iterator is not None:
            self._iterator.load_state_dict(of_iterator)  # type: ignore[attr-defined]
        self._began |= {key: state[key] for key in ("at_first_draw", "epochs") if key in state}
        self.drawn = start = state.get("own_at", 0)
        try:
            if not self._has_state and oldest_needed > 1:
                self.drawn = oldest_needed - 1
                collections.deque(itertools.islice(self._iterator, self.drawn), maxlen=0)
            draws = {number: self.draw(start) for number in range(self.drawn, drawn)}
            if state["is_exhausted"]:
                with contextlib.suppress(StopIteration):
                    self.draw(start)
        except StopIteration:
            raise _other_order() from None
        finally:
            self._generators.restore(now)
        if is_checked and draws and checksum(self.last) != state["checksum"]:
            raise _other_order()
        return draws

    def finish(self, state: dict[str, Any]) -> None:
        """Leaves a sampler that has a state of its own as a saved epoch's end left it."""
        if "own" in state and self._generators:
            now = self._generators.states()
            self.resume(state, state["own_at"], is_checked=False)
            if not self._is_exhausted:
                next(self._iterator, None)
            self._generators.restore(now)


def _other_order() -> ReplayError:
    return ReplayError(
        "the sampler does not give the indices that it gave before the state was saved; keep the "
        "dataset's length and the batch size, and seed the sampler or give it a state_dict"
    )
