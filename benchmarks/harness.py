"""Runs each side of a comparison in a process of its own, in turn, and prints medians."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "DO_NOT_TRACK": "1",
}
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclasses.dataclass
class Options:
    images: str | None
    seconds: float
    rounds: int
    scratch: str  # a folder for generated data
    only: str | None = None
    against: str | None = None  # the environment that holds an earlier commit's build
    tokenizer: str | None = None  # a folder with tokenizer.json and tokenizer_config.json

    def wants(self, title: str) -> bool:
        return not self.only or self.only in title


class Side(NamedTuple):
    """A call of the module-level `function(options, **arguments)`, which returns figures by name."""

    function: Callable[..., dict[str, float]]
    arguments: dict[str, object]
    build: str | None = None  # the environment to run in, if not this one


def _family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds() -> float:
    """CPU time of this process and its descendants, living or reaped."""
    total = 0.0
    for process in _family():
        try:
            total += sum(process.cpu_times()[:4])
        except psutil.Error:
            continue
    return total


def memory_mb(*, children: bool = True) -> float:
    """Summed proportional set size of this process and its descendants."""
    total = 0
    for process in _family() if children else [psutil.Process()]:
        try:
            info = process.memory_full_info()
        except psutil.Error:
            continue
        total += getattr(info, "pss", info.uss)
    return total / 1e6


def throughput(counts: Iterable[int], seconds: float, *, warm_up: float = 1.0) -> dict[str, float]:
    """Times an endless iterable that yields each batch's sample count.

    Memory is read after the warm-up and at the end, outside the timed part.
    """
    batches = iter(counts)
    next(batches)

    def drain(duration: float) -> tuple[int, float]:
        samples, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < duration:
            samples += next(batches)
        return samples, elapsed

    drain(warm_up / 2)
    memory = memory_mb()
    drain(warm_up / 2)  # empties the queue that filled while memory was read
    cpu = cpu_seconds()
    samples, elapsed = drain(seconds)
    cpu = cpu_seconds() - cpu
    return {"rate": samples / elapsed, "cpu_us": cpu / samples * 1e6, "peak_mb": max(memory, memory_mb())}


def isolated(side: Side, options: Options) -> dict[str, float]:
    """Runs `side` in a new process."""
    function, arguments, build = side
    python, environment = sys.executable, os.environ | OFFLINE
    if build:
        python = os.path.join(build, "bin", "python")
        environment["FEEDLINE_CACHE"] += f"-{Path(build).name}"  # builds may disagree on what an entry holds
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        request = [function.__module__, function.__name__, dataclasses.asdict(options), arguments, build, str(result)]
        command = [python, "-m", "benchmarks.side", json.dumps(request)]
        subprocess.run(command, check=True, env=environment, cwd=Path(__file__).parent.parent)
        return json.loads(result.read_text())


def compare(
    title: str,
    options: Options,
    sides: dict[str, Side | tuple[Callable[..., dict[str, float]], dict[str, object]]],
    *,
    unit: str = "samples/s",
) -> dict[str, dict[str, float]]:
    """Alternates `sides` (name: function and arguments) and prints the first one's ratio to each of the others."""
    if not options.wants(title):
        return {}
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in sides}
    for _ in range(options.rounds):
        for name, side in sides.items():
            runs[name].append(isolated(Side(*side), options))
    medians = {
        name: {figure: statistics.median(run[figure] for run in results) for figure in results[0]}
        for name, results in runs.items()
    }
    print(f"\n{title} ({CORES} cores, median of {options.rounds})")
    ours = next(iter(medians.values()))
    for name, figures in medians.items():
        cells = [f"{name:<44}"]
        if "rate" in figures:
            cells.append(f"{figures['rate']:>14,.1f} {unit}  {ours['rate'] / figures['rate']:>6.2f}x")
        cells += [f"{figure}={value:,.4g}" for figure, value in figures.items() if figure != "rate"]
        print("  " + "  ".join(cells), flush=True)
    return medians
