"""Steps of like samples, under `group_by` and `batch_tokens`.

A cursor's position is the start of its pool. Inside a pool, its detail is the hashes of the pool's groups and lengths,
followed by `[*cut, turns taken]` for each `Cut` that the pool has had. So any resume plans just one pool. Under
`group_by` a pool is a whole pass. Without it, pools are small and a step may take batches from several.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from feedline.batching._like_samples import Cut, LikeSamples, PoolSamples, PoolTurns, digest_pool, plan_turns
from feedline.dataset._order import Draw, Order, Pass, PassCache, SourceRemoved
from feedline.errors import ConfigError, StateError
from feedline.plan._batches import Ticks, join_ranges
from feedline.plan._keys import fold, fold_each
from feedline.plan._lanes import MOST_LANES, bit_reversal
from feedline.plan._types import Ids, as_ids
from feedline.schedule._base import LIKE_FORMAT, START, Cursor, Rows, Schedule, Step

_MOST_EMPTY_POOLS = 16  # in a row, on endless data


class _PlannedPool(NamedTuple):
    start: int
    cut: Cut
    turns: PoolTurns
    lengths: NDArray[Any] | None
    detail: list[Any]  # without the present cut's entry

    @property
    def count_turns(self) -> int:
        return len(self.turns.starts)

    def place(self, taken: int) -> tuple[int, Any]:
        """The position and detail of a cursor."""
        if taken == self.count_turns:
            return self.start + self.cut.rows, None
        return self.start, [*self.detail, [*self.cut, taken]]


class _StepRows:
    """A step's rows, from some turns of each of its pools."""

    def __init__(self, pieces: list[tuple[_PlannedPool, slice]], lanes: tuple[Order, Pass] | None) -> None:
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
        if cut.padded:
            return np.repeat(np.maximum.reduceat(lengths, starts), counts).astype(np.float64)
        costs = (ticks := Ticks(cut.limit)).of(lengths)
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


class _MixChange(NamedTuple):
    """The pool under way ends with the old weights, and `order` applies from `position` on."""

    position: int
    order: Order
    first_step: Cursor  # that needs nothing of the old order


class LikeSchedule(Schedule):
    def __init__(
        self,
        order: Order,
        fingerprint: str,
        seed: int,
        steps_per_epoch: int | None,
        policy: LikeSamples,
        *,
        replacements: bool,
    ) -> None:
        super().__init__(order, fingerprint, seed, steps_per_epoch)
        self.policy, traits = policy, policy.traits
        self._drops, self._gives_ceilings = policy.tail == "drop", replacements and bool(traits.limit)
        self.settings = [
            traits.digest,
            traits.limit,
            int(traits.padded),
            policy.width,
            int(self._drops),
            steps_per_epoch,
        ]
        self._pools, self._lengths = PassCache(), PassCache()
        self._change: _MixChange | None = None

    def state_format(self) -> int:
        return LIKE_FORMAT

    def _order_at(self, position: int) -> Order:
        return self._change.order if self._change and position >= self._change.position else self.order

    def _pool(self, at: Pass, start: int, detail: Any) -> tuple[_PlannedPool, int]:
        """The pool at a place, and how many of its turns under the present cut are past."""
        cuts, rows, taken = [(Cut(*entry[:-1]), entry[-1]) for entry in (detail or ())[2:]], None, 0
        if cuts:
            rows = cuts[-1][0].rows
            if cuts[-1][0] == self.policy.cut_of(rows):
                taken = cuts.pop()[1]
            cuts = [(cut, count) for cut, count in cuts if count]
        name: Any = (at, start, *cuts, rows if cuts else None)
        pool = self._pools.get(name, lambda _: self._plan_pool(at, start, cuts, rows))
        return pool, taken

    def _plan_pool(self, at: Pass, start: int, earlier: list[tuple[Cut, int]], rows: int | None) -> _PlannedPool:
        order = self._order_at(start)

        def ids_at(first: int, stop: int) -> Ids:
            return order.draw(np.arange(first, stop), at).ids

        end = order.end_of_pass(start)
        cut = self.policy.cut_of(rows or self.policy.count_pool(ids_at, start, end))
        groups, lengths = self.policy.look_up(ids_at, start, [*(one for one, _ in earlier), cut])
        pool = PoolSamples(groups, lengths, fold(at.key, "batches", start) if order.shuffled else None, end is None)
        detail = [*digest_pool(pool), *([*one, taken] for one, taken in earlier)]
        return _PlannedPool(start, cut, plan_turns(pool, earlier, cut), lengths, detail)

    def _pools_from(self, cursor: Cursor) -> Iterator[tuple[_PlannedPool, int]]:
        """The pools that have turns left in the cursor's epoch, or on endless data all that follow."""
        at, position, detail, empty = self.pass_at(cursor), cursor.position, cursor.detail, 0
        while position != self.order.size:
            pool, taken = self._pool(at, position, detail)
            if taken < pool.count_turns:
                empty = 0
                yield pool, taken
            elif self.endless and (empty := empty + 1) == _MOST_EMPTY_POOLS:
                raise self._no_step()
            position, detail = position + pool.cut.rows, None

    def _no_step(self) -> ConfigError:
        unit = "batches" if self.policy.traits.limit else "rows"
        return ConfigError(
            f'tail="drop" leaves no step, since {"no group has" if self.policy.is_grouped else "the data lacks"} the '
            f'{self.policy.width} {unit} that one takes; use smaller steps, or tail="pad" and with_info=True'
        )

    def _count_steps(self, cursor: Cursor, most: int | None = None) -> int:
        """Those left in a finite epoch. Counting stops once there are `most`."""
        turns, each = 0, self.policy.turns_a_step
        for pool, taken in self._pools_from(cursor):
            if (turns := turns + pool.count_turns - taken) // each >= (most or 2**63):
                break
        return turns // each if self._drops else -(-turns // each)

    def _take(self, cursor: Cursor, steps: int) -> Iterator[tuple[_PlannedPool, slice]]:
        """The turns of some steps, or of fewer if the epoch ends."""
        wanted = steps * self.policy.turns_a_step
        for pool, taken in self._pools_from(cursor):
            stop = min(taken + wanted, pool.count_turns)
            yield pool, slice(taken, stop)
            if not (wanted := wanted - (stop - taken)):
                return

    def _after(self, cursor: Cursor, steps: int, pool: _PlannedPool, taken: int) -> Cursor:
        if self.endless:
            return self.next_on_endless(cursor, steps, *pool.place(taken))
        return self._or_next_epoch(Cursor(cursor.epoch, cursor.step + steps, *pool.place(taken)))

    def _or_next_epoch(self, cursor: Cursor) -> Cursor:
        is_over = cursor.position == self.order.size or (self._drops and not self._count_steps(cursor, 1))
        return Cursor(cursor.epoch + 1, 0, 0) if is_over else cursor

    def walk(self, cursor: Cursor) -> Iterator[Step]:
        by_rows = not self.policy.traits.limit
        while True:
            if not (self.endless or cursor.step or self._count_steps(cursor, 1)):
                raise self._no_step()
            pieces = list(self._take(cursor, 1))
            order = self._order_at(pieces[0][0].start)
            rows = _StepRows(pieces, (order, self.pass_at(cursor)) if by_rows and order.lanes else None)
            after = self._after(cursor, 1, pieces[-1][0], pieces[-1][1].stop)
            size = self.policy.width if by_rows and self.policy.tail == "pad" else rows.count
            yield Step(cursor, after, rows.count, size, rows)
            cursor = after

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        while steps:
            if not (here := steps if self.endless else min(steps, self._count_steps(cursor, steps))):
                raise self._no_step()
            [(pool, turns)] = collections.deque(self._take(cursor, here), maxlen=1)
            cursor, steps = self._after(cursor, here, pool, turns.stop), steps - here
        return cursor

    def length(self, epoch: int) -> int | None:
        if self.endless:
            return self.steps_per_epoch
        start = next((one for one in (self.anchor, self._since) if one.epoch == epoch), Cursor(epoch, 0, 0))
        name: Any = repr(start)
        return int(self._lengths.get(name, lambda _: start.step + self._count_steps(start)))

    def count_turn_rows(self) -> Ids:
        """The rows of each turn in the anchor's pool."""
        return self._pool(self.pass_at(self.anchor), self.anchor.position, self.anchor.detail)[0].turns.count_rows()

    def _draw(self, positions: Ids, at: Pass) -> Draw:
        if self._change is None:
            return self.order.draw(positions, at)
        is_new = positions >= self._change.position
        old, new = self.order.draw(positions[~is_new], at), self._change.order.draw(positions[is_new], at)
        places = np.argsort(np.argsort(is_new, kind="stable"))
        ids, keys, passes = (np.concatenate(pair)[places] for pair in zip(old[:3], new[:3], strict=True))
        return Draw(ids, keys, passes, (new if is_new[0] else old).pass_number)

    def rows(self, picks: Sequence[tuple[Step, range | Ids]]) -> Rows:
        chosen = [(step.extra, as_ids(rows) % step.rows) for step, rows in picks]
        positions = np.concatenate([step.positions[rows] for step, rows in chosen])
        ceilings = np.concatenate([step.ceilings[rows] for step, rows in chosen]) if self._gives_ceilings else None
        return Rows(*self._draw(positions, self.pass_at(picks[0][0].at)), ceilings=ceilings)

    def edges(self, step: Step, shares: int) -> Ids | None:
        if not self.policy.traits.limit:
            return None
        filler = np.arange(1, shares + 2 - len(step.extra.edges)) * (self.policy.tail == "pad")
        return np.concatenate([step.extra.edges, step.rows + filler])

    def may_lead(self, start: Cursor, end: Cursor) -> bool:
        """Each of its states records the settings, so only a change to a mix is left to find."""
        with contextlib.suppress(ConfigError):
            self.check_reach(start)
            return self._change is None
        return False

    def with_history(self, saved: Cursor, since: Cursor | None) -> Self:
        return super().with_history(saved, since) if since and saved == self.anchor else self.with_since(self.anchor)

    def since_to_save(self, cursor: Cursor) -> Cursor:
        return self._change.first_step if self._change and cursor.position >= self._change.position else self._since

    def starting_epoch(self, epoch: int) -> Self:
        if self._change:  # pools that are planned anew need not end where the new weights begin
            self._change.order.save(0, self.pass_at(self.anchor), self.fingerprint)
        return super().starting_epoch(epoch)

    def save(self, cursor: Cursor) -> list[Any]:
        return self._order_at(cursor.position).save(cursor.position, self.pass_at(cursor), self.fingerprint)

    def restore(self, cursor: Cursor, saved: list[Any]) -> Self:
        twin = super().restore(cursor, saved)
        twin._pools, twin._lengths, twin._change = PassCache(), PassCache(), None
        if cursor.detail:
            try:
                as_saved = self.order.with_saved_weights(saved)
            except SourceRemoved as error:
                raise StateError(
                    f"the mix's source {error.args[0]!r} has rows in batches that were planned before the state was "
                    "saved; keep it with weight 0 for this run, and remove it once they have come"
                ) from None
            twin.order = as_saved.restore(saved, cursor.position, self.fingerprint, "the data")
            twin._resume_pool(self.order)
        if not self.endless and twin.anchor[1:3] != START[1:3]:
            twin.anchor = twin._or_next_epoch(twin.anchor)
        return twin

    def _resume_pool(self, wanted: Order) -> None:
        """Checks the anchor's pool, and ends it as soon as can be if the `wanted` order is a mix that has changed."""
        at, (_, _, start, detail) = self.pass_at(self.anchor), self.anchor
        pool, taken = self._pool(at, start, detail)
        if pool.detail[0] != detail[0]:
            raise StateError(
                "group_by puts the samples into other groups than when the state was saved; "
                "give it as before, and change it only at the start of a pass"
            )
        if detail[1] and pool.detail[1] != detail[1]:
            raise StateError("the samples' lengths have changed since the state was saved; measure them as before")
        if not self.endless:
            return
        rows = pool.turns.count_reached(taken)
        then = self.order.save(end := start + rows, at, self.fingerprint)
        later = wanted.restore(then, end, self.fingerprint, "the dataset")
        if later.save(end, at, self.fingerprint) == then:
            return
        if rows != pool.cut.rows:
            entries = [entry for entry in detail[2:] if entry[-1]]
            self.anchor = self.anchor._replace(detail=[*detail[:2], *entries, [*self.policy.cut_of(rows), 0]])
            pool, taken = self._pool(at, start, self.anchor.detail)
        self._change = _MixChange(end, later, self.anchor)
        if steps := -((taken - pool.count_turns) // self.policy.turns_a_step):
            self._change = _MixChange(end, later, self.advance(self.anchor, steps))
