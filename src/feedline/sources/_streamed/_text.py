"""JSON Lines and CSV files, read from front to back."""

import contextlib
import functools
import io
from collections.abc import Generator, Iterator
from typing import Any

from feedline.dataset._records import Bundle, RecordTable
from feedline.errors import SampleError, SourceError
from feedline.plan._dealing import WHOLE, Pieces, Turn
from feedline.sources._streamed._shards import Part, RecordBlock, ShardFormat, StoredRecord, check_columns, in_blocks
from feedline.sources._tables._dialect import (
    BadQuote,
    CsvHeader,
    check_row,
    find_header,
    fits_unquoted,
    records,
    repeats_header,
    sample_lines,
    split,
)
from feedline.sources._tables._json import SPACE, document_rows, is_document, parse_checked
from feedline.sources._tables._sniff import check_head
from feedline.sources._tables._source import format_names
from feedline.sources._tables._text import BadRow, Line, Text, at_end
from feedline.storage._encoding import table_encoding
from feedline.storage._forward import ForwardFile, read_exactly
from feedline.workers._context import current

_PART_BYTES = 4 << 20
_CUT_BYTES = 1 << 17  # about what is read in vain for each part
_HEAD_BYTES = 512
_DECODED_AT_ONCE = 1 << 16


class _StreamedText(Text):
    """`start` may be moved to any line's first byte."""

    def __init__(self, source: ForwardFile, expected: str) -> None:
        self._source, self.file, self.compressed = source, source.file, source.codec is not None
        head = read_exactly(source.open_contents(), _HEAD_BYTES)
        self.encoding, self.start = table_encoding(check_head(self.file, head, expected))
        self._first = self.start

    @contextlib.contextmanager
    def _open_bytes(self) -> Iterator[Any]:
        yield self._source.open_contents(self.start)

    @contextlib.contextmanager
    def open(self) -> Iterator[io.TextIOWrapper]:
        with super().open() as stream:
            stream._CHUNK_SIZE = _DECODED_AT_ONCE  # type: ignore[attr-defined]
            yield stream

    def too_long(self, line: int) -> SourceError:
        error = super().too_long(line)
        return (
            error
            if self.start == self._first
            else SourceError(str(error).replace(f", line {line}", " has a line that"))
        )


class JsonlFormat(ShardFormat):
    def __init__(self, columns: list[str] | None) -> None:
        self._columns, self.settings = columns, ["jsonl", columns]

    def count_pieces(self, source: ForwardFile) -> Pieces:
        text, size = _StreamedText(source, "jsonl"), source.file.size
        return Pieces(size // _PART_BYTES, size // _CUT_BYTES) if _can_be_cut(text) and not is_document(text) else WHOLE

    def open(self, source: ForwardFile, turn: Turn, offset: int) -> Part:
        part, parts = turn.part, turn.parts
        text = _StreamedText(source, "jsonl")
        if is_document(text):
            source.plan_contents(0)
            return Part(_records(text, (row for row in document_rows(text) if row[1] >= offset)), 0, is_whole=True)
        if parts == 1 or not _can_be_cut(text):
            text.start = max(text.start, offset)
            source.plan_contents(text.start)
            return Part(_records(text, text.lines()), 0, is_whole=True)
        # A part has the lines that start in its share of the bytes.
        start, stop = (max(source.file.size * edge // parts, text.start) for edge in (part, part + 1))
        is_inside = not offset and start > text.start
        text.start = offset or start - is_inside
        source.plan_contents(text.start, stop)
        return Part(_records(text, _lines_before(text, stop, skip=is_inside)), None)

    def bundle(self, records: RecordTable) -> Bundle:
        return functools.partial(_parse_all, records.pop_values(), self._columns)


def _can_be_cut(text: Text) -> bool:
    return text.encoding == "utf-8" and not text.compressed


def _lines_before(text: Text, stop: int, *, skip: bool) -> Generator[Line, None, None]:
    for number, line in enumerate(text.lines() if text.start < stop else ()):
        if number or not skip:
            yield line
        if line[2] >= stop:
            return


def _records(text: Text, lines: Iterator[Line]) -> Iterator[RecordBlock]:
    filled = (line for line in lines if line[0][0] == "{" or line[0].strip(SPACE))
    return in_blocks(((line, text.encoding), start, stop, stop - start) for line, start, stop, _ in filled)


def _parse_all(values: list[tuple[str, str]], columns: list[str] | None) -> list[Any]:
    rows: list[Any] = []
    for text, encoding in values:
        try:
            row = parse_checked(text, encoding)
        except BadRow as error:
            rows.append(SampleError(f"the line {at_end(error, text)}"))
            continue
        rows.append(row if columns is None else {name: row[name] for name in columns if name in row})
        if columns and not rows[-1]:
            current().warn(
                "no column", f"a row has none of the columns {format_names(columns)}; its keys are {format_names(row)}"
            )
    return rows


class CsvFormat(ShardFormat):
    """A quoted cell may hold line ends, so a file is never cut."""

    def __init__(self, columns: list[str] | None, delimiter: str | None, names: list[str] | None) -> None:
        self._columns, self._delimiter, self._names = columns, delimiter, names
        self.settings = ["csv", columns, delimiter, names]

    def count_pieces(self, source: ForwardFile) -> Pieces:
        return WHOLE

    def open(self, source: ForwardFile, turn: Turn, offset: int) -> Part:
        text = _StreamedText(source, "csv")
        if (header := find_header(text, self._delimiter, self._names)) is None:
            return Part(iter(()), 0)
        for note in header.notes:
            current().warn(note, f"{source.file}, {note}")
        check_columns(source.file, self._columns, header.names)
        if header.dialect.delimiter == "\t" and fits_unquoted(text, header, functools.partial(sample_lines, text)):
            header.dialect = header.dialect._replace(quoted=False)
        text.start = max(header.body, offset)
        source.plan_contents(text.start)
        return Part(in_blocks(self._rows(text, header)), 0, is_whole=True)

    def _rows(self, text: Text, header: CsvHeader) -> Iterator[StoredRecord]:
        width, dialect = len(header.names), header.dialect
        places = [(name, header.names.index(name)) for name in self._columns or header.names if name in header.names]
        for record in records(text, text.lines(), dialect):
            cells, row, start, stop, _ = record
            if record.is_blank or (width > 1 and repeats_header(cells, header)):
                continue
            if isinstance(cells, BadQuote) and dialect.delimiter == "\t":  # many TSV files know no quoting
                cells = split(row, dialect._replace(quoted=False))
            try:
                check_row(cells, row, width, text.encoding)
                assert isinstance(cells, list)
                yield {name: cells[place] for name, place in places}, start, stop, stop - start
            except BadRow as error:
                yield SampleError(f"the line {at_end(error, row)}"), start, stop, stop - start

    def bundle(self, records: RecordTable) -> Bundle:
        return functools.partial(list, records.pop_values())
