"""What each operation should give, by Pillow and NumPy alone, and short ways to compare with it."""

import numpy as np
from PIL import Image, ImageEnhance

import feedline as fl

WARP_FILTERS = {name: Image.Resampling[name.upper()] for name in ("nearest", "bilinear", "bicubic")}
# For each EXIF orientation, how an upright picture is stored.
STORING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def stored(upright, orientation):
    return upright.transpose(STORING[orientation]) if orientation > 1 else upright


def apply(transform, sample, count):
    """The results for keys 0 to count - 1."""
    return transform.apply([sample] * count, np.arange(count, dtype=np.uint64))


def results(sample, count, size=None, *, layout="HWC", **options):
    return apply(fl.image.Decode(size, layout=layout, **options), sample, count)


def augmented(image, *operations, key=0, **options):
    return fl.image.Decode(layout="HWC", mode=image.mode, augment=operations, **options)(image, key=key)


def hwc(image):
    return np.atleast_3d(np.asarray(image))


def distance(ours, reference):
    """The mean difference in levels."""
    assert hwc(ours).shape == hwc(reference).shape
    return np.abs(hwc(ours).astype(float) - hwc(reference)).mean()


def coordinates(width, height):
    """Pixels whose red and green are x and y, and whose blue is 255."""
    y, x = np.mgrid[:height, :width]
    return np.dstack([x, y, np.full_like(x, 255)]).astype(np.uint8)


def assert_share(count, total, chance):
    """Within four standard deviations."""
    assert abs(count - total * chance) <= 4 * np.sqrt(total * chance * (1 - chance))


def assert_alike(ours, reference, *, step=0):
    """Kolmogorov and Smirnov's test at about 1 in 1,000, for values that are known to within `step`."""
    ours, reference = np.sort(np.ravel(ours)), np.sort(np.ravel(reference))
    points = np.concatenate([ours, reference])

    def share(values, shift):
        return np.searchsorted(values, points + shift, "right") / len(values)

    gap = max((share(ours, 0) - share(reference, step)).max(), (share(reference, 0) - share(ours, step)).max())
    assert gap < 2 * np.sqrt(1 / len(ours) + 1 / len(reference))


def assert_uniform(values, low, high, *, step=0):
    assert low - step <= np.min(values) <= np.max(values) <= high + step
    assert_alike(values, np.linspace(low, high, 10_000), step=step)


def shift_hue(image, share):
    if image.mode == "L":
        return image
    hue, *rest = image.convert("HSV").split()
    return Image.merge("HSV", [hue.point(lambda level: (level + int(share * 255)) % 256), *rest]).convert("RGB")


JITTERS = {
    "brightness": lambda image, factor: ImageEnhance.Brightness(image).enhance(factor),
    "contrast": lambda image, factor: ImageEnhance.Contrast(image).enhance(factor),
    "saturation": lambda image, factor: ImageEnhance.Color(image).enhance(factor),
    "hue": shift_hue,
}


def blur(image, sigma, kernel):
    weights = np.exp(-0.5 * ((np.arange(kernel) - kernel // 2) / sigma) ** 2)
    pixels = np.pad(hwc(image).astype(float), [(kernel // 2,) * 2] * 2 + [(0, 0)], "reflect")
    for axis in (0, 1):
        pixels = np.lib.stride_tricks.sliding_window_view(pixels, kernel, axis) @ (weights / weights.sum())
    return pixels.round()


def warp(image, source, interpolation, fill=0):
    """`source` has the six numbers that take a point of the result to one of `image`."""
    colour = (fill,) * 3 if image.mode == "RGB" and isinstance(fill, int) else fill
    return image.transform(image.size, Image.Transform.AFFINE, source, WARP_FILTERS[interpolation], fillcolor=colour)


def affine_map(size, degrees=0, translate=(0, 0), scale=1, shear=(0, 0)):
    """The 3 x 3 matrix that takes a point of the picture to the result."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    across, down = np.tan(np.radians(shear))
    linear = scale * np.array([[cos, -sin], [sin, cos]]) @ [[1, 0], [-down, 1]] @ [[1, -across], [0, 1]]
    centre = np.array(size) / 2
    return np.vstack(
        [np.column_stack([linear, centre + np.rint(np.multiply(translate, size)) - linear @ centre]), [0, 0, 1]]
    )


def affine(image, interpolation, fill=0, **amounts):
    return warp(image, np.linalg.inv(affine_map(image.size, **amounts))[:2].ravel().tolist(), interpolation, fill)


def fixed_affine(degrees=0, translate=(0, 0), scale=1, shear=(0, 0), fill=0):
    return fl.image.Affine(
        degrees=(degrees, degrees),
        translate=[(share, share) for share in translate],
        scale=(scale, scale),
        shear=np.repeat(shear, 2).tolist(),
        fill=fill,
    )


def area_resize(image, height, width):
    """Each new pixel is the mean of the area that it covers."""
    pixels = hwc(image).astype(float)
    for axis, count in enumerate((height, width)):
        fine = pixels.repeat(count, axis)
        pixels = np.stack([part.mean(axis) for part in np.split(fine, count, axis)], axis)
    return pixels.round()
