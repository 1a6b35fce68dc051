"""One loop over a loader."""

import contextlib
import os
import threading
from time import perf_counter
from typing import Any, Self

from feedline.errors import ConfigError, NotReady
from feedline.loader._session import LoaderSession
from feedline.workers._tasks import check_owner


class LoaderIterator:
    """It takes its position at the first request, since trainers make iterators that they never use."""

    def __init__(self, session: LoaderSession, owner: object) -> None:
        self._session = session
        self._owner = owner  # the workers end with the loader, which must therefore outlive its loops
        self._loop: int | None = None
        self._pid: int | None = None  # of the process that began the loop, if no fork of it can go on
        self._epochs_ended = 0
        self._done = False
        self._turn = threading.Lock()  # threads that share the iterator each get batches of their own

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._take(True, perf_counter())

    def poll(self) -> Any:
        """The next batch if it has arrived, and else `NotReady`. With `workers=0` it loads the batch itself."""
        return self._take(False, perf_counter())

    async def __anext__(self) -> Any:
        import asyncio

        asked, loop = perf_counter(), asyncio.get_running_loop()
        await asyncio.sleep(0)  # other tasks get a turn even when every batch is ready
        while True:
            try:
                return self._take(False, asked)
            except StopIteration:
                raise StopAsyncIteration from None
            except NotReady:
                pass
            arrived = asyncio.Event()

            def wake(_: object, arrived: asyncio.Event = arrived) -> None:
                with contextlib.suppress(RuntimeError):  # the event loop has closed
                    loop.call_soon_threadsafe(arrived.set)

            self._session.next_future().add_done_callback(wake)
            await arrived.wait()

    def _take(self, wait: bool, asked: float) -> Any:
        if self._pid is not None:
            check_owner(self._pid)  # before the lock, which a thread that the fork left behind may hold
        with self._turn:
            return self._next(wait, asked)

    def _next(self, wait: bool, asked: float) -> Any:
        session = self._session
        if self._loop is None:
            session.begin_loop()
            if session.options.workers != 0 or session.options.device is not None or session.schedule.blocks:
                self._pid = os.getpid()
            self._loop, self._epochs_ended = session.loop, session.epochs_ended
            self._done = session.end_empty_epoch()
        if not self._done and self._loop != session.loop:
            raise ConfigError(
                "another loop over this loader has begun, and a loader has one position; "
                "use batch_at() to look at a batch, or make a second Loader"
            )
        if self._done or self._epochs_ended != session.epochs_ended:
            self._done = True
            raise StopIteration
        value = session.take(wait=wait, asked=asked)
        self._done = self._epochs_ended != session.epochs_ended
        return value
