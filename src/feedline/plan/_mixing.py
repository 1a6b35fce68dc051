"""Which source each position of a mix draws from.

Positions fall into periods. A period holds exactly each source's share, in a keyed order. A source's k-th turn takes
its k-th item, so one count for each source says how far a mix has come.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from feedline.plan._keys import fold_each
from feedline.plan._types import Ids

_USUAL_PERIOD = 2**14
_LONGEST_PERIOD = 2**18


def shares_of(weights: Sequence[float]) -> list[int]:
    """The rows of each source in the shortest period that is exact, or in a long one that rounds the weights."""
    # Through `str`, 0.1 is a tenth; the limit makes a third of 1 / 3.
    exact = [Fraction(str(weight)) for weight in weights]
    exact = [(part / sum(exact)).limit_denominator(10**9) for part in exact]
    period = math.lcm(*(part.denominator for part in exact))
    if period > _LONGEST_PERIOD:
        rarest = min(part for part in exact if part)
        period = min(_LONGEST_PERIOD, max(_USUAL_PERIOD, math.ceil(1000 / rarest)))
    return [max(1, round(part * period)) if weight else 0 for part, weight in zip(exact, weights, strict=True)]


class Mixer:
    def __init__(self, shares: Sequence[int], key: int) -> None:
        self._shares = np.array(shares, np.int64)
        self._key = key
        self._slots = np.repeat(np.arange(len(shares)), self._shares)
        self._turns = np.concatenate([np.arange(share) for share in shares])
        self._recent = (np.empty(0, np.int64), self._slots, self._turns)

    def _tables(self, periods: Ids) -> tuple[Ids, Ids]:
        """For each period and place in it: the source, and how many turns that source has had in the period."""
        known, sources, turns = self._recent
        if not np.array_equal(known, periods):
            length = len(self._slots)
            keys = fold_each(self._key, (periods[:, None] * length + np.arange(length)).ravel())
            sources = self._slots[np.argsort(keys.reshape(-1, length), axis=1)]  # the keys are distinct
            turns = np.empty(sources.shape, np.int64)
            np.put_along_axis(turns, np.argsort(sources, axis=1, kind="stable"), self._turns[None], axis=1)
            self._recent = (periods, sources, turns)
        return sources, turns

    def locate(self, positions: Ids) -> tuple[Ids, Ids]:
        """Each position's source, and its item in that source."""
        period, place = np.divmod(positions, len(self._slots))
        periods, row = np.unique(period, return_inverse=True)
        sources, turns = self._tables(periods)
        source = sources[row, place]
        return source, period * self._shares[source] + turns[row, place]

    def counts(self, position: int) -> list[int]:
        """How many items each source has given before `position`."""
        period, place = divmod(position, len(self._slots))
        sources, _ = self._tables(np.array([period]))
        counts = period * self._shares + np.bincount(sources[0, :place], minlength=len(self._shares))
        return [int(count) for count in counts]
