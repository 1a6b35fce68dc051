"""Takes arrays and CPU tensors apart for pickling, at less cost than their own reducers."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Reduced = tuple[Callable[..., Any], tuple[Any, ...]]

_PICKLING = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__", "__torch_dispatch__"}
_INTEGER_OF_SIZE = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


def plain_dtype(array: NDArray[Any]) -> Any:
    """The array's type, as a short string where that says all."""
    return array.dtype.str if array.dtype.isbuiltin == 1 else array.dtype


def memory_order(array: NDArray[Any]) -> list[int]:
    """Axes from slowest to fastest. A copy that follows it keeps a channels-last batch channels-last."""
    if array.flags.c_contiguous or 0 in array.strides:
        return list(range(array.ndim))
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def copy_into(array: NDArray[Any], memory: Any) -> NDArray[Any]:
    """A dense copy at the start of `memory`."""
    order = memory_order(array)
    dense = np.ndarray([array.shape[axis] for axis in order], array.dtype, memory)
    copy = dense.transpose(sorted(range(array.ndim), key=order.__getitem__))
    np.copyto(copy, array)
    return copy


def reduce_by_copy(array: NDArray[Any]) -> Reduced:
    """The array's bytes go in the pickle. The copy is writable and pins nothing."""
    if array.flags.c_contiguous:
        return np.ndarray, (array.shape, plain_dtype(array), bytearray(array.tobytes()))
    memory = bytearray(array.nbytes)
    return np.ndarray, (array.shape, plain_dtype(array), memory, 0, copy_into(array, memory).strides)


def reduce_tensor(tensor: Any) -> Reduced | None:
    """An ordinary CPU tensor as a NumPy view of it, which is then pickled as any array is. `None` for all else."""
    torch = sys.modules.get("torch")
    if torch is None or not issubclass(kind := type(tensor), getattr(torch, "Tensor", ())):
        return None
    if kind is not torch.Tensor:
        # Subclasses that only tag their data, as torchvision's images and boxes do.
        if tensor.requires_grad or any(
            _PICKLING & vars(base).keys() for base in kind.__mro__[: kind.__mro__.index(torch.Tensor)]
        ):
            return None
        return _restore_subclass, (tensor.as_subclass(torch.Tensor), kind, vars(tensor))
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        return None
    if tensor.requires_grad or tensor.__dict__ or tensor.is_conj() or tensor.is_neg():
        return None
    try:
        return _tensor, (tensor.numpy(), None)
    except TypeError:  # a type that NumPy lacks, such as bfloat16
        bits = tensor.view(getattr(torch, _INTEGER_OF_SIZE[tensor.element_size()]))
        return _tensor, (bits.numpy(), str(tensor.dtype).removeprefix("torch."))


def _restore_subclass(tensor: Any, kind: type, attributes: dict[str, Any]) -> Any:
    tagged = tensor.as_subclass(kind)
    vars(tagged).update(attributes)
    return tagged


def _tensor(array: NDArray[Any], dtype: str | None) -> Any:
    import torch

    tensor = torch.from_numpy(array)
    return tensor if dtype is None else tensor.view(getattr(torch, dtype))
