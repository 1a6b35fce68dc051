"""The files in which cache entries are written, before they get their names.

Each belongs to one writer, which makes it under a name that nobody else uses. That alone keeps entries whole: it holds
whatever the file system's locks do. Pieces of remote files are the exception; see `_sealed.py`.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import re
import secrets
import time

from feedline.storage._claims import is_abandoned
from feedline.storage._locks import open_to_write, status_at, try_lock

ENTRY_NAME = re.compile(r"[0-9a-f]{32}\.[a-z0-9_-]+")
CLAIM_SUFFIX = ".claim"

# Earlier releases wrote their drafts under the entry's own name.
_LEFTOVER = re.compile(rf"(?:(?P<host>[0-9a-f]{{8}})-[0-9a-f]{{16}}-)?{ENTRY_NAME.pattern}(?P<claim>\.claim)?")
_FORGOTTEN_SECONDS = 24 * 3600


def draft_name(entry: str) -> str:
    return f"{_host_tag(os.uname().nodename)}-{secrets.token_hex(8)}-{entry}"


@functools.cache
def _host_tag(host: str) -> str:
    return hashlib.blake2b(os.fsencode(host), digest_size=4).hexdigest()


def create_draft(path: str) -> int:
    """The lock tells `sweep` that the writer lives. It is shared, since readers take one too once this is an entry."""
    fd = open_to_write(path, os.O_EXCL)
    try_lock(fd, fcntl.LOCK_SH)
    return fd


def sweep(folder: str) -> None:
    """Deletes what dead writers left. Another machine's locks may not show here, so its files get a day."""
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for name in filter(None, map(_LEFTOVER.fullmatch, names)):
        with contextlib.suppress(OSError), open(path := f"{folder}/{name[0]}", "r+b", buffering=0) as file:
            if _is_left_over(name, file.fileno()) and status_at(file.fileno(), path):
                os.unlink(path)


def _is_left_over(name: re.Match[str], fd: int) -> bool:
    status = os.fstat(fd)
    if time.time() - status.st_ctime > _FORGOTTEN_SECONDS:
        return try_lock(fd) is not False
    if name["claim"]:
        return is_abandoned(fd)
    # An empty draft may be one whose writer is about to lock it.
    return name["host"] == _host_tag(os.uname().nodename) and status.st_size > 0 and bool(try_lock(fd))


def move(path: str, target: str, *, replace: bool) -> None:
    """Unless `replace`, an entry that is there stays, since on NFS its readers would lose it."""
    try:
        _move(path, target, replace)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        _move(path, target, replace)


def _move(path: str, target: str, replace: bool) -> None:
    if not replace:
        with contextlib.suppress(OSError):  # not every file system has hard links
            with contextlib.suppress(FileExistsError):
                os.link(path, target)
            os.unlink(path)
            return
    os.rename(path, target)


def inode_at(path: str) -> int | None:
    try:
        os.close(os.open(os.path.dirname(path), os.O_RDONLY))  # or NFS may answer from its memory of missing names
        return os.stat(path).st_ino
    except OSError:
        return None
