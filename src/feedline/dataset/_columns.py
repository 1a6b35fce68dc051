"""Dict samples stored by column, so that stages pass a batch along without a Python call for each row."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from feedline.dataset._tree import copy_sample, is_tensor
from feedline.errors import ConfigError

_EXACT_IN_FLOATS = 2**53


class Columns(Sequence[dict[Any, Any]]):
    """Dict samples, given by field: `Columns({"x": array, "name": list})`. An array's first axis is the rows.

    A source or transform may return this in place of a list of dicts. Each array then becomes a field of the batch
    with no work for each row, and is copied only if something else still refers to its memory.
    """

    __slots__ = ("_by_name", "_count")

    def __init__(self, columns: Mapping[Any, Any]) -> None:
        if not isinstance(columns, Mapping):
            raise ConfigError(f"Columns takes a dict from field to array or list, not a {type(columns).__name__}")
        self._by_name = {name: _check_column(name, values) for name, values in columns.items()}
        counts = set(map(len, self._by_name.values()))
        if len(counts) > 1:
            lengths = {name: len(values) for name, values in self._by_name.items()}
            raise ConfigError(f"Columns needs equally many rows in each field, and has {lengths}")
        self._count = max(counts, default=0)

    @staticmethod
    def _of(columns: dict[Any, Any], count: int) -> "Columns":
        """Skips the checks, and can hold rows that have no field."""
        made = Columns.__new__(Columns)
        made._by_name, made._count = columns, count
        return made

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> dict[Any, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> "Columns": ...
    def __getitem__(self, index: int | slice) -> "dict[Any, Any] | Columns":
        if isinstance(index, str):
            raise TypeError(f"Columns is a sequence of samples, so {index!r} is no index; use columns[row][{index!r}]")
        picked = range(self._count)[index]
        part = {name: column[index] for name, column in self._by_name.items()}
        return Columns._of(part, len(picked)) if isinstance(picked, range) else part

    def __iter__(self) -> Iterator[dict[Any, Any]]:
        if not self._by_name:
            return ({} for _ in range(self._count))
        names = tuple(self._by_name)
        return (dict(zip(names, values, strict=True)) for values in zip(*self._by_name.values(), strict=True))

    def __repr__(self) -> str:
        return f"<feedline.Columns: {self._count} rows of {list(self._by_name)}>"


class Ragged(list[Any]):
    """A column of arrays that lie end to end in `flat`, so that `pack` need not join them. Nothing may change it."""

    def __init__(self, flat: Any, bounds: list[int]) -> None:
        super().__init__(map(flat.__getitem__, map(slice, bounds, bounds[1:])))
        self.flat, self.bounds = flat, bounds

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _check_column(name: Any, values: Any) -> Any:
    if isinstance(values, Columns):
        return values
    if is_tensor(values) and values.ndim:
        values = tensor_rows(values)
    if not isinstance(values, list | tuple | range):
        if not hasattr(values, "__array__") or not (array := np.asanyarray(values)).ndim:
            raise ConfigError(f"the field {name!r} of Columns is {values!r:.60}; give an array or a list of its rows")
        if array.dtype.kind != "O":
            return array
        values = array
    return list(map(copy_sample, values))  # a later stage may change a row in place


def tensor_rows(tensor: Any) -> Any:
    """An array on the tensor's memory, or a list of its rows if NumPy lacks the dtype."""
    try:
        return tensor.detach().cpu().numpy()
    except TypeError:
        return list(tensor)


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
    return Columns._of({name: [row[name] for row in rows] for name in names}, len(rows))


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
