import numpy as np
import pytest

import feedline as fl
from tests.support import check, epoch, flat, job, loader, numbers, take

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def ranks(data, world_size, batch_size, **options):
    return [fl.Loader(data, batch_size, rank=rank, world_size=world_size, **options) for rank in range(world_size)]


def test_every_rank_takes_the_same_steps_when_the_tail_is_short():
    loaders = ranks(range(5), 2, 2)
    assert [len(source) for source in loaders] == [2, 2]
    assert [epoch(source) for source in loaders] == [[[0, 1], [4]], [[2, 3], []]]


@pytest.mark.parametrize("count", [10, 3])
@pytest.mark.parametrize("tail", ["keep", "pad"])
def test_an_evaluation_counts_each_sample_once(count, tail):
    yields = [pair for source in ranks(range(count), 4, 2, tail=tail, with_info=True) for pair in source]
    correct = sum(((batch < 2) & info.valid).sum() for batch, info in yields)
    assert (correct, sum(info.valid.sum() for _, info in yields)) == (2, count)


@pytest.mark.parametrize("workers", [0, 1, 2, 3])
def test_dropping_the_tail_does_not_depend_on_workers(workers):
    assert flat(epoch(fl.Loader(range(30), 8, tail="drop", workers=workers))) == list(range(24))


def test_padding_fills_the_step_with_marked_copies():
    data = numbers(8).random_map(lambda value, rng: value + rng.random())
    batch, info = list(loader(data, 6, tail="pad", with_info=True))[-1]
    assert batch.tolist() == batch[:2].tolist() * 3
    assert (info.ids.tolist(), info.valid.tolist()) == ([6, 7] * 3, [True] * 2 + [False] * 4)
    assert (info.global_rows, info.epoch, info.step, info.micro) == (2, 0, 1, 0)


def test_an_empty_batch_has_the_fields_shapes_and_types_of_a_full_one():
    data = fl.from_arrays(x=np.ones((1, 3), np.float32), name=["a"])
    with pytest.warns(UserWarning, match="zero rows"):
        [(batch, info)] = fl.Loader(data, 2, rank=1, world_size=2, with_info=True)
    assert (batch["x"].shape, batch["x"].dtype, batch["name"], len(info.ids)) == ((0, 3), np.float32, [], 0)
    [batch] = fl.Loader([np.ones(3)], 2, rank=1, world_size=2, collate=np.stack, workers=0)
    assert batch.shape == (0, 3)


def test_accumulation_yields_a_ranks_share_as_micro_batches():
    source = fl.Loader(range(24), 2, accumulate=3, rank=1, world_size=2, with_info=True)
    yields = list(source)
    assert len(source) == len(yields) == 6
    assert [batch.tolist() for batch, _ in yields[:3]] == [[6, 7], [8, 9], [10, 11]]
    assert [(info.step, info.micro, info.global_rows) for _, info in yields[2:4]] == [(0, 2, 12), (1, 0, 12)]


def test_uneven_shares_differ_by_one_row_with_a_warning():
    with pytest.warns(UserWarning, match="does not divide into 3"):
        assert [len(take(loader(range(30), 10, rank=rank, world_size=3), 1)[0]) for rank in range(3)] == [4, 3, 3]


@pytest.mark.parametrize("tail", ["keep", "drop", "pad"])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_every_tail_keeps_the_guarantees(tail, accumulate):
    check(numbers(31).shuffle(), 13, tail=tail, accumulate=accumulate, with_info=True)


def test_cheap_batches_that_share_a_task_are_those_of_one_task_each():
    data = fl.from_arrays(x=np.arange(5003)).shuffle()
    shared, single = (take(loader(data, 8, workers=2, prefetch=depth), 1500) for depth in (None, 1))
    assert [batch["x"].tolist() for batch in shared] == [batch["x"].tolist() for batch in single]


def test_torch_output_has_the_same_values():
    torch = pytest.importorskip("torch")
    [batch] = loader(fl.from_arrays(x=np.arange(3, dtype=np.int16), name=list("abc")), 3, output="torch")
    assert (batch["x"].dtype, batch["x"].tolist(), batch["name"]) == (torch.int16, [0, 1, 2], list("abc"))


def test_a_dataset_too_small_for_a_step_yields_nothing_and_says_so():
    source = loader(range(3), 4, tail="drop")
    with pytest.warns(UserWarning, match="3 samples make no step"):
        assert (len(source), epoch(source), source.epoch) == (0, [], 1)


def test_steps_per_epoch_only_labels_an_endless_run_of_passes():
    data = numbers(10).shuffle()
    source = loader(data, 4, steps_per_epoch=2)
    assert len(source) == 2
    assert epoch(source) + epoch(source) + epoch(source) == job(data.repeat(), 4, 1, 6)[0]
    assert source.epoch == 3
    check(data, steps_per_epoch=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of"),
        ({"batch_size": 2, "global_batch_size": 4}, "got batch_size and global_batch_size"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"batch_size": 2.5}, "whole number"),
        ({"global_batch_size": 4, "rank": 0, "world_size": 8}, "smaller than the 8 data ranks; use at least 8"),
        ({"batch_size": 2, "tail": "pad"}, "with_info=True"),
        ({"batch_size": 2, "tail": "wrap"}, "'keep', 'drop', 'pad'"),
        ({"batch_size": 2, "rank": 2, "world_size": 2}, "use 0 to 1"),
        ({"batch_size": 2, "rank": 1}, "both rank= and world_size="),
        ({"batch_size": 2, "backend": "thread", "seed_globals": True}, "threads"),
        ({"batch_size": 2, "collate": "pad"}, "callable"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises(fl.ConfigError, match=message):
        fl.Loader(range(9), **options)
