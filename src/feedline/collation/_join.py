"""Puts together the rows of one batch that several workers have loaded."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.collation._stacker import Stacker, as_array
from feedline.dataset._columns import Columns
from feedline.dataset._tree import get_children, is_tensor
from feedline.workers._context import current


def outline(rows: Any) -> Any:
    """What slices must have in common to be joined in the form that they have: as arrays, `Columns` or lists."""
    if isinstance(rows, Columns):
        return [(name, outline(column)) for name, column in rows._by_name.items()]
    if isinstance(rows, np.ndarray):
        return type(rows), rows.shape[1:], rows.dtype.kind if rows.dtype.kind in "SU" else rows.dtype
    return None


def is_padded_by_slice(slices: Sequence[list[Any]]) -> bool:
    """Whether some field has one shape in each of these lists of samples, and not the same in all of them."""
    seen: dict[Any, set[Any]] = {}
    ragged = set()
    for rows in slices:
        first, *others = map(_find_shapes, rows)
        for path, shape in first.items():
            seen.setdefault(path, set()).add(shape)
            if not others or any(shapes.get(path) != shape for shapes in others):
                ragged.add(path)
    return any(len(shapes) > 1 for path, shapes in seen.items() if path not in ragged)


def _find_shapes(sample: Any) -> dict[Any, Any]:
    return {
        path: len(leaf) if isinstance(leaf, list) else tuple(leaf.shape)
        for path, leaf in _find_leaves(sample)
        if isinstance(leaf, list | np.ndarray) or is_tensor(leaf)
    }


def _find_leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, Any]]:
    if (children := get_children(value)) is None:
        yield path, value
    for name, child in (children or {}).items():
        yield from _find_leaves(child, (*path, name))


def chain_rows(slices: Sequence[Any]) -> list[Any]:
    return list(itertools.chain.from_iterable(slices))


class SliceJoiner(Stacker):
    """A field whose rows all lie in their places in one of `blocks` is that block, and any other is copied."""

    def __init__(self, blocks: Sequence[NDArray[Any]]) -> None:
        super().__init__(current().empty)
        self._blocks = {block.ctypes.data: block for block in blocks}
        self._sizes = {address: block.nbytes for address, block in self._blocks.items()}

    def count_reused(self, batch: Any) -> int:
        """The bytes of the blocks that are still fields of `batch`."""
        addresses = {array.ctypes.data for _, leaf in _find_leaves(batch) if (array := as_array(leaf)) is not None}
        return sum(self._sizes.get(address, 0) for address in addresses)

    def join(self, slices: Sequence[Any]) -> Any:
        """Slices with one `outline`, as if they had been fetched at once."""
        first = slices[0]
        if isinstance(first, Columns):
            columns = {name: self.join([rows._by_name[name] for rows in slices]) for name in first._by_name}
            return Columns._of(columns, sum(map(len, slices)))
        if not isinstance(first, np.ndarray):
            return chain_rows(slices)
        if isinstance(first, np.ma.MaskedArray):
            return np.ma.concatenate(slices)  # type: ignore[no-untyped-call, unused-ignore]
        if (block := self._claim(slices)) is not None:
            return block
        if first.dtype.kind in "SU" or not all(rows.flags.c_contiguous for rows in slices):
            return np.concatenate(slices, dtype=None if first.dtype.kind in "SU" else first.dtype)
        return np.concatenate(slices, out=self._allocate((sum(map(len, slices)), *first.shape[1:]), first.dtype))

    def find_block(self, values: Sequence[Any]) -> Any:
        kind, first = type(values[0]), as_array(values[0])
        if first is None or first.ctypes.data not in self._blocks or any(type(value) is not kind for value in values):
            return None
        block = self._claim([array[None] for value in values if (array := as_array(value)) is not None])
        return block if block is None or kind is np.ndarray else sys.modules["torch"].from_numpy(block)

    def _claim(self, slices: Sequence[NDArray[Any]]) -> NDArray[Any] | None:
        """The block that these fill, end to end. Each goes to one field, so that no two share memory."""
        start = end = slices[0].ctypes.data
        if (block := self._blocks.get(start)) is None:
            return None
        for rows in slices:
            if rows.ctypes.data != end or not rows.flags.c_contiguous or outline(rows) != outline(block):
                return None
            end += rows.nbytes
        return self._blocks.pop(start) if end - start == block.nbytes else None
