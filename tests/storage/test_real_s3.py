"""Against a server that is no stand-in, and that checks each signature."""

import os
import shutil

import pytest

import feedline as fl
from tests.servers import serve_seaweedfs
from tests.tars import indexed_elsewhere, numbered, rows, write_tar

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pytest.importorskip("s3fs")
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on PATH: run `micromamba install -c conda-forge seaweedfs`")
    with serve_seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as server:
        yield server


@pytest.fixture
def slow_reads(monkeypatch):
    """The files that s3fs was left to read."""
    from feedline.storage._transports import S3

    names, read = [], S3.read
    monkeypatch.setattr(S3, "read", lambda self, file, *rest: names.append(file.url) or read(self, file, *rest))
    return names


def samples(data, **options):
    with fl.Loader(data.shuffle(), 8, collate=list, **options) as loader:
        return [sample for batch in loader for sample in batch]


def test_objects_and_ranges_come_through_the_native_client(tmp_path, server, slow_reads):
    path = write_tar(tmp_path / "a.tar", numbered(16, size=70_000))
    (images := tmp_path / "images").mkdir()
    for name in [*map(str, range(12)), "1 é", "a+b=c&d", "100%41", "#[x]~'(y)"]:
        (images / f"{name}.jpg").write_bytes(os.urandom(109_000))
    url, options = server.upload(tmp_path), {"storage_options": server.options}
    assert samples(indexed_elsewhere(f"{url}/a.tar", **options), workers=2) == samples(fl.read_tar(path))
    assert samples(fl.read_images(f"{url}/images", **options), workers=2) == samples(fl.read_images(images))
    assert fl.from_sequence([f"{url}/images/0.jpg"]).map(fl.ReadFile(**options))[0] == (images / "0.jpg").read_bytes()
    assert slow_reads == []


def test_a_replaced_object_and_a_wrong_secret_are_named(tmp_path, server):
    path = write_tar(tmp_path / "a.tar", numbered(4, size=70_000))
    url = f"{server.upload(tmp_path)}/a.tar"
    data = indexed_elsewhere(url, storage_options=server.options)
    assert data[0] == rows(fl.read_tar(path))[0]
    server.fs.pipe_file(url, write_tar(path, numbered(4, first=4, size=70_000)).read_bytes())
    with pytest.raises(fl.SourceError, match=r"a\.tar has changed"):
        data[3]
    with pytest.raises(fl.SourceError, match="refused"):
        fl.read_tar(url, storage_options=server.options | {"secret": "wrong-secret"})
