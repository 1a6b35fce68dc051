"""A few sizes of about one area, among which each picture's shape chooses."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline.errors import ConfigError
from feedline.image import _arguments as check
from feedline.image._result_sizes import check_sizes, find_result_sizes


class Buckets:
    """A `size` for aspect-ratio bucketing: each picture is scaled to cover the bucket nearest its shape, and cropped.

    A bucket's sides are multiples of `step`. For each such side, the other is the longest that keeps within `area`
    pixels. No bucket is more than `max_ratio` times as long as it is wide.
    """

    def __init__(self, area: int = 1024**2, *, step: int = 64, max_ratio: float = 4) -> None:
        step = check.count("step", step, most=check.LARGEST_SIDE)
        cells = check.count("area", area, most=check.LARGEST_SIDE**2) // step**2
        ratio = check.bounded("max_ratio", max_ratio, 1, check.LARGEST_SIDE)
        if not cells:
            raise ConfigError(
                f"area={area} counts pixels, and the smallest bucket with step={step} has {step**2:,}; "
                f"for a side of {area}, write area={area}**2"
            )
        pairs = {(side, cells // side) for side in range(1, min(cells, check.LARGEST_SIDE // step) + 1)}
        pairs |= {pair[::-1] for pair in pairs} | {(math.isqrt(cells),) * 2}
        shapes = [(down * step, across * step) for down, across in pairs]
        allowed = [shape for shape in shapes if max(shape) <= min(ratio * min(shape), check.LARGEST_SIDE)]
        self._shapes = tuple(sorted(allowed, key=lambda shape: shape[1] / shape[0]))

    def assign(self, sizes: ArrayLike) -> NDArray[np.int64]:
        """The bucket that `Decode` chooses for each upright height and width, as an (n, 2) array of the same.

        The rows (0, 0), which `sizes` gives for unreadable pictures, are shared among the others' buckets in
        proportion, so that a loader finds replacements for them.
        """
        chosen = find_result_sizes(check_sizes(sizes), buckets=self._shapes)
        unreadable = chosen[:, 0] == 0
        if count := int(unreadable.sum()):
            sound = chosen[~unreadable] if count < len(chosen) else np.array([self._shapes[len(self._shapes) // 2]])
            middles = (2 * np.arange(count) + 1) * len(sound) // (2 * count)
            chosen[unreadable] = sound[np.lexsort(sound.T)[middles]]
        return chosen
