"""Python datasets in worker processes, against torch's DataLoader."""

import dataclasses
import itertools
import os
import pickle
import random
import signal
import time
import zlib

import numpy as np
import psutil

import feedline as fl
from benchmarks.harness import Options, compare, memory_mb, throughput
from feedline.loader._report import Recorder
from feedline.loader._trace import Trace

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


class Noise:
    def __len__(self) -> int:
        return 10**9

    def __getitem__(self, index: int):
        return np.random.bytes(16)[0] + np.arange(4096, dtype=np.float32), index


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


def long_run(options: Options, kills: int):
    """100,000 batches. `digest` is the same with and without kills if the batches are."""
    chance, me = random.Random(0), psutil.Process()
    moments = set(chance.sample(range(5_000, 95_000), kills))
    digest = 0
    with _loader("feedline", Noise(), 2) as loader:
        for step, (values, ids) in enumerate(itertools.islice(loader, 100_000)):
            digest = zlib.crc32(ids, zlib.crc32(values[:, ::512].copy(), digest))
            if step in moments:
                _kill_a_worker(me, chance)
            if step == 4_000:
                memory, descriptors = memory_mb(), me.num_fds()
        return {"growth_mb": memory_mb() - memory, "more_fds": me.num_fds() - descriptors, "digest": digest % 9973}


def _kill_a_worker(trainer: psutil.Process, chance: random.Random) -> None:
    while True:
        try:
            workers = [worker for template in trainer.children() for worker in template.children()]
            return os.kill(chance.choice(workers).pid, signal.SIGKILL)
        except (IndexError, ProcessLookupError):
            continue


def run(options: Options) -> None:
    from benchmarks.photos import photo_folder

    def both(side, **arguments):
        names = {"feedline": "feedline", "torch": "torch DataLoader"}
        return {name: (side, {"library": library, **arguments}) for library, name in names.items()}

    compare("602 KB float samples, batch 64, 2 workers", options, both(large_samples))
    compare("torchvision ImageFolder, 2 workers", options, both(image_folder, folder=str(photo_folder(options))))
    compare("3 batches an epoch, 100 ms to load, 60 ms steps", options, both(short_epochs))
    compare("first batch of a NumPy dataset", options, both(first_batch))
    once = dataclasses.replace(options, rounds=1)
    compare("the cost of the report", once, {"feedline": (report_cost, {})})
    sides = {"200 workers killed": (long_run, {"kills": 200}), "none killed": (long_run, {"kills": 0})}
    compare("100,000 batches", once, sides)
