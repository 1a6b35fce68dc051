"""Text files whose rows are read where they lie, through an index of each row's bytes and line number."""

import array
import contextlib
import functools
import io
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from feedline.errors import FeedlineError, SampleError, SourceError
from feedline.plan._lanes import LARGE_DATA
from feedline.plan._types import Ids
from feedline.sources._tables._block_cache import BlockCache, CachedBlock, thrashing_message
from feedline.sources._tables._sniff import read_head
from feedline.sources._tables._source import TableSource, block_bytes, warn_caller
from feedline.storage._compression import decompress
from feedline.storage._encoding import table_encoding
from feedline.storage._file import File
from feedline.storage._read import map_file, open_file, read_ahead, read_spans, read_through
from feedline.storage._store import local_store
from feedline.workers._context import current

MAX_LINE = 64 << 20  # characters in a line, or in a row that spans lines
MAX_COLUMNS = 16_384

# Rows are examined this many, or this many bytes, at a time.
_CHUNK_ROWS = 2048
_CHUNK_BYTES = 4 << 20
_SHOWN_NOTES = 3

Line: TypeAlias = tuple[str, int, int, int]  # the text, its first byte, the byte after it, and its number from 1


class BadRow(ValueError):
    """A row that cannot be parsed. The message goes on from "the line"."""


class Text:
    """A file's text, in the encoding that its first bytes show."""

    def __init__(self, stored: File, expected: str) -> None:
        self.file = decompress(stored)
        self.compressed = self.file is not stored
        self.encoding, self.start = table_encoding(read_head(self.file, expected))

    @functools.cached_property
    def _errors(self) -> str:
        """Bytes that are no text survive the round trip, so that they spoil one row rather than the file."""
        return "surrogateescape" if self.encoding == "utf-8" else "surrogatepass"

    @contextlib.contextmanager
    def _open_bytes(self) -> Iterator[Any]:
        with open_file(self.file, cached=False) as stream:
            stream.seek(self.start)
            yield stream

    @contextlib.contextmanager
    def open(self) -> Iterator[io.TextIOWrapper]:
        with self._open_bytes() as stream:
            try:
                yield io.TextIOWrapper(stream, self.encoding, self._errors, newline="")
            except UnicodeDecodeError as error:
                raise SourceError(
                    f"{self.file} is truncated, or is not {self.encoding} throughout ({error.reason}); save it again"
                ) from None

    def size_of(self, text: str) -> int:
        return (
            len(text) if self.encoding == "utf-8" and text.isascii() else len(text.encode(self.encoding, self._errors))
        )

    def lines(self) -> Generator[Line, None, None]:
        with self.open() as stream:
            start, number, size_of = self.start, 0, self.size_of
            while line := stream.readline(MAX_LINE + 1):
                number += 1
                if len(line) > MAX_LINE:
                    raise self.too_long(number)
                yield line, start, (start := start + size_of(line)), number

    def too_long(self, line: int) -> SourceError:
        return SourceError(
            f"{self.file}, line {line} is longer than the limit of {MAX_LINE:,} characters; "
            "split the row, or store the data as Parquet"
        )


def check_text(text: str, encoding: str) -> None:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            code = ord(text[error.start])
            found = f"the byte {code & 0xFF:#04x}" if encoding == "utf-8" else f"the lone surrogate {code:#06x}"
            raise BadRow(f"is not {encoding.upper()} text: it has {found}; save the file as UTF-8") from None


class RowIndex:
    """Collects where a file's rows lie, in bounded memory, and hands their values to `examine` in chunks."""

    def __init__(self, text: Text, examine: Callable[[list[Any], list[int]], None]) -> None:
        self._text, self._examine = text, examine
        self._spool = tempfile.SpooledTemporaryFile(_CHUNK_BYTES)  # noqa: SIM115
        self._places = array.array("q")
        self._values: list[Any] = []
        self._lines: list[int] = []
        self._chunk_end = _CHUNK_BYTES
        self._block_bytes = block_bytes(text.file.size)
        self._block_end = 0
        self._block_firsts: list[int] = []
        self.count = self.bad = 0
        self.first_bad = ""

    def add(self, value: Any, start: int, stop: int, line: int) -> None:
        self._values.append(value)
        self._lines.append(line)
        self._place(start, stop, line)

    def add_bad(self, error: BadRow, start: int, stop: int, line: int) -> None:
        """A bad row keeps its place, and fails when it is read. Its line number is stored negated."""
        self.bad += 1
        self.first_bad = self.first_bad or f"line {line} {error}"
        self._place(start, stop, -line)
        if self.bad == self.count == _CHUNK_ROWS:
            self._refuse()

    def _place(self, start: int, stop: int, line: int) -> None:
        if start >= self._block_end:
            self._block_firsts.append(self.count)
            self._block_end = start + self._block_bytes
        self._places.extend((start, stop, line))
        self.count += 1
        if stop > self._chunk_end or not self.count % _CHUNK_ROWS:
            self._chunk_end = stop + _CHUNK_BYTES
            self.flush()

    def flush(self) -> None:
        if self._values:
            self._examine(self._values, self._lines)
        self._spool.write(self._places)
        self._places, self._values, self._lines = array.array("q"), [], []

    def _refuse(self) -> None:
        raise SourceError(f"{self._text.file}, {self.first_bad} (no row of the first {self.count:,} can be read)")

    def __enter__(self) -> "RowIndex":
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if failure is not None:  # otherwise the rows of `finish` are still to be read
            self._spool.close()

    def finish(self) -> dict[str, Any]:
        if self.count and self.bad == self.count:
            self._refuse()
        self.flush()
        return {
            "rows": self._rows(),
            "block_rows": np.diff([*self._block_firsts, self.count]).tolist(),
            "bytes": self._text.file.size,
            "encoding": self._text.encoding,
            "compressed": self._text.compressed,
            "bad": self.bad,
            "first_bad": self.first_bad,
        }

    def _rows(self) -> Iterator[Ids]:
        with self._spool as spool:
            spool.seek(0)
            while data := spool.read(24 << 16):
                yield np.frombuffer(data, np.int64).reshape(-1, 3)


class TextSource(TableSource):
    """An index also has what `RowIndex.finish` returns."""

    indexing_holds_gil = True

    def __init__(
        self, files: Sequence[File], build: Callable[..., Mapping[str, Any]], columns: Any, raw: bool, **settings: Any
    ) -> None:
        self._notes: list[str] = []
        self._compressed: set[int] = set()
        self._blocks: BlockCache[memoryview] = BlockCache()
        super().__init__(files, build, columns, raw, **settings)
        notes, self._notes = self._notes, []
        if len(notes) > _SHOWN_NOTES:
            notes[_SHOWN_NOTES:] = [f"{len(notes) - _SHOWN_NOTES} more remarks on these files are not shown"]
        for note in notes:
            warn_caller(note)

    def _add_file(self, number: int, index: Mapping[str, Any]) -> None:
        file = self._files[number]
        if index["compressed"]:
            self._compressed.add(number)
        if index["bad"]:
            count = f"{index['bad']:,} rows of this file fail" if index["bad"] > 1 else "That row fails"
            self._notes.append(f'{file}, {index["first_bad"]}. {count} when read, unless on_error="replace"')
        elif not len(index["rows"]):
            self._notes.append(f"{file} has no rows")
        self._notes += [f"{file}, {note}" for note in self._remarks(index)]

    def _remarks(self, index: Mapping[str, Any]) -> list[str]:
        return []

    @abstractmethod
    def _parse(self, texts: list[str], indexes: list[Mapping[str, Any]], names: tuple[str, ...]) -> dict[str, Any]:
        """The columns of sound rows, each from the file that has the matching index."""

    @abstractmethod
    def _check(self, text: str, index: Mapping[str, Any]) -> None:
        """Raises `BadRow` for a row that indexing found to be bad."""

    def _find_rows(self, ids: Ids) -> tuple[list[int], dict[int, Mapping[str, Any]], list[list[int]]]:
        which = self._file_numbers(ids)
        indexes: dict[int, Mapping[str, Any]] = {number: self._indexes[number] for number in set(which)}
        starts = self._file_starts
        rows = [
            indexes[number]["rows"][i - starts[number]].tolist() for number, i in zip(which, ids.tolist(), strict=True)
        ]
        return which, indexes, rows

    def _texts(self, ids: Ids) -> tuple[list[str], list[Mapping[str, Any]]]:
        which, indexes, rows = self._find_rows(ids)
        texts, homes = [], [indexes[number] for number in which]
        for data, index, (_, stop, line) in zip(self._fetch(which, rows), homes, rows, strict=True):
            if line < 0:
                self._fail(data, index, stop)
            texts.append(data.decode(index["encoding"], "replace"))
        return texts, homes

    def _stays_open(self, number: int) -> bool:
        """Whether a file is kept open as a whole, because a read after its eviction would fetch too much again."""
        if number in self._compressed:
            return True
        return self._files[number].remote and local_store().limit // 2 < self._bytes < LARGE_DATA

    def _fetch(self, which: list[int], rows: list[list[int]]) -> list[bytes]:
        by_file: dict[int, list[int]] = {number: [] for number in set(which) if self._stays_open(number)}
        ranged: list[int] = []
        for place, number in enumerate(which):
            by_file.get(number, ranged).append(place)
        result = [b""] * len(which)
        if ranged:
            spans = np.array([(which[place], *rows[place][:2]) for place in ranged], np.int64).T
            for place, data in zip(ranged, read_spans(self._files, *spans), strict=True):
                result[place] = data
        for number, places in by_file.items():
            found = self._blocks.take({number: len(places)}, None)
            make = functools.partial(self._load_file, number, rows[places[0]][0])
            whole = found[number] if found else self._blocks.open(number, None, len(places), make)
            for place in places:
                result[place] = bytes(whole[rows[place][0] : rows[place][1]])
        return result

    def _load_file(self, number: int, start: int) -> CachedBlock[memoryview]:
        file, rows = self._files[number], self._file_starts[number + 1] - self._file_starts[number]
        if number not in self._compressed:
            return CachedBlock(memoryview(read_through(file, 0, file.size)), rows, memory_bytes=file.size)
        if self._bytes > local_store().limit and self._blocks.is_thrashing(number, None, current().pass_number, start):
            raise SourceError(thrashing_message(file, self._bytes))
        data = map_file(decompress(file)).data
        return CachedBlock(data, rows, cache_bytes=len(data))

    def _fail(self, data: bytes, index: Mapping[str, Any], stop: int) -> None:
        encoding = index["encoding"]
        text = data.decode(encoding, "surrogateescape" if encoding == "utf-8" else "surrogatepass")
        try:
            self._check(text, index)
        except BadRow as error:
            raise SampleError(f"the line {at_end(error, text) if stop == index['bytes'] else error}") from None
        raise SampleError("the line is malformed")

    def _read(self, ids: Ids, names: tuple[str, ...]) -> dict[str, Any]:
        return self._parse(*self._texts(ids), names)

    def describe(self, index: int) -> str:
        number, row = self.row_in_file(index)
        return f"{self._files[number]}, line {abs(int(self._indexes[number]['rows'][row, 2]))}"

    def read_ahead(self, ids: Ids) -> None:
        with contextlib.suppress(FeedlineError, OSError):  # the read itself will report it
            which, _, rows = self._find_rows(ids)
            spans = [
                (number, start, stop)
                for number, (start, stop, _) in zip(which, rows, strict=True)
                if self._files[number].remote and not self._stays_open(number)
            ]
            if spans:
                read_ahead(self._files, *np.array(spans, np.int64).T.copy())


def at_end(error: BadRow, text: str) -> BadRow:
    """The error of a file's last row."""
    if text.endswith(("\n", "\r")):
        return error
    return BadRow(f"{error} (it is the last and has no line end, so the file may be truncated)")
