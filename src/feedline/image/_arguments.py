"""Checks of the arguments that `image.Decode` and `video.Clip` share. Each returns its value in a plain form."""

import math
from numbers import Real
from typing import Any

import numpy as np

from feedline._checks import check_int
from feedline.errors import ConfigError

_LARGEST_SIDE = 65_535
_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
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
    sides = size if isinstance(size, tuple | list) else [size, size]
    if len(sides) != 2:
        raise ConfigError(f"size={size!r} must be a side or (height, width)")
    return count("size", sides[0], most=_LARGEST_SIDE), count("size", sides[1], most=_LARGEST_SIDE)


def _numbers(value: Any) -> list[float] | None:
    """One finite number, or a run of them, as a list."""
    value = value.tolist() if hasattr(value, "tolist") else value
    items = value if isinstance(value, tuple | list) else [value]
    return [float(item) for item in items] if all(isinstance(i, Real) and math.isfinite(i) for i in items) else None


def interval(name: str, value: object, *, from_zero: bool = False) -> tuple[float, float]:
    ends = _numbers(value) or []
    if len(ends) != 2 or not (0 <= ends[0] <= ends[1] and ends[1] > 0 and (from_zero or ends[0] > 0)):
        raise ConfigError(f"{name}={value!r} must be (low, high), two positive numbers with low <= high")
    return ends[0], ends[1]


def fraction(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0.001 <= float(value) <= 1:
        raise ConfigError(f"{name}={value!r} must be a number from 0.001 to 1")
    return float(value)


def mean_and_std(normalize: object, channels: int) -> tuple[list[float], list[float]] | None:
    """One mean and one deviation for each channel, on a scale of 0 to 1."""
    if normalize is None:
        return None
    pair = _IMAGENET if isinstance(normalize, str) and normalize == "imagenet" else normalize
    mean, std = map(_numbers, pair) if isinstance(pair, tuple | list) and len(pair) == 2 else (None, None)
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
