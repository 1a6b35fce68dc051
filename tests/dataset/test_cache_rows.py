"""`Dataset.cache` makes each row once, and gives it back as it was."""

import collections
import gc
import json
import os
import pickle
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from tests.servers import serve_http
from tests.support import check, epoch, loader, numbers, through_json


@pytest.fixture(autouse=True)
def auto_stays_in_this_process(monkeypatch):
    """Calls are counted here, so a busy machine must not move a pass to workers."""
    monkeypatch.setattr("feedline.dataset._scan_job._WORTH_A_POOL", 1e9)


class Tokenise:
    def __init__(self, fails_at=None):
        self.calls, self.fails_at = 0, fails_at

    def __call__(self, sample):
        if sample["id"] == self.fails_at:
            raise OSError("interrupted")
        self.calls += 1
        return {"tokens": np.array([*sample["text"].encode(), 300], np.int64)}


class Bulky:
    """Rows of 100 kB, which work only in the process that made this object."""

    def __init__(self):
        self.calls, self.pid = 0, os.getpid()

    def __call__(self, number):
        assert os.getpid() == self.pid
        self.calls += 1
        return np.full(12_500, float(number))


def texts(folder, count=48, word="ab "):
    rows = {"id": range(count), "text": [word * (1 + number % 17) for number in range(count)]}
    pq.write_table(pa.table(rows), folder / "texts.parquet", row_group_size=12)
    return fl.read_parquet(folder / "texts.parquet")


def row_files(cache_dir):
    return list(cache_dir.rglob("*.samples1"))


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected)
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert repr(got.tolist()) == repr(expected.tolist())
    else:
        assert repr(got) == repr(expected)


def assert_same_rows(got, expected):
    assert_same(list(got), list(expected))


VALUES = [
    *(None, True, False, 0, -1, 128, -(2**63), 2**200, 1.5, -0.0, float("nan"), 1 - 2j),
    *("", "é😀\0\udc80", b"", b"\0" * 300, bytearray(b"x")),
    *([], (), {}, [1, 2.0, True], [True, False], [-100, 70_000], [2**64, 1], [0.1, float("inf")], (1, 2), [[1], []]),
    {"a": {1: (None, ["x"])}, (1, 2): b"", None: 0},
    *(np.float16(1.5), np.int8(-3), np.uint64(2**64 - 1), np.bool_(True), np.str_("ab"), np.str_("")),
    *(np.datetime64("2020-01-02"), np.array(7), np.empty((0, 3), np.int32), np.array(["a", "bcd"])),
    *(np.array([low, high]) for low, high in [(0, 255), (-1, 128), (0, 65_536), (-(2**31) - 1, 0), (0, 2**32 - 1)]),
    *(np.array([1, 2**64 - 1], np.uint64), np.array([1, 70_000], ">i4"), np.array([1, 2], "m8[ms]")),
    *(np.arange(24.0).reshape(2, 3, 4).T[::2], np.array([[None, "a"]], object)),
    np.array([(1, (2.5, 3.5))], [("a", "u2"), ("b", "f4", (2,))]),
]


def test_rows_come_back_equal_in_value_and_type():
    data = numbers(len(VALUES)).map(lambda number: VALUES[number])
    assert_same_rows(data.cache("values"), VALUES)
    assert_same_rows(data.map(lambda value: {"field": value}).cache(), [{"field": value} for value in VALUES])


def test_tensors_come_back_as_tensors():
    torch = pytest.importorskip("torch")
    tensors = [torch.arange(6).reshape(2, 3).T, torch.tensor(True), torch.ones(2, 2, dtype=torch.bfloat16)[:, 0]]
    for got, expected in zip(numbers(3).map(lambda number: tensors[number]).cache(), tensors, strict=True):
        assert (type(got), got.dtype) == (torch.Tensor, expected.dtype)
        assert torch.equal(got, expected)


def test_a_row_can_be_changed_without_changing_the_next_reading():
    data = numbers(2).map(lambda number: np.zeros(3)).cache()
    data[0][:] = 1
    assert data[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("value", [{1}, collections.OrderedDict(), np.ma.array([1]), np.array([object()])])
def test_other_values_are_refused_by_sample_and_field(cache_dir, value):
    data = numbers(9).map(lambda number: {"meta": [{"odd": value if number == 7 else 0}]})
    with pytest.raises(fl.SampleError, match=r"sample 7 .*field 'meta'\[0\]\['odd'\].* cannot be cached; .* `map`"):
        data.cache()
    assert not row_files(cache_dir)


def test_tokens_take_the_narrowest_type(cache_dir):
    tokens = np.random.default_rng(0).integers(0, 50_000, (50, 2000))
    numbers(50).map(lambda number: {"array": tokens[number], "list": tokens[number].tolist()}).cache("v1")
    [file] = row_files(cache_dir)
    assert file.stat().st_size < 2 * tokens.size * 2 * 1.02


def test_the_transforms_run_once_for_all_epochs_and_runs(tmp_path):
    data = texts(tmp_path).map(tokenise := Tokenise())
    for _ in range(2):
        with loader(data.cache("v1").pack(128).shuffle(), 8) as batches:
            assert list(batches)
            assert list(batches)
    assert tokenise.calls == 48


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_every_backend_makes_the_same_rows(tmp_path, backend):
    data = texts(tmp_path).map(lambda sample: {"tokens": list(sample["text"].encode())})
    assert_same_rows(data.cache("v1", backend=backend), data)


def test_an_empty_dataset_stays_empty():
    assert len(numbers(0).cache("none")) == len(numbers(0).cache().pack(4)) == 0


def test_packing_and_budgets_need_no_measure(tmp_path):
    data = texts(tmp_path).map(Tokenise())
    cached, measured = data.cache(), data.measure(lambda sample: len(sample["tokens"]))
    assert_same_rows(cached.pack(32, mode="best_fit"), measured.pack(32, mode="best_fit"))
    options = {"global_batch_tokens": 256, "collate": fl.pad_collate(), "workers": 0}
    assert_same_rows(fl.Loader(cached.shuffle(), **options), fl.Loader(measured.shuffle(), **options))
    check(cached.select(range(12)).pack(16).shuffle())


def budget_rows(data):
    return [len(batch) for batch in fl.Loader(data, global_batch_tokens=12, collate=list, workers=0)]


def test_a_budget_counts_the_tokens_as_cached_unless_measure_comes_last():
    short = fl.from_arrays(tokens=[[1, 2]] * 6)
    longer = short.map(lambda sample: {"tokens": [0] * 4, "other": [0]})
    assert budget_rows(short.cache()) == [6]
    assert budget_rows(longer.cache()) == [3, 3]
    assert budget_rows(longer.measure(lambda sample: 6).cache()) == [2, 2, 2]
    assert budget_rows(numbers(6).map(lambda number: [0] * 4).cache()) == [3, 3]
    assert budget_rows(numbers(6).map(lambda number: ([0] * 4, number)).cache()) == [3, 3]


def test_a_field_that_is_not_always_a_sequence_has_no_lengths():
    with pytest.raises(fl.ConfigError, match="measure"):
        numbers(600).map(lambda number: {"tokens": 1 if number == 500 else [1]}).cache().pack(4)


def test_states_batches_and_locations_are_those_of_the_data_below(tmp_path):
    data = texts(tmp_path).map(str.upper, field="text")

    def build(data):
        return loader(data.random_map(lambda _, rng: rng.random(), field="id", out="draw").shuffle(lanes=2), 8)

    with build(data) as plain, build(data.cache()) as cached:
        next(rest := iter(plain))
        cached.load_state_dict(through_json(plain.state_dict()))
        assert_same_rows(cached, rest)
    places = []
    for each in data, data.cache():
        with loader(each.select(range(20, 30)), 4, with_info=True) as batches:
            places.append(batches.locate(next(iter(batches))[1]))
    assert places[0] == places[1]
    assert data.cache().column("id").tolist() == list(range(48))


def test_the_loader_picks_threads_when_only_cached_rows_are_left():
    with fl.Loader(numbers(8).map(lambda number: number).cache(), global_batch_size=4, workers=1) as batches:
        list(batches)
        assert batches.report().backend == "thread"


def test_cached_rows_of_remote_files_are_not_fetched_again(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"id": number}) + "\n" for number in range(20)))
    with serve_http(tmp_path) as server:
        data = fl.read_jsonl(f"{server.url}/a.jsonl").cache()
        monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "empty"))
        server.requests.clear()
        assert len(list(loader(data, 4))) == 5
        assert not server.requests


def test_it_cannot_follow_a_random_transform():
    with pytest.raises(fl.ConfigError, match=r"ds\.cache\(\.\.\.\)\.random_map"):
        numbers(4).random_map(lambda number, rng: number).cache()
    with pytest.warns(UserWarning, match="every epoch gets the same draws"):
        numbers(4).map(lambda number: np.random.random()).cache()


def test_an_entry_belongs_to_its_key_selection_and_files(tmp_path):
    def calls(data, key="v1"):
        cached = data.map(tokenise := Tokenise()).cache(key)
        assert_same(cached[0], Tokenise()(data[0]))
        return tokenise.calls

    data = texts(tmp_path, 20)
    assert [calls(data), calls(data), calls(data, "v2"), calls(data.select(range(19, -1, -1)))] == [20, 0, 20, 20]
    assert calls(texts(tmp_path, 20, "cd ")) == 20


def test_edited_code_gets_a_warning_and_a_new_key_renews_later_passes():
    def kept(fn, key):
        return len(numbers(9).map(fn).cache(key).filter(bool, cache_key="true"))

    assert kept(lambda number: number < 4, "v1") == 4
    with pytest.warns(UserWarning, match="which other code made") as caught:
        assert kept(lambda number: number < 5, "v1") == 4
    assert "cache_key='v1'" in str(caught[0].message)
    assert caught[0].filename == __file__
    assert kept(lambda number: number < 5, "v2") == 5


def test_an_interrupted_pass_continues(tmp_path, cache_dir):
    data, tokenise = texts(tmp_path), Tokenise()
    with pytest.raises(fl.SampleError, match="interrupted"):
        data.map(Tokenise(fails_at=36)).cache("v1")
    assert_same_rows(data.map(tokenise).cache("v1").pack(64), data.map(Tokenise()).cache().pack(64))
    assert tokenise.calls == 12
    gc.collect()
    assert len(row_files(cache_dir)) == 1


def test_ranks_share_one_pass(tmp_path):
    data = texts(tmp_path).map(tokenise := Tokenise())
    with ThreadPoolExecutor(3) as ranks:
        assert list(ranks.map(lambda _: len(data.cache("v1").pack(1)), range(3))) == [len(data.cache("v1").pack(1))] * 3
    assert tokenise.calls == 48


def test_rows_without_a_key_serve_one_dataset_and_go_with_it(cache_dir):
    first, second = (numbers(3).map(lambda number, add=add: number + add).cache() for add in (0, 10))
    assert (list(first), list(second), len(row_files(cache_dir))) == ([0, 1, 2], [10, 11, 12], 2)
    del first, second
    gc.collect()
    assert not row_files(cache_dir)


def test_rows_that_a_killed_run_left_are_swept_by_the_next(cache_dir):
    start = "import os, feedline as fl; data = fl.from_sequence(range(9)).cache()"
    assert subprocess.run([sys.executable, "-c", f"{start}; os.kill(os.getpid(), 9)"]).returncode == -signal.SIGKILL
    assert row_files(cache_dir)
    subprocess.run([sys.executable, "-c", start], check=True)
    assert not row_files(cache_dir)


@pytest.mark.parametrize("key", [None, "v1"])
def test_process_workers_never_run_the_transforms_even_after_eviction(cache_dir, key):
    data = numbers(100).map(Bulky()).cache(key).map(lambda row: int(row[-1]))
    if key:
        row_files(cache_dir)[0].unlink()
    with fl.Loader(data, global_batch_size=10, workers=1, backend="process") as batches:
        assert epoch(batches) == np.arange(100).reshape(10, 10).tolist()


def test_a_process_that_cannot_reach_the_rows_warns_and_makes_them(cache_dir):
    sent = pickle.dumps(numbers(100).map(Bulky()).cache("v1"))
    row_files(cache_dir)[0].unlink()
    with pytest.warns(UserWarning, match="runs the transforms again; .* FEEDLINE_CACHE"):
        assert pickle.loads(sent)[7][0] == 7


def flip_a_byte(file, place):
    with open(file, "r+b") as stream:
        os.pwrite(stream.fileno(), bytes([os.pread(stream.fileno(), 1, place)[0] ^ 1]), place)


def test_damaged_rows_are_never_served(cache_dir):
    data = numbers(10).map(Bulky())
    data.cache("v1")
    flip_a_byte(*row_files(cache_dir), 150_000)
    assert_same_rows(cached := data.cache("v1"), data)
    flip_a_byte(*row_files(cache_dir), 150_000)
    with pytest.raises(fl.SourceError, match=r"are damaged.* start again"):
        cached[1]
    assert not row_files(cache_dir)


@pytest.mark.parametrize("key", [None, "v1"])
def test_rows_that_will_not_fit_are_refused_early(monkeypatch, key):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "100MB")
    with pytest.raises(fl.SourceError, match=r"about 500 MB.* limit is 100 MB; raise FEEDLINE_CACHE_SIZE"):
        numbers(5000).map(bulky := Bulky()).cache(key)
    assert bulky.calls < 100


def test_rows_that_nearly_fill_the_cache_are_made_once_in_little_memory(monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "11MB")
    data = numbers(100).map(bulky := Bulky())
    tracemalloc.start()
    try:
        assert data.cache("v1")[99][0] == data.cache("v1")[99][0] == 99
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert bulky.calls == 100
    assert peak < 3e6
