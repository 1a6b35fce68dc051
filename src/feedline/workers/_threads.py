"""Runs tasks on threads of the trainer's process."""

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from numpy.typing import DTypeLike, NDArray

from feedline.errors import WorkerError
from feedline.workers._buffers import Buffer, PoolBuffers, private_buffer
from feedline.workers._context import NO_SAMPLE, install
from feedline.workers._inline import LocalContext
from feedline.workers._pool import Job
from feedline.workers._tasks import (
    CLOSE_SECONDS,
    NO_STAGE,
    StallClock,
    Task,
    check_owner,
    init_failed,
    init_timed_out,
    tick,
    worker_error,
)


class _TaskQueue:
    """Tasks that wait for one of the first `among` workers."""

    def __init__(self, among: int) -> None:
        self.tasks: deque[Task] = deque()
        self.among = among

    def take(self) -> Task | None:
        try:
            return self.tasks.popleft()
        except IndexError:
            return None


class _Dismissed(BaseException):
    """Unwinds a task whose result nobody will take. It is no `Exception`, so that no stage takes it for a failure."""


class _Worker(LocalContext):
    thread: threading.Thread

    def __init__(self, worker: int, timeout: float | None, memory: PoolBuffers[Buffer]) -> None:
        super().__init__(worker)
        self._memory = memory
        self.borrows = False
        self.clock = StallClock(timeout)
        self.task: Task | None = None
        self.judged: Task | None = None
        self.starting = False
        self.dismissed = False
        self.is_idle = False
        self.bell: queue.SimpleQueue[None] = queue.SimpleQueue()

    def mark(self, stage: int, sample: int) -> None:
        if self.dismissed:
            raise _Dismissed
        self.last_mark = (stage, sample, time.monotonic())

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        return (self._memory if self.borrows else self.buffers).empty(shape, dtype)

    def borrow(self, keep: int, *, alone: bool) -> None:
        self.borrows = True
        self.buffers.shrink(0)


class ThreadPool:
    """A thread cannot be killed, so one that passes the timeout is left behind, as a daemon, and replaced.

    A task goes to the first idle thread, because glibc keeps the memory that each thread has once used.

    `close` takes no lock: the garbage collector may call it in the middle of any other method.
    """

    def __init__(self, job: Job, workers: int, timeout: float | None, init: Callable[[int], object] | None) -> None:
        self._job = job
        self._timeout = timeout
        self._init = init
        self._pid = os.getpid()
        self._closed = False
        self._broken: WorkerError | None = None
        self.memory = PoolBuffers(private_buffer)
        self._is_frugal = False
        self._queues = _TaskQueue(workers), _TaskQueue(workers)  # of tasks that go first, and of the others
        self._stop: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._workers = [_Worker(index, timeout, self.memory) for index in range(workers)]
        for worker in self._workers:
            self._start(worker)
        self._watchdog = None
        if timeout is not None:
            self._watchdog = threading.Thread(target=self._watch, args=[timeout], name="feedline-watchdog", daemon=True)
            self._watchdog.start()

    def submit(self, task: Any, *, first: bool = False, among: int | None = None) -> "Future[Any]":
        check_owner(self._pid)
        entry, waiting = Task(task), self._queues[not first]
        waiting.among = among or len(self._workers)
        waiting.tasks.append(entry)
        self._wake_next()
        if self._closed or self._broken:
            self._refuse_queued()
        return entry.future

    def set_frugal(self, is_frugal: bool) -> None:
        self._is_frugal = is_frugal
        self._wake_all()

    def close(self) -> None:
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        self._stop.put(None)
        for worker in self._workers:
            worker.dismissed = True
            if task := worker.task:
                task.cancel()
        self._refuse_queued()
        deadline = time.monotonic() + CLOSE_SECONDS
        for thread in [self._watchdog, *(worker.thread for worker in self._workers)]:
            if thread is not None and thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))
        self._workers = []
        self.memory = PoolBuffers(private_buffer)

    def _wake_next(self) -> None:
        """It changes nothing, so it needs no lock. A worker that takes a task calls it again, for the rest."""
        for waiting in self._queues:
            for worker in self._workers if waiting.tasks else ():
                if worker.is_idle:
                    if worker.worker < waiting.among and worker.bell.empty():
                        worker.bell.put(None)
                    break

    def _wake_all(self) -> None:
        for worker in self._workers:
            worker.bell.put(None)

    def _refuse_queued(self) -> None:
        for waiting in self._queues:
            while task := waiting.take():
                if self._broken and not self._closed:
                    task.fail(self._broken)
                else:
                    task.cancel()
        self._wake_all()

    def _start(self, worker: _Worker) -> None:
        worker.thread = threading.Thread(
            target=self._serve, args=[worker], name=f"feedline-{worker.worker}", daemon=True
        )
        worker.thread.start()

    def _serve(self, worker: _Worker) -> None:
        install(worker)
        if self._init is not None:
            worker.starting = True
            try:
                self._init(worker.worker)
            except BaseException as error:
                self._break(worker, init_failed(worker.worker, error))
                return
            worker.starting = False
        while not worker.dismissed and self._run_next(worker):
            worker.buffers.end_task()

    def _wait_for_task(self, worker: _Worker) -> Task | None:
        worker.is_idle = True  # before it looks, so that a task which it misses rings its bell
        while not (worker.dismissed or self._closed or self._broken):
            for waiting in self._queues:
                if waiting.tasks and worker.worker < waiting.among and (task := waiting.take()):
                    worker.is_idle = False
                    self._wake_next()
                    return task
            if self._is_frugal:
                worker.buffers.shrink(0)
            worker.bell.get()
        worker.is_idle = False
        self._wake_next()
        return None

    def _run_next(self, worker: _Worker) -> bool:
        if (task := worker.task or self._wait_for_task(worker)) is None:
            return False
        worker.last_mark = (NO_STAGE, NO_SAMPLE, time.monotonic())
        worker.careful, worker.borrows = task.careful, False
        worker.task = task
        try:
            if self._closed:
                task.cancel()
            elif task.start():
                task.succeed(self._job(task.work))
        except _Dismissed:
            # The watchdog may have judged the task before this one, just as that ended.
            if self._closed:
                task.cancel()
            elif task is not worker.judged:
                task.careful |= worker.borrows
                self._queues[0].tasks.append(task)
                self._wake_next()
        except Exception as error:
            task.fail(error)
        except BaseException as error:  # raised again in the trainer, `sys.exit(0)` would pass for a finished run
            task.fail(worker_error(f"{task.blame(self._job, *worker.last_mark[:2])} stopped its worker", error))
        worker.task = None
        return True

    def _break(self, worker: _Worker, error: WorkerError) -> None:
        worker.starting = False
        self._broken = error
        if task := worker.task:
            task.fail(error)
        self._refuse_queued()

    def _watch(self, timeout: float) -> None:
        while not self._closed:
            try:
                self._stop.get(timeout=tick(timeout))
            except queue.Empty:
                for worker in self._workers:
                    self._check(worker, timeout)

    def _check(self, worker: _Worker, timeout: float) -> None:
        task, mark = worker.task, worker.last_mark
        if worker.dismissed or not worker.clock.expired(mark if task or worker.starting else None):
            return
        worker.judged, worker.dismissed = task, True
        if worker.starting or task is None:
            self._break(worker, init_timed_out(worker.worker, timeout))
            return
        error = task.stalled(self._job, mark[0], mark[1], timeout)
        replacement = _Worker(worker.worker, timeout, self.memory)
        replacement.task = None if error else task
        self._start(replacement)
        self._workers = [replacement if other is worker else other for other in self._workers]
        worker.bell.put(None)  # it may have become idle just now
        replacement.bell.put(None)  # and this one, before it could be found
        if error:
            task.fail(error)
        elif self._closed:
            task.cancel()
