"""CSV and TSV files."""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from itertools import dropwhile, groupby
from typing import Any

from feedline._checks import check_flag
from feedline.dataset._dataset import Dataset
from feedline.dataset._form import LISTED, Form
from feedline.errors import ConfigError
from feedline.sources._format import Format, ReaderOption
from feedline.sources._streamed._shards import stream_table
from feedline.sources._streamed._text import CsvFormat
from feedline.sources._tables._cells import TEXT, CellTypeInference, convert, is_about_types, merge_cells
from feedline.sources._tables._dialect import (
    BadQuote,
    CsvHeader,
    Dialect,
    check_row,
    find_header,
    fits_unquoted,
    records,
    repeats_header,
    split,
)
from feedline.sources._tables._open import open_table
from feedline.sources._tables._source import column_names
from feedline.sources._tables._text import BadRow, RowIndex, Text, TextSource, at_end
from feedline.sources._tables._types import Type
from feedline.storage._file import File

_TOTALS = ("total", "totals", "grand total", "sum")


def read_csv(
    paths: Any,
    *,
    columns: Sequence[str] | None = None,
    delimiter: str | None = None,
    names: Sequence[str] | None = None,
    raw: bool = False,
    stream: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """The rows of CSV files, each a dict of `columns` (default: all).

    The `delimiter` is found in each file unless it is given. `names` names the columns of files without a header.
    With `raw`, every cell stays text. So it does with `stream`, where nothing is indexed and the data is endless.
    """
    if check_flag("stream", stream):
        make = functools.partial(CsvFormat, delimiter=_check_delimiter(delimiter), names=column_names(names, "names"))
        return stream_table(FORMAT, paths, columns, storage_options, make)
    return Dataset(open_table(FORMAT, paths, columns, storage_options, delimiter=delimiter, names=names, raw=raw))


def _check_delimiter(delimiter: Any) -> str | None:
    if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ConfigError(f'delimiter={delimiter!r} must be one character, such as ";" or "\\t"')
    return delimiter


class CsvSource(TextSource):
    """An index also has the file's `dialect`."""

    index_kind = "csv1"

    def __init__(
        self, files: Sequence[File], columns: Any, *, delimiter: Any = None, names: Any = None, raw: bool = False
    ) -> None:
        delimiter, names = _check_delimiter(delimiter), column_names(names, "names")
        super().__init__(files, _index, columns, raw, delimiter=delimiter, names=names)
        self.types = {name: TEXT if column.kind == "null" else column for name, column in self.types.items()}

    def _remarks(self, index: Mapping[str, Any]) -> list[str]:
        return [note for note in index.get("notes", ()) if not (self.raw and is_about_types(note))]

    def _form_(self) -> dict[Any, Form]:
        return dict.fromkeys(self.types, LISTED) if self.raw else super()._form_()

    def _merge(self, a: Type, b: Type) -> Type:
        return merge_cells(a, b)

    def _parse(self, texts: list[str], indexes: list[Mapping[str, Any]], names: tuple[str, ...]) -> dict[str, Any]:
        shapes = {id(index): (Dialect(*index["dialect"]), tuple(index["names"])) for index in indexes}
        columns: dict[str, list[str | None]] = {name: [] for name in names}
        # Files nearly always share one shape, and then a batch is one run.
        for (dialect, header), run in groupby(zip(texts, indexes, strict=True), lambda row: shapes[id(row[1])]):
            rows = list(dialect.reader(text for text, _ in run))
            cells = dict(zip(header, zip(*rows, strict=False), strict=False))
            for name, column in columns.items():
                column += cells.get(name) or [None] * len(rows)
        return columns if self.raw else {name: convert(column, self.types[name]) for name, column in columns.items()}

    def _check(self, text: str, index: Mapping[str, Any]) -> None:
        check_row(split(text, Dialect(*index["dialect"])), text, len(index["names"]), index["encoding"])


def _index(stored: File, settings: str) -> dict[str, Any]:
    options = json.loads(settings)
    text = Text(stored, "csv")
    header = find_header(text, options["delimiter"], options["names"])
    if header is None:
        with RowIndex(text, lambda rows, lines: None) as rows:
            return rows.finish() | {"names": [], "types": {}}
    # Many TSV files know no quoting, and a quote in them is a character like any other.
    if header.dialect.delimiter == "\t":
        with contextlib.suppress(_StrayQuote):
            return _scan(text, header, options["columns"], probing=True)
        if fits_unquoted(text, header, text.lines):
            header.dialect = header.dialect._replace(quoted=False)
    return _scan(text, header, options["columns"], probing=False)


class _StrayQuote(Exception):
    pass


def _scan(text: Text, header: CsvHeader, columns: list[str] | None, *, probing: bool) -> dict[str, Any]:
    width, notes = len(header.names), list(header.notes)
    inferences = {
        place: CellTypeInference(name, header.dialect.delimiter)
        for place, name in enumerate(header.names)
        if columns is None or name in columns
    }

    def examine(rows: list[list[str]], lines: list[int]) -> None:
        for place, inference in inferences.items():
            inference.examine([row[place] for row in rows], lines)

    last, bare = None, 0
    with RowIndex(text, examine) as rows:
        for record in records(text, dropwhile(lambda line: line[1] < header.body, text.lines()), header.dialect):
            cells, row, start, stop, line = record
            if not bare and last and record.is_blank and isinstance(cells, list) and len(cells) >= width > 1:
                bare = line
            if record.is_blank or (width > 1 and repeats_header(cells, header)):
                continue
            try:
                check_row(cells, row, width, text.encoding)
            except BadRow as error:
                if probing and isinstance(error, BadQuote) and row.endswith(("\n", "\r")):
                    raise _StrayQuote from None
                rows.add_bad(at_end(error, row) if stop == text.file.size else error, start, stop, line)
            else:
                rows.add(cells, start, stop, line)
                last = record
        index = rows.finish()

    if last and 0 < bare < last.line:
        notes.append(f"line {bare} has only empty cells, and such rows are skipped; fill in a cell to keep one")
    if width > 1 and last and isinstance(last.cells, list) and last.cells[0].strip().lower() in _TOTALS:
        notes.append(f"line {last.line} looks like a row of totals, and is read as a sample; delete it if it is one")
    types = {}
    for place, inference in inferences.items():
        column, note = inference.result()
        types[header.names[place]] = column.dump()
        notes += [note] if note else []
    return index | {"names": header.names, "types": types, "dialect": list(header.dialect), "notes": notes}


FORMAT = Format(
    "csv",
    "CSV",
    read_csv,
    (".csv", ".tsv"),
    options=(
        ReaderOption("delimiter", "the character between cells", card="sep", card_default=","),
        ReaderOption(
            "names", "the columns of files without a header, as a,b,c", lambda text: text.split(","), card="names"
        ),
    ),
    hf_builder="csv",
    table_source=CsvSource,
)
