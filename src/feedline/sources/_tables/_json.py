"""Parses JSON rows, and infers the types of their values."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from feedline.errors import SourceError
from feedline.sources._tables._text import MAX_LINE, BadRow, Line, Text, check_text
from feedline.sources._tables._types import EXACT_IN_FLOAT, MAX_RECORD_FIELDS, MIXED, Type

MAX_NESTING = 64
SPACE = " \t\r\n\ufeff"  # a byte-order mark starts a line where files were joined

_NAMES = {bool: "true or false", int: "a number", float: "a number", str: "text", list: "a list"}
_NONE = type(None)
_DECODER = json.JSONDecoder()
_READ = 1 << 20
_SPACES = re.compile(f"[{SPACE}]*")
_LINE_END = re.compile(r"\r\n?|\n")
# The start of an array of objects, or of an object that goes on over several lines.
_DOCUMENT = re.compile(rf'[{SPACE}]*(\[[{SPACE}]*[{{\]]|\{{[ \t]*[\r\n][{SPACE}]*")')


def parse(text: str) -> dict[str, Any]:
    """A row that is known to be sound."""
    row: dict[str, Any] = _DECODER.raw_decode(text, text.index("{"))[0]
    return row


def parse_checked(text: str, encoding: str) -> dict[str, Any]:
    check_text(text, encoding)
    stripped = text.strip(SPACE)
    try:
        row, end = _DECODER.raw_decode(stripped)
    except RecursionError:
        raise _too_deep() from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise BadRow(f"is not valid JSON: {cause} at column {error.colno}, in {_near(stripped, error.pos)}") from None
    except ValueError:
        raise BadRow("has a number with too many digits; store it as text") from None
    if end < len(stripped):
        raise BadRow(f"goes on after its JSON value, with {stripped[end : end + 20]!r}; put one object on each line")
    if type(row) is not dict:
        raise BadRow(f'holds {_NAMES.get(type(row), "null")}; each row must be an object, such as {{"text": ...}}')
    if text.count("[") + text.count("{") > MAX_NESTING and _is_too_deep(row):
        raise _too_deep()
    return row


def _near(text: str, position: int) -> str:
    return repr(text[max(position - 20, 0) : position + 20])


def _too_deep() -> BadRow:
    return BadRow(f"is nested deeper than the limit of {MAX_NESTING} levels")


def _is_too_deep(row: Any) -> bool:
    level = [row]
    for _ in range(MAX_NESTING):
        values = chain.from_iterable(value.values() if type(value) is dict else value for value in level)
        if not (level := [value for value in values if type(value) in (dict, list)]):
            return False
    return True


def row_texts(text: Text) -> Iterator[Line]:
    """The lines that are not blank, or the objects of a file that is an array of them or is indented."""
    return document_rows(text) if is_document(text) else (line for line in text.lines() if line[0].strip(SPACE))


def is_document(text: Text) -> bool:
    with text.open() as stream:
        return bool(_DOCUMENT.match(stream.read(4096)))


def document_rows(text: Text) -> Iterator[Line]:
    with text.open() as stream:
        cursor = _JsonScanner(text, stream)
        if cursor.peek() != "[":
            while cursor.peek():
                yield cursor.value()
            return
        cursor.skip(1)
        while cursor.peek() != "]":
            yield cursor.value()
            if cursor.peek() == ",":
                cursor.skip(1)
            elif cursor.peek() != "]":
                raise cursor.error("is not valid JSON: a comma or the end of the array is missing")
        cursor.skip(1)
        if cursor.peek():
            raise cursor.error('follows a list; each row must be an object, such as {"messages": [...]}')


class _JsonScanner:
    """A position in a JSON document, of which only the current value is held in memory."""

    def __init__(self, text: Text, stream: Any) -> None:
        self._text, self._stream = text, stream
        self._buffer, self._at = "", 0
        self._byte, self._line = text.start, 1

    def _fill(self) -> bool:
        more = self._stream.read(max(_READ, len(self._buffer) - self._at))
        if more.endswith("\r"):
            more += self._stream.read(1)
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def skip(self, count: int) -> Line:
        part = self._buffer[self._at : self._at + count]
        skipped = part, self._byte, self._byte + self._text.size_of(part), self._line
        self._at += count
        self._byte = skipped[2]
        self._line += len(_LINE_END.findall(part))
        return skipped

    def peek(self) -> str:
        """The next character that is no space; empty at the end."""
        while True:
            spaces = _SPACES.match(self._buffer, self._at)
            assert spaces is not None
            self.skip(spaces.end() - self._at)
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def value(self) -> Line:
        while True:
            try:
                return self.skip(_DECODER.raw_decode(self._buffer, self._at)[1] - self._at)
            except RecursionError:
                raise self.error(str(_too_deep())) from None
            except json.JSONDecodeError as error:
                # An error in a string, or in the last few characters, may only mean that the rest is still unread.
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if unfinished and len(self._buffer) - self._at > MAX_LINE:
                    raise self._text.too_long(self._line) from None
                offset, near = error.pos - self._at, _near(self._buffer, error.pos)
                if not (unfinished and self._fill()):
                    self.skip(offset)
                    hint = "; the file may be truncated" if unfinished else ""
                    raise self.error(f"is not valid JSON: {error.msg} in {near}{hint}") from None
            except ValueError:
                raise self.error("has a number with too many digits; store it as text") from None

    def error(self, cause: str) -> SourceError:
        hint = "" if self._at < len(self._buffer) or "truncated" in cause else "; the file may be truncated"
        return SourceError(f"{self._text.file}, line {self._line} {cause}{hint}")


def infer(values: Sequence[Any], *, in_list: bool = False) -> Type:
    """The type of parsed values. What is nested in a list stays as it was parsed, so it is not examined."""
    kinds = set(map(type, values))
    missing = _NONE in kinds
    if missing:
        kinds.remove(_NONE)
        values = [value for value in values if value is not None]
    if not kinds:
        return Type("null", missing=missing)
    if kinds <= {int, float}:
        integers = values if float not in kinds else [value for value in values if type(value) is int]
        least, greatest = min(integers, default=0), max(integers, default=0)
        if not -(2**63) <= least <= greatest < 2**63:
            return Type("int", "object", missing, True) if kinds == {int} else Type("float", "object", missing, True)
        huge = max(-least, greatest) > EXACT_IN_FLOAT
        return (
            Type("int", "int64", missing, huge)
            if kinds == {int}
            else Type("float", "float64", missing, huge, uneven=int in kinds)
        )
    if kinds == {bool}:
        return Type("bool", "bool", missing)
    if kinds == {str}:
        return Type("text", missing=missing)
    if len(kinds) > 1 or in_list:
        return MIXED
    if kinds == {list}:
        return Type("list", missing=missing, item=infer(list(chain.from_iterable(values)), in_list=True))
    counts = Counter(chain.from_iterable(values))
    if len(counts) > MAX_RECORD_FIELDS:
        return MIXED
    fields = {}
    for name, count in counts.items():
        part = infer([value.get(name) for value in values])
        fields[name] = replace(part, uneven=True) if count < len(values) else part
    record = Type("record", fields=fields)
    return record.with_gaps() if missing else record
