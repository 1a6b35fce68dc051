"""The messages of the queued DataPipes, and the two ends that exchange them."""

import contextlib
import copy
import pickle
import queue
import traceback
from collections import deque
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

from feedline.compat._server_watch import ServerIdentity, ServerWatch, get_message
from feedline.errors import WorkerError


class EmptyQueue(Exception):
    """No message is waiting."""


class ResetIteratorRequest:
    """Asks the server to start its source again."""


class ResetIteratorResponse:
    """The source has started again."""


class TerminateRequest:
    """Asks the server to end."""


class TerminateResponse:
    """The server's last message."""


class GetNextRequest:
    """Asks for the source's next item."""


@dataclass(eq=False)
class GetNextResponse:
    """The source's next item."""

    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        """A process queue would drop an item that does not pickle, and leave the client waiting for ever."""
        try:
            return _unpickled_response, (bytes(ForkingPickler.dumps(self.value)),)
        except Exception as error:
            return copy.copy, (_FailureResponse(error, None),)


def _unpickled_response(data: bytes) -> GetNextResponse:
    return GetNextResponse(pickle.loads(data))


class StopIterationResponse:
    """The source has no more items."""


class InvalidStateResponse:
    """The source gives nothing until it has been reset."""


class _FailureResponse:
    """The source raised. It is pickled here because a process queue drops, unseen, a message that does not pickle."""

    def __init__(self, error: Exception, request: object) -> None:
        self.answers_reset = isinstance(request, ResetIteratorRequest)
        self._traceback = "The DataPipe's source failed:\n" + "".join(traceback.format_exception(error)).rstrip()
        try:
            self._pickled = pickle.dumps(error)
        except Exception:
            self._pickled = b""

    def error(self) -> Exception:
        try:
            error: Exception = pickle.loads(self._pickled)
        except Exception:
            return WorkerError(self._traceback)
        error.add_note(self._traceback)
        return error


def _take(messages: Any, block: bool, timeout: float | None = None) -> Any:
    try:
        return get_message(messages, block, timeout)
    except queue.Empty:
        raise EmptyQueue("no message is waiting") from None


class IterDataPipeQueueProtocolClient:
    """The asking end of a pair of thread or process queues."""

    def __init__(self, request_queue: Any, response_queue: Any) -> None:
        self.request_queue = request_queue
        self.response_queue = response_queue
        self._sent: object | None = None
        self._withdrew = False
        self._watch: ServerWatch | None = None

    def _watch_server(self) -> None:
        self._watch = self._watch or ServerWatch(self.response_queue)

    def can_take_request(self) -> bool:
        return self._sent is None

    def waiting_for_response(self) -> bool:
        return self._sent is not None

    def request_next(self) -> None:
        if self._sent is not None:
            raise RuntimeError(f"a {type(self._sent).__name__} is in flight; get its response before asking for more")
        self._send(GetNextRequest())

    def request_reset_iterator(self) -> None:
        """Asks for a reset. The answer to a request that is still in flight will be discarded."""
        # PyTorch 1.13's own queues give the newest message first, so the reset may overtake that request or its answer.
        if isinstance(self._sent, GetNextRequest):
            vars(self._sent)["_withdrawn"] = self._withdrew = True
        if not isinstance(self._sent, ResetIteratorRequest):
            self._send(ResetIteratorRequest())

    def get_response_next(self, block: bool = False, timeout: float | None = None) -> Any:
        """Returns the answer to `request_next`, or raises the source's exception."""
        self._expect(GetNextRequest, "request_next")
        return self._settle(_take(self._watch or self.response_queue, block, timeout))

    def get_response_reset_iterator(self, block: bool = False) -> None:
        self._expect(ResetIteratorRequest, "request_reset_iterator")
        while True:
            response = _take(self._watch or self.response_queue, block)
            failed = isinstance(response, _FailureResponse) and response.answers_reset
            if failed or isinstance(response, ResetIteratorResponse | TerminateResponse):
                self._discard_overtaken()
                self._settle(response)
                return

    def _discard_overtaken(self) -> None:
        with contextlib.suppress(EmptyQueue):
            while self._withdrew:
                if isinstance(late := _take(self._watch or self.response_queue, block=False), TerminateResponse):
                    self.response_queue.put(late)  # whoever asked for it reads the queue itself
                    break
        self._withdrew = False

    def _send(self, request: object) -> None:
        if self._watch is not None:
            vars(request)["_known_server"] = self._watch.server
        self.request_queue.put(request)
        self._sent = request

    def _expect(self, kind: type, method: str) -> None:
        if not isinstance(self._sent, kind):
            raise RuntimeError(f"no {kind.__name__} is in flight; call {method}() first")

    def _settle(self, response: Any) -> Any:
        self._sent = None
        if isinstance(response, _FailureResponse):
            raise response.error()
        if isinstance(response, TerminateResponse):
            raise WorkerError("the DataPipe's server was terminated before it answered")
        return response


class IterDataPipeQueueProtocolServer:
    """The answering end of a pair of thread or process queues."""

    def __init__(self, request_queue: Any, response_queue: Any) -> None:
        self.request_queue = request_queue
        self.response_queue = response_queue
        self._pending: object | None = None
        self._backlog: deque[object] = deque()

    def have_pending_request(self) -> bool:
        return self._pending is not None

    def get_new_request(self, block: bool = False) -> Any:
        if self._pending is not None:
            raise RuntimeError(f"a {type(self._pending).__name__} is pending; answer it before taking another")
        while self._pending is None:
            request = self._backlog.popleft() if self._backlog else _take(self.request_queue, block)
            self._pending = None if getattr(request, "_withdrawn", False) else request
        # Only a watching client expects this message, so code that reads the queue itself never meets one.
        if getattr(self._pending, "_known_server", here := ServerIdentity.here()) != here:
            self.response_queue.put(here)
        return self._pending

    def response_next(self, value: Any) -> None:
        self._answer(GetNextRequest, GetNextResponse(value))

    def response_reset_iterator(self) -> None:
        self._answer(ResetIteratorRequest, ResetIteratorResponse())

    def response_stop_iteration(self) -> None:
        self._answer(GetNextRequest, StopIterationResponse())

    def response_invalid_state(self) -> None:
        self._answer(GetNextRequest, InvalidStateResponse())

    def response_terminate(self) -> None:
        self._answer(TerminateRequest, TerminateResponse())

    def _response_failure(self, error: Exception) -> None:
        self.response_queue.put(_FailureResponse(error, self._pending))
        self._pending = None

    def _give_way(self) -> bool:
        """Drops the unanswered requests for items if a reset or a terminate waits behind them."""
        while not self._backlog or isinstance(self._backlog[-1], GetNextRequest):
            try:
                self._backlog.append(_take(self.request_queue, block=False))
            except EmptyQueue:
                return False
        self._backlog = deque([self._backlog[-1]])
        self._pending = None
        return True

    def _answer(self, kind: type, response: object) -> None:
        if not isinstance(self._pending, kind):
            raise RuntimeError(f"a {type(response).__name__} answers a {kind.__name__}, and none is pending")
        self.response_queue.put(response)
        self._pending = None
