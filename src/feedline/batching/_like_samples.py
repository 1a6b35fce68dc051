"""`group_by` and `batch_tokens`: which rows of a pool make a batch, and which batches a step.

Without `batch_tokens`, each row counts as a batch of its own, and a step takes a global batch size of them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.dataset._content import Content, digest
from feedline.dataset._lengths import length_lookup, lengths_digest
from feedline.errors import ConfigError, StateError
from feedline.plan import _batches, _budget
from feedline.plan._keys import fold_each
from feedline.plan._ranges import join_ranges
from feedline.plan._types import Ids

_AT_ONCE = 1 << 18
# A mix has no passes. Under `group_by`, as many rows as it has samples count as one, within these bounds.
_MIX_ROWS = (1 << 17, 1 << 24)
_LEAST_MIX_BATCHES = 64


class Cut(NamedTuple):
    """All that decides the turns of a pool, beside its samples. States record it."""

    rows: int  # of the pool, which a change to a mix ends early
    limit: float  # 0 without `batch_tokens`
    padded: int
    width: int  # the most batches in a turn
    drops: int  # whether a group's short turn is left out


class PoolSamples(NamedTuple):
    groups: NDArray[Any] | None
    lengths: NDArray[Any] | None
    key: int | None  # `None` if the data is not shuffled
    is_mix: bool


class PoolTurns(NamedTuple):
    """Runs of batches in the order that they come: whole steps under `group_by`, and otherwise single batches."""

    members: Ids  # the pool's rows, batch after batch
    edges: Ids | None  # of the batches in `members`; `None` if each is one row
    starts: Ids  # each turn's first batch
    stops: Ids
    reached: int  # the pool's rows up to the last that an earlier cut gave
    small_groups: Ids  # the rows of each group that is too small for one turn, in a pool that is cut for the first time

    def row_of(self, batches: Ids) -> Ids:
        return batches if self.edges is None else self.edges[batches]

    def count_rows(self) -> Ids:
        return self.row_of(self.stops) - self.row_of(self.starts)

    def rows_of(self, turns: slice) -> Ids:
        firsts = self.row_of(self.starts[turns])
        return self.members[join_ranges(firsts, self.row_of(self.stops[turns]) - firsts)]

    def count_reached(self, taken: int) -> int:
        """The pool's rows up to the last that has been given."""
        return max(self.reached, int(self.rows_of(slice(taken)).max(initial=-1)) + 1)


class SampleTraits:
    """Each sample's group and length, where the loader's arguments ask for them. Making it checks all lengths."""

    def __init__(self, content: Content, groups: NDArray[Any] | None, limit: float | None, *, padded: bool) -> None:
        self.content, self.groups, self.limit, self.padded = content, groups, limit or 0, padded
        hashes = [] if groups is None else [lengths_digest(groups)]
        self.lengths_of = length_lookup(content) if limit else None
        if limit and self.lengths_of is None:
            raise ConfigError(
                "batch_tokens needs each sample's length, which this data does not record; write "
                'ds.measure("duration").shuffle(), with a column\'s name, an array, or a function of the sample'
            )
        for start in range(0, content.size, _AT_ONCE) if self.lengths_of else ():
            hashes.append(lengths_digest(self._checked_lengths(np.arange(start, min(start + _AT_ONCE, content.size)))))
        self.digest = digest(*hashes)[:8]

    def _checked_lengths(self, ids: Ids) -> NDArray[Any]:
        assert self.lengths_of is not None
        lengths = self.lengths_of(ids)
        if (longest := lengths.max().item()) > self.limit:
            raise ConfigError(
                f"{self.content.describe(int(ids[lengths.argmax()]))} has length {longest:,}, more than "
                f"batch_tokens={self.limit}; raise the limit, or leave out or cut up the long samples"
            )
        return lengths


class LikeSamples:
    """`width` is the batches in a step: ranks x accumulate under `batch_tokens`, and otherwise its rows."""

    def __init__(self, traits: SampleTraits, width: int, tail: str) -> None:
        self.traits, self.width, self.tail = traits, width, tail
        self.is_grouped = traits.groups is not None
        self.turns_a_step = 1 if self.is_grouped else width

    def cut_of(self, rows: int) -> Cut:
        drops = self.is_grouped and self.tail == "drop"
        return Cut(rows, self.traits.limit, int(self.traits.padded), self.width // self.turns_a_step, int(drops))

    def count_pool(self, ids_at: Callable[[int, int], Ids], start: int, end_of_pass: int | None) -> int:
        """The rows of the pool that begins at position `start`. `ids_at(a, b)` gives the ids at positions a to b."""
        samples, lengths_of = self.traits.content.size, self.traits.lengths_of
        if self.is_grouped:
            return min(max(samples, _MIX_ROWS[0]), _MIX_ROWS[1]) if end_of_pass is None else end_of_pass - start
        ticks = _batches.Ticks(self.traits.limit)

        def count(batches: int, end: int | None) -> int:
            assert lengths_of is not None
            budget = batches * ticks.limit // _budget.POOL_STEPS
            return len(_budget.pool_costs(lambda a, b: ticks.of(lengths_of(ids_at(a, b))), start, end, budget))

        if end_of_pass is not None or not self.traits.padded:
            return count(_batches.SORTED_BATCHES, end_of_pass)
        # Sorting many passes of a small mix together would fill each batch with copies of a few samples.
        return max(count(_batches.SORTED_BATCHES, start + samples), count(_LEAST_MIX_BATCHES, None))

    def look_up(self, ids_at: Callable[[int, int], Ids], start: int, cuts: Sequence[Cut]) -> tuple[Any, Any]:
        """The groups and lengths of a pool's rows, as far as `cuts` need them."""
        groups, lengths_of, stop = self.traits.groups, None, start + cuts[0].rows
        if any(cut.limit for cut in cuts) and not (lengths_of := length_lookup(self.traits.content)):
            raise StateError("the state was saved under batch_tokens, so the data needs its lengths; measure it again")
        found: tuple[list[Any], list[Any]] = [], []
        for first in range(start, stop, _AT_ONCE):
            ids = ids_at(first, min(first + _AT_ONCE, stop))
            if groups is not None:
                found[0].append(groups[ids])
            if lengths_of is not None:
                found[1].append(lengths_of(ids))
        return np.concatenate(found[0]) if found[0] else None, np.concatenate(found[1]) if found[1] else None


class _GroupQueues:
    """Some rows of a pool as batches, listed group after group, and how far each group has come."""

    def __init__(self, pool: PoolSamples, rows: Ids, cut: Cut, reached: int) -> None:
        self._pool, self.cut, self.reached = pool, cut, reached
        groups = np.zeros(len(rows), np.uint8) if pool.groups is None else pool.groups[rows]
        self.members = self._in_order = rows[order := _batches.stable_order(groups)]
        self.edges, runs = None, _batches.run_edges(groups[order])
        self._sizes = np.diff(runs)
        if cut.limit and len(rows):
            assert pool.lengths is not None
            ticks = _batches.Ticks(cut.limit)
            costs = ticks.of(pool.lengths[rows])
            if cut.padded:
                order, self.edges = _batches.cut_by_length(costs, groups, ticks.limit, pool.key)
            else:
                order, self.edges = _batches.cut_in_order(costs, groups, ticks.limit)
            self.members, runs = rows[order], np.searchsorted(self.edges, runs)
        self._next, self._ends = runs[:-1].copy(), runs[1:]

    def turns(self, cut: Cut) -> PoolTurns:
        """A turn comes about where its rows lie in the order, which spreads each group over the pool."""
        starts, stops = _batches.deal(self._next, self._ends, cut.width, drops=bool(cut.drops))
        is_small = (self._ends - self._next < cut.width) & (not self.reached)
        turns = PoolTurns(self.members, self.edges, starts, stops, self.reached, self._sizes[is_small])
        rows, counts = turns.row_of(turns.starts), turns.count_rows()
        if self._pool.is_mix:  # no turn runs ahead of the others, so that the pool can end soon if the weights change
            rows = rows + counts - 1
        elif self._pool.key is not None:  # or every small group would come near the start
            rows = rows + (fold_each(self._pool.key, self._in_order[rows]) >> np.uint64(1)).astype(np.int64) % counts
        order = np.argsort(self._in_order[rows])
        return turns._replace(starts=turns.starts[order], stops=turns.stops[order])

    def take(self, cut: Cut, count: int) -> None:
        turns = self.turns(cut)
        self.reached = turns.count_reached(count)
        np.maximum.at(self._next, np.searchsorted(self._ends, turns.starts[:count], "right"), turns.stops[:count])

    def rows_left(self) -> Ids:
        bounds = (self._next, self._ends) if self.edges is None else (self.edges[self._next], self.edges[self._ends])
        return np.sort(self.members[join_ranges(bounds[0], bounds[1] - bounds[0])])


def plan_turns(pool: PoolSamples, earlier: Sequence[tuple[Cut, int]], cut: Cut) -> PoolTurns:
    """The turns under `cut` of the rows that are left once some turns were taken under each earlier one."""
    first = earlier[0][0] if earlier else cut
    batches = _GroupQueues(pool, np.arange(first.rows), first, 0)
    for one, taken in (*earlier, (cut, 0)):
        if one[:3] != batches.cut[:3]:  # another topology keeps the batches
            left = batches.rows_left()
            batches = _GroupQueues(pool, left[left < one.rows], one, batches.reached)
        if taken:
            batches.take(one, taken)
    return batches.turns(cut)


def digest_pool(pool: PoolSamples) -> list[str]:
    """Hashes of the groups and of the lengths. A group is named by its first row, since its number means nothing."""
    hashes = ["", ""]
    if pool.groups is not None:
        firsts = np.full(int(pool.groups.max()) + 1, len(pool.groups))
        np.minimum.at(firsts, pool.groups, np.arange(len(pool.groups)))
        hashes[0] = lengths_digest(firsts[pool.groups])[:8]
    if pool.lengths is not None:
        hashes[1] = lengths_digest(pool.lengths.astype(np.float64))[:8]
    return hashes
