"""Moves the arrays of a slice's samples out of a worker thread's heap, which would keep its largest extent for good."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.dataset._columns import Columns
from feedline.dataset._tree import is_tensor, map_leaves
from feedline.workers._buffers import ALIGNMENT, SMALL
from feedline.workers.serialization._arrays import copy_into, reduce_tensor

_SHORT = 16  # a longer list that starts with a number or text is taken to hold nothing else


def move_to_room(samples: Any, homes: Sequence[NDArray[Any]], room: NDArray[np.uint8]) -> tuple[Any, int]:
    """As `Context.pack`. It changes only plain arrays and tensors in plain containers, and leaves what does not fit."""
    mover = _RoomFiller(homes, room)
    return mover.move(samples), mover.end


def copy_arrays(samples: list[Any], homes: Sequence[NDArray[Any]]) -> list[Any]:
    """Copies the arrays and tensors that lie outside `homes` and might change. One that rows share stays shared."""
    spans, copies = _spans_of(homes), dict[int, Any]()

    def copy(leaf: Any) -> Any:
        is_array = isinstance(leaf, np.ndarray) and leaf.flags.writeable
        if not (is_array or is_tensor(leaf)) or (is_array and any(leaf.ctypes.data in span for span in spans)):
            return leaf
        if id(leaf) not in copies:
            copies[id(leaf)] = leaf.copy("K") if is_array else leaf.clone()
        return copies[id(leaf)]

    return [map_leaves(copy, sample) for sample in samples]


def _spans_of(homes: Sequence[NDArray[Any]]) -> list[range]:
    return [range(home.ctypes.data, home.ctypes.data + home.nbytes) for home in homes]


class _RoomFiller:
    def __init__(self, homes: Sequence[NDArray[Any]], room: NDArray[np.uint8]) -> None:
        self._spans = _spans_of(homes)
        self._room = room
        self.end = 0

    def move(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            return self._move_array(value)
        if kind is dict:
            return {name: self.move(child) for name, child in value.items()}
        if kind is Columns:
            return Columns._of(self.move(value._by_name), len(value))
        if kind in (list, tuple) and (len(value) <= _SHORT or not isinstance(value[0], int | float | str)):
            return kind(map(self.move, value))
        if is_tensor(value) and (reduced := reduce_tensor(value)) and type(array := reduced[1][0]) is np.ndarray:
            return value if (moved := self._move_array(array)) is array else reduced[0](moved, *reduced[1][1:])
        return value

    def _move_array(self, array: NDArray[Any]) -> NDArray[Any]:
        if array.nbytes < SMALL or array.dtype.hasobject or not array.flags.writeable:
            return array
        if any(array.ctypes.data in span for span in self._spans):
            return array
        start = self.end
        self.end += array.nbytes + -array.nbytes % ALIGNMENT
        return copy_into(array, self._room[start:]) if self.end <= len(self._room) else array
