"""Tasks on their way from the trainer to a worker process."""

import mmap
import os
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.workers._buffers import aligned
from feedline.workers.process._channel import Channel, Message
from feedline.workers.process._lent_memory import BorrowedMemory, LentMemory, SharedBuffer
from feedline.workers.process._shared_memory import Descriptor, anonymous_file
from feedline.workers.serialization._arrays import memory_order, plain_dtype
from feedline.workers.serialization._codec import Codec

_MOST_LENT = 32  # buffers for one task, whose descriptors must fit in one message


class SerializedTask:
    """A pickled task, which may be sent more than once.

    Its large arrays go in a file of its own, unless they lie in lent memory. The lent buffers' numbers come first.
    """

    _file: Descriptor | None = None
    _size = 0

    def __init__(self, codec: Codec, task: Any, memory: LentMemory) -> None:
        self._memory = memory
        self._lent: dict[SharedBuffer, Descriptor] = {}
        data = codec.dumps(task, self._place)
        self._body = struct.pack(f"=B{len(self._lent)}q", len(self._lent), *(one.number for one in self._lent)) + data
        self.lent = [buffer.view() for buffer in self._lent]  # in which the result may lie

    def send(self, channel: Channel, kind: int, number: int) -> None:
        files = (*self._lent.values(), self._file)
        channel.send(kind, number, self._body, [os.dup(file.fd) for file in files if file is not None])

    def _place(self, array: NDArray[Any]) -> tuple[Any, ...]:
        if len(self._lent) < _MOST_LENT and (found := self._memory.find(array)):
            buffer, self._lent[buffer] = found
            index = list(self._lent).index(buffer)
            return array.shape, plain_dtype(array), array.ctypes.data - buffer.address, array.strides, index
        if self._file is None:
            self._file = Descriptor(anonymous_file(0))
        order = memory_order(array)
        dense, offset = np.ascontiguousarray(array.transpose(order)), self._size
        with open(self._file.fd, "wb", closefd=False) as file:
            file.seek(offset)
            file.write(dense.reshape(-1).view(np.uint8).data)
        self._size += aligned(dense.nbytes)
        return dense.shape, plain_dtype(dense), offset, np.argsort(order).tolist()


def read_task(codec: Codec, message: Message, borrowed: BorrowedMemory) -> Any:
    count = message.body[0]
    data = memoryview(message.body)[1 + 8 * count :]
    if not message.fds:
        return codec.loads(data)
    views = borrowed.open(struct.unpack_from(f"={count}q", message.body, 1), message.fds[:count])
    for fd in message.fds[count:]:
        try:
            # Private, so that a task which changes its input in place finds it unchanged if it is run again.
            memory = mmap.mmap(fd, 0, access=mmap.ACCESS_COPY)
        finally:
            os.close(fd)

    def fetch(shape: tuple[int, ...], dtype: Any, offset: int, axes: Any, index: int | None = None) -> NDArray[Any]:
        if index is None:
            return np.ndarray(shape, dtype, memory, offset).transpose(axes)
        return np.ndarray(shape, dtype, views[index], offset, strides=axes)

    return codec.loads(data, fetch)
