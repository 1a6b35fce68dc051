"""The calls of PyTorch 1.13's event loop and threaded `DataLoader2`, over queues that behave as its own did."""

import threading
import time

import pytest

from feedline import compat


class Stack:
    """It gives the newest message first, ignores `timeout`, and raises a bare `Exception` when it is empty."""

    def __init__(self, waits):
        self.waits, self.messages = waits, []

    def put(self, message, block=True):
        self.messages.append(message)

    def get(self, block=True, timeout=0):
        while block and self.waits and not self.messages:
            time.sleep(1e-5)
        if not self.messages:
            raise Exception("nothing here")
        return self.messages.pop()


def connect(source, waits):
    queues = Stack(waits), Stack(waits)
    protocol = compat.IterDataPipeQueueProtocolServer(*queues)
    server = compat.DataPipeBehindQueues(source, protocol, blocking_request_get=True)
    return server, compat.QueueWrapper(compat.IterDataPipeQueueProtocolClient(*queues))


def test_threads_serve_the_shards_of_one_of_torchs_datapipes():
    data = pytest.importorskip("torch.utils.data")
    threads, pipes = [], []
    for worker in range(2):
        source = data.datapipes.iter.IterableWrapper(range(8)).sharding_filter().batch(2)
        data.graph_settings.apply_sharding(source, 2, worker)
        server, pipe = connect(source, waits=True)
        threads.append(threading.Thread(target=list, args=[server], daemon=True))
        threads[-1].start()
        pipes.append(pipe)
    # The loader asks each in turn, with no reset first.
    assert [list(pipe.nonblocking_next()) for pipe in pipes * 2] == [[0, 2], [1, 3], [4, 6], [5, 7]]
    for pipe, thread in zip(pipes, threads, strict=True):
        with pytest.raises(StopIteration):
            pipe.nonblocking_next()
        assert [len(list(pipe)), len(list(pipe))] == [2, 2]
        pipe.protocol.request_queue.put(compat.TerminateRequest())
        thread.join()
        assert isinstance(pipe.protocol.response_queue.get(), compat.TerminateResponse)


@pytest.mark.parametrize("answered", [False, True])
def test_a_reset_that_overtakes_a_request_or_its_answer_loses_and_repeats_nothing(monkeypatch, answered):
    server, pipe = connect(range(4), waits=False)
    monkeypatch.setattr(compat.NonBlocking, "not_available_hook", lambda: next(server))
    assert next(iter(pipe)) == 0
    with pytest.raises(compat.NotAvailable):
        pipe.nonblocking_next()
    if answered:
        next(server)
    assert list(pipe) == [0, 1, 2, 3]
