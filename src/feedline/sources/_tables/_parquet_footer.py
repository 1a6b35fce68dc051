"""What pyarrow cannot do with a Parquet footer: take some of its row groups alone, and read their level histograms."""

import functools
from typing import Any

import numpy as np

from feedline._native import files as native
from feedline.plan._types import Ids
from feedline.sources._tables._parquet_file import parse_footer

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
