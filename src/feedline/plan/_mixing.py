"""Which source each position of a mix draws from.

Positions fall into periods. A period holds exactly each source's share, in a keyed order. A source's k-th turn takes
its k-th item, so one count for each source says how far a mix has come.
"""

import math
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
