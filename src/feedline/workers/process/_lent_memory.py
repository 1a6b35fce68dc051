"""Shared memory that the trainer owns, and lends to whichever workers get tasks that view it.

An array in it crosses both ways as a reference, so several workers can fill one batch.
"""

import itertools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.workers._buffers import ALIGNMENT, Buffer, PoolBuffers
from feedline.workers.process._shared_memory import Descriptor, SharedMapping, anonymous_file

_MOST_FILES = 256  # a lent buffer takes a descriptor, and a process may have only 1,024
_FORGOTTEN = 1  # the byte of a buffer's header which tells workers that it will not be lent again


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
        self._serials = itertools.count()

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
            del self._files[buffer]
            buffer.held[_FORGOTTEN] = 1

    def _allocate_file(self, size: int) -> SharedBuffer:
        file = Descriptor(anonymous_file(ALIGNMENT + size))
        self._files[buffer := SharedBuffer(next(self._serials), file.fd)] = file
        return buffer


class BorrowedMemory:
    """A worker's side. It keeps buffers mapped, since mapping their pages again costs as much as filling them."""

    def __init__(self) -> None:
        self._mapped: dict[int, SharedBuffer] = {}
        self.lent: list[SharedBuffer] = []  # to the running task

    def open(self, serials: Sequence[int], fds: Sequence[int]) -> list[NDArray[np.uint8]]:
        """Views of a task's buffers, which are numbered from -1 down to tell them from the worker's own."""
        try:
            for index, (serial, fd) in enumerate(zip(serials, fds, strict=True)):
                if serial not in self._mapped:
                    self._mapped[serial] = SharedBuffer(0, fd)
                self._mapped[serial].number = ~index
                self.lent.append(self._mapped[serial])
        finally:
            for fd in fds:
                os.close(fd)
        return [buffer.lend() for buffer in self.lent]

    def end_task(self) -> None:
        """Comes before the result is sent."""
        while self.lent:
            if (buffer := self.lent.pop()).in_use():  # by the user's code, so the trainer must not lend it again
                buffer.held[0] = 1
        if self._mapped:
            self._mapped = {serial: buffer for serial, buffer in self._mapped.items() if not buffer.held[_FORGOTTEN]}
