"""Batches as Paddle tensors."""

from typing import Any

import numpy as np

from feedline._optional import require
from feedline.delivery._base import Delivery, LeafDelivery, as_numpy, is_numeric, native_order, outlier
from feedline.errors import ConfigError

# Paddle reads NumPy's uint16 as the bits of bfloat16, and computes on no wider unsigned type.
_SIGNED = {"uint16": np.int32, "uint32": np.int64, "uint64": np.int64}


def to_paddle(device: Any) -> Delivery:
    paddle = require("paddle", 'output="paddle"', package="paddlepaddle")
    if not paddle.in_dynamic_mode():
        raise ConfigError('output="paddle" needs dynamic mode; feed a static program with output="numpy"')
    if device is not None:
        try:
            paddle.to_tensor(np.zeros(1, np.float32), place=device)
        except Exception as error:  # Paddle's type of error differs by device and build.
            raise ConfigError(
                f'Paddle cannot use device={device!r}; give a place that exists, such as "cpu" or "gpu:0" ({error})'
            ) from error
    return _PaddleDelivery(paddle, device)


class _PaddleDelivery(LeafDelivery):
    """Without a place, tensors are made in the trainer's thread, on whichever place is current there."""

    def __init__(self, paddle: Any, place: Any) -> None:
        self._paddle = paddle
        self._place = place
        self.moves = place is not None

    def _convert(self, leaf: Any) -> Any:
        leaf = as_numpy(leaf)
        if not is_numeric(leaf):
            return leaf
        array = native_order(leaf)
        name = array.dtype.name
        if name == "uint64" and (value := outlier(array, np.int64)) is not None:
            raise ConfigError(f"a uint64 field holds {value}, which Paddle's int64 cannot; drop or convert it in `map`")
        if name in _SIGNED:
            array = array.astype(_SIGNED[name])
        elif name == "bfloat16":
            array = array.view(np.uint16)
        return self._paddle.to_tensor(array, place=self._place)
