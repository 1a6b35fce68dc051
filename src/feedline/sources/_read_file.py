"""Whole files as samples' bytes."""

import contextlib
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
from feedline.storage._file import LFS_MAGIC, File, Missing, lfs_message
from feedline.storage._paths import check_options, is_folder
from feedline.storage._read import local_error, read_spans
from feedline.storage._stat import stat_local, stat_remote
from feedline.storage._urls import child, is_url, plain_path, redact
from feedline.storage._zip import Archives

MAX_FILE_BYTES = 2 << 30
_REASONS = {errno.EFBIG: f"Larger than the limit of {MAX_FILE_BYTES >> 30} GiB", errno.ESPIPE: "Not a regular file"}


class ReadFile(Transform):
    """Turns a path or URL into the file's bytes. Relative paths start at `root`, a folder, zip archive or URL.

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
        if not is_url(self._root) and not is_folder(self._root, self._options):
            raise SourceError(f"ReadFile's root {self._root} is not a folder")
        self._archives = Archives(self._options)  # keeps the version of each archive that was first read
        self._archives.find(self._root)

    def __repr__(self) -> str:
        return f"ReadFile({redact(self._root)!r})"

    def apply(self, samples: Sequence[Any], keys: Keys) -> list[bytes]:
        targets = [self._target(sample) for sample in samples]
        members = self._read_members(targets) if self._may_be_zipped("\0".join(targets)) else {}
        rest = [target for target in targets if target not in members] if members else targets
        urls = [target for target in rest if is_url(target)]
        paths = [target for target in rest if not is_url(target)] if urls else rest
        local = read_local(paths, np.zeros(len(paths), np.int64))
        if len(local) == len(targets):
            return local
        found = members | dict(zip([*paths, *urls], local + (self._fetch(urls) if urls else []), strict=True))
        return [found[target] for target in targets]

    @staticmethod
    def _may_be_zipped(text: str) -> bool:
        return ".zip/" in text.lower() or "zip://" in text

    def _read_members(self, targets: list[str]) -> dict[str, bytes]:
        files: dict[str, File] = {}
        others = Archives({})
        for target in targets:
            if isinstance(file := self._find_member(target, others), File):
                files[target] = file
            elif file is not None:
                code = errno.EISDIR if file else errno.ENOENT
                raise OSError(code, os.strerror(code), redact(target))
        return dict(zip(files, read_whole(list(files.values())), strict=True))

    def _find_member(self, target: str, others: Archives) -> File | bool | None:
        """`None` if it lies in no archive. `others` is for the archives that the root's options do not reach."""
        options = self._options_for(target)
        inside = (self._archives if options is self._options else others).find(target, or_itself=False)
        if inside is None:
            return None
        return (inside if target.startswith("zip://") else inside.through_top_folder()).look_up(target, options)

    def _find_(self, path: Any) -> File | None:
        """The file that `apply` would read now, if there is one."""
        target = self._target(path)
        found = self._find_member(target, Archives({})) if self._may_be_zipped(target) else None
        if found is None:
            with contextlib.suppress(Missing):
                found = stat_remote([target], self._options_for(target))[0] if is_url(target) else stat_local(target)
        return found if isinstance(found, File) else None

    def _is_url_(self, path: Any) -> bool:
        return is_url(self._root) or is_url(str(path))

    def _target(self, sample: Any) -> str:
        if not isinstance(sample, str | os.PathLike):
            hint = "; name the path's field with map(..., field=...)" if isinstance(sample, Mapping) else ""
            raise TypeError(f"ReadFile takes a path or URL, not {type(sample).__name__}{hint}")
        if not (path := os.fsdecode(sample)):  # a web server would answer with the root's index page
            raise ValueError("the path is empty")
        if path.startswith(("file://", "~/", "zip://")):
            return plain_path(path)
        return path if path.startswith("/") or is_url(path) else child(self._root, path.removeprefix("./"))

    def _options_for(self, url: str) -> Mapping[str, Any]:
        """A manifest may name any server, and a remote root's credentials are for that root's alone."""
        if url.startswith("zip://"):  # the options name its archive
            return self._options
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


def read_whole(files: Sequence[File]) -> list[bytes]:
    """Reads files that are each a sample, so that a missing or damaged one is not a `SourceError`."""
    for file in files:
        if file.size > MAX_FILE_BYTES:
            raise ValueError(f"{file} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
    sizes = np.array([file.size for file in files], np.int64)
    try:
        contents = read_spans(files, np.arange(len(files)), np.zeros_like(sizes), sizes, exact=True)
    except Missing as error:
        raise FileNotFoundError(str(error)) from None
    refuse_pointers([file.url for file in files], contents)
    return contents


def read_local(paths: Sequence[str], sizes: Ids, stamps: Ids | None = None) -> list[bytes]:
    """Reads files in one call without the GIL. One file's own fault is not a `SourceError`.

    `sizes` are guesses, and `stamps` receives the files' stamps.
    """
    encoded = [os.fsencode(path) for path in paths]
    contents: list[Any] = native.read_files(encoded, sizes, MAX_FILE_BYTES, stamps)
    for row, found in enumerate(contents):
        if type(found) is int:
            contents[row] = _read_again(encoded[row], found, None if stamps is None else stamps[row : row + 1])
    refuse_pointers(paths, contents)
    return contents


def refuse_pointers(urls: Sequence[str], contents: Sequence[bytes]) -> None:
    for url, data in zip(urls, contents, strict=True):
        if data.startswith(LFS_MAGIC):
            raise ValueError(lfs_message(redact(url)))


def _read_again(path: bytes, code: int, stamp: Ids | None) -> bytes:
    """Reads a file that has failed with `code`, or raises the error that says why it cannot be read."""
    shown = os.fsdecode(path)

    def to_error(code: int) -> Exception:
        if code == native.WRONG_SIZE:
            return local_error(shown, code)
        return OSError(code, _REASONS.get(code) or os.strerror(code), shown)

    def attempt() -> bytes:
        [found] = native.read_files([path], np.zeros(1, np.int64), MAX_FILE_BYTES, stamp)
        if isinstance(found, bytes):
            return found
        raise to_error(found)

    try:
        return retry(attempt, after=to_error(code))
    except OSError as error:
        if is_transient(error):
            raise local_error(shown, error.errno or errno.EIO) from None
        raise
