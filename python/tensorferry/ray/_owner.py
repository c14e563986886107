"""The actor, one for each node and job, that keeps the tensors of parcels until nobody has them.

Ray counts who has an object reference, across the cluster and through crashes, and tells the
reference's owner when nobody does. So a parcel carries a reference that this actor owns, its token,
and its tensors are stored under that token's name in the arena of the process that made it. As a
member of that arena, the owner lets the parcel outlive its maker.
"""

import asyncio
import contextlib
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray

import tensorferry as ferry
from tensorferry.ray._serialized import SerializedTensor

_PREFIX = "tensorferry.ray/"

# An owner ends once no token has been out for this long.
_IDLE_TIMEOUT = 10


def keys(token: bytes) -> tuple[str, str]:
    """For the tensors as they were given, and as `ferry.Tensor`s, which take no torch to read."""
    key = _PREFIX + token.hex()
    return key, key + "/plain"


@dataclass
class _ArenaTokens:
    arena: ferry.Arena
    tokens: int = 0
    all_returned: asyncio.Event = field(default_factory=asyncio.Event)


class ParcelOwner:
    def __init__(self) -> None:
        self._arenas: dict[str, _ArenaTokens] = {}
        self._loop = asyncio.get_event_loop()
        self._idle_timer = self._loop.call_later(_IDLE_TIMEOUT, self._leave)

    async def issue(self, name: str, count: int) -> list[Any]:
        """New tokens for the arena of that name."""
        entry = self._arenas.get(name) or self._join(name)
        self._idle_timer.cancel()
        entry.tokens += count
        tokens = [ray.put(None) for _ in range(count)]
        returned = partial(self._loop.call_soon_threadsafe, partial(self._take_back, name))
        core = ray._private.worker.global_worker.core_worker
        for token in tokens:
            core.add_object_out_of_scope_callback(token, returned)
        return tokens

    async def watch(self, name: str) -> None:
        """Ends when the arena's tokens are no good: all have come back, or this actor has died."""
        if name in self._arenas:
            await self._arenas[name].all_returned.wait()

    async def fetch(self, name: str, token: bytes) -> list[SerializedTensor]:
        tensors = self._arenas[name].arena.store.get(keys(token)[1])
        return await asyncio.to_thread(lambda: [SerializedTensor.of(it) for it in tensors])

    def _join(self, name: str) -> _ArenaTokens:
        arena = ferry.Arena.open(name, create=False)
        # Left by an owner that was killed. Nothing would ever delete these parcels' tensors.
        for key in arena.store.keys():  # noqa: SIM118
            if key.startswith(_PREFIX):
                arena.store.delete(key)
        return self._arenas.setdefault(name, _ArenaTokens(arena))

    def _take_back(self, name: str, token: bytes) -> None:
        entry = self._arenas[name]
        for key in keys(token):
            # Its maker may have died without using it.
            with contextlib.suppress(KeyError):
                entry.arena.store.delete(key)
        entry.tokens -= 1
        if entry.tokens == 0:
            self._arenas.pop(name).all_returned.set()
        if not self._arenas:
            self._idle_timer = self._loop.call_later(_IDLE_TIMEOUT, self._leave)

    def _leave(self) -> None:
        ray.kill(ray.get_runtime_context().current_actor)
