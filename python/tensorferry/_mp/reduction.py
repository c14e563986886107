"""Arenas, queues and shared tensors in `multiprocessing`'s own pickles: the arguments of a spawned
process, and what goes through its queues and pipes, which are torch's too.

Each arena that a pickle touches gets one ticket, which holds the blocks until the receiver has
taken them over. A forked child needs none of this.
"""

import functools
import pickle
import sys
from multiprocessing import AuthenticationError, reduction
from multiprocessing.context import get_spawning_popen
from typing import Any

from tensorferry._errors import InvalidError
from tensorferry._interop.pickling import add_reducer, attached
from tensorferry._interop.torch_parts import bytes_of, view_parts
from tensorferry._native import (
    Arena,
    Queue,
    RedeemedTicket,
    Tensor,
    Ticket,
    arena_of,
    as_tensor,
    downgrade,
    reduce_tensor,
    to_framework,
    upgrade,
)


class _SentTicket:
    """A ticket in the sender. It unpickles as a `RedeemedTicket`, or as why there is none."""

    def __init__(self, arena: Arena) -> None:
        self.ticket = Ticket(arena)

    def __reduce__(self) -> Any:
        ticket = self.ticket
        is_default = ticket.is_default and get_spawning_popen() is not None
        return _redeem, (reduction.DupFd(ticket.fd), ticket.number, is_default)


def _redeem(fd: Any, number: int, is_default: bool) -> RedeemedTicket | Exception:
    try:
        descriptor = fd.detach()
    except (OSError, EOFError, AuthenticationError) as error:
        return error
    return RedeemedTicket(descriptor, number, is_default)


@functools.cache
def _closing_tickets(launcher: type) -> type:
    """The launcher's class, changed to close our end of its tickets once the child has its own.

    Left open, they would keep the blocks of a child that dies before it takes them over.
    `multiprocessing` has no hook for that moment, but every launcher then sets `sentinel`.
    """

    def set_attribute(self: Any, name: str, value: object) -> None:
        object.__setattr__(self, name, value)
        if name == "sentinel":
            for sent in self.__dict__.pop("_tensorferry_tickets", {}).values():
                del sent.ticket

    return type(launcher.__name__, (launcher,), {"__setattr__": set_attribute})


def _ticket_for(arena: Arena, tickets: dict[Arena, _SentTicket] | None = None) -> _SentTicket:
    """The one for the process that is being started, or else one of `tickets`."""
    launcher: Any = get_spawning_popen()
    if launcher is not None:
        if not hasattr(launcher, "_tensorferry_tickets"):
            launcher._tensorferry_tickets = {}
            launcher.__class__ = _closing_tickets(launcher.__class__)
        tickets = launcher._tensorferry_tickets
    if tickets is None:
        raise InvalidError(
            "a queue or an arena cannot be pickled; pass it as an argument of "
            "multiprocessing.Process, or send it through a queue of the same arena"
        )
    if arena not in tickets:
        tickets[arena] = _SentTicket(arena)
    return tickets[arena]


def reduce_arena(arena: Arena) -> Any:
    return RedeemedTicket.arena, (_ticket_for(arena),)


def reduce_queue(queue: Queue[Any]) -> Any:
    sent = _ticket_for(queue.arena)
    return RedeemedTicket.queue, (sent, sent.ticket.carry_queue(queue))


def _tensor(
    redeemed: RedeemedTicket | Exception,
    view: bytes,
    flavor: int,
    fallback: tuple[bytes, bytes] | None,
) -> Any:
    if isinstance(redeemed, RedeemedTicket):
        return to_framework(redeemed.tensor(view), flavor)
    if fallback is None:
        raise redeemed
    reference, copy = fallback
    shared = upgrade(reference)
    return pickle.loads(copy) if shared is None else to_framework(shared, flavor)


def _storage(*carried: Any) -> Any:
    return _tensor(*carried).untyped_storage()


def _is_torch_type(obj: object, name: str) -> bool:
    return type(obj) is getattr(sys.modules.get("torch"), name, None)


def _is_in_a_loaders_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None and not get_spawning_popen()


def _touches_an_arena(obj: object) -> bool:
    if type(obj) is tuple:
        return any(map(_touches_an_arena, obj))
    if arena_of(obj) is not None:
        return True
    parts = reduce_tensor(obj)
    return parts is not NotImplemented and _touches_an_arena(parts[1])


def _reduce_arrow_buffer(buffer: Any) -> Any:
    import numpy as np

    if buffer.is_cpu and arena_of(array := np.frombuffer(buffer, np.uint8)) is not None:
        return sys.modules["pyarrow"].py_buffer, (array,)
    return NotImplemented


def _reduce_shared(tickets: dict[Arena, _SentTicket], obj: Any) -> Any:
    """Keeps arena tensors shared, which NumPy would copy and torch would move out of the arena."""
    is_storage = _is_torch_type(obj, "UntypedStorage")
    tensor = bytes_of(obj) if is_storage else obj
    if (arena := arena_of(tensor)) is None:
        if type(obj) is getattr(sys.modules.get("pyarrow"), "Buffer", None):
            return _reduce_arrow_buffer(obj)
        return reduce_tensor(obj) if _touches_an_arena(obj) else NotImplemented
    if _is_torch_type(obj, "Tensor"):
        # Or a batch of torch's own loader could be a view of the dataset.
        return (attached, (obj.clone(),)) if _is_in_a_loaders_worker() else view_parts(obj)
    view, flavor = as_tensor(tensor)  # type: ignore[misc]
    fallback = None
    if not is_storage and get_spawning_popen() is None:
        if type(obj) is Tensor and obj.device.type != "cpu":
            return NotImplemented
        # A ticket is fetched from its sender, and arrays outlive theirs. The copy is for a receiver
        # that is no member of the arena, or for when nobody has the array any more.
        fallback = downgrade(view, arena), pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    sent = _ticket_for(arena, tickets)
    carried = (sent, sent.ticket.carry_tensor(view), flavor, fallback)
    return _storage if is_storage else _tensor, carried


def _install() -> None:
    """The hook goes on each pickler, so the class's own stays free for other libraries."""
    initialize = reduction.ForkingPickler.__init__

    @functools.wraps(initialize)
    def initialize_with_hook(self: Any, *args: Any, **options: Any) -> None:
        initialize(self, *args, **options)
        add_reducer(self, functools.partial(_reduce_shared, {}))

    reduction.ForkingPickler.__init__ = initialize_with_hook  # type: ignore[method-assign]


_install()
