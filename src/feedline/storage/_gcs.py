"""Single attempts at operations on Google Cloud Storage."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from feedline.storage._file import FREE_BYTES, MAX_RATIO, UNKNOWN, File, stamp_of
from feedline.storage._http import HttpStatus
from feedline.storage._transports import Changed, FileStat, Sink, Transport, range_header


class Gcs(Transport):
    """An object that was uploaded with `Content-Encoding: gzip` comes only whole, and only that shows its real size."""

    def _to_stat(self, info: Mapping[str, Any]) -> FileStat:
        found = super()._to_stat(info)
        return FileStat(UNKNOWN, found.stamp, False) if info.get("contentEncoding") == "gzip" else found

    async def stat(self, url: str, timeout: float) -> FileStat | None:
        async with asyncio.timeout(timeout):
            self.fs.invalidate_cache(url)
            info = await self._call("info", url)
        if info["type"] == "directory":
            return None
        if (found := self._to_stat(info)).seekable:
            return found
        size = 0
        async with contextlib.aclosing(self._decoded(url, found.stamp, timeout)) as parts:
            async for data in parts:
                if (size := size + len(data)) > FREE_BYTES + MAX_RATIO * int(info["size"]):
                    raise ValueError(f"it unpacks to more than {MAX_RATIO} times its size")
        return found._replace(size=size)

    async def read(self, file: File, start: int, stop: int | None, sink: Sink, timeout: float) -> None:
        if file.seekable or stop is None:
            return await super().read(file, start, stop, sink, timeout)
        offset = 0
        async with contextlib.aclosing(self._decoded(file.url, file.stamp, timeout)) as parts:
            async for data in parts:
                sink(data[max(start - offset, 0) : stop - offset])
                if (offset := offset + len(data)) >= stop:
                    return

    async def _decoded(self, url: str, stamp: int, timeout: float) -> AsyncGenerator[bytes, None]:
        """Not through `cat_file`, which holds all of it in memory. Either the server or aiohttp unpacks it."""
        import aiohttp

        session = await self.fs._set_session()
        request = {"params": self.fs._get_params({}), "headers": self.fs._get_headers(None)}
        patience = aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout)
        async with session.get(self.fs.url(url), timeout=patience, **request) as answer:
            if answer.status != 200:
                raise HttpStatus(answer.status, answer.reason, answer.headers)
            if "x-goog-generation" in answer.headers and stamp_of(answer.headers["x-goog-generation"]) != stamp:
                raise Changed
            async for data in answer.content.iter_any():
                yield data

    async def _read_chunk(self, file: File, path: str, start: int, stop: int) -> Any:
        """Takes the version from the headers of the answer, which `cat_file` drops."""
        # Zonal buckets are read through another protocol.
        is_zonal = getattr(self.fs, "_is_zonal_bucket", None)
        if is_zonal and await is_zonal(path.partition("/")[0]):
            return await super()._read_chunk(file, path, start, stop)
        headers, data = await self.fs._call("GET", self.fs.url(path), headers={"Range": range_header(start, stop)})
        if "x-goog-generation" not in headers:
            await self._confirm(file, path)
        elif stamp_of(headers["x-goog-generation"]) != file.stamp:
            raise Changed
        return data
