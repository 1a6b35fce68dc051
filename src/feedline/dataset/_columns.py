"""Dict samples stored by column, so that built-in stages pass a batch along without a Python call per row."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np

_EXACT_IN_FLOATS = 2**53


class Columns(Sequence[dict[Any, Any]]):
    """`count` dict samples. A column is a list, or an array whose first axis is the rows.

    An array column becomes the batch's field as it is, so it must be writable and belong to this batch alone.
    """

    __slots__ = ("columns", "rows")

    def __init__(self, columns: dict[Any, Any], count: int) -> None:
        self.columns = columns
        self.rows = count

    def __len__(self) -> int:
        return self.rows

    @overload
    def __getitem__(self, index: int) -> dict[Any, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> "Columns": ...
    def __getitem__(self, index: int | slice) -> "dict[Any, Any] | Columns":
        picked = range(self.rows)[index]
        part = {name: column[index] for name, column in self.columns.items()}
        return Columns(part, len(picked)) if isinstance(picked, range) else part

    def __iter__(self) -> Iterator[dict[Any, Any]]:
        if not self.columns:
            return ({} for _ in range(self.rows))
        names = tuple(self.columns)
        return (dict(zip(names, values, strict=True)) for values in zip(*self.columns.values(), strict=True))


def materialize(rows: Iterable[Any]) -> Any:
    """Runs a lazy stage to its end. Lists, arrays and `Columns` stay as they are."""
    return rows if isinstance(rows, list | Columns | np.ndarray) else list(rows)


def to_columns(rows: Any) -> Columns | None:
    """`rows` as `Columns`, if they are all plain dicts with the same keys."""
    if isinstance(rows, Columns):
        return rows
    if not len(rows) or type(rows[0]) is not dict:
        return None
    names = rows[0].keys()
    if any(type(row) is not dict or row.keys() != names for row in rows):
        return None
    return Columns({name: [row[name] for row in rows] for name in names}, len(rows))


def would_round(values: Iterable[Any], dtype: "np.dtype[Any]") -> bool:
    """Whether `dtype` would round a whole number among `values`, as the floats that NumPy falls back on do."""
    if dtype.kind not in "fc":
        return False
    for value in values:
        if isinstance(value, int | np.integer):
            if abs(int(value)) > _EXACT_IN_FLOATS:
                return True
        elif isinstance(value, list | tuple):
            if would_round(value, dtype):
                return True
        elif (
            isinstance(value, np.ndarray)
            and value.dtype.kind in "iu"
            and value.size
            and would_round((value.min(), value.max()), dtype)
        ):
            return True
    return False
