"""A value on its way from one worker process to another, which the trainer passes on without unpickling it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.workers._buffers import ALIGNMENT
from feedline.workers.serialization._arrays import copy_into, memory_order, plain_dtype
from feedline.workers.serialization._codec import Codec

_LEAST_BYTES = 4 << 10  # a smaller array goes in the pickle


class Parcel(NamedTuple):
    regions: list[NDArray[np.uint8]]  # the first holds the arrays that had to be copied, and then the pickle
    pickle_start: int


def pack(
    codec: Codec, value: Any, homes: Sequence[NDArray[Any]], allocate: Callable[[int], NDArray[np.uint8]]
) -> Parcel:
    """Arrays that lie in `homes`, which are dense, stay there. All else goes in the bytes that `allocate` gives."""
    regions = [home.reshape(-1).view(np.uint8) for home in homes]
    spans = [(region.ctypes.data, len(region)) for region in regions]
    loose: list[tuple[NDArray[Any], int]] = []
    end = 0

    def place(array: NDArray[Any]) -> tuple[Any, ...]:
        nonlocal end
        address = array.ctypes.data
        for index, (start, size) in enumerate(spans, 1):
            if 0 <= address - start < size:
                return index, array.shape, plain_dtype(array), address - start, array.strides, None
        loose.append((array, offset := end))
        end += array.nbytes + -array.nbytes % ALIGNMENT
        order = memory_order(array)
        return 0, array.transpose(order).shape, plain_dtype(array), offset, None, np.argsort(order).tolist()

    data = codec.dumps(value, place, least=_LEAST_BYTES)
    memory = allocate(end + len(data))
    memory[end:] = np.frombuffer(data, np.uint8)
    for array, offset in loose:
        copy_into(array, memory[offset:])
    return Parcel([memory, *regions], end)


def unpack(codec: Codec, parcel: Parcel) -> Any:
    def fetch(index: int, shape: Any, dtype: Any, offset: int, strides: Any, axes: list[int] | None) -> NDArray[Any]:
        array: NDArray[Any] = np.ndarray(shape, dtype, parcel.regions[index], offset, strides)
        return array if axes is None else array.transpose(axes)

    return codec.loads(parcel.regions[0][parcel.pickle_start :], fetch)
