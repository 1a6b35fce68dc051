"""The state of the cache's folder, for a report."""

import os
import shutil
from typing import NamedTuple

from feedline.storage._cache_folder import cache_setting, find_scratch, try_folder
from feedline.storage._mounts import mount_of, nearest_existing


class CacheHealth(NamedTuple):
    folder: str  # as the variables name it, whether or not it is used
    file_system: str  # such as "ext4", "nfs4" or "lustre"; "unknown" outside Linux
    writable: bool
    locks: bool  # false too if it is not writable
    node_local_locks: bool  # a network file system whose locks other machines do not see
    free_bytes: int  # in the folder that is used: `scratch` if there is one
    scratch: str | None  # the folder that is used in its place
    fault: str | None  # why `folder` does not serve, such as "cannot be written (Read-only file system)"


def describe_cache() -> CacheHealth:
    """Tries the folder as a job would, and so makes it if it is missing. It never warns."""
    folder = os.path.abspath(os.path.expanduser(cache_setting()))
    mount, (writable, locks, fault) = mount_of(folder), try_folder(folder)
    scratch = find_scratch() if fault else None
    free = shutil.disk_usage(nearest_existing(scratch or folder)).free
    return CacheHealth(folder, mount.type, writable, locks, mount.has_node_local_locks, free, scratch, fault)
