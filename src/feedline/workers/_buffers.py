"""Memory for batches, used again once nobody can see it: fresh pages cost more than the copy that fills them."""

import math
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

SMALL = 32 << 10  # bytes under which an array is cheaper to copy than to track
ALIGNMENT = 64  # what JAX asks of memory that it takes without a copy
_IDLE_TASKS = 32  # a buffer that this many tasks in a row did not need is given back
_KEPT_TASKS = 256  # one that is still in use after this many is taken to be the caller's for good


class Lease:
    """The base of every array that views a buffer, so it lives exactly as long as the last of them."""

    def __init__(self, buffer: "Buffer") -> None:
        self.buffer = buffer
        self.__array_interface__ = {
            "version": 3,
            "shape": (buffer.size,),
            "typestr": "|u1",
            "data": (buffer.address, False),
        }


class Buffer:
    """`size` bytes at `address`, valid while `owner` lives."""

    def __init__(self, owner: object, address: int, size: int) -> None:
        self.owner = owner
        self.address = address
        self.size = size
        self.last_task = 0
        self._lease: Callable[[], Lease | None] = lambda: None

    def in_use(self) -> bool:
        return self._lease() is not None

    def lend(self) -> NDArray[np.uint8]:
        lease = Lease(self)
        self._lease = weakref.ref(lease)
        return np.asarray(lease)


def private_buffer(size: int) -> Buffer:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    address = memory.ctypes.data
    return Buffer(memory, address + -address % ALIGNMENT, size)


B = TypeVar("B", bound=Buffer)


class Buffers(Generic[B]):
    """One worker's buffers. Each array gets its own, so keeping one field of a batch pins no other."""

    def __init__(self, allocate: Callable[[int], B]) -> None:
        self._allocate = allocate
        self._by_size: dict[int, list[B]] = {}
        self._tasks = 0

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        kind = np.dtype(dtype)
        size = int(math.prod(shape)) * kind.itemsize
        if size < SMALL or kind.hasobject:
            return np.empty(shape, kind)
        return np.ndarray(shape, kind, self.take(size).lend())

    def take(self, size: int) -> B:
        """A buffer that nobody uses, to be lent at once."""
        # Rounding up lets batches of varying size share buffers. Pages that are never touched cost nothing.
        size = 1 << (size - 1).bit_length()
        buffers = self._by_size.setdefault(size, [])
        for buffer in buffers:
            if not buffer.in_use():
                break
        else:
            buffers.append(buffer := self._allocate(size))
        buffer.last_task = self._tasks
        return buffer

    def end_task(self) -> list[B]:
        """Forgets, and returns, the buffers that lie idle or that the caller has kept; the latter stay valid."""
        self._tasks += 1
        if self._tasks % (_IDLE_TASKS // 4):
            return []
        stale: list[B] = []
        for size, buffers in self._by_size.items():
            fresh: list[B] = []
            self._by_size[size] = fresh
            for buffer in buffers:
                age = self._tasks - buffer.last_task
                (stale if age > (_KEPT_TASKS if buffer.in_use() else _IDLE_TASKS) else fresh).append(buffer)
        return stale
