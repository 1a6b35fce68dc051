"""The distributions from which operations draw, and what depends on the key."""

import collections
import itertools

import numpy as np
import pytest

from feedline.image import (
    Affine,
    ColorJitter,
    Decode,
    Erase,
    Fit,
    GaussianBlur,
    Grayscale,
    Joint,
    RandAugment,
    Solarize,
    TrivialAugment,
)
from tests.image import references
from tests.image.jpegs import encoded, picture
from tests.image.references import JITTERS, apply, assert_alike, assert_share, assert_uniform, distance, hwc, results

IMAGE = picture(20, 14)
PIXELS = hwc(IMAGE)
BLACK = np.zeros((30, 40, 3), np.uint8)


def stacked(pixels, count, *operations, **options):
    return results(pixels, count, pixels.shape[:2], augment=operations, **options)


def changed(rows):
    return (rows != PIXELS).any(axis=(1, 2, 3))


@pytest.mark.parametrize("p", [0, 0.2, 1])
@pytest.mark.parametrize(
    ("operation", "options"),
    [
        (ColorJitter, {"brightness": (0.2, 0.8)}),
        (Grayscale, {}),
        (Solarize, {}),
        (GaussianBlur, {"sigma": 2}),
        (Affine, {"degrees": (10, 20)}),
        (RandAugment, {"ops": 20}),
        (Erase, {}),
    ],
)
def test_an_operation_runs_with_the_chance_p(operation, options, p):
    assert_share(changed(stacked(PIXELS, 500, operation(p=p, **options))).sum(), 500, p)


def test_operations_and_the_flip_draw_independently():
    pixels = np.array([[[200, 0, 0], [0, 0, 0]]], np.uint8)
    rows = stacked(pixels, 1600, Grayscale(p=0.5), Solarize(threshold=0, p=0.5), flip=True)
    counts = collections.Counter(row.tobytes() for row in rows)
    assert len(counts) == 8
    for count in counts.values():
        assert_share(count, 1600, 1 / 8)


@pytest.mark.parametrize(("amount", "low", "high"), [(0.4, 0.6, 1.4), (1.5, 0, 2.5), ((0.2, 0.9), 0.2, 0.9)])
@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
def test_a_jitter_factor_is_uniform_in_its_range(name, amount, low, high):
    # Each change scales the gap of 60 levels between the first pixel's red and green.
    pixels = np.array([[[100, 40, 40], [120, 120, 120]]], np.uint8)
    if name != "brightness":
        pixels += 50
    rows = stacked(pixels, 1000, ColorJitter(**{name: amount})).astype(int)
    assert_uniform((rows[:, 0, 0, 0] - rows[:, 0, 0, 1]) / 60, low, high, step=1 / 60)


def test_a_hue_shift_is_uniform_to_both_sides():
    rows = stacked(np.array([[[255, 0, 0]]], np.uint8), 1000, ColorJitter(hue=0.15)).astype(int)
    assert_uniform((rows[:, 0, 0, 1] - rows[:, 0, 0, 2]) / 255 / 6, -0.15, 0.15, step=1 / 255)


def test_the_four_jitters_come_in_every_order_equally_often():
    amounts = {"brightness": 1.7, "contrast": 1.9, "saturation": 2.5, "hue": 0.2}
    candidates = []
    for order in itertools.permutations(amounts):
        image = IMAGE
        for name in order:
            image = JITTERS[name](image, amounts[name])
        candidates.append(hwc(image))
    rows = stacked(PIXELS, 1200, ColorJitter(**{name: (x, x) for name, x in amounts.items()}))
    distinct, counts = np.unique(rows, axis=0, return_counts=True)
    orders = [min(range(24), key=lambda n: distance(row, candidates[n])) for row in distinct]
    assert sorted(orders) == list(range(24))
    for row, order, count in zip(distinct, orders, counts, strict=True):
        assert distance(row, candidates[order]) < 1
        assert_share(count, 1200, 1 / 24)


def test_a_solarize_threshold_is_uniform_in_its_range():
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16, 1)
    rows = stacked(ramp, 1000, Solarize(threshold=(50, 200)), mode="L")
    assert_uniform((rows == ramp).sum(axis=(1, 2, 3)), 50, 200, step=1)


def test_the_sigma_of_a_blur_is_uniform_in_its_range():
    line = np.zeros((1, 11, 1), np.uint8)
    line[0, 5] = 255
    peaks = stacked(line, 1000, GaussianBlur(), mode="L")[:, 0, 5, 0]
    assert_alike(peaks, [references.blur(line, sigma, 9)[0, 5, 0] for sigma in np.linspace(0.1, 2, 500)], step=1)


def moved_axes(operation):
    """Where 600 draws take the centre of an 80 x 40 picture, and a step right and a step down from it."""
    sample = {"image": np.zeros((40, 80), np.uint8), "points": [[40, 20], [41, 20], [40, 21]]}
    points = np.array(
        [row["points"] for row in apply(Joint(Decode(augment=[operation]), points="points"), sample, 600)]
    )
    return points[:, 0] - (40, 20), points[:, 1] - points[:, 0], points[:, 2] - points[:, 0]


def test_an_affine_draws_its_angle_scale_and_shifts_uniformly_and_apart():
    shift, right, _ = moved_axes(Affine(degrees=30, translate=(0.1, 0.4), scale=(0.5, 1.5)))
    angle, scale = np.degrees(np.arctan2(right[:, 1], right[:, 0])), np.hypot(*right.T)
    assert_uniform(angle, -30, 30, step=0.01)
    assert_uniform(scale, 0.5, 1.5, step=0.001)
    assert_uniform(shift[:, 0], -8, 8, step=0.5)
    assert_uniform(shift[:, 1], -16, 16, step=0.5)
    np.testing.assert_allclose(shift, shift.round(), atol=1e-4)
    assert np.abs(np.corrcoef([angle, scale, *shift.T]) - np.eye(4)).max() < 0.17


@pytest.mark.parametrize(
    ("shear", "across", "down"), [(20, (-20, 20), 0), ((5, 30), (5, 30), 0), ((0, 0, -10, 40), 0, (-10, 40))]
)
def test_a_shear_is_across_unless_it_has_four_numbers(shear, across, down):
    _, right, below = moved_axes(Affine(shear=shear))
    for slopes, ends in ((below[:, 0], across), (right[:, 1], down)):
        assert_uniform(np.degrees(np.arctan(-slopes)), *(ends or (0, 0)), step=0.01)


def reference_erasures(height, width, scale, ratio, count):
    rng, boxes = np.random.default_rng(0), []
    while len(boxes) < count:
        area, shape = height * width * rng.uniform(*scale), np.exp(rng.uniform(*np.log(ratio)))
        h, w = round(np.sqrt(area * shape)), round(np.sqrt(area / shape))
        if h < height and w < width:
            boxes.append((rng.integers(height - h + 1), rng.integers(width - w + 1), h, w))
    return np.array(boxes)


@pytest.mark.parametrize("options", [{}, {"scale": (0.1, 0.2), "ratio": (2, 4)}], ids=str)
def test_an_erased_box_has_a_uniform_area_and_place_and_a_log_uniform_shape(options):
    erased = stacked(BLACK, 1000, Erase(p=1, value=255, **options)).all(axis=3)
    rows, columns = erased.any(axis=2), erased.any(axis=1)
    np.testing.assert_array_equal(erased, rows[:, :, None] & columns[:, None])
    ours = np.stack([rows.argmax(1), columns.argmax(1), rows.sum(1), columns.sum(1)], 1)
    expected = reference_erasures(30, 40, options.get("scale", (0.02, 1 / 3)), options.get("ratio", (0.3, 3.3)), 2000)
    for column in range(4):
        assert_alike(ours[:, column], expected[:, column])
    assert_alike(ours[:, 2] * ours[:, 3], expected[:, 2] * expected[:, 3])
    assert erased[:, [0, -1]].any(axis=(0, 2)).all()
    assert erased[:, :, [0, -1]].any(axis=(0, 1)).all()


def test_a_quarter_of_the_pictures_are_erased_by_default():
    assert_share(changed(stacked(PIXELS, 1000, Erase())).sum(), 1000, 0.25)


def test_a_box_that_cannot_fit_erases_nothing():
    assert not changed(stacked(PIXELS, 20, Erase(p=1, scale=(1, 1)))).any()
    assert not stacked(BLACK[:1, :1], 20, Erase(p=1, value=255)).any()


@pytest.mark.parametrize("layout", ["CHW", "HWC"])
@pytest.mark.parametrize(("dtype", "value"), [("uint8", (7, 8, 9)), ("float32", (-1.5, 0, 30)), ("float16", 0.25)])
def test_an_erased_box_holds_the_value_after_normalising_and_the_rest_is_untouched(layout, dtype, value):
    options = {"dtype": dtype, "normalize": None if dtype == "uint8" else "imagenet"}
    inside = stacked(PIXELS * 0, 10, Erase(p=1, value=255)) > 0
    expected = np.where(inside, np.array(value, dtype), stacked(PIXELS, 10, **options))
    ours = stacked(PIXELS, 10, Erase(p=1, value=value), layout=layout, **options)
    np.testing.assert_array_equal(ours.transpose(0, 2, 3, 1) if layout == "CHW" else ours, expected)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
def test_random_erasing_is_independent_noise_that_is_the_same_in_each_layout(dtype):
    inside = stacked(BLACK, 30, Erase(p=1, value=255)).all(axis=3)
    rows = stacked(BLACK, 30, Erase(p=1), dtype=dtype)
    assert not rows[~inside].any()
    noise, rng = rows[inside].astype(float), np.random.default_rng(0)
    assert_alike(noise, rng.integers(256, size=20_000) if dtype == "uint8" else rng.normal(size=20_000))
    neighbours = np.hstack([noise[1:], noise[:-1]])
    assert np.abs(np.corrcoef(neighbours.T) - np.eye(6)).max() < 0.06
    assert len({row[box][:4].tobytes() for row, box in zip(rows, inside, strict=True)}) == 30
    np.testing.assert_array_equal(stacked(BLACK, 30, Erase(p=1), dtype=dtype, layout="CHW").transpose(0, 2, 3, 1), rows)


def test_erasing_noise_has_the_tails_of_a_normal_distribution():
    rows = stacked(np.zeros((400, 400, 3), np.uint8), 10, Erase(p=1, scale=(0.5, 0.5), ratio=(1, 1)), dtype="float32")
    sizes = np.abs(rows[rows != 0])
    assert (sizes > 3).mean() == pytest.approx(2.7e-3, rel=0.04)
    assert (sizes > 4).mean() == pytest.approx(6.3e-5, rel=0.3)


@pytest.mark.parametrize(
    "options",
    [
        {"crop": "random_resized"},
        {"crop": "random"},
        {"crop": "random", "resize": (12, 40)},
        {"crop": "random_resized", "views": 3},
    ],
    ids=str,
)
def test_more_randomness_never_moves_the_crop_or_the_flip(options):
    def run(**more):
        return results(PIXELS, 40, 10, flip=True, **options, **more).reshape(-1, 10, 10, 3)

    plain, cubic = run(), run(interpolation="bicubic")
    inverted = run(augment=[Solarize(threshold=0, p=0.5)])
    for n, (turned, either) in enumerate(zip(run(rotate90=True), run(interpolation="random"), strict=True)):
        assert min(distance(inverted[n], plain[n]), distance(inverted[n], 255 - plain[n])) == 0
        assert min(distance(turned, np.rot90(plain[n], turns)) for turns in range(4)) == 0
        assert min(distance(either, plain[n]), distance(either, cubic[n])) == 0


def test_a_later_operation_never_changes_the_draws_of_an_earlier_one():
    first = ColorJitter(brightness=0.5, hue=0.2)
    both = stacked(PIXELS, 20, first, Solarize(threshold=0))
    np.testing.assert_array_equal(255 - both, stacked(PIXELS, 20, first))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"crop": "center", "resize": 12},
        {"crop": "center", "resize": (12, 12)},
        {"crop": "center", "resize": (12, 20)},
        {"crop": "center", "views": 3},
        {"crop": "pad"},
        {"crop": "random"},
        {"size": None, "resize": 9},
        {"size": None, "resize": (9, 12)},
        {"size": Fit(multiple_of=4)},
        {"rotate90": True},
        {"flip": True},
        {"interpolation": "lanczos"},
        {"interpolation": "random"},
        *(
            {"augment": [operation]}
            for operation in [
                ColorJitter(),
                ColorJitter(brightness=0.4),
                ColorJitter(brightness=0.4, p=0),
                ColorJitter(hue=(0.1, 0.1)),
                ColorJitter(brightness=(2, 2), contrast=(2, 2)),
                Grayscale(),
                Grayscale(p=0.5),
                Solarize(),
                Solarize(threshold=(100, 200)),
                GaussianBlur(),
                GaussianBlur(sigma=1),
                Affine(),
                Affine(degrees=(10, 10), scale=(2, 2)),
                Affine(translate=0.2),
                Affine(shear=(0, 0, 0, 20)),
                RandAugment(std=0),
                RandAugment(p=0),
                TrivialAugment(),
                Erase(p=1, scale=0.1, ratio=1, value=0),
                Erase(p=0),
            ]
        ),
    ],
)
def test_a_transform_is_random_exactly_when_its_keys_matter(options):
    transform = Decode(**{"size": 10} | options)
    assert transform.random == (len({row.tobytes() for row in apply(transform, encoded(IMAGE, "PNG"), 24)}) > 1)
