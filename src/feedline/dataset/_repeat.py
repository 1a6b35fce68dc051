"""Orders one after another: `repeat` and `concat`."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from feedline._checks import check_amount
from feedline.dataset._joined import group_rows, join_layouts, starts_of
from feedline.dataset._order import Order, Pass, Route, descend, shift_spans
from feedline.dataset._protocols import Layout
from feedline.errors import ConfigError
from feedline.plan._keys import fold
from feedline.plan._sorting import Span
from feedline.plan._types import Ids

_MOST_BLOCKS = 2**24  # past this a repeat has no layout, and shuffling it is a full permutation


class Repeated(Order):
    def __init__(self, inner: Order, period: int, times: float | None) -> None:
        self._inner, self._period = inner, period
        self.shuffled, self.lanes = inner.shuffled, inner.lanes
        if times is None:
            if not period:
                raise ConfigError("an empty dataset cannot go on without end")
            self.size, self._passes = None, 0
        else:
            self.size = math.floor(Fraction(str(check_amount("times", times))) * period + Fraction(1, 2))
            # Each outer pass starts a fresh inner one, so that it holds every sample the same number of times, or
            # once more.
            self._passes = -(-self.size // max(period, 1))
            if self.size >= 2**63:
                raise ConfigError(f"repeat({times}) gives more than 2**63 samples; use repeat() for endless data")

    def routes(self, positions: Ids, at: Pass) -> Iterator[Route]:
        passes, positions = np.divmod(positions, self._period)
        for number, rows in group_rows(passes):
            yield from descend(self._inner, positions[rows], self._inner_pass(at, number), rows)

    def even_ids(self) -> list[range]:
        return self._inner.even_ids() if self._inner.once else []

    def spans(self, start: int, stop: int, at: Pass) -> Iterator[Span]:
        if not self.lanes:
            yield Span(start, stop, 0)
            return
        for number in range(start // self._period, -(-stop // self._period)):
            yield from shift_spans(self._inner, number * self._period, start, stop, self._inner_pass(at, number))

    def end_of_pass(self, position: int) -> int:
        inside = position % self._period
        end = position - inside + (self._inner.end_of_pass(inside) or 0)
        return end if self.size is None else min(end, self.size)

    def _inner_pass(self, at: Pass, number: int) -> Pass:
        return Pass(at.stream, at.number * self._passes + number)

    def layout(self) -> Layout | None:
        layout = self._inner.layout()
        if layout is None or not self.size or len(layout.block_sizes) * self._passes > _MOST_BLOCKS:
            return None
        ends = np.minimum(np.cumsum(np.tile(layout.block_sizes, self._passes)), self.size)
        sizes = np.diff(ends, prepend=0)
        return layout._replace(block_sizes=sizes[sizes > 0])

    def recipe(self) -> str:
        return f"{self._inner.recipe()}.repeat({'endlessly' if self.size is None else f'to {self.size}'})"


class Chained(Order):
    """Finite orders end to end, each over its own run of ids."""

    def __init__(self, parts: Sequence[Order], first_ids: Sequence[int]) -> None:
        self._parts, self._first_ids = parts, first_ids
        self._starts = starts_of([part.size or 0 for part in parts])
        self.size, self.once = int(self._starts[-1]), all(part.once for part in parts)
        self.shuffled, self.lanes = any(part.shuffled for part in parts), max(part.lanes for part in parts)

    def routes(self, positions: Ids, at: Pass) -> Iterator[Route]:
        for index, rows in group_rows(np.searchsorted(self._starts, positions, side="right") - 1):
            inner = positions[rows] - self._starts[index]
            yield from descend(self._parts[index], inner, _branch(at, index), rows, self._first_ids[index])

    def spans(self, start: int, stop: int, at: Pass) -> Iterator[Span]:
        for index, part in enumerate(self._parts):
            yield from shift_spans(part, int(self._starts[index]), start, stop, _branch(at, index))

    def layout(self) -> Layout | None:
        return join_layouts([part.layout() for part in self._parts if part.size])

    def recipe(self) -> str:
        return f"concat({', '.join(part.recipe() for part in self._parts)})"


def _branch(at: Pass, index: int) -> Pass:
    return Pass(fold(at.stream, "concat", index), at.number)
