"""Ranks are processes that open a folder when they are told to, and say how many folders they listed."""

import json
import os
import subprocess
import sys
import threading
import time
import types

import pytest

from tests.servers import serve_http
from tests.tars import numbered, write_tar

RANK = """
import json, sys, warnings, feedline as fl
from feedline._native import files
from feedline.storage import _claims

_claims._QUIET_SECONDS, list_folder, listed = 0, files.list_folder, []
files.list_folder = lambda path: (listed.append(path), list_folder(path))[1]
fl.read_images
print(flush=True)
for line in sys.stdin:
    root, cached, shards = json.loads(line)
    listed.clear()
    _claims._say_waiting.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        if shards:
            count = len(fl.read_tar(root))
            print(json.dumps([count, [str(warning.message) for warning in caught]]), flush=True)
            continue
        data = fl.read_images(root)
        count = sum(path.startswith(root.encode()) for path in listed)
        data = data.cache(cache_key="rows", backend="thread") if cached else data
        rows = {sample["path"]: sample["image"].decode() for sample in data}
    print(json.dumps([count, rows, [str(warning.message) for warning in caught]]), flush=True)
"""
ROWS = {"cat/a.jpg": "one", "cat/old/b.jpg": "two", "dog/c.jpg": "six"}
FOLDERS = 4


class Rank(subprocess.Popen):
    def __init__(self, **variables):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        super().__init__([sys.executable, "-c", RANK], text=True, env=environment, **pipes)
        self.stdout.readline()

    def ask(self, root, cached=False, shards=False):
        print(json.dumps([str(root), cached, shards]), file=self.stdin, flush=True)

    def answer(self):
        return tuple(json.loads(self.stdout.readline() or pytest.fail(self.stderr.read())))

    def open(self, root, cached=False):
        self.ask(root, cached)
        return self.answer()


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    """Two ranks that share a cache, and two that share only their indexes."""
    folder = tmp_path_factory.mktemp("machines")
    common = {"FEEDLINE_SHARED_INDEXES": folder / "shared"}
    with (
        Rank(FEEDLINE_CACHE=folder / "a") as first,
        Rank(FEEDLINE_CACHE=folder / "a") as second,
        Rank(FEEDLINE_CACHE=folder / "b", **common) as third,
        Rank(FEEDLINE_CACHE=folder / "c", **common) as fourth,
    ):
        yield {"machine": (first, second), "cluster": (third, fourth)}


@pytest.fixture(params=["machine", "cluster"])
def ranks(request, machines):
    return machines[request.param]


@pytest.fixture
def root(tmp_path):
    for name, text in ROWS.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    time.sleep(0.05 if tmp_path.stat().st_ctime_ns % 10**9 else 2.1)  # a tick of the file system's clock
    return tmp_path


def test_one_rank_lists_for_all_at_each_opening(ranks, root):
    for first, second in (ranks, ranks[::-1]):
        assert first.open(root) == (FOLDERS, ROWS, [])
        assert second.open(root) == (0, ROWS, [])


def test_a_rank_that_opens_a_folder_again_lists_it_again(ranks, root):
    assert ranks[0].open(root) == ranks[0].open(root) == (FOLDERS, ROWS, [])


@pytest.mark.heavy
def test_a_later_job_lists_for_itself(root):
    for _ in range(2):
        with Rank() as rank:
            assert rank.open(root) == (FOLDERS, ROWS, [])


@pytest.mark.parametrize("change", ["added", "removed", "replaced"])
def test_a_listing_is_not_taken_once_a_name_has_changed(ranks, root, change):
    ranks[0].open(root)
    name = "cat/old/new.jpg" if change == "added" else "cat/old/b.jpg"
    expected = ROWS | {name: "new"}
    (root / "cat/old/.part").write_text("new")
    (root / "cat/old/.part").rename(root / name)
    if change == "removed":
        (root / name).unlink()
        del expected[name]
    assert ranks[1].open(root) == (FOLDERS, expected, [])


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("text", ["ten", "longer"])
def test_a_file_rewritten_since_the_listing_gives_its_new_bytes(ranks, root, text, cached):
    ranks[0].open(root, cached)
    (root / "dog/c.jpg").write_text(text)
    listed, rows, warned = ranks[1].open(root, cached)
    assert (listed, rows) == (0, ROWS | {"dog/c.jpg": text})
    assert ["has another size" in message for message in warned] == [True] * (text == "longer")


def open_together(ranks, server, url, **how):
    """The second rank opens the folder while the first is still asking for sizes."""
    server.requests.clear()
    reached, opened = threading.Event(), threading.Event()
    server.gate = types.SimpleNamespace(wait=lambda: (reached.set(), opened.wait(60)))
    ranks[0].ask(url, **how)
    assert reached.wait(60)
    ranks[1].ask(url, **how)
    while "feedline: waiting for process" not in (ranks[1].stderr.readline() or pytest.fail("it has ended")):
        pass
    opened.set()
    return [rank.answer() for rank in ranks]


def test_a_remote_listing_serves_the_ranks_that_wait_for_it_and_no_later_one(ranks, root):
    with serve_http(root) as server:
        ranks[0].open(server.url)
        (root / "dog/c.jpg").write_text("ten")
        expected = ROWS | {"dog/c.jpg": "ten"}
        assert ranks[1].open(server.url)[1] == expected
        assert [answer[1] for answer in open_together(ranks, server, server.url)] == [expected] * 2
        asking_for_sizes = [request for request in server.requests if request.stop < len("one")]
        assert len(asking_for_sizes) == len(ROWS)


@pytest.mark.parametrize("pattern", ["", "*.tar"])
def test_a_remote_folder_of_shards_is_listed_once_for_the_ranks_that_open_it_together(ranks, tmp_path, pattern):
    for number, name in enumerate(["a.tar", "b.tar", "c.tar.part"]):
        write_tar(tmp_path / name, numbered(2, first=2 * number))
    with serve_http(tmp_path) as server:
        first, second = open_together(ranks, server, f"{server.url}/{pattern}", shards=True)
        assert first == second
        assert (first[0], "c.tar.part" in "".join(first[1])) == (4, not pattern)
        assert sum(request.stop == 1 for request in server.requests) == 2
        (tmp_path / "c.tar.part").rename(tmp_path / "c.tar")
        ranks[1].ask(f"{server.url}/{pattern}", shards=True)
        assert ranks[1].answer() == (6, [])
