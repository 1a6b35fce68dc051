"""The photos that both sides are given, and how their results are compared."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from benchmarks.harness import Options
from benchmarks.photos import photo_paths
from feedline.image import Decode


def some_paths(options: Options, count: int) -> list[Path]:
    """Evenly spaced, so that they are not all of neighbouring classes."""
    paths = photo_paths(options)
    return paths[:: max(len(paths) // count, 1)][:count]


def load(path: Path) -> Image.Image:
    """As timm and torchvision read a file, without regard to EXIF."""
    with Image.open(path) as photo:
        return Image.fromarray(np.asarray(photo.convert("RGB")))


def fitted(options: Options, count: int) -> list[Image.Image]:
    """Two in three are not square, and have an odd side, which shows a wrong centre or swapped axes."""
    sizes = [(224, 224), (251, 190), (176, 233)]
    return [ImageOps.fit(load(path), sizes[i % len(sizes)]) for i, path in enumerate(some_paths(options, count))]


def dull(picture: Image.Image) -> Image.Image:
    """Without the extreme levels, so that automatic contrast has something to do."""
    return picture.point(lambda level: 20 + level * 0.8)


def as_array(picture) -> np.ndarray:
    """HWC, from either side."""
    return picture.permute(1, 2, 0).numpy() if isinstance(picture, torch.Tensor) else np.asarray(picture)


def difference(first, second) -> float:
    """The mean absolute difference, in levels."""
    first, second = as_array(first), as_array(second)
    return float(np.abs(first.astype(np.int16) - second).mean()) if first.shape == second.shape else float("inf")


def our_draws(picture, operation, count: int, **arguments) -> list[np.ndarray]:
    decode, array = Decode(augment=[operation], layout="HWC", **arguments), np.asarray(picture)
    return [decode(array, key=key) for key in range(count)]
