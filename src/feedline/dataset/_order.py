"""In which order a dataset's samples come. An `Order` turns positions into ids and never touches a sample."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline.dataset._content import Content
from feedline.dataset._protocols import Layout
from feedline.errors import StateError
from feedline.plan._keys import fold, fold_each
from feedline.plan._sorting import Span, sorted_positions
from feedline.plan._types import Ids, Keys


class Pass(NamedTuple):
    stream: int  # a hash of the seed and of the branches taken from the root
    number: int

    @property
    def key(self) -> int:
        return fold(self.stream, self.number)


def pass_of(seed: int, number: int) -> Pass:
    return Pass(fold("seed", seed), number)


class Route(NamedTuple):
    """Some positions, as the order that decides them sees them."""

    rows: Any  # an index into the positions asked for
    order: "LeafOrder"
    positions: Ids
    at: Pass
    first_id: int


class Front(NamedTuple):
    """How far one stream of an order has come: none of its later rows lies before `position`."""

    stream: Any
    at: Pass
    position: int
    name: str | None = None  # in a mix
    first_id: int = 0


class Draw(NamedTuple):
    ids: Ids
    keys: Keys
    passes: Keys
    pass_number: int  # of the first row


class SourceRemoved(StateError):
    """Its argument names a source that a saved mix drew from, and that the present one lacks."""


class Order(ABC):
    size: int | None  # positions in a pass; `None` if endless
    shuffled = False
    lanes = 0  # the most of any part
    once = False  # whether a pass holds each sample exactly once
    streams = False  # whether any part has no random access

    @abstractmethod
    def routes(self, positions: Ids, at: Pass) -> Iterator[Route]: ...

    @abstractmethod
    def recipe(self) -> str:
        """The operations in words. States record it, so it never changes for an order that stays the same."""

    def layout(self) -> Layout | None:
        """Runs of positions that are cheap to read together."""
        return None

    def spans(self, start: int, stop: int, at: Pass) -> Iterator[Span]:
        """A run of positions, cut into runs that each lie in one pass of a shuffle with lanes, or have no lanes."""
        yield Span(start, stop, self.lanes)

    def fronts(self, position: int, at: Pass) -> Iterator[Front]:
        """One for each stream in this order, once the rows before `position` are given."""
        return iter(())

    def state_format(self) -> int:
        """The version of the states that describe this order."""
        return 1

    def even_ids(self) -> list[range]:
        """Runs of ids whose samples have all come equally often, give or take one, after a pass or an endless run."""
        return [range(self.size or 0)] if self.once else []

    def end_of_pass(self, position: int) -> int | None:
        """Where the innermost pass that holds `position` ends; `None` in a mix, whose sources have their own."""
        return self.size

    def next_change(self, position: int, at: Pass) -> int | None:
        """The first position after this one at which a mix's `schedule` changes its weights."""
        return None

    def without_changes_after(self, position: int) -> "Order":
        return self

    def with_saved_weights(self, saved: list[Any]) -> "Order":
        """This order with the mix weights that a state records. It may raise `SourceRemoved`."""
        return self

    def draw(self, positions: Ids, at: Pass) -> Draw:
        count, number = len(positions), None
        ids, keys, passes = np.empty(count, np.int64), np.empty(count, np.uint64), np.empty(count, np.uint64)
        for route in self.routes(positions, at) if count else ():
            ids[route.rows] = route.order.ids(route.positions, route.at) + route.first_id
            passes[route.rows] = key = route.at.key
            keys[route.rows] = fold_each(key, route.positions)
            number = route.at.number if number is None else number
        return Draw(ids, keys, passes, number or 0)

    def by_lane(self, start: int, stop: int, rows: Ids, at: Pass) -> Ids:
        """Entries `rows` of the global batch `range(start, stop)`, once that is stably sorted by lane."""
        spans = list(self.spans(start, stop, at))
        return sorted_positions(spans, rows) if any(span.lanes for span in spans) else start + rows

    def save(self, position: int, at: Pass, fingerprint: str) -> list[Any]:
        """This order's part of a loader state: nested lists, which checkpoint libraries keep as one value."""
        return [self.recipe(), fingerprint]

    def restore(self, saved: list[Any], position: int, fingerprint: str, name: str) -> "Order":
        """The order that goes on from a saved state."""
        self._check_recipe(saved, name)
        if saved[1] != fingerprint:
            raise StateError(
                f"the files or the selection of {name} have changed since the state was saved "
                f"(fingerprint {saved[1]}, now {fingerprint}); restore them, or start without the state"
            )
        return self

    def _check_recipe(self, saved: list[Any], name: str) -> None:
        if saved[0] != self.recipe():
            raise StateError(f"the state was saved for {name} as `{saved[0]}`, but it is now `{self.recipe()}`")


class LeafOrder(Order):
    """An order that gives ids itself. A sample's key comes from its position here."""

    @abstractmethod
    def ids(self, positions: Ids, at: Pass) -> Ids: ...

    def routes(self, positions: Ids, at: Pass) -> Iterator[Route]:
        yield Route(slice(None), self, positions, at, 0)


class Stored(LeafOrder):
    once = True

    def __init__(self, content: Content) -> None:
        self.size, self._content = content.size, content

    def ids(self, positions: Ids, at: Pass) -> Ids:
        return positions

    def recipe(self) -> str:
        return f"{self.size} samples"

    def layout(self) -> Layout | None:
        return self._content.layout()


def descend(order: Order, positions: Ids, at: Pass, rows: Any, first_id: int = 0) -> Iterator[Route]:
    """The routes of a part of a larger order, whose `rows` of the larger one's positions are these `positions`."""
    for route in order.routes(positions, at):
        outer = route.rows if isinstance(rows, slice) else rows[route.rows]
        yield route._replace(rows=outer, first_id=route.first_id + first_id)


def shift_spans(order: Order, offset: int, start: int, stop: int, at: Pass) -> Iterator[Span]:
    """The spans of a finite part that begins at `offset` of a larger order, within that one's `start` to `stop`."""
    first, last = max(start - offset, 0), min(stop - offset, order.size or 0)
    for span in order.spans(first, last, at) if first < last else ():
        yield span.inside(lambda positions: positions + offset)


class PassCache:
    """What was computed for the last few passes. A prefetcher spans two, and `batch_at` may ask for a third."""

    def __init__(self) -> None:
        self._entries: dict[Pass, Any] = {}

    def get(self, at: Pass, make: Any) -> Any:
        if (value := self._entries.get(at)) is None:
            value = make(at)
            self._entries = dict([*list(self._entries.items())[-3:], (at, value)])
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return PassCache, ()
