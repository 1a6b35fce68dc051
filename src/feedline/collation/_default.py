"""The default collation: keep the structure, stack arrays, tensors and numbers, and list the rest."""

import collections
import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.dataset._columns import Columns, would_round
from feedline.dataset._tree import get_children, is_tensor, map_leaves, rebuild
from feedline.workers._context import current

_LARGE = 16 * 1024  # bytes from which a sample's array goes straight into the batch


class StackError(ValueError):
    """One row does not stack with the others."""

    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row = row

    def __reduce__(self) -> tuple[Any, ...]:
        return StackError, (self.row, str(self))


class _Placed:
    """Stands for an array that is already in its row of the batch."""

    __slots__ = ("batch", "row", "was_tensor")

    def __init__(self, batch: NDArray[Any], row: int, was_tensor: bool) -> None:
        self.batch, self.row, self.was_tensor = batch, row, was_tensor

    def view(self, rows: int | slice) -> Any:
        return sys.modules["torch"].from_numpy(self.batch[rows]) if self.was_tensor else self.batch[rows]


def _large_array(leaf: Any) -> NDArray[Any] | None:
    if type(leaf) in (np.ndarray, np.memmap):
        return leaf if leaf.nbytes >= _LARGE and leaf.dtype.kind in "biufc" else None
    if is_tensor(leaf):
        try:
            array: NDArray[Any] = leaf.numpy()
        except (TypeError, RuntimeError):  # another device or layout, a gradient, or a dtype that NumPy lacks
            return None
        return array if array.nbytes >= _LARGE else None
    return None


def place_arrays(samples: Iterable[Any], count: int) -> list[Any]:
    """Draws `samples`, copying each large array into the batch as it comes.

    The sample is then still in the cache, and its memory is free for the next one.
    """
    batches: dict[int, NDArray[Any]] = {}
    row, leaves = 0, itertools.count()

    def place(leaf: Any) -> Any:
        if (array := _large_array(leaf)) is None:
            return leaf
        if not row:
            batches[len(batches)] = current().empty((count, *array.shape), array.dtype)
        batch = batches.get(next(leaves))
        if batch is None or batch.shape[1:] != array.shape or batch.dtype != array.dtype:
            return leaf
        batch[row] = array
        return _Placed(batch, row, array is not leaf)

    remaining = iter(samples)
    rows = [map_leaves(place, next(remaining), lists=False)]
    if not batches:
        rows.extend(remaining)
        return rows
    for row, sample in enumerate(remaining, 1):  # noqa: B007 (`place` reads it)
        leaves = itertools.count()
        rows.append(map_leaves(place, sample, lists=False))
    return rows


def collate(samples: Iterable[Any], count: int) -> Any:
    """`count` samples, at least one, as a batch. A lazy iterable is drawn one sample at a time."""
    return stack(samples if isinstance(samples, Columns | np.ndarray) else place_arrays(samples, count))


def _unplaced(value: Any) -> Any:
    return value.view(value.row) if type(value) is _Placed else value


def stack(values: Any, path: str = "") -> Any:
    """Collates `Columns`, an array of rows, or a list of samples that may have been `place_arrays`."""
    if isinstance(values, Columns):
        return {name: stack(column, f"{path}[{name!r}]") for name, column in values._by_name.items()}
    if isinstance(values, np.ndarray):
        return values.tolist() if values.dtype.kind in "OUST" else values
    first, kinds = values[0], set(map(type, values))
    if _Placed in kinds:
        if len(kinds) == 1 and all(value.batch is first.batch for value in values):
            return first.view(slice(None))
        return stack([_unplaced(value) for value in values], path)
    if kinds <= {str, bytes, list, type(None)}:
        return list(values)
    if all(issubclass(kind, int | float | complex | np.number | np.bool_ | np.datetime64) for kind in kinds):
        return _numbers(values, kinds)
    if all(issubclass(kind, np.ndarray | np.number | int | float) for kind in kinds):
        return _arrays(values, path)
    if all(map(is_tensor, values)):
        _check_shapes([tuple(value.shape) for value in values], path)
        return sys.modules["torch"].stack(list(values))
    rows = [children for value in values if (children := get_children(value)) is not None]
    # Inside a sample, records with differing fields are free-form metadata, such as the JSON beside a web image.
    if len(rows) < len(values) or (path and any(row.keys() != rows[0].keys() for row in rows)):
        return [map_leaves(_unplaced, value, lists=False) for value in values]
    if any(row.keys() != rows[0].keys() for row in rows):
        raise _stack_error(
            "the fields",
            [tuple(sorted(row, key=repr)) for row in rows],
            "map them to the same fields, or pass collate=list",
        )
    return rebuild(first, {name: stack([row[name] for row in rows], f"{path}[{name!r}]") for name in rows[0]})


def _numbers(values: Sequence[Any], kinds: set[type]) -> Any:
    if kinds == {int}:
        try:
            return np.array(values, np.int64)
        except OverflowError:  # left to itself, NumPy would round them to floats
            return list(values)
    array = np.array(values)
    return list(values) if array.dtype.kind == "O" or (len(kinds) > 1 and would_round(values, array.dtype)) else array


def _stack_error(what: str, found: list[Any], remedy: str) -> StackError:
    usual = collections.Counter(found).most_common(1)[0][0]
    row = next(row for row, value in enumerate(found) if value != usual)
    return StackError(row, f"it has {what} {found[row]}, where others in its batch have {usual}; {remedy}")


def _check_shapes(shapes: list[tuple[int, ...]], path: str) -> None:
    if len(set(shapes)) > 1:
        what = f"in sample{path} the shape" if path else "the shape"
        raise _stack_error(what, shapes, "resize it, or pass collate=fl.pad_collate() or collate=list")


def _arrays(values: Sequence[Any], path: str) -> Any:
    arrays = [np.asanyarray(value) for value in values]
    _check_shapes([array.shape for array in arrays], path)
    if any(isinstance(array, np.ma.MaskedArray) for array in arrays):
        return np.ma.stack(arrays)
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) > 1 or arrays[0].dtype.kind not in "biufc" or not arrays[0].ndim:
        joined = np.array(arrays)
        return list(values) if would_round(arrays, joined.dtype) else joined
    batch = current().empty((len(arrays), *arrays[0].shape), arrays[0].dtype)
    np.concatenate(arrays, out=batch.reshape(len(arrays) * len(arrays[0]), *arrays[0].shape[1:]))
    return batch


def _has_rows(value: Any) -> bool:
    return (isinstance(value, np.ndarray) or is_tensor(value)) and value.ndim > 0


def truncate_to_empty(batch: Any) -> Any:
    """A batch of one row, as a batch of none."""

    def empty(leaf: Any) -> Any:
        if isinstance(leaf, list):  # one entry for the row, or else one for each field
            return [] if len(leaf) == 1 else [truncate_to_empty(value) for value in leaf]
        return leaf[:0] if _has_rows(leaf) else leaf

    return map_leaves(empty, batch, lists=False)
