"""The order of a mix, and how it goes on when weights or sources change."""

import bisect
import copy
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.dataset._joined import group_rows
from feedline.dataset._order import Front, Order, Pass, Route, SourceRemoved, descend
from feedline.errors import ConfigError, StateError
from feedline.plan._keys import fold
from feedline.plan._mixing import LanePhase, Phase, PlainPhase, count_by_slot, next_positions
from feedline.plan._sorting import Span
from feedline.plan._types import Ids


class MixSource(NamedTuple):
    order: Order  # endless
    first_id: int
    fingerprint: str


class _Resumed(NamedTuple):
    """The phase in which a state was saved, as it goes on, and the state's position."""

    origin: int
    shares: list[int]
    bases: Ids
    position: int


class Mixed(Order):
    """`schedule` gives each source's rows in a period, by the position from which they apply. It starts at 0."""

    size = None
    shuffled = True

    def __init__(self, parts: Mapping[str, MixSource], schedule: Mapping[int, Mapping[str, int]]) -> None:
        self._parts = dict(sorted(parts.items()))  # the order of the user's dict must not matter
        self._names = list(self._parts)
        self._schedule = [(row, [schedule[row][name] for name in self._names]) for row in sorted(schedule)]
        self._resumed: _Resumed | None = None
        self._pinned: list[int] | None = None  # the shares to resume with, in place of the schedule's
        self._retired: list[list[Any]] = []  # the states of removed sources
        self._phases_by_key: dict[int, list[Phase]] = {}
        self.streams = any(part.order.streams for part in parts.values())
        self.lanes = max(part.order.lanes for part in parts.values())
        self._width = self.lanes if self.streams else 1

    def _plan(self, schedule: Sequence[tuple[int, list[int]]], bases: Ids, stream: int) -> list[Phase]:
        phases: list[Phase] = []
        for origin, shares in schedule:
            if not phases or shares != phases[-1].shares:
                bases = phases[-1].counts(origin) if phases else bases
                kind = PlainPhase if self._width == 1 else LanePhase
                phases.append(kind(origin, shares, bases, fold(stream, "mix", origin)))
        return phases

    def _phases(self, stream: int) -> list[Phase]:
        if stream not in self._phases_by_key:
            phases = self._plan(self._schedule, np.zeros((len(self._names), self._width), np.int64), stream)
            if (resumed := self._resumed) is not None:
                planned = [phase for phase in phases if phase.origin <= resumed.position][-1]
                if (planned.origin, planned.shares) != resumed[:2] or (planned.bases != resumed.bases).any():
                    later = [change for change in self._schedule if change[0] > resumed.position]
                    phases = self._plan([resumed[:2], *later], resumed.bases, stream)
            self._phases_by_key[stream] = phases
        return self._phases_by_key[stream]

    def _phase_at(self, position: int, at: Pass) -> Phase:
        phases = self._phases(at.stream)
        if position < phases[0].origin:
            raise ConfigError(
                f"row {position} lies before row {phases[0].origin}, where this mix's weights or sources changed; "
                "to go back, load an earlier state into a loader with the mix of that time"
            )
        return phases[bisect.bisect_right(phases, position, key=lambda phase: phase.origin) - 1]

    def _locate(self, positions: Ids, at: Pass) -> tuple[Ids, Ids]:
        if (first := self._phase_at(int(positions.min()), at)) is self._phase_at(int(positions.max()), at):
            return first.locate(positions)
        phases, sources, items = self._phases(at.stream), np.empty_like(positions), np.empty_like(positions)
        for index, rows in group_rows(np.searchsorted([phase.origin for phase in phases], positions, "right") - 1):
            sources[rows], items[rows] = phases[index].locate(positions[rows])
        return sources, items

    def routes(self, positions: Ids, at: Pass) -> Iterator[Route]:
        sources, items = self._locate(positions, at)
        for index, rows in group_rows(sources):
            part = self._parts[name := self._names[index]]
            yield from descend(part.order, items[rows], _branch(at, name), rows, part.first_id)

    def spans(self, start: int, stop: int, at: Pass) -> Iterator[Span]:
        if self._width > 1 or self.streams:
            yield Span(start, stop, self._width)
            return
        edges = [start, *(phase.origin for phase in self._phases(at.stream) if start < phase.origin < stop), stop]
        for low, high in itertools.pairwise(edges):
            phase = self._phase_at(low, at)
            assert isinstance(phase, PlainPhase)
            firsts, lasts = phase.counts(low)[:, 0].tolist(), phase.counts(high)[:, 0].tolist()
            for index, (name, part) in enumerate(self._parts.items()):
                if firsts[index] < lasts[index]:
                    for span in part.order.spans(firsts[index], lasts[index], _branch(at, name)):
                        yield span.inside(functools.partial(phase.positions_of, index))

    def fronts(self, position: int, at: Pass) -> Iterator[Front]:
        if not self.streams:
            return
        phase = self._phase_at(max(position, self._phases(at.stream)[0].origin), at)
        reached = next_positions(phase.counts(max(position, phase.origin))).min(axis=1).tolist()
        for (name, part), inner in zip(self._parts.items(), reached, strict=True):
            for front in part.order.fronts(inner, _branch(at, name)):
                path = name if front.name is None else f"{name}/{front.name}"
                yield front._replace(name=path, first_id=front.first_id + part.first_id)

    def state_format(self) -> int:
        return 2 if self.streams or self._width > 1 else 1

    def even_ids(self) -> list[range]:
        return [
            range(span.start + part.first_id, span.stop + part.first_id)
            for part in self._parts.values()
            for span in (part.order.even_ids() if self._width == 1 else ())
        ]

    def recipe(self) -> str:
        return "mix"

    def save(self, position: int, at: Pass, fingerprint: str) -> list[Any]:
        """With one slot a count is a number, and with more it is a list."""
        phase, entries = self._phase_at(position, at), []
        rows = zip(self._parts.items(), phase.shares, phase.bases, phase.counts(position), strict=True)
        for (name, part), share, base, count in rows:
            inner = part.order.save(_furthest(count), _branch(at, name), part.fingerprint)
            entries.append([name, share, base.squeeze().tolist(), count.squeeze().tolist(), inner])
        return [self.recipe(), phase.origin, [*entries, *self._retired]]

    def _copy(self) -> "Mixed":
        twin = copy.copy(self)
        twin._parts, twin._phases_by_key, twin._pinned = dict(self._parts), {}, None
        return twin

    def next_change(self, position: int, at: Pass) -> int | None:
        return next((phase.origin for phase in self._phases(at.stream) if phase.origin > position), None)

    def without_changes_after(self, position: int) -> Order:
        twin = self._copy()
        twin._schedule = [change for change in self._schedule if change[0] <= position]
        return twin

    def with_saved_weights(self, saved: list[Any]) -> Order:
        if saved[0] != self.recipe():
            return self
        twin, shares = self._copy(), dict.fromkeys(self._names, 0)
        for name, share, _, _, inner in saved[2]:
            if share and name not in shares:
                raise SourceRemoved(name)
            if share:
                part, shares[name] = self._parts[name], share
                twin._parts[name] = part._replace(order=part.order.with_saved_weights(inner))
        twin._pinned = list(shares.values())
        return twin

    def restore(self, saved: list[Any], position: int, fingerprint: str, name: str) -> Order:
        self._check_recipe(saved, name)
        _, origin, entries = saved
        known, twin = {entry[0]: entry for entry in entries}, self._copy()
        shares = self._pinned or [shares for row, shares in self._schedule if row <= position][-1]
        # Counts by slot cannot be dealt to other slots, so a mix keeps those that it has once had.
        if (saved_width := np.size(entries[0][3])) > 1:
            twin._width = twin.lanes = int(saved_width)
        unchanged = twin._width == saved_width and {entry[0]: entry[1] for entry in entries if entry[1]} == {
            source: share for source, share in zip(self._names, shares, strict=True) if share
        }
        bases = np.zeros((len(self._names), twin._width), np.int64)
        for index, (source, part) in enumerate(self._parts.items()):
            if source in known:
                _, _, base, count, inner = known.pop(source)
                counts = _by_slot(count, twin._width)
                bases[index] = _by_slot(base, twin._width) if unchanged else counts
                order = part.order.restore(inner, _furthest(counts), part.fingerprint, f"the mix's source {source!r}")
                if saved_width > 1 and isinstance(order, Mixed) and not order._goes_on_as(inner):
                    raise StateError(
                        f"the weights or sources of {source!r} have changed, and it is a mix inside a mix of streams, "
                        "where that is possible only through its schedule=; put them back, or start without the state"
                    )
                twin._parts[source] = part._replace(order=order)
        twin._retired = [[source, 0, count, count, inner] for source, _, _, count, inner in known.values()]
        twin._resumed = _Resumed(origin if unchanged else position, shares, bases, position)
        return twin

    def _goes_on_as(self, saved: list[Any]) -> bool:
        """Whether a restored mix has kept the phase of its state. A change of slots or weights starts another."""
        assert self._resumed is not None
        shares = {name: share for name, share in zip(self._names, self._resumed.shares, strict=True) if share}
        same_shares = shares == {entry[0]: entry[1] for entry in saved[2] if entry[1]}
        return same_shares and bool(self._width == np.size(saved[2][0][3]))


def _by_slot(count: int | list[int], width: int) -> Ids:
    return np.array(count, np.int64) if isinstance(count, list) else count_by_slot(count, width)


def _furthest(counts: Ids) -> int:
    """The position after the last that any slot has given."""
    return max(int(next_positions(counts).max()) - len(counts) + 1, 0)


def _branch(at: Pass, name: str) -> Pass:
    return Pass(fold(at.stream, "mix", name), 0)
