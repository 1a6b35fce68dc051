"""Memory for batches, used again once nobody can see it: fresh pages cost more than the copy that fills them."""

import itertools
import math
import threading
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

    def holds(self, address: int) -> bool:
        return 0 <= address - self.address < self.size

    def lend(self) -> NDArray[np.uint8]:
        lease = Lease(self)
        self._lease = weakref.ref(lease)
        return np.asarray(lease)

    def view(self) -> NDArray[np.uint8]:
        """All of it, under the lease that is running, if there is one."""
        return self.lend() if (lease := self._lease()) is None else np.asarray(lease)


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def private_buffer(size: int) -> Buffer:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    address = memory.ctypes.data
    return Buffer(memory, aligned(address), size)


def buffer_size(size: int) -> int:
    """Rounding up lets batches of varying size share buffers. Pages that are never touched cost nothing."""
    return 1 << (size - 1).bit_length()


def serves(buffer: int, array: int) -> bool:
    """Whether a spare buffer of some bytes suits an array, which then pins all of it."""
    return array <= buffer <= 2 * buffer_size(array)


B = TypeVar("B", bound=Buffer)


class Buffers(Generic[B]):
    """One worker's buffers. Each array gets its own, so keeping one field of a batch pins no other."""

    _idle_tasks = _IDLE_TASKS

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
        size = buffer_size(size)
        buffers = self._by_size.setdefault(size, [])
        # Sizes on both sides of a power of two would otherwise keep two sets of buffers.
        for buffer in itertools.chain(buffers, self._by_size.get(2 * size, ())):
            if not buffer.in_use():
                break
        else:
            buffers.append(buffer := self._allocate(size))
        buffer.last_task = self._tasks
        return buffer

    def end_task(self, kept: int = _KEPT_TASKS) -> list[B]:
        """Forgets, and returns, the buffers that lie idle or have been in use for `kept` tasks; those stay valid."""
        self._tasks += 1
        if self._tasks % (_IDLE_TASKS // 4):
            return []
        stale = [
            buffer
            for buffers in self._by_size.values()
            for buffer in buffers
            if self._tasks - buffer.last_task > (kept if buffer.in_use() else self._idle_tasks)
        ]
        self.forget(stale)
        return stale

    def shrink(self, most: int) -> list[B]:
        """Forgets, and returns, all but the free buffers that were used last, up to `most` bytes of them."""
        surplus = []
        everything = [buffer for buffers in self._by_size.values() for buffer in buffers]
        for buffer in sorted(everything, key=lambda buffer: -buffer.last_task):
            if buffer.size > most or buffer.in_use():
                surplus.append(buffer)
            else:
                most -= buffer.size
        self.forget(surplus)
        return surplus

    def forget(self, buffers: list[B]) -> None:
        for buffer in buffers:
            self._by_size[buffer.size].remove(buffer)


class PoolBuffers(Buffers[B]):
    """Buffers for all the workers of a pool, which take no more than is in use at once. A task here is a batch."""

    _idle_tasks = 4 * _IDLE_TASKS  # a buffer is idle from when it was taken, and as many batches may be in flight

    def __init__(self, allocate: Callable[[int], B]) -> None:
        super().__init__(allocate)
        self._lock = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        with self._lock:
            return super().empty(shape, dtype)

    def end_task(self, kept: int = _KEPT_TASKS) -> list[B]:
        with self._lock:
            return super().end_task(kept)

    def shrink(self, most: int) -> list[B]:
        with self._lock:
            return super().shrink(most)
