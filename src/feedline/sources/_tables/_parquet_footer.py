"""What an index takes from a Parquet footer.

pyarrow can neither parse some row groups alone nor show their level histograms, so those are found in the raw bytes.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from feedline._native import files as native
from feedline.plan._types import Ids
from feedline.sources._tables._column_buffers import depends_on_values, is_huge, plain_type
from feedline.sources._tables._parquet_file import chunk_ranges, count_chunks, parse_footer
from feedline.sources._tables._types import Type
from feedline.storage._file import File

# Up to this size, keeping a footer costs less than reading a part of it for each block.
_WHOLE_FOOTER_BYTES = 1 << 16
# Field numbers in parquet.thrift.
_ROW_GROUPS = 4
_COLUMNS = 1
_TO_DEFINITION_LEVELS = (3, 16, 3)  # meta_data, size_statistics, definition_level_histogram
_LONG_LIST_OF_STRUCTS = b"\xfc"
_ENDING_BYTES = 8  # the footer's length, and the magic


class RawFooter:
    """The bytes that `read_footer` returns."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.is_small = len(data) <= _WHOLE_FOOTER_BYTES

    @functools.cached_property
    def _list(self) -> tuple[int, int]:
        if (found := self._field(0, _ROW_GROUPS)) is None:
            raise ValueError("the footer has no list of row groups")
        return found

    @functools.cached_property
    def group_edges(self) -> Ids:
        """Row group i is described in the bytes from `group_edges[i]` to `group_edges[i + 1]`."""
        start, stop = self._list
        return np.array([*(first for _, first, _ in native.thrift_items(self.data, start)), stop], np.int64)

    def frame(self) -> tuple[bytes, bytes]:
        """What comes before and after the row groups, the schema among it."""
        start, stop = self._list
        return self.data[:start], self.data[stop:-_ENDING_BYTES]

    def parse(self, groups: range) -> Any:
        """The metadata of a file that had only these row groups."""
        start, stop = self.group_edges[[groups.start, groups.stop]].tolist()
        return parse_groups(*self.frame(), self.data[start:stop], len(groups))

    def definition_levels(self, group: int, leaf: int) -> list[int]:
        """How many of a column chunk's values have each definition level; empty if the writer did not say."""
        columns = self._field(int(self.group_edges[group]), _COLUMNS)
        assert columns is not None  # pyarrow has accepted the footer
        at = native.thrift_items(self.data, columns[0])[leaf][1]
        for number in _TO_DEFINITION_LEVELS:
            if (found := self._field(at, number)) is None:
                return []
            at = found[0]
        return [_count(self.data[start:stop]) for _, start, stop in native.thrift_items(self.data, at)]

    def _field(self, at: int, number: int) -> tuple[int, int] | None:
        return {own: (start, stop) for own, start, stop in native.thrift_fields(self.data, at)}.get(number)


def _count(varint: bytes) -> int:
    """Of a zigzag integer that is not negative."""
    return sum((byte & 127) << 7 * place for place, byte in enumerate(varint)) >> 1


def parse_groups(before: bytes, after: bytes, groups: bytes = b"", count: int = 0) -> Any:
    """The metadata of a file that had only these `count` row groups, within the `frame` of the real one."""
    shifts = range(0, max(count.bit_length(), 1), 7)
    varint = bytes(count >> shift & 127 | 128 * (shift != shifts[-1]) for shift in shifts)
    body = b"".join([before, _LONG_LIST_OF_STRUCTS, varint, groups, after])
    return parse_footer(body + len(body).to_bytes(4, "little") + b"PAR1")


def leaves_of(index: Mapping[str, Any], names: Iterable[str]) -> list[int]:
    return [leaf for name in names for leaf in range(*index["chunks"][name])]


def footer_parts(file: File, footer: RawFooter, metadata: Any, index: Mapping[str, Any]) -> dict[str, Any]:
    """A large footer's row groups stay in the file, where those of block b lie from `edges[b]` to `edges[b + 1]`.

    `before` and `after` are the rest of it. `ranges` has the block, start and stop of what to read ahead.
    """
    if footer.is_small:
        return {"footer": np.frombuffer(footer.data, np.uint8)}
    blocks = itertools.starmap(range, itertools.pairwise(index["bounds"])) if file.remote else ()
    leaves = leaves_of(index, index["chunks"])
    ranges = [(block, *span) for block, groups in enumerate(blocks) for span in chunk_ranges(metadata, groups, leaves)]
    before, after = footer.frame()
    return {
        "before": np.frombuffer(before, np.uint8),
        "after": np.frombuffer(after, np.uint8),
        "edges": file.size - len(footer.data) + footer.group_edges[index["bounds"]],
        "ranges": np.array(ranges, np.int64).reshape(-1, 3),
    }


def from_statistics(column: Type, arrow: Any, chunks: Iterator[tuple[Any, Callable[[], list[int]]]]) -> Type | None:
    """`column`, with what a row group's statistics say about missing and huge values; `None` if they leave it open."""
    arrow = plain_type(arrow)
    if not depends_on_values(column):
        list(itertools.islice(chunks, count_chunks(arrow)))
        return column
    if column.kind == "record":
        fields = {}
        for name, part in column.fields.items():
            if (known := from_statistics(part, arrow.field(name).type, chunks)) is None:
                return None
            fields[name] = known
        return Type("record", fields=fields)

    chunk, levels = next(chunks)
    number, statistics = column.item or column, chunk.statistics
    if number.kind == "null" or statistics is None or not statistics.has_null_count:
        return None
    missing = statistics.null_count
    # A list's count of nulls takes in empty lists. A null item is what has the last definition level but one.
    if column.item and missing:
        if not arrow.value_field.nullable:
            missing = 0
        elif len(counts := levels()) > 2 and (sum(counts[:-1]), sum(counts)) == (missing, chunk.num_values):
            missing = counts[-2]
        else:
            return None
    huge = number.huge
    if number.name in ("int64", "uint64") and statistics.num_values:
        if not statistics.has_min_max:
            return None
        huge = huge or is_huge(statistics.min, statistics.max)
    number = Type(number.kind, number.name, number.missing or missing > 0, huge)
    return Type("list", item=number) if column.item else number
