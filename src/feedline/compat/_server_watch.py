"""Lets the client of a queued DataPipe notice that its server has gone, which queues by themselves never tell."""

import multiprocessing
import multiprocessing.queues
import os
import queue
import socket
import threading
import time
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from feedline.errors import WorkerError
from feedline.workers._system import has_ended
from feedline.workers._tasks import StallClock

_CHECK_SECONDS = 0.2
_GRACE_SECONDS = 1.0  # for a last answer to arrive, or for another server to take over
_CHILDLESS_SECONDS = 10.0
_START_SECONDS = 120.0


def get_message(messages: Any, block: bool, timeout: float | None) -> Any:
    """As a queue's `get`, also for PyTorch 1.13's own queues, which raise a bare `Exception` when they are empty."""
    try:
        return messages.get(block=block, timeout=timeout)
    except Exception as error:
        if type(error) is Exception:
            raise queue.Empty from None
        raise


class ServerIdentity(NamedTuple):
    """A server sends this ahead of its answer, if a watching client's request does not already name it."""

    host: str
    pid: int
    thread: int | None

    @classmethod
    def here(cls) -> "ServerIdentity":
        return cls(socket.gethostname(), os.getpid(), threading.current_thread().ident)

    def loss(self) -> str | None:
        """Words for the server's end, if this machine can see that it has ended."""
        if self.host != socket.gethostname():
            return None
        if self.pid != os.getpid():
            return f"process {self.pid}" if has_ended(self.pid) else None
        return None if any(thread.ident == self.thread for thread in threading.enumerate()) else "thread"


class ServerWatch:
    """Reads a response queue, and raises `WorkerError` where waiting longer cannot help."""

    def __init__(self, responses: Any) -> None:
        self._responses = responses
        self._piped = isinstance(responses, multiprocessing.queues.Queue)
        self.server: ServerIdentity | None = None
        self._heard = False
        self._next_check = 0.0
        self._arriving: Future[Any] | None = None  # kept here, so that Ctrl-C loses no message
        self._gone = StallClock(_GRACE_SECONDS)
        self._childless = StallClock(_CHILDLESS_SECONDS)
        self._silent = StallClock(_START_SECONDS)

    def get(self, block: bool, timeout: float | None) -> Any:
        """As a queue's `get`."""
        while True:
            forever = block and timeout is None
            try:
                message = self._read(_CHECK_SECONDS if forever else (timeout or 0.0) * block)
            except queue.Empty:
                self._check()
                if not forever:
                    raise
                continue
            self._heard = True
            if not isinstance(message, ServerIdentity):
                return message
            self.server = message

    def _read(self, seconds: float) -> Any:
        if not self._piped:
            return get_message(self._responses, seconds > 0, seconds or None)
        if self._arriving is None:
            if not self._responses._reader.poll(seconds):
                raise queue.Empty
            # A server that dies in the middle of a message leaves its reader waiting, whatever the timeout.
            self._arriving = Future()
            threading.Thread(target=self._read_whole, args=[self._arriving], daemon=True).start()
        while not wait([self._arriving], _CHECK_SECONDS).done:
            self._check()
        message, self._arriving = self._arriving, None
        return message.result()

    def _read_whole(self, message: "Future[Any]") -> None:
        try:
            message.set_result(self._responses.get(block=False))
        except BaseException as error:
            message.set_exception(error)

    def _check(self) -> None:
        if (now := time.monotonic()) < self._next_check:
            return
        self._next_check = now + _CHECK_SECONDS / 2
        children = multiprocessing.active_children()  # this also reaps those that have died
        loss = self.server and self.server.loss()
        if self._gone.expired(self.server if loss else None):
            raise WorkerError(f"the DataPipe's server ({loss}) ended before it answered; see its output, if any")
        # A process queue reaches other processes only by inheritance.
        alone = self._piped and not children and multiprocessing.parent_process() is None
        waiting = None if self._heard else True
        if self._childless.expired(waiting if alone else None) or self._silent.expired(waiting):
            raise WorkerError("no server has taken the DataPipe's request; it was never started, or died on starting")
