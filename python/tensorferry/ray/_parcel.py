"""`Parcel`."""

import contextlib
import functools
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import ray

import tensorferry as ferry
from tensorferry._native import to_framework
from tensorferry.ray._owner import keys
from tensorferry.ray._packing import pack
from tensorferry.ray._tokens import Location, token_pool

T = TypeVar("T")


class _StoredTensors(NamedTuple):
    """Where the tensors are kept, for as long as anyone has this."""

    location: Location
    arena: str
    token: Any


class Parcel(Generic[T]):
    """Wraps any object with tensors in it, to pass it between Ray's actors, tasks and driver.

    Pass `Parcel(obj)` as you would any argument or result, and call `open()` to get the object.
    That copies nothing on the node where the parcel was made. On other nodes, the tensors come
    through Ray's object store. Their memory is freed when the last parcel and the last opened
    tensor have gone. Once its maker has dropped it, a parcel outlives that process, but not its
    node.

    Tensors in the default arena are not copied, so do not write to them while the parcel exists.
    Other tensors are copied there once, by this call. It raises `ferry.Error` if you have not
    called `ray.init()`.
    """

    __module__ = "tensorferry.ray"

    def __init__(self, obj: T) -> None:
        self._packed, tensors = pack(obj, (ray.ObjectRef, ray.actor.ActorHandle, Parcel))
        self._stored = _store(tensors, self._packed.flavors()) if tensors else None

    def open(self) -> T:
        """Returns the object. Any process that has the parcel may call this any number of times.

        As with Ray's own objects, its arrays are read-only. A write to a torch tensor on the host
        changes only this reader's copy. On a device, clone a tensor before you write to it. If the
        tensors were lost with their node, the call raises `PeerDiedError`.
        """
        stored = self._stored
        if stored is None:
            return self._unpack([])
        if stored.location.node == Location.here().node and (arena := _joined(stored.arena)):
            # This process may have been given other devices.
            with contextlib.suppress(KeyError, ferry.DeviceError):
                return self._unpack(arena.store.get(keys(stored.token.binary())[0]))
        return self._unpack(_fetch(stored, self._packed.flavors()))

    def _unpack(self, tensors: list[Any]) -> T:
        obj: T = self._packed.unpack(tensors)
        return obj

    def __deepcopy__(self, memo: object) -> "Parcel[T]":
        return self

    def __repr__(self) -> str:
        return f"<tensorferry.ray.Parcel of {len(self._packed.flavors())} tensors>"


def _store(tensors: list[ferry.Tensor], flavors: list[int]) -> _StoredTensors:
    source = token_pool()
    shared, token = ferry.share(tensors, source.arena), source.take()
    as_given = list(map(to_framework, shared, flavors))
    for key, value in zip(keys(token.binary()), (as_given, shared), strict=True):
        source.arena.store.put(key, value, copy=None)
    return _StoredTensors(source.location, source.name, token)


def _joined(name: str) -> ferry.Arena | None:
    """None if the arena is out of reach, as from another container or user of the node."""
    try:
        return _arena(name)
    except ferry.Error:
        return None


@functools.lru_cache(maxsize=64)
def _arena(name: str) -> ferry.Arena:
    """Joining takes far longer than opening a parcel does."""
    return ferry.Arena.open(name, create=False)


def _fetch(stored: _StoredTensors, flavors: list[int]) -> list[Any]:
    try:
        call = stored.location.existing_owner().fetch.remote(stored.arena, stored.token.binary())
        # `ray.get` would warn in an async actor.
        serialized = call.future().result()
    except (
        ValueError,
        KeyError,
        ray.exceptions.RayActorError,
        ray.exceptions.ObjectLostError,
    ) as error:
        raise ferry.PeerDiedError(
            f"this parcel's tensors are lost: node {stored.location.node}, which kept them, or its "
            "parcel owner has died"
        ) from error
    tensors = list(map(to_framework, [it.to_tensor() for it in serialized], flavors))
    for array in tensors:
        if isinstance(array, np.ndarray):
            array.flags.writeable = False
    return tensors
