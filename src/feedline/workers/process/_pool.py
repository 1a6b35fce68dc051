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
    check_owner,
    init_timed_out,
    pool_failed,
    tick,
    worker_error,
)
from feedline.workers.process._channel import Message
from feedline.workers.process._fork_server import Order
from feedline.workers.process._handle import Errand, Handle, describe_exit
from feedline.workers.process._launch import CleanLauncher, ForkLauncher
from feedline.workers.process._results import Kind, Receiver
from feedline.workers.process._serialized_task import Letter
from feedline.workers.process._shared_memory import Board
from feedline.workers.serialization._codec import Codec
from feedline.workers.serialization._unpicklable import unsendable

_MOST_FALSE_STARTS = 5


class ProcessPool:
    """Workers are forked from a template process, which is a fresh interpreter or, with `fork`, a fork of the trainer.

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
        self._closed = False
        self._interrupted = False
        self._broken: BaseException | None = None
        self._lost_templates = 0
        self._lock = threading.RLock()  # over the next three, and over writes to workers
        self._unfinished: dict[int, Errand] = {}
        self._backlog: list[int] = []  # a heap of the serials that no worker holds
        self._workers: list[Handle] = []
        self._selector = selectors.PollSelector()
        self._launch(workers)
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._selector.register(self._alarm, selectors.EVENT_READ)
        self._manager = threading.Thread(target=self._manage, name="feedline-manager", daemon=True)
        self._manager.start()

    def submit(self, task: Any, *, worker: int | None = None) -> "Future[Any]":
        """With `worker`, the task runs there or on its replacement, after those given to it before."""
        check_owner(self._pid)
        entry = Errand(task, next(self._serials), worker)
        try:
            entry.letter = Letter(self._codec, task)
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
        return self._workers[worker].board.last_mark()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):
            self._bell.send(b"!")

    def _refuse(self, task: Errand) -> None:
        if self._broken and not self._closed:
            task.fail(self._broken)
        else:
            task.cancel()

    def _enqueue(self, task: Errand) -> None:
        if task.pinned is None:
            heapq.heappush(self._backlog, task.serial)
        else:
            self._hand(self._workers[task.pinned], task)

    def _dispatch(self) -> bool:
        """Gives waiting tasks to workers that have room. Returns whether a message is left partly unsent."""
        unsent = False
        while self._backlog:
            worker = min(self._workers, key=Handle.load)
            if worker.is_full():
                break
            self._hand(worker, self._unfinished[heapq.heappop(self._backlog)])
            unsent = unsent or bool(worker.channel.unsent)
        return unsent

    def _hand(self, worker: Handle, task: Errand) -> None:
        if task.start():
            worker.give(task)
        else:
            del self._unfinished[task.serial]

    def _launch(self, workers: int) -> None:
        self._template = self._launcher.launch()
        self._selector.register(self._template.control.socket, selectors.EVENT_READ)
        self._workers = [self._start(index, 0) for index in range(workers)]

    def _start(self, index: int, false_starts: int) -> Handle:
        worker = Handle(index, self._template.control, self._codec, self._timeout, false_starts)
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
                channel = worker.channel if worker else self._template.control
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
            self._read_template()

    def _read(self, worker: Handle) -> bool:
        """Returns whether there may be more."""
        messages = worker.channel.receive()
        for message in messages or ():
            self._accept(worker, message)
        if worker.channel.ended:
            self._selector.unregister(worker.channel.socket)
        return messages is not None

    def _accept(self, worker: Handle, message: Message) -> None:
        if message.kind == Kind.NEW_BUFFER:
            worker.receiver.add_buffer(message)
        elif message.kind == Kind.OLD_BUFFER:
            worker.receiver.drop_buffer(message)
        elif message.kind == Kind.INIT_FAILURE:
            raise worker.receiver.decode(message.body)
        elif task := self._take(worker, message.number):
            worker.false_starts = self._lost_templates = 0
            try:
                value = worker.receiver.decode(message.body)
            except Exception as cause:
                task.fail(worker_error("a batch could not be unpickled in the trainer", cause))
            else:
                (task.succeed if message.kind == Kind.RESULT else task.fail)(value)

    def _take(self, worker: Handle, serial: int) -> Errand | None:
        with self._lock:
            if worker.tasks.pop(serial, None) is None:
                return None
            return self._unfinished.pop(serial)

    def _read_template(self) -> None:
        control = self._template.control
        while (messages := control.receive()) is not None:
            for message in messages:
                if message.kind == Order.FAILED:
                    raise self._codec.loads(message.body)
                if message.kind == Order.STARTED:
                    self._workers[message.number].pid = int(message.body)
                else:
                    self._replace(self._workers[message.number], describe_exit(int(message.body)))
        if control.ended or self._template.exit_code() is not None:
            self._replace_template()

    def _bury(self, worker: Handle) -> None:
        """Takes the results that a dead worker had already sent."""
        worker.condemned = True
        while not worker.channel.ended and self._read(worker):
            pass
        if not worker.channel.ended:
            self._selector.unregister(worker.channel.socket)
        with self._lock:
            worker.channel.close()

    def _replace(self, worker: Handle, how: str) -> None:
        at_fault = not worker.condemned
        self._bury(worker)
        words = worker.board.words
        running = worker.tasks.get(words[Board.RUNNING])
        if not self._rerun:
            where = f" at {running.blame(self._job, *worker.board.last_mark())}" if running else ""
            raise WorkerError(f"worker {worker.index} (pid {worker.pid}) {how}{where}")
        if at_fault and running:
            if error := running.died(self._job, *worker.board.last_mark(), how):
                self._take(worker, running.serial)
                running.fail(error)
        elif at_fault and (not words[Board.READY] or (worker.tasks and not words[Board.FINISHED])):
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

    def _replace_template(self) -> None:
        self._selector.unregister(self._template.control.socket)
        how = describe_exit(self._template.end())
        for worker in self._workers:
            self._bury(worker)
        self._lost_templates += 1
        if not (self._rerun and self._launcher.can_relaunch) or self._lost_templates >= 3:
            raise WorkerError(
                f"the process that loads the dataset and starts the workers {how}; see its output above, "
                "and check that memory is not short"
            )
        with self._lock:
            self._launch(len(self._workers))
            self._requeue_all()

    def _start_over(self) -> None:
        self._interrupted = False
        if not self._rerun:
            raise WorkerError("the workers were interrupted while a task was being sent; start them again")
        for worker in self._workers:
            self._condemn(worker)
            worker.tasks.clear()
        self._requeue_all()

    def _requeue_all(self) -> None:
        self._backlog.clear()
        for entry in list(self._unfinished.values()):
            self._enqueue(entry)

    def _condemn(self, worker: Handle) -> None:
        worker.condemned = True
        self._template.control.send(Order.KILL, worker.index)

    def _check(self) -> None:
        if self._template.exit_code() is not None:
            self._read_template()
        if self._timeout is None:
            return
        for worker in self._workers:
            words = worker.board.words
            serial, beats, ready = words[Board.RUNNING], words[Board.BEATS], words[Board.READY]
            starting = not (beats or ready)
            if worker.start_clock.expired(starting or None):
                raise WorkerError(
                    "worker processes timed out while importing and unpickling the dataset; raise `timeout`"
                )
            # A worker that holds tasks and starts none, because it was stopped, say, is stalled as well.
            busy = not starting and not worker.condemned and (worker.tasks or not ready)
            if not worker.clock.expired((serial, beats, ready) if busy else None):
                continue
            if not ready:
                raise init_timed_out(worker.index, self._timeout)
            self._condemn(worker)
            if serial in worker.tasks:
                task, mark = worker.tasks[serial], worker.board.last_mark()
                if not self._rerun:
                    raise task.timed_out(self._job, *mark, self._timeout)
                if error := task.stalled(self._job, *mark, self._timeout):
                    self._take(worker, serial)
                    task.fail(error)

    def _shut_down(self) -> None:
        for worker in self._workers:
            worker.board.words[Board.CLOSING] = 1
            worker.channel.hang_up()
        control = self._template.control
        control.hang_up()
        if any(self.pids()):  # otherwise the template is still loading, and has nothing to wind down
            with contextlib.suppress(OSError):
                control.socket.settimeout(CLOSE_SECONDS * 0.75)
                while control.receive() is not None:
                    pass
        self._template.end()
        with self._lock:
            tasks, self._unfinished = self._unfinished, {}
            for worker in self._workers:
                worker.channel.close()
                worker.tasks.clear()
                worker.receiver = Receiver(self._codec)
        for resource in (self._launcher, self._selector, self._alarm, self._bell):
            resource.close()
        for task in tasks.values():
            self._refuse(task)
