"""Crops, resizes, flips, augments and normalises decoded pixels."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from feedline._checks import check_choice
from feedline._native import image as native
from feedline.errors import ConfigError, SampleError
from feedline.image import _arguments as check
from feedline.image._augment import ResultFormat, check_operations
from feedline.image._buckets import Buckets
from feedline.image._fit import Fit

CropName = Literal["center", "random_resized", "random", "pad"]
InterpolationName = Literal["bilinear", "bicubic", "nearest", "lanczos", "area", "random"]

_MOST_VIEWS = 1024
_USUAL_FRACTION = 0.875


class Renderer:
    """The checked arguments of `Decode` that concern pixels, and the kernel that applies them. It is picklable."""

    def __init__(
        self,
        size: object = None,
        *,
        crop: str | None = None,
        scale: object = (0.08, 1.0),
        ratio: object = (3 / 4, 4 / 3),
        crop_fraction: object = _USUAL_FRACTION,
        flip: object = False,
        views: object = None,
        interpolation: str = "bilinear",
        mode: str = "RGB",
        normalize: object = None,
        dtype: object = None,
        channels_first: bool = True,
        draft: object = False,
        resize: object = None,
        fill: object = None,
        rotate90: object = False,
        augment: object = (),
    ) -> None:
        self.fit = size._bounds if isinstance(size, Fit) else None
        self.buckets = size._shapes if isinstance(size, Buckets) else ()
        self.size = None if self.fit or self.buckets else check.height_and_width(size)
        self.crop = None if crop is None else check_choice("crop", crop, get_args(CropName))
        if self.buckets:
            self.crop = self.crop or "center"
        elif crop and not self.size:
            raise ConfigError(f"crop={crop!r} needs a size, such as size=224")
        self.scale = check.interval("scale", scale, from_zero=True)
        if self.scale[0] > 1:
            raise ConfigError(f"scale={scale!r} fits no image; it is a share of the area, such as (0.08, 1.0)")
        self.ratio = check.interval("ratio", ratio)
        self.crop_fraction = check.bounded("crop_fraction", crop_fraction, 0.001, 1)
        self.flip = check.switch("flip", flip)
        self.rotate90 = check.switch("rotate90", rotate90)
        self.views = () if views is None else (check.count("views", views, most=_MOST_VIEWS),)
        self.interpolation = check_choice("interpolation", interpolation, get_args(InterpolationName))
        self.channels = len(check_choice("mode", mode, ("RGB", "L")))
        self.normalize = check.mean_and_std(normalize, self.channels)
        self.dtype = check.element_type(dtype, normalized=self.normalize is not None)
        self.channels_first = channels_first
        self.draft = check.switch("draft", draft)
        self.fill = None if fill is None else check.colour(check.levels("fill", fill), self.channels)
        if self.buckets:
            self._check_for_buckets(resize)
        self.resize = None if resize is None else self._check_resize(resize)
        if self.views > (1,):
            self.require_one_shape(views)
        self.augment = check_operations(augment)
        self._compile_operations()  # which checks them against the result
        self.multiple, self.salt = 1, 0

    def _check_for_buckets(self, resize: object) -> None:
        if self.rotate90:
            raise ConfigError("rotate90=True would turn a picture out of its bucket; leave it out, or give one size")
        rescaling = {
            'crop="random_resized"': self.crop == "random_resized",
            f"resize={resize!r}": resize is not None,
            f"crop_fraction={self.crop_fraction}": self.crop_fraction not in (_USUAL_FRACTION, 1),
        }
        for option, is_given in rescaling.items():
            if is_given:
                raise ConfigError(
                    f"Buckets scales each picture to just cover its bucket, so leave out {option}; "
                    'crop="center" or crop="random" says which part is kept'
                )

    def _check_resize(self, resize: object) -> tuple[int, int]:
        sides = check.sides("resize", resize)
        if self.fit or (self.size and self.crop not in ("center", "random")):
            raise ConfigError(
                f'resize={resize!r} is the shorter side before crop="center" or crop="random"; '
                "use one of those, or leave out size to keep each picture's shape"
            )
        if self.size and sides[0] < min(self.size) and self.fill is None:
            raise ConfigError(
                f"resize={resize!r} leaves too few pixels for a crop of {self.size}; raise it, or pad with fill="
            )
        return sides

    def require_one_shape(self, views: object) -> None:
        if not self.size and (self.rotate90 or self._draws_side):
            raise ConfigError(
                f"views={views!r} stacks results, whose shapes rotate90 or a range for resize would vary; give a size"
            )

    @property
    def _draws_side(self) -> bool:
        return self.resize is not None and self.resize[0] < self.resize[1]

    @property
    def is_random(self) -> bool:
        draws_view = self.flip or self.rotate90 or self._draws_side or self.crop in ("random", "random_resized")
        return draws_view or self.interpolation == "random" or any(operation._draws() for operation in self.augment)

    def salted(self, salt: int) -> "Renderer":
        """One that makes other draws from the same key."""
        twin = copy.copy(self)
        twin.salt = salt
        return twin

    def enlarged(self, multiple: int) -> "Renderer":
        """One that makes the same draws, for a picture and a result that are `multiple` times as large."""
        twin = copy.copy(self)
        twin.multiple = multiple
        return twin

    def result_size(self, upright: tuple[int, int], key: int) -> tuple[int, int]:
        try:
            return self.recipe.result_size(upright, key)
        except native.BadImage as error:
            raise SampleError(str(error)) from None

    def shape(self, height: int, width: int) -> tuple[int, int, int]:
        """The shape of one view of this size."""
        return (self.channels, height, width) if self.channels_first else (height, width, self.channels)

    def render(
        self, pictures: Sequence[NDArray[np.uint8]], key: int, out: NDArray[Any], *, orientation: int = 1
    ) -> None:
        """Writes view `v` of `pictures[t]` to `out[v, t]`, in one call that releases the GIL.

        The pictures are HWC with one shape, contiguous rows and 1, 3 or 4 channels (a fourth is ignored). A view has
        the same draws in all of them, which come from `key` and the view's number. `orientation` is EXIF's, and is
        applied first. The first two axes of `out`, and a leading channel axis, may have any strides.
        """
        try:
            native.render(self.recipe, list(pictures), orientation, key, out)
        except native.BadImage as error:
            raise SampleError(str(error)) from None

    def _compile_operations(self) -> list[native.Operation]:
        result = ResultFormat(self.channels, self.dtype, self.normalize[0] if self.normalize else None)
        return [operation._compile(result) for operation in self.augment]

    @functools.cached_property
    def recipe(self) -> native.Recipe:
        height, width = self.size or (0, 0)
        rule = native.CropRule(
            size=(height, width),
            crop=native.Crop[self.crop or "none"],
            scale=self.scale,
            ratio=self.ratio,
            cover=(round(height / self.crop_fraction), round(width / self.crop_fraction)),
            flip=self.flip,
            views=max(self.views, default=1),
            resize=self.resize or (0, 0),
            fit=self.fit or (0, 0, 0),
            turns=self.rotate90,
            pads=self.fill is not None,
            multiple=self.multiple,
            buckets=self.buckets,
        )
        mean, std = np.array(self.normalize or ([0.0] * self.channels, [1.0] * self.channels))
        gain, bias = 1 / (255 * std), -mean / std
        halves = np.empty(0, np.float16)
        if self.dtype == np.float16:
            halves = (np.outer(gain, np.arange(256)) + bias[:, None]).astype(np.float16)
        return native.Recipe(
            rule=rule,
            interpolation=native.Interpolation[self.interpolation],
            channels=self.channels,
            planar=self.channels_first,
            element=self.dtype.itemsize,
            gain=gain.tolist(),
            bias=bias.tolist(),
            halves=halves.view(np.uint16).ravel().tolist(),
            vector=bool(native.VECTOR_KERNELS),
            draft=self.draft,
            fill=self.fill or (0, 0, 0),
            operations=self._compile_operations(),
            salt=self.salt,
        )

    def __getstate__(self) -> dict[str, Any]:
        # The recipe is made again where it is used, for that machine's processor.
        return {name: value for name, value in vars(self).copy().items() if name != "recipe"}
