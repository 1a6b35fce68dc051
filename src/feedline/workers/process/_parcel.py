"""A value on its way from one worker process to another, which the trainer passes on without unpickling it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.workers._buffers import aligned
from feedline.workers.serialization._arrays import copy_into, memory_order, plain_dtype
from feedline.workers.serialization._codec import Codec

_LEAST_BYTES = 4 << 10  # a smaller array goes in the pickle


class Parcel(NamedTuple):
    regions: list[NDArray[np.uint8]]  # the first holds the arrays that had to be copied, and then the pickle
    pickle_start: int


class Packer:
    """Arrays that lie in `homes`, which are dense, stay there. All else takes `size` bytes, and is not yet copied."""

    def __init__(self, codec: Codec, value: Any, homes: Sequence[NDArray[Any]]) -> None:
        self._regions = [home.reshape(-1).view(np.uint8) for home in homes]
        self._spans = [(region.ctypes.data, len(region)) for region in self._regions]
        self._loose: list[tuple[NDArray[Any], int]] = []
        self._end = 0
        self._pickle = codec.dumps(value, self._place, least=_LEAST_BYTES)
        self.size = self._end + len(self._pickle)

    def _place(self, array: NDArray[Any]) -> tuple[Any, ...]:
        address = array.ctypes.data
        for index, (start, size) in enumerate(self._spans, 1):
            if 0 <= address - start < size:
                return index, array.shape, plain_dtype(array), address - start, array.strides, None
        self._loose.append((array, offset := self._end))
        self._end += aligned(array.nbytes)
        order = memory_order(array)
        return 0, array.transpose(order).shape, plain_dtype(array), offset, None, np.argsort(order).tolist()

    def fill(self, memory: NDArray[np.uint8]) -> Parcel:
        memory[self._end :] = np.frombuffer(self._pickle, np.uint8)
        for array, offset in self._loose:
            copy_into(array, memory[offset:])
        return Parcel([memory, *self._regions], self._end)


def unpack(codec: Codec, parcel: Parcel) -> Any:
    def fetch(index: int, shape: Any, dtype: Any, offset: int, strides: Any, axes: list[int] | None) -> NDArray[Any]:
        array: NDArray[Any] = np.ndarray(shape, dtype, parcel.regions[index], offset, strides)
        return array if axes is None else array.transpose(axes)

    return codec.loads(parcel.regions[0][parcel.pickle_start :], fetch)
