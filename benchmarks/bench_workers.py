"""Python datasets in worker processes, against torch's DataLoader."""

import dataclasses
import os
import pickle
import random
import signal
import time

import numpy as np
import psutil

import feedline as fl
from benchmarks.harness import Options, compare, memory_mb, throughput
from feedline.report._recorder import Recorder
from feedline.report._trace import Trace

WORKERS = 2


class Floats:
    """602 KB samples that cost nothing to make, so that only their transport is timed."""

    def __init__(self) -> None:
        self.image = np.random.default_rng(0).random((3, 224, 224), np.float32)

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int):
        return self.image, index


class Slow:
    """Three batches of 4, each of which takes 100 ms to load."""

    def __len__(self) -> int:
        return 12

    def __getitem__(self, index: int) -> int:
        time.sleep(0.025)
        return index


class Ramps:
    """Batches of two are just large enough to travel in shared buffers."""

    def __len__(self) -> int:
        return 200_000

    def __getitem__(self, index: int):
        return np.arange(index, index + 4096, dtype=np.int32)


def _loader(library: str, data, batch_size: int, **arguments):
    if library == "feedline":
        return fl.Loader(fl.from_sequence(data).shuffle(), batch_size, workers=WORKERS, **arguments)
    from torch.utils.data import DataLoader

    return DataLoader(data, batch_size, shuffle=True, num_workers=WORKERS, persistent_workers=True)


def _endless(loader):
    while True:
        yield from loader


def large_samples(options: Options, library: str):
    loader = _loader(library, Floats(), 64, output="torch")
    return throughput((len(labels) for _, labels in _endless(loader)), options.seconds)


def image_folder(options: Options, library: str, folder: str):
    from torchvision import datasets, transforms

    recipe = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    data = datasets.ImageFolder(folder, transforms.Compose(recipe))
    data.samples *= 100  # long epochs, so that torch's stall between them is not what is timed
    loader = _loader(library, data, 64, output="torch")
    return throughput((len(labels) for _, labels in _endless(loader)), options.seconds)


def short_epochs(options: Options, library: str):
    batches = _endless(_loader(library, Slow(), 4))
    next(batches)
    waited, start = 0.0, time.perf_counter()
    while time.perf_counter() - start < options.seconds:
        time.sleep(0.06)
        asked = time.perf_counter()
        next(batches)
        waited += time.perf_counter() - asked
    return {"waited_percent": 100 * waited / (time.perf_counter() - start)}


def first_batch(options: Options, library: str):
    if library == "torch":
        import torch  # noqa: F401 (a trainer has imported it already)
    start = time.perf_counter()
    next(iter(_loader(library, Floats(), 64)))
    return {"seconds": time.perf_counter() - start}


def report_cost(options: Options):
    """What the report adds to a batch of the cheapest workload above: two clock readings a sample, and its totals."""
    recorder, clock, rounds = Recorder(), time.perf_counter, 2000
    start = time.process_time()
    for step in range(rounds):
        trace, worst = Trace(0, 64, time.time()), 0.0
        trace.cpu = time.thread_time() - time.thread_time()
        for _ in range(64):
            began = clock()
            worst = max(worst, clock() - began)
        trace.ended, trace.stages, trace.slowest = time.time(), {1: 1e-3, 2: 1e-3}, [(worst, 2, step)]
        recorder.task(pickle.loads(pickle.dumps(trace)))
        recorder.batch(clock(), clock(), 1, 4)
    cost = (time.process_time() - start) / rounds * 1e6
    return {"us_a_batch": cost, "percent_of_cpu": 100 * cost / (64 * large_samples(options, "feedline")["cpu_us"])}


def long_run(options: Options):
    """Checks every batch against the samples that it should hold."""
    chance, me, data = random.Random(0), psutil.Process(), Ramps()
    moments = set(chance.sample(range(5_000, 95_000), 200))
    wrong = 0
    with fl.Loader(data, 2, workers=WORKERS) as loader:
        for step, batch in enumerate(loader):
            wrong += not np.array_equal(batch, [data[2 * step], data[2 * step + 1]])
            if step in moments:
                _kill_a_worker(me, chance)
            if step == 4_000:
                memory, descriptors = memory_mb(), me.num_fds()
        growth = {"growth_mb": memory_mb() - memory, "more_fds": me.num_fds() - descriptors}
    return growth | {"wrong_or_missing": wrong + abs(step + 1 - 100_000)}


def _kill_a_worker(trainer: psutil.Process, chance: random.Random) -> None:
    while True:
        try:
            workers = [worker for server in trainer.children() for worker in server.children()]
            return os.kill(chance.choice(workers).pid, signal.SIGKILL)
        except (IndexError, ProcessLookupError):
            continue


def run(options: Options) -> None:
    from benchmarks.photos import photo_folder

    def both(side, **arguments):
        names = {"feedline": "feedline", "torch": "torch DataLoader"}
        return {name: (side, {"library": library, **arguments}) for library, name in names.items()}

    once = dataclasses.replace(options, rounds=1)
    compare("602 KB float samples, batch 64, 2 workers", options, both(large_samples))
    compare("torchvision ImageFolder, 2 workers", options, both(image_folder, folder=str(photo_folder(options))))
    compare("3 batches an epoch, 100 ms to load, 60 ms steps", once, both(short_epochs))
    compare("first batch of a NumPy dataset", once, both(first_batch))
    compare("the cost of the report", once, {"feedline": (report_cost, {})})
    compare("100,000 batches, 200 workers killed", once, {"feedline": (long_run, {})})
