"""Bookmarks: places from which a lane can go on without being counted from its start.

A bookmark is a fact about the seed, the files and the recipe, so one from any rank and any time is as good as another.
The position alone says where a run stands.
"""

import bisect
import itertools
import json
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from feedline.dataset._code_digest import PYTHON, code_digest
from feedline.dataset._content import digest
from feedline.dataset._order import Front

REACH = 4  # a row's replacements are this many of its neighbours in the lane, on each side
_KEPT = 256  # for each lane, of which the older half is thinned out again and again
# Of a lane's last chunks every record is a bookmark, since the trainer saves some steps behind the planner.
_LEAST_CHUNKS, _MOST_CHUNKS, _MOST_RECORDS = 4, 64, 8192
_POSTED = 15  # for each lane


class Anchor(NamedTuple):
    """The start of a window."""

    turn: int = 0  # counts the lane's shards or parts; for `from_iterable`, its items
    offset: int = 0  # in the shard
    row: int = 0  # the number of the record there
    size: int = 0  # of the shard, where `offset` is not 0


class Bookmark(NamedTuple):
    given: int = 0  # rows, or tokens, that the lane gave before
    anchor: Anchor = Anchor()
    record: int = 0  # in the window's shuffled order


class ChunkBookmarks(NamedTuple):
    """Those within a chunk, which takes its lane's count from `start` to `stop`. Each is made when it is asked for."""

    start: int
    stop: int
    anchor: Anchor
    record: int
    # From the chunk's start: the records from which the lane can go on, and the count before each.
    records: Sequence[int]
    counts: Sequence[int]

    def before(self, count: int) -> Bookmark:
        index = bisect.bisect_right(self.counts, count - self.start) - 1
        return Bookmark(self.start + self.counts[index], self.anchor, self.record + self.records[index])


def floor_of(front: Front) -> int:
    """The first row that any lane may still be asked for."""
    return int(front.position // max(front.stream.lanes, 1)) - REACH


def stride_of(stream: Any) -> int:
    """What a lane counts for each row."""
    return (stream.gathering and stream.gathering.row_tokens) or 1


class Bookmarks:
    """Those of one stream. Threads read them while one adds, so a lane's list grows at its end or is replaced."""

    def __init__(self, front: Front) -> None:
        stream, stage = front.stream, front.stream.gathering
        self.identity = digest(front.at.stream, stream.recipe())
        self._stride, self._lanes = stride_of(stream), stream.lanes
        nodes = stage.walk() if stage else ()
        self._code = [PYTHON, code_digest(node.fn for node in nodes if hasattr(node, "fn"))]
        # Its name among ranks, which tells apart pipelines that differ only in what their functions refer to.
        self.topic = digest(self.identity, self._code, stream.file_identity(), stage and stage.call)
        self._by_lane: dict[int, list[Bookmark]] = {}
        self._chunks: dict[int, list[ChunkBookmarks]] = {}  # of the lanes that this rank has read, the newest first
        self._floor = self.changes = 0

    def move_to(self, floor: int) -> None:
        self.changes += floor != self._floor
        self._floor = floor

    def add(self, lane: int, chunk: ChunkBookmarks) -> None:
        self._insert(lane, chunk.before(chunk.start))
        chunks = [chunk, *self._chunks.get(lane, ())[: _MOST_CHUNKS - 1]]
        records = list(itertools.accumulate(len(one.records) for one in chunks))
        self._chunks[lane] = chunks[: max(bisect.bisect_right(records, _MOST_RECORDS), _LEAST_CHUNKS)]
        self.changes += 1

    def _insert(self, lane: int, bookmark: Bookmark) -> None:
        known = self._by_lane.get(lane, [])
        if 0 < len(known) < _KEPT and known[-1] < bookmark:
            known.append(bookmark)
            return
        place = bisect.bisect_left(known, bookmark)
        if known[place : place + 1] != [bookmark]:
            before, after = [*known[:place], bookmark], known[place:]
            if len(known) >= _KEPT:
                before[: -_KEPT // 2], after = before[: -_KEPT // 2 : 2], after[::-2][::-1]
            self._by_lane[lane] = before + after

    def before(self, lane: int, row: int) -> Bookmark:
        """The last one from which the lane reaches `row`."""
        count = row * self._stride
        for chunk in self._chunks.get(lane, ()):
            if chunk.start <= count < chunk.stop:
                return chunk.before(count)
        known = self._by_lane.get(lane, [])
        place = bisect.bisect_right(known, count, key=lambda bookmark: bookmark.given)
        return known[place - 1] if place else Bookmark()

    def save(self, floor: int) -> list[Any]:
        """An entry of a state. It has a checksum of its own, since it differs between ranks."""
        rows = [
            _flat(lane, found) for lane in sorted(self._by_lane.copy()) if any((found := self.before(lane, floor))[::2])
        ]
        return [self.identity, self._code, rows, digest(json.dumps([self.identity, self._code, rows]))]

    def load(self, entry: list[Any]) -> None:
        *values, checksum = entry
        if checksum != digest(json.dumps(values)):
            warnings.warn(
                "a stream's bookmarks in the state were changed after it was saved, so they are left aside; "
                "the resume is exact without them, but slower",
                stacklevel=1,
            )
            return
        _, code, rows = values
        if code[0] == PYTHON and code != self._code:
            warnings.warn(
                "a function before a stream's last `filter` or `pack` was edited since the state was saved; if it now "
                "keeps other samples or gives other tokens, lanes with no bookmark will repeat or omit samples",
                stacklevel=1,
            )
        self._take(rows)

    def to_post(self) -> str:
        """Recent ones and ever sparser older ones, since the rank that saves may be at an earlier step."""
        rows, floors = [], [self._floor + 1 - (1 << back) for back in range(_POSTED)]
        for lane in sorted(self._chunks.copy()):
            rows += [_flat(lane, found) for found in dict.fromkeys(self.before(lane, floor) for floor in floors)]
        return json.dumps(rows, separators=(",", ":"))

    def take_post(self, post: str | bytes) -> None:
        self._take(json.loads(post))

    def _take(self, rows: Iterable[list[int]]) -> None:
        for lane, given, record, *anchor in rows:
            if 0 <= lane < self._lanes:
                self._insert(lane, Bookmark(given, Anchor(*anchor), record))


def _flat(lane: int, bookmark: Bookmark) -> list[int]:
    return [lane, bookmark.given, bookmark.record, *bookmark.anchor]
