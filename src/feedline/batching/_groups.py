"""Turns `group_by` into a number for each sample."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.dataset._content import Content
from feedline.dataset._field_values import find_column
from feedline.dataset._lengths import unwrap_array
from feedline.errors import ConfigError
from feedline.plan._types import Ids

_AT_ONCE = 1 << 16


def number_groups(content: Content, group_by: Any) -> NDArray[Any]:
    """Small whole numbers, by id, that are equal where the values are. Nothing depends on which group gets which."""
    values = find_column(content, group_by, f"group_by={group_by!r}") if isinstance(group_by, str) else group_by
    values = unwrap_array(values)
    is_listed = values.ndim if isinstance(values, np.ndarray) else isinstance(values, Sequence)
    if not is_listed or isinstance(values, bytes):
        raise ConfigError(
            f"group_by takes a column's name, or a list or array with a value for each sample; got {values!r:.60}"
        )
    if len(values) != content.size:
        raise ConfigError(
            f"group_by has {len(values):,} values for {content.size:,} samples; give one for each sample as it is "
            "before shuffle, order and repeat, with the sources of a mix end to end. To group by several columns, "
            "give a tuple of their values for each sample"
        )
    if not content.size:
        return np.empty(0, np.uint8)
    is_numeric = isinstance(values, np.ndarray) and values.dtype.kind in "biuf"
    numbers = _number_rows(values.reshape(len(values), -1)) if is_numeric else _number_objects(values)
    return numbers.astype(np.min_scalar_type(int(numbers.max())))


def _number_rows(table: NDArray[Any]) -> Ids:
    numbers = np.zeros(len(table), np.int64)
    for index, column in enumerate(table.T):
        own = _number_column(column)
        numbers = _number_column(numbers * (int(own.max()) + 1) + own) if index else own
    return numbers


def _number_column(column: NDArray[Any]) -> Ids:
    if column.dtype.kind == "f" or column.min() < 0 or column.max() > len(column):
        return np.searchsorted(np.unique(column), column)  # NaNs make one group
    column = column.astype(np.int64, copy=False)
    return (np.cumsum(np.bincount(column) > 0) - 1).take(column)


def _number_objects(values: Any) -> Ids:
    numbers, known = np.empty(len(values), np.int64), dict[Any, int]()
    if isinstance(values, np.ndarray):
        rest = itertools.chain.from_iterable(values[i : i + _AT_ONCE].tolist() for i in range(0, len(values), _AT_ONCE))
    else:
        rest = itertools.chain(values)
    for start in range(0, len(values), _AT_ONCE):
        part = list(itertools.islice(rest, _AT_ONCE))
        try:
            distinct = dict.fromkeys(part)
        except TypeError:
            distinct = dict.fromkeys(part := list(map(make_hashable, part)))
        own = {value: known.setdefault(make_hashable(value), len(known)) for value in distinct}
        numbers[start : start + len(part)] = list(map(own.__getitem__, part))
    return numbers


def make_hashable(value: Any) -> Any:
    """A value that hashes by its content, as a list or a tensor does not."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(make_hashable, value))
    if isinstance(value, Mapping):
        return frozenset((name, make_hashable(part)) for name, part in value.items())
    if type(value).__hash__ is None:
        raise ConfigError(f"group_by holds {value!r:.60}; a group is a number, a string, or a tuple of those")
    try:
        return None if value != value else value
    except TypeError:  # pandas' NA, whose comparisons are neither true nor false
        return None
