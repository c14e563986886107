"""This process's supply of tokens, fetched ahead so that a parcel waits for no keeper."""

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import tensorferry as ferry
from tensorferry.ray._owner import Keeper

_BATCH = 32

# A keeper may be leaving just as it is asked.
_ATTEMPTS = 3


class Place(NamedTuple):
    job: str
    node: str

    @classmethod
    def here(cls) -> "Place":
        if not ray.is_initialized() or ray.util.client.ray.is_connected():
            raise ferry.Error("a Parcel needs a process on a node of a cluster: call ray.init()")
        context = ray.get_runtime_context()
        return cls(context.get_job_id(), context.get_node_id())

    def keeper(self) -> Any:
        """Starts one if there is none."""
        return (
            ray.remote(Keeper)
            .options(
                name=f"keeper-{self.job}-{self.node}",
                namespace="tensorferry",
                get_if_exists=True,
                lifetime="detached",
                num_cpus=0,
                scheduling_strategy=NodeAffinitySchedulingStrategy(self.node, soft=False),
                # It reads tensors from any device of its node, though it reserves none.
                runtime_env={"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}},
            )
            .remote()
        )

    def living_keeper(self) -> Any:
        """`ValueError` if there is none."""
        return ray.get_actor(f"keeper-{self.job}-{self.node}", "tensorferry")


class _Batch(NamedTuple):
    tokens: list[Any]
    # Done once the keeper has died, and its tokens are no good.
    void: Future[None]


class Supply:
    """Tokens for the default arena, from the keeper at `place`."""

    def __init__(self, place: Place) -> None:
        self.place, self.arena = place, ferry.default_arena()
        self.name = self.arena._publish()
        self._lock = threading.Lock()
        self._errands = ThreadPoolExecutor(1, "tensorferry.ray")
        self._keeper: tuple[Any, Future[None]] | None = None
        self._batch: _Batch | None = None
        self._next = self._errands.submit(self._order)

    def take(self) -> Any:
        with self._lock:
            while self._batch is None or not self._batch.tokens or self._batch.void.done():
                arriving, self._next = self._next, self._errands.submit(self._order)
                self._batch = arriving.result()
            return self._batch.tokens.pop()

    def _order(self) -> _Batch:
        for _ in range(_ATTEMPTS):
            keeper, void = self._keeper or (self.place.keeper(), None)
            try:
                tokens = ray.get(keeper.issue.remote(self.name, _BATCH))
            except ray.exceptions.RayActorError as error:
                self._keeper, failure = None, error
            else:
                if void is None or void.done():
                    void = keeper.watch.remote(self.name).future()
                self._keeper = keeper, void
                return _Batch(tokens, void)
        raise ferry.PeerDiedError(f"this node's keeper of parcels died: {failure}")


_supplies: dict[int, Supply] = {}


def supply() -> Supply:
    """A driver may leave one cluster and join another, and any process may fork."""
    place, known = Place.here(), _supplies.get(os.getpid())
    if known is None or known.place != place:
        known = _supplies[os.getpid()] = Supply(place)
    return known
