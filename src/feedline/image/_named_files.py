"""The files that a column of paths or URLs names, as a source with a version of its own."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from feedline.dataset._columns import Columns
from feedline.dataset._content import digest
from feedline.dataset._protocols import FilePart, Source
from feedline.errors import ConfigError, SampleError, SourceError
from feedline.image._file_parts import map_requests
from feedline.image._inputs import read_path
from feedline.plan._types import Ids, Keys
from feedline.storage._file import UNKNOWN, File, Missing
from feedline.storage._paths import locate
from feedline.storage._urls import is_url, redact


class PathReader(Protocol):
    """As `ReadFile`, whose package imports this one."""

    def apply(self, samples: Sequence[Any], keys: Keys) -> list[bytes]: ...

    def _find_(self, path: Any) -> File | None: ...

    def _is_url_(self, path: Any) -> bool: ...


class PlainPaths:
    """Takes each path as it stands, as `Decode` does that of a `{"bytes", "path"}`."""

    def apply(self, samples: Sequence[Any], keys: Keys) -> list[bytes]:
        return list(map(self.read, samples))

    def read(self, path: Any) -> bytes:
        try:
            return read_path(path)
        except Missing as error:  # behind a URL too
            raise SampleError(str(error)) from error

    def _find_(self, path: Any) -> File | None:
        try:
            return locate(path)
        except (Missing, ConfigError):
            return None

    def _is_url_(self, path: Any) -> bool:
        return is_url(str(path))


def get_path(value: Any) -> Any:
    """The path or URL, if the value names a file and does not hold it."""
    if isinstance(value, Mapping) and value.get("bytes") is None:
        value = value.get("path")
    return value if isinstance(value, str) or hasattr(value, "__fspath__") else None


class NamedFiles(Source):
    """Its one field is "image". In place of a path there may be the error that came of reading the column."""

    releases_gil = True

    def __init__(self, paths: list[Any], reader: PathReader) -> None:
        self._paths, self._reader, self._has_versions = paths, reader, True
        waits = len(paths) > 1 and any(map(reader._is_url_, paths))
        self._files = map_requests(self._find, paths) if waits else list(map(self._find, paths))

    def _find(self, path: Any) -> File | None:
        try:
            if (file := self._reader._find_(path)) is None or file.size != UNKNOWN:
                return file
        except (TypeError, ValueError):  # no path at all, as `read` will say
            return None
        except SourceError:
            pass
        self._has_versions = False  # the file may still be read, and then nothing tells when it changes
        return None

    def __len__(self) -> int:
        return len(self._paths)

    def read(self, ids: Ids) -> Columns:
        paths = [self._paths[index] for index in ids.tolist()]
        if errors := [path for path in paths if isinstance(path, SampleError)]:
            raise errors[0]
        return Columns._of({"image": self._reader.apply(paths, ids.astype(np.uint64))}, len(ids))

    def describe(self, index: int) -> str | None:
        return None if (path := get_path(self._paths[index])) is None else redact(str(path))

    def _file_parts_(self, ids: Ids, field: Any) -> list[FilePart | None]:
        return [FilePart(file, 0, file.size) if (file := self._files[index]) else None for index in ids.tolist()]

    def _version_(self) -> list[Any] | None:
        return [digest(*(file and file.identity for file in self._files))] if self._has_versions else None
