"""Single attempts at remote operations, through fsspec's file systems and on its event loop."""

import asyncio
import concurrent.futures
import contextlib
import html
import os
import re
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote, urljoin, urlsplit

from feedline._optional import require
from feedline.errors import ConfigError
from feedline.storage._file import UNKNOWN, File, stamp_of
from feedline.storage._urls import is_http, redact, scrub, split_query

_EXTRAS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs"), "hf": ("huggingface_hub", "hf")}
_VERSION_FIELDS = ("ETag", "generation", "etag", "blob_id", "mtime", "last_modified", "LastModified", "created")
_LINK = re.compile(r"""<a\s[^>]*?href=(?:"([^"]*)"|'([^']*)')""", re.IGNORECASE)
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)")
# A URL that can be sent as it is: no credentials, default port or dot segments, and nothing that needs an escape.
_ENCODED = re.compile(
    r"(?!.*/\.)https?://[a-z0-9.-]+(?::(?!80/|443/)\d+)?/(?:[\w.~/!$&'()*+,;=:@?-]|%[0-9A-Fa-f]{2})*", re.ASCII
)
_CHUNK = 8 << 20
_CONNECTIONS = 256


Sink: TypeAlias = Callable[[bytes], object]


class Changed(Exception):
    """The file is no longer the version that was listed."""


class HttpStatus(Exception):
    def __init__(self, status: int, reason: str | None, retry_after: str | None = None) -> None:
        super().__init__(f"HTTP {status} {reason or ''}".strip())
        self.status = status
        self.retry_after = retry_after


class FileStat(NamedTuple):
    """A file's size and version. A web page's links give only names."""

    size: int = UNKNOWN
    stamp: int = 0
    seekable: bool = True


class Transport:
    """Any fsspec file system. A failed read goes on from the last whole chunk."""

    def __init__(self, fs: Any) -> None:
        self.fs = fs

    async def stat(self, url: str, timeout: float) -> FileStat | None:
        """`None` for a folder."""
        path = self.fs._strip_protocol(url)
        self.fs.invalidate_cache(path)
        async with asyncio.timeout(timeout):
            info = await self._call("info", path)
        return None if info["type"] == "directory" else _to_stat(info)

    async def walk(self, url: str, depth: int | None, timeout: float) -> dict[str, FileStat]:
        """The files below a folder, by relative name. Listing may take long, so the client's own timeouts apply."""
        root = self.fs._strip_protocol(url).rstrip("/")
        self.fs.invalidate_cache()
        listed = await self._call("find", root, maxdepth=depth, detail=True)
        self.fs.invalidate_cache()  # or it keeps a dict for every file
        return {
            path[len(root) :].lstrip("/"): _to_stat(info)
            for path, info in listed.items()
            if info["type"] != "directory" and not path.endswith("/") and path != root
        }

    async def read(self, file: File, start: int, stop: int | None, sink: Sink, timeout: float) -> None:
        """Hands bytes to `sink` as they arrive. `stop` is `None` for a whole file of unknown size."""
        path = self.fs._strip_protocol(file.url)
        if stop is None:
            async with asyncio.timeout(timeout * 4):
                sink(await self._call("cat_file", path))
            return
        # The Hub's files would otherwise read several megabytes past each range.
        extra = {"cache_type": "none"} if file.url.startswith("hf://") else {}
        for offset in range(start, stop, _CHUNK):
            end = min(offset + _CHUNK, stop)
            async with asyncio.timeout(timeout * 4):
                data = await self._call("cat_file", path, start=offset, end=end, **extra)
            if len(data) != end - offset:
                raise EOFError(f"got {len(data)} bytes in place of {end - offset}")
            sink(bytes(data))

    async def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if self.fs.async_impl:
            return await getattr(self.fs, f"_{method}")(*args, **kwargs)
        return await _in_thread(lambda: getattr(self.fs, method)(*args, **kwargs))


class S3(Transport):
    """Streams bodies, to go on from the byte reached and to notice an object that was replaced."""

    async def read(self, file: File, start: int, stop: int | None, sink: Sink, timeout: float) -> None:
        bucket, key, version = self.fs.split_path(file.url)
        request = {"VersionId": version} if version else {}
        if start or stop is not None:
            request["Range"] = _range(start, stop)
        async with asyncio.timeout(timeout):
            response = await self.fs._call_s3("get_object", Bucket=bucket, Key=key, **request)
        with contextlib.closing(response["Body"]) as body:
            if file.size != UNKNOWN and "ETag" in response and _to_stat(response).stamp != file.stamp:
                raise Changed
            while True:
                async with asyncio.timeout(timeout):
                    if not (data := await body.read(_CHUNK)):
                        return
                sink(data)


class Http(Transport):
    """fsspec's session and options with our own requests: its reads check neither the range nor the length."""

    async def stat(self, url: str, timeout: float) -> FileStat | None:
        if split_query(url)[0].endswith("/") or not urlsplit(url).path:
            return None
        # Not HEAD: a presigned URL refuses it, and only a real range shows whether ranges work.
        async with await self._get(url, _range(0, 1), timeout) as response:
            if response.history and response.url.path.endswith("/") and response.content_type == "text/html":
                return None
            size = _extent(response.status, response.headers)[1]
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
        byte_range = None if start == 0 and stop in (None, file.size) else _range(start, stop)
        async with await self._get(file.url, byte_range, timeout) as response:
            offset, size = _extent(response.status, response.headers)
            if file.size != UNKNOWN and (
                size not in (None, file.size) or response.status == 416 or _http_stamp(response.headers) != file.stamp
            ):
                raise Changed
            if offset > start:
                raise EOFError(f"the server sent bytes from {offset} on, not from {start}")
            while (stop is None or offset < stop) and (data := await response.content.readany()):
                sink(data[max(start - offset, 0) : None if stop is None else max(stop - offset, 0)])
                offset += len(data)

    async def _get(self, url: str, byte_range: str | None, timeout: float) -> Any:
        import aiohttp
        import yarl

        options = {"timeout": aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout), **self.fs.kwargs}
        options["headers"] = _headers(options)
        if byte_range:
            options["headers"]["Range"] = byte_range
        session = await self.fs.set_session()
        # Spelling a signed URL's escapes differently would void its signature.
        address = yarl.URL(url, encoded=True) if _ENCODED.fullmatch(url) else self.fs.encode_url(url)
        response = await session.get(address, **options)
        if response.status not in (200, 206, 416):
            response.release()
            raise HttpStatus(response.status, response.reason, response.headers.get("retry-after"))
        return response


def _headers(options: Mapping[str, Any]) -> dict[str, Any]:
    given = {name.lower(): value for name, value in dict(options.get("headers") or {}).items()}
    return {**given, "accept-encoding": "identity"}


def _range(start: int, stop: int | None) -> str:
    return f"bytes={start}-{'' if stop is None else stop - 1}"


def _extent(status: int, headers: Mapping[str, str]) -> tuple[int, int | None]:
    """Where a response's body starts in its file, and the file's size."""
    if status == 200:
        return 0, int(headers["content-length"]) if "content-length" in headers else None
    match = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
    if match is None and status == 206:
        raise ValueError("the server sent part of the file without saying which")
    return (int(match[1] or 0), None if match[2] == "*" else int(match[2])) if match else (0, None)


def _http_stamp(headers: Mapping[str, str]) -> int:
    return stamp_of(headers.get("etag", "").removeprefix("W/") or headers.get("last-modified"))


def _to_stat(info: Mapping[str, Any]) -> FileStat:
    version = next((info[field] for field in _VERSION_FIELDS if info.get(field) is not None), None)
    size = info.get("size")
    return FileStat(UNKNOWN if size is None else int(size), stamp_of(str(version).strip('"')))


async def _in_thread(call: Callable[[], Any]) -> Any:
    """Not an executor, whose threads are joined at exit: one stalled read would keep the process alive."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, name="feedline-read", daemon=True).start()
    return await asyncio.wrap_future(future)


async def _http_session(**options: Any) -> Any:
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


# A forked child keeps its parent's transports, unused: closing them would tear down the parent's connections.
_transports: dict[tuple[int, str, str], Transport] = {}


def _forget_event_loop() -> None:
    """A fork copies fsspec's loop without its thread. fsspec drops the copy itself only from 2025.3.2 on."""
    if asyn := sys.modules.get("fsspec.asyn"):
        asyn.reset_lock()


os.register_at_fork(after_in_child=_forget_event_loop)


def transport(url: str, options: Mapping[str, Any]) -> Transport:
    """Call it outside the event loop the first time: some file systems wait for that loop as they start."""
    scheme = url.partition("://")[0]
    plain = is_http(url) or scheme in _EXTRAS
    key = (os.getpid(), scheme if plain else "/".join(url.split("/", 3)[:3]), repr(options))
    if key not in _transports:
        _transports.setdefault(key, _connect(url, scheme, dict(options)))
    return _transports[key]


def _connect(url: str, scheme: str, options: dict[str, Any]) -> Transport:
    import fsspec

    if "::" in scheme:
        raise ConfigError(f"{redact(url)} chains file systems; give the plain URL, as feedline has a cache of its own")
    if scheme in _EXTRAS:
        require(_EXTRAS[scheme][0], f"reading {scheme}:// URLs", extra=_EXTRAS[scheme][1])
    kind = Http if is_http(url) else S3 if scheme in ("s3", "s3a") else Transport
    if kind is Http:
        options = {"get_client": _http_session, "skip_instance_cache": True, **options}
    elif kind is S3:
        options["config_kwargs"] = {"max_pool_connections": _CONNECTIONS, **(options.get("config_kwargs") or {})}
    try:
        return kind(fsspec.core.url_to_fs(url, **options)[0])
    except Exception as error:
        cause = scrub(str(error), url, options)
    raise ConfigError(f"cannot open {redact(url)}: {cause}; check the URL and storage_options")
