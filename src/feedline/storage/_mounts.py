"""The file system on which a path lies."""

import os
import re
from typing import NamedTuple


class Mount(NamedTuple):
    type: str = "unknown"  # as the system names it, such as "ext4", "nfs4" or "lustre"
    options: frozenset[str] = frozenset()

    @property
    def has_node_local_locks(self) -> bool:
        """Whether other machines may mount it too, and not see this one's locks."""
        return not self.options.isdisjoint({"localflock", "local_lock=all", "local_lock=flock"})


def mount_of(path: str) -> Mount:
    """Only Linux tells. The path need not exist."""
    path, found, depth = os.path.realpath(path) + "/", Mount(), 0
    for line in _mount_table():
        _, escaped, kind, options, *_ = line.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped).rstrip("/") + "/"
        if path.startswith(point) and len(point) >= depth:  # a later mount hides an earlier one
            found, depth = Mount(kind, frozenset(options.split(","))), len(point)
    return found


def _mount_table() -> list[str]:
    try:
        with open("/proc/self/mounts", "rb") as table:
            return [os.fsdecode(line) for line in table]
    except OSError:
        return []


def nearest_existing(path: str) -> str:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path
