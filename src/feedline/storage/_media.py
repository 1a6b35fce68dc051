"""A video or a sound recording as a sample gives it: its bytes, from memory, a file or a URL, and its segment."""

import contextlib
import functools
import math
import os
import stat
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from feedline.errors import ConfigError, SampleError
from feedline.storage._file import File, Missing, local_stamp
from feedline.storage._paths import locate
from feedline.storage._read import read_range
from feedline.storage._urls import is_url
from feedline.storage._versions import has_version

MediaKind = Literal["video", "audio"]

_A = {"video": "a video", "audio": "audio"}
_FORMS = "is a path, a URL or bytes"
_SMALLEST_READ = 2**18
_LARGEST_READ = 2**24


class ListedUrl(str):
    """A URL that remembers its listing, so that reading it takes the dataset's credentials and no second look-up."""

    file: File

    @classmethod
    def of(cls, file: File) -> "ListedUrl":
        url = cls(file.url)
        url.file = file
        return url


class Segment(NamedTuple):
    """A part of a recording, in seconds. None is the recording's own start or end."""

    start: float | None = None
    end: float | None = None

    def __str__(self) -> str:
        start = "the start" if self.start is None else f"{self.start:.10g} s"
        return f"the segment from {start} to {'the end' if self.end is None else f'{self.end:.10g} s'}"


def contents_of(value: Any, kind: MediaKind) -> File | bytes:
    """From a path, a URL or bytes, or a mapping with one of them under `"bytes"` or `"path"`."""
    if isinstance(value, Mapping):
        # A sample of `read_videos` has a "path" too, which is only a name.
        if "bytes" not in value and ("path" not in value or kind in value):
            raise ConfigError(f'{_A[kind]} {_FORMS}, not a sample with {list(value)}; map with field="..."')
        value = value.get("path") if value.get("bytes") is None else value["bytes"]
    if isinstance(value, ListedUrl):
        return value.file
    if isinstance(value, str | os.PathLike):
        return locate_media(os.fsdecode(value), None, kind)
    if isinstance(value, bytes | bytearray | memoryview) or (
        isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1
    ):
        return bytes(value)
    raise TypeError(f"{_A[kind]} {_FORMS}, not {type(value).__name__}")


def locate_media(path: str, storage_options: Mapping[str, Any] | None, kind: MediaKind) -> File:
    """A bad row of a manifest spoils one sample, not the dataset. A blank one, joined to a root, names a folder."""
    with contextlib.suppress(OSError, ValueError, Missing):
        if not storage_options and not is_url(path) and stat.S_ISREG((status := os.stat(path)).st_mode):
            whole = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
            return _locate_version(whole, status.st_size, local_stamp(status.st_mtime_ns, status.st_ctime_ns))
    if not path or os.path.isdir(path):
        article = "an" if kind == "audio" else "a"
        raise SampleError(f"the path {path!r} names {'a folder' if path else 'nothing'}; give {article} {kind} file")
    try:
        return locate(path, storage_options)
    except Missing as error:
        raise SampleError(str(error)) from None


@functools.lru_cache(maxsize=1024)
def _locate_version(path: str, size: int, stamp: int) -> File:
    """The samples of a long recording name it over and over, and `locate` reads from it each time."""
    return locate(path)


def segment_of(value: Any, name: str) -> Segment:
    """The `"start"` and `"end"` of a value, which errors call `name`. Only a decoder can see if they lie inside it."""
    if not isinstance(value, Mapping):
        return Segment()
    start, end = segment = Segment(_seconds(value, "start", name), _seconds(value, "end", name))
    if end is not None and end <= (start or 0):
        raise SampleError(f'{name} has nothing in {segment}; "end" is a time after "start", not a duration')
    return segment


def _seconds(value: Mapping[str, Any], key: str, name: str) -> float | None:
    given: Any = value.get(key)
    number = given.item() if getattr(given, "ndim", None) == 0 else given
    is_number = isinstance(number, Real | Decimal) and not isinstance(number, bool)
    # A table's empty cell is NaN among numbers, and "" where its whole column is empty.
    if number is None or (isinstance(number, str) and not number) or (is_number and math.isnan(number)):
        return None
    if not is_number or not 0 <= float(number) < math.inf:
        raise SampleError(f'{name} has "{key}": {given!r}; give seconds from 0 up, or None for its own {key}')
    return float(number)


def _fetch(file: File, start: int, stop: int) -> bytes:
    """`read_range` is made for many ranges. For one range of a local file, it costs more than the read itself."""
    if file.recipe is None and not file.remote:
        with contextlib.suppress(OSError), open(file.url, "rb", buffering=0) as stream:
            data = os.pread(stream.fileno(), stop - start, start)
            if len(data) == stop - start and has_version(file, os.fstat(stream.fileno())):
                return data
    return read_range(file, start, stop)


class Media:
    """Reads through a window, and holds no descriptor. One thread uses it at a time."""

    def __init__(self, contents: File | bytes, what: MediaKind = "video") -> None:
        self._file = contents if isinstance(contents, File) else None
        self._window = b"" if isinstance(contents, File) else contents
        self._start = 0
        self.size = contents.size if isinstance(contents, File) else len(contents)
        self.name = str(contents) if isinstance(contents, File) else f"the {what} of {self.size:,} bytes"

    def read(self, offset: int, size: int) -> memoryview:
        """Fewer bytes come back only at the end of the file."""
        self._cover(offset, size, max(size, _SMALLEST_READ))
        return memoryview(self._window)[offset - self._start : offset - self._start + size]

    def find(self, data: bytes, offset: int, slack: int) -> int:
        """Where `data` lies, at `offset` or up to `slack` bytes after it; -1 if it is not there."""
        if offset >= self._start and self._window.startswith(data, offset - self._start):
            return offset
        around = bytes(self.read(offset, len(data) + slack))
        gap = around.find(data[:slack], 0, 2 * slack)
        return offset + gap if gap >= 0 and around.startswith(data, gap) else -1

    def expect(self, offset: int, size: int) -> None:
        """Fetches in one request what the next reads will ask for."""
        size = min(size, _LARGEST_READ)
        self._cover(offset, size, size)

    def _cover(self, offset: int, needed: int, wanted: int) -> None:
        covered = self._start <= offset and min(offset + needed, self.size) <= self._start + len(self._window)
        if self._file is not None and not covered:
            stop = min(offset + wanted, self.size)
            try:
                self._window = _fetch(self._file, offset, stop) if offset < stop else b""
            except Missing as error:  # it has gone since it was listed
                raise SampleError(str(error)) from None
            self._start = offset


def bad_media(media: Media, problem: str, remedy: str = "replace the file, or leave it out") -> SampleError:
    return SampleError(f"{media.name} {problem}; {remedy}")
