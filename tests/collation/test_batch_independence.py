"""A row's collated value and type are the same whichever rows share its batch, padding aside."""

import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from tests.support import heavy_after, loader

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "error:.*depends on which rows share a batch:UserWarning"
)

SCALARS = {
    "int": lambda rng: rng.randrange(100),
    "huge": lambda rng: rng.choice([3, 2**53 + 1]),
    "float": lambda rng: rng.randrange(8) / 4,
    "bool": lambda rng: rng.random() < 0.5,
    "text": lambda rng: rng.choice(["a", "bc"]),
}


def maker(rng, kind):
    """Makes the values of one column of one shard, whose writer chose its own type."""
    if kind == "scalar":
        make = SCALARS[rng.choice([*SCALARS, "int", "int"])]
    elif kind == "record":
        fields = {name: maker(rng, "scalar") for name in rng.choice(["xy", "xy", "xz"])}
        make = lambda rng: {name: part(rng) for name, part in fields.items()}  # noqa: E731
    else:
        item = SCALARS[rng.choice({"numbers": ["int", "float"], "words": ["text"]}[kind])]
        make = lambda rng: [item(rng) for _ in range(rng.choice([0, 2, 2, 3]))]  # noqa: E731
    gaps = rng.choice([0, 0, 0.3])
    return lambda rng: None if rng.random() < gaps else make(rng)


def write_shard(rng, path, kinds, first):
    makers = {name: maker(rng, kind) for name, kind in kinds.items()}
    count = rng.randrange(2, 7)
    rows = [{"id": first + row} | {name: make(rng) for name, make in makers.items()} for row in range(count)]
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=2)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return count


def random_dataset(rng, folder, kinds):
    parts, count, raw = [], 0, rng.random() < 0.3
    for part in range(rng.randrange(1, 4)):
        suffix, read = rng.choice([("jsonl", fl.read_jsonl), ("parquet", fl.read_parquet)])
        paths = [folder / f"{part}-{shard}.{suffix}" for shard in range(rng.randrange(1, 3))]
        for path in paths:
            count += write_shard(rng, path, kinds, count)
        parts.append(read(paths, raw=raw))
    data = fl.concat(parts)
    return data.map(int, field="id") if rng.random() < 0.5 else data


def exactly(value):
    if isinstance(value, dict):
        return {name: exactly(part) for name, part in value.items()}
    if isinstance(value, list):
        return list(map(exactly, value))
    return type(value).__name__, str(getattr(value, "dtype", "")), repr(np.asarray(value).tolist())


def row_of(batch, row):
    if isinstance(batch, dict):
        return {name: row_of(column, row) for name, column in batch.items()}
    return type(batch).__name__, exactly(batch[row])


def rows_by_id(data, size, **options):
    found = {}
    with loader(data.shuffle(), size, seed=size, **options) as source:
        for batch in source:
            found |= {int(sample): row_of(batch, row) for row, sample in enumerate(batch["id"])}
    return found


@pytest.mark.parametrize("seed", heavy_after(20, range(60)))
def test_a_row_is_collated_alike_in_any_batch(tmp_path, seed):
    rng = random.Random(seed)
    kinds = {"a": "scalar", "b": "scalar", "record": "record", "words": "words"}
    options = {}
    if seed % 2:
        kinds["numbers"] = "numbers"
        # One width for all, so that the padding can be compared too.
        options["collate"] = fl.pad_collate(length=4, fields=rng.choice([None, ["numbers"]]))
    data = random_dataset(rng, tmp_path, kinds)
    alone = rows_by_id(data, 1, **options)
    assert sorted(alone) == list(range(len(data)))
    for size, more in (2, {}), (3, {"workers": 2, "backend": "thread"}), (5, {"on_error": "replace"}), (64, {}):
        assert rows_by_id(data, size, **options, **more) == alone


@pytest.mark.parametrize("prefetch", [None, 1])
def test_nullable_integers_past_float_precision_stay_a_list_after_concat(tmp_path, prefetch):
    values = [1, 2, 3, 4, 5, 2**53 + 1, None, 6]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"id": value}) + "\n" for value in values))
    data = fl.concat([fl.read_jsonl(tmp_path / "a.jsonl")] * 40)
    with fl.Loader(data, 2, prefetch=prefetch) as source:
        batches = [batch["id"] for batch in source]
    assert set(map(type, batches)) == {list}
    assert [value for batch in batches for value in batch] == values * 40


def test_joined_arrays_take_the_wider_type_in_every_batch():
    data = fl.concat([fl.from_arrays(x=np.ones(2, dtype)) for dtype in (np.uint8, np.int32)])
    assert [batch["x"].dtype for batch in loader(data, 2)] == [np.int32] * 2


@pytest.mark.parametrize("raw", [False, True])
def test_a_column_that_no_array_holds_is_a_list_of_its_values_as_written(tmp_path, raw):
    (tmp_path / "a.jsonl").write_text('{"id": "p-1"}\n{"id": 2, "k": true}\n{"id": 3, "k": "x"}\n')
    data = fl.read_jsonl(tmp_path, raw=raw)
    assert exactly([data.column("id"), data.column("k")]) == exactly([["p-1", 2, 3], [None, True, "x"]])
