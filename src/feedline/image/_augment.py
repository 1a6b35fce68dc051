"""The operations of `augment=`. Each only describes itself; the native code draws its parameters and applies it."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline._native import image as native
from feedline.errors import ConfigError
from feedline.image import _arguments as check

Amount = float | Sequence[float]
Fill = int | Sequence[int]

_LARGEST_FACTOR = 1000
_MOST_OPERATIONS = 100
_MOST_TAPS = 255
_STEEPEST_SHEAR = 89  # degrees


class ResultFormat(NamedTuple):
    """What an operation may need to know of the pictures that it makes."""

    channels: int
    dtype: np.dtype[Any]
    mean: Sequence[float] | None


class Augmentation:
    _kind: str
    _always_draws = False

    def __init__(self, p: float, *ranges: tuple[float, float]) -> None:
        self._p = check.bounded("p", p, 0, 1)
        self._ranges = ranges

    def _draws(self) -> bool:
        """Whether it depends on the sample's key."""
        return self._p > 0 and (self._p < 1 or self._always_draws or any(low < high for low, high in self._ranges))

    def _options(self, result: ResultFormat) -> dict[str, Any]:
        return {}

    def _compile(self, result: ResultFormat) -> native.Operation:
        return native.Operation(native.OperationKind[self._kind], self._p, self._ranges, **self._options(result))


class ColorJitter(Augmentation):
    """Changes brightness, contrast, saturation and hue, in a random order.

    A number x draws a factor from 1 - x to 1 + x, or for `hue` a share of the colour circle from -x to x. A pair is
    the range itself.
    """

    _kind = "color_jitter"

    def __init__(
        self, *, brightness: Amount = 0, contrast: Amount = 0, saturation: Amount = 0, hue: Amount = 0, p: float = 1.0
    ) -> None:
        named = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
        factors = [check.span(name, value, 0, _LARGEST_FACTOR, around=1) for name, value in named.items()]
        shift = check.span("hue", hue, -0.5, 0.5, around=0)
        super().__init__(p, *factors, shift)
        self._always_draws = sum(factor != (1, 1) for factor in factors) + (shift != (0, 0)) > 1  # their order


class Grayscale(Augmentation):
    """Gives every channel the picture's grey."""

    _kind = "grayscale"

    def __init__(self, *, p: float = 1.0) -> None:
        super().__init__(p)


class Solarize(Augmentation):
    """Inverts the levels from `threshold` up, on a scale of 0 to 255."""

    _kind = "solarize"

    def __init__(self, *, threshold: Amount = 128, p: float = 1.0) -> None:
        low, high = check.span("threshold", threshold, 0, 256)
        if 0 < high < 1 or (high == 1 and isinstance(threshold, float)):
            raise ConfigError(f"threshold={threshold!r} would invert all but black; levels run from 0 to 255 here")
        super().__init__(p, (low, high))


class GaussianBlur(Augmentation):
    """Blurs over `kernel` pixels each way, with a standard deviation of `sigma` pixels. Edges are mirrored."""

    _kind = "gaussian_blur"

    def __init__(self, *, sigma: Amount = (0.1, 2), kernel: int = 9, p: float = 1.0) -> None:
        super().__init__(p, check.span("sigma", sigma, 0.001, _LARGEST_FACTOR))
        self._taps = check.count("kernel", kernel, most=_MOST_TAPS)
        if self._taps % 2 == 0:
            raise ConfigError(f"kernel={kernel} must be odd, such as {kernel + 1}")

    def _options(self, result: ResultFormat) -> dict[str, Any]:
        return {"count": self._taps}


class Affine(Augmentation):
    """Shears, scales, turns and shifts the picture about its centre, as torchvision's `RandomAffine` does.

    Args:
        degrees: Clockwise. A number x draws from -x to x.
        translate: The largest shift either way, as a share of the size: a number, or one across and one down. Two
            pairs are the ranges across and down.
        scale: The range of the factor.
        shear: Degrees across: a number x for -x to x, or a range. Four numbers add a range down.
        fill: The level or colour where the picture no longer lies.
    """

    _kind = "affine"

    def __init__(
        self,
        *,
        degrees: Amount = 0,
        translate: float | Sequence[Amount] | None = None,
        scale: Sequence[float] | None = None,
        shear: Amount | None = None,
        fill: Fill = 0,
        p: float = 1.0,
    ) -> None:
        shifts = translate if isinstance(translate, tuple | list | np.ndarray) else [translate or 0] * 2
        if len(shifts) != 2:
            raise ConfigError(f"translate={translate!r} must be a share of the size, or one across and one down")
        if scale is not None and len(check.numbers(scale) or ()) != 2:
            raise ConfigError(f"scale={scale!r} must be (low, high), such as (0.5, 1.5)")
        angles = check.numbers(shear) or []
        shears = (angles[:2], angles[2:]) if len(angles) == 4 else (0 if shear is None else shear, 0)
        super().__init__(
            p,
            check.span("degrees", degrees, -360, 360, around=0),
            *(check.span("translate", shift, -1, 1, around=0) for shift in shifts),
            check.span("scale", 1 if scale is None else scale, 1 / _LARGEST_FACTOR, _LARGEST_FACTOR),
            *(check.span("shear", angle, -_STEEPEST_SHEAR, _STEEPEST_SHEAR, around=0) for angle in shears),
        )
        self._fill = check.levels("fill", fill)

    def _options(self, result: ResultFormat) -> dict[str, Any]:
        return {"fill": check.colour(self._fill, result.channels)}


class RandAugment(Augmentation):
    """timm's RandAugment: `ops` draws from fifteen changes, each of which is then skipped half of the time.

    The defaults are timm's `rand-m9-mstd0.5-inc1`.

    Args:
        magnitude: From 0 to 10.
        std: The deviation of normal noise on each draw's magnitude. Infinity draws it from 0 to `magnitude`.
        increasing: Whether every change grows stronger with the magnitude.
        fill: The level or colour where the picture no longer lies. The default is the mean of `normalize`, or else
            ImageNet's.
    """

    _kind = "rand_augment"
    _always_draws = True

    def __init__(
        self,
        *,
        ops: int = 2,
        magnitude: Amount = 9,
        std: float = 0.5,
        increasing: bool = True,
        fill: Fill | None = None,
        p: float = 1.0,
    ) -> None:
        super().__init__(p, check.span("magnitude", magnitude, 0, 10))
        self._count = check.count("ops", ops, most=_MOST_OPERATIONS)
        self._std = math.inf if isinstance(std, float) and std == math.inf else check.bounded("std", std, 0, 100)
        self._increasing = check.switch("increasing", increasing)
        self._fill = None if fill is None else check.levels("fill", fill)

    def _options(self, result: ResultFormat) -> dict[str, Any]:
        usual = check.IMAGENET[0] if result.channels == 3 else [statistics.fmean(check.IMAGENET[0])]
        fill = self._fill or tuple(max(round(255 * mean), 0) for mean in result.mean or usual)
        return {
            "count": self._count,
            "deviation": self._std,
            "increasing": self._increasing,
            "fill": check.colour(fill, result.channels),
        }


class TrivialAugment(Augmentation):
    """torchvision's `TrivialAugmentWide`: one of thirteen changes or none, at a random strength."""

    _kind = "trivial_augment"
    _always_draws = True

    def __init__(self, *, p: float = 1.0) -> None:
        super().__init__(p)


class Erase(Augmentation):
    """timm's random erasing: overwrites a box of the finished result, so it comes last.

    Args:
        scale: The range of the box's share of the area.
        ratio: The range of its height over its width.
        value: A value of the result, after `normalize`, or one for each channel. `"random"` draws each from the
            standard normal distribution, or for uint8 from all levels.
    """

    _kind = "erase"
    _always_draws = True

    def __init__(
        self,
        *,
        p: float = 0.25,
        scale: Amount = (0.02, 1 / 3),
        ratio: Amount = (0.3, 3.3),
        value: Literal["random"] | Amount = "random",
    ) -> None:
        super().__init__(p, check.span("scale", scale, 0, 1), check.span("ratio", ratio, 0.001, _LARGEST_FACTOR))
        self._value = check.numbers(value)
        if not self._value and not (isinstance(value, str) and value == "random"):
            raise ConfigError(f'value={value!r} must be "random", a number, or one for each channel')

    def _options(self, result: ResultFormat) -> dict[str, Any]:
        levels = result.dtype == np.uint8
        if not self._value:
            values = np.arange(native.COMMON_VALUES + native.RARE_VALUES) % 256 if levels else _normal_quantiles()
        elif len(self._value) not in (1, result.channels):
            raise ConfigError(f"Erase has {len(self._value)} values for {result.channels} channel(s)")
        else:
            values = np.resize(check.levels("value", self._value) if levels else self._value, result.channels)
        return {"values": values.astype(result.dtype).tobytes()}


@functools.cache
def _normal_quantiles() -> NDArray[np.float64]:
    """Those of the middle fifteen sixteenths, and then those of the two tails, more finely."""
    middle = (np.arange(native.COMMON_VALUES) + 0.5) / native.COMMON_VALUES * 15 / 16 + 1 / 32
    tail = (np.arange(native.RARE_VALUES // 2) + 0.5) / native.RARE_VALUES / 16
    return np.array(list(map(statistics.NormalDist().inv_cdf, np.concatenate([middle, tail, 1 - tail]).tolist())))


def check_operations(augment: object) -> tuple[Augmentation, ...]:
    operations: Sequence[Any] = [] if augment is None else augment if isinstance(augment, tuple | list) else [augment]
    for number, operation in enumerate(operations):
        if isinstance(operation, type) and issubclass(operation, Augmentation):
            raise ConfigError(f"augment holds the class {operation.__name__}; pass {operation.__name__}()")
        if not isinstance(operation, Augmentation):
            raise ConfigError(
                f"augment takes feedline.image's own operations, such as RandAugment(), and not {operation!r:.80}; "
                'give Mixup to Loader(map_batch=), and run other code in a later map, after layout="PIL"'
            )
        if number and isinstance(operations[number - 1], Erase) and not isinstance(operation, Erase):
            raise ConfigError(f"Erase acts on normalised values, so put it after {type(operation).__name__}")
    if len(operations) > _MOST_OPERATIONS:
        raise ConfigError(f"augment has {len(operations)} operations; use at most {_MOST_OPERATIONS}")
    return tuple(operations)
