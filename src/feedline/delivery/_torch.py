"""Batches as torch tensors, on the CPU or on a device."""

from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from feedline._optional import require
from feedline.dataset._tree import map_leaves
from feedline.delivery._base import Delivery, is_numeric, native_order
from feedline.delivery._copy_thread import allow_graph_capture
from feedline.delivery._device_memory import move_watched
from feedline.errors import ConfigError


def to_torch(device: Any) -> Delivery:
    torch = require("torch", 'output="torch"', extra="torch")
    if device is None:
        return _TorchDelivery(torch)
    try:
        target = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f'device={device!r} is not a torch device; use one such as "cuda" or "cuda:1"') from error
    if target.type == "cpu":
        return _TorchDelivery(torch)
    if target.type != "meta":
        _check_present(torch, target)
    return _CudaDelivery(torch, target) if target.type == "cuda" else _DeviceDelivery(torch, target)


def _check_present(torch: Any, device: Any) -> None:
    # Counting devices, unlike using one, leaves the process free to fork and to choose its device later.
    backend = getattr(torch, device.type, None)
    if not hasattr(backend, "device_count"):
        return
    count = backend.device_count()  # type: ignore[union-attr]
    if (device.index or 0) >= count:
        remedy = f"use an index below {count}" if count else "leave `device` out to keep batches on the CPU"
        raise ConfigError(f'device="{device}" does not exist: torch sees {count} {device.type} devices; {remedy}')


class _TorchDelivery(Delivery):
    """Tensors that share the arrays' memory."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch

    def finish(self, batch: Any) -> Any:
        return map_leaves(self._tensor, batch)

    def _tensor(self, leaf: Any) -> Any:
        if type(leaf) is np.ndarray and leaf.flags.writeable:
            try:
                return self._torch.from_numpy(leaf)
            except (TypeError, ValueError):
                pass
        if not is_numeric(leaf):
            return leaf
        # Read-only memory, negative strides and foreign byte order need a copy.
        array = np.array(native_order(leaf), order="C")
        if array.dtype.name == "bfloat16":
            return self._torch.from_numpy(array.view(np.int16)).view(self._torch.bfloat16)
        return self._torch.from_numpy(array)


def _moves_itself(node: Any) -> bool:
    """A mapping's `to` may pass over nested values, as in Transformers, so it counts only if it knows of streams."""
    if isinstance(node, Mapping) and not (isinstance(node, MutableMapping) and hasattr(node, "record_stream")):
        return False
    return callable(getattr(node, "to", None))


class _DeviceDelivery(_TorchDelivery):
    """Blocking copies, made ahead of use. Objects with a `to` method, such as graph batches, move as it says."""

    moves = True

    def __init__(self, torch: Any, device: Any) -> None:
        super().__init__(torch)
        backend = getattr(torch, device.type, None)
        if device.index is None and getattr(backend, "is_initialized", bool)():
            # The current device belongs to a thread, and the mover's is not the trainer's.
            device = torch.device(device.type, backend.current_device())  # type: ignore[union-attr]
        self._device = device

    def stage(self, batch: Any, total_rows: int) -> Any:
        return map_leaves(self._move, batch, whole=_moves_itself)

    def finish(self, batch: Any) -> Any:
        return batch

    def _move(self, leaf: Any) -> Any:
        leaf = map_leaves(self._tensor, leaf)
        moved = leaf.to(self._device) if _moves_itself(leaf) else leaf
        return leaf if moved is None else moved  # some objects move in place


class _CudaDelivery(_DeviceDelivery):
    """Copies through pinned memory on a side stream, so that they overlap the trainer's kernels.

    Torch's two caching allocators reuse the buffers. The pinned one holds a buffer back until the copy that reads it
    has run. The device one, told by `record_stream`, holds a batch's memory back until the trainer's kernels have run.
    """

    _stream: Any = None

    def stage(self, batch: Any, total_rows: int) -> Any:
        cuda, memory = self._torch.cuda, list[Any]()

        def move(leaf: Any) -> Any:
            leaf = self._tensor(leaf)
            if self._is_plain(leaf):
                memory.append(leaf := self._copy(leaf))
            elif _moves_itself(leaf):
                leaf, holders = move_watched(self._move, leaf, self._device.type)
                memory.extend(holders)
            return leaf

        # Pinning under another current device would open a context on that GPU.
        with cuda.device(self._device):
            if self._stream is None:
                self._stream = cuda.Stream()
                allow_graph_capture()
            stream = self._stream
            with cuda.stream(stream):
                return map_leaves(move, batch, whole=_moves_itself), memory, stream.record_event()

    def finish(self, batch: Any) -> Any:
        copies, memory, arrived = batch
        consumer = self._torch.cuda.current_stream(self._stream.device)
        consumer.wait_event(arrived)
        for holder in memory:
            holder.record_stream(consumer)
        return copies

    def _is_plain(self, leaf: Any) -> bool:
        """A pinned copy keeps only the values. Any other kind of tensor knows best how it moves."""
        dense = type(leaf) is self._torch.Tensor and leaf.layout == self._torch.strided
        return dense and not (leaf.is_nested or leaf.is_quantized)

    def _copy(self, tensor: Any) -> Any:
        if tensor.is_cpu and tensor.numel():
            tensor = self._torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return tensor.to(self._device, non_blocking=True)
