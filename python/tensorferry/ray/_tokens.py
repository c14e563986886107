"""This process's supply of tokens, fetched ahead so that a parcel waits for no owner."""

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import tensorferry as ferry
from tensorferry.ray._owner import ParcelOwner

_BATCH = 32

# An owner may be leaving just as it is asked.
_ATTEMPTS = 3


class Location(NamedTuple):
    job: str
    node: str

    @classmethod
    def here(cls) -> "Location":
        if not ray.is_initialized() or ray.util.client.ray.is_connected():
            raise ferry.Error("a Parcel needs a process on a node of a cluster: call ray.init()")
        context = ray.get_runtime_context()
        return cls(context.get_job_id(), context.get_node_id())

    def owner(self) -> Any:
        """Starts one if there is none."""
        return (
            ray.remote(ParcelOwner)
            .options(
                name=f"owner-{self.job}-{self.node}",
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

    def existing_owner(self) -> Any:
        """`ValueError` if there is none."""
        return ray.get_actor(f"owner-{self.job}-{self.node}", "tensorferry")


class _Batch(NamedTuple):
    tokens: list[Any]
    # Done once the owner has died, and its tokens are no good.
    expired: Future[None]


class TokenPool:
    """Tokens for the default arena, from the owner at `location`."""

    def __init__(self, location: Location) -> None:
        self.location, self.arena = location, ferry.default_arena()
        self.name = self.arena._listen()
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(1, "tensorferry.ray")
        self._owner: tuple[Any, Future[None]] | None = None
        self._batch: _Batch | None = None
        self._next = self._executor.submit(self._request_batch)

    def take(self) -> Any:
        with self._lock:
            while self._batch is None or not self._batch.tokens or self._batch.expired.done():
                arriving, self._next = self._next, self._executor.submit(self._request_batch)
                self._batch = arriving.result()
            return self._batch.tokens.pop()

    def _request_batch(self) -> _Batch:
        for _ in range(_ATTEMPTS):
            owner, expired = self._owner or (self.location.owner(), None)
            try:
                tokens = ray.get(owner.issue.remote(self.name, _BATCH))
            except ray.exceptions.RayActorError as error:
                self._owner, failure = None, error
            else:
                if expired is None or expired.done():
                    expired = owner.watch.remote(self.name).future()
                self._owner = owner, expired
                return _Batch(tokens, expired)
        raise ferry.PeerDiedError(f"this node's parcel owner died: {failure}")


_pools: dict[int, TokenPool] = {}


def token_pool() -> TokenPool:
    """A driver may leave one cluster and join another, and any process may fork."""
    location, known = Location.here(), _pools.get(os.getpid())
    if known is None or known.location != location:
        known = _pools[os.getpid()] = TokenPool(location)
    return known
