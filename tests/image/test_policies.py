"""RandAugment and TrivialAugment, whose draws are told by matching each result to the changes that they may make."""

import collections
import math

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from feedline.image import RandAugment, TrivialAugment
from tests.image.jpegs import picture
from tests.image.references import JITTERS, WARP_FILTERS, assert_alike, assert_share, hwc, results, warp

# Its levels leave room for every change to show.
IMAGE = picture(35, 19).point(lambda level: 30 + level * 3 // 4)
ENHANCEMENTS = {name: JITTERS[name] for name in ("brightness", "contrast", "saturation")} | {
    "sharpness": lambda image, factor: ImageEnhance.Sharpness(image).enhance(factor)
}


def posterize(image, bits):
    return image.point(lambda level: level >> 8 - bits << 8 - bits)


def signed_changes(image, interpolation, fill, *, degrees, shear, right, down):
    colour = (fill,) * len(image.mode) if isinstance(fill, int) else fill
    return [
        image.rotate(degrees, WARP_FILTERS[interpolation], fillcolor=colour),
        warp(image, (1, shear, 0, 0, 1, 0), interpolation, fill),
        warp(image, (1, 0, 0, shear, 1, 0), interpolation, fill),
        warp(image, (1, 0, right, 0, 1, 0), interpolation, fill),
        warp(image, (1, 0, 0, 0, 1, down), interpolation, fill),
    ]


def rand_changes(image, magnitude, *, increasing=True, interpolation="bilinear", fill=0):
    """Fifteen changes with either sign, which are equally likely."""
    level, changes = magnitude / 10, []
    bits, threshold = int(level * 4), int(level * 256)
    for signed in (level, -level):
        factor = max(0.1, 1 + 0.9 * signed) if increasing else 0.1 + 1.8 * level
        shifts = {"right": 0.45 * signed * image.width, "down": 0.45 * signed * image.height}
        changes += [
            ImageOps.autocontrast(image),
            ImageOps.equalize(image),
            ImageOps.invert(image),
            posterize(image, 4 - bits if increasing else bits),
            ImageOps.solarize(image, 256 - threshold if increasing else threshold),
            image.point(lambda value: min(255, value + int(level * 110)) if value < 128 else value),
            *(enhance(image, factor) for enhance in ENHANCEMENTS.values()),
            *signed_changes(image, interpolation, fill, degrees=30 * signed, shear=0.3 * signed, **shifts),
        ]
    return changes


def trivial_changes(image, interpolation):
    """Fourteen changes at 31 strengths with either sign, which are equally likely."""
    changes = []
    for strength in range(31):
        for signed in (strength / 30, -strength / 30):
            shifts = dict.fromkeys(("right", "down"), int((31 if abs(signed) == 0.5 else 32) * signed))
            changes += [
                image,
                ImageOps.autocontrast(image),
                ImageOps.equalize(image),
                posterize(image, 8 - round(strength / 5)),
                ImageOps.solarize(image, 255 - 255 * strength / 30),
                *(enhance(image, 1 + 0.99 * signed) for enhance in ENHANCEMENTS.values()),
                *signed_changes(image, interpolation, 0, degrees=135 * signed, shear=0.99 * signed, **shifts),
            ]
    return changes


def match(rows, candidates):
    """For each row, the first of the nearest candidates, and its mean difference in levels."""
    firsts = {hwc(candidate).tobytes(): n for n, candidate in reversed(list(enumerate(candidates)))}
    table = np.array([np.frombuffer(pixels, np.uint8) for pixels in firsts], float)
    flat = np.array([hwc(row).ravel() for row in rows], float)
    nearest = ((table**2).sum(axis=1) - 2 * flat @ table.T).argmin(axis=1)
    return np.array(list(firsts.values()))[nearest], np.abs(flat - table[nearest]).mean(axis=1)


@pytest.mark.parametrize(
    ("mode", "magnitude", "increasing", "interpolation"),
    [
        ("RGB", 9, True, "bicubic"),
        ("RGB", 3.1, True, "bilinear"),
        ("RGB", 10, True, "bilinear"),
        ("RGB", 7.1, False, "nearest"),
        ("L", 9, True, "bilinear"),
        ("L", 2, False, "bicubic"),
    ],
)
def test_randaugment_makes_each_change_with_each_sign_equally_often_and_skips_half(
    mode, magnitude, increasing, interpolation
):
    image, count = IMAGE.convert(mode), 1500
    policy = RandAugment(ops=1, magnitude=magnitude, std=0, increasing=increasing, fill=99)
    rows = results(hwc(image), count, mode=mode, interpolation=interpolation, augment=[policy])
    candidates = [image] * 30 + rand_changes(
        image, magnitude, increasing=increasing, interpolation=interpolation, fill=99
    )
    nearest, distances = match(rows, candidates)
    assert distances.max() < 1
    for candidate, ways in collections.Counter(match(candidates, candidates)[0].tolist()).items():
        assert_share((nearest == candidate).sum(), count, ways / 60)


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (3, 3), (1, 9), (33, 3), (64, 9)], ids=str)
@pytest.mark.parametrize("flat", [False, True])
def test_randaugment_matches_on_tiny_and_flat_pictures(size, flat):
    image = Image.new("RGB", size, (10, 140, 255)) if flat else picture(*size)
    rows = results(hwc(image), 300, augment=[RandAugment(ops=1, std=0, fill=0)])
    assert match(rows, [image, *rand_changes(image, 9)])[1].max() <= 1


def test_two_changes_of_randaugment_equal_one_after_the_other():
    # With no interpolation every change is exact, so a histogram that is taken too early would show.
    options = {"interpolation": "nearest", "fill": 99}
    firsts = [IMAGE, *rand_changes(IMAGE, 6.1, **options)]
    candidates = [second for first in firsts for second in [first, *rand_changes(first, 6.1, **options)]]
    policy = RandAugment(magnitude=6.1, std=0, fill=99)
    nearest, distances = match(results(hwc(IMAGE), 2500, interpolation="nearest", augment=[policy]), candidates)
    assert distances.max() < 0.5
    assert len(set(nearest.tolist())) > 300
    assert 0.22 < (nearest == 0).mean() < 0.3


@pytest.mark.parametrize(
    ("options", "draw"),
    [
        ({}, lambda rng: rng.normal(9, 0.5, 5000)),
        ({"magnitude": 6, "std": 3}, lambda rng: rng.normal(6, 3, 5000)),
        ({"magnitude": 8, "std": math.inf}, lambda rng: rng.uniform(0, 8, 5000)),
        ({"magnitude": (2, 7), "std": 0}, lambda rng: rng.uniform(2, 7, 5000)),
    ],
)
def test_the_magnitude_of_randaugment_has_its_noise_and_stays_within_10(options, draw):
    # Only the change that adds to dark levels raises the first pixel and keeps the second.
    policy = RandAugment(ops=1, fill=0, **options)
    pixels = np.array([[10, 128]], np.uint8)
    rows = results(pixels, 20, views=1000, mode="L", interpolation="nearest", augment=[policy])
    dark, light = np.reshape(rows, (-1, 2)).astype(int).T
    added, expected = (
        dark[(dark > 10) & (light == 128)] - 10,
        (draw(np.random.default_rng(0)).clip(0, 10) * 11).astype(int),
    )
    assert len(added) > 500
    assert added.max() <= 110
    assert_alike(added, expected[expected > 0])


@pytest.mark.parametrize(
    ("options", "fill", "expected"),
    [
        ({}, None, (124, 116, 104)),
        ({"normalize": ((0.2, 0.4, 0.6), 1)}, None, (51, 102, 153)),
        ({"normalize": "imagenet"}, (1, 2, 3), (1, 2, 3)),
        ({}, 0, (0, 0, 0)),
    ],
)
def test_randaugment_fills_with_the_mean_unless_told_otherwise(options, fill, expected):
    rows = np.array(results(hwc(IMAGE), 150, augment=[RandAugment(ops=1, fill=fill)], **options))
    filled = results(np.array([[expected]], np.uint8), 1, **options)[0]
    assert (rows == filled).all(axis=3).mean(axis=(1, 2)).max() > 0.35


@pytest.mark.parametrize(("mode", "interpolation"), [("RGB", "nearest"), ("RGB", "bilinear"), ("L", "bicubic")])
def test_trivialaugment_makes_each_change_at_each_strength_equally_often(mode, interpolation):
    image, count = IMAGE.convert(mode), 1500
    rows = results(hwc(image), count, mode=mode, interpolation=interpolation, augment=[TrivialAugment()])
    candidates = trivial_changes(image, interpolation)
    (nearest, distances), expected = match(rows, candidates), match(candidates, candidates)[0]
    assert distances.max() < 1
    for change in range(14):
        assert_share((nearest % 14 == change).sum(), count, (expected % 14 == change).mean())
    assert_share((nearest // 14 % 2).sum(), count, (expected // 14 % 2).mean())
    assert_alike(nearest // 28, expected // 28)
