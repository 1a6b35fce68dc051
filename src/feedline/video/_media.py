"""A video's bytes, from memory, a file or a URL."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.errors import ConfigError, SampleError
from feedline.storage._file import File, Missing
from feedline.storage._paths import locate
from feedline.storage._read import read_range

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


def as_video(value: Any) -> File | bytes:
    if isinstance(value, Mapping) and "bytes" in value:  # as Hugging Face stores videos
        value = value.get("path") if value["bytes"] is None else value["bytes"]
    if isinstance(value, ListedUrl):
        return value.file
    if isinstance(value, str | os.PathLike):
        try:
            return locate(os.fsdecode(value), None)
        except Missing as error:  # a gap in a manifest spoils one sample, not the dataset
            raise SampleError(str(error)) from None
    if isinstance(value, bytes | bytearray | memoryview) or (
        isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1
    ):
        return bytes(value)
    if isinstance(value, Mapping):
        raise ConfigError(f'a video is a path, a URL or bytes, not a sample with {list(value)}; map with field="..."')
    raise TypeError(f"a video is a path, a URL or bytes, not {type(value).__name__}")


class Media:
    """Reads through a window, and holds no descriptor. One thread uses it at a time."""

    def __init__(self, video: File | bytes) -> None:
        self._file = video if isinstance(video, File) else None
        self._window = memoryview(b"" if isinstance(video, File) else video)
        self._start = 0
        self.size = video.size if isinstance(video, File) else len(video)
        self.name = str(video) if isinstance(video, File) else f"the video of {self.size:,} bytes"

    def read(self, offset: int, size: int) -> memoryview:
        """Fewer bytes come back only at the end of the video."""
        self._cover(offset, size, max(size, _SMALLEST_READ))
        return self._window[offset - self._start : offset - self._start + size]

    def expect(self, offset: int, size: int) -> None:
        """Fetches in one request what the next reads will ask for."""
        size = min(size, _LARGEST_READ)
        self._cover(offset, size, size)

    def _cover(self, offset: int, needed: int, wanted: int) -> None:
        covered = self._start <= offset and min(offset + needed, self.size) <= self._start + len(self._window)
        if self._file is not None and not covered:
            stop = min(offset + wanted, self.size)
            self._window = memoryview(read_range(self._file, offset, stop) if offset < stop else b"")
            self._start = offset
