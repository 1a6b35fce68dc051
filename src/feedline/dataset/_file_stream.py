"""The order of files that are read with `stream=True`: shards dealt anew in each cycle, and windows."""

import contextlib
import dataclasses
import itertools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from feedline._checks import check_optional_int
from feedline.dataset._content import digest
from feedline.dataset._location import Location, make_location
from feedline.dataset._order import Order, Pass
from feedline.dataset._origin import RecordOrigin
from feedline.dataset._records import Bundle, RecordTable
from feedline.dataset._shuffle import check_lanes
from feedline.dataset._stream import Stream
from feedline.errors import SourceError, StateError
from feedline.plan._dealing import Deal, Pieces, Turn
from feedline.plan._lanes import bit_reversal
from feedline.storage._file import UNKNOWN
from feedline.storage._forward import ReadPace, Unreadable

_PEEKED_SHARDS, _PEEKED_BLOCKS = 64, 1
_SMALL_WINDOW = 1 << 16
_WORTH_A_WARNING = 64 << 20  # bytes of data, below which reading it again costs little
_WINDOW_LANES = 64  # fewer lanes get larger default windows


class Shards(ABC):
    """The files of a stream, and how their format is read."""

    names: list[str]  # as messages show them
    identity: str  # the same for a copy of the files, whatever their sizes
    locations: str  # a digest of where they lie
    sizes: list[int]  # as listed, so some may be `UNKNOWN`
    is_remote: bool
    windows: tuple[int, int]  # the least and the most bytes of a default window

    @abstractmethod
    def count_pieces(self) -> Pieces:
        """Of the largest shard."""

    @abstractmethod
    def size_of(self, shard: int) -> int: ...

    @abstractmethod
    def read(self, turn: Turn, offset: int, row: int, pace: ReadPace) -> Iterator[RecordTable]:
        """A part's records, some at a time, from `offset` on, where the one numbered `row` lies. Offset 0 is its start.

        A `SourceError` other than `Unreadable` is damage, which every reading meets after the same record.
        """

    @abstractmethod
    def bundle(self, records: RecordTable) -> Bundle: ...


class Unhurried:
    """The pace of a reader outside any loader."""

    bytes_ahead = 0

    def tick(self) -> None:
        return None


@dataclasses.dataclass(frozen=True)
class FileStream(Stream):
    shards: Shards
    deal: Deal
    window: int  # bytes
    part_rows: dict[Turn, int] = dataclasses.field(default_factory=dict, compare=False)  # as `locate` counts them

    @staticmethod
    def of(shards: Shards) -> "FileStream":
        deal = Deal(shards.sizes, shards.count_pieces, None)
        return FileStream(shards, deal, _default_window(shards, deal.lanes), lanes=deal.lanes)

    def shuffle(self, lanes: int | None, window: int | None) -> Stream:
        lanes, window = check_lanes(lanes), check_optional_int("window", window)
        deal = self.deal if lanes is None else Deal(self.shards.sizes, self.shards.count_pieces, max(lanes, 1))
        if window is not None and window < _SMALL_WINDOW:
            warnings.warn(
                f"with stream=True, window= counts bytes, so window={window} shuffles very few samples together; "
                "leave it out, or give it megabytes, as in window=16 * 2**20",
                stacklevel=3,
            )
        if deal.rereads > 1.5 and (sum(self.shards.sizes) > _WORTH_A_WARNING or UNKNOWN in self.shards.sizes):
            warnings.warn(
                f"lanes={lanes} needs finer parts than these {len(self.shards.names):,} shards can be cut into, so a "
                f"cycle reads about {deal.rereads:.0f} times the data, though it transforms each sample once; "
                "to avoid that, use fewer lanes, or more shards or row groups",
                stacklevel=3,
            )
        window = window or _default_window(self.shards, deal.lanes)
        return dataclasses.replace(self, deal=deal, lanes=deal.lanes, window=window, shuffled=True)

    def peek(self) -> Iterator[RecordTable]:
        """A filter may leave out whole shards, so the starts of several come first, and then all in full."""
        count, damage = len(self.shards.names), None
        spread = dict.fromkeys((bit_reversal(_PEEKED_SHARDS) * count // _PEEKED_SHARDS).tolist())
        for shard, blocks in [*((shard, _PEEKED_BLOCKS) for shard in spread), *((n, None) for n in range(count))]:
            skipped = _PEEKED_BLOCKS if blocks is None and shard in spread else 0
            try:
                yield from itertools.islice(self.shards.read(Turn(0, shard, 0, 1), 0, 0, Unhurried()), skipped, blocks)
            except Unreadable:
                raise
            except SourceError as error:  # a loader may be told to skip it
                damage = damage or error
        if damage is not None:
            raise damage

    def bundle(self, records: RecordTable) -> Bundle:
        return self.shards.bundle(records)

    def locate(self, place: RecordOrigin, tokens: range | None) -> Location:
        parts = int(self.deal.parts[place.shard])
        before = sum(
            self._count_rows(Turn(0, place.shard, part, parts, self.deal.is_exact)) for part in range(place.part)
        )
        return make_location(place.file, before + place.row, tokens)

    def _count_rows(self, turn: Turn) -> int:
        if turn not in self.part_rows:
            count = 0
            with contextlib.suppress(SourceError):
                for records in self.shards.read(turn, 0, 0, Unhurried()):
                    count += len(records.table)
            self.part_rows[turn] = count
        return self.part_rows[turn]

    def file_identity(self) -> object:
        return self.shards.identity, self.shards.locations

    def _sizes(self) -> str | None:
        return None if UNKNOWN in self.shards.sizes else digest(self.shards.sizes)

    def save(self, position: int, at: Pass, fingerprint: str) -> list[Any]:
        return [*super().save(position, at, fingerprint), ["sizes", self._sizes()]]

    def restore(self, saved: list[Any], position: int, fingerprint: str, name: str) -> Order:
        super().restore(saved, position, fingerprint, name)
        if (then := saved[2][1]) and (now := self._sizes()) and then != now:
            raise StateError(
                f"the sizes of the shards of {name} have changed since the state was saved; "
                "restore the files, or start without the state"
            )
        return self

    def recipe(self) -> str:
        parts = "" if self.deal.size == len(self.shards.names) else f" in {self.deal.size} parts"
        recipe = f"stream({len(self.shards.names)} files{parts}, lanes={self.lanes}, window={self.window})"
        return recipe + ".shuffle()" * self.shuffled + self.operations


def _default_window(shards: Shards, lanes: int) -> int:
    least, most = shards.windows
    return min(max(least, least * _WINDOW_LANES // lanes), most)
