"""How many CPUs this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cpus() -> int:
    """The CPUs in this process's affinity mask, or fewer where a container's quota is lower."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def quotas(membership: Path, mount: Path) -> Iterator[int]:
    """The limit, in whole CPUs, of each control group that holds this process, and of each group above those."""
    for line in _text(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        # A container often sees its own group at the root of the mount, under a name that the mount lacks.
        path = PurePosixPath(group.lstrip("/"))
        for level in (path, *path.parents):
            words = " ".join(_text(mount / controllers / level / name) for name in files).split()
            if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
                yield math.ceil(int(words[0]) / int(words[1]))


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
