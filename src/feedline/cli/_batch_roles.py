"""Tells from names, shapes and dtypes what each field of a batch shows. Nothing declares that."""

import collections
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from feedline.cli._batch_rows import Row

Role = Literal["picture", "mask", "boxes", "points", "label"]
Array = NDArray[Any]

_SMALLEST_SIDE = 8
_CHANNELS = (1, 3, 4)
_MASK = re.compile("mask(?!ed)|seg|trimap", re.I)
_POINTS = re.compile("point|kpt|kps|joint|landmark", re.I)
_LABEL = re.compile(r"label|class|categor|target|\bcls\b|\by\b|^\d+$", re.I)
_IMAGENET_MEAN, _IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def find_roles(rows: Sequence[Row]) -> dict[str, Role]:
    """One role for each field that has any, decided from all the rows together."""
    fields: dict[str, list[Array]] = collections.defaultdict(list)
    for row in rows:
        for name, value in row.items():
            if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size:
                fields[name].append(value)
    roles = {name: role for name, arrays in fields.items() if (role := _role(name, arrays))}
    if "picture" not in roles.values():  # then the first plane is a grey picture, and not the mask of one
        planes = (name for name, role in roles.items() if role == "mask" and not _MASK.search(name))
        if (first := next(planes, None)) is not None:
            roles[first] = "picture"
    return roles


def _role(name: str, arrays: list[Array]) -> Role | None:
    first = arrays[0]
    if any(array.ndim != first.ndim for array in arrays):
        return None
    is_float, widths = first.dtype.kind == "f", {array.shape[-1:] for array in arrays}
    if widths == {(4,)} and (("box" in name.lower() and first.ndim in (1, 2)) or (is_float and first.ndim == 2)):
        return "boxes"
    if widths in ({(2,)}, {(3,)}) and first.ndim in (2, 3) and _are_points(name, arrays):
        return "points"
    if first.ndim < 2:
        return "label" if _LABEL.search(name) and first.dtype != bool else None
    has_planes = all(min(array.shape[-2:]) >= _SMALLEST_SIDE for array in arrays)
    if _MASK.search(name) and first.ndim <= 4 and (has_planes or first.shape[-1] == 1):
        return "mask"
    is_binary = not is_float and all(array.max() <= 1 for array in arrays) and has_planes
    if (is_float or first.dtype == np.uint8) and not is_binary and all(_channel_axis(a) is not None for a in arrays):
        return "picture"
    if has_planes and first.ndim <= 3 and not is_float:
        return "mask"
    return "picture" if has_planes and first.ndim == 2 else None


def _are_points(name: str, arrays: list[Array]) -> bool:
    """`(N, K, 3)` is also the shape of a picture, whose last channel is no visibility of 0, 1 or 2."""
    first = arrays[0]
    if _POINTS.search(name) or (first.dtype.kind == "f" and first.shape[-1] == 2):
        return True
    flags = first.shape[-1] == 3 and all(np.isin(array[..., 2], (0, 1, 2)).all() for array in arrays)
    return first.dtype.kind == "f" and flags and max(array.max() for array in arrays) > 2


def _channel_axis(array: Array) -> int | None:
    shape = array.shape
    if len(shape) >= 3 and shape[-1] in _CHANNELS and min(shape[-3:-1]) > max(_CHANNELS):
        return -1
    if len(shape) < 3 or min(shape[-2:]) <= max(_CHANNELS):
        return None
    if len(shape) >= 4 and shape[-4] == 3 and shape[-3] not in (1, 3):  # a clip as CTHW
        return -4
    return -3 if shape[-3] in _CHANNELS else None


def as_frames(array: Array) -> Array:
    """A picture, or several along leading axes, as `(count, height, width, 3)`."""
    axis = _channel_axis(array)
    array = array[..., None] if axis is None else np.moveaxis(array, axis, -1)
    frames = array.reshape(-1, *array.shape[-3:])[..., :3]
    return np.broadcast_to(frames, (*frames.shape[:-1], 3))


def find_levels(pictures: Sequence[Array]) -> tuple[str, Callable[[Array], Array]]:
    """What the values of a field's `as_frames` are taken for, and what turns them into levels from 0 to 255.

    It goes by the typical row, since erasing fills some with noise that lies outside any range.
    """
    finite = [np.nan_to_num(frames, posinf=0, neginf=0) for frames in pictures]
    low, high = np.median([(frames.min(), frames.max()) for frames in finite], axis=0).tolist()
    slack = 0.1  # bicubic resizing overshoots
    if pictures[0].dtype == np.uint8 or (low >= -255 * slack and 8 < high <= 255 * (1 + slack)):
        return "0 to 255", lambda frames: frames
    if low >= -slack and high <= 1 + slack:
        return "0 to 1", lambda frames: frames * 255
    if low >= -1 - slack and high <= 1 + slack:
        return "-1 to 1", lambda frames: (frames + 1) * 127.5
    if low >= -8 and high <= 8:
        return "normalised by ImageNet's mean and std", lambda frames: (frames * _IMAGENET_STD + _IMAGENET_MEAN) * 255
    return f"{low:.4g} to {high:.4g}", lambda frames: (frames - low) * (255 / (high - low or 1))
