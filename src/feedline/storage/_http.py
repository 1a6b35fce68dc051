"""Single attempts at operations on web servers."""

import html
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from feedline._retry import TRANSIENT_STATUSES
from feedline.storage._file import UNKNOWN, File, stamp_of
from feedline.storage._signed import SignedAddresses, is_hub_file
from feedline.storage._transports import NO_VERSION, Changed, FileStat, Sink, Transport, range_header
from feedline.storage._urls import redact, split_query

_LINK = re.compile(r"""<a\s[^>]*?href=(?:"([^"]*)"|'([^']*)')""", re.IGNORECASE)
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)")
# A URL that can be sent as it is: no credentials, default port or dot segments, and nothing that needs an escape.
_ENCODED = re.compile(
    r"(?!.*/\.)https?://[a-z0-9.-]+(?::(?!80/|443/)\d+)?/(?:[\w.~/!$&'()*+,;=:@?-]|%[0-9A-Fa-f]{2})*", re.ASCII
)


class HttpStatus(Exception):
    def __init__(self, status: int, reason: str | None, headers: Mapping[str, str]) -> None:
        super().__init__(f"HTTP {status} {reason or ''}".strip())
        self.status = status
        self.headers = headers


class Http(Transport):
    """fsspec's session and options with our own requests: its reads check neither the range nor the length."""

    def __init__(self, fs: Any, container: int | None = None) -> None:
        super().__init__(fs, container)
        self._addresses = SignedAddresses()

    async def stat(self, url: str, timeout: float) -> FileStat | None:
        if split_query(url)[0].endswith("/") or not urlsplit(url).path:
            return None
        # Not HEAD: a presigned URL refuses it, and only a real range shows whether ranges work.
        async with await self._get(url, range_header(0, 1), timeout) as response:
            if response.history and response.url.path.endswith("/") and response.content_type == "text/html":
                return None
            size = extent(response.status, response.headers)[1]
            if response.status == 206:
                await response.read()  # keeps the connection usable
            elif response.status == 416:
                size = 0
            elif size is None:
                size = sum([len(data) async for data in response.content.iter_any()])
            if size is None:
                raise ValueError("the server does not tell the file's size")
            return FileStat(size, _http_stamp(response.headers), response.status != 200)

    async def walk(self, url: str, depth: int | None, timeout: float) -> dict[str, FileStat]:
        """One level: the links of a folder's index page. Folders end with a slash."""
        base, query = split_query(url)
        base = base.rstrip("/") + "/"
        async with await self._get(base + query, None, timeout) as response:
            page = await response.text(errors="replace") if response.content_type == "text/html" else ""
        here = urlsplit(redact(base))
        names = {}
        for quoted in _LINK.findall(page):
            link = urlsplit(urljoin(here.geturl(), html.unescape("".join(quoted))))
            parent, _, name = unquote(link.path, errors="surrogateescape").rstrip("/").rpartition("/")
            if link.netloc == here.netloc and parent + "/" == unquote(here.path, errors="surrogateescape") and name:
                names[name + "/" * link.path.endswith("/")] = FileStat()
        return names

    async def read(self, file: File, start: int, stop: int | None, sink: Sink, timeout: float) -> None:
        byte_range = None if start == 0 and stop in (None, file.size) else range_header(start, stop)
        # A session's own credentials could not be kept from another host.
        is_signed = byte_range and is_hub_file(file.url) and not self.fs.client_kwargs
        sent = self._get_signed(file, byte_range, timeout) if is_signed else self._get(file.url, byte_range, timeout)
        async with await sent as response:
            offset, size = extent(response.status, response.headers)
            is_other = _http_stamp(response.headers) not in (file.stamp, NO_VERSION)
            if file.size != UNKNOWN and (size not in (None, file.size) or response.status == 416 or is_other):
                raise Changed
            if offset > start:
                raise EOFError(f"the server sent bytes from {offset} on, not from {start}")
            while (stop is None or offset < stop) and (data := await response.content.readany()):
                sink(data[max(start - offset, 0) : None if stop is None else max(stop - offset, 0)])
                offset += len(data)

    async def _get_signed(self, file: File, byte_range: str | None, timeout: float) -> Any:
        url = file.url

        async def resolve() -> str:
            try:  # without a range, to which the signature might be tied
                async with await self._get(url, None, timeout, method="HEAD") as response:
                    return str(response.url)
            except HttpStatus as error:
                if error.status in TRANSIENT_STATUSES - {501}:
                    raise
                return ""

        return await self._addresses.request(
            url,
            resolve,
            lambda address: self._get(address, byte_range, timeout, logs_in=address == url),
            stamp=file.stamp,
        )

    async def _get(
        self, url: str, byte_range: str | None, timeout: float, *, method: str = "GET", logs_in: bool = True
    ) -> Any:
        import aiohttp
        import yarl

        options = {"timeout": aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout), **self.fs.kwargs}
        options["headers"] = _headers(options)
        if not logs_in:  # as after a redirect to another host
            options = {name: value for name, value in options.items() if name not in ("auth", "cookies", "params")}
            for name in ("authorization", "cookie"):
                options["headers"].pop(name, None)
        if byte_range:
            options["headers"]["Range"] = byte_range
        session = await self.fs.set_session()
        # Spelling a signed URL's escapes differently would void its signature.
        address = yarl.URL(url, encoded=True) if _ENCODED.fullmatch(url) else self.fs.encode_url(url)
        response = await session.request(method, address, **options)
        if response.status not in (200, 206, 416):
            response.release()
            raise HttpStatus(response.status, response.reason, response.headers)
        return response


def _headers(options: Mapping[str, Any]) -> dict[str, Any]:
    given = {name.lower(): value for name, value in dict(options.get("headers") or {}).items()}
    return {**given, "accept-encoding": "identity"}


def extent(status: int, headers: Mapping[str, str]) -> tuple[int, int | None]:
    """Where a response's body starts in its file, and the file's size."""
    if status == 200:
        return 0, int(headers["content-length"]) if "content-length" in headers else None
    match = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
    if match is None and status == 206:
        raise ValueError("the server sent part of the file without saying which")
    return (int(match[1] or 0), None if match[2] == "*" else int(match[2])) if match else (0, None)


def _http_stamp(headers: Mapping[str, str]) -> int:
    return stamp_of(headers.get("etag", "").removeprefix("W/") or headers.get("last-modified"))


async def open_session(**options: Any) -> Any:
    import aiohttp

    class Connector(aiohttp.TCPConnector):  # type: ignore[misc]
        async def connect(self, *args: Any, **kwargs: Any) -> Any:
            # What a server sent past the end of one answer would be taken for the next.
            while (connection := await super().connect(*args, **kwargs)).protocol.should_close:
                connection.close()
            return connection

    connector = options.pop("connector", None) or Connector(limit=0)  # our callers bound the requests
    return aiohttp.ClientSession(
        connector=connector, **{"auto_decompress": False, "trust_env": _has_proxy(), **options}
    )


def _has_proxy() -> bool:
    """aiohttp looks for proxies at every request, on a thread, so it is asked to only if one is set."""
    return any(name.lower() in ("http_proxy", "https_proxy") for name in os.environ)
