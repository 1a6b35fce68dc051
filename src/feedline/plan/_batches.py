"""Cuts rows into batches under a limit, and deals a group's batches to steps. All of this is a stored format.

Lengths may be fractions, so they are first rounded up to whole *ticks*, of which a limit has 2**31 to 2**32. Scaling by
a power of two is exact, and all that follows is integer arithmetic.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.plan._keys import fold_each
from feedline.plan._ranges import join_ranges
from feedline.plan._types import Ids

SORTED_BATCHES = 1024  # about how many batches' rows are sorted together
_SORTED_A_GROUP = 128  # the same for each group, where that is more
_CLASS_BITS = 5  # lengths within 2**-5 of each other stay in shuffled order, so that each pass has other batches
_LEVELS = 16  # of work
_SWEEP = 64  # batches


class Ticks:
    def __init__(self, limit: float) -> None:
        self._shift = 32 - math.frexp(limit)[1]
        self.limit = math.floor(math.ldexp(limit, self._shift))

    def of(self, lengths: NDArray[Any]) -> Ids:
        """An empty row counts as one token, which bounds the rows in a batch."""
        ticks = np.ldexp(np.where(lengths > 0, lengths, 1), self._shift, dtype=np.float64)
        return np.clip(np.ceil(ticks, out=ticks), 1, self.limit, out=ticks).astype(np.int64)

    def to_lengths(self, ticks: Ids) -> NDArray[np.float64]:
        return np.ldexp(ticks, -self._shift, dtype=np.float64)


def stable_order(keys: NDArray[Any]) -> Ids:
    """For keys that are not negative. NumPy sorts those of up to 16 bits in linear time."""
    return np.argsort(keys.astype(np.min_scalar_type(int(keys.max(initial=0))), copy=False), kind="stable")


def run_edges(*keys: NDArray[Any]) -> Ids:
    """Where each run of equal keys starts, and where the last one ends."""
    starts = np.zeros(len(keys[0]) + 1, bool)
    starts[0] = starts[-1] = True
    for key in keys:
        starts[1:-1] |= key[1:] != key[:-1]
    return np.flatnonzero(starts)


def _follow(stops: Ids, runs: Ids) -> Ids:
    """The edges of batches, where one that starts at row i may go up to `stops[i]`, within its own run."""
    stop_of, edges, row, rows = np.minimum(stops, np.repeat(runs[1:], np.diff(runs))).data, [0], 0, len(stops)
    while row < rows:
        edges.append(row := stop_of[row])
    return np.array(edges)


def cut_in_order(ticks: Ids, groups: NDArray[Any], limit: int) -> tuple[Ids, Ids]:
    """Rows, listed group after group, and the edges of batches whose ticks add up to at most `limit`."""
    rows = stable_order(groups)
    sums = np.concatenate([[0], np.cumsum(ticks[rows])])
    return rows, _follow(np.searchsorted(sums, sums[:-1] + limit, "right") - 1, run_edges(groups[rows]))


def cut_by_length(ticks: Ids, groups: NDArray[Any], limit: int, key: int | None) -> tuple[Ids, Ids]:
    """As `cut_in_order`, where a batch counts as its rows times their longest. Without a key, longest first."""
    sums = np.cumsum(ticks)
    batches = max(SORTED_BATCHES, _SORTED_A_GROUP * int(np.count_nonzero(np.bincount(groups))))
    sections = (sums - 1) // -(-int(sums[-1]) // max(int(sums[-1]) // (batches * limit), 1))
    classes = ticks.astype(np.float64).view(np.int64) >> (52 - _CLASS_BITS)
    classes = (classes.max() - classes).astype(np.uint16)
    rows = stable_order(classes)
    rows = rows[stable_order(sections[rows])]
    rows = rows[stable_order(groups[rows])]
    ticks, groups, sections = ticks[rows], groups[rows], sections[rows]
    runs, alike = run_edges(groups, sections), run_edges(groups, sections, classes[rows])
    most_rows = np.repeat(limit // np.maximum.reduceat(ticks, alike[:-1]), np.diff(alike))
    edges = _follow(np.arange(len(rows)) + most_rows, runs)
    if key is None:
        return rows, edges
    starts, counts = edges[:-1], np.diff(edges)
    levels = counts * np.maximum.reduceat(ticks, starts) * _LEVELS // (limit + 1)
    order = _sweep(np.searchsorted(starts, runs), levels, fold_each(key, rows[starts]))
    return rows[join_ranges(starts[order], counts[order])], np.concatenate([[0], np.cumsum(counts[order])])


def _sweep(runs: Ids, levels: Ids, draws: NDArray[np.uint64]) -> Ids:
    """Shuffles each run of batches so that their work falls and rises slowly, and neighbours are alike in it.

    A step of any number of ranks takes neighbours. Batches of equal work have all sorts of lengths.
    """
    sizes = np.diff(runs)
    run = np.repeat(np.arange(len(sizes)), sizes)
    order = np.lexsort((draws, -levels, run))
    place = np.arange(len(run)) - runs[run]
    sweep = place % (2 * np.maximum(sizes // (2 * _SWEEP), 1))[run]
    return order[np.lexsort((np.where(sweep % 2, -place, place), sweep, run))]


def deal(starts: Ids, stops: Ids, width: int, *, drops: bool) -> tuple[Ids, Ids]:
    """Cuts each group's range of batches into steps of `width`, the last of which may be short: starts and stops."""
    counts = (stops - starts) // width if drops else -((starts - stops) // width)
    groups = np.repeat(np.arange(len(counts)), counts)
    firsts = starts[groups] + join_ranges(0, counts) * width
    return firsts, np.minimum(firsts + width, stops[groups])
