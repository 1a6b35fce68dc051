"""Chooses the cache's folder: the one that the user names, or a scratch folder if that cannot serve."""

import fcntl
import os
import stat
import tempfile
from typing import NamedTuple

from feedline.storage._mounts import mount_of

CACHE_VARIABLE = "FEEDLINE_CACHE"
LAYOUT = "feedline-v1"
DRAFTS = f"{LAYOUT}/drafts"

_TEMPORARY_FOLDERS = ("/tmp", "/var/tmp")


class FolderTrial(NamedTuple):
    writable: bool
    locks: bool  # false too where nothing could be written to try it on
    fault: str | None  # why the folder should not hold the cache, as words that follow its name


def cache_setting() -> str:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "feedline")
    return os.environ.get(CACHE_VARIABLE) or default


def try_folder(folder: str) -> FolderTrial:
    writable = False
    try:
        os.makedirs(drafts := os.path.join(folder, DRAFTS), exist_ok=True)
        with tempfile.TemporaryFile(dir=drafts, buffering=0) as file:
            writable = True
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        fault = "has no file locks" if writable else "cannot be written"
        return FolderTrial(writable, False, f"{fault} ({error.strerror})")
    # NFS takes a deleted file away from the other machines that map it, and only their locks would tell of them.
    # A folder that the user named may well serve one machine alone, which a home folder seldom does.
    mount = mount_of(folder)
    if mount.type.startswith("nfs") and mount.has_node_local_locks and not os.environ.get(CACHE_VARIABLE):
        return FolderTrial(True, True, "lies on NFS whose locks other machines do not see")
    return FolderTrial(True, True, None)


def find_scratch() -> str | None:
    """A folder of this user's alone that can hold the cache. All of a machine's processes find the same one."""
    for parent in filter(None, (os.environ.get("TMPDIR"), *_TEMPORARY_FOLDERS)):
        folder = os.path.join(os.path.abspath(parent), f"feedline-{os.geteuid()}")
        if _make_private(folder) and try_folder(folder).fault is None:
            return folder
    return None


def _make_private(folder: str) -> bool:
    """Anyone may have made this name first, and could then choose the bytes that a job trains on."""
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        status = os.lstat(folder)
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o022
