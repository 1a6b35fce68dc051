"""Services that ask for a wait, credentials that fail for a moment, and objects that a store keeps packed."""

import asyncio
import datetime
import gzip
import json
import sys

import pytest

import feedline as fl
from tests import servers
from tests.servers import running, serve_gcs, serve_http, serve_objects
from tests.sources.hub import Hub
from tests.tars import indexed_elsewhere, numbered, rows, write_tar

NOW = "Mon, 01 Jan 2024 00:00:00 GMT"


@pytest.fixture
def waits(monkeypatch):
    """The long waits, which take no time here."""
    from feedline.storage import _remote

    noted = []

    async def sleep(seconds, sleep=asyncio.sleep):
        noted.extend([seconds] * (seconds > 30))
        await sleep(0 if seconds > 30 else seconds)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    monkeypatch.setattr(_remote, "_pauses", {})
    return noted


def answer_with(monkeypatch, headers):
    def answer(self, status, own=None, body=b"", send=servers._Handler._answer):
        send(self, status, headers if status in (429, 503) else own, body)

    monkeypatch.setattr(servers._Handler, "_answer", answer)
    monkeypatch.setattr(servers._Handler, "date_time_string", lambda *_: NOW)


@pytest.mark.parametrize("opening", [True, False])
@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (429, {"Retry-After": "280"}),
        (503, {"Retry-After": "Mon, 01 Jan 2024 00:04:40 GMT"}),
        (429, {"RateLimit": '"day";r=90;t=9000, "resolvers";r=0;t=280'}),
    ],
)
def test_a_server_that_asks_for_a_wait_gets_it_and_the_user_is_told(
    tmp_path, monkeypatch, waits, status, headers, opening
):
    expected = rows(fl.read_tar(write_tar(tmp_path / "a.tar", numbered(1, size=300_000))))
    answer_with(monkeypatch, headers)
    with serve_http(tmp_path) as server:
        data = None if opening else indexed_elsewhere(f"{server.url}/a.tar")
        server.faults.extend([status] * 2)
        with pytest.warns(
            UserWarning, match=r"127\.0\.0\.1:\d+ is limiting requests, and feedline waits 280 s"
        ) as said:
            assert rows(fl.read_tar(f"{server.url}/a.tar") if opening else data) == expected
    assert len(said) == 1
    assert 270 < waits[0] <= 285


def test_other_requests_keep_the_wait_too(tmp_path, monkeypatch, waits):
    answer_with(monkeypatch, {"Retry-After": "280"})
    for name in "ab":
        (tmp_path / name).write_text(name)
    with serve_http(tmp_path) as server:
        data = fl.from_sequence(["a", "b"]).map(fl.ReadFile(server.url))
        server.faults.append(429)
        with pytest.warns(UserWarning, match="waits 280 s"):
            assert data[0] == b"a"
        waits.clear()
        assert data[1] == b"b"
    assert waits


def test_a_wait_of_hours_is_an_error_at_once(tmp_path, monkeypatch, waits):
    answer_with(monkeypatch, {"Retry-After": "86400"})
    write_tar(tmp_path / "a.tar", numbered(1))
    with serve_http(tmp_path) as server:
        server.always = 429
        with pytest.raises(fl.SourceError, match=r"a\.tar: its server asks for a wait of 86,400 s"):
            fl.read_tar(f"{server.url}/a.tar")
    assert (waits, len(server.requests)) == ([], 1)


@pytest.mark.parametrize("size", [70_000, 300_000])
def test_a_web_address_on_the_hub_is_resolved_once_for_each_signature(tmp_path, size):
    (folder := tmp_path / "ann/private/main").mkdir(parents=True)
    expected = rows(fl.read_tar(write_tar(folder / "a.tar", numbered(8, size=size))))
    with running(Hub(tmp_path, "dummy")) as hub, hub.serve_cdn():
        hub.large, options = 0, {"headers": {"Authorization": "Bearer dummy"}}
        data = indexed_elsewhere(f"{hub.url}/datasets/ann/private/resolve/main/a.tar", storage_options=options)
        hub.asked.clear()
        assert [data[index] for index in range(4)] == expected[:4]
        hub.signature += 1
        assert [data[index] for index in range(4, 8)] == expected[4:]
    assert hub.asked.count("resolve") <= 3
    assert not hub.cdn_got_token


def test_a_file_that_is_opened_again_is_not_read_from_the_address_of_its_old_version(tmp_path):
    class HandsOver(servers._Handler):
        def do_GET(self):
            self._answer(302, {"Location": f"{cdn.url}/{self.server.version}.tar"})

        do_HEAD = do_GET

    with serve_http(tmp_path) as hub, serve_http(tmp_path) as cdn:
        hub.RequestHandlerClass = HandsOver
        for hub.version in (1, 2):
            path = write_tar(tmp_path / f"{hub.version}.tar", numbered(2 + hub.version, size=70_000))
            assert rows(indexed_elsewhere(f"{hub.url}/resolve/main/a.tar")) == rows(fl.read_tar(path))


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """Its one object is `s3://bucket/a.tar`. Only the test's own files give credentials."""
    pytest.importorskip("s3fs")
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "PROFILE"):
        monkeypatch.delenv(f"AWS_{name}", raising=False)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "absent"))
    (tmp_path / "bucket").mkdir()
    with serve_objects(tmp_path) as server:
        server.expected = rows(fl.read_tar(write_tar(tmp_path / "bucket/a.tar", numbered(2, size=70_000))))
        yield server


GIVE_KEYS = """
import os, sys, time
folder = os.path.dirname(__file__)
if os.path.exists(f"{folder}/stall"):
    os.rename(f"{folder}/stall", f"{folder}/stalling")
    deadline = time.monotonic() + 30
    while os.path.exists(f"{folder}/stalling") and time.monotonic() < deadline:
        time.sleep(0.02)
    open(f"{folder}/answered", "w").close()
if failures := [name for name in os.listdir(folder) if name.startswith("fail")]:
    os.remove(f"{folder}/{failures[0]}")
    sys.exit("the identity service is down")
print(open(f"{folder}/keys").read())
"""


def give_keys(folder, key, failures):
    """They expire so soon that each request renews them."""
    soon = (datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=8)).isoformat()
    keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "dummy", "Expiration": soon}
    (folder / "keys").write_text(json.dumps(keys))
    (folder / "give.py").write_text(GIVE_KEYS)
    (folder / "config").write_text(f"[default]\ncredential_process = {sys.executable} -IS {folder}/give.py\n")
    for number in range(failures):
        (folder / f"fail-{number}").touch()


def test_a_failed_renewal_of_credentials_is_tried_again(bucket, tmp_path):
    give_keys(tmp_path, "first-key", 1)
    data = indexed_elsewhere("s3://bucket/a.tar", storage_options={"endpoint_url": bucket.url})
    give_keys(tmp_path, "second-key", 2)
    assert data[0] == bucket.expected[0]
    assert not list(tmp_path.glob("fail*"))
    give_keys(tmp_path, "third-key", 0)
    assert data[1] == bucket.expected[1]
    assert "Credential=third-key/" in bucket.heard[-1][2]["Authorization"]


def test_a_renewal_of_credentials_that_stalls_is_given_up_and_tried_again(bucket, tmp_path, monkeypatch):
    give_keys(tmp_path, "first-key", 0)
    data = indexed_elsewhere("s3://bucket/a.tar", storage_options={"endpoint_url": bucket.url})
    monkeypatch.setenv("FEEDLINE_READ_TIMEOUT", "1")
    (tmp_path / "stall").touch()
    assert data[0] == bucket.expected[0]
    assert not (tmp_path / "answered").exists()
    (tmp_path / "stalling").unlink()


def test_credentials_that_were_absent_at_first_are_looked_for_again(bucket, monkeypatch):
    options = {"endpoint_url": bucket.url}
    with pytest.raises(fl.SourceError, match=r"refused \(Unable to locate credentials\)"):
        fl.read_tar("s3://bucket/a.tar", storage_options=options)
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.setenv(f"AWS_{name}", "dummy")
    assert rows(fl.read_tar("s3://bucket/a.tar", storage_options=options)) == bucket.expected


@pytest.mark.heavy
@pytest.mark.parametrize("unpacked_by", ["server", "client"])
def test_objects_that_gcs_keeps_gzip_encoded_are_read(tmp_path, monkeypatch, unpacked_by):
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "0")
    pytest.importorskip("gcsfs")
    (stored := tmp_path / "stored").mkdir()
    write_tar(tmp_path / "a.tar", numbered(5, size=70_000))
    (tmp_path / "a.bmp").write_bytes(b"pixels" * 99)
    for name in ("a.tar", "a.bmp"):
        (stored / name).write_bytes(gzip.compress((tmp_path / name).read_bytes()))

    def send_file(self, name, target):
        is_packed = unpacked_by == "client" and "gzip" in self.headers.get("Accept-Encoding", "")
        headers = {"X-Goog-Generation": target.stat().st_mtime_ns} | ({"Content-Encoding": "gzip"} if is_packed else {})
        self._answer(200, headers, (target if is_packed else tmp_path / name).read_bytes())

    monkeypatch.setattr(servers._GcsHandler, "_send_file", send_file)
    with serve_gcs(stored, contentEncoding="gzip") as server:
        options = {"storage_options": server.options}
        assert rows(fl.read_tar("gs://bucket/a.tar", **options)) == rows(fl.read_tar(tmp_path / "a.tar"))
        assert rows(fl.read_tar("gs://bucket", **options)) == rows(fl.read_tar(tmp_path / "a.tar"))
        assert fl.read_images("gs://bucket", **options)[0]["image"] == b"pixels" * 99
        assert fl.from_sequence(["gs://bucket/a.bmp"]).map(fl.ReadFile(**options))[0] == b"pixels" * 99
