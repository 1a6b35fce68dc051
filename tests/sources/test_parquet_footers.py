import contextlib
import datetime
import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline._native import files as native
from feedline.sources import _parquet
from tests.servers import serve_http

HAS_HISTOGRAMS = int(pa.__version__.partition(".")[0]) >= 20


def many_groups(path, rows=600):
    numbers = np.arange(rows)
    columns = {f"n{place}": numbers * place for place in range(6)} | {
        "text": [f"row {number}" for number in numbers],
        "nested": [{"a": [number] * (number % 3), "b": "x"} for number in range(rows)],
        "time": [datetime.datetime(2020, 1, 1 + number % 28) for number in range(rows)],
    }
    pq.write_table(pa.table(columns), path, row_group_size=3, use_deprecated_int96_timestamps=True)
    return pq.read_metadata(path).serialized_size


def index_bytes(cache_dir, kind="parquet2"):
    return sum(path.stat().st_size for path in cache_dir.rglob(f"*.{kind}"))


@pytest.mark.parametrize("block_bytes", [1, 40_000, 1 << 30], ids=["a group a block", "some", "all"])
@pytest.mark.parametrize("compressed", [False, True])
def test_a_large_footer_stays_out_of_the_index(tmp_path, cache_dir, monkeypatch, block_bytes, compressed):
    monkeypatch.setattr("feedline.sources._tables._source._BLOCK_BYTES", block_bytes)
    footer = many_groups(path := tmp_path / "a.parquet")
    expected = pq.read_table(path).to_pylist()
    if compressed:
        path.write_bytes(gzip.compress(path.read_bytes(), 1))
    data = fl.read_parquet(path, raw=True)
    assert [data[row] for row in (0, 1, 301, 599)] == [expected[row] for row in (0, 1, 301, 599)]
    assert 0 < index_bytes(cache_dir) < footer / 10


def test_a_remote_block_and_its_part_of_the_footer_are_read_ahead_and_fetched_once(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.sources._tables._source._BLOCK_BYTES", 40_000)
    many_groups(path := tmp_path / "a.parquet")
    with serve_http(tmp_path) as server:
        data = fl.read_parquet(f"{server.url}/a.parquet", columns=["n2", "text"])
        server.requests.clear()
        with fl.Loader(data, 100, workers=2, backend="thread") as loader:
            assert np.concatenate([batch["n2"] for batch in loader]).tolist() == list(range(0, 1200, 2))
        assert server.bytes_sent <= path.stat().st_size


def test_an_index_of_the_first_format_is_taken_over_without_reading_the_file(tmp_path, cache_dir, monkeypatch):
    footer = many_groups(tmp_path / "a.parquet")
    with serve_http(tmp_path) as server:
        with monkeypatch.context() as patch:
            patch.setattr(_parquet.ParquetSource, "entry_kind", None)
            patch.setattr("feedline.sources._tables._parquet_footer._WHOLE_FOOTER_BYTES", footer + 8)
            fl.read_parquet(f"{server.url}/a.parquet")
        monkeypatch.setattr(_parquet, "_index", lambda *arguments: pytest.fail("indexed again"))
        assert fl.read_parquet(f"{server.url}/a.parquet")[599]["n5"] == 5 * 599
    assert 10 * index_bytes(cache_dir) < footer < index_bytes(cache_dir, "parquet1")


@pytest.mark.filterwarnings("ignore:the objects in the column")
@pytest.mark.parametrize("items", ["required", "nullable", "one null"])
@pytest.mark.parametrize("in_record", [False, True])
def test_empty_token_lists_are_told_from_null_tokens_by_the_footer_alone(tmp_path, items, in_record):
    if items != "required" and not HAS_HISTOGRAMS:
        pytest.skip("this pyarrow writes no level histograms")
    random = np.random.default_rng(0)
    lists = [[[], None, random.integers(1 << 30, size=10_000).tolist()][row % 3] for row in range(24)]
    if items == "one null":
        lists[-1][5] = None
    tokens = pa.array(lists, pa.list_(pa.field("item", pa.int32(), nullable=items != "required")))
    column = pa.StructArray.from_arrays([pa.array(["a"] * 24), tokens], ["name", "tokens"]) if in_record else tokens
    pq.write_table(pa.table({"id": range(24), "x": column}), tmp_path / "a.parquet", row_group_size=3)
    with serve_http(tmp_path) as server:
        data = fl.read_parquet(f"{server.url}/a.parquet")
        assert server.bytes_sent < 70_000
        found = data[2]["x"]["tokens"] if in_record else data[2]["x"]
    assert (found.tolist(), found.dtype) == (lists[2], np.float64 if items == "one null" else np.int32)


def test_damaged_thrift_is_refused_or_stays_within_its_bytes(tmp_path):
    size = many_groups(path := tmp_path / "a.parquet", rows=6)
    footer, random = path.read_bytes()[-size - 8 : -8], np.random.default_rng(0)
    assert native.thrift_fields(footer, 0)[-1][2] == size - 1
    for damaged in (footer[:-1], b"\x1c" * 100_000, b"\x19\xfc" + b"\xff" * 8 + b"\x01", b"\x18" + b"\xff" * 20):
        with pytest.raises(ValueError, match="not valid Thrift"):
            native.thrift_fields(damaged, 0)
    for _ in range(500):
        data = np.frombuffer(footer, np.uint8).copy()
        data[random.integers(size, size=3)] = random.integers(256, size=3)
        with contextlib.suppress(ValueError):
            assert all(start <= stop <= size for _, start, stop in native.thrift_fields(data.tobytes(), 0))
