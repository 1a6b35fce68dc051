"""A loopback HTTP server that adds a delay to every request, and spends as little CPU as it can.

It shares the cores with the loader that it serves, which a real object store does not. It invents files: a name such
as `invented/00123.tar` is answered with the folder's `any.tar`. It also passes for an S3 server whose buckets are
its folders, and checks no signature.
"""

import asyncio
import collections
import contextlib
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar
from urllib.parse import parse_qsl, quote, unquote

_INVENTED = re.compile(r"^/invented/\d+")
_LONG_BODY = 8 << 20  # which is sent as the client takes it, and not held in memory
_VERSION = b'ETag: "1"\r\nLast-Modified: Mon, 01 Jan 2024 00:00:00 GMT\r\n'
_RANGE = re.compile(rb"\r\nrange: bytes=(\d+)-(\d*)", re.IGNORECASE)


@contextlib.contextmanager
def serving(folder: str, delay: float) -> Iterator[str]:
    """Yields the folder's URL."""
    command = [sys.executable, __file__, folder, str(delay)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield f"http://127.0.0.1:{int(process.stdout.readline())}"


def totals(url: str) -> tuple[float, float]:
    """The bytes of files that the server has sent, and its CPU seconds."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/.totals") as response:
        sent, cpu = response.read().split()
    return float(sent), float(cpu)


class _Connection(asyncio.BufferedProtocol):
    sent = 0
    buffer = memoryview(bytearray(1 << 16))
    # All requests wait equally long, so they fall due in the order of arrival, and one timer serves them all.
    waiting: ClassVar[collections.deque[tuple[float, "_Connection", bytes]]] = collections.deque()

    def __init__(self, folder: str, delay: float) -> None:
        self.folder, self.delay, self.request = folder, delay, b""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.socket = transport.get_extra_info("socket").dup()

    def connection_lost(self, error: Exception | None) -> None:
        self.socket.close()

    def get_buffer(self, hint: int) -> memoryview:
        return self.buffer

    def buffer_updated(self, size: int) -> None:
        self.request += self.buffer[:size]
        if self.request.endswith(b"\r\n\r\n"):
            self.waiting.append((time.monotonic() + self.delay, self, self.request))
            self.request = b""
            if len(self.waiting) == 1:
                asyncio.get_running_loop().call_later(self.delay, self.answer_due)

    @classmethod
    def answer_due(cls) -> None:
        try:
            while cls.waiting and cls.waiting[0][0] <= time.monotonic():
                _, connection, request = cls.waiting.popleft()
                connection.answer(request)
        finally:
            if cls.waiting:
                asyncio.get_running_loop().call_at(cls.waiting[0][0], cls.answer_due)

    def answer(self, request: bytes) -> None:
        path, _, query = request.split(b" ", 2)[1].decode().partition("?")
        path = unquote(path)
        if self.transport.is_closing():
            return
        if path == "/.totals":
            self.page(f"{_Connection.sent} {time.process_time()}")
        elif "list-type=2" in query:
            self.bucket(self.folder + path, dict(parse_qsl(query)).get("prefix", ""))
        elif request.startswith(b"HEAD"):
            found = os.path.isfile(self.folder + path)
            status, size = (b"200 OK", os.path.getsize(self.folder + path)) if found else (b"404 Not Found", 0)
            self.transport.write(b"HTTP/1.1 %s\r\n%sContent-Length: %d\r\n\r\n" % (status, _VERSION, size))
        elif path.endswith("/"):
            names = [entry.name + "/" * entry.is_dir() for entry in os.scandir(self.folder + path)]
            self.page("\n".join(f'<a href="{quote(name)}"></a>' for name in names))
        else:
            fd = os.open(self.folder + _INVENTED.sub("/any", path), os.O_RDONLY)
            try:
                self.file(fd, _RANGE.search(request))
            finally:
                os.close(fd)

    def bucket(self, folder: str, prefix: str) -> None:
        sizes = {str(p.relative_to(folder)): p.stat().st_size for p in Path(folder).rglob("*") if p.is_file()}
        item = '<Contents><Key>{}</Key><Size>{}</Size><ETag>"1"</ETag></Contents>'
        items = [item.format(name, size) for name, size in sorted(sizes.items()) if name.startswith(prefix)]
        self.page(f"<ListBucketResult><KeyCount>{len(items)}</KeyCount>{''.join(items)}</ListBucketResult>")

    def page(self, text: str) -> None:
        head = b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nContent-Length: %d\r\n\r\n" % len(text)
        self.transport.write(head + text.encode())

    def file(self, fd: int, asked: re.Match[bytes] | None) -> None:
        size = os.fstat(fd).st_size
        start, stop = (int(asked[1]), min(int(asked[2] or size) + 1, size)) if asked else (0, size)
        status = b"206 Partial\r\nContent-Range: bytes %d-%d/%d" % (start, stop - 1, size) if asked else b"200 OK"
        head = b"HTTP/1.1 %s\r\n%sContent-Length: %d\r\n\r\n" % (status, _VERSION, stop - start)
        _Connection.sent += stop - start
        if not self.transport.get_write_buffer_size():
            with contextlib.suppress(OSError):
                # The head leaves in the body's first packet, as a web server sends it.
                if not (head := head[self.socket.send(head, getattr(socket, "MSG_MORE", 0) * (stop > start)) :]):
                    start += os.sendfile(self.socket.fileno(), fd, start, stop - start)
        if stop - start > _LONG_BODY:
            self.transport.write(head)
            self.sending = asyncio.create_task(self.send_long(os.dup(fd), start, stop))
        elif head or start < stop:
            self.transport.write(head + os.pread(fd, stop - start, start))

    async def send_long(self, fd: int, start: int, stop: int) -> None:
        with open(fd, "rb") as file, contextlib.suppress(OSError, RuntimeError):  # the client may hang up
            await asyncio.get_running_loop().sendfile(self.transport, file, start, stop - start)


async def _main(folder: str, delay: float) -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: _Connection(folder, delay), "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await loop.run_in_executor(None, sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_main(sys.argv[1], float(sys.argv[2])))
