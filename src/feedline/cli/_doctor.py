"""`feedline doctor`: describes this process's surroundings, with a remedy beside anything amiss."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import import_module, metadata, util
from typing import NamedTuple

from feedline._native import image as native
from feedline.errors import ConfigError
from feedline.image import _backend
from feedline.storage._cache_folder import CACHE_VARIABLE
from feedline.storage._cache_health import describe_cache
from feedline.storage._store import size_text
from feedline.topology._detect import find_job_rank
from feedline.topology._machine import cpu_share, local_ranks
from feedline.topology._slurm import outside_srun
from feedline.workers._cpus import allowed_cpus, quotas

_PACKAGES = "numpy pillow pyarrow fsspec s3fs gcsfs av soundfile soxr tokenizers datasets torch jax paddlepaddle ray"
_LITTLE_SPACE = 10**9
_DRIVER_SECONDS = 20


class Finding(NamedTuple):
    text: str
    remedy: str = ""  # empty if nothing is amiss


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    gpus = list(_gpus())  # first, because ranks that no launcher counts are counted by torch's GPUs, as in training
    topics = {
        "versions": _versions(),
        "topology": _topology(),
        "CPUs": _cpus(),
        "cache": _cache(),
        "decoders": _decoders(),
        "GPU": gpus,
    }
    lines = [f"feedline {metadata.version('feedline')} on {platform.node()}"]
    for topic, findings in topics.items():
        for index, (text, remedy) in enumerate(findings):
            lines.append(f"  {'' if index else topic:<10}{text}")
            if remedy:
                lines.append(f"  {'':<10}REMEDY: {remedy}")
    # One write keeps each rank's lines together. The status is 0 whatever was found, or a launcher would end the rest.
    sys.stdout.write("\n".join(lines) + "\n")
    return 0


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _versions() -> Iterator[Finding]:
    yield Finding(f"Python {platform.python_version()}, {platform.platform()}")
    yield Finding(", ".join(f"{name} {version}" for name in _PACKAGES.split() if (version := _version(name))))


def _topology() -> Iterator[Finding]:
    try:
        rank, world_size, source = find_job_rank()
    except ConfigError as error:
        yield Finding(*str(error).split("; ", 1))
        return
    if source:
        yield Finding(f"rank {rank} of {world_size}, from {source}")
    elif (size := os.environ.get("WORLD_SIZE", "1")) != "1":
        remedy = "initialise torch.distributed before the first loop, as Lightning does, or set RANK"
        yield Finding(f"one rank, though WORLD_SIZE={size}", remedy)
    elif outside_srun() and (tasks := os.environ.get("SLURM_NTASKS", "1")) != "1":
        remedy = "to run a rank in each task, start the program with srun, without --pty"
        yield Finding(f"one rank, in a shell or batch script of a Slurm job with {tasks} tasks", remedy)
    else:
        yield Finding("one rank: no launcher was found")
    if (local := local_ranks()).guessed:
        remedy = "if that is wrong, set LOCAL_WORLD_SIZE"
        yield Finding(f"ranks on this machine: {local.number}, guessed from {local.source}", remedy)
    elif source or local.number > 1:
        yield Finding(f"ranks on this machine: {local.number}, from {local.source}")


def _cpus() -> Iterator[Finding]:
    allowed, machine, quota, workers = len(allowed_cpus()), os.cpu_count() or 1, min(quotas(), default=0), cpu_share()
    limit = f"a quota of {quota}" if quota else "no quota"
    yield Finding(f"{machine} on this machine, {allowed} in this process's affinity mask, {limit}")
    remedy = ""
    fair = machine // local_ranks().number
    if workers <= 2 and fair >= 4 * workers:
        remedy = f"the machine has {fair} CPUs for each rank; " + (
            "ask for more, as with `srun --cpus-per-task` or `mpirun --bind-to none`"
            if allowed == workers
            else "raise the CPU limit of the container or job"
        )
    yield Finding(f"default workers: {workers}", remedy)


def _cache() -> Iterator[Finding]:
    cache, elsewhere = describe_cache(), f"set {CACHE_VARIABLE} to a folder on a local disk"
    place = f"{cache.folder} ({cache.file_system})"
    if cache.fault:
        yield Finding(f"{place} {cache.fault}", elsewhere)
        yield Finding(f"{cache.scratch} is used in its place" if cache.scratch else "no scratch folder serves either")
    elif cache.node_local_locks:
        yield Finding(
            f"{place} is writable, but its locks are local to each machine, so work may be repeated", elsewhere
        )
    else:
        yield Finding(f"{place} is writable, and locks work")
    remedy = f"free some space, or set {CACHE_VARIABLE} to a folder on a larger disk"
    yield Finding(f"{size_text(cache.free_bytes)} free", remedy if cache.free_bytes < _LITTLE_SPACE else "")


def _decoders() -> Iterator[Finding]:
    built = {"libjpeg-dev": native.LIBJPEG_VERSION, "libdeflate-dev": native.LIBDEFLATE_VERSION}
    missing = " ".join(package for package, version in built.items() if not version)
    remedy = f"for speed, install the headers (on Debian, `apt install {missing}`) and build feedline again"
    yield Finding(_backend.describe(), remedy if missing else "")
    av = _version("av")
    yield Finding(f"video by PyAV {av}" if av else 'no video decoder, which `pip install ".[video]"` would add')


def _gpus() -> Iterator[Finding]:
    """JAX and Paddle are not asked, since starting them takes the device's memory."""
    cards: list[str] = []
    if program := shutil.which("nvidia-smi"):
        query = [program, "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
        try:
            cards = subprocess.check_output(query, text=True, timeout=_DRIVER_SECONDS).splitlines()
        except (OSError, subprocess.SubprocessError):
            yield Finding("nvidia-smi fails", "if this machine has a GPU, run nvidia-smi to see what its driver lacks")
    for card in dict.fromkeys(cards):
        yield Finding(f"{cards.count(card)} x {card} (name, memory, driver)")
    if util.find_spec("torch") is None:
        yield Finding("torch is not installed" + ("" if cards else ", and no NVIDIA GPU was found"))
        return
    try:
        torch = import_module("torch")
    except Exception as error:
        yield Finding(f"torch cannot be imported: {type(error).__name__}: {error}", "install torch again")
        return
    toolkit, visible = torch.version.cuda or torch.version.hip, os.environ.get("CUDA_VISIBLE_DEVICES")
    if not toolkit:
        yield Finding("torch is built without CUDA", "install a CUDA build of torch" if cards else "")
        return
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    setting = "" if visible is None else f", with CUDA_VISIBLE_DEVICES={visible!r}"
    remedy = f"check CUDA_VISIBLE_DEVICES, and that the driver supports CUDA {toolkit}" if cards and not count else ""
    yield Finding(f"GPUs that torch (built for {toolkit}) can use: {count}{setting}", remedy)
