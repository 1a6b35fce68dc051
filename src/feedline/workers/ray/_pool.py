"""Runs tasks on the machines of an existing Ray cluster, and replaces those that are lost."""

import contextlib
import functools
import heapq
import itertools
import math
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from feedline._optional import require
from feedline.errors import ConfigError, WorkerError
from feedline.workers._buffers import Buffers, private_buffer
from feedline.workers._pool import Divisible, Job
from feedline.workers._tasks import (
    CLOSE_SECONDS,
    StallClock,
    Task,
    check_owner,
    pool_failed,
    start_timeout,
    worker_error,
)
from feedline.workers.ray._host import Host, HostPayload, SerializedResult, deserialize
from feedline.workers.serialization._codec import Codec
from feedline.workers.serialization._payload import JobPickler
from feedline.workers.serialization._unpicklable import unsendable

_DEPTH = 3  # tasks for each worker: one running, one at hand, one on the network
_MOST_LOSSES = 10  # of one task, or of one host before it has finished any
_HEARTBEAT_SECONDS = 1.0


def connect() -> Any:
    """The `ray` module, connected. It never starts a cluster: that would look like one and be no faster."""
    ray = require("ray", 'backend="ray"', extra="ray")
    if not ray.is_initialized():
        try:
            ray.init(address="auto")
        except ConnectionError as error:
            raise ConfigError(
                'backend="ray" found no running cluster; start one with `ray start`, set RAY_ADDRESS, '
                "or call `ray.init` first"
            ) from error
    return ray


def machine_cpus() -> list[int]:
    """The CPUs of each machine that should load data: those without a GPU, if there are any."""
    nodes = [node["Resources"] for node in connect().nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
    return [int(node["CPU"]) for node in [node for node in nodes if not node.get("GPU")] or nodes]


def default_workers(ranks: int) -> int:
    """Half of a rank's share of the cluster. Workers reserve their CPUs, and a validation loader needs some too."""
    return max(1, sum(machine_cpus()) // (2 * ranks))


def split_workers(workers: int, machines: list[int]) -> list[int]:
    """How many workers each host runs: about one host a machine, and none too large for the smallest."""
    hosts = max(min(workers, len(machines)), math.ceil(workers / min(machines, default=1)))
    return [workers // hosts + (i < workers % hosts) for i in range(hosts)]


class _HostSlot:
    """The trainer's record of a place for a host."""

    def __init__(self, first: int, workers: int, timeout: float | None) -> None:
        self.first = first
        self.workers = workers
        self.actor: Any = None
        self.started = False
        self.ready = False
        self.asked = False  # a question to it has no answer yet
        self.load = 0
        self.losses = 0
        self.turns = itertools.count()
        self.clock = StallClock(start_timeout(timeout))

    def run(self, body: bytes) -> Any:
        return self.actor.run.remote(next(self.turns), body)


class RayPool:
    """A manager thread owns all state and makes every call to Ray; others only put events in its queue."""

    def __init__(self, job: Job, workers: int, timeout: float | None, init: Callable[[int], object] | None) -> None:
        pickler = JobPickler()
        data = pickler.dump_payload(job, init)
        self._ray = connect()
        self._job = job
        self._timeout = timeout
        self._pid = os.getpid()
        self._codec = Codec(pickler.classes, in_trainer=True)
        self._buffers = Buffers(private_buffer)
        variables = {name: value for name, value in os.environ.items() if name.startswith("FEEDLINE_")}
        arrays = [np.frombuffer(buffer, np.uint8) for buffer in pickler.buffers]
        self._host_payload = self._ray.put(HostPayload(data, arrays, os.getcwd(), pickler.path, variables))
        self._host_class = self._ray.remote(Host)
        sizes = split_workers(workers, machine_cpus())
        self._slots = [_HostSlot(sum(sizes[:i]), size, timeout) for i, size in enumerate(sizes)]
        self._serials = itertools.count()
        self._unfinished: dict[int, Task] = {}
        self._backlog: list[int] = []
        self._losses: dict[int, int] = {}
        self._running = 0
        self._closed = False
        self._ended = False
        self._broken: BaseException | None = None
        self._starved = StallClock(start_timeout(timeout))
        self._events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._manager = threading.Thread(target=self._manage, name="feedline-manager", daemon=True)
        self._manager.start()

    def submit(self, task: Any) -> "Future[Any]":
        check_owner(self._pid)
        serial, entry = next(self._serials), Task(task)
        self._unfinished[serial] = entry
        self._events.put(functools.partial(heapq.heappush, self._backlog, serial))
        if self._ended:
            self._refuse_all()
        return entry.future

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self._closed = True
        self._events.put(lambda: None)
        if threading.current_thread() is not self._manager:
            self._manager.join(CLOSE_SECONDS)

    def _manage(self) -> None:
        try:
            for slot in self._slots:
                self._start(slot)
            beat = 0.0
            while not self._closed:
                self._check_connection()
                self._dispatch()
                if time.monotonic() >= beat:
                    beat = time.monotonic() + _HEARTBEAT_SECONDS
                    self._check()
                with contextlib.suppress(queue.Empty):
                    event = self._events.get(timeout=_HEARTBEAT_SECONDS)
                    self._check_connection()
                    event()
                    del event  # it holds a batch
        except BaseException as error:
            self._broken = pool_failed(error)
        self._ended = True
        self._refuse_all()
        for slot in self._slots:
            if slot.actor is not None and self._ray.is_initialized():
                with contextlib.suppress(Exception):
                    self._ray.kill(slot.actor)
            slot.actor = None
        self._host_payload = None
        self._events = queue.SimpleQueue()
        self._buffers = Buffers(private_buffer)

    def _check_connection(self) -> None:
        """Without a connection, a call to Ray would quietly start a new cluster."""
        if not self._ray.is_initialized():
            raise WorkerError("Ray was shut down while the loader was using it; close the loader first")

    def _refuse_all(self) -> None:
        with contextlib.suppress(KeyError):
            while True:
                task = self._unfinished.popitem()[1]
                if self._broken and not self._closed:
                    task.fail(self._broken)
                else:
                    task.cancel()

    def _when_done(self, reference: Any, handler: Callable[..., None], *args: Any) -> None:
        events = self._events
        reference.future().add_done_callback(lambda done: events.put(functools.partial(handler, *args, done)))

    def _start(self, slot: _HostSlot) -> None:
        """Where the cluster has no room, the request stands, so an autoscaler or a returning machine can meet it."""
        self._check_connection()
        slot.started, slot.ready, slot.asked = False, False, True
        slot.turns = itertools.count()
        slot.actor = self._host_class.options(num_cpus=slot.workers, scheduling_strategy="SPREAD").remote()
        answer = slot.actor.start.remote(self._host_payload, slot.first, slot.workers, self._timeout)
        self._when_done(answer, self._answered, slot)

    def _ask(self, slot: _HostSlot) -> None:
        if not slot.asked:
            slot.asked = True
            self._when_done(slot.actor.ping.remote(), self._answered, slot)

    def _answered(self, slot: _HostSlot, answer: "Future[SerializedResult | None]") -> None:
        slot.asked = False
        slot.clock.expired(None)
        if (cause := answer.exception()) is not None:
            slot.losses += 1
            if slot.losses >= _MOST_LOSSES:
                raise WorkerError(
                    f"Ray workers were lost {_MOST_LOSSES} times in a row; check that feedline is installed on every "
                    f"machine. The last time: {cause}"
                ) from cause
            self._ray.kill(slot.actor)
            self._start(slot)
        elif (failure := answer.result()) is not None:
            raise deserialize(self._codec, failure, self._buffers)
        else:
            slot.started = slot.ready = True

    def _check(self) -> None:
        for slot in self._slots:
            if slot.started and slot.clock.expired(slot.asked or None):
                self._ray.kill(slot.actor)
            self._ask(slot)
        if self._starved.expired(True if self._backlog and not any(slot.ready for slot in self._slots) else None):
            raise WorkerError(
                f"no Ray worker started in {start_timeout(self._timeout):g} s: each needs {self._slots[-1].workers} "
                f"free CPUs on one machine, and the cluster has {self._ray.available_resources().get('CPU', 0):g} "
                "free in all; lower `workers` here or in other loaders, or add machines"
            )

    def _dispatch(self) -> None:
        ready = [slot for slot in self._slots if slot.ready]
        while self._backlog and self._running < _DEPTH * sum(slot.workers for slot in ready):
            serial = heapq.heappop(self._backlog)
            task = self._unfinished[serial]
            if not task.start():
                del self._unfinished[serial]
                continue
            parts = (
                self._job.split(task.work, len(ready)) if len(ready) > 1 and isinstance(self._job, Divisible) else None
            )
            try:
                body, *part_bodies = map(self._codec.dumps, [task.work, *(parts or ())])
            except Exception as error:
                self._unfinished.pop(serial).fail(unsendable("task", task.work, error))
                continue
            # Parts go from their machines straight to the one that joins them, never through the trainer.
            results = [slot.run(part) for slot, part in zip(ready, part_bodies, strict=False)]
            last = min(ready, key=lambda slot: slot.load / slot.workers)
            last.load += 1
            self._running += 1
            result = last.actor.join.remote(body, *results) if results else last.run(body)
            self._when_done(result, self._finished, serial, last, ready[: len(results)])

    def _finished(
        self, serial: int, last: _HostSlot, others: list[_HostSlot], done: "Future[SerializedResult]"
    ) -> None:
        last.load -= 1
        self._running -= 1
        if (cause := done.exception()) is not None:
            self._lost(serial, [last, *others], cause)
            return
        for slot in (last, *others):
            slot.losses = 0
        self._losses.pop(serial, None)
        serialized = done.result()
        value = deserialize(self._codec, serialized, self._buffers)
        task = self._unfinished.pop(serial)
        (task.fail if serialized.failed else task.succeed)(value)

    def _lost(self, serial: int, involved: list[_HostSlot], cause: BaseException) -> None:
        for slot in involved:  # any of them may be the one that is gone, so each must answer before it gets more
            slot.ready = False
            self._ask(slot)
        self._losses[serial] = self._losses.get(serial, 0) + 1
        if self._losses[serial] < _MOST_LOSSES:
            heapq.heappush(self._backlog, serial)
            return
        del self._losses[serial]
        self._unfinished.pop(serial).fail(worker_error(f"Ray lost one task {_MOST_LOSSES} times", cause))
