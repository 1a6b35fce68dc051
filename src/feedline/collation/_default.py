"""The default collation: keep the structure, stack arrays, tensors and numbers, and list the rest."""

import collections
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline.collation._stacker import Stacker
from feedline.dataset._columns import Columns, would_round
from feedline.dataset._form import Form, Listed, Number, field_form
from feedline.dataset._tree import get_children, is_tensor, map_leaves, rebuild
from feedline.workers._context import current

_NUMBERS = (int, float, complex, np.number, np.bool_, np.datetime64)


class StackError(ValueError):
    """One row does not stack with the others."""

    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row = row

    def __reduce__(self) -> tuple[Any, ...]:
        return StackError, (self.row, str(self))


def collate(samples: Sequence[Any], form: Form = None) -> Any:
    """A list of samples, at least one, as a batch whose large arrays and tensors lie in the batch's own buffer."""
    stacker = Stacker(current().empty)
    return stack(stacker.collect(samples, len(samples)), stacker=stacker, form=form)


def stack(values: Any, path: str = "", *, stacker: Stacker | None = None, form: Form = None) -> Any:
    """Collates `Columns`, an array of rows, or a list of samples, which may have come through `stacker`."""
    if isinstance(values, Columns):
        return {
            name: stack(column, f"{path}[{name!r}]", form=field_form(form, name))
            for name, column in values._by_name.items()
        }
    if isinstance(values, np.ndarray) and values.dtype.kind in "OUST":
        return values.tolist()
    if isinstance(form, Listed):
        return list(values)
    batch = values if isinstance(values, np.ndarray) else _stack_rows(values, path, stacker, form)
    return _widen(batch, form)


def _widen(batch: Any, form: Form) -> Any:
    """An array in the dtype that its field has over the whole dataset."""
    if not isinstance(form, Number) or not isinstance(batch, np.ndarray) or batch.dtype == form.dtype:
        return batch
    exact = np.can_cast(batch.dtype, form.dtype) and not would_round([batch], form.dtype)
    return batch.astype(form.dtype) if exact else batch


def _stack_rows(values: Sequence[Any], path: str, stacker: Stacker | None, form: Form) -> Any:
    if stacker is not None and (block := stacker.find_block(values)) is not None:
        return block
    kinds = set(map(type, values))
    if kinds <= {str, bytes, list, type(None)}:
        return list(values)
    if all(issubclass(kind, _NUMBERS) for kind in kinds):
        return _numbers(values, kinds, path, form)
    if all(issubclass(kind, np.ndarray | np.number | int | float) for kind in kinds):
        return _arrays(values, path, form)
    if all(map(is_tensor, values)):
        _check_shapes([tuple(value.shape) for value in values], path)
        if len(dtypes := {value.dtype for value in values}) > 1:
            warn_of_varying(path, _named(dtypes))
        return sys.modules["torch"].stack(list(values))
    rows = [children for value in values if (children := get_children(value)) is not None]
    if len(rows) < len(values):
        if rows or any(issubclass(kind, (*_NUMBERS, np.ndarray)) for kind in kinds) or any(map(is_tensor, values)):
            warn_of_varying(path, _named("None" if kind is type(None) else kind.__name__ for kind in kinds))
        return list(values)
    rows = fill_listed(rows, form)
    if all(row.keys() == rows[0].keys() for row in rows):
        columns = {
            name: stack([row[name] for row in rows], f"{path}[{name!r}]", stacker=stacker, form=field_form(form, name))
            for name in rows[0]
        }
        return rebuild(values[0], columns)
    # Inside a sample, records with differing fields are free-form metadata, such as the JSON beside a web image.
    if path:
        warn_of_varying(path, "records with differing fields")
        return list(values)
    fields = [tuple(sorted(row, key=repr)) for row in rows]
    raise _stack_error("the fields", fields, "map them to the same fields, or pass collate=list")


def fill_listed(rows: list[Mapping[Any, Any]], form: Form) -> list[Mapping[Any, Any]]:
    """The rows, with `None` for each listed field that one lacks."""
    if not isinstance(form, dict) or all(row.keys() >= form.keys() for row in rows):
        return rows
    gaps = {name: None for name, part in form.items() if isinstance(part, Listed)}
    return [{**gaps, **row} for row in rows]


def _named(kinds: Any) -> str:
    return " and ".join(sorted(map(str, kinds)))


def warn_of_varying(path: str, found: str) -> None:
    what = f"the field {path} holds" if path else "the samples are"
    current().warn(
        "collation varies",
        f"{what} {found} in one batch, so its form depends on which rows share a batch; "
        "give it one type in a `map`, or pass collate=list",
    )


def _numbers(values: Sequence[Any], kinds: set[type], path: str, form: Form) -> Any:
    if kinds == {int}:
        try:
            return np.array(values, np.int64)
        except OverflowError:  # left to itself, NumPy would round them to floats
            warn_of_varying(path, "integers past 64 bits")
            return list(values)
    array = np.array(values)
    listed = array.dtype.kind == "O" or (len(kinds) > 1 and would_round(values, array.dtype))
    if len(kinds) > 1 and (listed or form is None) and len(dtypes := set(map(np.dtype, kinds))) > 1:
        warn_of_varying(path, _named(dtypes))
    return list(values) if listed else array


def _stack_error(what: str, found: list[Any], remedy: str) -> StackError:
    usual = collections.Counter(found).most_common(1)[0][0]
    row = next(row for row, value in enumerate(found) if value != usual)
    return StackError(row, f"it has {what} {found[row]}, where others in its batch have {usual}; {remedy}")


def _check_shapes(shapes: list[tuple[int, ...]], path: str) -> None:
    if len(set(shapes)) > 1:
        what = f"in sample{path} the shape" if path else "the shape"
        remedy = "resize it, batch like samples (such as those of one bucket) with group_by=, "
        remedy += "or pass collate=fl.pad_collate() or collate=list"
        if len({shape[1:] for shape in shapes}) > 1:
            remedy += "; pad_collate pads one axis, the first unless fields={field: axis} names another"
        raise _stack_error(what, shapes, remedy)


def _arrays(values: Sequence[Any], path: str, form: Form) -> Any:
    arrays = [np.asanyarray(value) for value in values]
    _check_shapes([array.shape for array in arrays], path)
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) > 1 and form is None and all(dtype.kind in "biufc" for dtype in dtypes):
        warn_of_varying(path, _named(dtypes))
    if any(isinstance(array, np.ma.MaskedArray) for array in arrays):
        return np.ma.stack(arrays)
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
