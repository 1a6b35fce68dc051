"""What a loader asks of the framework and device that its batches go to."""

import sys
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from feedline._optional import require
from feedline.dataset._tree import is_tensor, map_leaves
from feedline.plan._types import Ids


class Delivery:
    """Turns collated batches into what the trainer asked for. This base gives NumPy arrays."""

    # Whether `stage` has work to do, and so whether the loader needs a mover thread.
    moves = False
    # The ways that the target itself splits a global batch's rows. `None` leaves that to the loader's topology.
    ranks: int | None = None

    def addressed(self, total_rows: int) -> Ids:
        """The rows of a global micro-batch that this host must load, ascending. It applies where `ranks` is set."""
        return np.arange(total_rows, dtype=np.int64)

    def stage(self, batch: Any, total_rows: int) -> Any:
        """Starts to move a batch. It runs ahead of the trainer, in order, on one thread.

        `total_rows` counts the global micro-batch where `ranks` is set, and else this rank's rows.
        """
        return batch

    def finish(self, batch: Any) -> Any:
        """Completes a batch, or what `stage` made of it, in the trainer's thread."""
        return map_leaves(as_numpy, batch) if "torch" in sys.modules else batch

    def close(self) -> None:
        """Lets go of what the device holds for this loader."""


class LeafDelivery(Delivery, ABC):
    """Converts leaf by leaf: ahead of use if it `moves`, and else in the trainer's thread."""

    def stage(self, batch: Any, total_rows: int) -> Any:
        return map_leaves(self._convert, batch)

    def finish(self, batch: Any) -> Any:
        return batch if self.moves else map_leaves(self._convert, batch)

    @abstractmethod
    def _convert(self, leaf: Any) -> Any: ...


def is_numeric(leaf: Any) -> bool:
    """Whether `leaf` is NumPy data that frameworks can hold. Text, dates and objects stay as they are."""
    return isinstance(leaf, np.ndarray | np.generic) and (leaf.dtype.kind in "biufc" or leaf.dtype.name == "bfloat16")


def as_numpy(leaf: Any) -> Any:
    """A torch tensor as an array on the same memory; anything else as it is."""
    if type(leaf) is np.ndarray or not is_tensor(leaf):
        return leaf
    torch = sys.modules["torch"]
    if leaf.layout != torch.strided:
        return leaf
    if leaf.dtype == torch.bfloat16:
        types = require("ml_dtypes", 'A bfloat16 tensor without output="torch"')
        return leaf.view(torch.int16).numpy(force=True).view(types.bfloat16)
    return leaf.numpy(force=True)


def native_order(leaf: Any) -> Any:
    """`leaf` as a plain array in this machine's byte order, which is all that frameworks read."""
    array = np.asarray(leaf)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def outlier(array: Any, dtype: Any) -> int | None:
    """A value of the integer `array` that `dtype` cannot hold, if there is one."""
    if not array.size:
        return None
    limits = np.iinfo(dtype)
    return next(
        (value for value in (int(array.max()), int(array.min())) if not limits.min <= value <= limits.max), None
    )
