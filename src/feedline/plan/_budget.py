"""Turns rows of varying length into steps of at most a number of tokens, without knowing the topology.

Consecutive positions form a pool of about `POOL_STEPS` steps. A pool is sorted by length and cut into steps, which are
then permuted. A step's rows are put in an order that splits evenly wherever it is cut.
"""

from collections.abc import Callable

import numpy as np

from feedline._native import pack as native
from feedline.plan._permutation import permute
from feedline.plan._types import Ids

POOL_STEPS = 128
POOL_ROWS = 1 << 20
_SCAN = 1 << 16


def costs(lengths: Ids) -> Ids:
    """An empty row counts as one token, which bounds the rows in a step."""
    return np.maximum(lengths, 1, dtype=np.int64)


def pool_costs(lengths_at: Callable[[int, int], Ids], start: int, limit: int | None, budget: int) -> Ids:
    """The costs of the pool that begins at position `start` and ends by `limit`.

    `lengths_at(a, b)` gives the lengths at positions a to b. Fewer than half a pool's rows before `limit` join this
    pool, since by themselves they would sort into steps of very mixed lengths.
    """
    runs, stop, tokens = [], start, 0
    farthest = start + POOL_ROWS if limit is None else min(start + POOL_ROWS, limit)
    while (missing := POOL_STEPS * budget - tokens) > 0 and stop < farthest:
        # How far it looks ahead affects only the time taken.
        ahead = min(POOL_STEPS + missing * (stop - start) // max(tokens, 1), _SCAN)
        run = costs(lengths_at(stop, min(stop + ahead, farthest)))
        runs.append(run[: np.searchsorted(np.cumsum(run), missing) + 1])
        stop, tokens = stop + len(runs[-1]), tokens + int(runs[-1].sum())
    if limit is not None and 0 < limit - stop < (stop - start) // 2:
        runs.append(costs(lengths_at(stop, limit)))
    return np.concatenate(runs)


def cut(pool: Ids, ids: Ids, budget: int, key: int | None) -> list[Ids]:
    """Steps, as indices into a pool of costs that are each within the budget. Without a key, longest rows first."""
    order = np.argsort(-pool, kind="stable")
    order = order[_copies_apart(pool[order], ids[order], budget)]
    sums = np.concatenate([[0], np.cumsum(pool[order])])
    edges = [0]
    while (first := edges[-1]) < len(pool):
        stop = int(sums.searchsorted(sums[first] + budget, "right")) - 1
        edges.append(stop if stop == len(pool) else first + _round_down(stop - first))
    if len(edges) > 2:
        # The last two steps share their tokens, so that the pool does not end on a step of a few rows.
        middle = int(sums.searchsorted((sums[edges[-3]] + sums[-1] + 1) // 2))
        even = edges[-3] + _round_down(middle - edges[-3])
        if even < edges[-2] and sums[-1] - sums[even] <= budget:
            edges[-2] = even
    steps = np.arange(len(edges) - 1)
    if key is not None:
        steps = permute(steps, len(steps), key)
    return [order[edges[step] : edges[step + 1]] for step in steps.tolist()]


def _copies_apart(costs: Ids, ids: Ids, budget: int) -> Ids | slice:
    """Reorders rows that are sorted longest first, so that the copies of a sample do not crowd into one step.

    Copies move forward until they lie two steps apart, or evenly where there is less room. None passes a row of over
    twice its length, and none moves back, where it would make a step of short rows pad to its own length.
    """
    listed = np.sort(ids)
    if costs[0] == costs[-1] or (listed[1:] != listed[:-1]).all():
        return slice(None)
    offsets = np.cumsum(costs) - costs
    rows = np.argsort(ids, kind="stable")
    stops = np.searchsorted(listed, listed, "right")
    copies, later = stops - np.searchsorted(listed, listed), stops - 1 - np.arange(len(rows))
    last = offsets[rows[stops - 1]]
    room = last - offsets[np.searchsorted(-costs, -2 * costs[rows])]
    offsets[rows] = np.minimum(offsets[rows], last - later * np.minimum(room // copies, 2 * min(budget, last.max())))
    return np.argsort(offsets, kind="stable")


def _round_down(rows: int) -> int:
    """Keeps five significant bits. Any power of two of ranks with 16 rows or more each then get equally many."""
    spare = max(rows.bit_length() - 5, 0)
    return rows >> spare << spare


def balanced_order(step: Ids) -> Ids:
    """An order of a step's costs whose halves, quarters and so on hold nearly equal tokens."""
    order = np.empty(len(step), np.int64)
    native.balanced_order(step, order)
    return order


def share_edges(step: Ids, shares: int) -> Ids:
    """Cuts a step's costs into runs of nearly equal tokens. No run is empty while there are rows enough."""
    index = np.arange(shares + 1)
    if len(step) <= shares:
        return np.minimum(index, len(step))
    sums = np.cumsum(step)
    # A row goes to the share that its middle token falls in.
    edges = np.searchsorted((2 * sums - step) * shares, 2 * sums[-1] * index)
    return np.maximum.accumulate(np.minimum(edges - index, len(step) - shares)) + index
