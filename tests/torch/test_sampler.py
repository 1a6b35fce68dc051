import inspect
import itertools
import json

import pytest

import feedline as fl


@pytest.fixture(autouse=True)
def torch():
    return pytest.importorskip("torch")


def ranks(n, world, epoch=0, **options):
    samplers = [fl.torch.DistributedSampler(range(n), world, rank, **options) for rank in range(world)]
    for sampler in samplers:
        sampler.set_epoch(epoch)
    return samplers


def interleaved(samplers):
    return [index for step in zip(*samplers, strict=True) for index in step]


def test_it_is_a_torch_sampler_with_the_same_signature(torch):
    def signature(cls):
        return [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]

    assert issubclass(fl.torch.DistributedSampler, torch.utils.data.DistributedSampler)
    assert signature(fl.torch.DistributedSampler) == signature(torch.utils.data.DistributedSampler)


def test_lengths_padding_and_the_unshuffled_order_are_torchs(torch):
    for n, world, drop_last in itertools.product([0, 1, 2, 7, 8, 9], [1, 2, 3, 8], [False, True]):
        for rank, ours in enumerate(ranks(n, world, shuffle=False, drop_last=drop_last)):
            theirs = torch.utils.data.DistributedSampler(range(n), world, rank, shuffle=False, drop_last=drop_last)
            assert (list(ours), len(ours), ours.total_size) == (list(theirs), len(theirs), theirs.total_size)


def test_the_ranks_share_one_permutation_whatever_their_number():
    order = interleaved(ranks(10_000, 1))
    assert sorted(order) == list(range(10_000)) != order
    assert interleaved(ranks(10_000, 2)) == order
    assert interleaved(ranks(10_000, 3)) == order + order[:2]
    assert interleaved(ranks(10_000, 3, drop_last=True)) == order[:-1]


def test_neighbouring_seeds_do_not_share_epochs():
    orders = {tuple(ranks(50, 1, epoch, seed=seed)[0]) for seed in range(-1, 3) for epoch in range(4)}
    assert len(orders) == 16


def test_a_trillion_samples_start_and_resume_at_once():
    (sampler,) = ranks(10**12, 1)
    assert len(set(itertools.islice(sampler, 100))) == 100
    sampler.load_state_dict(sampler.state_dict() | {"position": 10**12 - 3})
    assert sum(1 for _ in sampler) == 3


@pytest.mark.parametrize("world", [1, 2, 3, 4, 6])
def test_a_state_resumes_on_any_number_of_ranks(world):
    before = ranks(96, 4, epoch=5)
    seen = interleaved(itertools.islice(sampler, 9) for sampler in before)
    (state,) = {json.dumps(sampler.state_dict()) for sampler in before}
    after = ranks(96, world)
    for sampler in after:
        sampler.load_state_dict(json.loads(state))
        assert sampler.state_dict() == json.loads(state)
    assert seen + interleaved(after) == interleaved(after) == interleaved(ranks(96, 1, epoch=5))


def test_a_loaded_position_survives_an_unused_iterator_but_not_another_epoch():
    (sampler,) = ranks(10, 1)
    state = sampler.state_dict() | {"position": 6}
    sampler.load_state_dict(state)
    iter(sampler)
    assert len(list(sampler)) == 4
    sampler.load_state_dict(state)
    sampler.set_epoch(1)
    assert len(list(sampler)) == 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed=1"),
        ({"samples": 11}, "samples=11"),
        ({"shuffle": False}, "shuffle=False"),
        ({"position": -1}, "damaged"),
        ({"epoch": "1"}, "damaged"),
        ({"version": 2}, "version 2"),
    ],
)
def test_a_state_that_does_not_fit_says_why(change, message):
    (sampler,) = ranks(10, 1)
    with pytest.raises(fl.StateError, match=message):
        sampler.load_state_dict(sampler.state_dict() | change)


def test_the_topology_is_detected(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert list(fl.torch.DistributedSampler(range(8), shuffle=False)) == [1, 5]
    with pytest.raises(ValueError, match="rank=4"):
        fl.torch.DistributedSampler(range(8), rank=4)
