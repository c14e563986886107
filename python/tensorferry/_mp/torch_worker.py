"""A worker of torch's own loader, when one of our contexts has started it.

That happens where a library builds torch's loader from the attributes of ours, as Accelerate does,
or where a program gives torch's loader our context.
"""

import functools
from typing import Any

from tensorferry._native import Queue


def with_arena(target: object, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A process's arguments. If it is such a worker, they now make it collate into the arena."""
    queues = [it for it in args if type(it) is Queue]
    if not queues or getattr(target, "__module__", None) != "torch.utils.data._utils.worker":
        return args
    from torch.utils.data import default_collate

    from tensorferry._interop.torch_collation import collate

    def adapt(argument: Any) -> Any:
        if argument is default_collate:
            return functools.partial(collate, arena=queues[0].arena)
        return _BatchQueue(argument) if type(argument) is Queue else argument

    return tuple(map(adapt, args))


class _BatchQueue:
    def __init__(self, queue: Queue[Any]) -> None:
        self._queue = queue

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def put(self, message: Any) -> None:
        from torch._utils import ExceptionWrapper

        from tensorferry._mp import overflow

        try:
            overflow.send(self._queue._put_unshared, message, self._queue.arena)
        except Exception:
            self._queue.put((message[0], ExceptionWrapper(where="in a DataLoader worker process")))
