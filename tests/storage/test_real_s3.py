"""Against a server that is no stand-in, and that checks each signature."""

import os
import shutil
import subprocess

import pytest

import feedline as fl
from tests.servers import serve_real_s3
from tests.tars import indexed_elsewhere, numbered, rows, write_tar

pytestmark = pytest.mark.heavy


@pytest.fixture
def options(tmp_path):
    pytest.importorskip("s3fs")
    if not shutil.which("rclone") or b"--auth-key" not in subprocess.getoutput("rclone serve s3 --help").encode():
        pytest.skip("needs rclone 1.65 or later on PATH: `micromamba install -c conda-forge rclone`")
    (tmp_path / "bucket").mkdir()
    with serve_real_s3(tmp_path) as options:
        yield options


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


def test_objects_and_ranges_come_through_the_native_client(tmp_path, options, slow_reads):
    write_tar(tmp_path / "bucket/a.tar", numbered(40, size=70_000))
    (images := tmp_path / "bucket/images").mkdir()
    for name in [*map(str, range(40)), "1 é", "a+b=c&d", "100%41", "#?[x]~*'(y)"]:
        (images / f"{name}.jpg").write_bytes(os.urandom(109_000))
    tars = indexed_elsewhere("s3://bucket/a.tar", storage_options=options)
    assert samples(tars, workers=2, backend="thread") == samples(fl.read_tar(tmp_path / "bucket/a.tar"))
    remote = fl.read_images("s3://bucket/images", storage_options=options)
    assert samples(remote, workers=2, backend="process") == samples(fl.read_images(images))
    assert (
        fl.from_sequence(["s3://bucket/images/0.jpg"]).map(fl.ReadFile(storage_options=options))[0]
        == remote[1]["image"]
    )
    assert slow_reads == []


def test_a_replaced_object_and_a_wrong_secret_are_named(tmp_path, options):
    write_tar(tmp_path / "bucket/a.tar", numbered(4, size=70_000))
    data = indexed_elsewhere("s3://bucket/a.tar", storage_options=options)
    assert data[0] == rows(fl.read_tar(tmp_path / "bucket/a.tar"))[0]
    write_tar(tmp_path / "bucket/a.tar", numbered(4, first=4, size=70_000))
    with pytest.raises(fl.SourceError, match=r"a\.tar has changed"):
        data[3]
    with pytest.raises(fl.SourceError, match="refused"):
        fl.read_tar("s3://bucket/a.tar", storage_options=options | {"secret": "wrong-secret"})
