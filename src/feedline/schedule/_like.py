"""Steps of like samples, under `group_by` and `batch_tokens`.

A cursor's position is the start of its pool. Inside a pool, its detail is the hashes of the pool's groups and lengths,
followed by `[*cut, turns taken]` for each `Cut` that the pool has had. So any resume plans just one pool. Under
`group_by` a pool is a whole pass. Without it, pools are small and a step may take batches from several.
"""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from feedline.batching._like_samples import Cut, LikeSamples, PoolSamples, PoolTurns, digest_pool, plan_turns
from feedline.dataset._order import Draw, Order, Pass, PassCache, SourceRemoved
from feedline.errors import ConfigError, StateError
from feedline.plan._keys import fold
from feedline.plan._types import Ids, as_ids
from feedline.schedule._base import LIKE_FORMAT, Cursor, Rows, Schedule, Step
from feedline.schedule._like_rows import PlannedPool, StepRows

_MOST_EMPTY_POOLS = 16  # in a row, on endless data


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

    def _pool(self, at: Pass, start: int, detail: Any) -> tuple[PlannedPool, int]:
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

    def _plan_pool(self, at: Pass, start: int, earlier: list[tuple[Cut, int]], rows: int | None) -> PlannedPool:
        order = self._order_at(start)

        def ids_at(first: int, stop: int) -> Ids:
            return order.draw(np.arange(first, stop), at).ids

        end = order.end_of_pass(start)
        if rows is None:
            rows = self.policy.count_pool(ids_at, start, end)
            # With one set of weights to a pool, a state is enough to plan it again after a mix's schedule was edited.
            rows = min(rows, (order.next_change(start, at) or 2**63) - start)
        cut = self.policy.cut_of(rows)
        groups, lengths = self.policy.look_up(ids_at, start, [*(one for one, _ in earlier), cut])
        pool = PoolSamples(groups, lengths, fold(at.key, "batches", start) if order.shuffled else None, end is None)
        detail = [*digest_pool(pool), *([*one, taken] for one, taken in earlier)]
        return PlannedPool(start, cut, plan_turns(pool, earlier, cut), lengths, detail)

    def _pools_from(self, cursor: Cursor) -> Iterator[tuple[PlannedPool, int]]:
        """The pools that have turns left in the cursor's epoch, or on endless data all that follow."""
        at, position, detail, empty = self.pass_at(cursor), cursor.position, cursor.detail, 0
        while position != self.order.size:
            pool, taken = self._pool(at, position, detail)
            if taken < pool.turn_count:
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
            if (turns := turns + pool.turn_count - taken) // each >= (most or 2**63):
                break
        return turns // each if self._drops else -(-turns // each)

    def _take(self, cursor: Cursor, steps: int) -> Iterator[tuple[PlannedPool, slice]]:
        """The turns of some steps, or of fewer if the epoch ends."""
        wanted = steps * self.policy.turns_a_step
        for pool, taken in self._pools_from(cursor):
            stop = min(taken + wanted, pool.turn_count)
            yield pool, slice(taken, stop)
            if not (wanted := wanted - (stop - taken)):
                return

    def _after(self, cursor: Cursor, steps: int, pool: PlannedPool, taken: int) -> Cursor:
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
            rows = StepRows(pieces, (order, self.pass_at(cursor)) if by_rows and order.lanes else None)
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

    def get_turns(self) -> PoolTurns:
        """Those of the anchor's pool."""
        return self._pool(self.pass_at(self.anchor), self.anchor.position, self.anchor.detail)[0].turns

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
                as_saved = self.order.without_changes_after(cursor.position).with_saved_weights(saved)
            except SourceRemoved as error:
                raise StateError(
                    f"the mix's source {error.args[0]!r} has rows in batches that were planned before the state was "
                    "saved; keep it with weight 0 for this run, and remove it once they have come"
                ) from None
            wanted, twin.order = twin.order, as_saved.restore(saved, cursor.position, self.fingerprint, "the data")
            twin._resume_pool(self.order, wanted)
        if not self.endless and twin.anchor.has_moved:
            twin.anchor = twin._or_next_epoch(twin.anchor)
        return twin

    def _resume_pool(self, fresh: Order, wanted: Order) -> None:
        """Checks the anchor's pool, and ends it as soon as can be if a mix has changed.

        `self.order` is the order as it was saved, `fresh` the present one, and `wanted` that one restored at the pool.
        """
        at, (_, _, start, detail) = self.pass_at(self.anchor), self.anchor
        pool, taken = self._pool(at, start, detail)
        nested = " (a change to the schedule of a mix inside a mix has this effect too)" * (wanted.recipe() == "mix")
        if pool.detail[0] != detail[0]:
            raise StateError(
                f"group_by puts the samples into other groups than when the state was saved{nested}; "
                "give it as before, and change it only at the start of a pass"
            )
        if detail[1] and pool.detail[1] != detail[1]:
            raise StateError(
                f"the samples' lengths have changed since the state was saved{nested}; measure them as before"
            )
        starts_alike = wanted.save(start, at, self.fingerprint) == self.order.save(start, at, self.fingerprint)
        if starts_alike and (wanted.next_change(start, at) or 2**63) >= start + pool.cut.rows:
            self.order = wanted
            return
        rows = pool.turns.count_reached(taken)
        then = self.order.save(end := start + rows, at, self.fingerprint)
        later = fresh.restore(then, end, self.fingerprint, "the dataset")
        if rows != pool.cut.rows:
            entries = [entry for entry in detail[2:] if entry[-1]]
            self.anchor = self.anchor._replace(detail=[*detail[:2], *entries, [*self.policy.cut_of(rows), 0]])
            pool, taken = self._pool(at, start, self.anchor.detail)
        self._change = _MixChange(end, later, self.anchor)
        if steps := -((taken - pool.turn_count) // self.policy.turns_a_step):
            self._change = _MixChange(end, later, self.advance(self.anchor, steps))
