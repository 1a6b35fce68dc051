"""Finds the device memory that an object's own `to` method fills, wherever the object then keeps it."""

import functools
import sys
from collections.abc import Callable
from typing import Any

_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}


def move_watched(move: Callable[[Any], Any], value: Any, device_type: str) -> tuple[Any, list[Any]]:
    """`move(value)`, and what `record_stream` must then be called on."""
    tensor = sys.modules["torch"].Tensor
    if hasattr(value, "record_stream") and not isinstance(value, tensor):  # as graph batches have
        moved = move(value)
        return moved, [moved]
    with _watcher_class()() as watcher:
        moved = move(value)
    made = {id(one): one for one in [*watcher.results, moved] if isinstance(one, tensor)}
    return moved, [part for one in made.values() if one.device.type == device_type for part in _dense_parts(one)]


def _dense_parts(tensor: Any) -> list[Any]:
    if hasattr(tensor, "__tensor_flatten__"):  # a wrapper, such as a jagged tensor
        return [part for name in tensor.__tensor_flatten__()[0] for part in _dense_parts(getattr(tensor, name))]
    names = ("values",) if tensor.is_nested else _PARTS.get(str(tensor.layout), ())
    return [getattr(tensor, name)() for name in names] or [tensor]


@functools.cache
def _watcher_class() -> Any:
    import torch

    class _ResultWatcher(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        """Keeps what each torch function that this thread calls returns."""

        def __init__(self) -> None:
            super().__init__()
            self.results: list[Any] = []

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            self.results.append(result := function(*args, **kwargs or {}))
            return result

    return _ResultWatcher
