"""Single attempts at remote operations, through fsspec's file systems and on its event loop."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

from feedline.storage._file import UNKNOWN, File, stamp_of
from feedline.storage._threads import in_thread

# Stamps are part of cache keys, so new fields go last.
_VERSION_FIELDS = (
    "ETag", "generation", "etag", "blob_id", "mtime", "last_modified", "LastModified", "created", "CRC", "sha", "md5",
    "modify", "modificationTime", "modified", "timeModified",
)  # fmt: skip
NO_VERSION = stamp_of(None)
_CHUNK = 8 << 20
S3_CONNECTIONS = 256


Sink: TypeAlias = Callable[[bytes], object]


class Changed(Exception):
    """The file is no longer the version that was listed."""


class FileStat(NamedTuple):
    """A file's size and version. A web page's links give only names."""

    size: int = UNKNOWN
    stamp: int = 0
    seekable: bool = True


class ShortCut(Protocol):
    async def read(self, file: File, start: int, stop: int, timeout: float) -> memoryview | None:
        """`None` leaves the read to the transport. A file of unknown size comes whole, if it ends by `stop`."""


class Transport:
    """Any fsspec file system. A failed read goes on from the last whole chunk.

    Reads report no version, so each is followed by a question. `container` is the version of the local file, such as an
    archive, that holds the file system.
    """

    def __init__(self, fs: Any, container: int | None = None) -> None:
        from fsspec.archive import AbstractArchiveFileSystem

        self.fs, self._container = fs, container
        self.short_cut: ShortCut | None = None
        # The members of an archive share one position in its file.
        self._turn = threading.Lock() if isinstance(fs, AbstractArchiveFileSystem) else contextlib.nullcontext()
        self._listed_as: dict[FileStat, int] = {}  # by what `info` says, the stamp that a listing gives

    def _to_stat(self, info: Mapping[str, Any]) -> FileStat:
        version = next((info[field] for field in _VERSION_FIELDS if info.get(field) is not None), None)
        size, text = info.get("size"), str(version).strip('"')
        stamp = stamp_of(text if self._container is None else (text, self._container))
        return FileStat(UNKNOWN if size is None else int(size), stamp)

    async def stat(self, url: str, timeout: float) -> FileStat | None:
        """`None` for a folder."""
        path = self.fs._strip_protocol(url)
        self.fs.invalidate_cache(path)
        async with asyncio.timeout(timeout):
            info = await self._call("info", path)
        return None if info["type"] == "directory" else self._to_stat(info)

    async def walk(self, url: str, depth: int | None, timeout: float) -> dict[str, FileStat]:
        """The files below a folder, by relative name. Listing may take long, so the client's own timeouts apply."""
        root = self.fs._strip_protocol(url).rstrip("/")
        self.fs.invalidate_cache()
        listed = await self._call("find", root, maxdepth=depth, detail=True)
        self.fs.invalidate_cache()  # or it keeps a dict for every file
        return {
            path[len(root) :].lstrip("/"): self._to_stat(info)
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
        for span in self._chunks(start, stop):
            async with asyncio.timeout(timeout * 4):
                data = await self._read_chunk(file, path, *span)
            sink(self._whole(data, *span))

    async def log_in_again(self) -> None:
        """Comes between an attempt that got no credentials and the next. Most clients do it by themselves."""

    @staticmethod
    def _chunks(start: int, stop: int) -> list[tuple[int, int]]:
        return [(offset, min(offset + _CHUNK, stop)) for offset in range(start, stop, _CHUNK)]

    @staticmethod
    def _whole(data: Any, start: int, stop: int) -> bytes:
        if len(data) != stop - start:
            raise EOFError(f"got {len(data)} bytes in place of {stop - start}")
        return bytes(data)

    async def _read_chunk(self, file: File, path: str, start: int, stop: int) -> Any:
        data = await self._call("cat_file", path, start=start, end=stop)
        await self._confirm(file, path)
        return data

    async def _confirm(self, file: File, path: str) -> None:
        """Raises `Changed` unless the file is still the version that was listed."""
        self.fs.invalidate_cache(path)
        now = self._to_stat(await self._call("info", path))
        if now.size == file.size and (now.stamp in (file.stamp, NO_VERSION) or self._listed_as.get(now) == file.stamp):
            return
        # Some file systems spell a version differently in a listing.
        listed = await self._call("ls", self.fs._parent(path), detail=True)
        if not any(i["name"] == path and self._to_stat(i)[:2] == (file.size, file.stamp) for i in listed):
            raise Changed
        self._listed_as[now] = file.stamp

    async def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        def call() -> Any:
            with self._turn:
                return getattr(self.fs, method)(*args, **kwargs)

        is_async = self.fs.async_impl and getattr(self.fs, "fs", self.fs).async_impl  # `dir://` wraps either kind
        return await (getattr(self.fs, f"_{method}")(*args, **kwargs) if is_async else in_thread(call))


class S3(Transport):
    """Streams bodies, to go on from the byte reached and to notice an object that was replaced."""

    def __init__(self, fs: Any, container: int | None = None) -> None:
        super().__init__(fs, container)
        self._logging_in = asyncio.Lock()

    async def log_in_again(self) -> None:
        """A client that found no credentials when it was made never looks again."""
        async with self._logging_in:
            if not self.fs.anon and self.fs._s3 is not None and self.fs._s3._request_signer._credentials is None:
                await self.fs.set_session(refresh=True)

    async def read(self, file: File, start: int, stop: int | None, sink: Sink, timeout: float) -> None:
        bucket, key, version = self.fs.split_path(file.url)
        request = {"VersionId": version} if version else {}
        request |= self.fs.req_kw  # says that the requester pays, which s3fs adds by itself only from 2026.9 on
        if start or stop is not None:
            request["Range"] = range_header(start, stop)
        async with asyncio.timeout(timeout):
            response = await self.fs._call_s3("get_object", Bucket=bucket, Key=key, **request)
        with contextlib.closing(response["Body"]) as body:
            if file.size != UNKNOWN and "ETag" in response and self._to_stat(response).stamp != file.stamp:
                raise Changed
            while True:
                async with asyncio.timeout(timeout):
                    if not (data := await body.read(_CHUNK)):
                        return
                sink(data)


def range_header(start: int, stop: int | None) -> str:
    return f"bytes={start}-{'' if stop is None else stop - 1}"
