"""A `QueueWrapper` whose server has gone."""

import multiprocessing
import os
import queue
import threading
import time

import pytest

import feedline as fl
from feedline import compat
from feedline.compat import _server_watch
from tests.workers.helpers import eventually

fork = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(_server_watch, "_GRACE_SECONDS", 0.1)


def serve(source, queues):
    for _ in compat.DataPipeBehindQueues(source, compat.IterDataPipeQueueProtocolServer(*queues), False, True):
        pass


def connect(source, make_queue=fork.Queue, start=fork.Process):
    queues = make_queue(), make_queue()
    server = start(target=serve, args=(source, queues), daemon=True)
    server.start()
    return server, iter(compat.QueueWrapper(compat.IterDataPipeQueueProtocolClient(*queues)))


@pytest.mark.parametrize("ask", [next, iter])
def test_a_killed_server_is_an_error(ask):
    server, pipe = connect(range(9))
    assert next(pipe) == 0
    server.kill()
    with pytest.raises(fl.WorkerError, match=rf"server \(process {server.pid}\) ended"):
        while True:
            ask(pipe)


def test_a_slow_server_is_waited_for_until_its_source_kills_it():
    def items():
        time.sleep(0.5)
        yield "slow"
        os._exit(1)

    _, pipe = connect(items())
    assert next(pipe) == "slow"
    with pytest.raises(fl.WorkerError, match="ended before it answered"):
        next(pipe)


def test_a_server_that_dies_in_the_middle_of_a_message_is_an_error():
    server, pipe = connect([bytes(1 << 22)])  # more than a pipe holds
    pipe.protocol.request_next()
    eventually(lambda: not pipe.protocol.response_queue.empty())
    server.kill()
    server.join()
    with pytest.raises(fl.WorkerError, match="ended before it answered"):
        next(pipe)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_server_thread_that_has_ended_is_an_error():
    def items():
        raise SystemExit
        yield

    _, pipe = connect(items(), queue.Queue, threading.Thread)
    with pytest.raises(fl.WorkerError, match=r"server \(thread\) ended"):
        next(pipe)


def test_a_server_that_died_on_starting_is_an_error(monkeypatch):
    monkeypatch.setattr(_server_watch, "_START_SECONDS", 0.3)
    with pytest.raises(fl.WorkerError, match="no server has taken"):
        connect(object())
