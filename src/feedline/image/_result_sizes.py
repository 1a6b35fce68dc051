"""Tells the sizes of results ahead, by the very code that chooses them while decoding."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline._native import image as native
from feedline.errors import ConfigError


def check_sizes(sizes: ArrayLike) -> NDArray[np.int64]:
    rule = "assign takes a row of height and width for each picture, as fl.image.sizes gives them"
    try:
        array = np.asarray(sizes)
    except ValueError:
        raise ConfigError(f"{rule}, not {sizes!r:.80}") from None
    array = np.empty((0, 2), np.int64) if array.shape == (0,) else array
    if array.ndim != 2 or array.shape[1] != 2 or array.dtype.kind not in "iuf":
        raise ConfigError(f"{rule}, not {array.dtype} of shape {array.shape}")
    sound = ((array >= 1) & (array < 2**31) & (array == np.floor(array))).all(axis=1) | (array == 0).all(axis=1)
    if not sound.all():
        row = int(sound.argmin())
        raise ConfigError(f"{rule}, and row {row} is {array[row].tolist()}; give (0, 0) where they are not known")
    return array.astype(np.int64, copy=False)


def find_result_sizes(
    sizes: NDArray[np.int64], *, fit: tuple[int, int, int] = (0, 0, 0), buckets: Sequence[tuple[int, int]] = ()
) -> NDArray[np.int64]:
    """(0, 0) for a picture that gives no result."""
    results = sizes.copy()
    native.to_result_sizes(fit, buckets, results)
    return results
