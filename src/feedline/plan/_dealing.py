"""Deals a stream's shards, or parts of them, to its lanes.

Keyed permutations of the parts lie end to end, one for each cycle, and lane l takes entries l, l + lanes, and so on.
Lanes give rows at the same rate, so they end a cycle together only if each gets about the same amount. All of this is
a stored format.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from feedline.plan._keys import fold
from feedline.plan._permutation import permute
from feedline.plan._types import Ids

_MOST_DEFAULT_LANES = 64
_SHARDS_A_LANE = 8  # so that one more or fewer matters little
_PARTS_A_LANE = 16
_ALIKE = 1.12  # the largest shard over the smallest
MANY_SHARDS = _SHARDS_A_LANE * _MOST_DEFAULT_LANES  # of these the sizes play no part, since they may be unknown


class Pieces(NamedTuple):
    """Into how many parts a shard can be cut."""

    cheap: int  # with next to nothing read twice
    most: int  # before it is read twice over


WHOLE = Pieces(1, 1)


class Turn(NamedTuple):
    cycle: int
    shard: int
    part: int
    parts: int
    is_exact: bool = False  # whether lanes get so few parts that all must be equal, whatever that costs to read


class Deal:
    """`rereads` says how often a cycle reads a shard, which is more than once if it is cut finer than it allows."""

    def __init__(self, sizes: Sequence[int], count_pieces: Callable[[], Pieces], lanes: int | None) -> None:
        """`count_pieces` is about the largest shard. It is called only where shards are few."""
        shares = np.maximum(np.array(sizes, np.float64), 1) if len(sizes) < MANY_SHARDS else np.ones(len(sizes))
        shares /= shares.max()
        total, alike = math.fsum(shares.tolist()), shares.min() * _ALIKE >= 1

        def is_even(lanes: int) -> bool:
            return lanes == 1 or total >= _SHARDS_A_LANE * lanes or bool(alike and not len(sizes) % lanes)

        def count_parts(lanes: int, each: int) -> int:
            return math.ceil(each * lanes / total)

        if lanes is None:
            lanes = _MOST_DEFAULT_LANES
            while not is_even(lanes) and count_parts(lanes, _PARTS_A_LANE) > count_pieces().cheap:
                lanes //= 2
        self.lanes, self.rereads, self.is_exact = lanes, 1.0, False
        if is_even(lanes):
            counts = np.ones(len(sizes))
        elif (most := count_parts(lanes, _PARTS_A_LANE)) <= (pieces := count_pieces().cheap):
            # Parts of one to four pieces would differ too much in size.
            counts = np.rint(shares * (pieces if 4 * most > pieces else most))
        else:
            most, exact = max(count_parts(lanes, _SHARDS_A_LANE), pieces), lanes // math.gcd(lanes, len(sizes))
            counts = np.full(len(sizes), exact) if alike and exact <= most else np.rint(shares * most)
            self.is_exact = True
            self.rereads = max(1.0, counts.max() / max(count_pieces().most, 1))
        self.parts: Ids = np.maximum(counts, 1).astype(np.int64)
        self._ends = np.cumsum(self.parts)
        self.size = int(self._ends[-1])

    def cycle(self, lane: int, turn: int) -> int:
        return (turn * self.lanes + lane) // self.size

    def turn(self, lane: int, turn: int, key: int | None) -> Turn:
        """What a lane reads at its `turn`. Without a `key` the parts come in stored order."""
        cycle, entry = divmod(turn * self.lanes + lane, self.size)
        if key is not None:
            entry = int(permute([entry], self.size, fold(key, "deal", cycle))[0])
        elif cycle and self.lanes > 1:  # or a lane with smaller shards would keep them, and repeat them more often
            entry = (entry + fold("turn", cycle)) % self.size
        shard = int(np.searchsorted(self._ends, entry, side="right"))
        parts = int(self.parts[shard])
        return Turn(cycle, shard, entry - int(self._ends[shard]) + parts, parts, self.is_exact)
