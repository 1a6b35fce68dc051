"""An open that must download much in order to index says so first."""

import http.server
import io
import re
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline.cli._main import main
from tests.servers import running

GB = 10**9

pytestmark = pytest.mark.filterwarnings("error:indexing")


class InventingServer(http.server.ThreadingHTTPServer):
    """Every path is a file of `size` bytes: `head`, then zeros, then `tail`."""

    def __init__(self, size, head=b"", tail=b""):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.size, self.head, self.tail = size, head, tail
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bytes_sent = 0

    def read(self, start, stop):
        in_tail = self.size - len(self.tail)
        tail = self.tail[max(start - in_tail, 0) : max(stop - in_tail, 0)]
        return self.head[start:stop].ljust(stop - start - len(tail), b"\0") + tail


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        size = self.server.size
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        start, stop = (int(asked[1]), min(int(asked[2] or size) + 1, size)) if asked else (0, size)
        if self.command == "GET" and stop - start > 1 << 24:
            return self.send_error(403)  # so that a missing warning fails the test, rather than fill the disk
        self.send_response(206 if asked else 200)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", str(stop - start))
        if asked:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.end_headers()
        if self.command == "GET":
            self.server.bytes_sent += stop - start
            self.wfile.write(self.server.read(start, stop))

    do_HEAD = do_GET


def tar_server():
    """Its shards have one member of 6 GB, which indexing passes over."""
    member = tarfile.TarInfo("0.bin")
    member.size = 6 * GB
    return running(InventingServer(512 + member.size + 1024, member.tobuf()))


@pytest.mark.parametrize(
    ("read", "suffix"),
    [
        (fl.read_tar, "tar"),
        (fl.read_tar, "tar.gz"),
        (fl.read_jsonl, "jsonl"),
        (fl.read_jsonl, "jsonl.zst"),
        (fl.read_csv, "csv"),
        (fl.read_arrow, "arrow"),
    ],
)
def test_the_warning_comes_before_the_download(read, suffix):
    with running(InventingServer(4 * GB)) as server:
        with pytest.raises(UserWarning, match=r"3 remote files .* 12 GB .*stream=True.*`feedline index`"):
            read(f"{server.url}/{{0..2}}.{suffix}")
        assert server.bytes_sent < 1 << 20


def test_only_the_files_without_an_index_count():
    with tar_server() as server:
        assert len(fl.read_tar(f"{server.url}/0.tar")) == 1
        assert len(fl.read_tar(f"{server.url}/{{0..1}}.tar")) == 2
        with pytest.warns(UserWarning, match="2 remote files .* 12 GB") as caught:
            assert len(fl.read_tar(f"{server.url}/{{0..3}}.tar")) == 4
    assert [warning.filename for warning in caught] == [__file__]


def test_the_index_command_does_not_warn_and_nor_does_an_open_after_it():
    with tar_server() as server:
        assert main(["index", f"{server.url}/{{0..2}}.tar"]) == 0
        assert len(fl.read_tar(f"{server.url}/{{0..2}}.tar")) == 3


def test_parquet_gets_no_warning():
    pq.write_table(pa.table({"x": [1, 2]}), file := io.BytesIO())
    with running(InventingServer(20 * GB, file.getvalue(), file.getvalue())) as server:
        assert len(fl.read_parquet(f"{server.url}/0.parquet")) == 2
        assert server.bytes_sent < 1 << 20


def test_local_files_get_no_warning(tmp_path):
    member = tarfile.TarInfo("0.bin")
    member.size = 12 * GB
    with open(tmp_path / "0.tar", "wb") as file:
        file.write(header := member.tobuf())
        file.truncate(len(header) + member.size + 1024)
    assert len(fl.read_tar(tmp_path / "0.tar")) == 1
