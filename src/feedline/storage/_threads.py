"""Blocking calls, for coroutines. An executor's threads are joined at exit, which a stalled read would prevent."""

import asyncio
import collections
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

R = TypeVar("R")

_Inbox: TypeAlias = "queue.SimpleQueue[tuple[asyncio.Future[Any], Callable[[], Any]]]"
_IDLE_SECONDS = 10

# The thread that rested last works next, so that a few stay warm and the others end.
_idle: collections.deque[_Inbox] = collections.deque()
os.register_at_fork(after_in_child=_idle.clear)


def in_thread(call: Callable[[], R]) -> "asyncio.Future[R]":
    """Starts `call` at once. Callers bound how many run at a time."""
    future = asyncio.get_running_loop().create_future()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="feedline-read", daemon=True).start()
    inbox.put((future, call))
    return future


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            _run(inbox, *inbox.get(timeout=_IDLE_SECONDS))
        except queue.Empty:
            try:
                return _idle.remove(inbox)
            except ValueError:  # work is on its way
                continue


def _run(inbox: _Inbox, future: "asyncio.Future[Any]", call: Callable[[], Any]) -> None:
    try:
        settle, outcome = future.set_result, call()
    except Exception as error:
        settle, outcome = future.set_exception, error
    except BaseException as error:  # a panic in a Rust library
        settle, outcome = future.set_exception, RuntimeError(str(error))
    _idle.append(inbox)
    future.get_loop().call_soon_threadsafe(lambda: future.cancelled() or settle(outcome))
