"""`feedline demo`: kills a two-rank job mid-epoch, resumes it on three ranks, and checks every pixel."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from feedline.cli._demo_rank import make_loader, rows_of
from feedline.errors import ConfigError, WorkerError
from feedline.image import _backend, _synthetic

_GENERATED = 240
_FEWEST = 4  # two steps on three ranks
_TIMED_SECONDS = 2.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", metavar="FOLDER", help="a folder of images (default: generated photos)")


def run(args: argparse.Namespace) -> int:
    if args.folder is not None:
        return _demo(args.folder)
    with tempfile.TemporaryDirectory(prefix="feedline-demo-") as folder:
        _synthetic.write_photos(folder, _GENERATED)
        return _demo(folder)


@contextlib.contextmanager
def _job(folder: str, world_size: int, state: Any) -> Iterator[list["subprocess.Popen[str]"]]:
    """Rank processes, which are killed on leaving, with batches still in flight."""
    command = [sys.executable, "-m", "feedline.cli._demo_rank", folder, json.dumps(state)]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(world_size):
            names = {"RANK": str(rank), "WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(world_size)}
            pipe = subprocess.PIPE
            ranks.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | names))
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].kill)
        yield ranks


def _train(folder: str, world_size: int, steps: int, state: Any) -> tuple[list[list[str]], Any]:
    """The rows that a job received, and its last state."""
    rows = []
    with _job(folder, world_size, state) as ranks:
        for _ in range(steps):
            for rank, process in enumerate(ranks):
                assert process.stdin is not None and process.stdout is not None
                with contextlib.suppress(BrokenPipeError):
                    os.write(process.stdin.fileno(), b"\n")
                if not (line := process.stdout.readline()):
                    raise WorkerError(f"rank {rank} of the demo ended early, with status {process.wait()}")
                received, state = json.loads(line)
                rows += received
    return rows, state


def _demo(folder: str) -> int:
    with make_loader(folder, rank=0, world_size=1) as loader:
        images, steps = len(loader.dataset), len(loader)
        if images < _FEWEST:
            raise ConfigError(f"{folder} has {images} images, and the demo needs at least {_FEWEST}")
        print(f"{images} images, {steps} steps of {loader.batch_size}; decoding with {_backend.describe()}", flush=True)
        unbroken = [row for batch, _ in loader for row in rows_of(batch)]
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < _TIMED_SECONDS:
            count += sum(len(info.ids) for _, info in loader)
        workers = loader.report().workers
    before, state = _train(folder, 2, steps // 2, None)
    print(f"2 ranks took {len(before)} images, and were killed after step {steps // 2}", flush=True)
    after, _ = _train(folder, 3, steps - steps // 2, state)
    print(f"3 ranks resumed from a state of {len(json.dumps(state))} bytes, and took the other {len(after)}")
    checks = {
        "the pixels are the same as in an unbroken run on 1 rank": before + after == unbroken,
        "each image came once": len({path for path, _ in before + after}) == len(before + after) == images,
    }
    for claim, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED'}: {claim}")
    print(f"{count / elapsed:,.0f} images per second on {workers} threads (random resized crop to 224, flip)")
    return 0 if all(checks.values()) else 1
