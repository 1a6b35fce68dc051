import collections
import itertools
import json
import pickle
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl


class Sized:
    """Samples that are their own ids, with the given lengths."""

    def __init__(self, lengths, **attributes):
        self.lengths = np.asarray(lengths)
        vars(self).update(attributes)

    def __len__(self):
        return len(self.lengths)

    def read(self, ids):
        return ids


def typical(count, seed=0):
    return np.clip(np.random.default_rng(seed).lognormal(np.log(330), 1, count), 1, 4096).astype(int)


def loader(ds, budget, state=None, **options):
    made = fl.Loader(ds, global_batch_tokens=budget, seed_globals=False, **{"workers": 0} | options)
    if state is not None:
        made.load_state_dict(json.loads(json.dumps(state)))
    return made


def steps(made, count=None):
    return [batch.tolist() for batch in itertools.islice(made, count)]


def flat(batches):
    return [row for batch in batches for row in batch]


def test_three_ranks_take_equal_steps_of_similar_cost():
    lengths = np.random.default_rng(0).integers(1, 101, 101)
    ds = fl.Dataset(Sized(lengths)).shuffle()
    loaders = [loader(ds, 384, rank=rank, world_size=3) for rank in range(3)]
    counts, ranks = [len(made) for made in loaders], [steps(made) for made in loaders]
    assert counts == [len(rank) for rank in ranks] == [counts[0]] * 3
    assert sorted(flat(flat(ranks))) == list(range(101))
    for shares in zip(*ranks, strict=True):
        costs = [lengths[share].sum() for share in shares]
        assert sum(costs) <= 384
        assert np.abs(costs - np.mean(costs)).max() < lengths[flat(shares)].max()


@pytest.mark.parametrize("blocks", [{}, {"block_sizes": [500] * 120}], ids=["no lanes", "lanes"])
def test_eight_ranks_are_balanced_and_barely_padded(blocks):
    lengths = typical(60_000)
    ds = fl.Dataset(Sized(lengths, **blocks)).shuffle(lanes=16)
    shares = [lengths[share] for share in steps(loader(ds, 2**19, accumulate=8))]
    real = np.reshape([share.sum() for share in shares], (-1, 8))
    assert real.sum(axis=1).max() <= 2**19 < 1.1 * real.sum(axis=1).mean()
    assert (real.max(axis=1) / real.mean(axis=1)).max() < 1.05
    assert real.sum() > 0.9 * sum(len(share) * share.max() for share in shares)


def test_a_rank_keeps_to_its_own_lanes():
    ds = fl.Dataset(Sized(typical(32_000), block_sizes=[250] * 128)).shuffle(lanes=16)
    assert len({row // 250 for row in flat(steps(loader(ds, 2**19, rank=0, world_size=4)))}) <= 48


def test_a_step_has_the_same_rows_for_any_ranks_and_accumulation():
    ds = fl.Dataset(Sized(typical(400))).shuffle()
    expected = steps(loader(ds, 32768))
    ranks = [steps(loader(ds, 32768, rank=rank, world_size=2, accumulate=3)) for rank in range(2)]
    assert [flat(flat(rank[at : at + 3] for rank in ranks)) for at in range(0, len(ranks[0]), 3)] == expected


def test_len_is_exact_in_every_epoch_and_steps_can_be_addressed():
    made = loader(fl.Dataset(Sized(typical(4000))).shuffle(), 4096)
    for epoch in range(2):
        promised, batches = len(made), steps(made)
        assert promised == len(batches) > 500
        assert sorted(flat(batches)) == list(range(4000))
        assert made.batch_at(epoch, 400).tolist() == batches[400]
    made.set_epoch(1)
    made.skip(300)
    assert steps(pickle.loads(pickle.dumps(made))) == batches[300:]


def test_changes_of_budget_repeat_and_skip_nothing():
    lengths = typical(5000)
    ds, seen = fl.Dataset(Sized(lengths)).shuffle(), []
    made = fl.Loader(ds, 10, workers=0)
    seen += steps(made, 3)
    for budget, count in [(4096, 140), (9000, 3), (9000, 2), (20000, 0), (5000, 10), (30000, None)]:
        made = loader(ds, budget, state := made.state_dict())
        left, batches = len(made) - state["step"], steps(made, count)
        assert all(lengths[batch].sum() <= budget for batch in batches)
        seen += batches
    assert left == len(batches)
    assert sorted(flat(seen)) == list(range(5000))


def test_endless_data_finishes_each_pass_before_the_next():
    made = loader(fl.Dataset(Sized(typical(50))).shuffle(), 8192, steps_per_epoch=7)
    rows = flat(flat(steps(made) for _ in range(3)))
    assert len(made) == 7
    assert [sorted(rows[at : at + 50]) for at in (0, 50, 100)] == [list(range(50))] * 3


def mixed(**weights):
    firsts = {"a": 0, "b": 10_000, "c": 20_000}
    ds = fl.Dataset(Sized(np.random.default_rng(0).integers(1, 100, 30_000)))
    return fl.mix({name: ds.select(range(firsts[name], firsts[name] + 10_000)) for name in weights}, weights=weights)


def test_new_weights_and_sources_take_over_with_nothing_repeated_or_skipped():
    made, seen = loader(mixed(a=3, b=1), 400), []
    seen += steps(made, 150)
    for weights, count in [({"a": 1, "b": 1, "c": 1}, 5), ({"a": 1, "b": 0, "c": 2}, 256), ({"a": 1, "c": 2}, 10)]:
        made = loader(mixed(**weights), 400, made.state_dict())
        seen += steps(made, count)
    while made.state_dict()["detail"]:
        seen += steps(made, 1)
    for source in range(3):
        rows = sorted(row % 10_000 for row in flat(seen) if row // 10_000 == source)
        assert rows == list(range(len(rows))) != []
    shares = collections.Counter(row // 10_000 for row in flat(steps(made, 131)))
    assert shares[1] == 0
    assert shares[2] / shares[0] == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda: loader(mixed(a=1), 400), "'b' has rows in the steps.*keep it with weight 0"),
        (lambda: fl.Loader(mixed(a=1, b=1), 4), "resume it with a token budget"),
    ],
)
def test_a_resume_that_would_lose_planned_rows_is_refused(changed, message):
    made = loader(mixed(a=1, b=1), 400)
    steps(made, 2)
    with pytest.raises(fl.StateError, match=message):
        changed().load_state_dict(made.state_dict())


def test_a_state_does_not_load_into_other_lengths():
    made = loader(fl.Dataset(Sized([3, 4, 5, 6])), 8)
    steps(made, 1)
    with pytest.raises(fl.StateError, match="lengths have changed"):
        loader(fl.Dataset(Sized([6, 5, 4, 3])), 8, made.state_dict())


def test_a_hundred_million_samples_start_and_resume_without_a_table():
    ds = fl.Dataset(Sized(np.broadcast_to(np.int64(100), 10**8))).shuffle()
    far = fl.Loader(ds, 1000)
    far.skip(90_000)
    tracemalloc.start()
    made = loader(ds, 1000, far.state_dict())
    first, state = steps(made, 200), made.state_dict()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
    assert len(set(flat(first))) == 2000
    assert not set(flat(first)) & set(flat(steps(loader(ds, 1000, state), 5)))


def test_empty_samples_are_kept_and_an_empty_dataset_has_no_steps():
    assert [len(batch) for batch in steps(loader(fl.Dataset(Sized([0] * 20)), 10))] == [10, 10]
    empty = loader(fl.Dataset(Sized([])), 10)
    with pytest.warns(UserWarning, match="yields nothing"):
        assert len(empty) == len(steps(empty)) == 0


def test_a_rank_without_rows_is_warned_or_gets_marked_filler():
    ds = fl.Dataset(Sized([8, 8]))
    with pytest.warns(UserWarning, match="fewer rows than their 2 shares"):
        assert steps(loader(ds, 8, rank=1, world_size=2)) == [[], []]
    padded = loader(ds, 8, rank=1, world_size=2, tail="pad", with_info=True)
    assert [(info.ids.tolist(), info.valid.tolist()) for _, info in padded] == [([0], [False]), ([1], [False])]


def test_list_columns_give_the_lengths_for_padded_batches(tmp_path):
    rows = [[7] * length for length in (5, 1, 5, 1, 2)]
    pq.write_table(pa.table({"input_ids": rows, "labels": rows}), tmp_path / "a.parquet")
    made = loader(fl.read_parquet(tmp_path), 10, collate=fl.pad_collate())
    assert [batch["input_ids"].shape for batch in made] == [(2, 5), (3, 2)]


@pytest.mark.parametrize(
    ("ds", "message"),
    [
        (fl.Dataset(Sized([3, 11, 4])), "sample 1 has 11 tokens, more than global_batch_tokens=10"),
        (fl.Dataset(Sized(np.broadcast_to(np.int64(11), 2**25))), "has 11 tokens, more than"),
        (fl.from_sequence(["abc"]), r"write ds\.measure\("),
        (fl.from_iterable(lambda: iter(range(3))), "needs random access"),
    ],
)
def test_data_that_cannot_keep_to_a_budget_is_refused(ds, message):
    with pytest.raises(fl.ConfigError, match=message):
        steps(loader(ds, 10, workers=1), 1)


def test_a_trainer_that_stops_at_another_epochs_length_is_warned():
    made, lengths = loader(fl.Dataset(Sized(typical(4000))).shuffle(), 4096), {}
    for epoch in range(6):
        made.set_epoch(epoch)
        lengths[epoch] = len(made)
    made.set_epoch(min(lengths, key=lengths.get))
    told = len(made)
    made.set_epoch(max(lengths, key=lengths.get))
    made.skip(told)
    with pytest.warns(UserWarning, match="its last samples are left out"):
        made.set_epoch(made.epoch + 1)


def test_a_small_mixed_source_does_not_crowd_its_copies_into_one_step():
    lengths = np.concatenate([typical(50_000), typical(400, seed=1)])
    ds = fl.Dataset(Sized(lengths))
    parts = {"large": ds.select(slice(50_000)).shuffle(), "small": ds.select(slice(50_000, None)).shuffle()}
    batches = steps(loader(fl.mix(parts, weights={"large": 4, "small": 1}), 2**16), 130)
    rows = flat(batches)
    assert max(collections.Counter(rows).values()) >= 8
    assert sum(len(set(batch)) for batch in batches) > 0.97 * len(rows)
    assert lengths[rows].sum() > 0.85 * sum(len(batch) * lengths[batch].max() for batch in batches)
