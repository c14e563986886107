"""Taking a fresh copy of a dataset to the position that another reached, or raising."""

from typing import Any

from tensorferry.torch._checksum import checksum
from tensorferry.torch._fetching import (
    OWN_STATES,
    Fetcher,
    Position,
    ReplayError,
    Snapshot,
    Step,
    Steps,
    log,
)


def _generators(snapshot: Snapshot) -> Snapshot:
    return {name: state for name, state in snapshot.items() if name not in OWN_STATES}


class Recovery:
    """A snapshot may miss something, so it is trusted only once a known batch has come again."""

    def __init__(self, fetcher: Fetcher, pipe_seed: int | None, indices: Any) -> None:
        """`indices` are those of the batch that comes next."""
        self._fetcher, self._pipe_seed, self._indices = fetcher, pipe_seed, indices
        self._as_seeded = fetcher.snapshot_before_epoch()

    def go_to(self, position: Position, steps: Steps | None, after_death: bool = False) -> None:
        if self._fetcher.is_stream and position.batches:
            if not self._seek_stream(position, steps):
                self._replay(position)
            return
        if steps and (position.batches or after_death):
            if not self._fetcher.is_stream:
                self._check_indexed(*steps, after_death)
            elif self._reload(steps[0]) != steps[0].checksum:
                raise self._not_repeatable()
        self._seek(position)

    def check_stream_start(self, position: Position) -> None:
        """Raises unless the samples that a dead worker took for its first batch come again."""
        step = Step(position, self._indices, 0)
        if self._reload(step) != self._reload(step):
            raise self._not_repeatable()

    def _check_indexed(self, first: Step, last: Step, after_death: bool) -> None:
        is_seeded = first.checksum != last.checksum and self._reload(first) == first.checksum
        if (again := self._reload(last)) == last.checksum:
            return
        if after_death or is_seeded or self._reload(last) == again:
            raise self._not_repeatable()
        # No run of this dataset equals another, and refusing would make its checkpoints useless.
        log.warning(
            "%s gives other values each time, so the loader goes on with the indices that were "
            "left but cannot check that they mean the same samples",
            self._fetcher.name,
        )

    def _seek_stream(self, position: Position, steps: Steps | None) -> bool:
        """False if the stream's own state cannot be shown to lead to the position."""
        if not any(name in position.snapshot for name in OWN_STATES):
            return False
        if position.has_ended:
            self._seek(position)
            return True
        if steps and position.batches == 1:
            return False
        if steps and (last := steps[1]).before.batches == position.batches - 1:
            # An order that `__iter__` draws comes from the generators of the epoch's start.
            at_start = _generators(self._as_seeded | position.at_start)
            early = last.before._replace(snapshot=last.before.snapshot | at_start)
            tries = last, last._replace(before=early)
            return any(self._leads_to(step, position.snapshot) for step in tries)
        # With no worker, or from another rank, the latest batch is not known.
        if self._resumes_at_second_batch(position, steps[0] if steps else None):
            self._seek(position)
            return True
        if position.checksum is None:
            raise self._not_repeatable()
        return False

    def _resumes_at_second_batch(self, position: Position, first: Step | None) -> bool:
        """Loads that batch by running on from the first, and then by seeking."""
        again = self._reload(Step(Position({}, position.at_start), self._indices, 0))
        if first and again != first.checksum:
            return False
        before = Position({}, self._fetcher.snapshot(), 1, again, self._fetcher.has_ended)
        second = Step(before, self._indices, self._load())
        return self._leads_to(second, self._fetcher.snapshot())

    def _leads_to(self, step: Step, after: Snapshot) -> bool:
        """The batch alone could agree by chance, as when shuffled shards have one in place."""
        if self._reload(step) != step.checksum:
            return False
        self._fetcher.forget_generators()
        states = self._fetcher.generators.states()
        return all(states.get(name) == state for name, state in _generators(after).items())

    def _replay(self, position: Position) -> None:
        if position.batches > 1:
            log.warning(
                "%s has no state_dict that covers its order, so its first %d batches are loaded "
                "again and dropped",
                self._fetcher.name,
                position.batches,
            )
        if position.checksum is None:
            log.warning("the position is another rank's, so those batches cannot be checked")
        self._seek(Position({}, position.at_start))
        for _ in range(position.batches):
            self._load()
        if position.checksum not in (self._fetcher.checksum, None):
            raise self._not_repeatable()

    def _seek(self, position: Position) -> None:
        whole = position._replace(snapshot=self._as_seeded | position.snapshot)
        self._fetcher.seek(whole, self._pipe_seed, self._indices)

    def _reload(self, step: Step) -> int:
        self._seek(step.before)
        return self._load(step)

    def _load(self, step: Step | None = None) -> int:
        """Loads a batch and drops it. Returns the epoch's checksum so far."""
        fetcher, unread = self._fetcher, list[Any]()
        before = fetcher.checksum
        try:
            batch = fetcher.fetch(step.indices if step else self._indices)
        except Exception:
            return before
        after = checksum(batch, before, unread)
        if unread and fetcher.is_stream:
            raise ReplayError(
                f"{fetcher.name}'s batches hold a {type(unread[0]).__name__} that the loader "
                "cannot compare, so going on could repeat or skip samples"
            )
        return after

    def _not_repeatable(self) -> ReplayError:
        return ReplayError(
            f"{self._fetcher.name} gave other samples when it was run again, so going on could "
            "repeat or skip some; keep it unchanged and seed it, or give it a state_dict and a "
            "load_state_dict that cover all that its samples depend on"
        )
