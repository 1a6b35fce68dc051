"""Moves arrays into a slice's room and out again. A worker thread's heap would keep its largest extent for good."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.dataset._columns import Columns
from feedline.dataset._ownership import copy_arrays, is_part_of_buffer
from feedline.dataset._tree import get_children, is_plain, is_tensor, rebuild
from feedline.workers._buffers import SMALL, aligned
from feedline.workers.serialization._arrays import copy_into, reduce_tensor

# The owners of memory that has been moved. One that is met again has outlived its samples, so to move it frees nothing.
_moved: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class RefillableSample(Exception):
    """A sample views memory that its thread's next call may fill again, in an object that cannot be rebuilt."""


def move_to_room(
    samples: Any, homes: Sequence[NDArray[Any]], room: NDArray[np.uint8], most: int, *, copies_all: bool
) -> tuple[Any, int]:
    """As `Context.pack`. It moves only large plain arrays and tensors in plain containers, and those only if they fit.

    With `copies_all`, every other one that the thread's next call might change is copied too. One that rows share stays
    shared.
    """
    filler = _RoomFiller(homes, room, most)
    samples = filler.move_rows(samples, copies_all)
    _moved.update(filler.owners)
    return samples, filler.needed


def find_span(dense: NDArray[Any]) -> range:
    return range(dense.ctypes.data, dense.ctypes.data + dense.nbytes)


def leave_room(batch: Any, room: range, rows: int) -> Any:
    """Copies the lesser fields out of the addresses `room`, so that whoever keeps one does not keep all the others."""

    def pins_more(leaf: Any) -> bool:
        while reduced := reduce_tensor(leaf):
            leaf = reduced[1][0]
        return isinstance(leaf, np.ndarray) and 2 * rows * leaf.nbytes < len(room) and leaf.ctypes.data in room

    return copy_arrays(batch, pins_more) if room else batch


def _owner(value: Any) -> Any:
    base = value.base if isinstance(value, np.ndarray) else value._base
    return base if isinstance(base, np.ndarray) or is_tensor(base) else value


def _may_be_refilled(value: Any) -> bool:
    if isinstance(value, memoryview):
        return not value.readonly
    return any(map(is_part_of_buffer, getattr(value, "__dict__", {}).values()))


class _RoomFiller:
    def __init__(self, homes: Sequence[NDArray[Any]], room: NDArray[np.uint8], most: int) -> None:
        self._spans = list(map(find_span, homes))
        self._room, self._most = room, most
        self._results: dict[int, tuple[Any, Any]] = {}  # each array is kept beside its result, so that ids stay unique
        self.owners: dict[int, Any] = {}
        self.needed = 0

    def move_rows(self, rows: Any, copies_all: bool) -> Any:
        """Rows that come stacked are already the batch's own."""
        if type(rows) is Columns:
            columns = {name: self.move_rows(column, copies_all) for name, column in rows._by_name.items()}
            return Columns._of(columns, len(rows))
        return self._move(rows, copies_all and isinstance(rows, list))

    def _move(self, value: Any, copies_all: bool) -> Any:
        kind = type(value)
        if isinstance(value, np.ndarray) or is_tensor(value):
            if id(value) not in self._results:
                self._results[id(value)] = value, self._move_array(value, copies_all)
            return self._results[id(value)][1]
        if kind is Columns:
            return Columns._of(self._move(value._by_name, copies_all), len(value))
        if kind in (list, tuple):
            return value[:] if is_plain(value) else kind([self._move(child, copies_all) for child in value])
        if (kind is dict or copies_all) and (children := get_children(value)) is not None:
            moved = {name: self._move(child, copies_all) for name, child in children.items()}
            if kind is dict or not all(map(operator.is_, moved.values(), children.values())):
                return rebuild(value, moved)
        elif copies_all and kind is bytearray:
            return value.copy()
        elif copies_all and _may_be_refilled(value):
            raise RefillableSample(f"a {kind.__name__} in a sample views a buffer that may be filled again")
        return value

    def _move_array(self, value: Any, copies_all: bool) -> Any:
        reduced = reduce_tensor(value)
        array = reduced[1][0] if reduced else value
        if isinstance(array, np.ndarray):
            is_fixed = not (array.flags.writeable or (copies_all and is_part_of_buffer(array)))
            if is_fixed or any(array.ctypes.data in span for span in self._spans):
                return value
        is_movable = type(array) is np.ndarray and array.nbytes >= SMALL and not array.dtype.hasobject
        start, end = self.needed, self.needed + (aligned(array.nbytes) if isinstance(array, np.ndarray) else 0)
        if not copies_all:
            if not is_movable or end > self._most or id(owner := _owner(value)) in _moved:
                return value
            self.owners[id(owner)] = owner
        self.needed = end
        if is_movable and end <= min(len(self._room), self._most):
            array = copy_into(array, self._room[start:])
            return reduced[0](array, *reduced[1][1:]) if reduced else array
        if copies_all and end <= self._most:
            return value.copy("K") if isinstance(value, np.ndarray) else value.clone()
        return value
