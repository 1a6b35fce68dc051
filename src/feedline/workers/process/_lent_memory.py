"""Shared memory that the trainer owns, and lends to whichever workers get tasks that view it.

An array in it crosses both ways as a reference, so several workers can fill one batch. A worker maps a buffer only for
the length of a task, and so holds nothing in between.
"""

import os
from typing import Any

from numpy.typing import NDArray

from feedline.workers._buffers import ALIGNMENT, Buffer, PoolBuffers
from feedline.workers.process._shared_memory import Descriptor, SharedMapping, anonymous_file

_MOST_FILES = 256  # a lent buffer takes a descriptor, and a process may have only 1,024


class SharedBuffer(Buffer):
    """Its first byte is set while another process may see it."""

    def __init__(self, number: int, fd: int) -> None:
        mapping = SharedMapping(fd)
        super().__init__(mapping, mapping.address + ALIGNMENT, mapping.size - ALIGNMENT)
        self.number = number
        self.held = mapping.view()

    def in_use(self) -> bool:
        return bool(self.held[0]) or super().in_use()


class LentMemory(PoolBuffers[SharedBuffer]):
    """The trainer's side. A buffer that it has forgotten stays valid, and crosses as a copy."""

    def __init__(self) -> None:
        super().__init__(self._allocate_file)
        self._files: dict[SharedBuffer, Descriptor] = {}

    def find(self, array: NDArray[Any]) -> tuple[SharedBuffer, Descriptor] | None:
        address = array.ctypes.data
        return next((pair for pair in self._files.copy().items() if pair[0].holds(address)), None)

    def take(self, size: int) -> SharedBuffer:
        # Where a worker's code has kept a view, nobody will say when that ends.
        unwanted = [buffer for buffer in self._files if buffer.held[0]]
        self.forget(unwanted or sorted(self._files, key=lambda buffer: -buffer.last_task)[_MOST_FILES:])
        return super().take(size)

    def forget(self, buffers: list[SharedBuffer]) -> None:
        super().forget(buffers)
        for buffer in buffers:
            self._files.pop(buffer, None)

    def _allocate_file(self, size: int) -> SharedBuffer:
        file = Descriptor(anonymous_file(ALIGNMENT + size))
        self._files[buffer := SharedBuffer(0, file.fd)] = file
        return buffer


def map_lent(fds: list[int]) -> list[SharedBuffer]:
    """The worker's side: a task's buffers, numbered from -1 down to tell them from the worker's own."""
    try:
        return [SharedBuffer(~index, fd) for index, fd in enumerate(fds)]
    finally:
        for fd in fds:
            os.close(fd)
