import contextlib
import gzip
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow
import pytest

import feedline as fl
from feedline.cli._main import main
from feedline.sources._indexing import indexing_on
from feedline.storage._blobs import BlobStore
from tests.servers import serve_http
from tests.tars import indexed_elsewhere, numbered, rows, write_tar

pytestmark = pytest.mark.filterwarnings("ignore:feedline goes on without caching")


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def bytes_in(folder):
    return sum(path.stat().st_size for path in files_in(folder))


def gzipped(path, members):
    path.write_bytes(gzip.compress(write_tar(path, members).read_bytes(), 1))
    return path


@pytest.fixture
def shards(tmp_path):
    """A plain remote shard of each kind of sample, and a compressed one; with the samples of each."""
    folder = tmp_path / "shards"
    folder.mkdir()
    paths = [
        write_tar(folder / "small.tar", numbered(100, size=5000)),
        write_tar(folder / "large.tar", numbered(8, size=70_000)),
        gzipped(folder / "packed.tgz", numbered(10)),
    ]
    with serve_http(folder) as server:
        yield server, paths


def everything(data):
    with fl.Loader(data.shuffle(), 16, collate=list, workers=2, backend="thread") as loader:
        return [sample for batch in loader for sample in batch]


@pytest.mark.parametrize("damage", ["emptied", "cut", "flipped", "deleted"])
def test_damaged_entries_are_made_again(shards, cache_dir, damage):
    server, paths = shards
    expected = [everything(fl.read_tar(f"{server.url}/{path.name}")) for path in paths]
    for entry in files_in(cache_dir):
        data = entry.read_bytes()
        entry.unlink()
        if damage != "deleted":
            middle = len(data) // 2
            flipped = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
            entry.write_bytes({"emptied": b"", "cut": data[:middle], "flipped": flipped}[damage])
    script = "import pickle, sys, feedline as fl; from tests.storage.test_cache import everything\n"
    script += "pickle.dump([everything(fl.read_tar(url)) for url in sys.argv[1:]], sys.stdout.buffer)"
    urls = [f"{server.url}/{path.name}" for path in paths]
    assert pickle.loads(subprocess.check_output([sys.executable, "-c", script, *urls])) == expected


def test_the_cache_may_be_deleted_under_a_running_job(shards, cache_dir):
    server, paths = shards
    datasets = [fl.read_tar(f"{server.url}/{path.name}") for path in paths]
    expected = [rows(data) for data in datasets]
    shutil.rmtree(cache_dir)
    assert [rows(data) for data in datasets] == expected


def test_the_cache_keeps_to_its_limit_and_deletes_only_its_own_files(shards, cache_dir, monkeypatch):
    server, paths = shards
    expected = everything(fl.read_tar(paths))
    main(["cache", "clear"])
    ours = next(path for path in (cache_dir / "feedline-v1").iterdir() if len(path.name) == 2)
    local = shutil.copy(paths[0], cache_dir / "small.tar")
    foreign = [cache_dir / "notes.txt", ours / "notes.txt", ours.parent / "drafts" / "notes.txt"]
    for path in foreign:
        path.write_text("mine")
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "300kB")
    data = fl.read_tar([local, f"{server.url}/large.tar", f"{server.url}/packed.tgz"])
    assert everything(data) == expected
    assert 0 < bytes_in(cache_dir / "feedline-v1") <= 300_000
    assert main(["cache", "clear"]) == 0
    assert files_in(cache_dir) == sorted([local, *foreign])


@pytest.mark.parametrize("limit", ["0", "10kB"])
def test_a_limit_below_one_block_works_or_says_what_to_raise(shards, monkeypatch, limit):
    server, paths = shards
    expected = everything(fl.read_tar(paths[:2]))
    main(["cache", "clear"])
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", limit)
    with pytest.warns(RuntimeWarning, match="FEEDLINE_CACHE_SIZE"):
        assert everything(fl.read_tar([paths[0], f"{server.url}/large.tar"])) == expected
    with pytest.raises(fl.SourceError, match=r"packed\.tgz must be decompressed .*raise FEEDLINE_CACHE_SIZE"):
        fl.read_tar(paths[2])


def test_compressed_shards_that_do_not_fit_together_still_load(tmp_path, monkeypatch):
    for shard in range(4):
        gzipped(tmp_path / f"{shard}.tgz", numbered(10, first=10 * shard, size=5000))
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "120kB")
    assert sorted(sample["cls"] for sample in everything(fl.read_tar(tmp_path))) == list(range(40))


def test_the_least_recently_used_blocks_go_first(tmp_path, monkeypatch):
    write_tar(tmp_path / "a.tar", numbered(12, size=70_000))
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "400kB")
    with serve_http(tmp_path) as server:
        data = indexed_elsewhere(f"{server.url}/a.tar")
        server.requests.clear()
        for index in range(1, 12):
            assert (data[0]["cls"], data[index]["cls"]) == (0, index)
            time.sleep(0.011)  # a file's time may be as coarse as the system's tick
        assert len(server.requests) == 12


def test_a_cache_that_cannot_be_made_is_a_warning(tmp_path, monkeypatch):
    path = write_tar(tmp_path / "a.tar", numbered(3))
    monkeypatch.setenv("FEEDLINE_CACHE", str(path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with pytest.warns(RuntimeWarning, match="set FEEDLINE_CACHE to another folder"):
        assert list(fl.read_tar(path).column("cls")) == [0, 1, 2]


@pytest.mark.parametrize("limit", ["lots", "-1", "5 parsecs"])
def test_a_limit_that_is_no_size_is_refused(tmp_path, monkeypatch, limit):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", limit)
    with pytest.raises(fl.ConfigError, match="FEEDLINE_CACHE_SIZE"):
        fl.read_tar(write_tar(tmp_path / "a.tar", numbered(1)))


ON_A_FULL_DISK = """
import os, sys, feedline as fl
from tests.storage.test_cache import everything
cache, url = os.environ["FEEDLINE_CACHE"], sys.argv[1]
with open(f"{cache}/mine", "wb") as file:
    file.write(bytes(int(sys.argv[2])))
for name in ("small.tar", "large.tar"):
    print(sum(sample["cls"] for sample in everything(fl.read_tar(f"{url}/{name}"))))
try:
    fl.read_tar(f"{url}/big.tgz")
except fl.SourceError as error:
    print(error)
print(os.path.getsize(f"{cache}/mine"), os.listdir(f"{cache}/feedline-v1/drafts"))
"""


@pytest.mark.parametrize("taken", [4096, 262144])
def test_a_full_disk_loses_no_sample_and_leaves_no_partial_entry(shards, monkeypatch, taken):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "1GB")
    server, _ = shards
    gzipped(server.folder / "big.tgz", numbered(8, size=70_000))
    # A small file system that only this command sees.
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=256k none "$FEEDLINE_CACHE" && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("a private file system cannot be made here")
    command = [*mount, sys.executable, "-c", ON_A_FULL_DISK, server.url, str(taken)]
    small, large, refusal, left = subprocess.check_output(command, text=True).splitlines()
    assert (small, large, left) == ("4950", "28", f"{taken} []")
    assert "big.tgz must be decompressed" in refusal
    assert "No space left" in refusal


def test_a_writer_killed_midway_blocks_nobody_and_its_draft_is_swept(tmp_path, cache_dir):
    gzipped(tmp_path / "a.tgz", numbered(40, size=100_000))
    gzipped(tmp_path / "b.tgz", numbered(40, size=100_000))
    drafts = cache_dir / "feedline-v1" / "drafts"
    with serve_http(tmp_path) as server, ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        writers = []
        for name in ("a.tgz", "b.tgz"):
            server.faults.extend([None] * 5 + ["stall"])
            script = f"import feedline; feedline.read_tar('{server.url}/{name}')"
            writers.append(stack.enter_context(subprocess.Popen([sys.executable, "-c", script])))
            stack.callback(writers[-1].kill)
            while server.faults and writers[-1].poll() is None:
                time.sleep(0.01)
        assert bytes_in(drafts) >= 2 << 20
        writers[1].kill()
        writers[1].wait()
        waiting = pool.submit(fl.read_tar, f"{server.url}/a.tgz")
        time.sleep(0.1)
        assert not waiting.done()
        writers[0].kill()
        assert rows(waiting.result(60)) == rows(fl.read_tar(tmp_path / "a.tgz"))
    assert files_in(drafts) == []


MEASURES_WHEN_TOLD = """
import sys, feedline as fl

def length(number):
    if number == 0:
        print("building", flush=True)
        sys.stdin.readline()
    return 1

data = fl.from_sequence(range(20_000))
print("asking", flush=True)
data = data.measure(length, cache_key="ones", backend="thread")
print("done", flush=True)
sys.stdin.read()
"""


def test_a_rank_that_waited_for_an_index_goes_on_while_its_builder_uses_it():
    def start():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = stack.enter_context(subprocess.Popen([sys.executable, "-c", MEASURES_WHEN_TOLD], **pipes))
        stack.callback(process.kill)
        assert process.stdout.readline() == "asking\n"
        return process

    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        builder = start()
        assert builder.stdout.readline() == "building\n"
        waiter = start()
        time.sleep(0.5)
        waiter.send_signal(signal.SIGSTOP)  # so that the builder maps the index before the waiter wakes
        os.waitpid(waiter.pid, os.WUNTRACED)
        print(file=builder.stdin, flush=True)
        assert builder.stdout.readline() == "done\n"
        waiter.send_signal(signal.SIGCONT)
        assert pool.submit(waiter.stdout.readline).result(20) == "done\n"


def test_a_decompression_bomb_is_refused_before_it_fills_the_disk(tmp_path, cache_dir, monkeypatch):
    monkeypatch.setattr("feedline.storage._compression.FREE_BYTES", 1 << 20)
    (tmp_path / "a.tar.zst").write_bytes(pyarrow.compress(bytes(32 << 20), "zstd", asbytes=True) * 10)
    with pytest.raises(fl.SourceError, match=r"a\.tar\.zst expands to more than 200 times"):
        fl.read_tar(tmp_path)
    assert bytes_in(cache_dir) < 1000


@pytest.mark.parametrize("backend", ["inline", "thread", "process"])
def test_shared_indexes_serve_a_machine_with_another_path_and_cache(tmp_path, monkeypatch, backend):
    shared, first = tmp_path / "shared", tmp_path / "first"
    first.mkdir()
    for shard in range(3):
        write_tar(first / f"{shard}.tar", numbered(4, first=4 * shard))
    monkeypatch.setenv("FEEDLINE_SHARED_INDEXES", str(shared))
    with indexing_on(backend, 2):
        fl.read_tar(first)
    built = {path: path.stat().st_ino for path in files_in(shared)}
    second = shutil.copytree(first, tmp_path / "second")
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))
    assert list(fl.read_tar(second).column("cls")) == list(range(12))
    assert list(fl.read_tar(second / "1.tar").column("cls")) == [4, 5, 6, 7]
    assert built.items() <= {path: path.stat().st_ino for path in files_in(shared)}.items()
    assert len([path for path in files_in(shared) if path.suffix == ".tar1"]) == 3
    assert files_in(tmp_path / "cache") == []

    times = (second / "1.tar").stat()
    write_tar(second / "1.tar", numbered(3, first=50))
    os.utime(second / "1.tar", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert list(fl.read_tar(second / "1.tar").column("cls")) == [50, 51, 52]


def test_blocks_stay_local_and_a_shared_folder_that_cannot_be_written_is_passed_over(shards, tmp_path, monkeypatch):
    server, paths = shards
    monkeypatch.setenv("FEEDLINE_SHARED_INDEXES", str(tmp_path / "shared"))
    expected = everything(fl.read_tar(server.url))
    assert bytes_in(tmp_path / "shared") < 30_000
    monkeypatch.setenv("FEEDLINE_SHARED_INDEXES", str(paths[0] / "shared"))
    with pytest.warns(RuntimeWarning, match="FEEDLINE_SHARED_INDEXES"):
        assert everything(fl.read_tar(server.url)) == expected
    with warnings.catch_warnings(action="error"):
        fl.read_tar(server.url)


def test_the_cache_command_shows_sizes_and_clears(shards, cache_dir, capsys):
    server, _ = shards
    everything(fl.read_tar(server.url))
    assert main(["cache"]) == 0
    shown = capsys.readouterr().out
    assert all(words in shown for words in (str(cache_dir), "MB in", "remote files", "decompressed", "indexes"))
    assert main(["cache", "clear"]) == main(["cache", "size"]) == 0
    assert "0 bytes in 0 entries" in capsys.readouterr().out
    assert main(["cache", "clear", "--shared"]) == 2


def test_packed_values_survive_concurrent_writers_and_damage_only_loses_them(cache_dir):
    store, keys = BlobStore("test1"), np.arange(4000, dtype=np.uint64) << np.uint64(40)
    blobs = [b"%d" % key * (1 + index % 50) for index, key in enumerate(keys)]
    assert store.is_empty()
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda at: store.put(keys[at : at + 50], blobs[at : at + 50]), range(0, 4000, 50))) == 4000
    store.put(keys[:1], [b"newer"])
    assert store.get(keys) == [b"newer", *blobs[1:]]
    path = max(files_in(cache_dir), key=lambda path: path.stat().st_size)
    data = np.fromfile(path, np.uint8)
    data[np.random.default_rng(0).integers(len(data), size=20_000)] = 255
    data.tofile(path)
    found = store.get(keys[1:])
    assert all(value in (None, blob) for value, blob in zip(found, blobs[1:], strict=True))
    assert 0 < found.count(None) < len(found)
