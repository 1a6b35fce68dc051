from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Ints: TypeAlias = NDArray[np.int64]

def best_fit(sizes: _Ints, capacity: int, out: _Ints) -> None:
    """Writes each item's row. Rows are numbered in the order of their first items."""

def balanced_order(sizes: _Ints, out: _Ints) -> None:
    """Writes an order of the items whose halves, quarters and so on have nearly equal sums."""

def place_tokens(tokens: _Ints, places: _Ints, counts: _Ints, out: _Ints) -> None: ...
def number_tokens(places: _Ints, counts: _Ints, segments: _Ints, positions: _Ints, segment_ids: _Ints) -> None: ...
def cut_spans(spans: list[tuple[Sequence[int], int, int, int]]) -> bytes: ...
def copy_spans(
    spans: list[tuple[NDArray[np.uint8], int, int, int, int]], width: int, out: NDArray[np.uint8]
) -> None: ...
