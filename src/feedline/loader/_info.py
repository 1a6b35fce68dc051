"""What a loader says about a batch."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from feedline.loader._task import BatchSpec, Replacement
from feedline.plan._keys import fold, fold_each
from feedline.plan._types import Ids, Keys
from feedline.schedule._base import Rows

_MAP_BATCH_KEY = fold("map_batch")


@dataclasses.dataclass
class BatchInfo:
    ids: Ids  # each row's index in the dataset as it was before shuffle, order or repeat
    valid: NDArray[np.bool_]  # false for filler, and for the replacement of a sample that failed
    global_rows: int  # the step's real rows on all ranks, for scaling a loss
    epoch: int
    step: int
    micro: int


@dataclasses.dataclass
class KeyedBatchInfo(BatchInfo):
    """Only a loader with `map_batch` gives this: much code that walks a batch takes anything with `keys` for a dict."""

    keys: Keys  # one for each row, from the seed, the pass and the row's position


def make_info(rows: Rows, part: BatchSpec, replaced: Sequence[Replacement], *, keyed: bool) -> BatchInfo:
    """The trainer and the worker each make their own, so neither sees what the other changes in it."""
    assert part.label is not None
    own = slice(part.start, part.start if part.empty else part.stop)
    ids = rows.ids[own].copy()
    valid = np.arange(len(ids)) < part.label.real_rows
    for row, sample_id, _, _ in replaced:
        if own.start <= row < own.stop:
            ids[row - own.start], valid[row - own.start] = sample_id, False
    kept = slice(None) if part.fields is None else part.fields.others
    fields = (ids[kept], valid[kept], *part.label[1:])
    info = KeyedBatchInfo(*fields, fold_each(_MAP_BATCH_KEY, rows.keys[own][kept])) if keyed else BatchInfo(*fields)
    if rows.origins is not None:
        vars(info)["_origins"] = rows.origins  # for `Loader.locate`
    return info
