"""Reads a file once, more or less from front to back, in pieces that are fetched ahead and never cached."""

import bisect
import concurrent.futures
import contextlib
import functools
import io
import os
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, Protocol, Self, cast

from feedline.errors import FeedlineError, SourceError
from feedline.storage._compression import codec_of, open_decoder
from feedline.storage._file import LFS_MAGIC, File, lfs_message
from feedline.storage._read import read_once

PIECE = 1 << 20
_SMALL_PIECE = 1 << 16
_MOST_REQUESTS = 16
# Damage in compressed data costs the block in which it shows. States count on that, so this size never changes.
_INFLATED_BLOCK = 1 << 16
_PATIENCE = 0.1  # seconds

_Piece = bytes | memoryview


class Unreadable(SourceError):
    """A fault that is no damage to the file's bytes, and so might not strike another rank. It is never skipped."""


class ReadPace(Protocol):
    """What a reader asks of the loader that it works for."""

    @property
    def bytes_ahead(self) -> int:
        """How much of one file may be on its way."""

    def tick(self) -> None:
        """Shows that the reader is alive. It raises once the loader no longer wants the data."""


class ForwardFile:
    """As a context manager, it raises a failure of the storage as such, however a parser has reported it."""

    def __init__(self, file: File, pace: ReadPace) -> None:
        self.file, self._pace = file, pace
        self._failure: Unreadable | None = None
        self._spare = 0, b""  # the last bytes that were read outside the plan
        self._held: dict[int, _Piece | concurrent.futures.Future[_Piece]] = {}
        self._given = 0
        self.plan(())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.plan(())
        if isinstance(error, Exception) and self._failure is not None:
            raise self._failure from None

    def plan(self, ranges: Iterable[tuple[int, int]], *, in_long_reads: bool = False) -> None:
        """Names the ranges, sorted and apart, that are read next. Only those are fetched ahead.

        A reader that takes them `in_long_reads` holds much of the file itself, and so gets less ahead.
        """
        self._less_ahead = PIECE * in_long_reads
        for piece in self._held.values():
            if isinstance(piece, concurrent.futures.Future):
                piece.cancel()
        clipped = [(max(start, len(vars(self).get("head", b""))), min(stop, self.file.size)) for start, stop in ranges]
        self._pieces = [(at, min(at + PIECE, stop)) for start, stop in clipped for at in range(start, stop, PIECE)]
        self._unread = [stop - start for start, stop in self._pieces]
        self._held = {}

    def forget_before(self, offset: int) -> None:
        self._held = {number: piece for number, piece in self._held.items() if self._pieces[number][1] > offset}

    @functools.cached_property
    def head(self) -> bytes:
        head = self._fetch(0, min(self.file.size, _SMALL_PIECE))
        if head.startswith(LFS_MAGIC):
            raise Unreadable(lfs_message(self.file))
        return head

    @property
    def codec(self) -> str | None:
        return codec_of(self.head)

    def read_some(self, start: int, most: int) -> bytes:
        """At least one byte, except at the end."""
        self._pace.tick()
        if start >= self.file.size or not most:
            return b""
        number = bisect.bisect_right(self._pieces, (start, self.file.size)) - 1
        if number >= 0 and start < self._pieces[number][1]:
            first = self._pieces[number][0]
            data = bytes(self._piece(number, start + most)[start - first : start - first + most])
            self._given += len(data)
            self._unread[number] -= len(data)
            if self._unread[number] <= 0:
                del self._held[number]
            return data
        for first, held in ((0, vars(self).get("head", b"")), self._spare):
            if first <= start < first + len(held):
                return held[start - first : start - first + most]
        data = self._fetch(start, min(start + max(most, _SMALL_PIECE), self.file.size))
        if len(data) > most:
            self._spare = start, data
        return data[:most]

    def read(self, start: int, stop: int) -> bytes:
        return read_exactly(_StoredBytes(self, start), stop - start)

    def open_stored(self) -> BinaryIO:
        """The bytes as they are stored, for a parser that seeks and expects whole reads."""
        return cast(BinaryIO, _WholeReads(self, 0))

    def open_contents(self, start: int = 0) -> BinaryIO:
        """The decompressed bytes from `start` on. A read may be short, and gives all that precedes any damage."""
        if (codec := self.codec) is None:
            return cast(BinaryIO, _StoredBytes(self, start))
        stream = _Inflated(self, codec)
        while start > 0 and (skipped := stream.read(start)):
            start -= len(skipped)
        return cast(BinaryIO, stream)

    def plan_contents(self, start: int, stop: int | None = None) -> None:
        self.plan([(0 if self.codec else start, self.file.size if self.codec or stop is None else stop)])

    def _piece(self, number: int, wanted_until: int) -> _Piece:
        if number not in self._held:
            self._held[number] = self._start(number)
        if not isinstance(piece := self._held[number], concurrent.futures.Future):
            return piece
        self._fetch_ahead(number + 1, wanted_until)
        self._held[number] = data = self._wait(piece)
        return data

    def _fetch_ahead(self, first: int, wanted_until: int) -> None:
        """The distance grows with what has been read, so that a short look fetches little."""
        room = min(self._pace.bytes_ahead - self._less_ahead, PIECE + self._given)
        room -= sum(self._unread[number] for number in self._held if number != first - 1)
        for number in range(first, min(first + _MOST_REQUESTS, len(self._pieces))):
            start, stop = self._pieces[number]
            is_wanted = room > 0 or start < wanted_until or stop - start < _SMALL_PIECE
            if is_wanted and number not in self._held and self._unread[number] == stop - start:
                self._held[number] = self._start(number)
                room -= stop - start

    @property
    def _is_served(self) -> bool:
        return self.file.remote and self.file.seekable and self.file.member is None

    def _start(self, number: int) -> bytes | concurrent.futures.Future[_Piece]:
        return (self._request if self._is_served else self._fetch)(*self._pieces[number])

    def _request(self, start: int, stop: int) -> concurrent.futures.Future[_Piece]:
        from feedline.storage import _remote

        _remote.connect(self.file.url, self.file.options)
        return _remote.start(_remote.fetch_buffer(self.file, start, stop))

    def _fetch(self, start: int, stop: int) -> bytes:
        if self._is_served:
            return bytes(self._wait(self._request(start, stop)))
        with self._from_storage():
            return read_once(self.file, [start], [stop])[0]

    def _wait(self, future: concurrent.futures.Future[_Piece]) -> _Piece:
        try:
            while not future.done() and not concurrent.futures.wait([future], _PATIENCE).done:
                self._pace.tick()  # a request has a timeout of its own
            with self._from_storage():
                return future.result()
        finally:
            future.cancel()

    @contextlib.contextmanager
    def _from_storage(self) -> Iterator[None]:
        try:
            yield
        except SourceError as error:
            self._failure = Unreadable(str(error))
            raise self._failure from None


def read_exactly(stream: Any, count: int, first: bytes = b"") -> bytes:
    """`first` and then `count` more bytes, or fewer at the end, from a stream whose reads may be short."""
    parts = [first] if first else []
    while count > 0 and (part := stream.read(count)):
        parts.append(part)
        count -= len(part)
    return b"".join(parts)


class _ByteStream(io.RawIOBase):
    def readable(self) -> bool:
        return True

    def read1(self, size: int) -> bytes | None:
        return self.read(size)


class _StoredBytes(_ByteStream):
    def __init__(self, source: ForwardFile, position: int) -> None:
        self._source, self._position = source, position

    def read(self, size: int = -1) -> bytes:
        data = self._source.read_some(self._position, PIECE if size < 0 else size)
        self._position += len(data)
        return data


class _WholeReads(_StoredBytes):
    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._source.file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._source.read(self._position, self._source.file.size if size < 0 else self._position + size)
        self._position += len(data)
        return data


class _Inflated(_ByteStream):
    def __init__(self, source: ForwardFile, codec: str) -> None:
        self._file, self._codec = source.file, codec
        self._decoder = open_decoder(codec, source.open_stored())
        self._block, self._at = b"", 0

    def read(self, size: int = -1) -> bytes:
        if self._at == len(self._block):
            try:
                self._block, self._at = self._decoder.read(_INFLATED_BLOCK), 0
            except (FeedlineError, MemoryError):
                raise
            except Exception as error:  # each codec has types of its own
                raise SourceError(
                    f"{self._file} is a truncated or damaged {self._codec} file ({error}); fetch it again"
                ) from None
        data = self._block[self._at : None if size < 0 else self._at + size]
        self._at += len(data)
        return data
