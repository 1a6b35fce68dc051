"""Results on their way from a worker process to the trainer: large arrays lie in shared buffers, the rest is pickled.

A buffer belongs to one worker. Its first byte says that the trainer holds it: the worker sets it when it sends a
result, and the trainer clears it when the last view dies, which needs no message and no lock.
"""

import enum
import itertools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.workers._buffers import ALIGNMENT, Buffers, Lease, serves
from feedline.workers._heap import release_memory
from feedline.workers.process._channel import Channel, Message
from feedline.workers.process._lent_memory import SharedBuffer
from feedline.workers.process._shared_memory import anonymous_file
from feedline.workers.serialization._arrays import copy_into, plain_dtype
from feedline.workers.serialization._codec import Codec

_LONGEST_MESSAGE = 64 << 10  # a longer pickle goes in a buffer, so that a worker never waits for the trainer to read
_MOST_MAPPINGS = 16_000  # Linux allows a process about 65,000; past this, the batches that a caller keeps are copies


class MessageKind(enum.IntEnum):
    """Messages between the trainer and a worker."""

    TASK = enum.auto()
    CAREFUL_TASK = enum.auto()
    RESULT = enum.auto()
    FAILURE = enum.auto()
    INIT_FAILURE = enum.auto()
    NEW_BUFFER = enum.auto()
    OLD_BUFFER = enum.auto()
    RELEASE = enum.auto()  # the memory that is kept for later tasks


class _TaskBuffers(Buffers[SharedBuffer]):
    def __init__(self, allocate: Callable[[int], SharedBuffer]) -> None:
        super().__init__(allocate)
        self.taken: list[SharedBuffer] = []  # by the running task, or lent to it
        self.spare: list[SharedBuffer] = []  # lent, and the task's to fill once nothing views them

    def take(self, size: int) -> SharedBuffer:
        for buffer in self.spare:
            if serves(buffer.size, size) and not buffer.in_use():
                self.spare.remove(buffer)
                return buffer
        self.taken.append(buffer := super().take(size))
        return buffer


class Sender:
    """The worker's side."""

    def __init__(self, channel: Channel, codec: Codec) -> None:
        self._channel = channel
        self._codec = codec
        self._numbers = itertools.count()
        self.buffers = _TaskBuffers(self._allocate)
        self._copied = 0  # bytes, by the running task

    def encode(self, value: Any) -> bytes:
        data = self._codec.dumps(value, self._place)
        if len(data) <= _LONGEST_MESSAGE:
            return b"\0" + data
        return b"\1" + self._codec.dumps(np.frombuffer(data, np.uint8), self._place)

    def end_task(self, keep: int | None) -> None:
        """With `keep`, no more bytes than that are kept for later tasks."""
        if keep is not None and self._copied >= keep:  # they came from the heap, which would keep them
            release_memory()
        self._copied = 0
        self.buffers.taken.clear()
        self.buffers.spare.clear()
        for buffer in self.buffers.end_task() + ([] if keep is None else self.buffers.shrink(keep)):
            self._channel.send(MessageKind.OLD_BUFFER, buffer.number)

    def _allocate(self, size: int) -> SharedBuffer:
        fd = anonymous_file(ALIGNMENT + size)
        try:
            buffer = SharedBuffer(next(self._numbers), fd)
        except OSError:
            os.close(fd)
            raise
        self._channel.send(MessageKind.NEW_BUFFER, buffer.number, fds=[fd])
        return buffer

    def _place(self, array: NDArray[Any]) -> tuple[Any, ...]:
        address = array.ctypes.data
        for buffer in self.buffers.taken:
            if buffer.holds(address):
                break
        else:
            buffer = self.buffers.take(array.nbytes)
            self._copied += array.nbytes
            array, address = copy_into(array, buffer.lend()), buffer.address
        if buffer.number >= 0:
            buffer.held[0] = 1
        return buffer.number, array.shape, plain_dtype(array), address - buffer.address, array.strides


class _Hold(Lease):
    """The trainer's claim on a buffer."""

    _getpid = staticmethod(os.getpid)  # module globals may be gone by the time that `__del__` runs

    def __init__(self, buffer: SharedBuffer) -> None:
        self._held = buffer.held
        self._pid = self._getpid()
        super().__init__(buffer)

    def __del__(self) -> None:
        if self._getpid() == self._pid:  # a forked child drops its copies while the trainer still has its own
            self._held[0] = 0


_mapped: "weakref.WeakSet[SharedBuffer]" = weakref.WeakSet()


class Receiver:
    """The trainer's side, for one worker. What it returns outlives it, and the worker."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._buffers: dict[int, SharedBuffer] = {}

    def add_buffer(self, message: Message) -> None:
        try:
            self._buffers[message.number] = buffer = SharedBuffer(message.number, message.fds[0])
            _mapped.add(buffer)
        finally:
            os.close(message.fds[0])

    def drop_buffer(self, message: Message) -> None:
        del self._buffers[message.number]

    def decode(self, body: bytes | bytearray, lent: Sequence[NDArray[np.uint8]] = ()) -> Any:
        holds = {~index: view for index, view in enumerate(lent)}

        def fetch(number: int, shape: tuple[int, ...], dtype: Any, offset: int, strides: Any) -> NDArray[Any]:
            if number not in holds:
                holds[number] = np.asarray(_Hold(self._buffers[number]))
            array: NDArray[Any] = np.ndarray(shape, dtype, holds[number], offset, strides)
            return array if len(_mapped) < _MOST_MAPPINGS else array.copy("K")

        value = self._codec.loads(body[1:], fetch)
        return self._codec.loads(value, fetch) if body[0] else value
