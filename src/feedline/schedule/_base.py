"""Which positions make up each step. Of the topology, it knows at most how many batches a step takes."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from feedline.dataset._order import Order, Pass, pass_of
from feedline.dataset._origin import Origin
from feedline.errors import ConfigError, StateError
from feedline.plan._types import Ids, Keys
from feedline.schedule._bookmarks import Bookmarks


class Cursor(NamedTuple):
    """The start of a step."""

    epoch: int
    step: int  # within the epoch
    position: int  # within the epoch on finite data; from the very start on endless data
    detail: Any = None  # a schedule's own lists of numbers, where a position does not say enough

    @property
    def has_moved(self) -> bool:
        """Whether rows have been given since position 0. Inside a pool, the position stays at its start."""
        return bool(self.position or self.detail)


START = Cursor(0, 0, 0)
LIKE_FORMAT = 3  # the version of states under `group_by` and `batch_tokens`


class Step(NamedTuple):
    at: Cursor
    after: Cursor  # in the next epoch, if this step is the last of its own
    rows: int  # real ones
    size: int  # with filler, where row `rows + i` copies row `i % rows`
    extra: Any = None  # the schedule's own


class Skipped(NamedTuple):
    """A failure that a stream's lane passed over, just before it gave a row."""

    row: int  # in the task
    message: str
    stage: str | None


class Rows(NamedTuple):
    ids: Ids
    keys: Keys
    passes: Keys
    pass_number: int
    # For streams: the raw items by id, and for each key the ids that may replace its row.
    items: Mapping[int, Any] | None = None
    replacements: Mapping[int, list[int]] | None = None
    origins: Mapping[int, Origin] | None = None  # for streams with shards
    skipped: Sequence[Skipped] = ()
    ceilings: NDArray[np.float64] | None = None  # under `batch_tokens`, how long each row's replacement may be

    def cut(self, start: int, stop: int) -> "Rows":
        """Some of the rows, with only the items that they need."""
        rows = self._replace(ids=self.ids[start:stop], keys=self.keys[start:stop], passes=self.passes[start:stop])
        if self.ceilings is not None:
            rows = rows._replace(ceilings=self.ceilings[start:stop])
        if not self.items:
            return rows
        spare = _only(self.replacements, rows.keys.tolist())
        ids = [*rows.ids.tolist(), *itertools.chain.from_iterable(spare.values())]
        return rows._replace(items=_only(self.items, ids), replacements=spare, origins=_only(self.origins, ids))


def _only(values: Mapping[int, Any] | None, keys: list[int]) -> dict[int, Any]:
    return {key: values[key] for key in keys if key in values} if values else {}


class Schedule(ABC):
    """Numbers the steps that a batching policy forms from an order, and finds one again from a saved cursor.

    It never changes, since a prefetcher walks it from another thread.
    """

    groups_steps = True  # whether `rows` can be asked about a step after the walk has gone past it
    blocks = False  # whether walking it waits on I/O, and so needs a thread
    settings: list[Any]  # all that decides how the order is cut into steps, as states record it

    def __init__(self, order: Order, fingerprint: str, seed: int, steps_per_epoch: int | None) -> None:
        self.order, self.fingerprint, self.seed, self.steps_per_epoch = order, fingerprint, seed, steps_per_epoch
        self.endless = order.size is None
        self.anchor = START  # a step whose position is known, though the batch size before it was another
        self._since = START  # the run's steps before this one were cut by other settings, so they cannot be found
        self.bookmarks: dict[int, Bookmarks] = {}  # which grow as it is walked, and change no step
        self._other_bookmarks: list[Any] = []  # of streams that a mix has had, and may have again
        self.assumed_epochs = 0  # those before a state that did not show whether they had the present settings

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

    def state_format(self) -> int:
        return self.order.state_format()

    def is_empty(self) -> bool:
        """Whether an epoch has no steps."""
        return self.order.size == 0

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        for step in itertools.islice(self.walk(cursor), steps):
            cursor = step.after
        return cursor

    def since(self) -> Cursor:
        """The first step from which the present settings give the run's own steps."""
        return self._since

    def since_to_save(self, cursor: Cursor) -> Cursor:
        """What the state at `cursor` says of `since`. Loading it checks that."""
        return self._since

    @abstractmethod
    def may_lead(self, start: Cursor, end: Cursor) -> bool:
        """Whether the present settings may lead from one cursor to the other, as far as constant time tells."""

    def route(self, start: Cursor, epoch: int, step: int) -> tuple[Cursor, int] | None:
        """Where to walk from, and how many steps, to reach a step from `start`; `None` if it lies before that."""
        if (epoch, step) < start[:2]:
            return None
        if not self.endless and epoch > start.epoch:
            return Cursor(epoch, 0, 0), step
        steps = (epoch - start.epoch) * (self.steps_per_epoch or 0) + step - start.step
        return (start, steps) if steps >= 0 else None

    def locate(self, epoch: int, step: int) -> Cursor:
        route = self.route(self.anchor, epoch, step) or self.route(self.since(), epoch, step)
        if route is None:
            since = self.since()
            raise ConfigError(
                f"step {step} of epoch {epoch} lies before step {since.step} of epoch {since.epoch}, by which a resume "
                "had changed the batch size, token budget, steps_per_epoch or mix; to go back, load an earlier state "
                "into a loader with the settings of that time"
            )
        found = self.advance(*route)
        if self.endless:
            self.check_reach(found)
            return found._replace(epoch=epoch)
        if found.epoch != epoch:
            raise ConfigError(f"epoch {epoch} ends before step {step}")
        return found

    def check_reach(self, cursor: Cursor) -> None:
        """Refuses a step from before a change to a mix, however deep that is nested."""
        self.save(cursor)

    def with_anchor(self, cursor: Cursor) -> Self:
        twin = copy.copy(self)
        twin.anchor = cursor
        return twin

    def with_since(self, since: Cursor) -> Self:
        twin = copy.copy(self)
        twin._since = since
        return twin

    def starting_epoch(self, epoch: int) -> Self:
        """For a jump to row 0 of an epoch. Whatever the run yielded from there on, it now yields anew."""
        self.check_reach(cursor := Cursor(epoch, 0, 0))
        twin = self.with_anchor(cursor)
        twin.assumed_epochs = min(self.assumed_epochs, epoch)
        if epoch > self.anchor.epoch:
            return twin
        return twin.with_since(self.since() if epoch and epoch > self.since().epoch else cursor)

    def with_history(self, saved: Cursor, since: Cursor | None) -> Self:
        """Completes `restore`. `since` is what the state says of it: `None` if its run has seen no change."""
        renumbered = not self.endless and saved[:3] != self.anchor[:3]
        if renumbered or not self.may_lead(since or START, self.anchor):
            return self.with_since(self.anchor)
        twin = self.with_since(since or START)
        twin.assumed_epochs = saved.epoch if since is None and not (saved.step or saved.detail) else 0
        return twin

    def save(self, cursor: Cursor) -> list[Any]:
        """The order's part of a state."""
        return self.order.save(cursor.position, self.pass_at(cursor), self.fingerprint)

    def served_by(self, services: Any) -> Self:
        """For a walk whose streams need a loader's threads and workers."""
        return self

    def save_bookmarks(self, cursor: Cursor, posts: Callable[[str], list[bytes]] | None) -> list[Any]:
        """An entry for each stream. `posts` gives what other ranks have posted on a topic."""
        return self._other_bookmarks

    def with_bookmarks(self, entries: list[Any]) -> Self:
        twin = copy.copy(self)
        twin._other_bookmarks = list({entry[0]: entry for entry in entries}.values())
        return twin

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
