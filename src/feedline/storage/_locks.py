"""File locks, which the system drops when their holder dies. They may be missing, or seen on one machine only."""

import contextlib
import enum
import errno
import fcntl
import os


class EntryUse(enum.Enum):
    NONE = enum.auto()
    MAPPED = enum.auto()  # deleting it harms no reader, as the file lives on until it is unmapped
    MAPPED_ON_NFS = enum.auto()  # deleting it would end a reader on another machine with SIGBUS


def open_to_write(path: str, flags: int = 0) -> int:
    """Makes the file, and its folders, if they are missing."""
    flags |= os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    try:
        return os.open(path, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, flags, 0o666)


def try_lock(fd: int, mode: int = fcntl.LOCK_EX) -> bool | None:
    """Whether the lock was won; `None` where the file system has no locks."""
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def status_at(fd: int, path: str) -> os.stat_result | None:
    """The open file's status, if it is still the one at `path`."""
    try:
        status = os.fstat(fd)
        return status if os.path.samestat(status, os.stat(path)) else None
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return None
        raise


def use_of(path: str) -> EntryUse:
    """Whoever maps an entry holds a shared lock on it."""
    try:
        with open(path, "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return EntryUse.MAPPED
    except OSError as error:
        if error.errno == errno.EBADF:  # NFS gives an exclusive lock only to a descriptor that can write
            with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as file:
                if try_lock(file.fileno()):
                    return EntryUse.NONE
            return EntryUse.MAPPED_ON_NFS
    return EntryUse.NONE
