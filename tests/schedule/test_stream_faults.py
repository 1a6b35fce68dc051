"""Streams over damaged shards and unreliable servers."""

import threading
import time

import numpy as np
import pytest

import feedline as fl
from tests.servers import serve_http
from tests.streams import WRITERS, documents, id_of, rows_of, run, stream, write
from tests.support import loader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def noisy(count, size):
    """Documents that do not compress away."""
    rng = np.random.default_rng(0)
    return [{"id": number, "text": rng.bytes(size // 2).hex()} for number in range(count)]


def cut(data):
    return data[: len(data) * 2 // 3]


def spoil(data):
    middle = len(data) // 2 // 512 * 512
    return data[:middle] + b"\xfe" * 5000 + data[middle + 5000 :]


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        *(
            (kind, cut)
            for kind in ("tar", "tar.gz", "jsonl", "jsonl.zst", "json", "csv.gz", "parquet", "arrow", "arrows")
        ),
        *((kind, spoil) for kind in ("tar", "tar.gz", "parquet", "jsonl")),
        ("tar", lambda data: b""),
    ],
)
def test_a_damaged_shard_is_named_or_its_rest_skipped_alike_on_every_topology(kind, damage, tmp_path):
    path = write(tmp_path, kind, noisy(320, 2000), 4) / f"0002.{kind}"
    path.write_bytes(damage(path.read_bytes()))
    data = stream(tmp_path, kind).shuffle(lanes=2, window=30_000)
    with pytest.raises((fl.SourceError, fl.SampleError), match=f"0002.{kind}"):
        run(data, 8, 1, 50)
    expected, _, errors = run(data, 8, 1, 60, on_error="replace")
    assert errors and all(f"0002.{kind}" in error for error in errors)
    assert {id_of(row) for row in expected} >= {*range(160), *range(240, 320)}
    rows, listed, state = [], [], None
    for world_size, steps in ((2, 9), (1, 10), (2, 11), (3, 30)):
        more, state, some = run(
            data, 8, world_size, steps, state, on_error="replace", workers=world_size - 1, backend="thread"
        )
        rows, listed = rows + more, listed + some
    assert (rows, sorted(listed)) == (expected, errors)


@pytest.mark.parametrize("kind", ["tar", "jsonl.zst", "parquet", "arrows"])
def test_a_connection_that_drops_goes_on_from_its_byte(kind, tmp_path):
    folder = write(tmp_path / "data", kind, noisy(120, 30_000), 1)
    expected = rows_of(stream(folder, kind), 120)
    with serve_http(folder) as server:
        data = stream(f"{server.url}/0000.{kind}?v=1", kind)  # a query keeps out the native client, which starts over
        server.faults += [None, "cut", "cut", 503, "drop", "cut"]
        assert rows_of(data, 120) == expected
    cuts = [request for request in server.requests if request.fault == "cut"]
    assert len(cuts) == 3 and all(any(later.start == one.stop for later in server.requests) for one in cuts)


def test_a_server_that_fails_is_never_taken_for_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_READ_RETRIES", "0")
    for kind in ("parquet", "jsonl.zst", "tar"):
        with serve_http(write(tmp_path / kind, kind, noisy(100, 9000), 2)) as server:
            data = stream(server.url, kind)
            server.always = 503
            with pytest.raises(fl.SourceError, match=r"cannot read .* HTTP 503"):
                run(data, 4, 1, 30, on_error="replace")


@pytest.mark.parametrize("pattern", ["/{0000..0599}.tar", "/"])
def test_many_remote_shards_are_opened_only_by_the_ranks_that_read_them(pattern, tmp_path, monkeypatch):
    folder = write(tmp_path / "data", "tar", documents(1800), 600)
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))
    with serve_http(folder) as server:
        data = stream(server.url + pattern, "tar").shuffle(window=1)
        assert not server.requests
        with loader(data, 64, rank=3, world_size=8, collate=list) as source:
            first = next(iter(source))
        assert len({request.path for request in server.requests}) == 8
        assert first == run(stream(folder, "tar").shuffle(window=1), 64, 1, 1)[0][24:32]

        with loader(data, 64, rank=3, world_size=8, collate=list) as source:
            source.skip(5)
            next(iter(source)), source.skip(1)
            state = source.state_dict()
        for path in folder.iterdir():
            path.write_bytes(WRITERS["tar"](documents(30)))
        resumed = loader(stream(server.url + pattern, "tar").shuffle(window=1), 64, rank=3, world_size=8)
        resumed.load_state_dict(state)
        with pytest.raises(fl.StateError, match=r"\.tar had 10,240 bytes when the state was saved"):
            next(iter(resumed))
    kept = {path.suffix or path.name for path in (tmp_path / "cache").rglob("*") if path.is_file()}
    assert kept <= {".listed1", "usage"}  # the folder's listing, for the other ranks, and its size


def test_a_listed_shard_that_is_missing_is_an_error_whatever_on_error_says(tmp_path):
    with serve_http(tmp_path) as server, pytest.raises(fl.SourceError, match=r"\d{4}\.tar does not exist"):
        run(stream(server.url + "/{0000..0999}.tar", "tar"), 1, 1, 1, on_error="replace", workers=1)


def test_ranks_together_fetch_little_more_than_they_deliver(tmp_path):
    rows = noisy(960, 20_000)
    with serve_http(write(tmp_path, "parquet", rows, 4)) as server:
        delivered = run(stream(server.url, "parquet").shuffle(lanes=4, window=100_000), 16, 4, 300)[0]
        assert server.bytes_sent < 1.15 * len(delivered) / len(rows) * sum(p.stat().st_size for p in tmp_path.iterdir())


def test_a_server_without_ranges_serves_too(tmp_path):
    with serve_http(write(tmp_path, "tar", rows := documents(40), 1), ranges=False) as server:
        assert [row["txt"] for row in rows_of(stream(server.url, "tar"), 40)] == [row["text"] for row in rows]


def test_closing_ends_the_readers_though_the_server_stalls(tmp_path):
    before = set(threading.enumerate())
    with serve_http(write(tmp_path, "tar", documents(40), 4)) as server:
        with loader(stream(server.url, "tar"), 4, workers=1) as source:
            server.always = "stall"
            with pytest.raises(fl.NotReady):
                iter(source).poll()
            while not any(request.fault for request in server.requests):
                time.sleep(0.01)
        assert not [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("feedline")]


def test_a_lane_may_be_dealt_the_same_unreadable_shard_several_times_running(tmp_path):
    path = write(tmp_path, "tar", documents(8), 2) / "0001.tar"
    path.write_bytes(b"\xfe" * path.stat().st_size)
    data = stream(tmp_path, "tar").shuffle()
    assert "lanes=2" in repr(data)
    assert {id_of(row) for row in run(data, 4, 1, 60, on_error="replace", max_errors=1000)[0]} == {0, 1, 2, 3}
