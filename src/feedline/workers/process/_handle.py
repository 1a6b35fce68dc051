"""The trainer's record of one worker process, and of the tasks that it holds."""

import signal
import socket
import time
from typing import Any

from feedline.workers._tasks import StallClock, Task, start_timeout
from feedline.workers.process._channel import Channel
from feedline.workers.process._fork_server import ControlKind
from feedline.workers.process._results import MessageKind, Receiver
from feedline.workers.process._serialized_task import SerializedTask
from feedline.workers.process._shared_memory import SharedStatus, anonymous_file
from feedline.workers.serialization._codec import Codec

_DEPTH = 2  # tasks that a worker holds: with the next one at hand, it never waits for the trainer's GIL
_IDLE_SECONDS = 1.0


class PendingTask(Task):
    __slots__ = ("among", "first", "pinned", "serial", "serialized", "was_given")
    serialized: SerializedTask

    def __init__(self, work: Any, serial: int, pinned: int | None, *, first: bool, among: int | None) -> None:
        super().__init__(work)
        self.serial = serial
        self.pinned = pinned  # the only worker that may run it
        self.first, self.among = first, among
        self.was_given = False


class WorkerHandle:
    """Making one asks the fork server for the process. Tasks may be given at once; they wait in the socket."""

    def __init__(self, index: int, control: Channel, codec: Codec, timeout: float | None, false_starts: int) -> None:
        self.index = index
        self.false_starts = false_starts  # processes in a row that died in this place with work waiting and none done
        self.pid: int | None = None
        self.receiver = Receiver(codec)
        self.clock = StallClock(timeout)
        self.start_clock = StallClock(start_timeout(timeout))
        self.tasks: dict[int, PendingTask] = {}
        self.killed = False  # dead or being killed by the pool, so it gets no more work
        self.abandoned: list[PendingTask] = []  # until it is dead, it may write to the memory that these were lent
        self._given = self._last_given = self._last_first = 0
        self._used_at: float | None = None  # `None` if it has had no task since it last gave memory back
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours, blocking=False)
        status_fd = anonymous_file(SharedStatus.SIZE)
        self.status = SharedStatus(status_fd)
        control.send(ControlKind.START, index, fds=[theirs.detach(), status_fd])

    def load(self) -> int:
        """The tasks that it has yet to finish.

        It comes from the shared status, since results may wait in the socket for as long as the trainer keeps the GIL.
        """
        finished = self.status.words[SharedStatus.FINISHED]
        # A task that goes first may be long, and nothing should wait behind it.
        return _DEPTH if self.killed or finished < self._last_first else self._given - finished

    def turn(self) -> tuple[int, int]:
        """Least for the worker that should get the next task."""
        return self.load(), self._last_given

    def is_full(self) -> bool:
        return self.load() >= _DEPTH

    def release_if_idle(self) -> None:
        if self._used_at is not None and not self.load() and time.monotonic() - self._used_at > _IDLE_SECONDS:
            self._used_at = None
            self.channel.send(MessageKind.RELEASE)

    def give(self, task: PendingTask) -> None:
        self.tasks[task.serial] = task
        self._given += 1
        self._last_given, self._used_at = task.serial, time.monotonic()
        if task.first:
            self._last_first = self._given
        task.careful |= task.was_given and bool(task.serialized.lent)
        task.was_given = True
        if not self.killed:
            task.serialized.send(
                self.channel, MessageKind.CAREFUL_TASK if task.careful else MessageKind.TASK, task.serial
            )


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = {number.value: number.name for number in signal.Signals}.get(-code, f"signal {-code}")
    return f"was killed by {name}" + (", as happens when memory runs out" if name == "SIGKILL" else "")
