"""Splits CSV text into records, and finds a file's delimiter and header."""

import contextlib
import csv
import importlib.util
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from feedline.errors import SourceError
from feedline.sources._tables._cells import is_number
from feedline.sources._tables._source import format_names
from feedline.sources._tables._text import MAX_COLUMNS, MAX_LINE, BadRow, Line, Text, check_text

_DELIMITERS = ",\t;|"
_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 1 << 20
_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_YEAR = re.compile("(?:19|20)[0-9]{2}")


def _own_parser() -> Any:
    """An instance of the csv module's parser for us alone: the limit on a field's size belongs to the instance."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(MAX_LINE)
    return parser


_parser = _own_parser()


class Dialect(NamedTuple):
    delimiter: str
    spaced: bool = False  # a space follows each delimiter
    quoted: bool = True

    def reader(self, texts: Iterable[str]) -> Iterator[list[str]]:
        quoting = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        reader: Iterator[list[str]] = _parser.reader(
            texts, delimiter=self.delimiter, skipinitialspace=self.spaced, quoting=quoting, strict=True
        )
        return reader


class BadQuote(BadRow):
    def __init__(self, *, unclosed: bool) -> None:
        fault = "opens a quote that is not closed" if unclosed else "has a stray quote"
        super().__init__(f'{fault}; put such a field in quotes, and double each quote inside it ("")')
        self.unclosed = unclosed


class Record(NamedTuple):
    cells: list[str] | BadQuote
    text: str
    start: int
    stop: int
    line: int

    @property
    def is_blank(self) -> bool:
        """Spreadsheets leave rows of bare delimiters, but a lone pair of quotes is a single column's empty text."""
        if isinstance(self.cells, BadQuote) or any(map(str.strip, self.cells)):
            return False
        return len(self.cells) != 1 or '"' not in self.text


def split(text: str, dialect: Dialect) -> list[str]:
    try:
        return next(dialect.reader([text]))
    except _parser.Error as error:
        raise BadQuote(unclosed="end of data" in str(error)) from None


def records(source: Text, lines: Iterable[Line], dialect: Dialect) -> Iterator[Record]:
    """A record with a bad quote is cut down to its first line, so that it cannot swallow the rows after it."""
    unread = iter(lines)
    again: deque[Line] = deque()
    taken: list[Line] = []

    def feed() -> Iterator[str]:
        # A quote that runs into the lines in `again` has been followed once, and fails the same way.
        while not (taken and again) and (line := again.popleft() if again else next(unread, None)) is not None:
            if taken and line[1] - taken[0][1] > MAX_LINE:
                raise SourceError(f"{source.too_long(taken[0][3])}, unless it only lacks a closing quote")
            taken.append(line)
            yield line[0]

    while True:
        try:
            for cells in dialect.reader(feed()):
                text = taken[0][0] if len(taken) == 1 else "".join(line[0] for line in taken)
                record = Record(cells, text, taken[0][1], taken[-1][2], taken[0][3])
                taken.clear()
                yield record
            return
        except _parser.Error as error:
            again.extendleft(reversed(taken[1:]))
            record = Record(BadQuote(unclosed=len(taken) > 1 or "end of data" in str(error)), *taken[0])
            taken.clear()
            yield record


@dataclass
class CsvHeader:
    dialect: Dialect
    names: list[str]
    cells: list[str]  # as the file has them
    body: int  # the byte at which the rows start
    notes: list[str]


def find_header(text: Text, delimiter: str | None, names: Sequence[str] | None) -> CsvHeader | None:
    """`None` for a blank file."""
    sample = sample_lines(text)
    if sample and (hint := _HINT.fullmatch(sample[0][0])):
        delimiter, sample = delimiter or hint[1], sample[1:]
    if sample and sample[0][0].startswith("```"):
        raise SourceError(f"{text.file}, line {sample[0][3]} is a Markdown code fence; delete it and the closing one")
    if sample and not names and sample[0][0].lstrip("[ ").startswith('{"'):
        raise SourceError(f"{text.file} holds JSON; use fl.read_jsonl")
    dialect = Dialect(delimiter or _guess_delimiter(text, sample, names))
    rows = _sound(text, sample, dialect._replace(spaced=dialect.delimiter not in " \t"))
    if not rows:
        if any(line[0].strip(f"{dialect.delimiter} \t\r\n") for line in sample):
            raise SourceError(f"{text.file}, line {sample[0][3]} {BadQuote(unclosed=False)}")
        return None
    width = len(names) if names else _usual_width(rows)
    place, notes = _skip_titles(rows, width, named=bool(names))
    cells, record = rows[place]
    padded = record.text.count(f"{dialect.delimiter} ") >= len(cells) - 1 > 0
    dialect = dialect._replace(spaced=padded and dialect.delimiter not in " \t")
    if names:
        is_header = [cell.strip() for cell in cells] == list(names)
        return CsvHeader(dialect, list(names), list(names), record.stop if is_header else record.start, notes)
    below = [row for row, _ in rows[place + 1 :]]
    if len(below) > 1 and all(len(row) == width and any(map(str.strip, row[len(cells) :])) for row in below):
        raise SourceError(
            f"{text.file}, line {record.line} has {len(cells)} fields and the rows below it have {width}; if it is a "
            "title, delete it; if it is the header, name every column, or quote the fields that hold the delimiter"
        )
    if _may_be_title(rows[place : place + 3]):
        notes.append(f"line {record.line} is taken for the header; if it is a title, delete it")
    # Spreadsheets leave empty columns on the right.
    count, whole = len(cells), [row for row in (cells, *below) if len(row) == len(cells)]
    while count > 1 and not any(row[count - 1].strip() for row in whole):
        count -= 1
    return CsvHeader(dialect, _names(text, cells[:count], record.line, notes), cells, record.stop, notes)


def check_row(cells: list[str] | BadQuote, text: str, width: int, encoding: str) -> None:
    check_text(text, encoding)
    if isinstance(cells, BadQuote):
        raise cells
    if len(cells) < width:
        raise BadRow(f"has {len(cells)} of the {width} fields that a row needs")
    if len(cells) > width and any(map(str.strip, cells[width:])):
        raise BadRow(f"has {len(cells)} fields, not {width}; put a field that holds the delimiter in quotes")


def fits_unquoted(text: Text, header: CsvHeader, lines: Callable[[], Iterable[Line]]) -> bool:
    """Whether fewer rows are bad without quoting than with it."""

    def count_bad(dialect: Dialect) -> int:
        rows = (row for row in records(text, lines(), dialect) if row.start >= header.body and not row.is_blank)
        return sum(isinstance(row.cells, BadQuote) or len(row.cells) != len(header.cells) for row in rows)

    return count_bad(header.dialect._replace(quoted=False)) < count_bad(header.dialect)


def repeats_header(cells: list[str] | BadQuote, header: CsvHeader) -> bool:
    """Where files were joined, the header comes again, perhaps after a byte-order mark."""
    if not isinstance(cells, list) or cells[1:] != header.cells[1:]:
        return False
    return cells[0].lstrip("\ufeff").strip('"') == header.cells[0]


def _may_be_title(rows: list[tuple[list[str], Record]]) -> bool:
    """Whether the first row is a phrase that a blank line sets off from what could be a header."""
    if len(rows) < 2:
        return False
    (cells, first), (below, second) = rows[:2]
    is_set_off = second.start > first.stop
    if len(cells) == 1:
        return " " in cells[0].strip() and (is_set_off or not below[0])
    is_followed = len(rows) > 2 and rows[2][1].start == second.stop
    return is_set_off and is_followed and " " in first.text.strip() and not any(map(is_number, below))


def sample_lines(text: Text) -> list[Line]:
    """The first lines, from the first that is not blank."""
    sample: list[Line] = []
    with contextlib.closing(text.lines()) as lines:
        for line in lines:
            if sample or line[0].strip():
                sample.append(line)
            if len(sample) >= _SAMPLE_LINES or (len(sample) > 4 and line[2] > _SAMPLE_CHARACTERS):
                break
    return sample


def _sound(text: Text, sample: list[Line], dialect: Dialect) -> list[tuple[list[str], Record]]:
    """The sample's records up to the first bad quote, which may only be where the sample ends."""
    rows: list[tuple[list[str], Record]] = []
    for record in records(text, sample, dialect):
        if isinstance(record.cells, BadQuote):
            if record.cells.unclosed or not rows:
                break
        elif not record.is_blank:
            rows.append((record.cells, record))
    return rows


def _usual_width(rows: list[tuple[list[str], Record]]) -> int:
    widths = [len(cells) for cells, _ in rows if not cells[0].startswith("#")] or [len(cells) for cells, _ in rows]
    return Counter(widths).most_common(1)[0][0]


def _guess_delimiter(text: Text, sample: list[Line], names: Sequence[str] | None) -> str:
    """The one under which most rows, the header included, have one width."""
    scores = {}
    for delimiter in _DELIMITERS:
        rows = _sound(text, sample, Dialect(delimiter, spaced=delimiter != "\t"))
        if rows and (width := len(names) if names else _usual_width(rows)) > 1:
            fitting = [record for cells, record in rows if len(cells) == width]
            if fitting and 2 * len(fitting) >= len(rows) - 2:
                # Counted in bytes, so that a delimiter which cuts a quoted field into many rows gains nothing.
                scores[delimiter] = (sum(record.stop - record.start for record in fitting), delimiter in sample[0][0])
    preferred = "\t" if ".tsv" in text.file.name.lower() or ".tab" in text.file.name.lower() else ","
    if not scores:
        present = [
            mark for mark in (preferred, *_DELIMITERS) if sample and mark in sample[0][0] and '"' not in sample[0][0]
        ]
        # A single column is best read with a delimiter that splits none of its rows.
        harmless = (mark for mark in (preferred, *_DELIMITERS) if _is_one_column(text, sample, Dialect(mark)))
        return present[0] if present else next(harmless, preferred)
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and not (preferred == "\t" and preferred in best):
        raise SourceError(
            f"the columns of {text.file} could be separated by any of {format_names(best)}; pass `delimiter=`"
        )
    return preferred if preferred in best else best[0]


def _is_one_column(text: Text, sample: list[Line], dialect: Dialect) -> bool:
    return all(len(cells) == 1 for cells, _ in _sound(text, sample, dialect))


def _skip_titles(rows: list[tuple[list[str], Record]], width: int, *, named: bool) -> tuple[int, list[str]]:
    """Where the table starts: after comments, and after lines that fill fewer cells than a header would."""
    notes = []
    for place, (cells, record) in enumerate(rows[:-1]):
        following, after = rows[place + 1]
        filled = [bool(cell.strip()) for cell in cells]
        is_set_off = after.start > record.stop
        if cells[0].startswith("#") and (len(cells) != width or following[0].startswith("# ")):
            continue
        if cells[0].startswith("# ") and place and not named and sum(filled) == 1:
            continue
        is_lone = filled[0] and sum(filled) == 1 and sum(bool(cell.strip()) for cell in following) > 1
        if width > 1 and not named and (is_lone or (len(cells) < width and (sum(filled) == 1 or is_set_off))):
            if not is_set_off:
                notes.append(
                    f"line {record.line} is taken for a title and skipped; if it is the header, name every column, "
                    "or pass `delimiter=` (for a single column, a character that no row has)"
                )
        elif not (named and len(cells) < width and is_set_off):
            return place, notes
    return len(rows) - 1, notes


def _names(text: Text, cells: list[str], line: int, notes: list[str]) -> list[str]:
    where = f"{text.file}, line {line}"
    try:
        check_text("".join(cells), text.encoding)
    except BadRow as error:
        raise SourceError(f"{where} {error}") from None
    names = [cell.strip() for cell in cells]
    if len(names) > MAX_COLUMNS:
        raise SourceError(f"{where} has {len(names):,} columns, past the limit of {MAX_COLUMNS:,}; use Parquet")

    numbers = [name for name in names if is_number(name) and not _YEAR.fullmatch(name)]
    if numbers not in ([str(first + place) for place in range(len(numbers))] for first in (0, 1)) or len(numbers) == 1:
        advice = "if the file has no header, name its columns with `names=`"
        if len(numbers) == len(names) and names != ["0"]:
            raise SourceError(f"{where} holds numbers, not column names; {advice}")
        notes.append(f"line {line} is taken for the header though it holds the number {numbers[0]}; {advice}")
    # An empty first name is the usual mark of an index that pandas or R wrote.
    if "" in names[1:]:
        notes.append(f"line {line} is taken for the header though column {names.index('', 1) + 1} has no name in it")
    names = [name or f"column_{place}" for place, name in enumerate(names, 1)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise SourceError(
            f"{where} names several columns {format_names(twice)}; "
            "rename them, or pass `names=` if the file has no header"
        )
    return names
