"""The model's event loop on a thread of its own, where the calls of a decoupled `execute` overlap.

`send` is not a coroutine, so if it blocked for one slow client it would stop the loop for all. It
returns instead, and the task that sent is held at its next `await` until the client catches up.
Only a task that sends on and on without awaiting is blocked after all, at twice the buffer.
"""

import asyncio
import threading
import types
from collections.abc import Coroutine, Generator
from typing import Any

from tensorferry._native import Responder
from tensorferry._stub.execution import exit_now
from triton_python_backend_utils import _calls

POLL_INTERVAL = 0.005


class BackgroundLoop:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        # The loop itself keeps its tasks only weakly.
        self._calls: set[asyncio.Task[None]] = set()
        # Those that the running task has sent to since it last awaited.
        self._sent_to: set[Responder] = set()
        loop.set_task_factory(self._new_task)
        self._thread = threading.Thread(target=self._run, name="execute", daemon=True)
        self._thread.start()

    def start(self, call: Coroutine[Any, Any, None]) -> None:
        def begin() -> None:
            self._calls.add(task := self._loop.create_task(call))
            task.add_done_callback(self._calls.discard)

        self._loop.call_soon_threadsafe(begin)

    def windows(self, responder: Responder) -> int:
        """How many buffers ahead of its client the calling thread may get before it blocks."""
        if threading.get_ident() != self._thread.ident:
            return 1
        if responder.is_ahead():
            self._sent_to.add(responder)
        return 2

    def _run(self) -> None:
        _calls.loop_thread = threading.get_ident()
        asyncio.set_event_loop(self._loop)
        try:
            self._loop.run_forever()
            raise RuntimeError("the model stopped the event loop of its execute")
        except BaseException as error:
            exit_now(error)

    def _new_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        async def paced() -> Any:
            return await self._pace(coroutine)

        task = asyncio.Task(paced(), loop=loop, **options)
        # A task that is cancelled before its first step never reaches the coroutine.
        task.add_done_callback(lambda _: coroutine.close())
        return task

    @types.coroutine
    def _pace(self, coroutine: Any) -> Generator[Any, None, Any]:
        """Drives `coroutine` as its task would, with pauses after the steps that ran ahead."""
        thrown: BaseException | None = None
        while True:
            self._sent_to.clear()
            try:
                awaited = coroutine.send(None) if thrown is None else coroutine.throw(thrown)
            except StopIteration as returned:
                return returned.value
            finally:
                thrown, behind = None, list(self._sent_to)
                self._sent_to.clear()
            try:
                yield awaited
                while any(responder.is_ahead() for responder in behind):
                    yield from asyncio.sleep(POLL_INTERVAL).__await__()
            except BaseException as error:
                thrown = error
