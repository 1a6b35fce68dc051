"""Finds a rank's slice of a global batch that is sorted by lane, without listing the whole batch.

A position's sort key is `lane / lanes`. One that has no lane counts as one of `MOST_LANES`, which spreads such
positions evenly over the ranks. Ties keep the order of the batch.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from feedline.plan._lanes import MOST_LANES, bit_reversal, floor_power_of_two
from feedline.plan._types import Ids

_BUCKET_ROWS = 256
_HALF = 1024  # the square root of MOST_LANES


class Span(NamedTuple):
    """Consecutive positions of one pass, all of which are in the batch."""

    start: int
    stop: int
    lanes: int
    outer: Callable[[Ids], Ids] = lambda positions: positions  # to the batch's positions; it is increasing

    def inside(self, outer: Callable[[Ids], Ids]) -> "Span":
        return self._replace(outer=lambda positions: outer(self.outer(positions)))

    def by_lane(self, lanes: int) -> tuple[Ids, Ids]:
        """With a power of two of lanes: each lane's first position here, and its count."""
        first = self.start + ((bit_reversal(lanes) - self.start) & (lanes - 1))
        return first, (self.stop + lanes - 1 - first) >> (lanes.bit_length() - 1)


def _at(first: Ids, counts: Ids, lanes: int, rows: Ids) -> Ids:
    """Entries `rows` of the lanes' positions, listed lane after lane."""
    ends = np.cumsum(counts)
    lane = np.searchsorted(ends, rows, side="right")
    positions: Ids = first[lane] + (rows - ends[lane] + counts[lane]) * lanes
    return positions


def sorted_positions(spans: Sequence[Span], rows: Ids) -> Ids:
    """Entries `rows` of the sorted batch that `spans` make up."""
    if len(spans) == 1:
        lanes = spans[0].lanes
        return spans[0].outer(_at(*spans[0].by_lane(lanes), lanes, rows))
    # The leading bits of a key are its lane among fewer lanes. So count rows by bucket, and list only the buckets that
    # `rows` reach.
    buckets = min(MOST_LANES, floor_power_of_two(sum(span.stop - span.start for span in spans) // _BUCKET_ROWS))
    totals, counted = np.zeros(buckets, np.int64), []
    for span in spans:
        lanes = min(span.lanes or MOST_LANES, buckets)
        first, counts = span.by_lane(lanes)
        totals[:: buckets // lanes] += counts
        counted.append((first, counts, lanes))
    ends = np.cumsum(totals)
    low, high = np.searchsorted(ends, [rows.min(), rows.max()], side="right").tolist()
    keys, positions, reverse = [], [], bit_reversal(_HALF)
    for span, (first, counts, lanes) in zip(spans, counted, strict=True):
        reached = slice(-(-low * lanes // buckets), high * lanes // buckets + 1)
        if count := int(counts[reached].sum()):
            inner = _at(first[reached], counts[reached], lanes, np.arange(count))
            turn = inner & ((span.lanes or MOST_LANES) - 1)
            keys.append(reverse[turn % _HALF] * _HALF + reverse[turn // _HALF])
            positions.append(span.outer(inner))
    listed = np.concatenate(positions)
    chosen: Ids = listed[np.lexsort((listed, np.concatenate(keys)))[rows - (ends[low] - totals[low])]]
    return chosen
