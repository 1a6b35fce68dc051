"""Samplers whose order only their states can restore. Each gives 11 indices, in another order in every pass."""

import itertools
import json
import random

import numpy as np
import torch

import feedline as fl

N = 11


def make(state=None, **options):
    size = {} if "batch_sampler" in options else {"batch_size": 3}
    loader = fl.torch.DataLoader(range(N), **size | {"collate_fn": lambda rows: rows} | options)
    if state is not None:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def read(loader, batches):
    return list(itertools.islice(itertools.chain(loader, loader, loader, loader), batches))


class Shuffling:
    def __init__(self):
        self.rng = random.Random(0)

    def __len__(self):
        return N


class Cursor:
    """Draws each index when it is asked for, from its sampler's generator."""

    def __init__(self, rng):
        self.rng, self.left = rng, list(range(N))

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop(self.rng.randrange(len(self.left)))

    def state_dict(self):
        return {"rng": self.rng.getstate(), "left": self.left}

    def load_state_dict(self, state):
        self.rng.setstate(state["rng"])
        self.left = state["left"]


class StateInIterator(Shuffling):
    def __iter__(self):
        return Cursor(self.rng)


class StateInBoth(Shuffling):
    """Counts its passes, and leaves the position to its iterator."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return Cursor(random.Random(self.passes))

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class NoPosition(Shuffling):
    """Its state is the same all through a pass."""

    passes = 0

    def __iter__(self):
        yield from random.Random(self.passes).sample(range(N), N)
        self.passes += 1

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class GeneratorInState(Shuffling):
    """Draws each index from `generator`, which a loader would by itself set back to the start of the pass."""

    def __init__(self):
        self.generator, self.left = torch.Generator().manual_seed(0), []

    def __iter__(self):
        self.left = self.left or list(range(N))
        while self.left:
            yield self.left.pop(int(torch.randint(len(self.left), (), generator=self.generator)))

    def state_dict(self):
        return {"generator": self.generator.get_state().tolist(), "left": self.left}

    def load_state_dict(self, state):
        self.generator.set_state(torch.tensor(state["generator"], dtype=torch.uint8))
        self.left = state["left"]


class ShufflesAnew(Shuffling):
    """Saves its generator as the shuffle left it, so only a loader that sets it back gets that order again."""

    def __init__(self):
        self.generator, self.count = torch.Generator().manual_seed(0), 0

    def __iter__(self):
        for index in torch.randperm(N, generator=self.generator).tolist()[self.count :]:
            self.count += 1
            yield index
        self.count = 0

    def state_dict(self):
        return {"generator": self.generator.get_state().tolist(), "count": self.count}

    def load_state_dict(self, state):
        self.generator.set_state(torch.tensor(state["generator"], dtype=torch.uint8))
        self.count = state["count"]


class LeavesOutItsGenerator(ShufflesAnew):
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class SavesGeneratorBeforeShuffle(ShufflesAnew):
    """After a short last batch, its state is that of the same pass's start."""

    def __init__(self):
        super().__init__()
        self.before = self.generator.get_state().tolist()

    def __iter__(self):
        self.before = self.generator.get_state().tolist()
        yield from super().__iter__()

    def state_dict(self):
        return {"generator": self.before, "count": self.count}


class ShufflesWithNumpy(Shuffling):
    """Like `ShufflesAnew`, with a generator that a loader cannot find."""

    def __init__(self):
        self.rng, self.count = np.random.default_rng(0), 0

    def __iter__(self):
        for index in self.rng.permutation(N).tolist()[self.count :]:
            self.count += 1
            yield index
        self.count = 0

    def state_dict(self):
        return {"rng": self.rng.bit_generator.state, "count": self.count}

    def load_state_dict(self, state):
        self.rng.bit_generator.state, self.count = state["rng"], state["count"]


class KeepsItsShuffle(GeneratorInState):
    def __iter__(self):
        self.left = self.left or torch.randperm(N, generator=self.generator).tolist()
        while self.left:
            yield self.left.pop()


class KeepsOnlyItsShuffle(KeepsItsShuffle):
    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


class ShufflesAtFirstDraw(Shuffling):
    """Its state changes once in a pass."""

    def __iter__(self):
        yield from self.rng.sample(range(N), N)

    def state_dict(self):
        return {"rng": self.rng.getstate()}

    def load_state_dict(self, state):
        version, words, gauss = state["rng"]
        self.rng.setstate((version, tuple(words), gauss))


WITH_POSITION = [
    StateInIterator,
    StateInBoth,
    GeneratorInState,
    ShufflesAnew,
    LeavesOutItsGenerator,
    SavesGeneratorBeforeShuffle,
    ShufflesWithNumpy,
    KeepsItsShuffle,
    KeepsOnlyItsShuffle,
]
KINDS = [*WITH_POSITION, NoPosition, ShufflesAtFirstDraw]
