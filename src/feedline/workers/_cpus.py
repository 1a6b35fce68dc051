"""How many CPUs this process may use, and which limits it shares with other processes."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from feedline.workers._system import process_status, system_text


def usable_cpus() -> int:
    """The CPUs in this process's affinity mask, or fewer where a container's quota is lower."""
    return min([len(allowed_cpus()), *quotas()])


def allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def parent_cpus() -> set[int]:
    """The parent process's affinity mask. It is empty where the system does not tell."""
    return _cpu_list(process_status(os.getppid()).get("Cpus_allowed_list", ""))


def cpusets() -> Iterator[set[int]]:
    """The CPUs of each control group around this process."""
    for folder, unified in _groups("cpuset"):
        yield _cpu_list(system_text(folder / ("cpuset.cpus.effective" if unified else "cpuset.effective_cpus")))


def quotas() -> Iterator[int]:
    """The limit, in whole CPUs, of each control group around this process."""
    for folder, unified in _groups("cpu"):
        files = ("cpu.max",) if unified else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        words = " ".join(system_text(folder / name) for name in files).split()
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            yield math.ceil(int(words[0]) / int(words[1]))


def _groups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's control groups and of those above them, each with whether it is of version 2."""
    for line in system_text("proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            # A container often sees its own group at the root of the mount, under a name that the mount lacks.
            path = PurePosixPath(group.lstrip("/"))
            for level in (path, *path.parents):
                yield Path("sys/fs/cgroup", controllers, level), not controllers


def _cpu_list(text: str) -> set[int]:
    """Reads the kernel's form, as in "0-3,8"."""
    spans = (span.split("-") for span in text.strip().split(",") if span)
    return {cpu for ends in spans for cpu in range(int(ends[0]), int(ends[-1]) + 1)}
