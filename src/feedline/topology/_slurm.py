"""Whether Slurm's variables describe this process. Every shell inside a job inherits them."""

import os
import re

from feedline.workers._system import terminal_job

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers its batch, external and interactive steps from here


def outside_srun() -> bool:
    """A batch script or an interactive shell sees the job's task count, though it is a single process."""
    step = os.environ.get("SLURM_STEP_ID", os.environ.get("SLURM_STEPID", ""))
    in_step = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
    return ("SLURM_JOB_ID" in os.environ and not in_step) or in_pty_shell()


def in_pty_shell() -> bool:
    """Whether this program was started from the shell of `srun --pty`, where no other task runs it."""
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    pid = os.environ.get("SLURM_TASK_PID", "")
    if not pid.isdecimal() or (task := terminal_job(int(pid))) is None:
        return True
    # The tasks of a further `srun` inherit the port but have no terminal. Those of `srun --pty python` all run the
    # program, which then stays in its task's process group; an interactive shell gives each command a new one.
    has_terminal, group = task
    return has_terminal and group != os.getpgrp()


def tasks_here() -> int:
    """The tasks that `srun` started on this machine, or 0."""
    if outside_srun():
        return 0
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))  # as in "4(x2),3"
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = os.environ.get("SLURM_NODEID", "")
    return counts[int(node)] if node.isdecimal() and int(node) < len(counts) else max(counts, default=0)
