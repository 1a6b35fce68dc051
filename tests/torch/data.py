"""Datasets for the DataLoader's tests. Import this only once torch is known to be installed."""

import collections
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

Pair = collections.namedtuple("Pair", "left right")
LARGE = 10_000  # values, which puts a sample in a shared buffer


class Tagged(torch.Tensor):
    pass


def draws():
    return random.random(), np.random.rand(), torch.rand(1)


def whereabouts():
    info = get_worker_info()
    return (-1, -1, -1) if info is None else (info.id, info.num_workers, info.seed)


SAMPLES = {
    "int": lambda i: i,
    "tuple": lambda i: (torch.full((2,), i), float(i), f"name {i}"),
    "dict": lambda i: {"x": np.full(3, i, np.float32), "pair": Pair(i, [np.int16(i), i % 2 == 0])},
    "large": lambda i: {"image": torch.full((LARGE,), i / 3), "more": (np.full(LARGE, i), i)},
    "large bfloat16": lambda i: (torch.arange(2 * LARGE).reshape(2, -1) + i).bfloat16().T,
    "large and ragged": lambda i: torch.zeros(LARGE + (i == 5)),
    "large and mixed": lambda i: torch.full((LARGE,), i, dtype=torch.float64 if i % 2 else torch.float32),
    "subclass": lambda i: torch.full((LARGE,), i).as_subclass(Tagged),
    "ragged": lambda i: np.zeros(i % 3),
    "random": lambda i: (i, *draws(), whereabouts()),
    "none": lambda i: None,
    "failing": lambda i: 6 // (i - 3),
}


class Mapped(Dataset):
    def __init__(self, n, make=int):
        self.n, self.make = n, make

    def __len__(self):
        return self.n

    def __getitem__(self, index):
        return self.make(index)


class Batched(Mapped):
    def __getitems__(self, indices):
        return [self.make(index + 100) for index in indices]


class Stream(IterableDataset):
    """Shares its items among the workers unevenly: worker 0 gets more than half of them."""

    def __init__(self, n, make=int):
        self.n, self.make = n, make

    def __iter__(self):
        worker, workers, _ = whereabouts()
        for index in range(self.n):
            if worker < 0 or worker == (index % workers if index < self.n // 2 else 0):
                yield self.make(index)


class SizedStream(Stream):
    def __len__(self):
        return self.n


class EagerSampler:
    """Shuffles from the global generator in `iter`, where torch's own samplers wait for the first `next`."""

    def __init__(self, n):
        self.n = n

    def __len__(self):
        return self.n

    def __iter__(self):
        return iter(random.sample(range(self.n), self.n))


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def plain(value):
    """A form of a batch that `==` compares, types included."""
    if isinstance(value, torch.Tensor | np.ndarray):
        data = value.contiguous().flatten().view(torch.uint8).numpy() if isinstance(value, torch.Tensor) else value
        return type(value), str(value.dtype), tuple(value.shape), data.tobytes()
    if isinstance(value, dict):
        return type(value), [(key, plain(item)) for key, item in value.items()]
    return type(value), [plain(item) for item in value] if isinstance(value, list | tuple) else value
