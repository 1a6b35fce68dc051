"""Reads a lane's records a window at a time. A window is closed: its records are shuffled among themselves alone."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from feedline.dataset._file_stream import FileStream
from feedline.dataset._iterable_stream import IterableStream
from feedline.dataset._order import Pass
from feedline.dataset._records import ROW, SHARD, SIZE, START, STOP, RecordTable, join_records, records_of_items
from feedline.errors import SourceError, StateError
from feedline.plan._keys import fold, fold_each
from feedline.plan._permutation import permute
from feedline.plan._types import Ids, Keys
from feedline.schedule._bookmarks import Anchor
from feedline.schedule._stream_reader import Item, LaneLengths, lane_items
from feedline.storage._forward import ReadPace, Unreadable

# These decide where windows end, and so are part of the stored order.
_LEAST_RECORD_BYTES = 256
_ITEMS, _ITEMS_TO_PACK = 64, 1024  # in a window of `from_iterable`


class Window(NamedTuple):
    anchor: Anchor
    cycle: int
    records: RecordTable
    keys: Keys
    damage: list[str]  # a message for each shard whose rest is missing from it


class WindowReader(Protocol):
    is_remote: bool

    def read(self) -> Window:
        """The next window. One thread at a time calls it."""

    def describe(self) -> str:
        """What is being read."""


class FileWindows:
    """A window ends with the record that fills it, or with the lane's last part of a cycle."""

    def __init__(self, stream: FileStream, lane: int, at: Pass, anchor: Anchor, pace: ReadPace) -> None:
        self._stream, self._lane, self._key, self._anchor, self._pace = stream, lane, at.stream, anchor, pace
        self._records: Iterator[RecordTable] | None = None
        self._rest: RecordTable | None = None  # what the last window left of some records
        self._shard, self.is_remote = 0, stream.shards.is_remote

    def describe(self) -> str:
        return f"reading {self._stream.shards.names[self._shard]}"

    def _open(self, anchor: Anchor) -> Iterator[RecordTable]:
        stream = self._stream
        turn = stream.deal.turn(self._lane, anchor.turn, self._key if stream.shuffled else None)
        self._shard = turn.shard
        self._pace.tick()
        if anchor.offset and (size := stream.shards.size_of(turn.shard)) != anchor.size:
            raise StateError(
                f"{stream.shards.names[turn.shard]} had {anchor.size:,} bytes when the state was saved, and now has "
                f"{size:,}; restore the file, or start without the state"
            )
        return stream.shards.read(turn, anchor.offset, anchor.row, self._pace)

    def read(self) -> Window:
        stream, first, room = self._stream, self._anchor, self._stream.window
        cycle, found, damage = stream.deal.cycle(self._lane, first.turn), list[RecordTable](), list[str]()
        while room > 0 and stream.deal.cycle(self._lane, turn := self._anchor.turn) == cycle:
            if self._records is None:
                self._records = self._open(self._anchor)
            try:
                room = self._fill(self._records, found, room)
            except Unreadable as error:
                raise SourceError(str(error)) from error.__cause__
            except SourceError as error:
                damage.append(str(error))
                room = stream.window - sum(int(_weights(some).sum()) for some in found)
            if room > 0:
                self._records, self._anchor = None, Anchor(turn + 1)
                if damage and not found:
                    break  # so that an error need not wait for a sound shard
        records = join_records(found)
        if stream.shuffled:
            count, key = len(records.table), fold(self._key, "window", self._lane, first.turn, first.offset)
            records = records.take(permute(np.arange(count), count, key))
        key = fold(self._key, "records", cycle)
        keys = fold_each(key, fold_each(key, records.table[:, SHARD]) ^ records.table[:, START].astype(np.uint64))
        return Window(first, cycle, records, keys, damage)

    def _fill(self, records: Iterator[RecordTable], found: list[RecordTable], room: int) -> int:
        """Adds records until the window is full or the part ends, and returns the room that is left."""
        while room > 0 and (some := self._rest or next(records, None)) is not None:
            filled = np.cumsum(_weights(some))
            count = min(int(filled.searchsorted(room)) + 1, len(filled))
            found.append(some.take(slice(count)))
            self._rest = some.take(slice(count, None)) if count < len(filled) else None
            if (room := room - int(filled[count - 1])) <= 0:
                last, size = some.table[count - 1].tolist(), self._stream.shards.size_of(self._shard)
                self._anchor = Anchor(self._anchor.turn, last[STOP], last[ROW] + 1, size)
        return room


def _weights(records: RecordTable) -> Ids:
    return np.maximum(records.table[:, SIZE], _LEAST_RECORD_BYTES)


class ItemWindows:
    """The items of `from_iterable`, which its own buffer has shuffled. It reaches an anchor by reading up to it."""

    is_remote = False

    def __init__(self, stream: IterableStream, lane: int, at: Pass, anchor: Anchor, lengths: LaneLengths) -> None:
        self._lane, self._key, self._start, self._lengths = lane, at.stream, anchor.turn, lengths
        self._size = _ITEMS_TO_PACK if stream.gathering and stream.gathering.closed_chunks else _ITEMS
        self._length = 0  # of a cycle, once it is known
        self._items: Iterator[Item]
        self._items = itertools.islice(lane_items(stream, lane, at, self._note_length), anchor.turn, None)

    def _note_length(self, length: int) -> None:
        self._length = length
        self._lengths.add(length)

    def describe(self) -> str:
        return "reading the stream"

    def read(self) -> Window:
        first, self._start = self._start, self._start + self._size
        _, values, origins = zip(*itertools.islice(self._items, self._size), strict=True)
        records = records_of_items(list(values), origins)
        keys = fold_each(fold(self._key, "items", self._lane), np.arange(first, self._start))
        return Window(Anchor(first), self._start // self._length if self._length else 0, records, keys, [])
