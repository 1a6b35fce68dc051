"""Tells the forms in which a sample may hold an image."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.dataset._tree import is_tensor
from feedline.errors import ConfigError, SampleError, SourceError
from feedline.image._cautions import warn_of_alpha
from feedline.storage._paths import locate
from feedline.storage._read import read_all
from feedline.storage._urls import is_url, redact

_CHANNEL_COUNTS = (1, 3, 4)


def is_image_list(sample: Any) -> bool:
    """Or an array of images. A list of numbers is none, nor is a tuple that holds a label beside an image."""
    if type(sample) is bytes:
        return False
    if isinstance(sample, tuple):
        return len(set(map(type, sample))) == 1 and not isinstance(sample[0], int | float | np.number)
    if isinstance(sample, list):
        return not any(isinstance(item, int | float | np.number) for item in sample[:2])
    return is_array(sample) and (sample.ndim == 4 or (sample.ndim == 1 and sample.dtype == object))


def is_array(sample: Any) -> bool:
    return isinstance(sample, np.ndarray) or is_tensor(sample)


def is_pillow(sample: Any) -> bool:
    return isinstance(sample, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def get_file(sample: Any) -> Any:
    """The bytes of an encoded image, as anything with contiguous memory, or `None` for one that is decoded."""
    if isinstance(sample, Mapping) and "bytes" in sample:
        if sample["bytes"] is None and sample.get("path"):
            return read_path(sample["path"])
        sample = sample["bytes"]
    if is_pillow(sample) or (is_array(sample) and sample.ndim > 1):
        return None
    try:
        view = memoryview(sample.numpy() if is_tensor(sample) else sample)
    except (TypeError, ValueError):
        view = None
    if view is not None and view.ndim == 1 and view.itemsize == 1:
        return view.cast("B") if view.contiguous else view.tobytes()
    if sample is None:
        raise SampleError("the image is missing (None); remove the sample")
    if isinstance(sample, Mapping):
        remedy = f"name the one of its fields {list(sample)} that holds the image, as in map(decode, field=...)"
    elif isinstance(sample, str) or hasattr(sample, "__fspath__"):
        remedy = "if it is a path, map fl.ReadFile() over it first"
    elif is_image_list(sample):
        remedy = "give one image here, since a list may hold no lists, and Joint takes a field for each image"
    elif isinstance(sample, tuple):
        remedy = "give the image's place in it, as in map(decode, field=0)"
    else:
        remedy = "pass the file's bytes as they are stored"
    raise SampleError(
        f'Decode takes encoded bytes, {{"bytes", "path"}}, an array or a Pillow image, not {type(sample).__name__}; '
        f"{remedy}"
    )


def pixels_of_array(sample: Any, max_pixels: int) -> NDArray[np.uint8]:
    """As HWC with contiguous rows. Channels come last unless only the first axis can hold them."""
    if str(sample.dtype).removeprefix("torch.") != "uint8":
        raise SampleError(f"the image is an array of {sample.dtype}; convert it to uint8 levels, from 0 to 255")
    pixels = np.asarray(sample)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim == 3 and pixels.shape[2] not in _CHANNEL_COUNTS and pixels.shape[0] in _CHANNEL_COUNTS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNEL_COUNTS or not pixels.size:
        raise SampleError(
            f"the image is an array of shape {tuple(sample.shape)}; "
            "give (height, width), or that with 1, 3 or 4 channels"
        )
    if pixels.shape[0] * pixels.shape[1] > max_pixels:
        raise SampleError(
            f"the image has {pixels.shape[1]} x {pixels.shape[0]} pixels, more than max_pixels={max_pixels:,}; "
            "raise max_pixels, or remove it"
        )
    if pixels.shape[2] == 4 and pixels[..., 3].min() < 255:
        warn_of_alpha()
    return np.ascontiguousarray(pixels)


def name_failure(sample: Any, cause: object) -> SampleError:
    path = sample.get("path") if isinstance(sample, Mapping) else None
    return SampleError(f"{redact(str(path))}: {cause}" if path else str(cause))


def read_path(path: Any) -> bytes:
    try:
        return read_all(locate(path))
    except (SourceError, ConfigError) as error:
        if is_url(str(path)):
            raise
        raise SampleError(str(error)) from error
