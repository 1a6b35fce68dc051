import itertools
import json
import math
import tracemalloc

import pytest

import feedline as fl
from feedline.compat import EnlargedSampler


@pytest.fixture(autouse=True)
def torch():
    return pytest.importorskip("torch")


def sampler(n, replicas, rank, ratio=1, epoch=0):
    made = EnlargedSampler(range(n), replicas, rank, ratio)
    made.set_epoch(epoch)
    return made


def test_the_order_is_the_one_observed_from_basicsr(reference):
    for case in reference["EnlargedSampler"]:
        for rank, expected in enumerate(case["per_rank"]):
            ours = sampler(case["n"], case["num_replicas"], rank, case["ratio"], case["epoch"])
            assert (len(ours), list(ours)) == (case["len"], expected)


@pytest.mark.parametrize(("n", "replicas", "ratio"), [(7, 3, 5), (2, 5, 1), (9, 2, 0.4), (1000, 2, 30)])
def test_a_pass_strides_through_the_epochs_randperm(torch, n, replicas, ratio):
    share = math.ceil(n * ratio / replicas)
    order = (torch.randperm(share * replicas, generator=torch.Generator().manual_seed(3)) % n).tolist()
    for rank in range(replicas):
        ours = sampler(n, replicas, rank, ratio, epoch=3)
        assert list(ours) == list(ours) == order[rank::replicas]
        assert (ours.num_samples, ours.total_size, ours.epoch) == (share, share * replicas, 3)


def test_none_means_the_detected_topology(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert list(sampler(10, None, None)) == list(sampler(10, 3, 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((5, 0, 0), "num_replicas=0"),
        ((5, 2.0, 0), "num_replicas=2.0"),
        ((5, 2, 2), "rank=2"),
        ((5, 2, -1), "rank=-1"),
        ((0, 1, 0), "empty"),
        *[((5, 1, 0, ratio), "ratio") for ratio in (0, -1, math.nan, math.inf, "2", None)],
    ],
)
def test_bad_values_fail_at_construction(arguments, message):
    with pytest.raises(fl.ConfigError, match=message):
        EnlargedSampler(range(arguments[0]), *arguments[1:])


def test_no_python_list_holds_the_permutation():
    large = sampler(1000, 1, 0, ratio=500)
    tracemalloc.start()
    try:
        next(iter(large))
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("taken", [0, 1, 13, 14])
def test_rank_zeros_state_resumes_every_rank(taken):
    first = sampler(10, 3, 0, 4, epoch=2)
    list(itertools.islice(first, taken))
    state = json.loads(json.dumps(first.state_dict()))
    for rank in range(3):
        whole, resumed = list(sampler(10, 3, rank, 4, epoch=2)), sampler(10, 3, rank, 4)
        resumed.load_state_dict(state)
        resumed.set_epoch(2)
        assert list(resumed) == whole[taken:]
        assert list(resumed) == whole


def test_a_state_for_another_order_is_refused():
    with pytest.raises(fl.StateError, match="total_size=20"):
        sampler(10, 2, 0, 3).load_state_dict(sampler(10, 2, 0, 2).state_dict())


def basicsr_loop(kind, data_sampler, workers, epochs, load=lambda loader: None):
    """The calls of BasicSR's train.py, whose prefetcher opens a pass as it is made and another for each epoch."""
    options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    loader = kind(data_sampler.dataset, 4, shuffle=False, sampler=data_sampler, drop_last=True, **options)
    load(loader)
    batches = iter(loader)
    for epoch in epochs:
        data_sampler.set_epoch(epoch)
        batches = iter(loader)
        yield from ((loader, batch.tolist()) for batch in batches)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("taken", [3, 11])
def test_a_loaded_position_outlasts_the_pass_that_basicsrs_prefetcher_drops(torch, workers, taken):
    def run(data_sampler, workers):
        return (batch for _, batch in basicsr_loop(torch.utils.data.DataLoader, data_sampler, workers, [2, 3]))

    unbroken, stopped, resumed = (EnlargedSampler(range(10), 2, 1, 10) for _ in range(3))
    whole = list(run(unbroken, 0))
    list(itertools.islice(run(stopped, 0), taken))
    resumed.load_state_dict(stopped.state_dict())
    assert list(run(resumed, workers)) == whole[taken:]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("taken", [3, 11])
@pytest.mark.parametrize("epochs", [[2, 3], [2, 2]], ids=["next", "same"])
def test_the_drop_ins_state_resumes_basicsrs_loop(workers, taken, epochs):
    from feedline.torch import DataLoader

    stopped, resumed = (EnlargedSampler(range(10), 2, 1, 10) for _ in range(2))
    first = basicsr_loop(DataLoader, stopped, workers, epochs)
    *_, (loader, _) = itertools.islice(first, taken)
    state, rest = loader.state_dict(), [batch for _, batch in first]
    second = basicsr_loop(DataLoader, resumed, workers, epochs, lambda new: new.load_state_dict(state))
    assert [batch for _, batch in second] == rest
