"""How many ranks share this machine, and this one's share of its CPUs."""

import os
import sys
from typing import NamedTuple

from feedline.errors import ConfigError
from feedline.topology._detect import JAX, JobRank, detect, find_job_rank
from feedline.topology._slurm import tasks_here
from feedline.workers._cpus import allowed_cpus, cpusets, parent_cpus, quotas

# Launchers that start a machine's ranks as their own children: torchrun, DeepSpeed and Paddle.
_PARENTS = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "PADDLE_LOCAL_SIZE")
# Launchers that place ranks on the machine's CPUs: Open MPI, MPICH, MVAPICH and Cray's.
_PLACERS = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE", "PMI_LOCAL_SIZE")
_USUAL_RANKS = 8  # on a machine, where nothing says


class LocalRanks(NamedTuple):
    number: int
    source: str  # what told, in words
    placed: bool = False  # by MPI or Slurm
    guessed: bool = False


def _number(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else None


def _declared() -> LocalRanks | None:
    placed = next((LocalRanks(count, name, placed=True) for name in _PLACERS if (count := _number(name))), None)
    if placed is None and (tasks := tasks_here()):
        placed = LocalRanks(tasks, "SLURM_STEP_TASKS_PER_NODE", placed=True)
    for name in _PARENTS:
        if count := _number(name):
            # submitit and many job scripts copy the outer launcher's count into torchrun's variable.
            return LocalRanks(count, name, placed=placed is not None and placed.number == count)
    # One task on a machine may have started ranks of its own, as Lightning does.
    return None if placed is not None and placed.number == 1 and _has_own_ranks() else placed


def _has_own_ranks() -> bool:
    tasks = max(_number(name) or 1 for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"))
    return _job_rank().world_size > tasks or (_number("WORLD_SIZE") or 1) > tasks


def _job_rank() -> JobRank:
    try:
        return find_job_rank()
    except ConfigError:  # a loader that was given its rank must work whatever the environment says
        return JobRank(0, 1, "")


def _inferred() -> LocalRanks:
    """For Lightning and `torch.multiprocessing.spawn`, which do not say how many ranks they started."""
    job, local, node = _job_rank(), _number("LOCAL_RANK"), _number("NODE_RANK")
    ranks = job.world_size if local is None else max(job.world_size, _number("WORLD_SIZE") or 1)
    if ranks == 1 or job.source == JAX:
        return LocalRanks(1, "the lack of a launcher that names others")
    if os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost", "::1"):
        return LocalRanks(ranks, "a MASTER_ADDR on loopback")
    if node and local is not None and job.rank - local >= node:
        return LocalRanks((job.rank - local) // node, "NODE_RANK and LOCAL_RANK")
    torch = sys.modules.get("torch")
    gpus = torch.cuda.device_count() if torch is not None else 0  # counting them starts no CUDA context
    count = max(min(ranks, gpus or (1 if local is None else _USUAL_RANKS)), (local or 0) + 1)
    return LocalRanks(count, "the visible GPUs" if gpus else "the world size", guessed=True)


def local_ranks() -> LocalRanks:
    return _declared() or _inferred()


def on_one_machine() -> bool:
    """Whether the launcher, if there is one, has put every rank on this machine."""
    try:
        ranks = detect()[1]
    except ConfigError:
        return False
    local = local_ranks()
    return ranks <= (_USUAL_RANKS if local.guessed else local.number)


def cpu_share() -> int:
    """This rank's part of what the machine's ranks have together, and no more than it is bound to."""
    own, local = allowed_cpus(), local_ranks()
    # A mask says nothing of who else has it, so the whole is sought around it. Under MPI or Slurm the parent may be a
    # script that is bound with the rank.
    around = [*cpusets(), *([] if local.placed else [parent_cpus()])]
    together = min([os.cpu_count() or len(own), *(len(cpus) for cpus in around if own <= cpus), *quotas()])
    return max(1, min(len(own), together // local.number))
