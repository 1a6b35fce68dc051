"""The native client gives what fsspec's clients give, and is used only where it can follow the user's options."""

import multiprocessing
import os
import subprocess
import sys

import pytest

import feedline as fl
from tests import servers
from tests.servers import serve_gcs, serve_http, serve_objects
from tests.tars import indexed_elsewhere, numbered, rows, write_tar

SIZE = 300_000


def shard(folder, name="a.tar", first=0):
    (folder / name).parent.mkdir(exist_ok=True)
    return rows(fl.read_tar(write_tar(folder / name, numbered(2, first=first, size=SIZE))))


def opened(server, url, **options):
    data = indexed_elsewhere(url, storage_options=options)
    server.heard.clear()
    return data


def gets(server):
    return [(target, headers) for method, target, headers in server.heard if method == "GET"]


def clients(server):
    return {"native" if "object_store" in headers["User-Agent"] else "fsspec" for _, headers in gets(server)}


@pytest.fixture
def web(tmp_path):
    with serve_http(tmp_path) as server:
        yield server


@pytest.fixture
def bucket(tmp_path):
    pytest.importorskip("s3fs")
    with serve_objects(tmp_path) as server:
        yield server


def test_the_users_headers_go_with_native_requests(web):
    expected, web.authorization = shard(web.folder), "Bearer x"
    data = opened(web, f"{web.url}/a.tar", headers={"Authorization": "Bearer x", "X-Team": "a"})
    assert rows(data) == expected
    assert clients(web) == {"native"}
    assert {(headers["X-Team"], headers["Accept-Encoding"]) for _, headers in gets(web)} == {("a", "identity")}


@pytest.mark.parametrize(
    ("name", "path", "client"),
    [
        ("é 1.tar", "%C3%A9%201.tar", "native"),
        ("a+(b),=@.tar", "a+(b),=@.tar", "native"),
        ("a+b.tar", "a%2Bb.tar", "fsspec"),
        ("a%41.tar", "a%2541.tar", "fsspec"),
        ("a.tar", "/a.tar", "fsspec"),
        ("a.tar", "a.tar?version=1", "fsspec"),
    ],
)
def test_a_url_is_sent_as_it_was_written(web, name, path, client):
    expected = shard(web.folder, name)
    assert rows(opened(web, f"{web.url}/{path}")) == expected
    assert {target for target, _ in gets(web)} == {"/" + path.lstrip("/")}
    assert clients(web) == {client}


def test_an_option_or_a_proxy_that_the_native_client_would_not_follow_keeps_it_out(web, monkeypatch):
    expected = shard(web.folder)
    assert rows(opened(web, f"{web.url}/a.tar", cookies={"a": "b"})) == expected
    assert {headers["Cookie"] for _, headers in gets(web)} == {"a=b"}
    with serve_http(web.folder) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert rows(opened(web, f"{web.url}/a.tar", headers={"X-Route": "proxy"})) == expected
        assert (clients(web), clients(proxy)) == (set(), {"fsspec"})


@pytest.mark.parametrize("fault", ["cut", "stall", "drop", 503, 403])
def test_a_native_read_that_fails_is_finished_by_the_other_client(web, monkeypatch, fault):
    monkeypatch.setenv("FEEDLINE_READ_TIMEOUT", "1" if fault == "stall" else "30")
    expected = shard(web.folder)
    data = opened(web, f"{web.url}/a.tar")
    web.faults.append(fault)
    assert data[0] == expected[0]
    assert clients(web) == {"native", "fsspec"}


@pytest.mark.parametrize("version", ["ETag", "Last-Modified", "S3"])
def test_a_native_read_notices_a_replacement_of_the_same_size(tmp_path, request, monkeypatch, version):
    expected = shard(tmp_path, "bucket/a.tar")
    server = request.getfixturevalue("bucket" if version == "S3" else "web")
    if version == "Last-Modified":
        monkeypatch.setattr(servers._Handler, "_versions", lambda self, s: {version: self.date_time_string(s.st_mtime)})
    url, options = ("s3:/", server.options) if version == "S3" else (server.url, {})
    data = opened(server, f"{url}/bucket/a.tar", **options)
    assert data[0] == expected[0]
    assert clients(server) == {"native"}
    shard(tmp_path, "bucket/a.tar", first=2)
    os.utime(tmp_path / "bucket/a.tar", (5, 5))
    with pytest.raises(fl.SourceError, match=r"a\.tar has changed"):
        data[1]


def test_a_profile_gives_the_keys_region_and_endpoint_whatever_the_environment_says(bucket, web, tmp_path, monkeypatch):
    expected = shard(tmp_path, "bucket/a.tar")
    keys = "aws_access_key_id = from-profile\naws_secret_access_key = dummy"
    (tmp_path / "config").write_text(f"[profile team]\nregion = eu-north-1\n{keys}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"):
        monkeypatch.setenv(f"AWS_{name}", "from-environment")
    for name in ("ENDPOINT", "ENDPOINT_URL", "ENDPOINT_URL_S3"):
        monkeypatch.setenv(f"AWS_{name}", web.url)
    for name in ("SKIP_SIGNATURE", "REQUEST_PAYER"):
        monkeypatch.setenv(f"AWS_{name}", "true")
    assert rows(opened(bucket, "s3://bucket/a.tar", profile="team", endpoint_url=bucket.url)) == expected
    assert (clients(bucket), web.heard) == ({"native"}, [])
    for _, headers in gets(bucket):
        assert "Credential=from-profile/" in headers["Authorization"]
        assert "/eu-north-1/s3/" in headers["Authorization"]
        assert (headers["X-Amz-Security-Token"], headers["X-Amz-Request-Payer"]) == (None, None)


@pytest.mark.parametrize(
    ("options", "header", "value", "client"),
    [
        ({"anon": True}, "Authorization", None, "native"),
        ({"token": "dummy-token"}, "X-Amz-Security-Token", "dummy-token", "native"),
        ({"requester_pays": True}, "X-Amz-Request-Payer", "requester", "native"),
        ({"requester_pays": True, "config_kwargs": {"read_timeout": 9}}, "X-Amz-Request-Payer", "requester", "fsspec"),
        ({"s3_additional_kwargs": {"ExpectedBucketOwner": "1"}}, "X-Amz-Expected-Bucket-Owner", "1", "fsspec"),
    ],
)
def test_s3_options_reach_every_request(bucket, options, header, value, client):
    expected = shard(bucket.folder, "bucket/a.tar")
    assert rows(opened(bucket, "s3://bucket/a.tar", **bucket.options, **options)) == expected
    assert {headers[header] for _, _, headers in bucket.heard} == {value}
    assert clients(bucket) == {client}


def test_a_pinned_version_of_an_object_is_the_one_asked_for(bucket):
    shard(bucket.folder, "bucket/a.tar")
    files = fl.from_sequence(["s3://bucket/a.tar?versionId=7"])
    data = files.map(fl.ReadFile(storage_options=bucket.options))
    assert data[0] == (bucket.folder / "bucket/a.tar").read_bytes()
    assert {target for _, target, _ in bucket.heard} == {"/bucket/a.tar?versionId=7"}
    assert clients(bucket) == {"native"}


@pytest.mark.heavy
@pytest.mark.parametrize("token", ["anon", "dummy-token"])
def test_gcs_is_read_natively_with_the_users_token(tmp_path, monkeypatch, token):
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "0")
    pytest.importorskip("gcsfs")
    from google.oauth2.credentials import Credentials

    expected = shard(tmp_path)
    with serve_gcs(tmp_path) as server:
        login = token if token == "anon" else Credentials(token)
        data = opened(server, "gs://bucket/a.tar", token=login, endpoint_url=server.url, project="dummy")
        assert data[0] == expected[0]
        assert clients(server) == {"native"}
        assert gets(server)[0][1]["Authorization"] == (None if token == "anon" else f"Bearer {token}")
        shard(tmp_path, first=2)
        with pytest.raises(fl.SourceError, match=r"a\.tar has changed"):
            data[1]


@pytest.mark.heavy
@pytest.mark.parametrize("login", ["AccountKey=ZHVtbXk=", "SharedAccessSignature=sv=2024-01-01&sig=a%2Bb"])
def test_azure_is_read_natively_with_the_users_login(tmp_path, monkeypatch, login):
    pytest.importorskip("adlfs")
    (tmp_path / "account").mkdir()
    expected = shard(tmp_path / "account", "container/a.tar")

    def send_file(self, *arguments, send=servers._Handler._send_file):
        if self.headers["x-ms-range"]:
            self.headers["Range"] = self.headers["x-ms-range"]
        send(self, *arguments)

    def get(self, get=servers._Handler.do_GET):
        if "comp=list" not in self.path:
            return get(self)
        blob = "<Name>a.tar</Name><Properties><Etag>new</Etag><BlobType>BlockBlob</BlobType></Properties>"
        listing = f"<EnumerationResults><Blobs><Blob>{blob}</Blob></Blobs></EnumerationResults>"
        return self._answer(200, {"Content-Type": "application/xml"}, listing.encode())

    monkeypatch.setattr(servers._BucketHandler, "_send_file", send_file)
    monkeypatch.setattr(servers._BucketHandler, "do_GET", get)
    with serve_objects(tmp_path) as server:
        settings = f"DefaultEndpointsProtocol=http;AccountName=account;{login};BlobEndpoint={server.url}/account"
        data = opened(server, "az://container/a.tar", connection_string=settings)
        assert data[0] == expected[0]
        assert clients(server) == {"native"}
        target, headers = gets(server)[0]
        assert target.partition("?")[0] == "/account/container/a.tar"
        assert headers["Authorization"].startswith("SharedKey account:") if "Key" in login else "sig=a%2Bb" in target
        shard(tmp_path / "account", "container/a.tar", first=2)
        with pytest.raises(fl.SourceError, match=r"a\.tar has changed"):
            data[1]


def test_a_forked_child_and_its_parent_both_read_on(web):
    web.folder.joinpath("a.jpg").write_bytes(bytes(SIZE))
    expected = shard(web.folder)
    data, images = opened(web, f"{web.url}/a.tar"), fl.read_images(web.url)
    assert data[0] == expected[0]
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(data[1] != expected[1]), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    web.heard.clear()
    assert images[0]["image"] == bytes(SIZE)
    assert clients(web) == {"native"}


@pytest.mark.parametrize(("imports", "client"), [("sys", "native"), ("sys, obstore", "fsspec")])
def test_a_program_exits_during_a_stalled_read_and_one_that_imports_obstore_keeps_it(web, imports, client):
    for number in range(16):
        (web.folder / f"{number:02}.jpg").write_bytes(bytes(SIZE))
    web.faults.extend([None] * 17 + ["stall"] * 3)
    script = f"import {imports}, feedline as fl; data = fl.read_images(sys.argv[1]); data[0]\n"
    script += "print(next(iter(fl.Loader(data, 1)))['path'])"
    result = subprocess.run([sys.executable, "-c", script, web.url], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, "['00.jpg']\n", "")
    assert ("native" in clients(web)) == (client == "native")
