"""`from_arrays`: columns in memory, gathered a batch at a time."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from feedline.dataset._columns import Columns, tensor_rows, would_round
from feedline.dataset._dataset import Dataset
from feedline.dataset._protocols import Source
from feedline.dataset._tree import copy_sample, is_tensor
from feedline.errors import ConfigError
from feedline.plan._types import Ids


def as_rows(name: str, values: Any) -> Any:
    """`values` as an array if it holds numbers of one shape, and else as a list. Arrays are not copied."""
    if is_tensor(values) and isinstance(values := tensor_rows(values), list):
        return values
    if isinstance(values, list | tuple):
        if not values or isinstance(values[0], str | bytes | tuple):
            return values
        try:
            array = np.asarray(values)
        except (ValueError, TypeError):
            return values
        return array if array.dtype.kind in "biufc" and not would_round(values, array.dtype) else values
    array = values if isinstance(values, np.ndarray) else np.asarray(values)
    if not array.ndim:
        raise ConfigError(f"{name} is a single {type(values).__name__}; it needs one entry for each sample")
    return array


def take_rows(values: Any, ids: Ids) -> Any:
    if not isinstance(values, np.ndarray) or values.dtype.kind == "O":
        return [copy_sample(values[index]) for index in ids.tolist()]
    if values.dtype.kind in "UST":
        return values[ids].tolist()
    if isinstance(values, np.ma.MaskedArray):
        return values[ids]
    if not (values.flags.c_contiguous and values.flags.aligned):  # `take` would copy the whole array first
        return np.ascontiguousarray(values[ids])
    rows = Source.allocate((len(ids), *values.shape[1:]), values.dtype)
    # The ids are in range, and any other mode would go through a temporary array.
    np.asarray(values).take(ids, axis=0, out=rows, mode="clip")
    return rows


class ArraySource(Source):
    releases_gil = True

    def __init__(self, columns: dict[str, Any], size: int) -> None:
        self._columns, self._size = columns, size

    def __len__(self) -> int:
        return self._size

    def read(self, ids: Ids, wanted: Container[Any] | None = None) -> Sequence[Any]:
        names = [name for name in self._columns if wanted is None or name in wanted]
        return Columns._of({name: take_rows(self._columns[name], ids) for name in names}, len(ids))

    def _lengths_(self, field: str | None) -> Ids | None:
        ragged = [
            values
            for name, values in self._columns.items()
            if field in (None, name) and self._size and isinstance(values[0], list | np.ndarray)
        ]
        if len(ragged) != 1:
            return None
        if isinstance(values := ragged[0], np.ndarray) and values.ndim > 1:
            return np.broadcast_to(np.int64(values.shape[1]), self._size)
        try:
            return np.fromiter(map(len, values), np.int64, self._size)
        except TypeError:  # some entry is no sequence
            return None


def from_arrays(**arrays: Any) -> Dataset:
    """A dataset whose sample i is `{name: array[i]}`."""
    columns = {name: as_rows(name, values) for name, values in arrays.items()}
    sizes = {name: len(values) for name, values in columns.items()}
    if len(set(sizes.values())) != 1:
        raise ConfigError(f"fl.from_arrays needs one or more arrays of equal length; got the lengths {sizes}")
    return Dataset(ArraySource(columns, max(sizes.values())))
