"""Datasets and samplers that are their own iterators, or whose iterators have only `__next__`."""

import itertools
import json
import pickle
import typing

import pytest

from tests.support import heavy_after

torch = pytest.importorskip("torch")

from feedline.torch import DataLoader, DistributedSampler  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Rewinds:
    def __init__(self, items):
        self.items, self.at = items, 0

    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        if self.at == len(self.items):
            raise StopIteration
        self.at += 1
        return self.items[self.at - 1]


class OnlyNext:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        rest = iter(self.items)
        return type("Cursor", (), {"__next__": lambda _: next(rest)})()


class Stateful(Rewinds):
    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def arguments(kind, role):
    if role.endswith("stream"):
        stream = type("Items", (kind, torch.utils.data.IterableDataset), {})(range(11))
        return {"dataset": stream, "batch_size": 3 if role == "stream" else None}
    if role == "batch sampler":
        return {"dataset": range(11), "batch_sampler": kind([[4, 2], [0], [9, 1, 3], [5]])}
    # Only with `drop_last` can torch's own BatchSampler take a sampler that rewinds.
    batching = {"batch_size": None} if role == "sampler" else {"batch_size": 2, "drop_last": True}
    return {"dataset": range(11), "sampler": kind([4, 2, 0, 9, 1, 3, 5, 7, 8]), **batching}


def batches(source):
    return [torch.as_tensor(batch).tolist() for batch in itertools.islice(source, 50)]


CASES = [
    *itertools.product([Rewinds, OnlyNext], ["stream", "unbatched stream", "sampler", "batch sampler"]),
    *itertools.product([Stateful], ["sampler", "batch sampler", "batched sampler"]),
    (Rewinds, "batched sampler"),
]


@pytest.mark.parametrize(("kind", "role"), CASES)
@pytest.mark.parametrize("workers", heavy_after(1, ["none", "persistent"]))
def test_passes_and_resumes_give_the_batches_of_torch(kind, role, workers):
    options = {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": workers == "persistent"}

    def make(loader_class=DataLoader):
        return loader_class(**arguments(kind, role), **({} if workers == "none" else options))

    def whole(source):
        return batches(batch for batch in source)

    expected, ours = whole(make(torch.utils.data.DataLoader)), make()
    assert 3 < len(expected) < 50
    assert whole(ours) == whole(ours) == expected
    loop = iter(ours)
    next(loop), next(loop)
    again = make()
    again.load_state_dict(json.loads(json.dumps(ours.state_dict())))
    assert whole(again) == expected[2:]
    assert whole(again) == expected


def test_the_loader_and_the_sampler_are_generic():
    T = typing.TypeVar("T")

    class Typed(DataLoader[T]):
        pass

    class Shares(DistributedSampler[int]):
        pass

    loader = Typed[int](range(4), batch_size=2, sampler=Shares(range(4), 2, 1, shuffle=False))
    assert batches(loader) == [[1, 3]]
    assert batches(pickle.loads(pickle.dumps(DataLoader[int](range(2), batch_size=2)))) == [[0, 1]]
    assert list(DistributedSampler[int](range(2), 1, 0, shuffle=False)) == [0, 1]
    assert typing.get_origin(DataLoader[tuple[int, str]]) is DataLoader
