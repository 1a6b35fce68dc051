"""torch's default collation, writing into buffers that are used again."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map

from feedline.workers._buffers import SMALL

Empty = Callable[[tuple[int, ...], DTypeLike], NDArray[Any]]
_MOST_AHEAD = 4 << 30  # bytes allocated on the word of `batch_size`, which a stream may never reach


def _is_plain(value: Any) -> bool:
    """Whether a tensor's values are its own bytes in the CPU's memory."""
    return (
        type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_nested or value.is_quantized)
    )


def _is_large(sample: Any, rows: int) -> bool:
    return bool(SMALL <= sample.nbytes <= _MOST_AHEAD // rows)


class _Field:
    """One large field of a batch, filled a row at a time."""

    def __init__(self, block: Any) -> None:
        self.block = block
        self.filled = 0

    def adopt(self, value: Any, row: int) -> Any:
        """Copies `value` to its row and returns that, or leaves a value that does not fit for collation to judge."""
        block = self.block
        if type(value) is not type(block) or value.dtype != block.dtype or value.shape != block.shape[1:]:
            return value
        if type(value) is not np.ndarray and not _is_plain(value):
            return value
        self.filled += 1
        block[row] = value
        return block[row]


class Stacker:
    """Gives the same batches as `default_collate`.

    Large samples move into the batch as they are read, while they are still in the CPU's cache. Each one's memory then
    serves the next, where a list of them all would touch fresh pages for every batch.
    """

    def __init__(self, empty: Empty, *, in_worker: bool) -> None:
        self._empty = empty
        self._in_worker = in_worker
        self._fields: dict[int, _Field] = {}
        # A worker's process is ours, so a `collate_fn` that calls `default_collate` can have the buffers too.
        self._rules = default_collate_fn_map if in_worker else dict(default_collate_fn_map)
        if self._rules.get(torch.Tensor) is collate_tensor_fn:
            self._rules[torch.Tensor] = self._stack

    def collate(self, samples: Any) -> Any:
        return collate(samples, collate_fn_map=self._rules)

    def plan(self, sample: Any, rows: int) -> Any:
        """Allocates the large fields of a batch of samples like this one. Returns `None` if there are none."""
        kind = type(sample)
        if kind is torch.Tensor:
            # Without workers, torch may keep the samples' own order in memory.
            if not _is_plain(sample) or not _is_large(sample, rows) or not (self._in_worker or sample.is_contiguous()):
                return None
            block = self._allocate(rows, sample)
            return self._fields.setdefault(block.data_ptr(), _Field(block))
        if kind is np.ndarray:
            if not _is_large(sample, rows) or sample.dtype.kind not in "biufc":
                return None
            block = self._empty((rows, *sample.shape), sample.dtype)
            return self._fields.setdefault(block.ctypes.data, _Field(block))
        if kind not in (dict, list, tuple) or len(sample) > 64:  # a longer one holds data, not fields
            return None
        entries = sample.items() if kind is dict else enumerate(sample)
        return {key: inner for key, value in entries if (inner := self.plan(value, rows)) is not None} or None

    def adopt(self, plan: Any, sample: Any, row: int) -> Any:
        """Returns an equal sample whose large fields are rows of the batch."""
        if isinstance(plan, _Field):
            return plan.adopt(sample, row)
        kind = type(sample)
        if kind is dict:
            return {key: self.adopt(plan[key], value, row) if key in plan else value for key, value in sample.items()}
        if kind is tuple or kind is list:
            return kind([self.adopt(plan[at], value, row) if at in plan else value for at, value in enumerate(sample)])
        return sample

    def release(self) -> None:
        self._fields.clear()

    def _allocate(self, rows: int, like: Any) -> Any:
        shape, size = (rows, *like.shape), rows * like.nbytes
        if size < SMALL:
            return torch.empty(shape, dtype=like.dtype, device="cpu")
        memory = torch.from_numpy(self._empty((size,), np.uint8)).untyped_storage()
        # `set_` makes a tensor of its own: a view would refuse `detach_`.
        return torch.empty(0, dtype=like.dtype, device="cpu").set_(memory, 0, shape)

    def _stack(self, batch: Any, *, collate_fn_map: Any = None) -> Any:
        first, rows = batch[0], len(batch)
        if not (self._in_worker or self._fields) or not _is_plain(first):
            return collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
        field = self._fields.get(first.data_ptr())
        if field is not None and field.filled == rows:
            block = torch.from_numpy(field.block) if type(field.block) is np.ndarray else field.block
            return block if rows == len(block) else block[:rows]
        # As in torch, a worker casts to the first sample's dtype, and the trainer's own process promotes.
        return torch.stack(batch, out=self._allocate(rows, first) if self._in_worker else None)
