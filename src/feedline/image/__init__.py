"""Decoding of images: encoded bytes become cropped, resized, augmented and normalised rows of a batch."""

from feedline.image._augment import (
    Affine,
    ColorJitter,
    Erase,
    GaussianBlur,
    Grayscale,
    RandAugment,
    Solarize,
    TrivialAugment,
)
from feedline.image._buckets import Buckets
from feedline.image._crops import Crops
from feedline.image._decode import Decode
from feedline.image._fit import Fit
from feedline.image._joint import Joint
from feedline.image._mixup import Mixup
from feedline.image._sizes import sizes

__all__ = [
    "Affine",
    "Buckets",
    "ColorJitter",
    "Crops",
    "Decode",
    "Erase",
    "Fit",
    "GaussianBlur",
    "Grayscale",
    "Joint",
    "Mixup",
    "RandAugment",
    "Solarize",
    "TrivialAugment",
    "sizes",
]
