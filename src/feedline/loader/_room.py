"""Moves the arrays of a slice's samples out of a worker thread's heap, which would keep its largest extent for good."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.dataset._columns import Columns
from feedline.dataset._tree import get_children, is_tensor, rebuild
from feedline.workers._buffers import SMALL, aligned
from feedline.workers.serialization._arrays import copy_into, reduce_tensor

_SHORT = 16  # a longer list that starts with a number or text is taken to hold nothing else
# The owners of memory that has been moved. One that is met again has outlived its samples, so to move it frees nothing.
_moved: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def move_to_room(
    samples: Any, homes: Sequence[NDArray[Any]], room: NDArray[np.uint8], most: int, *, copies_all: bool
) -> tuple[Any, int]:
    """As `Context.pack`. It moves only large plain arrays and tensors in plain containers, and those only if they fit.

    With `copies_all`, every other one that might change is copied too. One that rows share stays shared.
    """
    filler = _RoomFiller(homes, room, most, copies_all=copies_all)
    samples = filler.move(samples)
    _moved.update(filler.owners)
    return samples, filler.needed


def _owner(value: Any) -> Any:
    base = value.base if isinstance(value, np.ndarray) else value._base
    return base if isinstance(base, np.ndarray) or is_tensor(base) else value


class _RoomFiller:
    def __init__(self, homes: Sequence[NDArray[Any]], room: NDArray[np.uint8], most: int, *, copies_all: bool) -> None:
        self._spans = [range(home.ctypes.data, home.ctypes.data + home.nbytes) for home in homes]
        self._room, self._most, self._copies_all = room, most, copies_all
        self._results: dict[int, tuple[Any, Any]] = {}  # each array is kept beside its result, so that ids stay unique
        self.owners: dict[int, Any] = {}
        self.needed = 0

    def move(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, np.ndarray) or is_tensor(value):
            if id(value) not in self._results:
                self._results[id(value)] = value, self._move_array(value)
            return self._results[id(value)][1]
        if kind is Columns:
            return Columns._of(self.move(value._by_name), len(value))
        if kind in (list, tuple):
            is_flat = len(value) > _SHORT and isinstance(value[0], int | float | str)
            return value if is_flat else kind(map(self.move, value))
        if (kind is dict or self._copies_all) and (children := get_children(value)) is not None:
            moved = {name: self.move(child) for name, child in children.items()}
            if kind is dict or not all(map(operator.is_, moved.values(), children.values())):
                return rebuild(value, moved)
        return value

    def _move_array(self, value: Any) -> Any:
        reduced = reduce_tensor(value)
        array = reduced[1][0] if reduced else value
        if isinstance(array, np.ndarray) and (
            not array.flags.writeable or any(array.ctypes.data in span for span in self._spans)
        ):
            return value
        is_plain = type(array) is np.ndarray and array.nbytes >= SMALL and not array.dtype.hasobject
        start, end = self.needed, self.needed + (aligned(array.nbytes) if isinstance(array, np.ndarray) else 0)
        if not self._copies_all:
            if not is_plain or end > self._most or id(owner := _owner(value)) in _moved:
                return value
            self.owners[id(owner)] = owner
        self.needed = end
        if is_plain and end <= min(len(self._room), self._most):
            array = copy_into(array, self._room[start:])
            return reduced[0](array, *reduced[1][1:]) if reduced else array
        if self._copies_all and end <= self._most:
            return value.copy("K") if isinstance(value, np.ndarray) else value.clone()
        return value
