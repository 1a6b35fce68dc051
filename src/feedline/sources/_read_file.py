"""Whole files as samples' bytes."""

import errno
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline._native import files as native
from feedline._retry import is_transient, retry
from feedline.dataset._protocols import Transform
from feedline.errors import SourceError
from feedline.plan._types import Ids, Keys
from feedline.storage._file import LFS_MAGIC, Missing, lfs_message
from feedline.storage._paths import check_options
from feedline.storage._read import local_error
from feedline.storage._urls import child, is_url, plain_path, redact

MAX_FILE_BYTES = 2 << 30
_REASONS = {errno.EFBIG: f"Larger than the limit of {MAX_FILE_BYTES >> 30} GiB", errno.ESPIPE: "Not a regular file"}


class ReadFile(Transform):
    """Turns a path or URL into the file's bytes. Relative paths start at `root`, a folder or URL.

    A missing file is a bad sample; a server that cannot be reached is a `SourceError`.
    """

    releases_gil = True
    random = False
    _pure_ = True

    def __init__(
        self, root: str | os.PathLike[str] | None = None, *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self._root = plain_path("." if root is None else root, "root")
        self._options = check_options(storage_options)
        if not is_url(self._root) and not os.path.isdir(self._root):
            raise SourceError(f"ReadFile's root {self._root} is not a folder")

    def __repr__(self) -> str:
        return f"ReadFile({redact(self._root)!r})"

    def apply(self, samples: Sequence[Any], keys: Keys) -> list[bytes]:
        targets = [self._target(sample) for sample in samples]
        remote = [is_url(target) for target in targets]
        paths = [target for target, far in zip(targets, remote, strict=True) if not far]
        local = read_local(paths, np.zeros(len(paths), np.int64))
        if not any(remote):
            return local
        parts = iter(local), iter(self._fetch([target for target, far in zip(targets, remote, strict=True) if far]))
        return [next(parts[far]) for far in remote]

    def _target(self, sample: Any) -> str:
        if not isinstance(sample, str | os.PathLike):
            hint = "; name the path's field with map(..., field=...)" if isinstance(sample, Mapping) else ""
            raise TypeError(f"ReadFile takes a path or URL, not {type(sample).__name__}{hint}")
        if not (path := os.fsdecode(sample)):  # a web server would answer with the root's index page
            raise ValueError("the path is empty")
        if path.startswith(("file://", "~/")):
            return plain_path(path)
        return path if path.startswith("/") or is_url(path) else child(self._root, path.removeprefix("./"))

    def _options_for(self, url: str) -> Mapping[str, Any]:
        """A manifest may name any server, and a remote root's credentials are for that root's alone."""
        elsewhere = is_url(self._root) and redact(url).split("/")[:3] != redact(self._root).split("/")[:3]
        return {} if elsewhere else self._options

    def _fetch(self, urls: list[str]) -> list[bytes]:
        from feedline.storage import _remote

        for url in urls:
            _remote.connect(url, self._options_for(url))
        try:
            contents = _remote.run(
                _remote.each(lambda url: _remote.fetch_url(url, self._options_for(url), MAX_FILE_BYTES), urls)
            )
        except Missing as error:
            raise FileNotFoundError(str(error)) from None
        refuse_pointers(urls, contents)
        return contents


def read_local(paths: Sequence[str], sizes: Ids) -> list[bytes]:
    """Reads files in one call without the GIL. `sizes` are guesses. One file's own fault is not a `SourceError`."""
    encoded = [os.fsencode(path) for path in paths]
    contents: list[Any] = native.read_files(encoded, sizes, MAX_FILE_BYTES)
    for row, found in enumerate(contents):
        if type(found) is int:
            contents[row] = _read_again(encoded[row], found)
    refuse_pointers(paths, contents)
    return contents


def refuse_pointers(urls: Sequence[str], contents: Sequence[bytes]) -> None:
    for url, data in zip(urls, contents, strict=True):
        if data.startswith(LFS_MAGIC):
            raise ValueError(lfs_message(redact(url)))


def _read_again(path: bytes, code: int) -> bytes:
    """Reads a file that has failed with `code`, or raises the error that says why it cannot be read."""
    shown = os.fsdecode(path)

    def to_error(code: int) -> Exception:
        if code == native.WRONG_SIZE:
            return local_error(shown, code)
        return OSError(code, _REASONS.get(code) or os.strerror(code), shown)

    def attempt() -> bytes:
        [found] = native.read_files([path], np.zeros(1, np.int64), MAX_FILE_BYTES)
        if isinstance(found, bytes):
            return found
        raise to_error(found)

    try:
        return retry(attempt, after=to_error(code))
    except OSError as error:
        if is_transient(error):
            raise local_error(shown, error.errno or errno.EIO) from None
        raise
