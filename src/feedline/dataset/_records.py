"""A stream's records as they were read, which may still have to be parsed. A table says where each one lies."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from feedline.dataset._origin import OriginTable, RecordOrigin
from feedline.plan._types import Ids

# The table's columns. START and STOP are in the format's own measure, and SIZE is in bytes.
PAYLOAD, INDEX, SHARD, PART, ROW, START, STOP, SIZE = range(COLUMNS := 8)
ITEM_BYTES = 4096  # what an item of `from_iterable` is taken to weigh

# Some records on their way to a worker. Called, it gives their samples, and a `SampleError` in place of each bad one.
Bundle: TypeAlias = Callable[[], Sequence[Any]]


class RecordTable(NamedTuple):
    """A record is entry INDEX of `payloads[PAYLOAD]`, which is a list or a format's own batch of rows."""

    payloads: list[Any]
    table: Ids
    files: Mapping[int, str]  # by shard
    in_bytes: bool  # whether START is a byte of the decompressed file

    def take(self, rows: slice | Ids) -> "RecordTable":
        return RecordTable(self.payloads, self.table[rows], self.files, self.in_bytes)

    def origins(self) -> OriginTable:
        return OriginTable(self.table[:, SHARD:STOP].copy(), self.files, self.in_bytes)

    def pop_values(self) -> list[Any]:
        """From payloads that are lists. They let go of them, so that a window shrinks as it is used."""
        values = []
        for payload, index in self.table[:, :SHARD].tolist():
            values.append(self.payloads[payload][index])
            self.payloads[payload][index] = None
        return values


def join_records(parts: Sequence[RecordTable]) -> RecordTable:
    """Each part has one payload."""
    if not parts:
        return RecordTable([], np.empty((0, COLUMNS), np.int64), {}, False)
    table = np.concatenate([part.table for part in parts])
    table[:, PAYLOAD] = np.repeat(np.arange(len(parts)), [len(part.table) for part in parts])
    files = {shard: file for part in parts for shard, file in part.files.items()}
    return RecordTable([part.payloads[0] for part in parts], table, files, parts[0].in_bytes)


def records_of_items(values: list[Any], origins: Sequence[RecordOrigin]) -> RecordTable:
    table = np.zeros((len(values), COLUMNS), np.int64)
    table[:, INDEX], table[:, SIZE] = np.arange(len(values)), ITEM_BYTES
    table[:, SHARD], table[:, ROW] = [origin.shard for origin in origins], [origin.row for origin in origins]
    return RecordTable([values], table, {}, False)
