"""A future that Ctrl-C cannot leave locked."""

import _thread
from concurrent.futures import Future
from typing import Any

_SIGNAL_CHECK_SECONDS = 0.5


class _Condition(_thread.RLock):  # type: ignore[misc]  # final in the stubs only
    """What a future needs of `threading.Condition`, whose `__enter__` is Python code.

    An interrupt can land there after the lock is taken. It is then never released, and the thread that next completes
    the future hangs, with every later batch behind it. Here, entering and leaving are the compiled lock's own.
    """

    def __init__(self) -> None:
        self._waiters: list[_thread.LockType] = []

    def wait(self, timeout: float | None = None) -> bool:
        waiter = _thread.allocate_lock()
        waiter.acquire()
        self._waiters.append(waiter)
        try:
            self.release()
            if timeout is not None:
                return waiter.acquire(timeout=max(timeout, 0))
            # A signal that lands just before the wait, or on another thread, does not end it.
            while not waiter.acquire(timeout=_SIGNAL_CHECK_SECONDS):
                pass
            return True
        finally:
            self.acquire()
            self._waiters.remove(waiter)

    def notify_all(self) -> None:
        for waiter in self._waiters:
            if waiter.locked():
                waiter.release()


def new_future() -> "Future[Any]":
    future: Future[Any] = Future()
    future._condition = _Condition()  # type: ignore[assignment]
    return future
