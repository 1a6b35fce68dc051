"""The arrays that the plan deals in."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Ids: TypeAlias = NDArray[np.int64]
Keys: TypeAlias = NDArray[np.uint64]


def as_ids(rows: range | Ids) -> Ids:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
