import collections
import itertools
import pickle

import numpy as np
import pytest

import feedline as fl
from tests.batching.test_like_samples import MODES, Case, batches_of, ids_of, make, run
from tests.support import Blocks, flat, numbers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
GROUPS = np.array([0] * 21 + [1] * 8 + [2])


def never(sample):
    raise AssertionError("this map must not run")


@pytest.mark.parametrize(
    "values",
    [
        GROUPS.tolist(),
        GROUPS * -(10**12),
        np.array([0.5, 1.5, np.nan])[GROUPS],
        [["en", "de", None][group] for group in GROUPS],
        np.array(["en", "de", "fr"])[GROUPS],
        np.ma.array(GROUPS % 2, mask=GROUPS == 2),
        [(512, 64 * group) for group in GROUPS],
        [[512, 64 * group] for group in GROUPS],
        np.array([[512, 768], [768, 512], [512, 512]])[GROUPS],
        list(np.array([[512, 768], [768, 512], [512, 512]])[GROUPS]),
    ],
)
def test_any_kind_of_value_names_the_same_groups(values):
    data = numbers(30).shuffle()
    expected, state = run(data, 2, batch_size=4, group_by=GROUPS)
    assert run(data, 2, batch_size=4, group_by=values)[0] == expected
    assert len(ids_of(expected + run(data, None, state, batch_size=4, group_by=values)[0])) == 30


def test_a_column_is_found_through_maps_subsets_and_mixes_without_running_the_maps():
    stored = fl.from_arrays(group=[f"g{group}" for group in GROUPS], image=np.arange(30))
    chosen = np.random.default_rng(0).permutation(60)[:45]
    joined = fl.concat([stored.map(never), stored.random_map(never, field="image")]).select(chosen)
    data = fl.mix({"a": joined.shuffle().map(never), "b": stored.repeat(2)}).map(never)
    by_id = np.concatenate([np.tile(GROUPS, 2)[chosen], GROUPS])
    states = []
    for group_by in ("group", by_id):
        (loader := make(data, batch_size=4, group_by=group_by)).skip(5)
        states.append(loader.state_dict())
    assert states[0]["detail"] == states[1]["detail"]


def test_a_column_that_a_map_makes_is_computed_unless_it_is_random():
    stored = fl.from_arrays(n=np.arange(12))
    for data in (stored.map(lambda n: n % 3, field="n", out="kind"), stored.map(lambda row: {"kind": row["n"] % 3})):
        assert [set(batch["kind"]) for batch in fl.Loader(data, 4, group_by="kind", workers=0)] == [{0}, {1}, {2}]
    with pytest.raises(fl.ConfigError, match="may change every pass"):
        fl.Loader(stored.random_map(lambda n, rng: rng.integers(2), field="n"), 4, group_by="n")


@pytest.mark.parametrize(
    ("tail", "shares"),
    [
        ("keep", [(2, 2, 2)] * 4 + [(1, 1, 1), (1, 1, 0), (1, 0, 0)]),
        ("drop", [(2, 2, 2)] * 4),
        ("pad", [(2, 2, 2)] * 7),
    ],
)
def test_tail_applies_to_each_groups_last_step_also_in_a_group_smaller_than_the_ranks(tail, shares):
    steps, _ = run(numbers(30).shuffle(), batch_size=2, world_size=3, group_by=GROUPS, tail=tail)
    assert sorted(tuple(sorted(map(len, step.loaded), reverse=True)) for step in steps) == sorted(shares)
    assert all(len(set(GROUPS[flat(step.loaded)])) == 1 for step in steps)
    sizes = [len(flat(step.batches)) for step in steps if GROUPS[flat(step.loaded)[0]] == 0]
    assert sizes == [6, 6, 6, 3][: 3 if tail == "drop" else 4]


def test_a_rank_without_rows_gets_a_batch_of_its_groups_shape():
    data = numbers(30).shuffle().map(lambda sample: np.zeros(1 + GROUPS[sample]))
    loaders = [fl.Loader(data, 2, group_by=GROUPS, rank=rank, world_size=3, workers=0) for rank in range(3)]
    shapes = [[batch.shape for batch in step] for step in zip(*loaders, strict=True)]
    assert all(len({shape[1] for shape in step}) == 1 for step in shapes) and (0, 3) in flat(shapes)


def test_groups_are_spread_through_the_epoch_and_each_is_short_only_once():
    groups = np.sort(np.concatenate([np.arange(19_000) % 5, 5 + np.arange(1000) % 200]))
    batches = list(fl.Loader(numbers(20_000).shuffle(), 32, group_by=groups, workers=0))
    assert collections.Counter(groups[batch[0]] for batch in batches if len(batch) < 32) == dict.fromkeys(range(205), 1)
    for quarter in np.array_split([min(groups[batch[0]], 5) for batch in batches], 4):
        assert np.abs(np.bincount(quarter) / len(quarter) - np.array([119] * 5 + [200]) / 795).max() < 0.08


def test_a_rank_keeps_mostly_to_its_own_lanes():
    data = fl.Dataset(Blocks([100] * 64)).shuffle(lanes=16)
    rows = flat(fl.Loader(data, 64, group_by=np.arange(6400) % 3, rank=0, world_size=4, workers=0, seed_globals=False))
    assert sum(count for _, count in collections.Counter(row // 100 for row in rows).most_common(20)) > 0.9 * len(rows)


def test_each_pass_of_endless_data_ends_before_the_next_begins():
    steps, state = run(numbers(30).shuffle(), 11, batch_size=4, group_by=GROUPS, steps_per_epoch=50)
    seen = ids_of(steps + run(numbers(30).shuffle().repeat(), 20, state, batch_size=3, group_by=GROUPS)[0])
    assert sorted(seen[:30]) == sorted(seen[30:60]) == list(range(30)) and seen[:30] != seen[30:60]


def test_a_mix_keeps_its_proportions_in_full_steps_and_takes_a_new_source_at_a_resume():
    sources = {name: fl.from_arrays(group=np.arange(500) % 3).shuffle() for name in "bca"}
    before = fl.mix({name: sources[name] for name in "bc"}, weights={"b": 3, "c": 1})
    steps, state = run(before, 50, batch_size=8, group_by="group")
    assert len(seen := ids_of(steps)) == 400 and abs(sum(sample < 500 for sample in seen) - 300) < 12
    after = fl.mix({name: sources[name] for name in "abc"}, weights={"a": 1, "b": 0, "c": 0})
    steps, state = run(after, 2, state, batch_size=4, group_by="group")
    later, _ = run(after, 20, state, batch_size=4, group_by="group")
    rest = [sample - 500 for sample in ids_of(steps + later) if sample >= 500]
    assert len(rest) < 24 and not set(rest) & set(seen) and max(ids_of(later[8:])) < 500


def test_a_mixs_schedule_applies_at_its_rows_and_may_be_edited_at_a_resume():
    def mixed(row):
        sources = {name: fl.from_arrays(group=np.arange(500) % 3) for name in "ab"}
        return fl.mix(sources, weights={"a": 1, "b": 0}, schedule={row: {"a": 0, "b": 1}})

    steps, state = run(mixed(300), 5, batch_size=8, group_by="group")
    for row in (300, 100, 400):
        seen = ids_of(steps + run(mixed(row), 60, state, batch_size=8, group_by="group")[0])
        assert sorted(seen[:row]) == list(range(row)) and min(seen[row:]) == 500


def test_a_changed_group_by_is_refused_inside_a_pass_and_allowed_at_its_start():
    data, other = numbers(30).shuffle(), np.roll(GROUPS, 1)
    _, inside = run(data, 2, batch_size=4, group_by=GROUPS)
    with pytest.raises(fl.StateError, match="group_by puts the samples into other groups"):
        make(data, inside, batch_size=4, group_by=other)
    with pytest.raises(fl.StateError, match="saved with group_by or batch_tokens"):
        make(data, inside, batch_size=4)
    _, end = run(data, batch_size=4, group_by=GROUPS)
    assert len(ids_of(run(data, None, end, batch_size=4)[0])) == 30
    with pytest.raises(fl.ConfigError, match="lies before"):
        make(data, end, batch_size=4, group_by=other).batch_at(0, 1)


def test_a_run_may_take_up_groups_and_then_a_limit_in_the_middle_of_an_epoch():
    data, seen, state = Case("groups", 1).stored.shuffle(), [], None
    for count, options in [
        (3, {"batch_size": 7}),
        (3, {"batch_size": 5, "group_by": "group", "tail": "drop"}),
        (3, {"batch_tokens": 80, "group_by": "group"}),
        (None, {"batch_size": 4, "group_by": "group"}),
    ]:
        steps, state = run(data, count, state, **options)
        seen += ids_of(steps)
    assert sorted(seen) == list(range(150))


@pytest.mark.parametrize("options", [{"batch_size": 4, "group_by": GROUPS}, {"global_batch_tokens": 4}])
def test_a_trainers_phantom_epoch_loses_no_rows(options):
    data, options = numbers(30).measure([1] * 30).shuffle(), options | {"steps_per_epoch": 2}
    _, state = run(data, **options)
    (loader := make(data, state, **options)).sampler.set_epoch(2)
    assert next(iter(loader))[1].ids.tolist() == run(data, 1, state, **options)[0][0].loaded[0]


@pytest.mark.heavy
@pytest.mark.parametrize(("mode", "tail"), list(zip(MODES, itertools.cycle(["pad", "keep", "drop"]))))
def test_check_loader_passes(mode, tail):
    case = Case(mode, 3, 40)
    options = {"batch_size": 6} if mode == "groups" else {"batch_tokens": 50, "count_padding": "padded" in mode}
    options |= {"group_by": "group" if "groups" in mode else None, "tail": tail, "with_info": True}
    fl.testing.check_loader(lambda **topology: fl.Loader(case.stored.shuffle(), **options, **topology))


def test_a_bad_file_keeps_the_shape_in_worker_processes_and_rows_can_be_located():
    def decode(sample):
        return np.full(1 + GROUPS[sample], 1 // int(sample not in (20, 28)) * sample)

    options = {"group_by": GROUPS, "on_error": "replace", "with_info": True, "workers": 1, "backend": "process"}
    data = numbers(30).shuffle().map(decode)
    with pickle.loads(pickle.dumps(fl.Loader(data, 4, **options))) as loader:
        for batch, info in loader:
            assert batch.shape[1] == 1 + GROUPS[info.ids[0]]
            assert [place.row for [place] in loader.locate(info)] == batch[:, 0].tolist()
        assert sorted(error.id for error in loader.errors) == [20, 28]


def test_a_bad_sample_that_is_alone_in_its_group_is_an_error():
    data = numbers(30).map(lambda sample: 1 // (29 - sample))
    with pytest.raises(fl.SampleError, match=r"sample 29 .* no other sample can take its place"):
        list(make(data, batch_size=4, group_by=GROUPS, on_error="replace"))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (numbers(30).repeat(2), {"group_by": [0] * 60}, "60 values for 30 samples"),
        (numbers(30), {"group_by": len}, "a column's name, or a list or array"),
        (fl.zip(a=numbers(3).random_map(lambda _, rng: rng.random())), {"group_by": "a"}, "may change every pass"),
        (fl.from_arrays(a=[1]).random_map(lambda *_: {"b": 1}).map(dict), {"group_by": "b"}, "may change every pass"),
        (numbers(2), {"group_by": [{1}, {2}]}, "a group is a number"),
        (fl.from_arrays(a=[1]).map(dict), {"group_by": "b"}, r"group_by='b'.*no field 'b'; it has \['a'\]"),
        (fl.from_iterable(lambda: iter(range(3))), {"group_by": "a"}, "which a stream cannot tell"),
        (numbers(30), {"group_by": GROUPS, "batch_size": None, "global_batch_tokens": 9}, "use batch_tokens"),
        (numbers(30), {"group_by": GROUPS, "batch_size": 22, "tail": "drop"}, "no group has the 22 rows"),
        (numbers(30).repeat(), {"group_by": GROUPS, "batch_size": 22, "tail": "drop"}, "no group has the 22 rows"),
    ],
)
def test_what_cannot_work_is_refused(data, options, message):
    with pytest.raises(fl.ConfigError, match=message):
        next(iter(make(data, **{"batch_size": 4} | options)))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"tail": "drop"}, r"leaves out 1 whole group\(s\), of 1 samples"), ({}, "some batches will have zero rows")],
)
def test_small_groups_get_a_warning(options, message):
    with pytest.warns(UserWarning, match=message):
        len(make(numbers(30), batch_size=2, world_size=2, group_by=GROUPS, **options))


def test_pandas_missing_strings_make_one_group():
    values = pytest.importorskip("pandas").Series(["en", None] * 2, dtype="string")
    assert batches_of(run(numbers(4), batch_size=4, group_by=values)[0]) == [[0, 2], [1, 3]]


def test_values_that_are_nearly_all_distinct_get_a_warning():
    with pytest.warns(UserWarning, match="100 groups that do not fill one step, with 1.0 samples"):
        len(make(numbers(100), batch_size=8, group_by=np.linspace(0, 1, 100)))


def test_values_made_from_a_column_of_the_shuffled_dataset_get_a_warning():
    stored = fl.from_arrays(group=GROUPS)
    data = stored.shuffle()
    with pytest.warns(UserWarning, match="pass the column's name") as caught:
        values = data.column("group") // 2
        fl.Loader(data.map(dict).repeat(), 4, group_by=values)
        fl.Loader(fl.mix({"only": data}), 4, group_by=values)
        stored.measure(values)
        fl.Loader(data, 4, group_by="group")
        fl.Loader(data, 4, group_by=stored.column("group"))
    assert [warning.filename for warning in caught] == [__file__] * 3


def test_a_map_that_splits_a_group_gets_a_warning_and_one_that_renames_it_none(recwarn):
    data = fl.from_arrays(group=GROUPS, row=np.arange(30))
    list(make(data.map(lambda sample: {"group": "abc"[sample["group"]]}), batch_size=4, group_by="group"))
    assert not recwarn
    with pytest.warns(UserWarning, match=r"one group the values 0 and 1.*map\(fn, out='group'\)"):
        list(make(data.map(lambda sample: {"group": sample["row"] % 2}), batch_size=4, group_by="group"))
