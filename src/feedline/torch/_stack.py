"""torch's default collation, writing into buffers that are used again."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from feedline.collation._stacker import Allocate, FieldBuffer, Stacker
from feedline.torch._internals import collate, collate_tensor_fn, default_collate_fn_map
from feedline.workers._buffers import SMALL

_MOST_AHEAD = 4 << 30  # bytes allocated on the word of `batch_size`, which a stream may never reach
_MOST_FIELDS = 64  # a longer container holds data, not fields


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


class _TensorBuffer(FieldBuffer):
    """Copies with torch, which takes every dtype and, unlike `numpy()`, leaves the dataset's tensors resizable."""

    def adopt(self, value: Any, row: int) -> Any:
        block = self.block
        if type(value) is not torch.Tensor or not _is_plain(value):
            return value
        if value.dtype != block.dtype or value.shape != block.shape[1:]:
            return value
        self.filled += 1
        block[row] = value
        return block[row]


class TorchStacker(Stacker):
    """Gives the same batches as `default_collate`."""

    def __init__(self, allocate: Allocate, *, in_worker: bool) -> None:
        super().__init__(allocate)
        self._in_worker = in_worker
        # A worker's process is ours, so a `collate_fn` that calls `default_collate` can have the buffers too.
        self._rules = default_collate_fn_map if in_worker else dict(default_collate_fn_map)
        if self._rules.get(torch.Tensor) is collate_tensor_fn:
            self._rules[torch.Tensor] = self._stack

    def collate(self, samples: Any) -> Any:
        return collate(samples, collate_fn_map=self._rules)

    def _get_children(self, sample: Any) -> Mapping[Any, Any] | None:
        if (kind := type(sample)) not in (dict, list, tuple) or len(sample) > _MOST_FIELDS:
            return None
        return sample if kind is dict else dict(enumerate(sample))

    def _make_field(self, value: Any, rows: int) -> FieldBuffer | None:
        if type(value) is np.ndarray:
            return super()._make_field(value, rows) if _is_large(value, rows) else None
        if type(value) is not torch.Tensor or not _is_plain(value) or not _is_large(value, rows):
            return None
        # Without workers, torch may keep the samples' own order in memory.
        return _TensorBuffer(self._new_tensor(rows, value)) if self._in_worker or value.is_contiguous() else None

    def _new_tensor(self, rows: int, like: Any) -> Any:
        shape, size = (rows, *like.shape), rows * like.nbytes
        if size < SMALL:
            return torch.empty(shape, dtype=like.dtype, device="cpu")
        memory = torch.from_numpy(self._allocate((size,), np.uint8)).untyped_storage()
        # `set_` makes a tensor of its own: a view would refuse `detach_`.
        return torch.empty(0, dtype=like.dtype, device="cpu").set_(memory, 0, shape)

    def _stack(self, batch: Any, *, collate_fn_map: Any = None) -> Any:
        if not (self._in_worker or self._fields) or not _is_plain(batch[0]):
            return collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
        if (block := self.find_block(batch)) is not None:
            return block
        # As in torch, a worker casts to the first sample's dtype, and the trainer's own process promotes.
        return torch.stack(batch, out=self._new_tensor(len(batch), batch[0]) if self._in_worker else None)
