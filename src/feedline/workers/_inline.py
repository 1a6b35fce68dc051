"""Runs tasks in the caller's thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from numpy.typing import DTypeLike, NDArray

from feedline.workers._buffers import Buffers, private_buffer
from feedline.workers._context import Context, install
from feedline.workers._pool import Job
from feedline.workers._tasks import init_failed


class LocalContext(Context):
    """The context of a worker that shares the trainer's memory."""

    def __init__(self, worker: int) -> None:
        self.worker = worker
        self.buffers = Buffers(private_buffer)

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        return self.buffers.empty(shape, dtype)


class InlinePool:
    """Has no timeout: nothing can safely interrupt the caller's own thread."""

    def __init__(self, job: Job, init: Callable[[int], object] | None) -> None:
        self._job = job
        self._init = init
        self._closed = False
        self._threads = threading.local()  # buffers have no lock, so each calling thread gets its own

    def submit(self, task: Any) -> "Future[Any]":
        future: Future[Any] = Future()
        if self._closed:
            future.cancel()
            return future
        try:
            context = self._threads.context
        except AttributeError:
            context = self._threads.context = LocalContext(0)
        previous = install(context)
        try:
            if self._init is not None:
                self._run_init(self._init)
            future.set_result(self._job(task))
        except Exception as error:
            future.set_exception(error)
        finally:
            install(previous)
            context.buffers.end_task()
        return future

    def close(self) -> None:
        self._closed = True
        self._threads = threading.local()

    def _run_init(self, init: Callable[[int], object]) -> None:
        try:
            init(0)
        except Exception as error:
            raise init_failed(0, error) from error
        self._init = None
