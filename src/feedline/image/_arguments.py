"""Checks of the arguments that the image and video transforms share. Each returns its value in a plain form."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from feedline._checks import check_int
from feedline.errors import ConfigError

LARGEST_SIDE = 65_535
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_DTYPES = ("uint8", "float16", "float32")


def switch(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ConfigError(f"{name}={value!r} must be True or False")
    return bool(value)


def count(name: str, value: object, *, most: int) -> int:
    number = check_int(name, value)
    if number > most:
        raise ConfigError(f"{name}={value!r} is too large; use at most {most:,}")
    return number


def height_and_width(size: object) -> tuple[int, int] | None:
    if size is None:
        return None
    size = size.tolist() if isinstance(size, np.ndarray) else size
    pair = size if isinstance(size, tuple | list) else [size, size]
    if len(pair) != 2:
        raise ConfigError(f"size={size!r} must be a side or (height, width)")
    return count("size", pair[0], most=LARGEST_SIDE), count("size", pair[1], most=LARGEST_SIDE)


def numbers(value: Any) -> list[float] | None:
    """One finite number, or a run of them, as a list."""
    value = value.tolist() if hasattr(value, "tolist") else value
    items = value if isinstance(value, tuple | list) else [value]
    return [float(item) for item in items] if all(isinstance(i, Real) and math.isfinite(i) for i in items) else None


def interval(name: str, value: object, *, from_zero: bool = False) -> tuple[float, float]:
    ends = numbers(value) or []
    if len(ends) != 2 or not (0 <= ends[0] <= ends[1] and ends[1] > 0 and (from_zero or ends[0] > 0)):
        raise ConfigError(f"{name}={value!r} must be (low, high), two positive numbers with low <= high")
    return ends[0], ends[1]


def bounded(name: str, value: object, low: float, high: float) -> float:
    found = None if isinstance(value, tuple | list) else numbers(value)
    if not found or len(found) != 1 or not low <= found[0] <= high:
        raise ConfigError(f"{name}={value!r} must be a number from {low:g} to {high:g}")
    return found[0]


def span(name: str, value: object, low: float, high: float, *, around: float | None = None) -> tuple[float, float]:
    """A pair as a range. A number is fixed, or else how far the range reaches to each side of `around`."""
    ends = numbers(value) or []
    if len(ends) == 1 and around is None:
        ends *= 2
    elif len(ends) == 1 and around is not None:
        ends = [max(around - ends[0], low), around + ends[0]]
    if len(ends) != 2 or not low <= ends[0] <= ends[1] <= high:
        number = "a number" if around is None else f"a number from 0 to {high - around:g}"
        raise ConfigError(f"{name}={value!r} must be {number}, or (low, high), within {low:g} to {high:g}")
    return ends[0], ends[1]


def sides(name: str, value: object) -> tuple[int, int]:
    """A length in pixels, or a range of them."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    ends = [count(name, end, most=LARGEST_SIDE) for end in (value if isinstance(value, tuple | list) else [value] * 2)]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ConfigError(f"{name}={value!r} must be a number of pixels, or (low, high) to draw from")
    return ends[0], ends[1]


def levels(name: str, value: object) -> tuple[int, ...]:
    """One 8-bit level, or three."""
    found = numbers(value) or []
    if len(found) not in (1, 3) or not all(level == int(level) and 0 <= level <= 255 for level in found):
        raise ConfigError(f"{name}={value!r} must be a whole level from 0 to 255, or three for red, green and blue")
    return tuple(map(int, found))


def colour(fill: tuple[int, ...], channels: int) -> tuple[int, ...]:
    if channels == 1 and len(set(fill)) > 1:
        raise ConfigError(f'fill={fill} is a colour, and mode="L" has one channel; give one level')
    return fill * (3 // len(fill))


def key(value: object) -> "np.ndarray[Any, np.dtype[np.uint64]]":
    """The keys of a call on one sample."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ConfigError(f"key={value!r:.60} must be a whole number; in random_map, pass key=rng.integers(2**63)")
    return np.array([int(value) % 2**64], np.uint64)


def mean_and_std(normalize: object, channels: int) -> tuple[list[float], list[float]] | None:
    """One mean and one deviation for each channel, on a scale of 0 to 1."""
    if normalize is None:
        return None
    pair = IMAGENET if isinstance(normalize, str) and normalize == "imagenet" else normalize
    mean, std = map(numbers, pair) if isinstance(pair, tuple | list) and len(pair) == 2 else (None, None)
    if not mean or not std:
        raise ConfigError(f'normalize={normalize!r} must be "imagenet" or (mean, std), on a scale of 0 to 1')
    if not {len(mean), len(std)} <= {1, channels}:
        raise ConfigError(
            f"normalize={normalize!r} does not fit {channels} channel(s); "
            "give (mean, std), each one number or one for each channel"
        )
    if min(std) <= 0:
        raise ConfigError(f"normalize={normalize!r} has a std that is not positive")
    if max(mean) > 1:
        raise ConfigError(f"normalize={normalize!r} has a mean above 1; levels run from 0 to 1, so divide both by 255")
    return mean * (channels // len(mean)), std * (channels // len(std))


def element_type(dtype: Any, *, normalized: bool) -> np.dtype[Any]:
    if dtype is None:
        return np.dtype(np.float32 if normalized else np.uint8)
    try:
        name = np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype).name
    except (TypeError, ValueError):
        name = None
    if name not in _DTYPES:
        raise ConfigError(f"dtype={dtype!r} is not supported; use one of {', '.join(map(repr, _DTYPES))}")
    if normalized and name == "uint8":
        raise ConfigError('normalize needs a float dtype; leave dtype out, or use "float32" or "float16"')
    return np.dtype(name)
