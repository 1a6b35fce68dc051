"""In-memory rows, and the cost of starting and resuming on a huge dataset."""

import itertools
import time

import numpy as np

import feedline as fl
from benchmarks.harness import Options, compare, memory_mb, throughput

ROWS, BATCH = 1_000_000, 256


def _arrays():
    rng = np.random.default_rng(0)
    return rng.random((ROWS, 32), np.float32), rng.integers(1000, size=ROWS)


def _epochs(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


class OwnSource(fl.Source):
    """What a user writes, with public names only."""

    def __init__(self, x, y, releases_gil, take):
        self.x, self.y, self.releases_gil, self.take = x, y, releases_gil, take

    def __len__(self):
        return len(self.y)

    def read(self, ids):
        return fl.Columns({"x": self.x.take(ids, axis=0) if self.take else self.x[ids], "y": self.y[ids]})


def _rows(data, options, workers):
    with fl.Loader(data.shuffle(), BATCH, workers=workers, output="torch") as loader:
        return throughput((len(batch["y"]) for batch in _epochs(loader)), options.seconds)


def rows_ours(options: Options, workers):
    x, y = _arrays()
    return _rows(fl.from_arrays(x=x, y=y), options, workers)


def rows_own_source(options: Options, workers, releases_gil=True, take=True):
    return _rows(fl.Dataset(OwnSource(*_arrays(), releases_gil, take)), options, workers)


def rows_torch(options: Options, workers):
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    torch.set_num_threads(1)
    data = TensorDataset(*map(torch.from_numpy, _arrays()))
    loader = DataLoader(data, BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    return throughput((len(labels) for _, labels in _epochs(loader)), options.seconds)


def start_ours(options: Options, size):
    def make():
        return fl.Loader(fl.from_sequence(range(size)).shuffle(), 64, rank=3, world_size=8)

    _ = fl.Loader, fl.from_sequence  # imports are not timed, for the peer either
    memory, start = memory_mb(), time.perf_counter()
    first = make()
    next(iter(first))
    first_ms = (time.perf_counter() - start) * 1e3
    first.skip(len(first) * 9 // 10)
    state, start = first.state_dict(), time.perf_counter()
    second = make()
    second.load_state_dict(state)
    next(iter(second))
    return {"first_ms": first_ms, "resume_ms": (time.perf_counter() - start) * 1e3, "added_mb": memory_mb() - memory}


def start_torch(options: Options, size):
    import resource

    from torch.utils.data import DataLoader, DistributedSampler

    memory, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    next(iter(DataLoader(range(size), 64, sampler=DistributedSampler(range(size), 8, 3))))
    first_ms = (time.perf_counter() - start) * 1e3
    return {"first_ms": first_ms, "added_mb": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / 1e3}


def run(options: Options) -> None:
    sides = {
        "feedline": (rows_ours, {"workers": None}),
        "feedline, workers=0": (rows_ours, {"workers": 0}),
        "torch DataLoader, 0 workers": (rows_torch, {"workers": 0}),
        "torch DataLoader, 2 workers": (rows_torch, {"workers": 2}),
    }
    compare("shuffled in-memory rows, 32 floats and a label, batch 256", options, sides, unit="rows/s")
    sides = {
        "from_arrays": (rows_ours, {"workers": None}),
        "a Source with x.take(ids, axis=0)": (rows_own_source, {"workers": None}),
        "the same with x[ids]": (rows_own_source, {"workers": None, "take": False}),
        "the same without releases_gil": (rows_own_source, {"workers": None, "releases_gil": False}),
    }
    compare("the same rows from a user's source", options, sides, unit="rows/s")
    sides = {
        "feedline, 10^8 samples": (start_ours, {"size": 10**8}),
        "feedline, 10^12 samples": (start_ours, {"size": 10**12}),
        "DistributedSampler, 10^8 samples": (start_torch, {"size": 10**8}),
    }
    compare("first batch, and a resume at 90% of the epoch", options, sides)
