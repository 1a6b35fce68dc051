"""Keeps glibc from giving each batch's memory back to the kernel, only to fault it in again for the next."""

import ctypes
import functools
import sys

_MAPPED_FROM = 32 << 20  # the highest threshold that glibc takes
_libc = ctypes.CDLL(None)

# For a process that we start.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(_MAPPED_FROM), "MALLOC_TRIM_THRESHOLD_": str(2 * _MAPPED_FROM)}


def release_memory() -> None:
    """Gives back what this process has freed."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)


@functools.cache
def keep_memory() -> None:
    """The same for the trainer's process. glibc raises both thresholds by itself once it has freed a block this large.

    That leaves alone, as `mallopt` would not, any thresholds that the user has set.
    """
    if sys.platform == "linux":
        _libc.malloc.restype = ctypes.c_void_p
        _libc.free(ctypes.c_void_p(_libc.malloc(ctypes.c_size_t(_MAPPED_FROM - (1 << 20)))))
