"""Steps of at most `global_batch_tokens` tokens.

A cursor's position is the start of its pool. Inside a pool, its detail is a hash of the pool's lengths followed by a
`[budget, steps taken]` pair for each budget that the pool has been cut with. So any resume plans just one pool.
"""

import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from feedline.dataset._dataset import Dataset
from feedline.dataset._lengths import length_lookup, lengths_digest
from feedline.dataset._mix import Mixed
from feedline.dataset._order import Order, PassCache
from feedline.dataset._repeat import Repeated
from feedline.dataset._stream import Stream
from feedline.errors import ConfigError, StateError
from feedline.plan import _budget
from feedline.plan._keys import fold
from feedline.plan._types import Ids
from feedline.schedule._base import Cursor, Rows, Schedule, Step
from feedline.topology._shard import as_ids

# Larger data is checked against the budget a pool at a time, so that starting stays quick.
_CHECKED_UP_FRONT = 1 << 24
_SCAN = 1 << 16


class _PoolPlan(NamedTuple):
    costs: Ids
    steps: list[Ids]  # indices into `costs`, for the rows that earlier budgets left
    detail: list[Any]  # without the present budget's pair


class _Arranged:
    """A step's rows in their final order, worked out on demand since skipped steps never need it."""

    def __init__(self, costs: Ids, members: Ids, lane_ranks: Ids | None) -> None:
        self._costs, self._members, self._lane_ranks = costs, members, lane_ranks

    @functools.cached_property
    def members(self) -> Ids:
        if self._lane_ranks is not None:
            return self._members[np.argsort(self._lane_ranks[self._members])]
        return self._members[_budget.balanced_order(self._costs[self._members])]

    @property
    def costs(self) -> Ids:
        return self._costs[self.members]


class TokenSchedule(Schedule):
    def __init__(
        self, dataset: Dataset, fingerprint: str, seed: int, steps_per_epoch: int | None, budget: int, tail: str
    ) -> None:
        super().__init__(dataset._order, fingerprint, seed, steps_per_epoch)
        if isinstance(self.order, Stream):
            raise ConfigError("global_batch_tokens needs random access, which a stream lacks; use global_batch_size")
        self._content, self._budget, self._tail = dataset._content, budget, tail
        lookup = length_lookup(self._content)
        if lookup is None:
            raise ConfigError(
                "global_batch_tokens needs each sample's length, which this data does not record; "
                'write ds.measure(lambda sample: len(sample["tokens"]), cache_key="...").shuffle()'
            )
        self._lookup = lookup
        self._pools, self._lengths = PassCache(), PassCache()
        # After a mix's weights change, the pool under way ends with the old order. This is where the new one starts.
        self._later: tuple[int, Order] | None = None
        if (size := self._content.size) <= _CHECKED_UP_FRONT:
            for start in range(0, size, _SCAN):
                self._check_fits(np.arange(start, min(start + _SCAN, size)))

    def _check_fits(self, ids: Ids) -> None:
        lengths = self._lookup(ids)
        if (longest := int(lengths.max())) > self._budget:
            raise ConfigError(
                f"{self._content.describe(int(ids[lengths.argmax()]))} has {longest:,} tokens, more than "
                f"global_batch_tokens={self._budget}; raise the budget, or filter or pack the long samples"
            )

    def _order_at(self, position: int) -> Order:
        return self._later[1] if self._later and position >= self._later[0] else self.order

    def _pool(self, cursor: Cursor) -> tuple[_PoolPlan, int]:
        """The pool that `cursor` is in, and how many of its steps under the present budget are past."""
        cuts = [tuple(cut) for cut in (cursor.detail or [None])[1:]]
        taken = cuts.pop()[1] if cuts and cuts[-1][0] == self._budget else 0
        name: Any = (self.pass_at(cursor), cursor.position, *cuts)
        return self._pools.get(name, lambda _: self._planned(cursor, cuts)), taken

    def _planned(self, cursor: Cursor, earlier: list[Any]) -> _PoolPlan:
        start, at, order = cursor.position, self.pass_at(cursor), self._order_at(cursor.position)
        costs = _budget.pool_costs(
            lambda first, stop: self._lookup(order.draw(np.arange(first, stop), at).ids),
            start,
            _end_of_pass(order, start),
            earlier[0][0] if earlier else self._budget,
        )
        key = fold(at.key, "steps", start) if order.shuffled else None
        left = np.arange(len(costs))
        ids = left if order.once else order.draw(start + left, at).ids  # they only tell copies apart
        for budget, taken in earlier:
            left = np.sort(left[np.concatenate(_budget.cut(costs[left], ids[left], budget, key)[taken:])])
        if len(overlong := left[costs[left] > self._budget]):
            self._check_fits(order.draw(start + overlong, at).ids)
        steps = [left[step] for step in _budget.cut(costs[left], ids[left], self._budget, key)]
        return _PoolPlan(costs, steps, [lengths_digest(costs)[:8], *map(list, earlier)])

    def _after(self, cursor: Cursor, pool: _PoolPlan, taken: int, steps: int) -> Cursor:
        """The cursor some steps later, which is within the pool or at its end."""
        position, detail = cursor.position + len(pool.costs), None
        if taken + steps < len(pool.steps):
            position, detail = cursor.position, [*pool.detail, [self._budget, taken + steps]]
        if self.endless:
            return self.next_on_endless(cursor, steps, position, detail)
        if position == self.order.size:
            return Cursor(cursor.epoch + 1, 0, 0)
        return Cursor(cursor.epoch, cursor.step + steps, position, detail)

    def walk(self, cursor: Cursor) -> Iterator[Step]:
        while True:
            pool, taken = self._pool(cursor)
            lane_ranks = self._lane_ranks(cursor, len(pool.costs))
            for index, members in enumerate(pool.steps[taken:], taken):
                after = self._after(cursor, pool, index, 1)
                yield Step(cursor, after, len(members), len(members), _Arranged(pool.costs, members, lane_ranks))
                cursor = after

    def _lane_ranks(self, cursor: Cursor, rows: int) -> Ids | None:
        order, start = self._order_at(cursor.position), cursor.position
        if not order.lanes:
            return None
        return np.argsort(order.by_lane(start, start + rows, np.arange(rows), self.pass_at(cursor)))

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        while steps:
            pool, taken = self._pool(cursor)
            here = min(steps, len(pool.steps) - taken)
            cursor, steps = self._after(cursor, pool, taken, here), steps - here
        return cursor

    def length(self, epoch: int) -> int | None:
        if self.endless:
            return self.steps_per_epoch
        start = self.anchor if epoch == self.anchor.epoch else Cursor(epoch, 0, 0)
        name: Any = repr(start)
        return 0 if self.is_empty() else int(self._lengths.get(name, lambda _: self._counted(start)))

    def _counted(self, cursor: Cursor) -> int:
        while True:
            pool, taken = self._pool(cursor)
            after = self._after(cursor, pool, taken, left := len(pool.steps) - taken)
            if after.epoch != cursor.epoch:
                return cursor.step + left
            cursor = after

    def locate(self, epoch: int, step: int) -> Cursor:
        if self._later and self._index(epoch, step) < self._index(self.anchor.epoch, self.anchor.step):
            self._later[1].check_reach(0)
        return super().locate(epoch, step)

    def rows(self, picks: Sequence[tuple[Step, range | Ids]]) -> Rows:
        draws = []
        for step, rows in picks:
            positions = step.at.position + step.extra.members[as_ids(rows) % step.rows]
            draws.append(self._order_at(step.at.position).draw(positions, self.pass_at(step.at)))
        ids, keys, passes, numbers = zip(*draws, strict=True)
        return Rows(np.concatenate(ids), np.concatenate(keys), np.concatenate(passes), numbers[0])

    def edges(self, step: Step, shares: int) -> Ids:
        if step.rows < shares:
            if self._tail == "pad":
                return np.arange(shares + 1)
            warnings.warn(
                f"global_batch_tokens={self._budget} gives some steps fewer rows than their {shares} shares (data "
                'ranks x accumulate), so some batches have no rows; raise the budget, or use tail="pad"',
                stacklevel=1,
            )
        return _budget.share_edges(step.extra.costs, shares)

    def save(self, cursor: Cursor) -> list[Any]:
        return self._order_at(cursor.position).save(cursor.position, self.pass_at(cursor), self.fingerprint)

    def restore(self, cursor: Cursor, saved: list[Any]) -> Self:
        twin = super().restore(cursor, saved)
        twin._pools, twin._lengths, twin._later = PassCache(), PassCache(), None
        if not cursor.detail:
            return twin
        twin.order = _with_saved_weights(self.order, saved).restore(
            saved, cursor.position, self.fingerprint, "the data"
        )
        pool, _ = twin._pool(cursor)
        if pool.detail[0] != cursor.detail[0]:
            raise StateError("the samples' lengths have changed since the state was saved; measure them as before")
        end, at = cursor.position + len(pool.costs), self.pass_at(cursor)
        then = twin.order.save(end, at, self.fingerprint)
        later = self.order.restore(then, end, self.fingerprint, "the dataset")
        if later.save(end, at, self.fingerprint) != then:
            twin._later = end, later
        return twin


def _end_of_pass(order: Order, position: int) -> int | None:
    """A pool stays within one pass, so that each pass ends before the next begins."""
    if not isinstance(order, Repeated):
        return order.size
    inside = position % order._period
    end = position - inside + (_end_of_pass(order._inner, inside) or 0)
    return end if order.size is None else min(end, order.size)


def _with_saved_weights(order: Order, saved: list[Any]) -> Order:
    if not isinstance(order, Mixed) or saved[0] != order.recipe():
        return order
    parts = {name: part._replace(share=0) for name, part in order._parts.items()}
    for name, share, _, _, inner in saved[2]:
        if share and name not in parts:
            raise StateError(
                f"the mix's source {name!r} has rows in the steps that global_batch_tokens planned before the state "
                f"was saved; keep it with weight 0 for this run, and remove it after {2 * _budget.POOL_STEPS} steps"
            )
        if share:
            parts[name] = parts[name]._replace(share=share, order=_with_saved_weights(parts[name].order, inner))
    return Mixed(parts)
