from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Buffer: TypeAlias = NDArray[np.uint8]
_ColumnBuffers: TypeAlias = tuple[_Buffer, int, _Buffer | None, int, _Buffer | None]

NUMBERS: int
VECTORS: int
TEXT: int
BYTES: int

def make_block(starts: Sequence[int], pieces: Sequence[Sequence[_ColumnBuffers]], /) -> object:
    """Piece p holds the ids from `starts[p]` to `starts[p + 1]`.

    A column is its data, the bytes in an item, its offsets, the bytes in an offset, and a flag for each missing row.
    """

def count_by_run(starts: NDArray[np.int64], ids: NDArray[np.int64], /) -> dict[int, int]:
    """How many of the ids lie in each run from `starts[r]` to `starts[r + 1]`, for the runs that have any."""

def gather(blocks: Sequence[object], ids: NDArray[np.int64], modes: Sequence[int], /) -> list[Any]:
    """Reads the rows `ids` from the blocks that hold them, and returns one result for each column.

    `NUMBERS` gives the joined bytes, `VECTORS` those and each row's size in bytes, and `TEXT` and `BYTES` a list.
    """
