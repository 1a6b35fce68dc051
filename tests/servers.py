"""Loopback servers for tests: HTTP with faults, and S3."""

import collections
import contextlib
import html
import http.server
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit


class Request(NamedTuple):
    path: str
    start: int
    stop: int
    fault: object


class HttpServer(http.server.ThreadingHTTPServer):
    """Serves a folder with ranges and index pages.

    Each item of `faults` spoils one request for a file: an HTTP status, "cut" (the body ends at 60%), "stall" (it stops
    there until the server closes), "drop" (no answer), or `None`. `always` spoils every such request.
    """

    request_queue_size = 512

    def __init__(self, folder, *, delay=0.0, ranges=True, authorization=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.delay, self.ranges, self.authorization = Path(folder), delay, ranges, authorization
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults = collections.deque()
        self.always = None
        self.gate = None  # a barrier at which requests for files wait for each other
        self.requests = []
        self.heard = []  # each request's method, target and headers
        self.closing = threading.Event()

    @property
    def bytes_sent(self):
        return sum(request.stop - request.start for request in self.requests)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def parse_request(self):
        if is_valid := super().parse_request():
            self.server.heard.append((self.command, self.path, self.headers))
        return is_valid

    def do_GET(self):
        server, address = self.server, urlsplit(self.path)
        name = unquote(address.path, errors="surrogateescape")
        target = server.folder / name.lstrip("/")
        time.sleep(server.delay)
        if server.authorization and self.headers["Authorization"] != server.authorization:
            server.requests.append(Request(name, 0, 0, 401))
            self._answer(401)
        elif target.is_file():
            self._send_file(name, target)
        elif not target.is_dir():
            server.requests.append(Request(name, 0, 0, 404))
            self._answer(404)
        elif not name.endswith("/"):
            self._answer(301, {"Location": address._replace(path=address.path + "/").geturl()})
        else:
            names = [entry.name + "/" * entry.is_dir() for entry in target.iterdir()]
            links = [f'<a href="{quote(os.fsencode(name))}">{html.escape(ascii(name))}</a>' for name in ["../", *names]]
            self._answer(200, {"Content-Type": "text/html; charset=utf-8"}, "\n".join(links).encode())

    do_HEAD = do_GET

    def _send_file(self, name, target):
        server, status = self.server, target.stat()
        if server.gate:
            server.gate.wait()
        try:
            fault = server.faults.popleft()
        except IndexError:
            fault = server.always
        if isinstance(fault, int) or fault == "drop":
            server.requests.append(Request(name, 0, 0, fault))
            self.close_connection = fault == "drop"
            return None if fault == "drop" else self._answer(fault)
        start, stop = 0, status.st_size
        headers = self._versions(status)
        if asked := server.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or ""):
            start, stop = int(asked[1]), min(stop, int(asked[2] or stop) + 1)
            if start >= stop:
                return self._answer(416, {"Content-Range": f"bytes */{status.st_size}"})
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        sent = 0 if self.command == "HEAD" else (stop - start) * 6 // 10 if fault else stop - start
        server.requests.append(Request(name, start, start + sent, fault))
        with open(target, "rb") as file:
            body = os.pread(file.fileno(), sent, start)
        self._answer(206 if asked else 200, headers | {"Content-Length": stop - start}, body)
        if fault == "stall":
            server.closing.wait()
        self.close_connection |= fault is not None

    def _versions(self, status):
        return {"ETag": f'"{status.st_mtime_ns:x}-{status.st_size:x}"'}

    def _answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@contextlib.contextmanager
def running(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


@contextlib.contextmanager
def serve_http(folder, **options):
    """Yields a running `HttpServer`; its `url` is the folder's."""
    with running(HttpServer(folder, **options)) as server:
        try:
            yield server
        finally:
            server.closing.set()


class _GcsHandler(_Handler):
    """The parts of Google Cloud Storage's APIs that reading needs, for one bucket."""

    def _versions(self, status):
        versions = super()._versions(status) | {"Last-Modified": self.date_time_string(status.st_mtime)}
        return versions | ({"X-Goog-Generation": status.st_mtime_ns} if self.path.startswith("/bucket/") else {})

    def do_GET(self):
        address, folder = urlsplit(self.path), self.server.folder
        name = unquote(address.path.partition("/o/")[2])
        if address.path.startswith("/bucket/"):  # the XML API
            name = unquote(address.path.removeprefix("/bucket/"))
            return self._send_file(name, folder / name) if (folder / name).is_file() else self._answer(404)
        query = dict(parse_qsl(address.query))
        files = {str(path.relative_to(folder)): path.stat() for path in sorted(folder.rglob("*")) if path.is_file()}
        items = {
            name: {"bucket": "bucket", "name": name, "size": str(status.st_size), "generation": str(status.st_mtime_ns)}
            | self.server.metadata
            for name, status in files.items()
        }
        if name and name not in files:
            return self._answer(404)
        if query.get("alt") == "media":
            return self._send_file(name, folder / name)
        below = [item for name, item in items.items() if name.startswith(query.get("prefix", ""))]
        self._answer(200, {"Content-Type": "application/json"}, json.dumps(items.get(name, {"items": below})).encode())


class _BucketHandler(_Handler):
    """Objects of S3, without listings. Its buckets are the server's folders, and it checks no signature."""

    def _versions(self, status):
        return super()._versions(status) | {"Last-Modified": self.date_time_string(status.st_mtime)}


def serve_objects(folder):
    """A stand-in for S3 that has the faults of an `HttpServer`. Pass `.options` as `storage_options`."""
    server = HttpServer(folder)
    server.RequestHandlerClass = _BucketHandler
    server.options = {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": server.url}
    return running(server)


def serve_gcs(folder, **metadata):
    """A stand-in that serves `folder` as `gs://bucket`. Pass `.options` as `storage_options`."""
    server = HttpServer(folder)
    server.metadata = metadata  # of each object
    server.RequestHandlerClass = _GcsHandler
    server.options = {"token": "anon", "endpoint_url": server.url}
    return running(server)


class S3Server:
    def __init__(self, port):
        import s3fs

        self.options = {
            "key": "dummy-access-key",
            "secret": "dummy-secret-key",
            "endpoint_url": f"http://127.0.0.1:{port}",
            "client_kwargs": {"region_name": "eu-west-1"},
        }
        self.fs = s3fs.S3FileSystem(**self.options)
        self._buckets = 0

    def upload(self, folder):
        """Copies a folder's files to a new bucket, and returns its URL."""
        self._buckets += 1
        bucket = f"bucket-{self._buckets}"
        self.fs.mkdir(bucket)
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        for path in files:
            self.fs.pipe_file(f"{bucket}/{path.relative_to(folder)}", path.read_bytes())
        return f"s3://{bucket}"


_MOTO = """
import sys, threading
from werkzeug.serving import make_server
from moto.server import create_backend_app
server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.server_port, flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def serve_s3():
    """Yields an `S3Server` on moto, in a process that ends with this one. Pass `.options` as `storage_options`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", _MOTO], **pipes) as process:
        try:
            yield S3Server(int(process.stdout.readline()))
        finally:
            process.kill()


@contextlib.contextmanager
def serve_seaweedfs(folder):
    """Yields an `S3Server` that is no stand-in and checks signatures. It keeps its data in `folder`."""
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(8)]
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    keys = {"accessKey": "dummy-access-key", "secretKey": "dummy-secret-key"}
    users = {"identities": [{"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}]}
    (folder / "users.json").write_text(json.dumps(users))
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0", "-dir=."]
    command += ["-s3.config=users.json", "-master.peers=none", "-master.volumeSizeLimitMB=64", "-volume.minFreeSpace=0"]
    command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    with open(folder / "log", "w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
        try:
            while True:
                assert process.poll() is None, (folder / "log").read_text()
                with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", ports[0])):
                    break
                time.sleep(0.1)
            yield S3Server(ports[0])
        finally:
            process.kill()
