"""A planned pool of like samples, and the rows that a step takes from it."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.batching._like_samples import Cut, PoolTurns
from feedline.dataset._order import Order, Pass
from feedline.plan._batches import Ticks
from feedline.plan._keys import fold_each
from feedline.plan._lanes import MOST_LANES, bit_reversal
from feedline.plan._ranges import join_ranges
from feedline.plan._types import Ids


class PlannedPool(NamedTuple):
    start: int
    cut: Cut
    turns: PoolTurns
    lengths: NDArray[Any] | None
    detail: list[Any]  # without the present cut's entry

    @property
    def turn_count(self) -> int:
        return len(self.turns.starts)

    def place(self, taken: int) -> tuple[int, Any]:
        """The position and detail of a cursor."""
        if taken == self.turn_count:
            return self.start + self.cut.rows, None
        return self.start, [*self.detail, [*self.cut, taken]]


class StepRows:
    """A step's rows, from some turns of each of its pools."""

    def __init__(self, pieces: list[tuple[PlannedPool, slice]], lanes: tuple[Order, Pass] | None) -> None:
        self._pieces, self._lanes = pieces, lanes
        self._members = [pool.turns.rows_of(turns) for pool, turns in pieces]
        self.count = sum(map(len, self._members))

    @functools.cached_property
    def positions(self) -> Ids:
        parts = [pool.start + rows for (pool, _), rows in zip(self._pieces, self._members, strict=True)]
        positions = np.concatenate(parts)
        return positions if self._lanes is None else _sort_by_lane(positions, *self._lanes)

    @functools.cached_property
    def edges(self) -> Ids:
        """Of its batches."""
        sizes = [[0]]
        for pool, turns in self._pieces:
            batches = join_ranges(pool.turns.starts[turns], pool.turns.stops[turns] - pool.turns.starts[turns])
            sizes.append((pool.turns.row_of(batches + 1) - pool.turns.row_of(batches)).tolist())
        return np.cumsum(list(itertools.chain.from_iterable(sizes)))

    @functools.cached_property
    def ceilings(self) -> NDArray[np.float64]:
        """How long each row's replacement may be. The limit holds even if all rows of a batch are replaced."""
        pairs = zip(self._pieces, self._members, strict=True)
        lengths = np.concatenate([pool.lengths[rows] for (pool, _), rows in pairs if pool.lengths is not None])
        cut, starts, counts = self._pieces[0][0].cut, self.edges[:-1], np.diff(self.edges)
        costs = (ticks := Ticks(cut.limit)).of(lengths)
        if cut.padded:  # a lone row sets its batch's length, and may be the shortest of its group
            longest = np.maximum.reduceat(np.where(lengths > 0, lengths, ticks.to_lengths(costs)), starts)
            return np.repeat(np.where(counts > 1, longest, cut.limit), counts)
        spare = (ticks.limit - np.add.reduceat(costs, starts)) // counts
        ceilings: NDArray[np.float64] = np.maximum(lengths, ticks.to_lengths(costs + np.repeat(spare, counts)))
        return ceilings


def _sort_by_lane(positions: Ids, order: Order, at: Pass) -> Ids:
    """So that each rank's slice reads few lanes. Rows that have no lane are spread over the ranks."""
    keys = np.empty(len(positions), np.int64)
    for route in order.routes(positions, at):
        if lanes := route.order.lanes:
            keys[route.rows] = bit_reversal(lanes)[route.positions % lanes] * (MOST_LANES // lanes)
        else:
            keys[route.rows] = fold_each(0, route.positions) % np.uint64(MOST_LANES)
    return positions[np.argsort(keys, kind="stable")]
