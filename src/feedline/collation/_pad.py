"""`pad_collate`: collation for sequences of differing length."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._checks import check_choice, check_int, check_optional_int
from feedline.collation._default import stack
from feedline.dataset._columns import would_round
from feedline.dataset._tree import get_children, is_tensor, rebuild
from feedline.errors import ConfigError
from feedline.workers._context import current

_IGNORED_LABEL = -100


def _sequences(values: list[Any]) -> list[NDArray[Any]] | None:
    """A field's rows as arrays, if each is a sequence of numbers."""
    if not all(isinstance(value, list | np.ndarray) or is_tensor(value) for value in values):
        return None
    try:
        arrays = [np.asarray(value) for value in values]
    except (ValueError, TypeError):
        return None
    # An empty list says nothing of its type, and token ids are the usual content.
    arrays = [
        array.astype(np.int64) if isinstance(v, list) and not v else array
        for v, array in zip(values, arrays, strict=True)
    ]
    if any(isinstance(v, list) and would_round(v, array.dtype) for v, array in zip(values, arrays, strict=True)):
        return None
    return arrays if all(array.ndim and array.dtype.kind in "biufc" for array in arrays) else None


@dataclasses.dataclass(frozen=True)
class PadCollate:
    length: int | None
    multiple_of: int
    values: Any
    side: str
    mask: str | None

    releases_gil = True

    def __call__(self, samples: Sequence[Any]) -> Any:
        rows = [children for sample in samples if (children := get_children(sample)) is not None]
        if not rows:
            batch = self([{"": sample} for sample in samples])
            return batch[""] if self.mask is None else (batch[""], batch[self.mask])
        if len(rows) < len(samples) or any(row.keys() != rows[0].keys() for row in rows):
            return stack(list(samples))  # which says what is wrong
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        for name in self.values if isinstance(self.values, Mapping) else ():
            if name not in columns:
                raise ConfigError(f"pad_collate's values name the field {name!r}, but the fields are {list(columns)}")
        padded = self._choose_fields(columns)
        batch = {}
        for name, values in columns.items():
            if name in padded:
                batch[name] = _like(values[0], self._pad(name, padded[name]))
            elif get_children(values[0]) is not None:
                batch[name] = dataclasses.replace(self, mask=None, values=self._value(name))(values)
            else:
                batch[name] = stack(values, f"[{name!r}]")
        if self.mask is None:
            return rebuild(samples[0], batch)
        if not padded:
            raise ValueError(f"mask={self.mask!r} has no sequence to describe among the fields {list(columns)}")
        name = next(iter(padded))
        ones = [np.ones(len(array), bool) for array in padded[name]]
        mask = _like(columns[name][0], dataclasses.replace(self, values=False)._pad(name, ones))
        if isinstance(samples[0], tuple):
            return (*batch.values(), mask)
        return rebuild(samples[0], batch | {self.mask: mask})

    def _choose_fields(self, columns: dict[Any, list[Any]]) -> dict[Any, list[NDArray[Any]]]:
        """The fields to pad: the ragged, those named in `values`, and vectors of the same lengths as either."""
        found = {name: arrays for name, values in columns.items() if (arrays := _sequences(values)) is not None}
        lengths = {name: tuple(map(len, arrays)) for name, arrays in found.items()}
        named = self.values if isinstance(self.values, Mapping) else {}
        sure = {name: each for name, each in lengths.items() if name in named or len(set(each)) > 1}
        for name in found.keys() - sure.keys():
            if found[name][0].ndim > 1 or (sure and lengths[name] not in sure.values()):
                if isinstance(columns[name][0], list):
                    columns[name] = found[name]  # so that it is stacked, as it would be if it were ragged
                del found[name]
        return found

    def _value(self, name: Any) -> Any:
        return self.values.get(name) if isinstance(self.values, Mapping) else self.values

    def _pad(self, name: Any, arrays: list[NDArray[Any]]) -> NDArray[Any]:
        longest = max(map(len, arrays))
        if self.length is not None and longest > self.length:
            raise ValueError(
                f"a row of field {name!r} has length {longest}, past length={self.length}; truncate it first"
            )
        filled = [array for array in arrays if len(array)] or arrays
        if len({array.shape[1:] for array in filled}) > 1:
            raise ValueError(f"the rows of field {name!r} differ on more than their first axis, which alone is padded")
        dtype = np.result_type(*{array.dtype for array in filled})
        if (value := self._value(name)) is None:
            value = _IGNORED_LABEL if name == "labels" and dtype.kind != "b" else 0
        if dtype.kind in "biu" and np.array(value).astype(dtype) != value:
            dtype = np.dtype(np.int64 if float(value).is_integer() else np.float64)
        if would_round(filled, dtype):
            raise ValueError(f"field {name!r} mixes floats with whole numbers that they cannot hold; give it one type")
        width = -(-(self.length or longest) // self.multiple_of) * self.multiple_of
        batch = current().empty((len(arrays), width, *filled[0].shape[1:]), dtype)
        batch[...] = value
        for row, array in zip(batch, arrays, strict=True):
            if len(array):
                row[slice(len(array)) if self.side == "right" else slice(width - len(array), None)] = array
        return batch


def _like(example: Any, batch: NDArray[Any]) -> Any:
    return sys.modules["torch"].from_numpy(batch) if is_tensor(example) else batch


def pad_collate(
    *,
    length: int | None = None,
    multiple_of: int = 1,
    values: float | Mapping[Any, Any] | None = None,
    side: str = "right",
    mask: str | None = None,
) -> Callable[[Sequence[Any]], Any]:
    """A `collate` that pads sequences to `length`, or to the batch's longest, rounded up to `multiple_of`.

    `values` is the filler, for all fields or by field: 0 by default, and -100 for `labels`. `mask` names a new boolean
    field that is true where the first padded field holds data.
    """
    if mask is not None and not isinstance(mask, str):
        raise ConfigError(f'mask={mask!r} must name the new field, as in mask="attention_mask"')
    side = check_choice("side", side, ("left", "right"))
    return PadCollate(check_optional_int("length", length), check_int("multiple_of", multiple_of), values, side, mask)
