"""Tasks on their way from the trainer to a worker process."""

import mmap
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.workers._buffers import ALIGNMENT
from feedline.workers.process._channel import Channel, Message
from feedline.workers.process._shared_memory import anonymous_file
from feedline.workers.serialization._arrays import memory_order, plain_dtype
from feedline.workers.serialization._codec import Codec


class SerializedTask:
    """A pickled task, which may be sent more than once. Its large arrays, if any, go in a file of its own."""

    _close = staticmethod(os.close)  # module globals may be gone by the time that `__del__` runs
    _fd: int | None = None
    _size = 0

    def __init__(self, codec: Codec, task: Any) -> None:
        self._body = codec.dumps(task, self._place)

    def send(self, channel: Channel, kind: int, number: int) -> None:
        channel.send(kind, number, self._body, () if self._fd is None else [os.dup(self._fd)])

    def _place(self, array: NDArray[Any]) -> tuple[Any, ...]:
        if self._fd is None:
            self._fd = anonymous_file(0)
        order = memory_order(array)
        dense, offset = np.ascontiguousarray(array.transpose(order)), self._size
        with open(self._fd, "wb", closefd=False) as file:
            file.seek(offset)
            file.write(dense.reshape(-1).view(np.uint8).data)
        self._size += dense.nbytes + -dense.nbytes % ALIGNMENT
        return dense.shape, plain_dtype(dense), offset, np.argsort(order).tolist()

    def __del__(self) -> None:
        if self._fd is not None:
            self._close(self._fd)


def read_task(codec: Codec, message: Message) -> Any:
    if not message.fds:
        return codec.loads(message.body)
    try:
        # Private, so that a task which changes its input in place finds it unchanged if it is run again.
        memory = mmap.mmap(message.fds[0], 0, access=mmap.ACCESS_COPY)
    finally:
        os.close(message.fds[0])

    def fetch(shape: tuple[int, ...], dtype: Any, offset: int, axes: list[int]) -> NDArray[Any]:
        return np.ndarray(shape, dtype, memory, offset).transpose(axes)

    return codec.loads(message.body, fetch)
