"""Starts real training jobs on loopback, and collects what each rank wrote."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil

JOBS = Path(__file__).parent / "jobs"
EXAMPLES = Path(__file__).parents[2] / "examples"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(*arguments, **variables):
    """Runs Python to its end and returns what it printed. No GPU is visible, so that any number of ranks fits."""
    env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""} | variables
    env.setdefault("MASTER_ADDR", "127.0.0.1")
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        try:
            output, errors = job.communicate(timeout=280)
        except BaseException:
            for process in [*psutil.Process(job.pid).children(recursive=True), job]:
                process.kill()
            raise
    assert job.returncode == 0, f"{output}\n{errors[-8000:]}"
    return output


def torchrun(ranks, script, *arguments):
    where = ["--nnodes=1", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return run("-m", "torch.distributed.run", *where, script, *arguments)


def reports(folder, ranks):
    return [json.loads(Path(folder, f"rank{rank}.json").read_text()) for rank in range(ranks)]


def joined(per_rank):
    """Each step's global batch, from each rank's list of batches. The ranks must have taken equally many."""
    return [[row for batch in step for row in batch] for step in zip(*per_rank, strict=True)]
