import collections
import dataclasses
import random

import numpy as np
import pytest

import feedline as fl
from tests.support import Blocks, check, epoch, flat, loader, numbers, take

Pair = collections.namedtuple("Pair", "x y")


def draw(_, rng):
    return int(rng.integers(2**62))


class AddKey:
    def apply(self, samples, keys):
        return [(sample, int(key) % 1000) for sample, key in zip(samples, keys, strict=True)]


RECIPES = {
    "sequence": lambda: numbers(14),
    "arrays": lambda: fl.from_arrays(x=np.arange(28.0).reshape(14, 2), name=list("abcdefghijklmn")).shuffle(),
    "source": lambda: fl.Dataset(Blocks([5, 9])).shuffle(),
    "order": lambda: numbers(5).order(lambda _, rng: rng.integers(5, size=14)).random_map(draw),
    "repeat": lambda: numbers(5).shuffle().repeat(2.6).random_map(draw),
    "repeat, shuffle": lambda: numbers(5).random_map(draw).repeat(3).shuffle(),
    "endless": lambda: numbers(5).shuffle().repeat().random_map(draw),
    "select": lambda: numbers(30).select([7, 3, 3, 29, 0, 11, 12]).shuffle(),
    "split": lambda: numbers(30).split({"a": 0.5, "b": 0.5})["b"].shuffle(),
    "transform": lambda: numbers(14).shuffle().map(AddKey()),
    "concat": lambda: fl.concat([numbers(4).shuffle(), numbers(0), numbers(3).random_map(draw).repeat(2)]),
    "zip": lambda: fl.zip(a=numbers(9).random_map(draw), b=fl.from_arrays(x=np.arange(9))).shuffle(),
    "mix": lambda: fl.mix({"a": numbers(4).shuffle(), "b": numbers(9).random_map(draw)}, weights={"a": 1, "b": 2}),
}


@pytest.mark.parametrize("name", RECIPES)
def test_every_operation_keeps_the_guarantees(name):
    check(RECIPES[name](), backend="thread")


def test_indexing_gives_the_first_pass_with_seed_zero():
    data = numbers(10).shuffle().random_map(draw).map(lambda value: value + random.getrandbits(8))
    assert [data[index] for index in range(10)] == list(data) == flat(epoch(loader(data, 4)))
    assert data[-1] == data[9]
    with pytest.raises(IndexError):
        data[10]


def test_a_fractional_repeat_gives_each_sample_the_floor_or_one_more_in_every_epoch():
    source = loader(numbers(10).shuffle().repeat(1.3), 5)
    for _ in range(5):
        assert sorted(collections.Counter(flat(epoch(source))).values()) == [1] * 7 + [2] * 3


def test_an_endless_repeat_runs_through_the_epochs_of_the_finite_data():
    data = numbers(8).shuffle().random_map(draw)
    assert take(loader(data.repeat(), 4), 6) == take(loader(data, 4), 6)


def test_random_draws_differ_by_sample_copy_stage_branch_and_epoch():
    one = numbers(3).random_map(draw)
    twice = fl.zip(a=one, b=one).random_map(draw, field="a", out="c")
    source = loader(fl.concat([twice.repeat(2), twice]), 9)
    values = [value for batch in take(source, 2) for name in "abc" for value in batch[name].tolist()]
    assert len(set(values)) == len(values) == 54


def test_a_plain_map_leaves_later_random_draws_as_they_were():
    assert list(numbers(5).map(abs).random_map(draw)) == list(numbers(5).random_map(draw))


def test_order_sees_the_pass_number_and_must_give_equally_many_ids():
    source = loader(numbers(9).order(lambda number, _: [number] * (2 if number < 2 else 3)), 2, workers=1)
    assert take(source, 2) == [[0, 0], [1, 1]]
    with pytest.raises(fl.ConfigError, match="pass 2 number 3, against 2"):
        take(source, 1)


@pytest.mark.parametrize(
    ("which", "expected"),
    [
        (slice(None, None, -4), [9, 5, 1]),
        (range(2, 8, 3), [2, 5]),
        ([4, 4, 0], [4, 4, 0]),
        (np.arange(10) % 4 == 0, [0, 4, 8]),
        ((index for index in (3, 1)), [3, 1]),
        ([], []),
    ],
)
def test_select_takes_ids_slices_and_masks(which, expected):
    assert list(numbers(10).select(which)) == expected


@pytest.mark.parametrize("count", [101, 10**12])
def test_split_gives_disjoint_parts_of_exact_size(count):
    parts = numbers(count).split({"train": 0.9, "val": 0.1}, seed=3)
    assert [len(part) for part in parts.values()] == [round(count * 0.9), count - round(count * 0.9)]
    heads = [set(part.select(slice(100))) for part in parts.values()]
    assert not heads[0] & heads[1]
    assert heads[1] != set(numbers(count).split({"train": 0.9, "val": 0.1})["val"].select(slice(100)))


@dataclasses.dataclass(frozen=True)
class Point:
    x: int
    y: int


@pytest.mark.parametrize(
    ("sample", "field", "expected"),
    [
        ({"x": 1, "y": 2}, "y", {"x": 1, "y": -2}),
        ((1, 2), 0, (-1, 2)),
        ([1, 2], -1, [1, -2]),
        (Pair(1, 2), "x", Pair(-1, 2)),
        (Point(1, 2), "y", Point(1, -2)),
    ],
)
def test_map_changes_one_field_of_any_structure(sample, field, expected):
    assert fl.from_sequence([sample]).map(lambda value: -value, field=field)[0] == expected


def test_changing_a_sample_in_place_leaves_the_stored_one_alone():
    def spoil(sample):
        sample["x"] += 1
        sample["list"].append(0)
        return sample

    stored = [{"x": np.zeros(2), "list": [1]}]
    arrays = {"x": np.zeros((1, 2)), "list": [["a"]]}
    for data in (fl.from_sequence(stored), fl.from_arrays(**arrays)):
        assert [batch["x"].sum() for batch in take(loader(data.map(spoil), 1), 3)] == [2, 2, 2]
    assert stored[0]["list"] == [1] and arrays["list"] == [["a"]]


def test_column_runs_no_transform_of_another_field():
    data = fl.from_arrays(x=np.arange(5000), label=np.arange(5000) % 3).map(lambda _: 1 / 0, field="x")
    assert np.array_equal(data.select(slice(1, None)).column("label"), np.arange(1, 5000) % 3)
    assert fl.from_sequence([{"a": "x"}, {"a": "y"}]).map(str.upper, field="a", out="b").column("b") == ["X", "Y"]


def test_a_torch_module_is_called_though_it_has_an_apply_method():
    torch = pytest.importorskip("torch")
    assert fl.from_sequence(torch.tensor([[-1.0, 2.0]])).map(torch.nn.ReLU())[0].tolist() == [0, 2]


def test_getitems_serves_only_when_globals_are_not_seeded():
    class Items:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return "one"

        def __getitems__(self, indices):
            return ["many"] * len(indices)

    assert list(loader(Items(), 2)) == [["one", "one"]]
    assert list(loader(Items(), 2, seed_globals=False)) == [["many", "many"]]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda ds: ds.shuffle().select([0]), r"ds.select\(...\).shuffle\(\)"),
        (lambda ds: ds.shuffle().split({"a": 1}), r"ds.split\(...\).shuffle\(\)"),
        (lambda ds: ds.repeat().shuffle(), r"ds.shuffle\(...\).repeat\(\)"),
        (lambda ds: ds.shuffle().order(lambda *_: [0]), r"ds.order\(fn\)"),
        (lambda ds: ds.select([6]), "include 6, but the dataset's ids are 0 to 5"),
        (lambda ds: ds.select([0.5]), "whole numbers"),
        (lambda ds: ds.split({"a": 0.5, "b": 0.4}), "add up to 0.9"),
        (lambda ds: ds.repeat(-1), "not negative"),
        (lambda ds: ds.select([]).repeat(), "empty"),
        (lambda ds: ds.map(3), "neither a function nor a Transform"),
        (lambda ds: ds.column("x"), "has no fields"),
        (lambda ds: fl.zip(a=ds, b=ds.select([0])), "'a': 6, 'b': 1"),
        (lambda ds: fl.zip(a=ds.shuffle(), b=ds.shuffle()), r"fl.zip\(a=a, b=b\).shuffle\(\)"),
        (lambda ds: fl.concat([ds, ds.repeat()]), "endless"),
        (lambda ds: fl.from_arrays(x=[1, 2], y=[1]), "equal length"),
        (lambda ds: fl.from_arrays(x=[1]).column("y"), r"it has \['x'\]"),
        (lambda ds: fl.from_sequence("data/train"), "read_images"),
        (lambda ds: fl.from_sequence(iter(ds)), "from_iterable"),
        (lambda ds: fl.Dataset([1]), "from_sequence"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_with_the_remedy(attempt, message):
    with pytest.raises(fl.ConfigError, match=message):
        attempt(numbers(6))


def test_arrays_keep_their_masks_and_their_large_integers():
    [batch] = loader(fl.from_arrays(masked=np.ma.array([1, 2], mask=[False, True]), large=[-1, 2**63 + 1]), 2)
    assert (batch["masked"].tolist(), batch["large"]) == ([1, None], [-1, 2**63 + 1])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: numbers(5).select(slice(0, 2.5)), "select cannot take"),
        (lambda: numbers(5).select([[1], [1, 2]]), "flat sequence"),
        (lambda: numbers(5).map(abs, field=["a", "b"]), "must name one field"),
        (lambda: fl.concat({"a": numbers(5)}), "a list of datasets"),
        (lambda: fl.concat([numbers(2**62)] * 2), "ids end at"),
        (lambda: fl.from_arrays(tokens=[[1], None]).pack(2), "measure"),
    ],
)
def test_an_argument_of_the_wrong_form_is_refused(attempt, message):
    with pytest.raises(fl.ConfigError, match=message):
        attempt()
