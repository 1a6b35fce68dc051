"""Datasets with a state of their own, in the styles that programs written for torchdata use."""

import multiprocessing
import random

from torch.utils.data import Dataset, IterableDataset

from tests.torch.data import whereabouts

READS = multiprocessing.RawArray("q", 4)  # for each forked worker, and last for this process


def count(item):
    READS[whereabouts()[0]] += 1
    return item


def reads():
    """How many items have been read since the last call."""
    total, READS[:] = sum(READS), [0] * len(READS)
    return total


def share(epoch):
    """This reader's items. Workers get 3, 8 and 4, so they end at different times, with full and short batches."""
    worker = whereabouts()[0]
    items = range(8) if worker < 0 else range(100 * worker, 100 * worker + (3, 8, 4)[worker])
    return [1000 * epoch + item for item in random.Random(epoch).sample(items, len(items))]


class Counter:
    epoch = at = 0

    def state_dict(self):
        return {"epoch": self.epoch, "at": self.at}

    def load_state_dict(self, state):
        self.epoch, self.at = state["epoch"], state["at"]


class CountsEpochs(Counter, IterableDataset):
    def __iter__(self):
        for item in share(self.epoch)[self.at :]:
            self.at += 1
            yield count(item)
        self.epoch, self.at = self.epoch + 1, 0


class ResumesOnce(Counter, IterableDataset):
    """Starts a new epoch in each `__iter__` but the one after a load, which is when a loaded state first shows."""

    loaded = None

    def __iter__(self):
        state, self.loaded = self.loaded or {"epoch": self.epoch + 1, "at": 0}, None
        super().load_state_dict(state)
        for item in share(self.epoch)[self.at :]:
            self.at += 1
            yield count(item)

    def load_state_dict(self, state):
        self.loaded = state


class OwnIterator(Counter, IterableDataset):
    def __iter__(self):
        self.epoch, self.at = self.epoch + 1, 0
        return self

    def __next__(self):
        if self.at == len(items := share(self.epoch)):
            raise StopIteration
        self.at += 1
        return count(items[self.at - 1])


class Position(Counter):
    __next__ = OwnIterator.__next__


class StateInIterator(IterableDataset):
    def __iter__(self):
        return Position()


class ShufflesGlobally(Counter, IterableDataset):
    """Its order comes from the reader's global generator, which is no part of its state."""

    def __iter__(self):
        items = share(0)
        for item in random.sample(items, len(items))[self.at :]:
            self.at += 1
            yield count(item)
        self.at = 0


class EpochOnly(Counter, IterableDataset):
    def __iter__(self):
        yield from map(count, share(self.epoch))
        self.epoch += 1

    def set_epoch(self, epoch):
        self.epoch = epoch


class Noisy(Dataset):
    """Map-style, with a generator of its own."""

    def __init__(self, before=int):
        self.rng, self.before = random.Random(0), before

    def __len__(self):
        return 9

    def __getitem__(self, index):
        self.before(index)
        return count(1000 * index + self.rng.randrange(1000))

    def state_dict(self):
        return {"rng": self.rng.getstate()}

    def load_state_dict(self, state):
        self.rng.setstate(state["rng"])


class Carries(CountsEpochs):
    def __init__(self, cargo=None):
        self.cargo = cargo

    def state_dict(self):
        return super().state_dict() | {"cargo": self.cargo}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.cargo = state["cargo"]
