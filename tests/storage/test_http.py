"""Web servers differ in how they answer. Each way must give the same bytes, or a clear error."""

import contextlib
import datetime
import os
import socketserver
import ssl
import subprocess
import sys
import threading
import time

import pytest

import feedline as fl
from tests.servers import HttpServer, running, serve_http

BODY = bytes(range(256)) * 1200
HEAD = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n" % len(BODY)


class Scripted(socketserver.StreamRequestHandler):
    """Sends the parts of `server.answer` one by one, and hangs up at a `None`."""

    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections += 1
        with contextlib.suppress(ConnectionError):
            while head := list(iter(lambda: self.rfile.readline().strip(), b"")):
                self.server.targets.append(target := head[0].split()[1].decode())
                for part in [HEAD + b"\r\n" + BODY] if target == "/moved" else self.server.answer:
                    if part is None:
                        return
                    self.wfile.write(part)
                    time.sleep(0.002)


def scripted(answer, port=0):
    server = socketserver.ThreadingTCPServer(("127.0.0.1", port), Scripted)
    server.daemon_threads, server.answer, server.targets, server.connections = True, answer, [], 0
    server.url = f"http://127.0.0.1:{server.server_address[1]}"
    return running(server)


def read(*urls, **options):
    data = fl.from_sequence(urls).map(fl.ReadFile(**options))
    return [data[index] for index in range(len(data))]


ANSWERS = {
    "a head in pieces": [HEAD[:5], HEAD[5:], b"\r", b"\n" + BODY[:1], BODY[1:]],
    "a long head": [HEAD + (b"X-Pad: " + b"x" * 3000 + b"\r\n") * 4 + b"\r\n" + BODY],
    "chunks": [b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY)],
    "no length": [b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + BODY, None],
    "closing": [HEAD + b"connection: Close\r\n\r\n" + BODY, None],
    "HTTP 1.0": [HEAD.replace(b"1.1", b"1.0") + b"\r\n" + BODY, None],
    "a redirect": [b"HTTP/1.1 302 Found\r\nLocation: /moved\r\nContent-Length: 0\r\n\r\n"],
    "early hints": [b"HTTP/1.1 103 Early Hints\r\n\r\n", HEAD + b"\r\n" + BODY],
    "a cookie": [HEAD + b"Set-Cookie: a=b\r\n\r\n" + BODY],
}


@pytest.mark.parametrize("kind", ANSWERS)
def test_every_way_to_answer_gives_the_same_bytes_without_a_retry(kind, monkeypatch):
    monkeypatch.setenv("FEEDLINE_READ_RETRIES", "0")
    with scripted(ANSWERS[kind]) as server:
        assert read(*[f"{server.url}/a"] * 3) == [BODY] * 3


def test_a_connection_is_used_again_also_after_an_empty_file():
    with scripted([b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"]) as server:
        assert read(*[f"{server.url}/a"] * 3) == [b""] * 3
        assert server.connections == 1


def test_bytes_past_the_stated_length_never_reach_the_next_file():
    with scripted([HEAD + b"\r\n" + BODY + b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nstray"]) as server:
        assert read(*[f"{server.url}/a"] * 3) == [BODY] * 3


@pytest.mark.parametrize("options", [None, {"allow_redirects": True}])
def test_a_signed_url_is_sent_as_it_was_written(options):
    target = "/a%2Bb%7E.jpg?Credential=k%2F2024%2Fs3&type=image%2Fjpeg%3B&Signature=x%2By%3D"
    with scripted([HEAD + b"\r\n" + BODY]) as server:
        assert read(server.url + target, storage_options=options) == [BODY]
        assert server.targets == [target]


def test_read_file_outlasts_a_restart_of_its_server():
    with scripted([]) as gone:
        url, port = f"{gone.url}/a", gone.server_address[1]
    with contextlib.ExitStack() as stack:
        threading.Timer(0.6, lambda: stack.enter_context(scripted([HEAD + b"\r\n" + BODY], port))).start()
        assert read(url) == [BODY]


def test_a_timeout_of_zero_is_no_timeout(tmp_path, s3, monkeypatch):
    monkeypatch.setenv("FEEDLINE_READ_TIMEOUT", "0")
    monkeypatch.setenv("FEEDLINE_READ_RETRIES", "0")
    (tmp_path / "a").write_bytes(BODY)
    with serve_http(tmp_path, delay=0.01) as server:
        assert read(f"{server.url}/a") == read(f"{s3.upload(tmp_path)}/a", storage_options=s3.options) == [BODY]


def test_images_from_a_server_without_ranges_are_fetched_together_and_once(tmp_path):
    for number in range(8):
        (tmp_path / f"{number}.jpg").write_bytes(BODY[: 1000 * number])
    with serve_http(tmp_path, ranges=False) as server:
        data = fl.read_images(server.url)
        server.requests.clear()
        server.gate = threading.Barrier(7, timeout=10)
        for _ in range(2):
            with fl.Loader(data, 8, collate=list, workers=0) as loader:
                assert [row["image"] for row in next(iter(loader))] == [BODY[: 1000 * n] for n in range(8)]
        assert len(server.requests) == 7


@pytest.mark.skipif(sys.platform == "darwin", reason="its file systems take only UTF-8 names")
def test_odd_names_are_listed_and_fetched_and_an_empty_path_is_no_file(tmp_path):
    names = ["2 #?%41+é.jpg", "caf\udce9.jpg", "x&y;.png"]
    for name in names:
        (tmp_path / name).write_bytes(os.fsencode(name))
    with serve_http(tmp_path) as server:
        data = fl.read_images(server.url)
        assert list(data.column("path")) == names
        assert list(data.column("image")) == read(*names, root=server.url) == list(map(os.fsencode, names))
        with pytest.raises(fl.SampleError, match="the path is empty"):
            read("", root=server.url)


def test_https_works_with_a_trusted_certificate_and_only_then(tmp_path):
    x509 = pytest.importorskip("cryptography.x509")
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=localhost")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = certificate.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "pem").write_bytes(certificate.sign(key, hashes.SHA256()).public_bytes(pem) + private)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tmp_path / "pem")
    for number in range(8):
        (tmp_path / f"{number}.jpg").write_bytes(BODY[number:])
    server = HttpServer(tmp_path)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    url = f"https://localhost:{server.server_port}"
    script = "import sys, feedline as fl; b = next(iter(fl.Loader(fl.read_images(sys.argv[1]), 8)))\n"
    script += "sys.stdout.buffer.write(b''.join(b['image']))"
    with running(server):
        with pytest.raises(fl.SourceError, match="certificate verify failed"):
            read(f"{url}/0.jpg")
        trusting = os.environ | {"SSL_CERT_FILE": str(tmp_path / "pem")}
        output = subprocess.check_output([sys.executable, "-c", script, url], env=trusting, timeout=60)
    assert output == b"".join(BODY[number:] for number in range(8))
