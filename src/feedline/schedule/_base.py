"""Which positions make up each step. Nothing here depends on the topology."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from feedline.dataset._order import Order, Pass, pass_of
from feedline.errors import ConfigError, StateError
from feedline.plan._types import Ids, Keys


class Cursor(NamedTuple):
    """The start of a step."""

    epoch: int
    step: int  # within the epoch
    position: int  # within the epoch on finite data; from the very start on endless data
    detail: Any = None  # a schedule's own lists of numbers, where a position does not say enough


class Step(NamedTuple):
    at: Cursor
    after: Cursor  # in the next epoch, if this step is the last of its own
    rows: int  # real ones
    size: int  # with filler, where row `rows + i` copies row `i % rows`
    extra: Any = None  # the schedule's own


class Rows(NamedTuple):
    ids: Ids
    keys: Keys
    passes: Keys
    pass_number: int
    # For streams: the raw items by id, and for each key the ids that may replace its row.
    items: Mapping[int, Any] | None = None
    replacements: Mapping[int, list[int]] | None = None
    origins: Mapping[int, tuple[int, int]] | None = None  # for a stream with shards: each id's shard, and its row there

    def cut(self, start: int, stop: int) -> "Rows":
        return self._replace(ids=self.ids[start:stop], keys=self.keys[start:stop], passes=self.passes[start:stop])


class Schedule(ABC):
    """Numbers the steps that a batching policy forms from an order, and finds one again from a saved cursor.

    It never changes, since a prefetcher walks it from another thread.
    """

    groups_steps = True  # whether `rows` can be asked about a step after the walk has gone past it
    blocks = False  # whether walking it waits on I/O, and so needs a thread

    def __init__(self, order: Order, fingerprint: str, seed: int, steps_per_epoch: int | None) -> None:
        self.order, self.fingerprint, self.seed, self.steps_per_epoch = order, fingerprint, seed, steps_per_epoch
        self.endless = order.size is None
        self.anchor = Cursor(0, 0, 0)  # a step whose position is known, though the batch size before it was another

    @abstractmethod
    def length(self, epoch: int) -> int | None:
        """The steps in an epoch, if they can be known."""

    @abstractmethod
    def walk(self, cursor: Cursor) -> Iterator[Step]:
        """The steps from `cursor` on, through epoch after epoch."""

    @abstractmethod
    def rows(self, picks: Sequence[tuple[Step, range | Ids]]) -> Rows:
        """The samples at some real rows of one or more steps of the same epoch."""

    def edges(self, step: Step, shares: int) -> Ids | None:
        """Where to cut a step into shares; `None` for equal counts of rows."""
        return None

    def is_empty(self) -> bool:
        """Whether an epoch has no steps."""
        return self.order.size == 0

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        for step in itertools.islice(self.walk(cursor), steps):
            cursor = step.after
        return cursor

    def locate(self, epoch: int, step: int) -> Cursor:
        anchor = self.anchor
        if self.endless:
            base = anchor if self._index(epoch, step) >= self._index(anchor.epoch, anchor.step) else Cursor(0, 0, 0)
            self.order.check_reach(base.position)
            found = self.advance(base, self._index(epoch, step) - self._index(base.epoch, base.step))
            return found._replace(epoch=epoch)
        base = anchor if epoch == anchor.epoch and step >= anchor.step else Cursor(epoch, 0, 0)
        found = self.advance(base, step - base.step)
        if found.epoch != epoch:
            raise ConfigError(f"epoch {epoch} ends before step {step}")
        return found

    def with_anchor(self, cursor: Cursor) -> Self:
        twin = copy.copy(self)
        twin.anchor = cursor
        return twin

    def save(self, cursor: Cursor) -> list[Any]:
        """The order's part of a state."""
        return self.order.save(cursor.position, self.pass_at(cursor), self.fingerprint)

    def restore(self, cursor: Cursor, saved: list[Any]) -> Self:
        """The schedule that goes on from a state. Its `anchor` is the next step."""
        twin = copy.copy(self)
        twin.order = self.order.restore(saved, cursor.position, self.fingerprint, "the dataset")
        if self.order.size is not None and cursor.position >= max(self.order.size, 1):
            raise StateError(f"the state is at row {cursor.position}, past the dataset's {self.order.size} rows")
        if self.steps_per_epoch and cursor.step >= self.steps_per_epoch:
            epochs, step = divmod(cursor.step, self.steps_per_epoch)
            cursor = cursor._replace(epoch=cursor.epoch + epochs, step=step)
        twin.anchor = cursor
        return twin

    def pass_at(self, cursor: Cursor) -> Pass:
        return pass_of(self.seed, 0 if self.endless else cursor.epoch)

    def next_on_endless(self, cursor: Cursor, steps: int, position: int, detail: Any = None) -> Cursor:
        """The cursor some steps later, with `steps_per_epoch` as labels."""
        if position >= 2**63:
            raise ConfigError(f"that step starts at row {position}, and a run ends at 2**63 rows")
        if self.steps_per_epoch is None:
            return Cursor(cursor.epoch, cursor.step + steps, position, detail)
        epochs, step = divmod(cursor.step + steps, self.steps_per_epoch)
        return Cursor(cursor.epoch + epochs, step, position, detail)

    def _index(self, epoch: int, step: int) -> int:
        return epoch * (self.steps_per_epoch or 0) + step
