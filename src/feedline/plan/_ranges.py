"""Many ranges of integers as one array."""

import numpy as np

from feedline.plan._types import Ids


def join_ranges(starts: Ids | int, counts: Ids) -> Ids:
    """`range(start, start + count)` for each pair, end to end. A single start serves all counts."""
    joined: Ids = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
    return joined
