"""The transform from encoded images to rows of a batch."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from feedline._checks import check_choice
from feedline.dataset._protocols import Transform
from feedline.errors import ConfigError, SampleError
from feedline.image import _arguments as check
from feedline.image._augment import Augmentation
from feedline.image._backend import warn_once_if_slow
from feedline.image._batch import BatchDecoder
from feedline.image._buckets import Buckets
from feedline.image._fit import Fit
from feedline.image._inputs import is_image_list
from feedline.image._render import CropName, InterpolationName, Renderer
from feedline.plan._keys import fold_each
from feedline.plan._types import Keys


class Decode(Transform):
    """Decodes, crops, resizes, flips, augments and normalises images.

    An image is a file's bytes, `{"bytes", "path"}`, a uint8 array or a Pillow image. A list of them gives a list.

    Args:
        size: A side or `(height, width)`. `None` keeps each image's own size, and a `Fit` its shape. With
            `Buckets`, each image just covers its bucket, of which `crop` keeps the centre or a `"random"` window.
        crop: `None` resizes the whole image. `"center"` resizes it, keeping its shape, to cover
            `size / crop_fraction`, and takes the middle. `"random_resized"` takes a box whose share of the area is in
            `scale` and whose width over height is in `ratio`. `"random"` takes a window of `size`, not rescaled.
            `"pad"` fits the whole image inside `size`.
        resize: The shorter side before a centre or random crop, or with no `size`: a number, or a range to draw from.
        fill: The level or colour of padding. Without it, an image that is smaller than its crop is a `SampleError`.
        flip: Mirrors half of the results, at random.
        rotate90: Turns each result by one of the four quarter turns, at random.
        augment: Operations such as `RandAugment()`, which run in order on the resized picture.
        views: Stacks this many crops of each image on a new first axis.
        mode: `"RGB"`, or `"L"` for one grey channel.
        normalize: `"imagenet"` or `(mean, std)`, on a scale of 0 to 1.
        dtype: uint8, float16 or float32; floats run from 0 to 1 before `normalize`. The default is float32 with
            `normalize`, else uint8.
        layout: `"CHW"`, `"HWC"`, or `"PIL"` for Pillow images.
        orient: Applies EXIF orientation first.
        seek_index: Whether to keep an index of each JPEG in the cache, which speeds up later passes and changes no
            pixel. `None` uses the entries that exist and adds more from the second pass on; `True` adds them at
            first sight; `False` neither reads nor writes any.
        max_pixels: A larger image is a `SampleError`.
        draft: Lets a large JPEG shrink while it is decoded, to no less than twice the size of each result. That is
            faster, and changes pixels slightly.
    """

    releases_gil = True
    _pure_ = True

    def __init__(
        self,
        size: int | Sequence[int] | Fit | Buckets | None = None,
        *,
        crop: CropName | None = None,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        crop_fraction: float = 0.875,
        flip: bool = False,
        views: int | None = None,
        interpolation: InterpolationName = "bilinear",
        mode: Literal["RGB", "L"] = "RGB",
        normalize: Literal["imagenet"] | Sequence[Any] | None = None,
        dtype: Any = None,
        layout: Literal["CHW", "HWC", "PIL"] = "CHW",
        orient: bool = True,
        seek_index: bool | None = None,
        max_pixels: int = 200_000_000,
        draft: bool = False,
        resize: int | Sequence[int] | None = None,
        fill: int | Sequence[int] | None = None,
        rotate90: bool = False,
        augment: Sequence[Augmentation] = (),
    ) -> None:
        self._as_pillow_ = check_choice("layout", layout, ("CHW", "HWC", "PIL")) == "PIL"
        self._renderer = Renderer(
            size,
            crop=crop,
            scale=scale,
            ratio=ratio,
            crop_fraction=crop_fraction,
            flip=flip,
            views=views,
            interpolation=interpolation,
            mode=mode,
            normalize=normalize,
            dtype=dtype,
            channels_first=layout == "CHW",
            draft=draft,
            resize=resize,
            fill=fill,
            rotate90=rotate90,
            augment=augment,
        )
        if layout == "PIL" and self._renderer.dtype != np.uint8:
            raise ConfigError('layout="PIL" holds 8-bit levels; leave out normalize and dtype, or use "CHW" or "HWC"')
        self._decoder_ = BatchDecoder.checked(orient, seek_index, max_pixels)
        warn_once_if_slow()

    @functools.cached_property
    def random(self) -> bool:
        """Whether the results depend on the keys."""
        return self._renderer.is_random

    def __call__(self, image: Any, key: int = 0) -> Any:
        """One sample, for use inside your own functions. All random choices come from `key`."""
        return self.apply([image], check.key(key))[0]

    def apply(self, samples: Sequence[Any], keys: Keys) -> Any:
        return self._present_(decode_samples(self._decoder_, [self._renderer], samples, keys)[0])

    def _present_(self, rows: Any) -> Any:
        return [_as_pillow(row) for row in rows] if self._as_pillow_ else rows


def refuse_own_apply(decode: Decode, user: str) -> None:
    if type(decode).apply is not Decode.apply:
        raise ConfigError(
            f"{user} uses only a Decode's arguments, and would skip the `apply` of {type(decode).__name__}; "
            "give it a plain Decode, and do the rest in a later map"
        )


def decode_samples(decoder: BatchDecoder, renderers: list[Renderer], samples: Sequence[Any], keys: Keys) -> list[Any]:
    """For each renderer, the result of each sample, which is a list if the sample is one."""
    seeds = np.asarray(keys, np.uint64).tolist()
    if not any(map(is_image_list, samples)):
        return decoder.decode(renderers, samples, seeds).results
    by_sample = [_decode_sample(decoder, renderers, *pair) for pair in zip(samples, seeds, strict=True)]
    return [list(results) for results in zip(*by_sample, strict=True)]


def _decode_sample(decoder: BatchDecoder, renderers: list[Renderer], sample: Any, key: int) -> list[Any]:
    if not is_image_list(sample):
        return [rows[0] for rows in decoder.decode(renderers, [sample], [key], np.empty).results]
    results: list[list[Any]] = [[] for _ in renderers]
    for number, seed in enumerate(fold_each(key, range(len(sample))).tolist()):
        try:
            decoded = decoder.decode(renderers, [sample[number]], [seed], np.empty)
        except SampleError as error:
            raise SampleError(f"image {number} of the list: {error}") from error.__cause__
        for result, rows in zip(results, decoded.results, strict=True):
            result.append(rows[0])
    return results


def _as_pillow(row: NDArray[Any] | list[Any]) -> Any:
    from PIL import Image

    if isinstance(row, list) or row.ndim == 4:
        return [_as_pillow(part) for part in row]
    # Pillow shares the memory of a grey array, which would then hold on to its whole batch.
    return Image.fromarray(row[..., 0].copy() if row.shape[2] == 1 else row)
