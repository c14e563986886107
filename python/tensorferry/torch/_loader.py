"""torch's loader, given our collation and a context of our own for each iterator.

torch still samples, seeds, orders and watches the workers, so all of that is as it always was.
"""

import functools
from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import default_collate, get_worker_info

from tensorferry import _native
from tensorferry._mp import overflow
from tensorferry._mp.context import unwrap
from tensorferry._mp.inheritance import mark_parent_only
from tensorferry._mp.queues import Counter
from tensorferry._mp.workers import worker_process
from tensorferry._native import Arena
from tensorferry.torch._collation import collate, collate_in_process

T_co = TypeVar("T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T_co]):  # type: ignore[misc]
    """A `torch.utils.data.DataLoader` that puts its batches in reused arena memory.

    It takes the same arguments as torch's loader, and gives the same batches. You can keep a batch
    for as long as you like. For an arena other than the default, pass
    `multiprocessing_context=ferry.get_context(method, arena)`.

    >>> from tensorferry.torch import DataLoader
    >>> [batch.tolist() for batch in DataLoader(range(4), batch_size=2, num_workers=1)]
    [[0, 1], [2, 3]]
    """

    __module__ = "tensorferry.torch"

    def _get_iterator(self) -> Any:
        changes: dict[str, object] = {}
        setup: Any = _LoaderView(self, changes)
        context, arena = unwrap(self.multiprocessing_context) if self.num_workers else (None, None)
        if self.collate_fn in (default_collate, collate):
            in_worker = functools.partial(collate, arena=arena)
            changes["collate_fn"] = in_worker if self.num_workers else collate_in_process
        if not self.num_workers:
            return super(DataLoader, setup)._get_iterator()
        changes["multiprocessing_context"] = _Context(context, arena)
        iterator = super(DataLoader, setup)._get_iterator()
        # Or the workers of other loaders would pin the batches that this one has fetched ahead.
        mark_parent_only(iterator)
        return iterator


class _LoaderView:
    """A loader as its iterator sees it. The loader's own attributes stay as they were given.

    Libraries build other loaders from those. A copy would run a subclass's `__del__`, and take
    whatever its methods write.
    """

    def __init__(self, loader: object, changes: dict[str, object]) -> None:
        object.__setattr__(self, "parts", (loader, changes))

    def __getattribute__(self, name: str) -> Any:
        # `__class__` too, which is what `super` goes by.
        loader, changes = object.__getattribute__(self, "parts")
        return changes[name] if name in changes else getattr(loader, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(object.__getattribute__(self, "parts")[0], name, value)


class _Context(BaseContext):
    """The three things that torch's iterator asks of a context."""

    def __init__(self, plain: Any, arena: Arena | None) -> None:
        self._plain, self._arena = plain, arena

    def Process(self, target: Callable[..., object], args: Iterable[Any]) -> BaseProcess:
        return worker_process(self._plain, target, args)

    def Queue(self) -> "_Queue":  # type: ignore[override]
        return _Queue(self._arena)

    def Event(self) -> "_Flag":  # type: ignore[override]
        return _Flag(self._arena)


class _Queue:
    """Carries indices to a worker, or batches from all of them."""

    def __init__(self, arena: Arena | None) -> None:
        self._queue: _native.Queue[Any] = _native.Queue(0, arena)

    def put(self, message: Any) -> None:
        try:
            overflow.send(self._queue._put_unshared, message, self._queue.arena)
        except Exception:
            if (worker := get_worker_info()) is None:
                raise
            # torch would print the error, drop the batch and wait for it for ever.
            failure = ExceptionWrapper(where=f"in DataLoader worker process {worker.id}")
            self._queue.put((message[0], failure))

    def get(self, timeout: float | None = None) -> Any:
        return self._queue._get_result(timeout)

    def close(self) -> None:
        self._queue.close()

    def cancel_join_thread(self) -> None:
        pass


class _Flag:
    """A worker that is killed while it reads `multiprocessing`'s event leaves that locked."""

    def __init__(self, arena: Arena | None) -> None:
        self._sets = Counter(arena)

    def set(self) -> None:
        self._sets.add(1)

    def is_set(self) -> bool:
        return self._sets.value > 0
