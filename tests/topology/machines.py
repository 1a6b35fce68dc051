"""A simulated machine of 224 CPUs, and launchers' variables on it."""

import os

from feedline.workers import _system

CPUS = 224
SRUN = "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_TASKS_PER_NODE=8"
TORCHRUN = "RANK=0 WORLD_SIZE=8 LOCAL_RANK=0 LOCAL_WORLD_SIZE=8"


def simulate_system(monkeypatch, root, files):
    """Puts `files` in the place of /proc and /sys."""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text and text + "\n")
    monkeypatch.setattr(_system, "ROOT", root)


def simulate_rank(monkeypatch, root, variables, *, bound=CPUS, parent=CPUS, cpuset=CPUS, quota=None):
    """The other arguments count the CPUs of the rank's mask, its parent's mask and its control group."""
    files = {
        "proc/self/cgroup": "0::/job",
        "sys/fs/cgroup/job/cpu.max": f"{quota * 100 if quota else 'max'} 100",
        "sys/fs/cgroup/job/cpuset.cpus.effective": f"0,1-{cpuset - 1}",
        f"proc/{os.getppid()}/status": f"Name:\tlauncher\nCpus_allowed_list:\t0-{parent - 1}",
    }
    simulate_system(monkeypatch, root, files)
    monkeypatch.setattr(os, "cpu_count", lambda: CPUS)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(bound)), raising=False)
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
