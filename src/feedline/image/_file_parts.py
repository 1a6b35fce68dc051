"""Measures stored pictures by reading only their headers, many at once."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from feedline.dataset._protocols import FilePart
from feedline.errors import SourceError
from feedline.image._batch import Size
from feedline.image._headers import PartlyReadFile, measure_headers
from feedline.storage._read import read_once, read_spans

T = TypeVar("T")
R = TypeVar("R")

# A local read costs more than its bytes, and cameras put up to 64 KiB of EXIF before the size.
_LOCAL_HEAD, _REMOTE_HEAD = 80 << 10, 16 << 10
_REQUESTS_AT_ONCE = 32


def map_requests(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "feedline-sizes") as pool:
        return list(pool.map(work, items))


def measure_parts(parts: list[FilePart | None], orient: bool) -> list[Size | None]:
    """`None` for each that must be read in the usual way, which also tells a bad sample from a bad source."""

    def measure(part: FilePart, head: bytes | None = None) -> Size | None:
        def fetch(start: int, stop: int) -> bytes:
            return read_once(part.file, [part.start + start], [part.start + stop])[0]

        try:
            head = fetch(0, min(part.size, _REMOTE_HEAD)) if head is None else head
            return measure_headers(PartlyReadFile(head, part.size, fetch), orient)
        except SourceError:
            return None

    local = {row: part for row, part in enumerate(parts) if part and not part.file.remote}
    remote = {row: part for row, part in enumerate(parts) if part and part.file.remote and part.file.seekable}
    sizes = dict(zip(local, map(measure, local.values(), _read_heads(list(local.values()))), strict=True))
    sizes.update(zip(remote, map_requests(measure, list(remote.values())), strict=True))
    return [sizes.get(row) for row in range(len(parts))]


def _read_heads(parts: list[FilePart]) -> Sequence[bytes | None]:
    starts, stops = [part.start for part in parts], [part.start + min(part.size, _LOCAL_HEAD) for part in parts]
    try:
        return read_spans([part.file for part in parts], np.arange(len(parts)), starts, stops) if parts else []
    except SourceError:
        return [None] * len(parts)
