"""Plain GET requests on kept-alive connections, for much less CPU time than aiohttp takes.

With a request for each image, that time is a large part of loading. This takes only the simplest exchange, a direct
answer of a stated length. A server that redirects, sets cookies or answers in another way is then left to aiohttp.
"""

import asyncio
import functools
import re
import ssl
from collections.abc import Callable, Mapping
from typing import TypeAlias
from urllib.parse import urlsplit

# Takes an answer's status, reason and lower-case headers, and returns what takes its body. Either may raise.
Begin: TypeAlias = Callable[[int, str, Mapping[str, str]], Callable[[bytes], object]]

# No credentials, default port or dot segments, and nothing that needs an escape.
_URL = re.compile(
    r"(?!.*/\.)(https?://[a-z0-9.-]+(?::(?!80/|443/)\d+)?)(/(?:[\w.~/!$&'()*+,;=:@?-]|%[0-9A-Fa-f]{2})*)", re.ASCII
)
_STATUS = re.compile(r"HTTP/1\.1 (\d{3}) ?(.*)")
_HEADER = re.compile(r"[\w-]+: [ -~]*", re.ASCII)
_MAX_HEAD_BYTES = 1 << 13
_BUFFER_BYTES = 1 << 18


def is_encoded(url: str) -> bool:
    """Whether `url` can be sent just as it is written."""
    return _URL.fullmatch(url) is not None


class Client:
    def __init__(self, headers: Mapping[str, object]) -> None:
        """`headers` have lower-case names."""
        lines = [f"{name}: {value}" for name, value in headers.items()]
        self._usable = all(map(_HEADER.fullmatch, lines)) and "host" not in headers
        self._headers = "".join(f"{line}\r\n" for line in lines)
        self._idle: dict[str, list[_Connection]] = {}
        self._unusual: set[str] = set()
        # One for all connections: the loop empties it before it reads the next.
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))

    async def get(self, url: str, byte_range: str | None, begin: Begin, timeout: float) -> bool:
        """Returns false, without having called `begin`, if the request is one for aiohttp."""
        if not (self._usable and (match := _URL.fullmatch(url))) or match[1] in self._unusual:
            return False
        origin, target = match.groups()
        idle = self._idle.setdefault(origin, [])
        connection = idle.pop() if idle else await self._connect(origin, timeout)
        extra = f"Range: {byte_range}\r\n" if byte_range else ""
        request = f"GET {target} HTTP/1.1\r\nHost: {origin.partition('//')[2]}\r\n{self._headers}{extra}\r\n"
        try:
            usual = await connection.send(request.encode(), 206 if byte_range else 200, begin, timeout)
        except BaseException as error:
            connection.close()
            # What broke this connection has probably broken the waiting ones, which would use up the retries.
            while idle and isinstance(error, OSError | EOFError):
                idle[-1].close()
            raise
        if not usual:
            self._unusual.add(origin)
        return usual

    async def _connect(self, origin: str, timeout: float) -> "_Connection":
        address = urlsplit(origin)
        secure = address.scheme == "https"
        async with asyncio.timeout(timeout):
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: _Connection(self._idle[origin], self._buffer),
                address.hostname or "",
                address.port or (443 if secure else 80),
                ssl=_tls() if secure else None,
                happy_eyeballs_delay=0.25,
            )
        return connection


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class _Connection(asyncio.BufferedProtocol):
    """Is in `idle` exactly while it is open and has no request under way."""

    _transport: asyncio.Transport

    def __init__(self, idle: list["_Connection"], buffer: memoryview) -> None:
        self._idle, self._buffer = idle, buffer
        self._loop = asyncio.get_running_loop()
        self._done: asyncio.Future[bool] | None = None
        self._take: Callable[[bytes], object] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def send(self, request: bytes, expected: int, begin: Begin, timeout: float) -> "asyncio.Future[bool]":
        if self._transport.is_closing():
            raise EOFError("the server closed the connection")
        self._expected, self._begin, self._timeout = expected, begin, timeout
        self._head, self._heard = b"", self._loop.time()
        self._done = self._loop.create_future()
        if self._timer is None or self._timer.when() > self._heard + timeout:
            self._watch()
        self._transport.write(request)
        return self._done

    def close(self, error: BaseException | None = None) -> None:
        """A request under way gets `error`."""
        if self in self._idle:
            self._idle.remove(self)
        if self._timer is not None:
            self._timer.cancel()
        if self._done is not None and not self._done.done():
            self._done.set_exception(error or EOFError("the server closed the connection"))
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def eof_received(self) -> None:
        self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._done is None or self._done.done():
            return self.close()
        self._heard = self._loop.time()
        try:
            self._receive(self._done, self._buffer[:nbytes])
        except Exception as error:
            self.close(error)

    def _receive(self, done: "asyncio.Future[bool]", data: memoryview) -> None:
        if self._take is None:
            seen = len(self._head)
            self._head += data[:_MAX_HEAD_BYTES]
            if (end := self._head.find(b"\r\n\r\n")) < 0 and len(self._head) < _MAX_HEAD_BYTES:
                return None
            self._take = None if end < 0 else self._started(self._head[:end].decode(errors="surrogateescape"))
            if self._take is None:
                done.set_result(False)
                return self.close()
            data = data[end + 4 - seen :]
        if part := data[: self._left]:
            self._take(bytes(part))
        self._left -= len(data)
        if self._left <= 0:
            done.set_result(True)
            self._done = self._take = None
            del self._begin  # which holds the body
            if self._left or self._closes:
                self.close()
            else:
                self._idle.append(self)

    def _started(self, head: str) -> Callable[[bytes], object] | None:
        first, *lines = head.split("\r\n")
        if not (match := _STATUS.fullmatch(first)):
            return None
        pairs = (line.partition(":") for line in reversed(lines))  # the first of a name counts, as in aiohttp
        headers = {name.lower(): value.strip(" \t") for name, _, value in pairs}
        status, length = int(match[1]), headers.get("content-length", "")
        if status >= 400:  # `begin` raises, and the request is not made twice
            self._begin(status, match[2], headers)
        if status != self._expected or not length.isdecimal() or headers.keys() & {"transfer-encoding", "set-cookie"}:
            return None
        self._left = int(length)
        self._closes = "close" in headers.get("connection", "").lower()
        return self._begin(status, match[2], headers)

    def _watch(self) -> None:
        """One timer serves many requests, and also ends a connection that has been idle for as long."""
        if self._timer is not None:
            self._timer.cancel()
        if self._loop.time() >= self._heard + self._timeout:
            self.close(TimeoutError())
        else:
            self._timer = self._loop.call_at(self._heard + self._timeout, self._watch)
