"""`shuffle` and `order`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline._checks import check_optional_int
from feedline.dataset._content import digest
from feedline.dataset._order import LeafOrder, Order, Pass, PassCache, pass_of
from feedline.dataset._subset import check_ids
from feedline.errors import ConfigError
from feedline.plan import _lanes
from feedline.plan._keys import fold
from feedline.plan._permutation import permute
from feedline.plan._types import Ids


def check_lanes(lanes: Any) -> int | None:
    lanes = check_optional_int("lanes", lanes, least=0)
    if lanes and (lanes & (lanes - 1) or lanes > _lanes.MOST_LANES):
        nearest = min(_lanes.floor_power_of_two(lanes), _lanes.MOST_LANES)
        raise ConfigError(f"lanes={lanes} must be 0 or a power of two up to {_lanes.MOST_LANES}, such as {nearest}")
    return lanes  # type: ignore[no-any-return]


class Shuffled(LeafOrder):
    shuffled = True
    size: int

    def __init__(self, inner: Order, size: int, lanes: int | None, window: int | None) -> None:
        self._inner, self.size, self.once = inner, size, inner.once
        self._passes = PassCache()
        lanes, window = check_lanes(lanes), check_optional_int("window", window)
        layout = None if lanes == 0 else inner.layout()
        if layout is None or not size:
            return  # each sample is a block of its own, for which lanes come to a full permutation
        blocks = len(layout.block_sizes)
        by_default = layout.wants_lanes and layout.nbytes >= _lanes.LARGE_DATA and _lanes.default_lanes(blocks) > 1
        if lanes or window or by_default:
            self.lanes = lanes or _lanes.default_lanes(blocks)
            self._window = window or _lanes.default_window(self.lanes, blocks, layout.nbytes)
            self._block_sizes = layout.block_sizes
            self._blocks_digest = digest(layout.block_sizes)[:8]

    def _lane_pass(self, at: Pass) -> _lanes.LanePass:
        return _lanes.LanePass(self._block_sizes, self.lanes, self._window, fold(at.key, "shuffle"))

    def ids(self, positions: Ids, at: Pass) -> Ids:
        if self.lanes:
            positions = self._passes.get(at, self._lane_pass).ids(positions)
        else:
            positions = permute(positions, self.size, fold(at.key, "shuffle"))
        if isinstance(self._inner, LeafOrder) and not self._inner.shuffled:
            return self._inner.ids(positions, at)
        return self._inner.draw(positions, Pass(fold(at.stream, "inner"), at.number)).ids

    def even_ids(self) -> list[range]:
        return self._inner.even_ids()

    def recipe(self) -> str:
        settings = f", window={self._window}, blocks={self._blocks_digest}" if self.lanes else ""
        return f"{self._inner.recipe()}.shuffle(lanes={self.lanes}{settings})"


class Custom(LeafOrder):
    """The ids that a function of the user's lists for each pass."""

    shuffled = True

    def __init__(self, inner: Order, size: int, fn: Callable[[int, np.random.Generator], Any]) -> None:
        self._inner, self._choices, self._fn = inner, size, fn
        self._passes = PassCache()
        self.size = None
        first = self._passes.get(pass_of(0, 0), self._table)
        self.size, self._digest = len(first), digest(first)[:8]

    def _table(self, at: Pass) -> Ids:
        what = f"the ids that order's function gave for pass {at.number}"
        try:
            values = self._fn(at.number, np.random.Generator(np.random.PCG64(fold(at.key, "order"))))
        except Exception as error:
            raise ConfigError(f"order's function failed for pass {at.number}: {error!r}") from error
        table = check_ids(values, self._choices, what)
        if self.size is not None and len(table) != self.size:
            raise ConfigError(f"{what} number {len(table)}, against {self.size} for pass 0; give equally many")
        return table

    def ids(self, positions: Ids, at: Pass) -> Ids:
        return self._inner.draw(self._passes.get(at, self._table)[positions], at).ids

    def recipe(self) -> str:
        return f"{self._inner.recipe()}.order({self.size} ids, first pass {self._digest})"
