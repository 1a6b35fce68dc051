"""File locks, which the system drops when their holder dies."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

_ORPHAN_SECONDS = 0.002


@contextlib.contextmanager
def lock_file(path: str) -> Iterator[int]:
    """A file that is changed in place, by one writer at a time. Nothing may map it."""
    while True:
        fd = _open(path)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            if _status_at(fd, path):  # or it was evicted meanwhile
                yield fd
                return
        finally:
            unlock(fd)


def claim(path: str, *, wait: bool) -> int | None:
    """Locks and empties the draft that is at `path` once the lock is won: the last holder may have moved its own.

    A published draft is the entry, whose readers hold shared locks for as long as they map it. So the wait is for a
    shared lock too: an exclusive one might never come.
    """
    while True:
        fd, won = _open(path), False
        try:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not wait:
                    return None
                fcntl.flock(fd, fcntl.LOCK_SH)
                orphaned = _status_at(fd, path) is not None
                fcntl.flock(fd, fcntl.LOCK_UN)
                if orphaned:  # its writer died, and the other waiters must let go of it too
                    time.sleep(_ORPHAN_SECONDS)
                continue
            if status := _status_at(fd, path):
                if status.st_size:
                    os.ftruncate(fd, 0)
                won = True
                return fd
        finally:
            if not won:
                unlock(fd)


def _open(path: str) -> int:
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)


def _status_at(fd: int, path: str) -> os.stat_result | None:
    """The open file's status, if it is still the one at `path`."""
    try:
        status = os.fstat(fd)
        return status if os.path.samestat(status, os.stat(path)) else None
    except FileNotFoundError:
        return None


def unlock(fd: int) -> None:
    try:
        fcntl.flock(fd, fcntl.LOCK_UN)  # closing is not enough if a child was forked meanwhile
    finally:
        os.close(fd)


def is_locked(path: str) -> bool:
    try:
        with open(path, "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
