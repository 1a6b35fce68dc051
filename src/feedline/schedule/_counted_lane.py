"""A lane whose rows are found by counting: records become chunks, and the chunks' results are numbered in order."""

import collections
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from feedline.dataset._chunk import ChunkRows, Failure
from feedline.dataset._origin import Origins, PackedOrigin
from feedline.dataset._records import SIZE, RecordTable
from feedline.dataset._stream import Stream
from feedline.dataset._token_run import PackedRow, TokenRun
from feedline.errors import FeedlineError, SampleError, SourceError
from feedline.plan._types import Keys
from feedline.schedule._bookmarks import REACH, Anchor, Bookmarks, ChunkBookmarks, stride_of
from feedline.schedule._stream_reader import Item
from feedline.schedule._windows import Window

_LEAST_BYTES = 64  # that a record counts for in a chunk
_DAMAGE = "reading a shard"
_BARREN_TURNS = 32
_BARREN_RECORDS = 100_000  # in a row, after which a lane says why it is slow


class ChunkPlace(NamedTuple):
    anchor: Anchor
    record: int  # its first, in the window
    records: int
    size: int  # bytes
    damage: list[str]
    ends_window: bool
    cycle: int


class _Counted(NamedTuple):
    start: int
    stop: int
    rows: list[Any] | TokenRun
    origins: Origins


class CountedLane:
    """Random access to the rows at and after a floor that only rises. `LaneRunner` does its reading and its tasks."""

    def __init__(self, stream: Stream, number: int, bookmarks: Bookmarks, floor: int, tolerance: int | None) -> None:
        """`tolerance` is how many failures in a row may be skipped; `None` if none may."""
        self.stream, self.number, self._bookmarks, self._tolerance = stream, number, bookmarks, tolerance
        self.stride, self._floor = stride_of(stream), floor
        self.start = bookmarks.before(number, floor)
        self.count = self.start.given
        self.wanted = 0  # the count that the rows asked for need
        self.error: BaseException | None = None  # it is raised only for a row that lies beyond it
        self.window: Window | None = None
        self.next_record = self.start.record  # the first of the window that is in no chunk yet
        self._filled = np.zeros(1, np.int64)  # the bytes before each record of the window
        self._closed_chunks = stream.gathering.closed_chunks if stream.gathering else None
        self.running: collections.deque[tuple[ChunkPlace, Future[Any]]] = collections.deque()
        self._counted: collections.deque[_Counted] = collections.deque()
        self._failures: collections.deque[Failure] = collections.deque()  # each at its row
        self._fruitful_cycle: int | None = None
        self._fruitful_turn = self._barren_records = 0

    def take_window(self, window: Window) -> None:
        most = (self._closed_chunks or (0, window.records.table[:, SIZE].max(initial=0)))[1]
        sizes = np.minimum(np.maximum(window.records.table[:, SIZE], _LEAST_BYTES), max(most, 1))
        self.window, self._filled = window, np.concatenate([[0], np.cumsum(sizes)])

    def cut_chunk(self, size: int, most_records: int) -> tuple[ChunkPlace, RecordTable, Keys]:
        """About `size` bytes of the window's records, and at most so many, unless the stages fix the size."""
        window, first, filled = self.window, self.next_record, self._filled
        assert window is not None
        size, count = (self._closed_chunks or (size,))[0], len(window.keys)
        first = min(first, count)
        if not self._closed_chunks:  # equal chunks, with no small one at the window's end
            size = -(-(rest := int(filled[-1] - filled[first])) // max(round(rest / size), 1))
        last = count if self._closed_chunks else min(count, first + most_records)
        stop = self.next_record = min(int(filled.searchsorted(filled[first] + size)), last)
        if stop == count:
            self.window, self.next_record = None, 0
        damage, size = [] if first else window.damage, int(filled[stop] - filled[first])
        place = ChunkPlace(window.anchor, first, stop - first, size, damage, stop == count, window.cycle)
        return place, window.records.take(slice(first, stop)), window.keys[first:stop]

    def collect(self, result_of: Callable[[ChunkPlace, "Future[Any]"], ChunkRows]) -> None:
        """Counts the chunks that are done, in order."""
        while self.running and self.running[0][1].done() and self.error is None:
            place, future = self.running.popleft()
            try:
                self._count(place, result_of(place, future))
            except FeedlineError as error:
                self.error = error

    def _count(self, place: ChunkPlace, result: ChunkRows) -> None:
        failures = [*(Failure(0, message, _DAMAGE) for message in place.damage), *result.failures]
        self._failures += (failure._replace(at=(self.count + failure.at) // self.stride) for failure in failures)
        if self._fruitful_cycle is None:
            self._fruitful_cycle, self._fruitful_turn = place.cycle - (not self.count), place.anchor.turn
        if result.count_added:
            span = self.count, self.count + result.count_added
            self._counted.append(_Counted(*span, result.rows, result.origins))
            self._bookmarks.add(
                self.number, ChunkBookmarks(*span, place.anchor, place.record, result.records, result.counts)
            )
            self.count = span[1]
            self._fruitful_cycle, self._fruitful_turn, self._barren_records = place.cycle, place.anchor.turn, 0
        elif place.ends_window and place.cycle > self._fruitful_cycle + 1 and self._is_past_chance(place):
            causes = f"; the last failure: {self._failures[-1].message}" if self._failures else ""
            raise SourceError(
                f"lane {self.number} of {self.stream.lanes} of the stream gave no row in a whole cycle, because its "
                f"shards are empty or its samples were all left out; mend that, or use shuffle(lanes=) with fewer lanes"
                + causes
            )
        elif self._barren_records <= _BARREN_RECORDS < self._barren_records + place.records:
            warnings.warn(
                f"a lane of the stream has left out {_BARREN_RECORDS:,} samples in a row, and the loader waits for "
                "it; check the stream's filter",
                stacklevel=1,
            )
        self._barren_records += 0 if result.count_added else place.records
        if self.count - result.count_added <= self._floor * self.stride:
            self._forget()

    def _is_past_chance(self, place: ChunkPlace) -> bool:
        """A lane that gets few shards may be dealt the same barren one several times running."""
        return self.stream.lanes == 1 or place.anchor.turn - self._fruitful_turn >= _BARREN_TURNS

    def forget_before(self, floor: int) -> None:
        if floor > self._floor:
            self._floor = floor
            self._forget()

    def _forget(self) -> None:
        counted, needed = self._counted, self._floor * self.stride
        while counted and counted[0].stop <= needed:
            counted.popleft()
        while self._failures and self._failures[0].at < self._floor:
            self._failures.popleft()

    def is_settled(self) -> bool:
        """Whether the rows that are wanted are there, or never will be."""
        return self.count >= self.wanted or self.error is not None or self._stumbled()

    def _stumbled(self) -> bool:
        """Whether the next row has more failures before it than may be skipped."""
        row, count = self.count // self.stride, 0
        for failure in reversed(self._failures):
            if failure.at != row or row < self._floor + REACH:
                break
            count += 1
        return count > (self._tolerance or 0)

    def failures_before(self, row: int) -> list[Failure]:
        """What was skipped between the row before and this one."""
        if not self._failures:
            return []
        found = [failure for failure in self._failures if failure.at == row]
        if found and self._tolerance is None:
            raise _error_of(found[0])
        return found

    def get(self, row: int) -> Item | None:
        start, stop = row * self.stride, (row + 1) * self.stride
        if row < 0:
            return None
        if stop > self.count:
            if self._stumbled():
                one = next(failure for failure in self._failures if failure.at == self.count // self.stride)
                many = f"more than max_errors={self._tolerance} samples in a row failed; the first: "
                raise _error_of(one if self._tolerance is None else one._replace(message=many + one.message))
            assert self.error is not None
            raise self.error
        sample, spans, origins = self.number + row * self.stream.lanes, [], []
        for first, last, rows, found in self._counted:
            if last <= start:
                continue
            if isinstance(rows, list):
                return sample, rows[start - first], found[start - first]
            low, high = max(start - first, 0), min(stop, last) - first
            spans.append((rows, low, high))
            origins.append((rows.bounds, found, low, high))
            if stop <= last:
                break
        return sample, PackedRow(spans), PackedOrigin(origins)


def _error_of(failure: Failure) -> FeedlineError:
    if failure.stage == _DAMAGE:
        return SourceError(failure.message)
    error = SampleError(failure.message)
    error.stage = failure.stage
    return error
