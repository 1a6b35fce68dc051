"""Short ways to run a loader on several ranks."""

import json
import warnings

import numpy as np
import pytest

import feedline as fl


def heavy_after(count, cases):
    """Parameters of which `make test` runs only the first `count`."""
    return [pytest.param(case, marks=[pytest.mark.heavy] * (index >= count)) for index, case in enumerate(cases)]


def numbers(count):
    return fl.from_sequence(range(count))


def loader(data, batch=None, **options):
    """An inline loader with a global batch size."""
    return fl.Loader(data, **{"global_batch_size": batch, "workers": 0} | options)


def check(data, batch=6, **options):
    fl.testing.check_loader(lambda **topology: fl.Loader(data, global_batch_size=batch, **options, **topology))


def epoch(source):
    return [batch.tolist() for batch in source]


def take(source, count):
    """The next yields, through as many loops as that needs."""
    batches = []
    while len(batches) < count:
        for batch in source:
            batches.append(batch.tolist() if isinstance(batch, np.ndarray) else batch)
            if len(batches) == count:
                break
    return batches


def flat(batches):
    return [row for batch in batches for row in batch]


def through_json(state):
    return json.loads(json.dumps(state))


def job(data, batch, world_size, steps, state=None, **options):
    """Each step's rows over all ranks, and the state after the last."""
    ranks = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        for rank in range(world_size):
            with loader(data, batch, rank=rank, world_size=world_size, **options) as source:
                if state is not None:
                    source.load_state_dict(through_json(state))
                ranks.append(take(source, steps))
                final = source.state_dict()
    return [flat(parts) for parts in zip(*ranks, strict=True)], final


class Blocks:
    """A source whose sample is its id."""

    def __init__(self, block_sizes):
        self.block_sizes = list(block_sizes)

    def __len__(self):
        return sum(self.block_sizes)

    def read(self, ids):
        return ids.tolist()
