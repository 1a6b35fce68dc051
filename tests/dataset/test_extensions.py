"""Sources and transforms that users write."""

import dataclasses
import os
import random
import re
import threading
import types
from pathlib import Path
from typing import Protocol

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from tests.support import check, loader, numbers

DOCS = Path(__file__).parents[2] / "docs" / "extending.md"
BACKENDS = pytest.mark.parametrize(
    "options",
    [{"workers": 0}, {"workers": 2, "backend": "thread"}, {"workers": 2, "backend": "process"}],
    ids=["inline", "thread", "process"],
)


class Table(fl.Source):
    releases_gil = True

    def __init__(self, count=12, width=3):
        self.x = np.arange(count * width, dtype=np.float32).reshape(count, width)
        self.names = [f"row {i}" for i in range(count)]

    def __len__(self):
        return len(self.x)

    def read(self, ids):
        return fl.Columns({"x": self.x[ids], "name": [self.names[i] for i in ids]})


class Keys:
    def apply(self, samples, keys):
        return [int(key) >> 1 for key in keys]


class Same(fl.Transform):
    def apply(self, samples, keys):
        return samples


@BACKENDS
def test_columns_give_the_batches_of_from_arrays(options):
    table = Table()
    own, built_in = fl.Dataset(table), fl.from_arrays(x=table.x, name=table.names)
    with fl.Loader(own.shuffle(), 5, **options) as ours:
        for got, expected in zip(ours, loader(built_in.shuffle(), 5), strict=True):
            np.testing.assert_array_equal(got["x"], expected["x"], strict=True)
            assert got["name"] == expected["name"]


def test_columns_keep_the_guarantees_through_operations():
    data = fl.concat([fl.Dataset(Table()), fl.Dataset(Table(5))]).select(slice(1, None))
    check(data.shuffle().random_map(lambda x, rng: x + rng.normal(), field="x"))


def test_columns_are_a_sequence_of_dicts():
    rows = fl.Columns({"n": np.arange(3), "word": ("a", "b", "c")})
    assert (len(rows), rows[-1], list(rows[:1])) == (3, {"n": 2, "word": "c"}, [{"n": 0, "word": "a"}])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": [1, 2], "b": np.zeros(3)}, "equally many rows.*'a': 2, 'b': 3"),
        ({"a": "text"}, "field 'a'.*array or a list"),
        ({"a": np.float32(1)}, "field 'a'.*array or a list"),
        ([{"a": 1}], "takes a dict"),
    ],
)
def test_columns_that_are_no_table_are_refused(columns, message):
    with pytest.raises(fl.ConfigError, match=message):
        fl.Columns(columns)


class Reuses(Table):
    """Each way to return memory that the source can still reach."""

    def __init__(self, how):
        super().__init__(width=5000)
        self.how, self.buffer, self.kept = how, None, None

    def read(self, ids):
        if self.how == "slice":
            return fl.Columns({"x": self.x[ids[0] : ids[-1] + 1]})
        if self.buffer is None:
            self.buffer = (self.allocate if "allocated" in self.how else np.empty)((4, 5000), np.float32)
        if self.how == "columns":
            self.kept = self.kept or fl.Columns({"x": self.x[ids]})
            for row, index in zip(self.kept, ids, strict=True):
                row["x"][:] = self.x[index]
            return self.kept
        self.buffer[:] = self.x[ids]
        return fl.Columns({"x": self.buffer[: len(ids)] if "view" in self.how else self.buffer})


@pytest.mark.parametrize("how", ["slice", "buffer", "view", "allocated", "view of allocated", "columns"])
@pytest.mark.parametrize("backend", ["thread", "process"])
def test_a_batch_shares_no_memory_with_its_source(how, backend):
    source = Reuses(how)
    expected = source.x.copy()
    with fl.Loader(fl.Dataset(source), 4, workers=1, prefetch=3, backend=backend) as batches:
        for _ in range(2):
            kept = [batch["x"] for batch in batches]
            np.testing.assert_array_equal(np.concatenate(kept), expected)
            for array in kept:
                array[:] = -1


@pytest.mark.parametrize("make", [np.empty, fl.Source.allocate], ids=["fresh", "allocated"])
def test_an_array_that_nothing_else_holds_is_not_copied(make):
    addresses = []

    def filled(count):
        rows = make((count, 10_000), np.float32)
        rows[:] = 1
        addresses.append(rows.ctypes.data)
        return rows

    class Fresh(Table):
        def read(self, ids):
            return fl.Columns({"x": filled(len(ids)).reshape(-1, 100, 100), "n": ids})

    class Fill(fl.Transform):
        def apply(self, samples, keys):
            return filled(len(samples))

    [batch] = loader(fl.Dataset(Fresh()).map(Fill(), field="n"), 12)
    assert [batch["x"].ctypes.data, batch["n"].ctypes.data] == addresses


@pytest.mark.parametrize("cut", [np.s_[:, ::-1], np.s_[:, 1:3], np.s_[:4]], ids=["flipped", "cropped", "few rows"])
def test_a_view_becomes_a_dense_array_that_pins_nothing(cut):
    class View(fl.Transform):
        def apply(self, samples, keys):
            return np.ones((4 if isinstance(cut, tuple) else 400, 6))[cut]

    [batch] = loader(numbers(4).map(View()), 4)
    assert batch.flags.c_contiguous and (batch.base is None or batch.base.nbytes == batch.nbytes)


@pytest.mark.parametrize("as_objects", [False, True])
def test_rows_of_a_ragged_column_can_be_changed_in_place(as_objects):
    rows = np.array([np.zeros(1), np.zeros(2)], object)

    class Ragged(Table):
        def read(self, ids):
            return fl.Columns({"x": rows[ids] if as_objects else [rows[i] for i in ids]})

    data = fl.Dataset(Ragged(2)).map(lambda x: x.__iadd__(1), field="x")
    assert [data[1]["x"].tolist() for _ in range(2)] == [[1, 1]] * 2


def test_a_dict_of_arrays_is_pointed_to_columns():
    class Plain(Table):
        def read(self, ids):
            return {"x": self.x[ids]}

    with pytest.raises(fl.SampleError, match=r"wrap a dict of columns in fl\.Columns"):
        list(loader(fl.Dataset(Plain()), 4))


def test_one_array_in_two_fields_becomes_two():
    class Twice(Table):
        def read(self, ids):
            return fl.Columns(dict.fromkeys("ab", self.x[ids]))

    [batch] = loader(fl.Dataset(Twice()), 12)
    assert not np.shares_memory(batch["a"], batch["b"])


@BACKENDS
def test_a_transform_returns_columns_in_the_batchs_buffer(options):
    class Squares(fl.Transform):
        def apply(self, samples, keys):
            out = self.allocate((len(samples), 10_000), np.int64)
            out[:] = np.square(samples)[:, None]
            return fl.Columns({"n": samples, "square": out})

    with fl.Loader(numbers(40).map(Squares()), 4, **options) as batches:
        kept = list(batches)
    assert [batch["square"][:, -1].tolist() for batch in kept] == [(batch["n"] ** 2).tolist() for batch in kept]
    assert np.concatenate([batch["n"] for batch in kept]).tolist() == list(range(40))


class Pid:
    def __init__(self, releases_gil):
        self.releases_gil = releases_gil

    def __len__(self):
        return 4

    def read(self, ids):
        return [os.getpid()] * len(ids)

    def apply(self, samples, keys):
        return self.read(keys)


@pytest.mark.parametrize("releases_gil", [True, False])
@pytest.mark.parametrize("build", [fl.Dataset, numbers(4).map], ids=["source", "transform"])
def test_releases_gil_chooses_threads(build, releases_gil):
    with fl.Loader(build(Pid(releases_gil)), 4, workers=1) as batches:
        assert (next(iter(batches))[0] == os.getpid()) == releases_gil


def test_releases_gil_changes_no_draw_of_a_later_stage():
    class Quick(Same):
        releases_gil = True

    first, second = (list(numbers(5).map(kind()).map(lambda _: random.random())) for kind in (Same, Quick))
    assert first == second


def test_a_source_reads_only_the_fields_wanted():
    asked = []

    class Wide(Table):
        def read(self, ids, wanted=None):
            asked.append(names := [name for name in ("a", "b") if wanted is None or name in wanted])
            return fl.Columns({name: ids * (1 if name == "a" else 2) for name in names})

    data = fl.Dataset(Wide(3))
    assert (data.column("b").tolist(), data[1], asked) == ([0, 2, 4], {"a": 1, "b": 2}, [["b"], ["a", "b"]])
    with pytest.raises(fl.ConfigError, match=r"no field 'c'; it has \['a', 'b'\]"):
        data.column("c")


@BACKENDS
def test_describe_names_the_sample_that_fails(options):
    class Described(Table):
        def describe(self, id):
            return f"shelf {id // 4}"

    data = fl.Dataset(Described()).map(lambda name: 1 / (name != "row 9"), field="name")
    with fl.Loader(data, 4, **options) as batches, pytest.raises(fl.SampleError, match=r"sample 9 \(shelf 2\)"):
        list(batches)


def test_read_ahead_hears_of_each_sample_before_it_is_read():
    heard, late, threads = set(), [], set()

    class Slow(Table):
        def read_ahead(self, ids):
            heard.update(ids.tolist())
            threads.add(threading.current_thread())

        def read(self, ids):
            late.extend(set(ids.tolist()) - heard)
            return super().read(ids)

    with fl.Loader(fl.Dataset(Slow(2000)).select(slice(1000, None)).shuffle(), 10) as batches:
        list(batches)
    assert (late, heard, threads) == ([], set(range(1000, 2000)), {threading.current_thread()})


def test_hints_that_fail_hide_nothing():
    class Clumsy(Table):
        def read_ahead(self, ids):
            raise KeyError("no cache")

        def describe(self, id):
            raise KeyError("no name")

    data = fl.Dataset(Clumsy()).map(lambda name: 1 / (name != "row 9"), field="name")
    with (
        pytest.warns(UserWarning, match="Clumsy.read_ahead failed.*no cache"),
        pytest.raises(fl.SampleError, match=r"sample 9 failed.*ZeroDivisionError"),
    ):
        list(loader(data, 4))


def test_a_transform_that_ignores_its_keys_leaves_later_keys_alone():
    class Fixed(Same):
        random = False

    alone = list(numbers(5).map(Keys()))
    assert list(numbers(5).map(Fixed()).map(Keys())) == alone != list(numbers(5).map(Same()).map(Keys()))


def test_filter_refuses_only_a_transform_that_declares_itself_random():
    class Noisy(Same):
        random = True

    assert len(numbers(5).map(Same()).filter(bool)) == 4
    with pytest.raises(fl.ConfigError, match="cannot follow a random transform"):
        numbers(5).map(Noisy()).filter(bool)


@dataclasses.dataclass
class Crop(Same):
    random: bool
    size: int


@dataclasses.dataclass
class CropWithDefault(Same):
    random: bool = False


class Uninherited:
    random = False

    def apply(self, samples, keys):
        return samples


class Forwards:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def apply(self, samples, keys):
        return samples


@pytest.mark.parametrize(
    "transform",
    [
        Crop(False, 8),
        Crop(True, 8),
        Crop(random.Random(), 8),
        CropWithDefault(),
        Uninherited(),
        Forwards(fl.ReadFile()),
    ],
)
def test_an_objects_own_random_declares_nothing(transform):
    data = numbers(5).map(transform)
    assert list(data.map(Keys())) == list(numbers(5).map(Same()).map(Keys()))
    assert len(data.filter(bool)) == 4


@pytest.mark.parametrize("own", [False, True, random.Random()])
@pytest.mark.parametrize("options", [{"crop": "center"}, {"crop": "random_resized"}, None], ids=str)
def test_a_subclass_of_a_built_in_may_have_its_own_random(options, own, tmp_path):
    Image.effect_noise((64, 48), 50).save(path := tmp_path / "a.jpg")
    base, arguments = (fl.image.Decode, {"size": 8, **options}) if options else (fl.ReadFile, {})
    data, mine = fl.from_sequence([path.read_bytes() if options else path]), type("Mine", (base,), {})(**arguments)
    mine.random = own
    ours, theirs = (data.map(transform) for transform in (mine, base(**arguments)))
    assert np.array_equal(ours[0], theirs[0]) and ours.map(Keys())[0] == theirs.map(Keys())[0]


def test_a_class_that_does_not_inherit_keeps_its_own_methods_to_itself():
    class Own:
        start = 0

        def __len__(self):
            return 4

        def read(self, ids, wanted=("a",)):
            return [dict.fromkeys(wanted, self.start + i) for i in ids]

        def read_ahead(self, count):
            self.start += len(count)

    assert [batch["a"].tolist() for batch in loader(fl.Dataset(Own()), 2)] == [[0, 1], [2, 3]]


@pytest.mark.parametrize("base", [object, fl.Source])
def test_a_source_may_use_the_optional_names_for_other_things(base):
    @dataclasses.dataclass
    class Own(base):
        lengths: list
        layout: str
        read_ahead: int = 4

        def __len__(self):
            return len(self.lengths)

        def read(self, ids, fields=("tokens",)):
            return [dict.fromkeys(fields, [7] * self.lengths[i]) for i in ids]

        def describe(self):
            return "a corpus"

    data = fl.Dataset(Own([1, 2, 3], "NCHW"))
    assert [len(batch["tokens"]) for batch in loader(data.pack(3).shuffle(), 2)] == [2]
    with pytest.raises(fl.SampleError, match="sample 0 failed"):
        data.map(int)[0]


def test_isinstance_asks_for_the_required_methods_alone():
    class Labelled(fl.Source, Protocol):
        classes: list

    assert isinstance(Pid(True), fl.Source) and issubclass(Pid, fl.Source) and issubclass(Keys, fl.Transform)
    assert isinstance(types.SimpleNamespace(apply=print), fl.Transform) and isinstance(fl.ReadFile(), fl.Transform)
    assert not isinstance([], fl.Source) and not isinstance(Keys(), Same) and issubclass(Labelled, fl.Source)


def documented(name):
    blocks = re.findall(r"^```python\n(.*?)^```", DOCS.read_text(), re.DOTALL | re.MULTILINE)
    [code] = [block for block in blocks if f"class {name}(" in block]
    assert len(code.splitlines()) < 30
    exec(code, names := {"__name__": "__main__", "fl": fl, "np": np})
    return names[name]


@BACKENDS
def test_the_documented_hdf5_source(options, tmp_path):
    scans = np.random.default_rng(0).random((20, 3, 4))
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        file["scan"], file["label"] = scans, np.arange(20)
    data = fl.Dataset(documented("Hdf5")(str(tmp_path / "a.h5"), ["scan", "label"]))
    assert data.column("label").tolist() == list(range(20))
    with fl.Loader(data.repeat(3).shuffle(), 15, with_info=True, **options) as batches:
        for batch, info in batches:
            np.testing.assert_array_equal(batch["scan"], scans[info.ids])


@BACKENDS
def test_the_documented_lmdb_source(options, tmp_path):
    path = str(tmp_path / "a.lmdb")
    with pytest.importorskip("lmdb").open(path) as database, database.begin(write=True) as transaction:
        for number in range(20):
            transaction.put(b"%02d" % number, bytes(number))
    data = fl.Dataset(documented("Lmdb")(path))
    with fl.Loader(data.repeat(3).shuffle(), 15, with_info=True, **options) as batches:
        for batch, info in batches:
            assert batch == {"key": [b"%02d" % i for i in info.ids], "value": list(map(bytes, info.ids.tolist()))}
