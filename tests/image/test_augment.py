"""The pixels that operations give."""

import pickle

import numpy as np
import pytest
from PIL import Image, ImageOps

import feedline as fl
from feedline._native import image as native
from feedline.image import (
    Affine,
    ColorJitter,
    Decode,
    Erase,
    GaussianBlur,
    Grayscale,
    RandAugment,
    Solarize,
    TrivialAugment,
)
from tests.image import references
from tests.image.jpegs import encoded, picture
from tests.image.references import JITTERS, WARP_FILTERS, augmented, distance, fixed_affine, hwc, results
from tests.support import check

IMAGE = picture(45, 37)
SIZES = [(1, 1), (2, 3), (3, 2), (3, 3), (1, 40), (40, 1), (31, 5), (32, 4), (33, 7), (67, 41)]
EVERYTHING = [
    ColorJitter(brightness=0.4, contrast=0.4, saturation=0.4, hue=0.2, p=0.8),
    Grayscale(p=0.1),
    GaussianBlur(p=0.5),
    Solarize(threshold=(64, 256), p=0.3),
    Affine(degrees=30, translate=0.1, scale=(0.7, 1.4), shear=10, fill=9, p=0.5),
    RandAugment(ops=4, fill=120),
    TrivialAugment(),
    Erase(p=0.5),
]


@pytest.fixture(params=["RGB", "L"])
def images(request):
    return [picture(*size, seed=seed).convert(request.param) for seed, size in enumerate(SIZES)]


@pytest.mark.parametrize("factor", [0, 0.35, 1, 1.6, 20])
@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
def test_a_fixed_jitter_is_pillows_enhancement(images, name, factor):
    for image in images:
        ours = augmented(image, ColorJitter(**{name: (factor, factor)}))
        np.testing.assert_allclose(ours.astype(int), hwc(JITTERS[name](image, factor)), atol=1)
        assert distance(ours, JITTERS[name](image, factor)) < 0.1


@pytest.mark.parametrize("share", [-0.5, -0.13, 0.02, 0.3, 0.5])
def test_a_fixed_hue_turns_pillows_colour_circle(images, share):
    for image in images:
        assert distance(augmented(image, ColorJitter(hue=(share, share))), references.shift_hue(image, share)) < 1


def test_a_hue_shift_is_right_all_over_the_colour_cube():
    cube = np.stack(np.meshgrid(*[np.arange(0, 256, 15)] * 3), -1).astype(np.uint8)
    image = Image.fromarray(cube.reshape(18, -1, 3))
    difference = augmented(image, ColorJitter(hue=(0.2, 0.2))).astype(int) - hwc(references.shift_hue(image, 0.2))
    assert np.abs(difference).mean() < 0.5
    assert np.abs(difference).max() <= 7  # one step of an 8-bit hue


def test_grayscale_is_pillows_grey_in_every_channel(images):
    for image in images:
        assert distance(augmented(image, Grayscale()), image.convert("L").convert(image.mode)) == 0


@pytest.mark.parametrize("threshold", [0, 1, 100.5, 128, 255, 256])
def test_solarize_inverts_from_the_threshold_up(images, threshold):
    for image in [*images, Image.linear_gradient("L")]:
        assert distance(augmented(image, Solarize(threshold=threshold)), ImageOps.solarize(image, threshold)) == 0


@pytest.mark.parametrize(("sigma", "kernel"), [(0.1, 9), (0.5, 3), (1, 1), (2, 9), (1.3, 23), (50, 7), (30, 101)])
def test_a_blur_is_a_gaussian_with_mirrored_edges(images, sigma, kernel):
    for image in images:
        ours = augmented(image, GaussianBlur(sigma=sigma, kernel=kernel))
        np.testing.assert_allclose(ours, references.blur(image, sigma, kernel), atol=1)


@pytest.mark.parametrize("level", [0, 77, 255])
def test_blurs_and_warps_keep_a_flat_picture_flat(level):
    operations = [GaussianBlur(sigma=(0.1, 100), kernel=255), Affine(degrees=180, scale=(0.3, 3), fill=level)]
    rows = results(np.full((9, 35, 3), level, np.uint8), 20, interpolation="random", augment=operations)
    assert np.unique(rows).tolist() == [level]


@pytest.mark.parametrize("interpolation", WARP_FILTERS)
@pytest.mark.parametrize(
    "amounts",
    [
        {"degrees": 17},
        {"degrees": -131},
        {"translate": (0.21, -0.32)},
        {"scale": 0.613},
        {"scale": 2.713},
        {"shear": (21, 0)},
        {"shear": (0, -33)},
        {"degrees": 40, "translate": (-0.12, 0.07), "scale": 1.2, "shear": (10, 15)},
    ],
    ids=str,
)
def test_a_fixed_affine_is_pillows_transform(images, amounts, interpolation):
    for image in images:
        fill = (200, 10, 90) if image.mode == "RGB" else 200
        ours = augmented(image, fixed_affine(fill=fill, **amounts), interpolation=interpolation)
        assert distance(ours, references.affine(image, interpolation, fill, **amounts)) <= 1


@pytest.mark.parametrize("interpolation", [*WARP_FILTERS, "lanczos", "area", "random"])
def test_an_affine_that_lands_on_whole_pixels_is_exact(interpolation):
    image = picture(20, 20)
    assert distance(augmented(image, Affine(), interpolation=interpolation), image) == 0
    assert distance(augmented(image, fixed_affine(90), interpolation=interpolation), np.rot90(image, -1)) == 0
    shifted = np.pad(hwc(image), [(0, 0), (5, 0), (0, 0)])[:, :20]
    assert distance(augmented(image, fixed_affine(translate=(0.25, 0)), interpolation=interpolation), shifted) == 0


def test_a_list_of_operations_equals_applying_them_one_at_a_time(images):
    pool = [
        *(ColorJitter(**{name: (x, x)}) for name in ("brightness", "contrast", "saturation") for x in (0.6, 1.5)),
        ColorJitter(hue=(0.1, 0.1)),
        Solarize(threshold=90),
        Solarize(threshold=200),
        Grayscale(),
        GaussianBlur(sigma=1),
        fixed_affine(20, fill=70),
        fixed_affine(translate=(0.2, 0)),
    ]
    rng = np.random.default_rng(0)
    for image in images * 6:
        operations, expected = [pool[i] for i in rng.integers(len(pool), size=5)], image
        for operation in operations:
            expected = Decode(layout="PIL", mode=image.mode, augment=[operation])(expected)
        assert distance(augmented(image, *operations), expected) == 0


@pytest.mark.parametrize("format", ["JPEG", "PNG", "PPM"])
def test_operations_act_on_the_cropped_flipped_and_turned_picture(format, jpeg_path):
    file, view = encoded(IMAGE, format), {"crop": "random_resized", "flip": True, "rotate90": True}
    plain = results(file, 12, (13, 22), **view)
    for key, row in enumerate(results(file, 12, (13, 22), augment=EVERYTHING, **view)):
        np.testing.assert_array_equal(row, Decode(layout="HWC", augment=EVERYTHING)(plain[key], key=key))


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("size", [(1, 1), (2, 3), (5, 33), (17, 70)])
def test_layouts_and_dtypes_hold_the_same_augmented_levels(size, mode):
    options = {"mode": mode, "augment": EVERYTHING[:-1], "rotate90": True}
    levels = results(IMAGE, 8, size, **options)
    assert [hwc(image).tolist() for image in results(IMAGE, 8, size, layout="PIL", **options)] == levels.tolist()
    for layout, axes in {"HWC": (0, 1, 2, 3), "CHW": (0, 3, 1, 2)}.items():
        np.testing.assert_array_equal(results(IMAGE, 8, size, layout=layout, **options), levels.transpose(axes))
        for dtype, tolerance in {"float32": 1e-5, "float16": 2e-3}.items():
            ours = results(IMAGE, 8, size, layout=layout, dtype=dtype, normalize=(0.4, 0.25), **options)
            assert ours.dtype == dtype
            np.testing.assert_allclose(ours, (levels.transpose(axes) / 255 - 0.4) / 0.25, atol=tolerance)


@pytest.mark.skipif(not native.VECTOR_KERNELS, reason="needs AVX2 or NEON")
def test_the_portable_kernels_augment_to_the_same_bytes(monkeypatch):
    rng = np.random.default_rng(0)
    choices = {
        "interpolation": [*WARP_FILTERS, "lanczos", "area", "random"],
        "layout": ["CHW", "HWC"],
        "mode": ["RGB", "L"],
        "dtype": ["uint8", "float16", "float32"],
        "crop": ["random_resized", "pad", "random"],
    }
    for _ in range(120):
        size = [int(2 ** rng.uniform(0, 6.5)) for _ in range(2)]
        options = {name: str(rng.choice(values)) for name, values in choices.items()}
        found = set()
        for kernels in ("any", ""):
            monkeypatch.setattr(native, "VECTOR_KERNELS", kernels)
            transform = Decode(size, rotate90=True, fill=3, augment=EVERYTHING, **options)
            found.add(transform.apply([IMAGE] * 3, np.arange(3, dtype=np.uint64) + np.uint64(sum(size))).tobytes())
        assert len(found) == 1, (size, options)


@pytest.mark.parametrize("size", [None, (19, 35)])
def test_a_result_does_not_depend_on_the_other_rows(size):
    formats = ["JPEG", "PNG", "BMP"]
    files = [encoded(picture(*shape, seed=n), formats[n % 3]) for n, shape in enumerate(SIZES * 3)]
    transform, keys = Decode(size, rotate90=True, augment=EVERYTHING), np.arange(len(files), dtype=np.uint64)
    forwards, backwards = transform.apply(files, keys), transform.apply(files[::-1], keys[::-1])[::-1]
    for key, file in enumerate(files):
        np.testing.assert_array_equal(forwards[key], transform(file, key=key))
        np.testing.assert_array_equal(forwards[key], backwards[key])


def test_each_view_has_its_own_augmentation_and_the_first_is_the_lone_result():
    views = Decode(16, views=4, augment=EVERYTHING)(IMAGE, key=5)
    assert len({view.tobytes() for view in views}) == 4
    np.testing.assert_array_equal(views[0], Decode(16, augment=EVERYTHING)(IMAGE, key=5))


def test_a_used_transform_with_operations_pickles():
    transform = Decode(16, augment=EVERYTHING)
    before = transform(IMAGE, key=3)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(transform))(IMAGE, key=3), before)


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_augmenting_keeps_the_guarantees(backend):
    files = [encoded(picture(30, 24, seed=n), ["JPEG", "PNG"][n % 2]) for n in range(8)]
    transform = Decode(12, crop="random", resize=(12, 20), rotate90=True, interpolation="random", augment=EVERYTHING)
    check(fl.from_sequence(files).shuffle().map(transform), backend=backend)


@pytest.mark.parametrize(
    ("operation", "options"),
    [
        (ColorJitter, {"brightness": -0.1}),
        (ColorJitter, {"contrast": (1.2, 0.8)}),
        (ColorJitter, {"saturation": (-1, 1)}),
        (ColorJitter, {"saturation": "much"}),
        (ColorJitter, {"hue": 0.6}),
        (ColorJitter, {"hue": float("nan")}),
        (Grayscale, {"p": 1.1}),
        (Grayscale, {"p": (0, 1)}),
        (Grayscale, {"p": None}),
        (Solarize, {"threshold": 0.5}),
        (Solarize, {"threshold": 300}),
        (GaussianBlur, {"sigma": 0}),
        (GaussianBlur, {"kernel": 8}),
        (GaussianBlur, {"kernel": 0}),
        (GaussianBlur, {"kernel": (3, 3)}),
        (Affine, {"degrees": -5}),
        (Affine, {"translate": 10}),
        (Affine, {"translate": (0.1, 0.1, 0.1)}),
        (Affine, {"scale": 1.5}),
        (Affine, {"scale": (0, 1)}),
        (Affine, {"shear": 90}),
        (Affine, {"shear": (1, 2, 3)}),
        (Affine, {"fill": 0.5}),
        (Affine, {"fill": (1, 2)}),
        (RandAugment, {"ops": -1}),
        (RandAugment, {"magnitude": 15}),
        (RandAugment, {"std": -1}),
        (RandAugment, {"increasing": "yes"}),
        (RandAugment, {"fill": 256}),
        (TrivialAugment, {"p": -1}),
        (Erase, {"scale": (0.5, 2)}),
        (Erase, {"ratio": (0, 1)}),
        (Erase, {"value": "pixel"}),
        (Erase, {"value": ()}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_bad_argument_of_an_operation_is_named_at_once(operation, options):
    with pytest.raises(fl.ConfigError, match=f"^{next(iter(options))}="):
        operation(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"augment": [Grayscale]}, r"pass Grayscale\(\)"),
        ({"augment": [ImageOps.invert]}, "later map"),
        ({"augment": "rand-m9"}, "RandAugment"),
        ({"augment": [fl.image.Mixup(10)]}, "map_batch"),
        ({"augment": [Erase(), Grayscale()]}, "put it after Grayscale"),
        ({"augment": [Erase(value=(1, 2))]}, "2 values for 3 channel"),
        ({"augment": [Erase(value=0.5)]}, "whole level"),
        ({"augment": [Affine(fill=(1, 2, 3))], "mode": "L"}, "give one level"),
    ],
)
def test_a_list_that_cannot_work_is_explained_at_once(options, message):
    with pytest.raises(fl.ConfigError, match=message):
        Decode(8, **options)
