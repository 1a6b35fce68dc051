"""The cache on the file systems of clusters, whose locks are simulated in each process that a test starts."""

import contextlib
import gzip
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest

import feedline as fl
from feedline.sources import _indexing
from feedline.storage import _claims
from tests.servers import serve_http
from tests.tars import indexed_elsewhere, numbered, write_tar

# As `sitecustomize`, so that workers get it too.
SIMULATION = """
import errno, fcntl, os

flock, uname, locks = fcntl.flock, os.uname(), os.environ.get("LOCKS")

def simulated(file, mode):
    fd = file if isinstance(file, int) else file.fileno()
    if not os.readlink(f"/proc/self/fd/{fd}").startswith(os.environ["MOUNT"]):
        return flock(fd, mode)
    if locks == "none":
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if locks == "nfs" and mode & fcntl.LOCK_EX and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))
    if locks != "node":  # a node of one process, which sees nobody else's locks
        flock(fd, mode)

fcntl.flock = simulated
os.uname = lambda: os.uname_result((uname[0], os.environ.get("NODE", uname[1]), *uname[2:]))
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the simulation needs /proc")


@pytest.fixture
def start(tmp_path, cache_dir):
    """Starts a script in a process that sees the cache's folder with the given `LOCKS`, on the given `NODE`."""
    for name in ("site", "temporary"):
        (tmp_path / name).mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(SIMULATION)
    common = {"PYTHONPATH": tmp_path / "site", "TMPDIR": tmp_path / "temporary", "MOUNT": cache_dir}

    def start(script, *arguments, prefix=(), **variables):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [*prefix, sys.executable, "-c", script, *map(str, arguments)]
        environment = os.environ | {name: str(value) for name, value in (common | variables).items()}
        process = stack.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes))
        stack.callback(process.kill)
        return process

    with contextlib.ExitStack() as stack:
        yield start


def finish(process, line="\n"):
    output, errors = process.communicate(line, 120)
    assert process.returncode == 0, errors
    return output, errors


def gzipped(path, members):
    path.write_bytes(gzip.compress(write_tar(path, members).read_bytes(), 1))
    return path


# Decompresses a shard, and if asked to, pauses when half of the copy is written.
DECOMPRESSES = """
import sys, feedline as fl
from feedline.storage import _claims, _store
from tests.tars import numbered

_claims._BEAT_SECONDS, _claims._QUIET_SECONDS, _claims._STALLED_SECONDS = 0.05, 0.1, float(sys.argv[3])
write = _store.Draft.write

def pausing(draft, data):
    if draft.path.endswith("copy1") and draft.tell() == 1 << 20:
        print("halfway", flush=True)
        sys.stdin.readline()
    return write(draft, data)

if sys.argv[2] == "pause":
    _store.Draft.write = pausing
assert [sample["bin"] for sample in fl.read_tar(sys.argv[1])] == list(numbered(30, size=100_000).values())[::2]
"""


@pytest.fixture
def packed(tmp_path):
    return gzipped(tmp_path / "a.tgz", numbered(30, size=100_000))


@pytest.mark.parametrize("second_node", ["a", "b"], ids=["nodes of one name", "two nodes"])
def test_nodes_that_do_not_see_each_others_locks_publish_whole_entries(start, packed, cache_dir, second_node):
    first = start(DECOMPRESSES, packed, "pause", 60, LOCKS="node", NODE="a")
    assert first.stdout.readline() == "halfway\n"
    first.send_signal(signal.SIGSTOP)
    second = start(DECOMPRESSES, packed, "pause", 0, LOCKS="node", NODE=second_node)
    assert second.stdout.readline() == "halfway\n"
    first.send_signal(signal.SIGCONT)
    finish(first)
    second.kill()
    [copy] = cache_dir.glob("*/??/*.copy1")
    assert copy.read_bytes() == gzip.decompress(packed.read_bytes())


@pytest.mark.heavy
@pytest.mark.parametrize("locks", ["node", "none"])
def test_a_node_waits_for_anothers_index_though_it_cannot_see_its_lock(start, packed, tmp_path, locks):
    shared = {"LOCKS": locks, "MOUNT": tmp_path / "shared", "FEEDLINE_SHARED_INDEXES": tmp_path / "shared"}
    first = start(DECOMPRESSES, packed, "pause", 60, NODE="a", **shared)
    assert first.stdout.readline() == "halfway\n"
    script = "import sys, feedline as fl; from feedline.storage import _claims; _claims._QUIET_SECONDS = 0\n"
    script += "print(len(fl.read_tar(sys.argv[1])))"
    second = start(script, packed, NODE="b", FEEDLINE_CACHE=tmp_path / "own", **shared)
    assert f"waiting for process {first.pid} on a," in second.stderr.readline()
    finish(first)
    assert finish(second) == ("30\n", "")
    assert not list((tmp_path / "own").rglob("*.copy1"))


def test_a_suspended_builder_is_named_and_then_passed_over(start, packed, cache_dir):
    builder = start(DECOMPRESSES, packed, "pause", 60)
    assert builder.stdout.readline() == "halfway\n"
    builder.send_signal(signal.SIGSTOP)
    errors = finish(start(DECOMPRESSES, packed, "go", 0.3))[1]
    assert f"feedline: waiting for process {builder.pid} on {os.uname().nodename}" in errors
    assert "does the work itself" in errors
    entries = {path: path.stat().st_ino for path in cache_dir.glob("*/??/*")}
    builder.send_signal(signal.SIGCONT)
    finish(builder)
    assert {path: path.stat().st_ino for path in cache_dir.glob("*/??/*")} == entries
    assert not list(cache_dir.glob("*/drafts/*"))


@pytest.mark.heavy
def test_a_slow_builder_keeps_its_claim_fresh(start, packed, cache_dir):
    builder = start(DECOMPRESSES, packed, "pause", 60)
    assert builder.stdout.readline() == "halfway\n"
    [claim] = cache_dir.glob("*/drafts/*.tars1.claim")
    os.utime(claim, (0, 0))
    deadline = time.monotonic() + 60
    while not claim.stat().st_mtime:
        assert time.monotonic() < deadline
        time.sleep(0.01)


HOLDS_CLAIMS = """
import fcntl, os, sys
files = [open(path, "w") for path in sys.argv[1:]]
for file in files:
    fcntl.flock(file, fcntl.LOCK_EX)
print("holding", flush=True)
sys.stdin.readline()
"""


def test_a_job_suspended_while_it_fetches_or_evicts_is_passed_over(start, tmp_path, cache_dir, monkeypatch):
    write_tar(tmp_path / "a.tar", numbered(3))
    monkeypatch.setattr(_claims, "_BEAT_SECONDS", 0.03)
    monkeypatch.setattr(_claims, "_STALLED_SECONDS", 0.1)
    with serve_http(tmp_path) as server:
        fl.read_tar(f"{server.url}/a.tar")
        names = ["usage", *(path.name for path in cache_dir.glob("*/??/*.piece1"))]
        data = indexed_elsewhere(f"{server.url}/a.tar")
        holder = start(HOLDS_CLAIMS, *(cache_dir / "feedline-v1" / "drafts" / f"{name}.claim" for name in names))
        assert holder.stdout.readline() == "holding\n"
        monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "1GB")  # so that this process has no room reserved
        with pytest.warns(RuntimeWarning, match="does the work itself"):
            assert [sample["cls"] for sample in data] == [0, 1, 2]
    assert len(names) > 1
    assert not list(cache_dir.glob("*/drafts/*"))


def test_on_nfs_a_mapped_index_is_never_evicted(start, tmp_path, cache_dir):
    data = fl.read_tar(write_tar(tmp_path / "a.tar", numbered(2000, size=1)))
    finish(start("from feedline.cli._main import main; main(['cache', 'clear'])", LOCKS="nfs"))
    assert [path.suffix for path in cache_dir.glob("*/??/*")] == [".tars1"]
    assert data[1999]["cls"] == 1999


TRAINS = """
import sys, feedline as fl
data = fl.read_tar(sys.argv[1]).shuffle()
with fl.Loader(data, 16, collate=list, workers=2, backend="process") as loader:
    print(sum(sample["cls"] for batch in loader for sample in batch))
"""


@pytest.mark.parametrize("home", ["without locks", pytest.param("read-only", marks=pytest.mark.heavy)])
def test_a_home_that_cannot_hold_the_cache_gives_way_to_a_scratch_folder(start, tmp_path, home):
    (folder := tmp_path / "shards").mkdir()
    write_tar(folder / "a.tar", numbered(100, size=5000))
    gzipped(folder / "b.tgz", numbered(10, first=100))
    options = {"LOCKS": "none"} if home == "without locks" else {"prefix": read_only_cache()}
    with serve_http(folder) as server:
        output, errors = finish(start(TRAINS, server.url, **options))
        assert server.bytes_sent < 1.2 * sum(path.stat().st_size for path in folder.iterdir())
    assert int(output) == sum(range(110))
    assert errors.count("Warning:") == errors.count(f"{tmp_path}/temporary/feedline-{os.geteuid()} instead") == 1


def read_only_cache():
    """A prefix for a command, which alone sees the cache's folder so."""
    mount = 'mount --bind -o ro "$FEEDLINE_CACHE" "$FEEDLINE_CACHE" && exec "$@"'
    prefix = ["unshare", "-rm", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("a private file system cannot be made here")
    return prefix


@pytest.mark.heavy
def test_what_a_read_only_cache_holds_is_still_used(start, tmp_path):
    (folder := tmp_path / "shards").mkdir()
    write_tar(folder / "a.tar", numbered(100, size=5000))
    gzipped(folder / "b.tgz", numbered(10, first=100))
    script = "import sys, feedline as fl; print(sum(sample['cls'] for sample in fl.read_tar(sys.argv[1])))"
    with serve_http(folder) as server:
        expected = sum(sample["cls"] for sample in fl.read_tar(server.url))
        server.requests.clear()
        assert int(finish(start(script, server.url, prefix=read_only_cache()))[0]) == expected
        assert server.bytes_sent < 100


@pytest.mark.parametrize("planted", ["a link", "open to all"])
def test_a_scratch_folder_that_others_could_fill_is_passed_over(tmp_path, monkeypatch, planted):
    (theirs := tmp_path / "theirs").mkdir()
    name = f"feedline-{os.geteuid()}"
    if planted == "a link":
        (tmp_path / name).symlink_to(theirs)
    else:
        theirs = theirs.rename(tmp_path / name)
        theirs.chmod(0o777)
    path = write_tar(tmp_path / "a.tar", numbered(3))
    monkeypatch.setenv("FEEDLINE_CACHE", str(path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("feedline.storage._cache_folder._TEMPORARY_FOLDERS", [tmp_path / "next"])
    with pytest.warns(RuntimeWarning, match=f"next/{name} instead"):
        assert len(fl.read_tar(path)) == 3
    assert not list(theirs.iterdir())


@pytest.mark.filterwarnings("ignore:feedline goes on without caching")
@pytest.mark.parametrize("limit", ["0", "60kB"])
@pytest.mark.parametrize("kind", ["tar", "jsonl", "tokens"])
def test_without_room_for_the_indexes_opening_fetches_the_data_once(tmp_path, monkeypatch, kind, limit):
    monkeypatch.setattr(_indexing, "_MAX_OPEN", 8)
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", limit)
    for shard in range(24):
        if kind == "tar":
            write_tar(tmp_path / f"{shard}.tar", numbered(4, size=10_000))
        elif kind == "jsonl":
            (tmp_path / f"{shard}.jsonl").write_text(f'{{"text": "{"a" * 100_000}"}}\n' * 4)
        else:
            np.tile(np.append(np.full(199_999, 7), 0), 4).astype("u2").tofile(tmp_path / f"{shard}.bin")
    read = {
        "tar": fl.read_tar,
        "jsonl": fl.read_jsonl,
        "tokens": lambda url: fl.read_tokens(url, dtype="uint16", eos=0),
    }
    with serve_http(tmp_path) as server:
        assert len(read[kind](server.url)) == 96
        assert server.bytes_sent < 1.3 * sum(path.stat().st_size for path in tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:feedline goes on without caching")
@pytest.mark.parametrize("kind", ["tar", pytest.param("jsonl", marks=pytest.mark.heavy)])
def test_without_a_cache_workers_get_the_index_and_do_not_build_it(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "0")
    if kind == "tar":
        path = write_tar(tmp_path / "a.tar", numbered(64, size=70_000))
    else:
        (path := tmp_path / "a.jsonl").write_text("".join(f'{{"cls": {n}, "a": "{"a" * 9999}"}}\n' for n in range(64)))
    with serve_http(tmp_path) as server:
        data = getattr(fl, f"read_{kind}")(server.url)
        server.requests.clear()
        with fl.Loader(data, 8, collate=list, workers=2, backend="process") as loader:
            assert [sample["cls"] for batch in loader for sample in batch] == list(range(64))
        # The loader reads on into the next epoch, and each worker keeps a text file whole.
        assert server.bytes_sent < 2.5 * path.stat().st_size


def epoch_warnings(data, **options):
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        fl.Loader(data, 32, collate=list, **options) as loader,
    ):
        for _ in range(2):
            assert sorted(sample["cls"] for batch in loader for sample in batch) == list(range(len(data)))
    return [str(warning.message) for warning in caught]


@pytest.mark.heavy
@pytest.mark.parametrize(("suffix", "backend"), [("tar", "process"), ("tgz", "thread")])
def test_a_cache_too_small_for_the_order_gets_one_warning_with_the_remedy(tmp_path, monkeypatch, suffix, backend):
    for shard in range(8):
        members = numbered(32, first=32 * shard, size=10_000)
        (write_tar if suffix == "tar" else gzipped)(tmp_path / f"{shard}.{suffix}", members)
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "1MB")
    with serve_http(tmp_path) as server:
        data = fl.read_tar(server.url)
        assert epoch_warnings(data, workers=0) == []
        [message] = epoch_warnings(data.shuffle(lanes=0), workers=2, backend=backend)
    assert all(words in message for words in ("too small", "FEEDLINE_CACHE_SIZE from 1 MB", "lanes=", "stream=True"))
