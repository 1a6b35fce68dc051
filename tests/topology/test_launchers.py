"""Default workers and ranks under each launcher, simulated through its variables and CPU affinity."""

import os
import subprocess
import sys
import types

import pytest

import feedline as fl
from tests.support import epoch, loader
from tests.topology.machines import SRUN, TORCHRUN, simulate_rank

MPIRUN = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=8"
LIGHTNING = "LOCAL_RANK=0 NODE_RANK=0 WORLD_SIZE=8 MASTER_ADDR=127.0.0.1"
ONE_TASK = f"{SRUN} SLURM_STEP_NUM_TASKS=1 SLURM_STEP_TASKS_PER_NODE=1"
PTY = f"{SRUN} SLURM_PTY_PORT=4000"

WORKERS = {
    "no launcher": ("", {}, 224),
    "Lightning": (LIGHTNING, {}, 28),
    "Lightning on the first of two machines": (f"{LIGHTNING} WORLD_SIZE=16 MASTER_ADDR=first", {}, 28),
    "Lightning on the second, 4 ranks each": ("RANK=5 LOCAL_RANK=1 NODE_RANK=1 WORLD_SIZE=8", {}, 56),
    "Lightning in one Slurm task": (f"{ONE_TASK} {LIGHTNING}", {"bound": 64, "cpuset": 64}, 8),
    "DeepSpeed": ("RANK=0 WORLD_SIZE=16 LOCAL_RANK=0 LOCAL_SIZE=4", {}, 56),
    "DeepSpeed, bound": ("RANK=0 WORLD_SIZE=8 LOCAL_SIZE=8", {"bound": 28}, 28),
    "submitit": (f"{SRUN} {TORCHRUN}", {"bound": 12, "cpuset": 96}, 12),
    "submitit through a script": (f"{SRUN} {TORCHRUN}", {"bound": 12, "parent": 12}, 12),
    "torchrun": (TORCHRUN, {}, 28),
    "torchrun, exclusive NUMA binding": (TORCHRUN, {"bound": 28}, 28),
    "torchrun, a NUMA node for 4 ranks": (TORCHRUN, {"bound": 112}, 28),
    "torchrun under taskset": (TORCHRUN, {"bound": 32, "parent": 32}, 4),
    "torchrun in one Slurm task": (f"{ONE_TASK} {TORCHRUN}", {"bound": 32, "parent": 32}, 4),
    "torchrun with a quota": (TORCHRUN, {"quota": 32}, 4),
    "mpirun with a quota": (MPIRUN, {"quota": 32}, 4),
    "mpirun with a cpuset": (MPIRUN, {"bound": 32, "cpuset": 32}, 4),
    "mpirun, bound to a socket": (MPIRUN, {"bound": 112}, 28),
    "mpirun with fewer CPUs than ranks": (MPIRUN, {"quota": 4}, 1),
    "srun, unbound in a cpuset": (SRUN, {"bound": 96, "cpuset": 96}, 12),
    "srun on uneven machines": (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=4(x2),2 SLURM_NODEID=2", {}, 112),
    "srun, one task on each machine": (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=1(x8) WORLD_SIZE=8 LOCAL_RANK=0", {}, 224),
    "the shell of srun --pty": (PTY, {"bound": 96, "cpuset": 96}, 96),
    "a pod for each rank": ("RANK=3 WORLD_SIZE=8 MASTER_ADDR=first", {"quota": 16}, 16),
}


def default_workers():
    return fl.Loader(range(64), 2).report().workers


@pytest.mark.parametrize(("variables", "machine", "workers"), WORKERS.values(), ids=WORKERS)
def test_ranks_divide_the_cpus_that_they_share(variables, machine, workers, monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "torch", raising=False)  # real GPUs would be counted
    simulate_rank(monkeypatch, tmp_path, variables, **machine)
    assert default_workers() == workers


def test_ranks_that_no_launcher_counts_are_taken_to_be_one_for_each_gpu(monkeypatch, tmp_path):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    simulate_rank(monkeypatch, tmp_path, "RANK=1 WORLD_SIZE=16 MASTER_ADDR=first")
    assert default_workers() == 56


@pytest.mark.parametrize(
    ("variables", "rows"),
    [
        (PTY, 8),
        (f"{PTY} PMI_RANK=0 PMI_SIZE=8", 8),
        (f"{PTY} PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=2", 4),
        (f"{PTY} RANK=0 WORLD_SIZE=2", 4),
        (f"{PTY} SLURM_PROCID=3", 1),
    ],
)
def test_the_shell_of_srun_pty_is_one_rank_unless_it_runs_a_launcher(variables, rows, monkeypatch, tmp_path):
    simulate_rank(monkeypatch, tmp_path, variables)
    assert len(epoch(loader(range(8), 8))[0]) == rows


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")
@pytest.mark.parametrize(
    ("terminal", "shell", "ranks"),
    [(True, "-ic", 1), (True, "-c", 8), (False, "-c", 8)],
    ids=["srun --pty bash", "srun --pty bash train.sh", "srun from the shell of srun --pty"],
)
def test_a_command_typed_at_a_terminal_is_told_from_a_task_of_srun(terminal, shell, ranks):
    code = "import feedline as fl; print(8 // fl.Loader(range(8), global_batch_size=8).batch_size)"
    script = f'export SLURM_TASK_PID=$$ {PTY}; "{sys.executable}" -c "{code}"; exit'
    ours, theirs = os.openpty()
    command = ["setsid", "--wait", *["--ctty"] * terminal, "bash", "--norc", shell, script]
    with open(ours), open(theirs):
        result = subprocess.run(command, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE, timeout=120)
    assert int(result.stdout) == ranks


@pytest.mark.parametrize(
    ("client", "started", "hosts", "rows"),
    [("joined", False, 2, [2, 3]), (None, True, 2, [2, 3]), (None, True, 1, [3]), (None, False, None, [3])],
    ids=["before 0.5.1", "a TPU pod", "one host under another launcher", "not started"],
)
def test_a_jax_host_gets_its_share_however_jax_joined_the_hosts(client, started, hosts, rows, monkeypatch):
    module = types.SimpleNamespace
    modules = {
        "jax": module(distributed=module(), process_index=lambda: 1, process_count=lambda: int(hosts)),
        "jax._src.distributed": module(global_state=module(client=client)),
        "jax._src.xla_bridge": module(backends_are_initialized=lambda: started),
    }
    for name, value in modules.items():
        monkeypatch.setitem(sys.modules, name, value)
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert epoch(loader(range(4), 4)) == [rows]
