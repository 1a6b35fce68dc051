"""64-bit keys. They are hashes of their parts, never sums: `seed + epoch` would let neighbouring seeds share epochs."""

import functools
import hashlib

import numpy as np
from numpy.typing import ArrayLike

from feedline._native import plan as native
from feedline.plan._types import Keys

_MASK = 2**64 - 1


@functools.lru_cache(maxsize=1024)
def _of_text(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest(), "little")


def fold(*parts: int | str) -> int:
    key = 0
    for part in parts:
        key = native.combine(key, _of_text(part) if isinstance(part, str) else int(part) & _MASK)
    return key


def fold_each(key: int, parts: ArrayLike) -> Keys:
    """One key for each of `parts`, a vector of integers."""
    keys = np.array(parts, dtype=np.uint64)
    native.fold_parts(key, keys)
    return keys
