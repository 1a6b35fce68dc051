"""The steps of an order that holds streams. A finite stream's end is known only on reaching it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from feedline.dataset._content import REPLACEMENTS
from feedline.dataset._iterable_stream import IterableStream
from feedline.dataset._order import Front, Order, Pass, Route
from feedline.dataset._stream import Stream
from feedline.errors import ConfigError, SourceError
from feedline.plan._keys import fold_each
from feedline.plan._lanes import lane_of
from feedline.plan._permutation import permute
from feedline.plan._types import Ids
from feedline.schedule._base import START, Cursor, Rows, Schedule, Skipped, Step
from feedline.schedule._bookmarks import REACH, Bookmarks, floor_of
from feedline.schedule._counted_lane import CountedLane
from feedline.schedule._fixed import FixedSchedule
from feedline.schedule._lane_runner import LaneRunner, LaneServices
from feedline.schedule._stream_reader import Lane, LaneLengths, warn_of_uneven_deal

_NEIGHBOURS = np.array([offset for offset in range(-REACH, REACH + 1) if offset])
assert len(_NEIGHBOURS) == REPLACEMENTS


class _OpenLanes:
    """The lanes of one epoch, each opened when a row first needs it. A stream goes by the key of its passes."""

    def __init__(self, order: Order, at: Pass, bookmarks: dict[int, Bookmarks], services: LaneServices | None) -> None:
        self._order, self._at, self._bookmarks = order, at, bookmarks
        self.runner = None if services is None else LaneRunner(services)
        self._fronts: dict[int, Front] = {}
        self._lanes: dict[int, dict[int, Lane | CountedLane]] = {}
        self._lengths: dict[int, LaneLengths] = {}

    def move_to(self, position: int) -> None:
        for front in self._order.fronts(position, self._at):
            self._fronts[key := front.at.stream] = front
            if key not in self._lanes:
                self._lanes[key], self._lengths[key] = {}, LaneLengths()
            if key in self._bookmarks:
                self._bookmarks[key].move_to(floor_of(front))

    def lane(self, key: int, number: int) -> Any:
        front, lengths = self._fronts[key], self._lengths[key]
        if (lane := self._lanes[key].get(number)) is None:
            if front.stream.is_counted:
                assert self.runner is not None
                lane = self.runner.open(front, number, self._bookmarks[key], lengths)
            else:
                lane = Lane(front.stream, number, front.at, lengths.add)
            self._lanes[key][number] = lane
        lane.forget_before(floor_of(front))
        return lane


class StreamSchedule(FixedSchedule):
    groups_steps = False
    blocks = True

    def __init__(self, order: Order, *arguments: Any, replacements: bool) -> None:
        super().__init__(order, *arguments)
        self.endless = not isinstance(order, Stream) or order.times is None
        self._replaces = replacements
        self._services: LaneServices | None = None
        self.bookmarks = self._no_bookmarks()
        for front in order.fronts(0, self.pass_at(START)):
            if isinstance(front.stream, IterableStream) and front.stream.shards is not None:
                warn_of_uneven_deal(len(front.stream.shards), front.stream.lanes)

    def _no_bookmarks(self) -> dict[int, Bookmarks]:
        fronts = self.order.fronts(0, self.pass_at(START))
        return {front.at.stream: Bookmarks(front) for front in fronts if front.stream.is_counted}

    def served_by(self, services: LaneServices) -> Self:
        twin = copy.copy(self)
        twin._services = services
        return twin

    def save_bookmarks(self, cursor: Cursor, posts: Callable[[str], list[bytes]] | None) -> list[Any]:
        entries = []
        for front in self.order.fronts(cursor.position, self.pass_at(cursor)):
            if (bookmarks := self.bookmarks.get(front.at.stream)) is not None:
                for post in posts(bookmarks.topic) if posts and cursor.position else ():
                    bookmarks.take_post(post)
                entries.append(bookmarks.save(floor_of(front)))
        return entries + self._other_bookmarks

    def with_bookmarks(self, entries: list[Any]) -> Self:
        twin = copy.copy(self)
        twin.bookmarks, others = self._no_bookmarks(), dict[str, Any]()
        known = {bookmarks.identity: bookmarks for bookmarks in twin.bookmarks.values()}
        for entry in entries:
            if entry[0] in known:
                known[entry[0]].load(entry)
            elif len(entry[2]) >= len(others.get(entry[0], entry)[2]):
                others[entry[0]] = entry
        twin._other_bookmarks = list(others.values())
        return twin

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        return super().advance(cursor, steps) if self.endless else Schedule.advance(self, cursor, steps)

    def walk(self, cursor: Cursor) -> Iterator[Step]:
        while True:
            at, epoch = self.pass_at(cursor), cursor.epoch
            reading = _OpenLanes(self.order, at, self.bookmarks, self._services)
            while self.endless or cursor.epoch == epoch:
                reading.move_to(cursor.position)
                if self.endless:
                    rows, after = self.batch, self.advance(cursor, 1)
                else:
                    rows, after = self._look_ahead(reading.lane(at.stream, 0), cursor)
                if rows:
                    yield self.step_of(cursor, after, rows, reading)
                cursor = after

    def _look_ahead(self, lane: Lane, cursor: Cursor) -> tuple[int, Cursor]:
        """A step's rows and what follows it. Every rank reads the whole stream, so all see the same end."""
        least = self.batch if self.policy.tail == "drop" else 1
        stop = cursor.position + self.batch
        if lane.get(stop + least - 1) is not None:
            return self.batch, Cursor(cursor.epoch, cursor.step + 1, stop)
        rows = min(stop, lane.read) - cursor.position
        if rows <= 0:
            raise SourceError(f"the stream has {lane.read} items, but the loader is at item {cursor.position}")
        if rows < least and not cursor.position:
            raise ConfigError(f'the stream\'s {rows} items fill no step of {self.batch} rows; use tail="keep"')
        return rows if rows >= least else 0, Cursor(cursor.epoch + 1, 0, 0)

    def rows(self, picks: Sequence[tuple[Step, range | Ids]]) -> Rows:
        [(step, rows)] = picks
        positions, at, reading = self.positions(step, rows), self.pass_at(step.at), step.extra
        count, streamed = len(positions), []
        ids, keys, passes = np.empty(count, np.int64), np.empty(count, np.uint64), np.empty(count, np.uint64)
        for route in self.order.routes(positions, at):
            passes[route.rows], keys[route.rows] = route.at.key, fold_each(route.at.key, route.positions)
            if route.order.streams:
                streamed.append((route, self._places(route, reading)))
            else:
                ids[route.rows] = route.order.ids(route.positions, route.at) + route.first_id
        if reading.runner is not None:
            wanted: dict[CountedLane, tuple[int, int]] = {}
            for route, places in streamed:
                for lane, index in places if route.order.is_counted else ():  # type: ignore[attr-defined]
                    first, last = wanted.get(lane, (index, index))
                    wanted[lane] = min(first, index), max(last, index + REACH * self._replaces)
            reading.runner.fill(wanted)
        found = Rows(ids, keys, passes, at.number, {}, {}, {}, [])
        for route, places in streamed:
            self._take(route, places, found)
        return found

    def _places(self, route: Route, reading: _OpenLanes) -> list[tuple[Any, int]]:
        """Each row's lane, and its number there."""
        lanes = max(route.order.lanes, 1)
        numbers = lane_of(route.positions, lanes).tolist()
        opened = {number: reading.lane(route.at.stream, number) for number in dict.fromkeys(numbers)}
        return list(zip(map(opened.__getitem__, numbers), (route.positions // lanes).tolist(), strict=True))

    def _take(self, route: Route, places: list[tuple[Any, int]], found: Any) -> None:
        """Fills in the rows of `found` that one stream gives."""
        rows, first_id = np.arange(len(found.ids))[route.rows], route.first_id
        if isinstance(places[0][0], CountedLane):
            for row, (lane, index) in zip(rows.tolist(), places, strict=True):
                if failures := lane.failures_before(index):
                    found.skipped.extend(Skipped(row, *failure[1:]) for failure in failures)
        items = [lane.get(index) for lane, index in places]
        found.ids[rows] = [item[0] + first_id for item in items]
        for (lane, index), key in zip(places, found.keys[rows].tolist(), strict=True) if self._replaces else ():
            offsets = _NEIGHBOURS[permute(np.arange(REPLACEMENTS), REPLACEMENTS, key)].tolist()
            near = [item for offset in offsets if (item := lane.get(index + offset)) is not None]
            items += near
            found.replacements[key] = list(dict.fromkeys(item[0] + first_id for item in near))
        found.items.update({item[0] + first_id: item[1] for item in items})
        if items[0][2] is not None:
            found.origins.update({item[0] + first_id: item[2] for item in items})
