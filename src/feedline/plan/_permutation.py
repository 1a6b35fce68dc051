"""Keyed permutations that need no table: a Feistel network with cycle walking."""

import numpy as np
from numpy.typing import ArrayLike

from feedline._native import plan as native
from feedline.plan._types import Ids, Keys


def permute(positions: ArrayLike, n: int, key: int) -> Ids:
    """The values at `positions` in the permutation of `range(n)` that `key` picks."""
    values = np.array(positions, dtype=np.int64)
    native.permute(values, n, key)
    return values


def permute_each(positions: Ids, sizes: Ids, keys: Keys) -> Ids:
    """As `permute`, with a size and a key for each position."""
    values = np.array(positions, dtype=np.int64)
    native.permute_each(values, sizes, keys)
    return values
