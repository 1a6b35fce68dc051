import collections
import dataclasses
import random

import numpy as np
import pytest

import feedline as fl
from tests.support import loader, take

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Box:
    corner: Pair
    name: str

    def __post_init__(self):
        assert isinstance(self.name, str)


def collated(samples, **options):
    [batch] = loader(samples, len(samples), **options)
    return batch


def test_structure_is_kept_numbers_are_stacked_and_the_rest_is_listed():
    batch = collated([(Box(Pair(i, 0.5), "n"), {"on": True, "raw": b"x", "list": [i], "none": None}) for i in (1, 2)])
    box, rest = batch
    assert type(batch) is tuple and type(box.corner) is Pair and box.name == ["n", "n"]
    assert (box.corner.x.dtype, box.corner.y.dtype, rest.pop("on").dtype) == (np.int64, np.float64, bool)
    assert rest == {"raw": [b"x", b"x"], "list": [[1], [2]], "none": [None, None]}


def test_large_whole_numbers_are_never_rounded_to_floats():
    large = 2**53 + 1
    both = fl.concat([fl.from_arrays(a=np.array([large])), fl.from_arrays(a=np.array([0.5]))])
    assert int(both.column("a")[0]) == int(fl.from_arrays(a=[large, 0.5])[0]["a"]) == large
    vectors = [np.array([large]), np.array([0.5])]
    assert int(collated(vectors)[0][0]) == large
    with pytest.raises(fl.SampleError, match="give it one type"):
        collated(vectors, collate=fl.pad_collate())


def test_metadata_whose_fields_differ_is_listed():
    records = [{"exif": {}}, {"exif": {"Make": "x"}}]
    assert collated([{"json": record} for record in records]) == {"json": {"exif": [{}, {"Make": "x"}]}}


@pytest.mark.parametrize(
    "values", [[1, None], [2**63, -1], [2**70, 1], [2**53 + 1, 0.5], [np.int64(2**53 + 1), np.float64(1)], [1, "a"]]
)
def test_values_that_no_array_holds_exactly_are_listed(values):
    assert collated(values) == values


@pytest.mark.parametrize("size", [3, 20_000])
def test_arrays_stack_whatever_the_order_of_their_fields(size):
    one, two = np.full(size, 1, np.float32), np.full(size, 2, np.float32)
    batch = collated([{"a": one, "b": two}, {"b": one, "a": two}, {"a": one, "b": one.astype(np.float64)}])
    assert (batch["a"][:, -1].tolist(), batch["b"][:, -1].tolist()) == ([1, 2, 1], [2, 1, 1])
    assert (batch["a"].dtype, batch["b"].dtype) == (np.float32, np.float64)


@pytest.mark.parametrize("size", [3, 20_000])
def test_tensors_stack(size):
    torch = pytest.importorskip("torch")
    samples = [(torch.rand(size, 2).T, torch.ones(size, dtype=torch.bfloat16)) for _ in range(3)]
    for got, rows in zip(collated(samples, output="torch"), zip(*samples, strict=True), strict=True):
        assert torch.equal(got, torch.stack(rows))


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{"x": np.zeros(2)}, {"x": np.zeros(3)}], r"sample 1 .*\['x'\] the shape \(3,\).*\(2,\).*pad_collate"),
        ([np.zeros(20_000), np.zeros(20_001)], "pad_collate"),
        ([{"y": 1}, {"x": 1}, {"x": 1}], r"sample 0 .* fields \('y',\), where others in its batch have \('x',\)"),
    ],
)
def test_samples_that_do_not_stack_get_the_remedy(samples, message):
    with pytest.raises(fl.SampleError, match=message):
        collated(samples)


def test_a_collate_function_gets_seeded_globals_and_the_trainer_keeps_its_own():
    def mixup(samples):
        return len(samples), random.random(), np.random.rand()

    random.seed(1)
    np.random.seed(1)
    first, second = (take(loader(range(8), 4, collate=mixup), 4) for _ in range(2))
    assert first == second and len(set(first)) == 4 and first[0][0] == 4
    assert (random.random(), np.random.rand()) == (random.Random(1).random(), np.random.RandomState(1).rand())


def test_pad_collate_pads_ragged_fields_and_stacks_the_others():
    samples = [
        {"ids": np.array([5] * n, np.uint16), "labels": np.array([5] * n, np.uint16), "place": [0.5] * 7, "n": n}
        for n in (1, 3)
    ]
    batch = collated(samples, collate=fl.pad_collate(multiple_of=4, mask="mask"))
    assert (batch["ids"].tolist(), batch["ids"].dtype) == ([[5, 0, 0, 0], [5, 5, 5, 0]], np.uint16)
    assert batch["labels"].tolist() == [[5, -100, -100, -100], [5, 5, 5, -100]]
    assert batch["mask"].tolist() == [[True, False, False, False], [True, True, True, False]]
    assert (batch["place"].shape, batch["n"].tolist()) == ((2, 7), [1, 3])


def test_pad_collate_pads_equal_rows_to_a_fixed_length_on_the_left():
    samples = [{"ids": [1, 2], "image": np.zeros((3, 2, 2))}] * 2
    batch = collated(samples, collate=fl.pad_collate(length=4, values={"ids": 9}, side="left"))
    assert (batch["ids"].tolist(), batch["image"].shape) == ([[9, 9, 1, 2]] * 2, (2, 3, 2, 2))
    assert collated([[1], []], collate=fl.pad_collate(values=-1)).tolist() == [[1], [-1]]


def test_pad_collate_never_truncates():
    with pytest.raises(fl.SampleError, match="'ids' has length 3, past length=2"):
        collated([{"ids": [1, 2, 3]}], collate=fl.pad_collate(length=2))


def test_a_filler_for_a_misspelt_field_is_refused():
    with pytest.raises(fl.ConfigError, match=r"'input_id', but the fields are \['input_ids'\]"):
        collated([{"input_ids": [1]}, {"input_ids": []}], collate=fl.pad_collate(values={"input_id": 9}))


def test_large_arrays_and_tensors_stack_together_whatever_their_place():
    torch = pytest.importorskip("torch")
    large = np.ones((100, 100), np.float32)
    rows = [{"a": large, "b": large * 2}, {"b": torch.from_numpy(large * 3), "a": large * 4}]
    [batch] = loader(fl.from_sequence(rows), 2)
    assert {name: field[:, 0, 0].tolist() for name, field in batch.items()} == {"a": [1, 4], "b": [2, 3]}
