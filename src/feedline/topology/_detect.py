"""Which rank this process is, and of how many."""

import os
import sys
from typing import NamedTuple

from feedline.errors import ConfigError
from feedline.topology._slurm import in_pty_shell, outside_srun

# Inner launchers come first: torchrun or mpirun may itself run under srun.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
JAX = "JAX"


class JobRank(NamedTuple):
    rank: int
    world_size: int
    source: str  # the framework or variables that told; empty if none did


def _from_frameworks() -> JobRank | None:
    """It asks only frameworks that the program has imported, and initialises none."""
    group = sys.modules.get("torch.distributed")
    if group is not None and group.is_available() and group.is_initialized():
        return JobRank(group.get_rank(), group.get_world_size(), "torch.distributed")
    # Private names, since releases before 0.5.1 have no public way to ask, and a TPU pod needs no `initialize`.
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    joined = state is not None and state.client is not None
    if joined or getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", bool)():
        jax = sys.modules["jax"]
        if joined or jax.process_count() > 1:
            return JobRank(jax.process_index(), jax.process_count(), JAX)
    return None


def _only_inherited(rank_name: str) -> bool:
    if rank_name == "PMI_RANK":  # `srun` sets it too, but not the variable that MPICH's own launcher adds
        return "MPI_LOCALNRANKS" not in os.environ and in_pty_shell()
    return rank_name == "SLURM_PROCID" and outside_srun()


def find_job_rank() -> JobRank:
    if found := _from_frameworks():
        return found
    for rank_name, size_name in _LAUNCHERS:
        rank, size = os.environ.get(rank_name), os.environ.get(size_name)
        if not rank or not size or _only_inherited(rank_name):
            continue
        if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
            raise ConfigError(
                f"the environment has {rank_name}={rank} and {size_name}={size}, which name no rank; "
                "mend them, or pass rank= and world_size="
            )
        return JobRank(int(rank), int(size), f"{rank_name} and {size_name}")
    return JobRank(0, 1, "")


def detect() -> tuple[int, int]:
    """The rank and the world size."""
    return find_job_rank()[:2]
