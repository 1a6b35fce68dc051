import contextlib
import multiprocessing
import queue
import threading

import pytest

import feedline as fl
from feedline import compat
from feedline.compat import (
    DataPipeBehindQueues,
    EmptyQueue,
    EnsureNonBlockingDataPipe,
    InvalidStateResetRequired,
    IterDataPipeQueueProtocolClient,
    IterDataPipeQueueProtocolServer,
    NonBlocking,
    NotAvailable,
    QueueWrapper,
)

REQUESTS = {"reset": compat.ResetIteratorRequest, "next": compat.GetNextRequest, "terminate": compat.TerminateRequest}


class Scripted(NonBlocking):
    """Returns each entry in turn, or raises it if it is an exception; `then` is raised for ever after."""

    def __init__(self, entries, then=StopIteration):
        self.entries, self.then, self.at = entries, then, 0

    def reset_iterator(self):
        self.at = 0

    def nonblocking_next(self):
        if self.at == len(self.entries):
            raise self.then
        entry = self.entries[self.at]
        self.at += 1
        if isinstance(entry, Exception):
            raise entry
        return entry


def connect(source, **options):
    requests, responses = queue.Queue(), queue.Queue()
    server = DataPipeBehindQueues(source, IterDataPipeQueueProtocolServer(requests, responses), **options)
    return server, IterDataPipeQueueProtocolClient(requests, responses)


def converse(source, requests, **options):
    server, client = connect(source, **options)
    heard = []
    for request in requests:
        client.request_queue.put(REQUESTS[request]())
        for _ in range(3):
            assert next(server, True) is True
        while not client.response_queue.empty():
            response = client.response_queue.get()
            heard.append(response.value if isinstance(response, compat.GetNextResponse) else type(response).__name__)
    return heard


def run_server(source, requests, responses):
    for _ in DataPipeBehindQueues(source, IterDataPipeQueueProtocolServer(requests, responses), False, True):
        pass


@pytest.fixture(params=["thread", "process"])
def serve(request):
    """Serves a source, and checks on the way out that a terminate request ends the server."""

    @contextlib.contextmanager
    def serving(source):
        fork = multiprocessing.get_context("fork")
        make_queue, start = (queue.Queue, threading.Thread) if request.param == "thread" else (fork.Queue, fork.Process)
        requests, responses = make_queue(), make_queue()
        server = start(target=run_server, args=(source, requests, responses), daemon=True)
        server.start()
        try:
            yield QueueWrapper(IterDataPipeQueueProtocolClient(requests, responses))
        finally:
            requests.put(compat.TerminateRequest())
        assert isinstance(responses.get(timeout=30), compat.TerminateResponse)
        server.join(30)
        assert not server.is_alive()

    return serving


@pytest.fixture
def hook():
    yield NonBlocking.register_not_available_hook
    NonBlocking.register_not_available_hook(compat.default_not_available_hook)


def test_the_server_answers_as_the_original_did(reference):
    for case in reference["DataPipeBehindQueues"]:
        assert converse(case["source"], case["requests"], full_stop=case["full_stop"]) == case["responses"]


def test_the_server_repeats_the_end_until_it_is_reset():
    heard = converse("a", ["next", "next", "next", "reset", "next", "terminate", "next"])
    assert heard == ["a", *["StopIterationResponse"] * 2, "ResetIteratorResponse", "a", "TerminateResponse"]


@pytest.mark.parametrize(
    ("then", "last"), [(StopIteration, "StopIterationResponse"), (InvalidStateResetRequired, "InvalidStateResponse")]
)
def test_full_stop_ends_the_server_when_the_source_stops(then, last):
    requests = ["next", "next", "reset", "next"]
    assert converse(Scripted([1], then), requests, full_stop=True) == [1, last]
    assert converse(Scripted([1], then), requests) == [1, last, "ResetIteratorResponse", 1]


def test_requests_that_queue_up_behind_a_slow_item_are_all_answered():
    server, client = connect(Scripted([NotAvailable(), 1, NotAvailable(), 2, 3]))
    for _ in range(3):
        client.request_queue.put(compat.GetNextRequest())
    for _ in range(6):
        next(server)
    assert [client.response_queue.get_nowait().value for _ in range(3)] == [1, 2, 3]


def test_a_client_reads_the_source_again_and_again(serve):
    with serve([0, None, {"a": 1}]) as pipe:
        assert list(pipe) == list(pipe) == [0, None, {"a": 1}]
        with pytest.raises(InvalidStateResetRequired, match="reset_iterator"):
            next(pipe)


def test_a_source_error_reaches_the_client_with_its_traceback(serve):
    with serve(Scripted([1, KeyError("shard 3"), 2])) as pipe:
        assert next(iter(pipe)) == 1
        with pytest.raises(KeyError, match="shard 3") as caught:
            next(pipe)
        assert "in nonblocking_next" in caught.value.__notes__[0]
        assert next(pipe) == 2


def test_an_error_that_cannot_be_pickled_arrives_as_text(serve):
    with serve(Scripted([ValueError("held", threading.Lock())])) as pipe, pytest.raises(fl.WorkerError, match="held"):
        list(pipe)


def test_an_item_that_a_process_queue_cannot_carry_is_an_error_in_the_client():
    queues = multiprocessing.Queue(), multiprocessing.Queue()
    protocol = compat.IterDataPipeQueueProtocolServer(*queues)
    server = compat.DataPipeBehindQueues([threading.Lock(), 2], protocol, blocking_request_get=True)
    client = compat.IterDataPipeQueueProtocolClient(*queues)

    def ask():
        client.request_next()
        next(server)
        return client.get_response_next(block=True, timeout=10).value

    with pytest.raises(TypeError, match="cannot pickle"):
        ask()
    assert ask() == 2


@pytest.mark.parametrize("make", [iter, lambda items: map(int, items), lambda items: (item for item in items)])
def test_a_used_iterator_refuses_a_reset_instead_of_giving_an_empty_pass(make):
    pipe = compat.EnsureNonBlockingDataPipe(make([1, 2]))
    assert list(pipe) == [1, 2]
    with pytest.raises(ValueError, match="cannot start again"):
        list(pipe)


def test_an_error_in_a_reset_reaches_the_client(serve):
    with serve(n for n in range(2)) as pipe:
        assert list(pipe) == [0, 1]
        with pytest.raises(fl.ConfigError, match="generator cannot start again"):
            iter(pipe)


@pytest.mark.parametrize("second", [2, OSError("stale")])
def test_a_reset_discards_the_answer_in_flight(serve, second):
    with serve(Scripted([1, second])) as pipe:
        assert next(iter(pipe)) == 1
        pipe.protocol.request_next()
        assert next(iter(pipe)) == 1


def test_reset_and_terminate_are_seen_while_the_source_is_unavailable(serve):
    with serve(Scripted([1], NotAvailable)) as pipe:
        for _ in range(2):
            assert next(iter(pipe)) == 1
            with pytest.raises(NotAvailable):
                pipe.nonblocking_next()


def test_a_waiting_client_learns_that_the_server_was_terminated():
    server, client = connect(Scripted([], NotAvailable))
    client.request_next()
    client.request_queue.put(compat.TerminateRequest())
    list(server)
    with pytest.raises(fl.WorkerError, match="terminated"):
        next(QueueWrapper(client))


def test_the_hook_runs_once_for_each_wait(hook):
    waits = []
    hook(lambda: waits.append(1))
    assert list(Scripted([NotAvailable(), 1, NotAvailable(), NotAvailable(), 2])) == [1, 2]
    assert len(waits) == 3


def test_the_hook_can_drive_servers_in_the_same_thread(hook):
    class Shared:
        def __iter__(self):
            return iter(range(3))

    source = Shared()
    (first, a), (second, b) = connect(source), connect(source)
    hook(lambda: (next(first), next(second)))
    assert list(zip(QueueWrapper(a), QueueWrapper(b), strict=True)) == [(0, 0), (1, 1), (2, 2)]


def test_any_pipe_can_be_made_non_blocking():
    class Pipe:
        def __iter__(self):
            yield from (4, 5)

    own, ready = Pipe(), Scripted([4, 5])
    assert EnsureNonBlockingDataPipe(own) is own
    assert EnsureNonBlockingDataPipe(ready) is ready
    for pipe in (own, ready, EnsureNonBlockingDataPipe([4, 5])):
        assert pipe.nonblocking_next() == 4
        pipe.reset_iterator()
        assert [pipe.nonblocking_next(), pipe.nonblocking_next()] == [4, 5]
        with pytest.raises(StopIteration):
            pipe.nonblocking_next()


def test_the_protocol_keeps_one_request_in_flight():
    queues = queue.Queue(), queue.Queue()
    client, server = IterDataPipeQueueProtocolClient(*queues), IterDataPipeQueueProtocolServer(*queues)
    with pytest.raises(EmptyQueue):
        server.get_new_request()
    with pytest.raises(RuntimeError, match="request_next"):
        client.get_response_next()
    with pytest.raises(RuntimeError, match="none is pending"):
        server.response_next(1)
    client.request_next()
    assert client.waiting_for_response() and not client.can_take_request()
    with pytest.raises(RuntimeError, match="in flight"):
        client.request_next()
    with pytest.raises(EmptyQueue):
        client.get_response_next(block=True, timeout=0.001)
    assert isinstance(server.get_new_request(), compat.GetNextRequest)
    assert server.have_pending_request()
    with pytest.raises(RuntimeError, match="is pending"):
        server.get_new_request()
    server.response_next(7)
    assert client.get_response_next().value == 7
    assert client.can_take_request() and not server.have_pending_request()


def test_wrong_arguments_fail_at_once():
    queues = queue.Queue(), queue.Queue()
    with pytest.raises(fl.ConfigError, match="ProtocolServer"):
        DataPipeBehindQueues([1], IterDataPipeQueueProtocolClient(*queues))
    with pytest.raises(fl.ConfigError, match="ProtocolClient"):
        QueueWrapper(IterDataPipeQueueProtocolServer(*queues))
    with pytest.raises(fl.ConfigError, match="iterable"):
        EnsureNonBlockingDataPipe(3)


def test_a_reset_with_a_request_in_flight_leaves_the_answer_to_a_later_terminate():
    server, client = connect(range(3))
    client.request_next()
    client.request_reset_iterator()
    client.request_queue.put(compat.TerminateRequest())
    list(server)
    client.get_response_reset_iterator()
    assert isinstance(client.response_queue.get_nowait(), compat.TerminateResponse)
