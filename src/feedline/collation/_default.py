"""The default collation: keep the structure, stack arrays, tensors and numbers, and list the rest."""

import collections
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.collation._stacker import Stacker
from feedline.dataset._columns import Columns, would_round
from feedline.dataset._tree import get_children, is_tensor, map_leaves, rebuild
from feedline.workers._context import current


class StackError(ValueError):
    """One row does not stack with the others."""

    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row = row

    def __reduce__(self) -> tuple[Any, ...]:
        return StackError, (self.row, str(self))


def collate(samples: Sequence[Any]) -> Any:
    """A list of samples, at least one, as a batch whose large arrays and tensors lie in the batch's own buffer."""
    stacker = Stacker(current().empty)
    return stack(stacker.collect(samples, len(samples)), stacker=stacker)


def stack(values: Any, path: str = "", *, stacker: Stacker | None = None) -> Any:
    """Collates `Columns`, an array of rows, or a list of samples, which may have come through `stacker`."""
    if isinstance(values, Columns):
        return {name: stack(column, f"{path}[{name!r}]") for name, column in values._by_name.items()}
    if isinstance(values, np.ndarray):
        return values.tolist() if values.dtype.kind in "OUST" else values
    if stacker is not None and (block := stacker.find_block(values)) is not None:
        return block
    first, kinds = values[0], set(map(type, values))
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
        return list(values)
    if any(row.keys() != rows[0].keys() for row in rows):
        raise _stack_error(
            "the fields",
            [tuple(sorted(row, key=repr)) for row in rows],
            "map them to the same fields, or pass collate=list",
        )
    return rebuild(
        first, {name: stack([row[name] for row in rows], f"{path}[{name!r}]", stacker=stacker) for name in rows[0]}
    )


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
