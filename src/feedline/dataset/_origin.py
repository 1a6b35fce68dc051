"""Where a stream's items come from. An origin travels with its item, since no id leads back to it."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from feedline.plan._types import Ids


class RecordOrigin(NamedTuple):
    shard: int
    row: int
    file: str | None = None  # `None` for `from_iterable`
    byte: int | None = None
    part: int = 0  # from whose start `row` counts

    def __str__(self) -> str:
        if self.file is None:
            return f"item {self.row} of shard {self.shard} of the stream"
        if self.part and self.byte is not None:
            return f"the row at byte {self.byte:,} of {self.file}"
        within = f"part {self.part} of " if self.part else ""
        return f"row {self.row} of {within}{self.file}" + ("" if self.byte is None else f" (at byte {self.byte:,})")


class Origins(Protocol):
    def __getitem__(self, index: int, /) -> "Origin": ...


class OriginTable:
    """The origins of many records, each made when it is asked for. A row has the shard, part, row and start."""

    def __init__(self, table: Ids, files: Mapping[int, str], in_bytes: bool) -> None:
        self._table, self.files, self._in_bytes = table, files, in_bytes

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> RecordOrigin:
        shard, part, row, start = self._table[index].tolist()
        return RecordOrigin(shard, row, self.files.get(shard), start if self._in_bytes else None, part)

    def take(self, rows: Ids) -> "OriginTable":
        return OriginTable(self._table[rows], self.files, self._in_bytes)


class PackedOrigin:
    """Each span is some tokens of documents that lie end to end: their bounds and origins, a start and a stop."""

    __slots__ = ("_spans",)

    def __init__(self, spans: list[tuple[Sequence[int], Origins, int, int]]) -> None:
        self._spans = spans

    @property
    def pieces(self) -> list[tuple["Origin", int, int]]:
        """Each document, and where its tokens in the row start and stop."""
        return [
            (origins[index], max(start - bounds[index], 0), min(stop, bounds[index + 1]) - bounds[index])
            for bounds, origins, start, stop in self._spans
            for index in documents_in(bounds, start, stop)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedOrigin, ([((0, stop), (origin,), start, stop) for origin, start, stop in self.pieces],)

    def __str__(self) -> str:
        first, *others = self.pieces
        return f"a packed row of {first[0]}" + (f" and {len(others)} more" if others else "")


Origin: TypeAlias = RecordOrigin | PackedOrigin


def documents_in(bounds: Sequence[int], start: int, stop: int) -> range:
    return range(bisect.bisect_right(bounds, start) - 1, bisect.bisect_left(bounds, stop))
