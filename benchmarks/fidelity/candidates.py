"""Everything that a reference policy can make of a picture, so that a result tells which operation was drawn."""

import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from timm.data.auto_augment import rand_augment_transform
from torchvision.transforms import InterpolationMode, TrivialAugmentWide
from torchvision.transforms.autoaugment import _apply_op

from benchmarks.jpeg_peers import MEAN

IDENTITY = "Identity"
SIGN_SEEDS = {1: 1, -1: 0}  # Python's first random number is under a half with seed 1, and over it with seed 0


class Candidate(NamedTuple):
    name: str
    sign: int
    magnitude: float
    pixels: np.ndarray


def timm_policy(config: str, interpolation: str):
    """With the settings that timm's `create_transform` gives it."""
    settings = {"img_mean": tuple(round(255 * mean) for mean in MEAN)}
    return rand_augment_transform(config, settings | {"interpolation": Image.Resampling[interpolation.upper()]})


def rand_augment(
    picture: Image.Image, magnitudes: Iterable[float], increasing: bool, interpolation: str
) -> list[Candidate]:
    found = [Candidate(IDENTITY, 1, 0, np.asarray(picture))]
    operations = timm_policy("rand-n1" + "-inc1" * increasing, interpolation).ops
    for magnitude in magnitudes:
        for operation in operations:
            operation.prob, operation.magnitude = 1.0, magnitude
            for sign, seed in SIGN_SEEDS.items():
                random.seed(seed)
                found.append(Candidate(operation.name, sign, magnitude, np.asarray(operation(picture))))
    return _distinct(found)


def trivial_augment(picture: Image.Image, interpolation: str) -> list[Candidate]:
    policy, found = TrivialAugmentWide(), []
    for name, (amounts, signed) in policy._augmentation_space(policy.num_magnitude_bins).items():
        for step, amount in enumerate(amounts.reshape(-1).tolist()):
            for sign in (1, -1)[: 1 + signed]:
                result = _apply_op(picture, name, sign * float(amount), InterpolationMode(interpolation), None)
                found.append(Candidate(name, sign, step, np.asarray(result)))
    return _distinct(found)


def _distinct(candidates: list[Candidate]) -> list[Candidate]:
    first: dict[bytes, Candidate] = {}
    for candidate in candidates:
        first.setdefault(candidate.pixels.tobytes(), candidate)
    return list(first.values())


def nearest(results: Sequence, candidates: list[Candidate]) -> list[Candidate]:
    """For each result, the candidate with the least squared difference on about 12,000 of its values."""
    step = candidates[0].pixels.size // 36_000 * 3 + 1  # no multiple of three, so that all channels count

    def rows(pictures: Iterable) -> np.ndarray:
        return np.array([np.asarray(picture).ravel()[::step] for picture in pictures], np.float64)

    known, chosen = rows(candidate.pixels for candidate in candidates), []
    lengths = (known**2).sum(axis=1)
    for start in range(0, len(results), 500):
        chosen += (lengths - 2 * rows(results[start : start + 500]) @ known.T).argmin(axis=1).tolist()
    return [candidates[index] for index in chosen]
