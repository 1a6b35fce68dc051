"""Reads of whole files and ranges, the same for local and remote files. Every failure is a `SourceError`."""

import contextlib
import errno
import functools
import io
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline._native import files as native
from feedline._retry import is_transient, retry
from feedline.errors import FeedlineError, SourceError
from feedline.plan._types import Ids
from feedline.storage import _blocks, _entry, _zip_member
from feedline.storage._cache import file_entry
from feedline.storage._file import File, Member, Missing
from feedline.storage._progress import Progress
from feedline.storage._refetching import count_wanted
from feedline.storage._store import NoRoom
from feedline.storage._versions import CheckedFile, changed, check_path, present_stamp

T = TypeVar("T")

_MIN_SCAN_BYTES = 1 << 16
_MAX_SCAN_BYTES = 32 << 20
_SCAN_REQUEST_BYTES = 4 << 20
_HEAD_BYTES = 1 << 16
_PATH, _PIECES, _ARCHIVE = range(3)


def check_unchanged(file: File) -> None:
    """For a reader that maps or opens `file.url` itself, after each read. It costs one `stat`.

    Raises `SourceError` if a local file is no longer the version that was opened.
    """
    check_path(file)


def read_all(file: File) -> bytes:
    return read_ranges(file, [0], [file.size], exact=True)[0]


def read_range(file: File, start: int, stop: int) -> bytes:
    return read_ranges(file, [start], [stop])[0]


def read_ranges(file: File, starts: ArrayLike, stops: ArrayLike, *, exact: bool = False) -> list[bytes]:
    return read_spans([file], np.zeros(np.shape(starts), np.int64), starts, stops, exact=exact)


def read_spans(
    files: Sequence[File], which: ArrayLike, starts: ArrayLike, stops: ArrayLike, *, exact: bool = False
) -> list[bytes]:
    """Bytes `starts[i]` to `stops[i]` of `files[which[i]]`.

    Remote files are cached in aligned blocks or, if `exact`, in just these ranges.
    """
    used, index, first, last = _spans(files, which, starts, stops)
    routes = _routes(used, index, first, last, exact)
    if not routes.any():
        return _read_local(used, index, first, last)
    parts = {}
    for route in set(routes.tolist()):
        spans = _spans(used, index[routes == route], first[routes == route], last[routes == route])
        read = _blocks.read if route == _PIECES else _read_members
        parts[route] = iter(_read_local(*spans) if route == _PATH else read(*spans, exact))
    return [next(parts[route]) for route in routes.tolist()]


def read_ahead(
    files: Sequence[File], which: ArrayLike, starts: ArrayLike, stops: ArrayLike, *, exact: bool = False
) -> None:
    """Starts to fetch what the same call of `read_spans` will need. Failures are left for that call to report."""
    with contextlib.suppress(FeedlineError):
        used, index, first, last = _spans(files, which, starts, stops)
        routes = _routes(used, index, first, last, exact)
        if (inside := routes == _ARCHIVE).any() and any(f.member and f.member.archive.remote for f in used):
            read_ahead(*_in_archives(used, index[inside], first[inside], last[inside]), exact=exact)
        remote = (routes == _PIECES) & (last > first)
        if remote.any():
            _blocks.prefetch(used, index[remote], first[remote], last[remote], exact)


def read_once(file: File, starts: Sequence[int], stops: Sequence[int]) -> list[bytes]:
    """Ranges that will not be wanted again, so that remote ones stay out of the cache."""
    if not (file.remote and file.seekable):
        return read_ranges(file, starts, stops)
    _spans([file], [0] * len(starts), starts, stops)
    if (member := file.member) is not None:
        if member.method == _zip_member.STORED:
            base = _data_start(file, member)
            return read_once(member.archive, [base + at for at in starts], [base + at for at in stops])
        if max(stops, default=0) > _HEAD_BYTES:
            return read_ranges(file, starts, stops)
        head = _head(file, member, max(stops, default=0))
        return [head[start:stop] for start, stop in zip(starts, stops, strict=True)]
    from feedline.storage import _remote

    _remote.connect(file.url, file.options)
    return _remote.run(_remote.each(lambda span: _remote.fetch(file, *span), list(zip(starts, stops, strict=True))))


def local_path(file: File) -> str:
    """A path with the file's contents. A copy in the cache may be evicted, so ask again rather than keep it."""
    if file.recipe is None and not file.remote:
        return file.url
    try:
        return file_entry("copy1", [file], file.recipe or functools.partial(_download, file), size=file.size)
    except NoRoom as error:
        raise NoRoom(f"{file} must be copied to the cache, but {error}") from None


def open_file(file: File, *, cached: bool = True) -> BinaryIO:
    """A seekable stream. `cached=False` suits a single scan of a remote file."""
    if file.remote and file.seekable and (file.member is None or file.member.method == _zip_member.STORED):
        return io.BufferedReader(_RemoteStream(file, cached))
    return _open_local(file)


def _open_local(file: File) -> BinaryIO:
    if file.recipe or file.remote:
        count_wanted(file, file.size, 1)

    def attempt() -> BinaryIO:
        path = local_path(file)
        try:
            return io.BufferedReader(CheckedFile(file), _MIN_SCAN_BYTES) if path == file.url else open(path, "rb")
        except OSError as error:
            raise _LocalFailure(file, error.errno or errno.EIO) from None

    return _retry_local(attempt)


class _LocalFailure(Exception):
    def __init__(self, file: File, code: int) -> None:
        self.file, self.code = file, code

    def may_pass(self) -> bool:
        evicted = self.code == errno.ENOENT and bool(self.file.recipe or self.file.remote)
        return evicted or is_transient(OSError(self.code, ""))


def _retry_local(attempt: Callable[[], T]) -> T:
    try:
        return retry(attempt, when=lambda error: isinstance(error, _LocalFailure) and error.may_pass())
    except _LocalFailure as failure:
        raise local_error(failure.file, failure.code) from None


def map_file(file: File) -> NDArray[np.uint8]:
    """The whole file, read-only. The mapping holds no descriptor."""
    if file.size == 0:
        return np.frombuffer(b"", np.uint8)
    with _open_local(file) as stream:
        if os.fstat(stream.fileno()).st_size != file.size:
            raise local_error(file, native.WRONG_SIZE)
        try:
            return (_entry.map_in_use if file.recipe or file.remote else native.map_file)(stream.fileno(), file.size)
        except OSError as error:
            raise local_error(file, error.errno or errno.EIO) from None


def local_error(file: object, code: int) -> SourceError:
    if code == native.WRONG_SIZE:
        return changed(file)
    if code == errno.ENOENT:
        return Missing(f"{file} does not exist")
    return SourceError(f"cannot read {file}: {os.strerror(code)}")


def _spans(
    files: Sequence[File], which: ArrayLike, starts: ArrayLike, stops: ArrayLike
) -> tuple[list[File], Ids, Ids, Ids]:
    """The files in use, and checked arrays that refer to them."""
    numbers, index = np.unique(np.asarray(which, np.int64), return_inverse=True)
    used = [files[number] for number in numbers.tolist()]
    first, last = np.ascontiguousarray(starts, np.int64), np.ascontiguousarray(stops, np.int64)
    outside = (first < 0) | (last < first) | (last > np.array([file.size for file in used], np.int64)[index])
    if outside.any():
        row = int(outside.argmax())
        file = used[index[row]]
        raise SourceError(
            f"{file} is truncated or damaged: it has {file.size:,} bytes, not bytes {first[row]:,} to {last[row]:,}"
        )
    return used, index, first, last


def _routes(files: list[File], which: Ids, starts: Ids, stops: Ids, exact: bool) -> Ids:
    """How each span is read. A server without ranges, and a compressed member, give only whole files but for a copy."""
    if not any(file.remote for file in files):
        return np.full(len(which), _PATH)
    table = [
        (_PATH, 1, 0)
        if not f.remote
        else (_ARCHIVE, f.member.method == _zip_member.STORED, f.size)
        if f.member
        else (_PIECES, f.seekable, f.size)
        for f in files
    ]
    route, seekable, sizes = np.array(table, np.int64)[which].T
    return np.where((seekable > 0) | ((stops - starts == sizes) & (exact | (route == _ARCHIVE))), route, _PATH)


def _read_local(files: list[File], which: Ids, starts: Ids, stops: Ids) -> list[bytes]:
    if len(files) > 1 and any(file.recipe or file.remote for file in files):
        # One at a time, or in a small cache each copy could evict the one before it is read.
        parts = [
            iter(_read_local([f], which[which == i] * 0, starts[which == i], stops[which == i]))
            for i, f in enumerate(files)
        ]
        return [next(parts[index]) for index in which.tolist()]
    sizes = np.array([file.size for file in files], np.int64)
    is_copy = bool(files) and bool(files[0].recipe or files[0].remote)
    if is_copy:
        count_wanted(files[0], int((stops - starts).sum()), len(which))

    def attempt() -> list[bytes]:
        paths = [os.fsencode(local_path(file)) for file in files]
        while True:
            stamps = None if is_copy else np.array([present_stamp(file) for file in files], np.int64)
            spans, index, code = native.read_spans(paths, sizes, which, starts, stops, stamps)
            if code != native.WRONG_STAMP:
                break
            _open_local(files[index]).close()  # raises, or accepts the new times
        if code:
            raise _LocalFailure(files[index], code)
        return spans

    return _retry_local(attempt)


def _read_members(files: list[File], which: Ids, starts: Ids, stops: Ids, exact: bool) -> list[bytes]:
    try:
        parts = read_spans(*_in_archives(files, which, starts, stops), exact=exact)
    except _zip_member.BadMember:
        raise
    except Missing as error:  # the whole archive, which is more than one bad sample
        raise SourceError(str(error)) from None
    for row, (index, size) in enumerate(zip(which.tolist(), (stops - starts).tolist(), strict=True)):
        if size == (file := files[index]).size and (member := file.member):
            start = _zip_member.data_start(file, member, parts[row]) - member.start
            parts[row] = b"".join(_zip_member.unpack(file, member, [parts[row][start : start + member.packed]]))
    return parts


def _in_archives(files: list[File], which: Ids, starts: Ids, stops: Ids) -> tuple[list[File], Ids, Ids, Ids]:
    """Spans of members as spans of their archives. A whole member comes with its header, and so takes one read."""
    archives: dict[int, tuple[int, File]] = {}
    spans = []
    for index, start, stop in zip(which.tolist(), starts.tolist(), stops.tolist(), strict=True):
        file = files[index]
        member = file.member
        assert member is not None
        number = archives.setdefault(id(member.archive), (len(archives), member.archive))[0]
        if stop - start == file.size:
            spans.append((number, member.start, member.stop))
        else:
            base = _data_start(file, member)
            spans.append((number, base + start, base + stop))
    numbers, first, last = np.array(spans, np.int64).T
    return [archive for _, archive in archives.values()], numbers, first, last


@functools.lru_cache(maxsize=1 << 12)
def _data_start(file: File, member: Member) -> int:
    stop = min(member.start + _zip_member.HEADER.size, member.stop)
    return _zip_member.data_start(file, member, read_ranges(member.archive, [member.start], [stop], exact=True)[0])


def _unpacked(file: File, member: Member, step: int) -> Iterator[bytes]:
    start = _data_start(file, member)
    stop = start + member.packed
    packed = (read_through(member.archive, at, min(at + step, stop)) for at in range(start, stop, step))
    return _zip_member.unpack(file, member, packed)


def _head(file: File, member: Member, size: int) -> bytes:
    """At least the first `size` bytes of a compressed member, without a copy of all of it."""
    head, parts = b"", _unpacked(file, member, _MIN_SCAN_BYTES)
    while len(head) < size:
        head += next(parts)
    return head


def _download(file: File, out: BinaryIO) -> None:
    from feedline.storage import _remote

    with Progress(f"{'unpacking' if file.member else 'downloading'} {file}", file.size // 10**6, unit="MB") as progress:

        def write(data: bytes) -> None:
            before = out.tell()
            out.write(data)
            progress.advance(out.tell() // 10**6 - before // 10**6)

        if file.member is not None:
            for part in _unpacked(file, file.member, _MAX_SCAN_BYTES):
                write(part)
        elif file.seekable:
            for start in range(0, file.size, _MAX_SCAN_BYTES):
                write(read_through(file, start, min(start + _MAX_SCAN_BYTES, file.size)))
        else:
            _remote.connect(file.url, file.options)
            _remote.run(_remote.stream(file, 0, file.size, write))


class _RemoteStream(io.RawIOBase):
    """Reads further ahead the longer the reader keeps going forward."""

    def __init__(self, file: File, cached: bool) -> None:
        self._file, self._cached = file, cached
        self._position = 0
        self._start, self._data = 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        if self._position >= self._file.size or not len(view):
            return 0
        if not self._start <= self._position < self._start + len(self._data):
            onward = 0 <= self._position - self._start <= 2 * len(self._data)
            self._fill(min(max(len(view), _MIN_SCAN_BYTES, 4 * len(self._data) * onward), _MAX_SCAN_BYTES))
        part = memoryview(self._data)[self._position - self._start :][: len(view)]
        view[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _fill(self, size: int) -> None:
        start, stop = self._position, min(self._position + size, self._file.size)
        self._data = b""
        self._start = start
        self._data = read_range(self._file, start, stop) if self._cached else read_through(self._file, start, stop)


def read_through(file: File, start: int, stop: int) -> bytes:
    """A long range that will not be wanted again, fetched over several connections."""
    edges = [*range(start, stop, _SCAN_REQUEST_BYTES), stop]
    return b"".join(read_once(file, edges[:-1], edges[1:]))
