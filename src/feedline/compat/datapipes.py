"""PyTorch 1.13's non-blocking DataPipes behind queues, for any re-iterable and without torch."""

import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, ClassVar, Self

from feedline.compat._protocol import (
    EmptyQueue,
    GetNextRequest,
    GetNextResponse,
    InvalidStateResponse,
    IterDataPipeQueueProtocolClient,
    IterDataPipeQueueProtocolServer,
    ResetIteratorRequest,
    ResetIteratorResponse,
    StopIterationResponse,
    TerminateRequest,
    TerminateResponse,
)
from feedline.errors import ConfigError

__all__ = [
    "DataPipeBehindQueues",
    "EmptyQueue",
    "EnsureNonBlockingDataPipe",
    "GetNextRequest",
    "GetNextResponse",
    "InvalidStateResetRequired",
    "InvalidStateResponse",
    "IterDataPipeQueueProtocolClient",
    "IterDataPipeQueueProtocolServer",
    "NonBlocking",
    "NotAvailable",
    "QueueWrapper",
    "ResetIteratorRequest",
    "ResetIteratorResponse",
    "StopIterationResponse",
    "TerminateRequest",
    "TerminateResponse",
    "default_not_available_hook",
]


class NotAvailable(Exception):
    """The next item is not ready yet; ask again."""


class InvalidStateResetRequired(Exception):
    """The pipe gives nothing until it has been reset."""


def default_not_available_hook() -> None:
    time.sleep(0.001)


class NonBlocking:
    """An iterator made from a subclass's `nonblocking_next` and `reset_iterator`."""

    not_available_hook: ClassVar[Callable[[], object] | None] = default_not_available_hook

    def __iter__(self) -> Self:
        self.reset_iterator()
        return self

    def __next__(self) -> Any:
        while True:
            try:
                return self.nonblocking_next()
            except NotAvailable:
                pass
            _idle()

    def nonblocking_next(self) -> Any:
        """Returns the next item, or raises `NotAvailable` or `StopIteration`."""
        raise NotImplementedError(f"{type(self).__name__} must define nonblocking_next()")

    def reset_iterator(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define reset_iterator()")

    @staticmethod
    def register_not_available_hook(fn: Callable[[], object] | None) -> None:
        """Sets what every `NonBlocking` calls while it waits."""
        NonBlocking.not_available_hook = fn


def _idle() -> None:
    if NonBlocking.not_available_hook is not None:
        NonBlocking.not_available_hook()


class _IterablePipe(NonBlocking):
    """A position in a plain iterable."""

    def __init__(self, pipe: Any) -> None:
        if not any(hasattr(pipe, method) for method in ("__iter__", "__getitem__", "nonblocking_next")):
            raise ConfigError(f"a DataPipe must be iterable, and a {type(pipe).__name__} is not")
        self._pipe = pipe
        self._items: Iterator[Any] | None = None

    def nonblocking_next(self) -> Any:
        if self._items is None:
            self._items = iter(self._pipe)
        return next(self._items)

    def reset_iterator(self) -> None:
        # A class of the user's own may rewind in `__iter__` and return itself, but none of Python's does.
        kind = type(self._pipe)
        if self._items is self._pipe and kind.__module__ in ("builtins", "itertools", "_io"):
            raise ConfigError(f"a {kind.__name__} cannot start again; give an object whose __iter__ makes a new one")
        self._items = None


def EnsureNonBlockingDataPipe(pipe: Any) -> Any:
    """Returns `pipe` with `nonblocking_next` and `reset_iterator` added, or a wrapper if it takes no attributes."""
    missing = [name for name in ("nonblocking_next", "reset_iterator") if not hasattr(pipe, name)]
    cursor = _IterablePipe(pipe)
    try:
        for name in missing:
            setattr(pipe, name, getattr(cursor, name))
    except AttributeError:
        return cursor
    return pipe


def DataPipeBehindQueues(
    source_datapipe: Any,
    protocol: IterDataPipeQueueProtocolServer,
    full_stop: bool = False,
    blocking_request_get: bool = False,
) -> Generator[bool, None, None]:
    """Serves `source_datapipe` over `protocol`, as a generator that yields `True` to give up control.

    With `full_stop` it ends once the source is exhausted or asks for a reset. With `blocking_request_get` it waits for
    requests instead of yielding, which suits a thread or process of its own.
    """
    if not isinstance(protocol, IterDataPipeQueueProtocolServer):
        raise ConfigError(f"protocol must be an IterDataPipeQueueProtocolServer, not a {type(protocol).__name__}")
    # A cursor of its own, so that servers which share a plain iterable do not share a position in it.
    cursor = _IterablePipe(source_datapipe)
    advance = getattr(source_datapipe, "nonblocking_next", cursor.nonblocking_next)
    reset = getattr(source_datapipe, "reset_iterator", cursor.reset_iterator)
    return _serve(advance, reset, protocol, full_stop, blocking_request_get)


def _serve(
    advance: Callable[[], Any],
    reset: Callable[[], None],
    protocol: IterDataPipeQueueProtocolServer,
    full_stop: bool,
    block: bool,
) -> Generator[bool, None, None]:
    while True:
        try:
            request = protocol.get_new_request(block=block)
        except EmptyQueue:
            yield True
            continue
        if isinstance(request, TerminateRequest):
            protocol.response_terminate()
            return
        if isinstance(request, ResetIteratorRequest):
            try:
                reset()
            except Exception as error:
                protocol._response_failure(error)
            else:
                protocol.response_reset_iterator()
        elif isinstance(request, GetNextRequest):
            stopped = yield from _answer_next(advance, protocol)
            if stopped and full_stop:
                return
            yield True
        else:
            protocol._response_failure(TypeError(f"the server does not know the request {request!r}"))


def _answer_next(advance: Callable[[], Any], protocol: IterDataPipeQueueProtocolServer) -> Generator[bool, None, bool]:
    """Settles the pending request for an item, and returns whether the source has stopped."""
    while True:
        try:
            value = advance()
        except NotAvailable:
            if protocol._give_way():
                return False
        except StopIteration:
            protocol.response_stop_iteration()
            return True
        except InvalidStateResetRequired:
            protocol.response_invalid_state()
            return True
        except Exception as error:
            protocol._response_failure(error)
            return False
        else:
            protocol.response_next(value)
            return False
        yield True


class QueueWrapper(NonBlocking):
    """Reads the source that a `DataPipeBehindQueues` serves, with one request in flight.

    If the server has gone, a wait ends in a `WorkerError`.
    """

    def __init__(self, protocol: IterDataPipeQueueProtocolClient, response_wait_time: float = 0.00001) -> None:
        if not isinstance(protocol, IterDataPipeQueueProtocolClient):
            raise ConfigError(f"protocol must be an IterDataPipeQueueProtocolClient, not a {type(protocol).__name__}")
        self.protocol = protocol
        protocol._watch_server()
        self._response_wait_time = response_wait_time
        self._exhausted = False

    def reset_iterator(self) -> None:
        self.protocol.request_reset_iterator()
        while self.protocol.waiting_for_response():
            try:
                self.protocol.get_response_reset_iterator()
            except EmptyQueue:
                _idle()
        self._exhausted = False

    def nonblocking_next(self) -> Any:
        if self._exhausted:
            raise InvalidStateResetRequired("the pipe has ended; call iter() or reset_iterator() to read it again")
        if self.protocol.can_take_request():
            self.protocol.request_next()
        try:
            response = self.protocol.get_response_next(block=True, timeout=self._response_wait_time)
        except EmptyQueue:
            raise NotAvailable from None
        if isinstance(response, StopIterationResponse):
            self._exhausted = True
            raise StopIteration
        if isinstance(response, InvalidStateResponse):
            # A source with several readers answers so until the others have reset it too.
            raise NotAvailable
        return response.value
