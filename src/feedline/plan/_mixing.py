"""Which source each position of a mix draws from.

Positions fall into periods. A period holds exactly each source's share, in a keyed order. A source's k-th turn takes
its k-th item, so one count for each source says how far a mix has come.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from feedline.plan._keys import fold, fold_each
from feedline.plan._permutation import permute
from feedline.plan._types import Ids

_USUAL_PERIOD = 2**14
_LONGEST_PERIOD = 2**18


def shares_of(weights: Sequence[float]) -> list[int]:
    """The rows of each source in the shortest period that is exact, or in a long one that rounds the weights."""
    # Through `str`, 0.1 is a tenth; the limit makes a third of 1 / 3.
    exact = [Fraction(str(weight)) for weight in weights]
    exact = [part / sum(exact) for part in exact]
    exact = [part.limit_denominator(10**9) or part for part in exact]
    period = math.lcm(*(part.denominator for part in exact))
    if period > _LONGEST_PERIOD:
        rarest = min(part for part in exact if part)
        period = min(_LONGEST_PERIOD, max(_USUAL_PERIOD, math.ceil(1000 / rarest)))
    return [max(1, round(part * period)) if weight else 0 for part, weight in zip(exact, weights, strict=True)]


class Mixer:
    """Each period is one keyed pattern, turned by a keyed shift of its own. So no look-up needs a period's table."""

    def __init__(self, shares: Sequence[int], key: int) -> None:
        self._shares = np.array(shares, np.int64)
        self._first = np.cumsum(self._shares) - self._shares
        self._length, self._key = sum(shares), fold(key, "shifts")
        slots = np.repeat(np.arange(len(shares)), self._shares)
        self._pattern = slots[permute(np.arange(self._length), self._length, key)]
        # `source * length + place` for every place of the pattern, ascending: a source's places lie together.
        self._codes = np.sort(self._pattern * self._length + np.arange(self._length))

    def _shifts(self, periods: Ids) -> Ids:
        return (fold_each(self._key, periods) % np.uint64(self._length)).astype(np.int64)

    def _before(self, source: int | Ids, places: Ids) -> Ids:
        """How often `source` occurs before each of `places`, in the pattern laid out twice."""
        laps, places = np.divmod(places, self._length)
        within = np.searchsorted(self._codes, source * self._length + places) - self._first[source]
        counts: Ids = laps * self._shares[source] + within
        return counts

    def _given(self, source: Ids, periods: Ids, shifts: Ids, places: Ids) -> Ids:
        return periods * self._shares[source] + self._before(source, shifts + places) - self._before(source, shifts)

    def locate(self, positions: Ids) -> tuple[Ids, Ids]:
        """Each position's source, and its item in that source."""
        periods, places = np.divmod(positions, self._length)
        shifts = self._shifts(periods)
        source = self._pattern[(shifts + places) % self._length]
        return source, self._given(source, periods, shifts, places)

    def positions_of(self, source: int, items: Ids) -> Ids:
        """The inverse of `locate`."""
        periods, turns = np.divmod(items, self._shares[source])
        shifts = self._shifts(periods)
        codes = self._codes[self._first[source] + (turns + self._before(source, shifts)) % self._shares[source]]
        positions: Ids = periods * self._length + (codes - shifts) % self._length
        return positions

    def counts(self, position: int) -> list[int]:
        """How many items each source has given before `position`."""
        periods, places = np.divmod(np.array([position]), self._length)
        counts: list[int] = self._given(np.arange(len(self._shares)), periods, self._shifts(periods), places).tolist()
        return counts


class Phase(ABC):
    """A stretch of a mix with one set of weights, from position `origin` on.

    A mix has `width` slots, and position p lies in slot `p % width`. Each slot is mixed by itself, and takes the
    positions of its sources that lie in the same slot. `bases[source, slot]` items were given before `origin`.
    """

    def __init__(self, origin: int, shares: Sequence[int], bases: Ids) -> None:
        self.origin, self.shares, self.bases = origin, list(shares), bases

    @abstractmethod
    def locate(self, positions: Ids) -> tuple[Ids, Ids]:
        """Each position's source, and its position in that source."""

    @abstractmethod
    def counts(self, position: int) -> Ids:
        """As `bases`, before `position`."""


class PlainPhase(Phase):
    """One slot."""

    def __init__(self, origin: int, shares: Sequence[int], bases: Ids, key: int) -> None:
        super().__init__(origin, shares, bases)
        self._mixer = Mixer(shares, key)

    def locate(self, positions: Ids) -> tuple[Ids, Ids]:
        sources, items = self._mixer.locate(positions - self.origin)
        return sources, items + self.bases[sources, 0]

    def counts(self, position: int) -> Ids:
        return self.bases + np.array(self._mixer.counts(position - self.origin), np.int64)[:, None]

    def positions_of(self, source: int, items: Ids) -> Ids:
        """The inverse of `locate`."""
        return self._mixer.positions_of(source, items - int(self.bases[source, 0])) + self.origin


class LanePhase(Phase):
    """A slot for each lane, for mixes of streams.

    A rank must read and transform all of any lane that it touches. Were the rows mixed first and then sorted by lane,
    a source's count in each step would move the edges between ranks, and each rank would touch its neighbours' lanes.

    Every slot goes round one pattern, in which each source is spread evenly, so that slots keep in step. They start
    far apart in it, so that a step's rows are in proportion too.
    """

    def __init__(self, origin: int, shares: Sequence[int], bases: Ids, key: int) -> None:
        super().__init__(origin, shares, bases)
        self._width, self._length = bases.shape[1], (length := sum(shares))
        turns = np.concatenate([(2 * np.arange(share) + 1) * length // max(share, 1) for share in shares])
        self._pattern = np.repeat(np.arange(len(shares)), shares)[np.argsort(turns, kind="stable")]
        self._codes = np.sort(self._pattern * length + np.arange(length))
        self._sizes = np.array(shares, np.int64)
        stride = next(step for step in itertools.count(length * 618 // 1000) if math.gcd(step, length) == 1)
        self._shifts = (key % length + np.arange(self._width) * stride) % length
        self._offsets = bases - self._all_before(origin)

    def _before(self, sources: Ids, places: Ids) -> Ids:
        """How often each source occurs before its place, up to a constant for each source."""
        laps, places = np.divmod(places, self._length)
        counts: Ids = laps * self._sizes[sources] + np.searchsorted(self._codes, sources * self._length + places)
        return counts

    def _all_before(self, position: int) -> Ids:
        return self._before(np.arange(len(self.shares))[:, None], count_by_slot(position, self._width) + self._shifts)

    def locate(self, positions: Ids) -> tuple[Ids, Ids]:
        rounds, slots = np.divmod(positions, self._width)
        places = rounds + self._shifts[slots]
        sources = self._pattern[places % self._length]
        return sources, (self._offsets[sources, slots] + self._before(sources, places)) * self._width + slots

    def counts(self, position: int) -> Ids:
        return self._offsets + self._all_before(position)


def count_by_slot(position: int, width: int) -> Ids:
    """How many of the positions before `position` lie in each slot."""
    return (position + width - 1 - np.arange(width)) // width


def next_positions(counts: Ids) -> Ids:
    """From counts by slot, in the last axis: the next position of each slot."""
    positions: Ids = counts * counts.shape[-1] + np.arange(counts.shape[-1])
    return positions
