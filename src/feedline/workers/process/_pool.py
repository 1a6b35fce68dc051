"""Runs tasks in worker processes, and replaces those that die."""

import contextlib
import heapq
import itertools
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from feedline.errors import WorkerError
from feedline.workers._pool import Job
from feedline.workers._tasks import (
    CLOSE_SECONDS,
    StallClock,
    check_owner,
    init_timed_out,
    pool_failed,
    tick,
    worker_error,
)
from feedline.workers.process._channel import Message
from feedline.workers.process._fork_server import ControlKind
from feedline.workers.process._handle import PendingTask, WorkerHandle, describe_exit
from feedline.workers.process._launch import CleanLauncher, ForkLauncher
from feedline.workers.process._lent_memory import LentMemory
from feedline.workers.process._results import MessageKind, Receiver
from feedline.workers.process._serialized_task import SerializedTask
from feedline.workers.process._shared_memory import SharedStatus
from feedline.workers.serialization._codec import Codec
from feedline.workers.serialization._unpicklable import unsendable

_MOST_FALSE_STARTS = 5
# The least and most seconds that the fork server has to report a start or an exit. Between them, `timeout` applies.
_SERVER_SECONDS = 2.0, 30.0


class ProcessPool:
    """Workers are forked from a fork server, which is a fresh interpreter or, with `fork`, a fork of the trainer.

    With `rerun=False`, for jobs that hold state, the first death or timeout fails every task, then and later.

    `submit` hands tasks to workers itself; a manager thread does all else. `close` takes no lock, since the garbage
    collector may call it at any point.
    """

    def __init__(
        self,
        job: Job,
        workers: int,
        timeout: float | None,
        init: Callable[[int], object] | None,
        *,
        fork: bool = False,
        rerun: bool = True,
    ) -> None:
        self._job = job
        self._timeout = timeout
        self._rerun = rerun
        self._pid = os.getpid()
        self._serials = itertools.count(1)
        self._launcher = ForkLauncher(job, init) if fork else CleanLauncher(job, init)
        self._codec = Codec(self._launcher.classes, in_trainer=True)
        self.memory = LentMemory()
        self._closed = False
        self._interrupted = False
        self._broken: BaseException | None = None
        self._is_frugal = False
        self._lost_servers = 0
        least, most = _SERVER_SECONDS
        self._server_clock = StallClock(min(max(timeout or most, least), most))
        self._lock = threading.RLock()  # over the next three, and over writes to workers
        self._unfinished: dict[int, PendingTask] = {}
        self._backlog: list[tuple[bool, int]] = []  # a heap of the tasks that no worker holds: (not first, serial)
        self._workers: list[WorkerHandle] = []
        self._selector = selectors.PollSelector()
        self._launch(workers)
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._selector.register(self._alarm, selectors.EVENT_READ)
        self._manager = threading.Thread(target=self._manage, name="feedline-manager", daemon=True)
        self._manager.start()

    def submit(
        self, task: Any, *, worker: int | None = None, first: bool = False, among: int | None = None
    ) -> "Future[Any]":
        """With `worker`, the task runs there or on its replacement, after those given to it before."""
        check_owner(self._pid)
        entry = PendingTask(task, next(self._serials), worker, first=first, among=among)
        try:
            entry.serialized = SerializedTask(self._codec, task, self.memory)
        except Exception as error:
            entry.fail(unsendable("task", task, error))
            return entry.future
        with self._lock:
            if self._closed or self._broken:
                self._refuse(entry)
                return entry.future
            try:
                self._unfinished[entry.serial] = entry
                self._enqueue(entry)
                if self._dispatch() or (worker is not None and self._workers[worker].channel.unsent):
                    self._wake()
            except BaseException:  # Ctrl-C may have cut a message in two
                self._interrupted = True
                self._wake()
                raise
        return entry.future

    def set_frugal(self, is_frugal: bool) -> None:
        self._is_frugal = is_frugal

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self._closed = True
        self._wake()
        if threading.current_thread() is not self._manager:
            self._manager.join(CLOSE_SECONDS)

    def pids(self) -> list[int | None]:
        """Each worker's process id; `None` until it has started."""
        return [worker.pid for worker in self._workers]

    def last_mark(self, worker: int) -> tuple[int, int]:
        """The stage and sample that a worker is at."""
        return self._workers[worker].status.last_mark()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):
            self._bell.send(b"!")

    def _refuse(self, task: PendingTask) -> None:
        if self._broken and not self._closed:
            task.fail(self._broken)
        else:
            task.cancel()

    def _enqueue(self, task: PendingTask) -> None:
        if task.pinned is None:
            heapq.heappush(self._backlog, (not task.first, task.serial))
        else:
            self._hand(self._workers[task.pinned], task)

    def _dispatch(self) -> bool:
        """Gives waiting tasks to workers that have room. Returns whether a message is left partly unsent."""
        unsent = False
        while self._backlog:
            task = self._unfinished[self._backlog[0][1]]
            # Tasks that go first are few, and would cost memory in every worker if these took turns at them.
            worker = min(self._workers[: task.among], key=WorkerHandle.load if task.first else WorkerHandle.turn)
            if worker.is_full():
                break
            heapq.heappop(self._backlog)
            self._hand(worker, task)
            unsent = unsent or bool(worker.channel.unsent)
        return unsent

    def _hand(self, worker: WorkerHandle, task: PendingTask) -> None:
        if task.start():
            worker.give(task)
        else:
            del self._unfinished[task.serial]

    def _launch(self, workers: int) -> None:
        self._server = self._launcher.launch()
        self._server_reports = 0
        self._selector.register(self._server.control.socket, selectors.EVENT_READ)
        self._workers = [self._start(index, 0) for index in range(workers)]

    def _start(self, index: int, false_starts: int) -> WorkerHandle:
        worker = WorkerHandle(index, self._server.control, self._codec, self._timeout, false_starts)
        self._selector.register(worker.channel.socket, selectors.EVENT_READ, worker)
        return worker

    def _manage(self) -> None:
        try:
            interval = tick(self._timeout)
            next_check = 0.0
            while not self._closed:
                self._step(interval)
                if (now := time.monotonic()) >= next_check:
                    next_check = now + interval / 2
                    self._check()
        except BaseException as error:
            self._broken = pool_failed(error)
        self._shut_down()

    def _step(self, timeout: float) -> None:
        with self._lock:
            if self._interrupted:
                self._start_over()
            self._dispatch()
            for worker in (None, *self._workers):
                channel = worker.channel if worker else self._server.control
                channel.flush()
                wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if channel.unsent else 0)
                if not channel.ended and self._selector.get_key(channel.socket).events != wanted:
                    self._selector.modify(channel.socket, wanted, worker)
        news = False
        for key, _ in self._selector.select(timeout):
            if key.data is not None:
                self._read(key.data)
            elif key.fileobj is self._alarm:
                self._alarm.recv(4096)
            else:
                news = True
        if news:
            self._read_server()

    def _read(self, worker: WorkerHandle) -> bool:
        """Returns whether there may be more."""
        messages = worker.channel.receive()
        for message in messages or ():
            self._accept(worker, message)
        if worker.channel.ended:
            self._selector.unregister(worker.channel.socket)
        return messages is not None

    def _accept(self, worker: WorkerHandle, message: Message) -> None:
        if message.kind == MessageKind.NEW_BUFFER:
            worker.receiver.add_buffer(message)
        elif message.kind == MessageKind.OLD_BUFFER:
            worker.receiver.drop_buffer(message)
        elif message.kind == MessageKind.INIT_FAILURE:
            raise worker.receiver.decode(message.body)
        elif task := self._take(worker, message.number):
            worker.false_starts = self._lost_servers = 0
            try:
                value = worker.receiver.decode(message.body, task.serialized.lent)
            except Exception as cause:
                task.fail(worker_error("a batch could not be unpickled in the trainer", cause))
            else:
                (task.succeed if message.kind == MessageKind.RESULT else task.fail)(value)

    def _take(self, worker: WorkerHandle, serial: int) -> PendingTask | None:
        with self._lock:
            if worker.tasks.pop(serial, None) is None:
                return None
            return self._unfinished.pop(serial)

    def _read_server(self) -> None:
        control = self._server.control
        while (messages := control.receive()) is not None:
            for message in messages:
                self._server_reports += 1
                if message.kind == ControlKind.FAILED:
                    raise self._codec.loads(message.body)
                if message.kind == ControlKind.STARTED:
                    self._workers[message.number].pid = int(message.body)
                else:
                    self._replace(self._workers[message.number], describe_exit(int(message.body)))
        if control.ended or self._server.exit_code() is not None:
            self._replace_server()

    def _drain_dead(self, worker: WorkerHandle) -> None:
        """Takes the results that a dead worker had already sent."""
        worker.killed = True
        while not worker.channel.ended and self._read(worker):
            pass
        if not worker.channel.ended:
            self._selector.unregister(worker.channel.socket)
        with self._lock:
            worker.channel.close()

    def _replace(self, worker: WorkerHandle, how: str) -> None:
        at_fault = not worker.killed
        self._drain_dead(worker)
        words = worker.status.words
        running = worker.tasks.get(words[SharedStatus.RUNNING])
        if not self._rerun:
            where = f" at {running.blame(self._job, *worker.status.last_mark())}" if running else ""
            raise WorkerError(f"worker {worker.index} (pid {worker.pid}) {how}{where}")
        if at_fault and running:
            if error := running.died(self._job, *worker.status.last_mark(), how):
                self._take(worker, running.serial)
                running.fail(error)
        elif at_fault and (not words[SharedStatus.READY] or (worker.tasks and not words[SharedStatus.FINISHED])):
            worker.false_starts += 1
            if worker.false_starts >= _MOST_FALSE_STARTS:
                raise WorkerError(
                    f"worker {worker.index} died {_MOST_FALSE_STARTS} times while starting (the last time it {how}); "
                    "check `worker_init`, and that memory is not short"
                )
        with self._lock:
            self._workers[worker.index] = self._start(worker.index, worker.false_starts)
            for entry in worker.tasks.values():
                self._enqueue(entry)

    def _replace_server(self, how: str = "") -> None:
        self._selector.unregister(self._server.control.socket)
        code = self._server.end()
        for worker in self._workers:
            self._drain_dead(worker)
        self._lost_servers += 1
        if not (self._rerun and self._launcher.can_relaunch) or self._lost_servers >= 3:
            raise WorkerError(
                f"the process that loads the dataset and starts the workers {how or describe_exit(code)}; "
                "see its output above, and check that memory is not short"
            )
        with self._lock:
            self._launch(len(self._workers))
            self._requeue_all()

    def _start_over(self) -> None:
        self._interrupted = False
        if not self._rerun:
            raise WorkerError("the workers were interrupted while a task was being sent; start them again")
        for worker in self._workers:
            self._kill(worker)
            worker.tasks.clear()
        self._requeue_all()

    def _requeue_all(self) -> None:
        self._backlog.clear()
        for entry in list(self._unfinished.values()):
            self._enqueue(entry)

    def _kill(self, worker: WorkerHandle) -> None:
        worker.killed = True
        worker.abandoned += worker.tasks.values()
        self._server.control.send(ControlKind.KILL, worker.index)

    def _check(self) -> None:
        if self._server.exit_code() is not None:
            self._read_server()
        # Until its first report the server is loading the job, which has a limit of its own.
        owed = self._server_reports and any(one.pid is None or one.killed or one.channel.ended for one in self._workers)
        if self._server_clock.expired(self._server_reports if owed else None):
            self._replace_server("stopped answering")
        with self._lock:
            for worker in self._workers if self._is_frugal else ():
                worker.release_if_idle()
        if self._timeout is None:
            return
        for worker in self._workers:
            words = worker.status.words
            serial, beats, ready = words[SharedStatus.RUNNING], words[SharedStatus.BEATS], words[SharedStatus.READY]
            starting = not (beats or ready)
            if worker.start_clock.expired(starting or None):
                raise WorkerError(
                    "worker processes timed out while importing and unpickling the dataset; raise `timeout`"
                )
            # A worker that holds tasks and starts none, because it was stopped, say, is stalled as well.
            busy = not starting and not worker.killed and (worker.tasks or not ready)
            if not worker.clock.expired((serial, beats, ready) if busy else None):
                continue
            if not ready:
                raise init_timed_out(worker.index, self._timeout)
            self._kill(worker)
            if serial in worker.tasks:
                task, mark = worker.tasks[serial], worker.status.last_mark()
                if not self._rerun:
                    raise task.timed_out(self._job, *mark, self._timeout)
                if error := task.stalled(self._job, *mark, self._timeout):
                    self._take(worker, serial)
                    task.fail(error)

    def _shut_down(self) -> None:
        for worker in self._workers:
            worker.status.words[SharedStatus.CLOSING] = 1
            worker.channel.hang_up()
        control = self._server.control
        control.hang_up()
        if any(self.pids()):  # otherwise the fork server is still loading, and has nothing to wind down
            with contextlib.suppress(OSError):
                control.socket.settimeout(CLOSE_SECONDS * 0.75)
                while control.receive() is not None:
                    pass
        self._server.end()
        with self._lock:
            tasks, self._unfinished = self._unfinished, {}
            for worker in self._workers:
                worker.channel.close()
                worker.tasks.clear()
                worker.receiver = Receiver(self._codec)
        self.memory.shrink(0)
        for resource in (self._launcher, self._selector, self._alarm, self._bell):
            resource.close()
        for task in tasks.values():
            self._refuse(task)
