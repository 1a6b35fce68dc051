"""Memory that processes share. It has no name, so nothing can be left behind and `/dev/shm` plays no part."""

import ctypes
import mmap
import os
import tempfile

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value


def anonymous_file(size: int) -> int:
    """A descriptor for `size` zero bytes, which take up memory only once they are touched."""
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("feedline")
    else:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    try:
        os.ftruncate(fd, size)
    except OSError:
        os.close(fd)
        raise
    return fd


class Descriptor:
    """An open file, closed when this object is gone."""

    _close = staticmethod(os.close)  # module globals may be gone by the time that `__del__` runs

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self) -> None:
        self._close(self.fd)


class SharedMapping:
    """A whole file, mapped until this object and every array made from it are gone.

    `mmap.mmap` would hold a descriptor as long, and a caller who keeps a thousand batches would run out of them.
    """

    _unmap = staticmethod(_libc.munmap)  # module globals may be gone by the time that `__del__` runs
    address = size = 0

    def __init__(self, fd: int) -> None:
        size = os.fstat(fd).st_size
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, 0)
        if address == _MAP_FAILED:
            code = ctypes.get_errno()
            raise OSError(code, f"cannot map {size:,} bytes of shared memory: {os.strerror(code)}")
        self.address, self.size = address, size
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, False)}

    def view(self) -> memoryview:
        return np.asarray(self).data

    def __del__(self) -> None:
        if self.size:
            self._unmap(self.address, self.size)


class SharedStatus:
    """A few words in which a worker process keeps its progress. They can be read while it is stuck, or dead."""

    SIZE = 64
    # RUNNING is a task's serial number, or 0. The trainer writes CLOSING, and the worker all the rest.
    READY, RUNNING, FINISHED, BEATS, STAGE, SAMPLE, CLOSING = range(7)

    def __init__(self, fd: int) -> None:
        memory = SharedMapping(fd).view()
        self.words = memory.cast("q")
        self.unsigned = memory.cast("Q")

    def last_mark(self) -> tuple[int, int]:
        return self.unsigned[self.STAGE], self.words[self.SAMPLE]
