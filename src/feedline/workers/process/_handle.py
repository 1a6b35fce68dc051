"""The trainer's record of one worker process, and of the tasks that it holds."""

import signal
import socket
from typing import Any

from feedline.workers._tasks import StallClock, Task, start_timeout
from feedline.workers.process._channel import Channel
from feedline.workers.process._fork_server import Order
from feedline.workers.process._results import Kind, Receiver
from feedline.workers.process._serialized_task import Letter
from feedline.workers.process._shared_memory import Board, anonymous_file
from feedline.workers.serialization._codec import Codec

_DEPTH = 2  # tasks that a worker holds: with the next one at hand, it never waits for the trainer's GIL


class Errand(Task):
    __slots__ = ("letter", "pinned", "serial")
    letter: Letter

    def __init__(self, work: Any, serial: int, pinned: int | None) -> None:
        super().__init__(work)
        self.serial = serial
        self.pinned = pinned  # the only worker that may run it


class Handle:
    """Making one asks the template for the process. Tasks may be given at once; they wait in the socket."""

    def __init__(self, index: int, control: Channel, codec: Codec, timeout: float | None, false_starts: int) -> None:
        self.index = index
        self.false_starts = false_starts  # processes in a row that died in this place with work waiting and none done
        self.pid: int | None = None
        self.receiver = Receiver(codec)
        self.clock = StallClock(timeout)
        self.start_clock = StallClock(start_timeout(timeout))
        self.tasks: dict[int, Errand] = {}
        self.condemned = False  # dead or being killed by the pool, so it gets no more work
        self._given = self._last_given = 0
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours, blocking=False)
        board_fd = anonymous_file(Board.SIZE)
        self.board = Board(board_fd)
        control.send(Order.START, index, fds=[theirs.detach(), board_fd])

    def load(self) -> tuple[int, int]:
        """Least for the worker that should get the next task.

        It comes from the board, since results may wait in the socket for as long as the trainer keeps the GIL.
        """
        return _DEPTH if self.condemned else self._given - self.board.words[Board.FINISHED], self._last_given

    def is_full(self) -> bool:
        return self.load()[0] >= _DEPTH

    def give(self, task: Errand) -> None:
        self.tasks[task.serial] = task
        self._given += 1
        self._last_given = task.serial
        if not self.condemned:
            task.letter.send(self.channel, Kind.CAREFUL_TASK if task.careful else Kind.TASK, task.serial)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = {number.value: number.name for number in signal.Signals}.get(-code, f"signal {-code}")
    return f"was killed by {name}" + (", as happens when memory runs out" if name == "SIGKILL" else "")
