"""What the system tells about processes. Only Linux has /proc and /sys; elsewhere their files read as empty."""

import os
import resource
from pathlib import Path

ROOT = Path("/")


def system_text(path: str | Path) -> str:
    try:
        return (ROOT / path).read_text(errors="replace")
    except OSError:
        return ""


def process_status(pid: int) -> dict[str, str]:
    lines = (line.partition(":") for line in system_text(f"proc/{pid}/status").splitlines())
    return {name: value.strip() for name, _, value in lines}


def count_waits() -> tuple[int, float]:
    """How often this thread has given up its CPU, and the seconds for which it has queued to get one."""
    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    times = system_text("proc/thread-self/schedstat").split()
    return usage.ru_nvcsw, int(times[1]) / 1e9 if times else 0.0


def has_ended(pid: int) -> bool:
    """A process that its parent has not yet reaped counts as ended only on Linux."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return process_status(pid).get("State", "").startswith("Z")


def terminal_job(pid: int) -> tuple[bool, int] | None:
    """Whether a process has a controlling terminal, and its process group."""
    # The command's name comes first, in brackets, and may itself hold brackets and spaces.
    fields = system_text(f"proc/{pid}/stat").rpartition(")")[2].split()
    return (fields[4] != "0", int(fields[2])) if fields else None
