"""Moves each large array of a sample into its row of the batch as the sample arrives.

The sample is then still in the CPU's cache, and its memory serves the next one, where a list of them all would touch
fresh pages for every batch.
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline.dataset._tree import get_children, is_tensor, rebuild

Allocate = Callable[[tuple[int, ...], DTypeLike], NDArray[Any]]
_LARGE = 16 * 1024  # bytes


def as_array(value: Any) -> NDArray[Any] | None:
    if type(value) in (np.ndarray, np.memmap):
        return value if value.dtype.kind in "biufc" else None
    try:
        return value.numpy() if is_tensor(value) else None
    except (TypeError, RuntimeError):  # another device or layout, a gradient, or a dtype that NumPy lacks
        return None


def _is_dense_tensor(value: Any) -> bool:
    return is_tensor(value) and type(value) is (torch := sys.modules["torch"]).Tensor and value.layout is torch.strided


def _address(rows: Any) -> int:
    return int(rows.ctypes.data if isinstance(rows, np.ndarray) else rows.data_ptr())


class FieldBuffer:
    """One large field of a batch, filled a row at a time."""

    def __init__(self, block: Any) -> None:
        self.block = block
        self.filled = 0

    def adopt(self, value: Any, row: int) -> Any:
        """Copies `value` to its row and returns that, or leaves a value that does not fit for collation to judge."""
        block, array = self.block, as_array(value)
        if array is None or array.dtype != block.dtype or array.shape != block.shape[1:]:
            return value
        self.filled += 1
        block[row] = array
        return block[row] if array is value else sys.modules["torch"].from_numpy(block[row])


class Stacker:
    """Samples come out equal to what went in, with views of the batch for their large fields.

    Collation then asks `find_block` before it stacks a field.
    """

    def __init__(self, allocate: Allocate) -> None:
        self._allocate = allocate
        self._fields: dict[int, FieldBuffer] = {}

    def collect(self, samples: Iterable[Any], rows: int) -> list[Any]:
        """Draws `rows` samples, at least one, adopting each before the next is made."""
        remaining = iter(samples)
        collected = [next(remaining)]
        if (plan := self.plan(collected[0], rows)) is None:
            collected.extend(remaining)
        else:
            collected[0] = self.adopt(plan, collected[0], 0)
            collected.extend(self.adopt(plan, sample, row) for row, sample in enumerate(remaining, 1))
        return collected

    def plan(self, sample: Any, rows: int) -> Any:
        """Allocates the large fields of a batch of samples like this one. Returns `None` if there are none."""
        if (children := self._get_children(sample)) is not None:
            return {key: inner for key, value in children.items() if (inner := self.plan(value, rows))} or None
        if (field := self._make_field(sample, rows)) is not None:
            self._fields[_address(field.block)] = field
        return field

    def adopt(self, plan: Any, sample: Any, row: int) -> Any:
        if type(plan) is not dict:
            return plan.adopt(sample, row)
        if (children := self._get_children(sample)) is None:
            return sample
        return rebuild(
            sample,
            {key: self.adopt(plan[key], value, row) if key in plan else value for key, value in children.items()},
        )

    def find_block(self, values: Sequence[Any]) -> Any:
        """The stacked form of a field's arrays or tensors, if `adopt` has put them all in place."""
        if not self._fields or not (type(values[0]) is np.ndarray or _is_dense_tensor(values[0])):
            return None
        field = self._fields.get(_address(values[0]))
        if field is None or field.filled != len(values):
            return None
        block = field.block if len(values) == len(field.block) else field.block[: len(values)]
        return sys.modules["torch"].from_numpy(block) if type(block) is np.ndarray and is_tensor(values[0]) else block

    def release(self) -> None:
        self._fields.clear()

    def _get_children(self, sample: Any) -> Mapping[Any, Any] | None:
        return get_children(sample)

    def _make_field(self, value: Any, rows: int) -> FieldBuffer | None:
        if (array := as_array(value)) is None or array.nbytes < _LARGE:
            return None
        return FieldBuffer(self._allocate((rows, *array.shape), array.dtype))
