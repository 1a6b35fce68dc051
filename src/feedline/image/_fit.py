"""A size that follows each picture's shape."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline.errors import ConfigError
from feedline.image import _arguments as check
from feedline.image._result_sizes import check_sizes, find_result_sizes

_MOST_PIXELS = check.LARGEST_SIDE**2


class Fit:
    """A `size` that keeps each picture's shape, as vision-language models take it.

    Each side is rounded to the nearest `multiple_of`. If the area is then out of bounds, the picture is scaled until
    it fits. `max_pixels` wins where no such size meets both bounds.
    """

    def __init__(self, *, min_pixels: int | None = None, max_pixels: int | None = None, multiple_of: int = 1) -> None:
        least = 1 if min_pixels is None else check.count("min_pixels", min_pixels, most=_MOST_PIXELS)
        most = _MOST_PIXELS if max_pixels is None else check.count("max_pixels", max_pixels, most=_MOST_PIXELS)
        unit = check.count("multiple_of", multiple_of, most=check.LARGEST_SIDE)
        if most < least:
            raise ConfigError(f"max_pixels={most} is under min_pixels={least}")
        if most < unit**2:
            raise ConfigError(
                f"max_pixels={most} is an area, and the smallest with multiple_of={unit} is {unit} x {unit}; "
                f"use at least {unit**2}"
            )
        self._bounds = least, most, unit

    def assign(self, sizes: ArrayLike) -> NDArray[np.int64]:
        """What `Decode` makes of each upright height and width, as an (n, 2) array. (0, 0) stays as it is."""
        return find_result_sizes(check_sizes(sizes), fit=self._bounds)
