import base64
import contextlib
import gzip
import json
import os
import pickle
import socket
import subprocess
import sys
import time
import traceback

import pytest

import feedline as fl
from tests.servers import serve_gcs, serve_http
from tests.tars import indexed_elsewhere, numbered, rows, write_tar

SMALL, LARGE = 3_000, 70_000  # samples that are fetched in blocks, and one by one


@pytest.fixture
def server(tmp_path):
    with serve_http(tmp_path) as server:
        yield server


def samples(data, **options):
    with fl.Loader(data, 8, collate=list, **{"workers": 0, **options}) as loader:
        return [sample for batch in loader for sample in batch]


def opened(server, size=LARGE, count=1):
    """A remote shard that another machine has indexed, and its samples."""
    path = write_tar(server.folder / "a.tar", numbered(count, size=size))
    data = indexed_elsewhere(f"{server.url}/a.tar")
    server.requests.clear()
    return data, rows(fl.read_tar(path))


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_cut_body_then_a_503_then_a_stall_give_the_same_samples(server, monkeypatch, size):
    monkeypatch.setenv("FEEDLINE_READ_TIMEOUT", "0.5")
    data, expected = opened(server, size, 3)
    server.faults.extend(["cut", 503, "stall", "drop"])
    assert samples(data) == expected
    cut, _, stalled, _, last = server.requests
    assert (stalled.start, last.start) == (cut.stop, stalled.stop), "each retry goes on from the byte reached"


def test_faults_while_listing_and_indexing_change_nothing(server):
    path = write_tar(server.folder / "a.tar", numbered(50, size=SMALL))
    server.faults.extend([500, None, 429, None, "cut", "cut"])
    assert samples(fl.read_tar(server.url)) == rows(fl.read_tar(path))
    assert not server.faults


def test_attempts_that_make_progress_do_not_count_against_the_limit(server, monkeypatch):
    monkeypatch.setenv("FEEDLINE_READ_RETRIES", "1")
    data, expected = opened(server)
    server.faults.extend(["cut"] * 3)
    assert rows(data) == expected


def test_a_server_that_stays_down_is_an_error_that_replace_does_not_hide(server, monkeypatch):
    monkeypatch.setenv("FEEDLINE_READ_RETRIES", "1")
    data, expected = opened(server)
    server.always = 503
    with pytest.raises(fl.SourceError, match=r"a\.tar after 2 attempts: HTTP 503"):
        samples(data, on_error="replace")
    server.always = None
    assert samples(data) == expected


@pytest.mark.parametrize(("status", "message"), [(404, "does not exist"), (403, "refused"), (400, "HTTP 400")])
def test_a_missing_file_or_a_refusal_is_not_retried(server, status, message):
    data, _ = opened(server)
    server.always = status
    with pytest.raises(fl.SourceError, match=message):
        data[0]
    assert len(server.requests) == 1


def test_an_address_where_nothing_listens_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(fl.SourceError, match=r"127\.0\.0\.1:\d+/a\.tar after 3 attempts"):
            fl.read_tar(f"http://127.0.0.1:{unused.getsockname()[1]}/a.tar")


def test_a_file_that_is_replaced_is_never_mixed_with_its_old_version(server):
    data, _ = opened(server)
    path = write_tar(server.folder / "a.tar", numbered(1, first=5, size=LARGE))
    os.utime(path, (1, 1))
    with pytest.raises(fl.SourceError, match=r"a\.tar has changed"):
        data[0]
    assert fl.read_tar(f"{server.url}/a.tar")[0]["cls"] == 5


def test_a_server_without_ranges_sends_each_file_once(tmp_path):
    path = write_tar(tmp_path / "a.tar", numbered(40, size=LARGE))
    with serve_http(tmp_path, ranges=False) as server:
        server.faults.extend([None, "cut"])
        data = fl.read_tar(f"{server.url}/a.tar")
        server.requests.clear()
        assert samples(data.shuffle()) == samples(fl.read_tar(path).shuffle())
        assert not server.requests


def test_credentials_work_and_stay_out_of_errors_states_and_the_cache(tmp_path, cache_dir, monkeypatch):
    monkeypatch.setenv("FEEDLINE_READ_RETRIES", "0")
    write_tar(tmp_path / "a.tar", {**numbered(2, size=LARGE), "bad.cls": b"x"})
    basic = "Basic " + base64.b64encode(b"me:hunter2").decode()
    with serve_http(tmp_path, authorization=basic) as server:
        with pytest.raises(fl.SourceError, match="refused"):
            fl.read_tar(f"{server.url}/a.tar")
        seen = []
        for root, options in [
            (server.url.replace("//", "//me:hunter2@"), None),
            (server.url, {"headers": {"Authorization": basic}}),
        ]:
            url = f"{root}/a.tar?X-Amz-Signature=hunter2"
            data = fl.read_tar(url, storage_options=options)
            seen += [repr(data), json.dumps(fl.Loader(data, 1).state_dict())]
            with pytest.raises(fl.SampleError) as caught:
                data[2]
            seen += traceback.format_exception(caught.value)
            for server.always in (403, 404, 500, "drop"):
                with pytest.raises(fl.SourceError) as caught:
                    fl.read_tar(url, storage_options=options)
                seen += traceback.format_exception(caught.value)
            server.always = None
    seen += [f"{path} {path.read_bytes()}" for path in cache_dir.rglob("*") if path.is_file()]
    assert "a.tar" in "".join(seen)
    assert not any(secret in text for text in seen for secret in ("hunter2", basic[6:]))


def test_a_newly_signed_url_reuses_the_cache(server):
    write_tar(server.folder / "a.tar", numbered(8, size=LARGE))
    first = samples(fl.read_tar(f"{server.url}/a.tar?X-Amz-Signature=1"))
    server.requests.clear()
    assert samples(fl.read_tar(f"{server.url}/a.tar?X-Amz-Signature=2")) == first
    assert server.bytes_sent == 1


def test_neighbouring_samples_share_a_request_and_others_are_not_fetched(server):
    data, expected = opened(server, count=24)
    assert samples(data.select(slice(8, 16))) == expected[8:16]
    assert len(server.requests) == 1
    assert server.bytes_sent < 8 * (LARGE + 2048)


def test_large_members_are_skipped_while_indexing(server):
    write_tar(server.folder / "a.tar", {f"{i}.mp4": bytes(5 << 20) for i in range(3)})
    assert len(fl.read_tar(f"{server.url}/a.tar")) == 3
    assert server.bytes_sent < 1 << 20


@pytest.mark.parametrize("backend", ["thread", "process"])
@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_machine_fetches_each_byte_once_over_workers_and_epochs(server, backend, size):
    data, _ = opened(server, size, 600_000 // size)
    expected = samples(fl.read_tar(server.folder).shuffle())
    for _ in range(2):
        assert samples(data.shuffle(), workers=2, backend=backend) == expected
    assert server.bytes_sent <= (server.folder / "a.tar").stat().st_size


def test_ranks_that_start_together_index_and_fetch_once(server):
    size = write_tar(server.folder / "a.tar", numbered(30, size=LARGE)).stat().st_size
    server.delay = 0.02
    script = "import sys, feedline as fl; print(sum(b['cls'].sum() for b in fl.Loader(fl.read_tar(sys.argv[1]), 4)))"
    command = [sys.executable, "-c", script, f"{server.url}/a.tar"]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    assert [rank.communicate()[0] for rank in ranks] == [b"435\n"] * 3
    assert size <= server.bytes_sent < size + 1000


def test_a_program_that_ends_with_requests_under_way_exits_quietly(server):
    for number in range(200):
        (server.folder / f"{number}.jpg").write_bytes(bytes(1000))
    server.delay = 0.05
    script = "import sys, feedline as fl; print(next(iter(fl.Loader(fl.read_images(sys.argv[1]), 2)))['path'])"
    result = subprocess.run([sys.executable, "-c", script, server.url], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (0, "['0.jpg', '1.jpg']\n")
    assert [line for line in result.stderr.splitlines() if "for sizes" not in line] == []


def test_later_samples_are_fetched_while_the_only_worker_waits(server):
    data, _ = opened(server, count=32)
    server.faults.append("stall")
    with fl.Loader(data.shuffle(), 1, workers=1, prefetch=8) as loader:
        batches, deadline = iter(loader), time.monotonic() + 20
        while len(server.requests) < 6 and time.monotonic() < deadline:
            with contextlib.suppress(fl.NotReady):
                batches.poll()
            time.sleep(0.01)
        assert len(server.requests) >= 6
        server.closing.set()


def test_ranks_with_separate_caches_fetch_little_more_than_the_data(server, tmp_path_factory, monkeypatch):
    stored = sum(write_tar(server.folder / f"{i}.tar", numbered(32, size=SMALL)).stat().st_size for i in range(16))
    monkeypatch.setenv("FEEDLINE_SHARED_INDEXES", str(tmp_path_factory.mktemp("shared")))
    fl.read_tar(server.url)
    server.requests.clear()
    for rank in range(4):
        monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path_factory.mktemp("rank")))
        data = fl.read_tar(server.url).shuffle(lanes=8)
        with fl.Loader(data, 8, rank=rank, world_size=4, workers=0) as loader:
            # A loop would also read ahead into the next pass.
            assert sum(len(loader.batch_at(0, step)["cls"]) for step in range(len(loader))) == 128
    assert 0.8 * stored < server.bytes_sent <= 1.15 * stored


def test_remote_sources_keep_the_guarantees(server):
    write_tar(server.folder / "a.tar", numbered(7))
    (server.folder / "b.tgz").write_bytes(gzip.compress(write_tar(server.folder / "b", numbered(6)).read_bytes()))
    for number in range(13):
        (server.folder / f"{number}.jpg").write_bytes(bytes(number))
    for data in (fl.read_tar(server.url), fl.read_images(server.url)):
        fl.testing.check_loader(lambda data=data, **options: fl.Loader(data.shuffle(), global_batch_size=6, **options))


@pytest.fixture(params=["s3", pytest.param("gcs", marks=pytest.mark.heavy), "memory"])
def bucket(request, tmp_path, monkeypatch):
    """A function that publishes the temporary folder, and returns its URL and storage options."""
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        yield lambda: (s3.upload(tmp_path), s3.options)
    elif request.param == "gcs":
        # With these and an anonymous token, gcsfs asks no metadata server and opens no gRPC channel.
        for name, value in ("NO_GCE_CHECK", "true"), ("DO_NOT_TRACK", "1"), ("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "0"):
            monkeypatch.setenv(name, value)
        pytest.importorskip("gcsfs")
        with serve_gcs(tmp_path) as server:
            yield lambda: ("gs://bucket", server.options)
    else:
        memory = pytest.importorskip("fsspec").filesystem("memory")
        yield lambda: (memory.put(str(tmp_path), "/data", recursive=True), ("memory://data", None))[1]
        memory.rm("/data", recursive=True)


def test_object_stores_give_what_the_local_files_give(tmp_path, bucket):
    write_tar(tmp_path / "small.tar", numbered(60, size=SMALL))
    write_tar(tmp_path / "large.tar", numbered(4, size=LARGE))
    for name in ["images/a/1 é.jpg", "images/a/._1.jpg", "images/a-b/2.png", "images/b/empty.jpg"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"" if "empty" in name else name.encode())
    url, options = bucket()
    for read, name in [(fl.read_tar, "small.tar"), (fl.read_tar, "large.tar"), (fl.read_images, "images")]:
        remote = pickle.loads(pickle.dumps(read(f"{url}/{name}", storage_options=options)))
        assert samples(remote.shuffle(), workers=2) == samples(read(tmp_path / name).shuffle())
    manifest = fl.from_sequence(["a-b/2.png"]).map(fl.ReadFile(f"{url}/images", storage_options=options))
    assert manifest[0] == b"images/a-b/2.png"
    with pytest.raises(fl.SourceError, match=r"absent\.tar does not exist"):
        fl.read_tar(f"{url}/absent.tar", storage_options=options)


def test_s3_works_from_process_workers_and_a_replaced_object_is_noticed(tmp_path, s3):
    path = write_tar(tmp_path / "a.tar", numbered(4, size=LARGE))
    url = s3.upload(tmp_path)
    data = indexed_elsewhere(url, storage_options=s3.options)
    assert samples(data.select([0, 1]), workers=1, backend="process") == rows(fl.read_tar(path))[:2]
    s3.fs.pipe_file(f"{url}/a.tar", write_tar(path, numbered(4, first=4, size=LARGE)).read_bytes())
    with pytest.raises(fl.SourceError, match=r"a\.tar has changed"):
        data[3]


@pytest.mark.parametrize("store", ["http", "s3"])
def test_torchs_forked_workers_read_remote_data_that_their_parent_opened(server, request, store):
    """A fork copies fsspec's event loop without the thread that runs it, so the child needs a new one."""
    pytest.importorskip("torch")
    path = write_tar(server.folder / "a.tar", numbered(4, size=LARGE))
    url, options = server.url, None
    if store == "s3":
        s3 = request.getfixturevalue("s3")
        url, options = s3.upload(server.folder), s3.options
    data = indexed_elsewhere(f"{url}/a.tar", storage_options=options)
    loader = fl.torch.DataLoader(data, 2, num_workers=2, collate_fn=list, multiprocessing_context="fork", timeout=30)
    assert [sample for batch in loader for sample in batch] == rows(fl.read_tar(path))


def test_s3_reads_go_on_from_the_byte_reached(server):
    pytest.importorskip("s3fs")
    (server.folder / "bucket").mkdir()
    path = write_tar(server.folder / "bucket/a.tar", numbered(1, size=10 * LARGE))
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": server.url}
    options["config_kwargs"] = {"max_pool_connections": 4}  # which keeps the native client out
    data = indexed_elsewhere("s3://bucket/a.tar", storage_options=options)
    server.requests.clear()
    server.faults.append("cut")
    assert rows(data) == rows(fl.read_tar(path))
    cut, rest = server.requests
    assert cut.start < rest.start <= cut.stop
