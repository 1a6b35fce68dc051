"""Windows, padding, resizing by the shorter side, quarter turns, filters and `Fit`."""

import collections
import io
import math
import zlib

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.image import Decode, Fit
from tests.image.jpegs import decode, encoded, exif, picture
from tests.image.references import area_resize, assert_share, coordinates, distance, hwc, results, stored
from tests.support import check, loader

IMAGE = picture(50, 34)
BILINEAR = Image.Resampling.BILINEAR


def assert_equally_often(values, expected):
    counts = collections.Counter(values)
    assert sorted(counts) == sorted(expected)
    for count in counts.values():
        assert_share(count, len(values), 1 / len(counts))


@pytest.mark.parametrize(
    ("options", "checksum"),
    [
        ({"size": 16, "crop": "random_resized"}, 104095199),
        ({"size": (9, 20), "crop": "random_resized", "flip": True, "scale": (0.5, 1), "ratio": (0.5, 2)}, 2065887899),
        ({"size": 16, "crop": "random_resized", "flip": True, "views": 3}, 140392719),
        ({"size": 16, "crop": "center"}, 1549612204),
        ({"size": (9, 20), "crop": "center", "crop_fraction": 0.95, "flip": True}, 690815224),
        ({"size": (20, 9), "crop": "center", "views": 3}, 3616272770),
        ({"size": (9, 20), "flip": True}, 2727879552),
    ],
    ids=str,
)
def test_released_pipelines_draw_the_same_crops(options, checksum):
    # Each checksum is of the coordinates of the pixels that are picked, so no library has a say in it.
    keys = np.array([0, 1, 2, 3, 2**32, 2**63, 2**64 - 1, *range(100, 133)], np.uint64)
    transform, found = Decode(interpolation="nearest", **options), 0
    for size in [(200, 150), (37, 101), (64, 64), (250, 7)]:
        found = zlib.crc32(
            transform.apply([coordinates(*size) * np.uint8([1, 1, 0])] * len(keys), keys).tobytes(), found
        )
    assert found == checksum


def test_a_random_window_is_not_rescaled_and_lies_anywhere():
    pixels = coordinates(9, 7)
    rows = results(pixels, 600, (5, 6), crop="random")
    corners = [tuple(row[0, 0, :2].tolist()) for row in rows]
    for row, (left, top) in zip(rows, corners, strict=True):
        assert np.array_equal(row, pixels[top : top + 5, left : left + 6])
    assert_equally_often(corners, [(left, top) for left in range(4) for top in range(3)])


def test_a_window_that_is_too_large_holds_the_picture_anywhere_in_the_fill():
    pixels, places = coordinates(4, 7), []
    for row in results(pixels, 400, (5, 6), crop="random", fill=(1, 2, 3)):
        left = int((row[0, :, 2] == 255).argmax())
        top = int(row[0, left, 1])
        expected = np.full((5, 6, 3), (1, 2, 3))
        expected[:, left : left + 4] = pixels[top : top + 5]
        assert np.array_equal(row, expected)
        places.append((left, top))
    assert_equally_often(places, [(left, top) for left in range(3) for top in range(3)])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP"])
def test_an_image_smaller_than_its_window_is_named_with_the_remedies(format):
    samples = [{"bytes": encoded(picture(side, 30), format), "path": f"{side}.img"} for side in (30, 30, 12, 30)]
    with pytest.raises(fl.SampleError, match=r"12\.img.*12 x 30.*resize=.*fill=") as caught:
        list(loader(fl.from_sequence(samples).map(Decode(20, crop="random")), 4))
    assert caught.value.id == 2


@pytest.mark.parametrize(
    ("size", "inner", "corner"),
    [
        ((25, 25), (25, 17), (0, 4)),
        ((17, 45), (25, 17), (10, 0)),
        ((100, 100), (100, 68), (0, 16)),
        ((1, 1), (1, 1), (0, 0)),
    ],
)
@pytest.mark.parametrize("fill", [None, 114, (10, 20, 30)])
def test_padding_centres_the_whole_picture(size, inner, corner, fill):
    expected = Image.new("RGB", size[::-1], fill if isinstance(fill, tuple) else (fill or 0,) * 3)
    expected.paste(IMAGE.resize(inner, BILINEAR), corner)
    assert distance(decode(IMAGE, size, crop="pad", fill=fill), expected) < 0.4


def test_padding_is_a_level_that_is_normalised_and_keeps_a_pixel_of_a_thin_picture():
    ours = decode(np.full((1, 200), 255, np.uint8), 5, crop="pad", fill=51, mode="L", normalize=(0.5, 0.5))
    np.testing.assert_allclose(ours[..., 0], np.repeat([[-0.6], [-0.6], [1], [-0.6], [-0.6]], 5, 1), atol=1e-6)


@pytest.mark.parametrize(("shape", "resized"), [((50, 34), (33, 23)), ((34, 50), (23, 33)), ((9, 9), (23, 23))])
def test_resize_sets_the_shorter_side_and_rounds_the_longer_down(shape, resized):
    image = picture(*shape)
    expected = hwc(image.resize(resized, BILINEAR))
    assert distance(decode(image, resize=23), expected) < 0.4
    left, top = (round((side - 20) / 2) for side in resized)
    assert distance(decode(image, 20, crop="center", resize=23), expected[top : top + 20, left : left + 20]) < 0.4


def test_a_random_window_is_cut_from_the_resized_picture():
    windows = np.lib.stride_tricks.sliding_window_view(decode(IMAGE, resize=17), (15, 15, 3)).reshape(-1, 15, 15, 3)
    distances = np.abs(results(IMAGE, 300, 15, crop="random", resize=17)[:, None].astype(np.int16) - windows).mean(
        axis=(2, 3, 4)
    )
    assert distances.min(axis=1).max() < 0.4
    assert set(distances.argmin(axis=1).tolist()) == set(range(3 * 11))


def test_a_range_for_resize_draws_each_side_equally_often():
    shapes = [row.shape for row in results(coordinates(20, 10), 500, resize=(5, 9))]
    assert_equally_often(shapes, [(side, 2 * side, 3) for side in range(5, 10)])


def test_a_centre_crop_pads_a_picture_that_was_resized_below_it():
    ours = decode(np.full((8, 16), 255, np.uint8), (8, 6), crop="center", resize=4, fill=7, mode="L")
    assert ours[..., 0].tolist() == [[level] * 6 for level in (7, 7, 255, 255, 255, 255, 7, 7)]


@pytest.mark.parametrize(
    "options",
    [{}, {"size": (12, 20)}, {"size": (12, 20), "crop": "center"}, {"size": (12, 20), "crop": "pad"}, {"resize": 9}],
    ids=str,
)
def test_the_four_quarter_turns_are_equally_likely_and_keep_the_size(options):
    turned = options | {"size": (20, 12)} if "size" in options else options
    candidates = [np.rot90(decode(IMAGE, **(turned if turns % 2 else options)), turns).tobytes() for turns in range(4)]
    rows = results(hwc(IMAGE), 300, rotate90=True, **options)
    assert_equally_often([row.tobytes() for row in rows], candidates)
    assert "size" not in options or rows.shape == (300, 12, 20, 3)


def test_turns_and_flips_give_all_eight_symmetries_of_a_window():
    rows = results(coordinates(9, 8), 400, (3, 5), crop="random", flip=True, rotate90=True)[..., :2].astype(int)
    steps = [(*(row[0, 1] - row[0, 0]).tolist(), *(row[1, 0] - row[0, 0]).tolist()) for row in rows]
    signs = [(a, b) for a in (1, -1) for b in (1, -1)]
    assert_equally_often(steps, [(a, 0, 0, b) for a, b in signs] + [(0, a, b, 0) for a, b in signs])


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("size", [(34, 50), (17, 25), (13, 33), (1, 1), (2, 3), (50, 77), (9, 120)])
def test_lanczos_is_pillows_and_area_is_the_mean_of_what_a_pixel_covers(size, mode):
    image = IMAGE.convert(mode)
    lanczos = image.resize(size[::-1], Image.Resampling.LANCZOS)
    assert distance(decode(image, size, interpolation="lanczos", mode=mode), lanczos) < 0.4
    np.testing.assert_allclose(decode(image, size, interpolation="area", mode=mode), area_resize(image, *size), atol=1)


def test_a_random_filter_is_bilinear_or_bicubic_equally_often():
    candidates = [decode(IMAGE, 9, interpolation=name).tobytes() for name in ("bilinear", "bicubic")]
    assert_equally_often([row.tobytes() for row in results(hwc(IMAGE), 300, 9, interpolation="random")], candidates)


@pytest.mark.parametrize(
    ("fit", "shape", "expected"),
    [
        ({}, (34, 50), (34, 50)),
        ({"multiple_of": 14}, (34, 50), (28, 56)),
        ({"multiple_of": 4, "max_pixels": 400}, (34, 50), (16, 24)),
        ({"multiple_of": 4, "min_pixels": 6000}, (34, 50), (64, 96)),
        ({"multiple_of": 10, "min_pixels": 500, "max_pixels": 500}, (30, 30), (20, 20)),
        ({"multiple_of": 4, "max_pixels": 64}, (1, 200), (4, 16)),
    ],
    ids=str,
)
def test_fit_resizes_the_whole_picture_to_multiples_within_its_bounds(fit, shape, expected):
    image = picture(*shape[::-1])
    assert distance(decode(image, Fit(**fit)), image.resize(expected[::-1], BILINEAR)) < 0.4


@pytest.mark.parametrize("min_pixels", [None, 56 * 56])
def test_fit_keeps_the_length_of_a_picture_that_is_thinner_than_half_a_multiple(min_pixels):
    transform = Decode(Fit(min_pixels=min_pixels, multiple_of=28), mode="L")
    assert [transform(np.zeros((height, 1400), np.uint8)).shape for height in (15, 13)] == [(1, 28, 1400)] * 2


def test_fit_keeps_any_shape_within_its_bounds():
    rng = np.random.default_rng(0)
    transform = Decode(Fit(min_pixels=256, max_pixels=2048, multiple_of=4), mode="L")
    for shape in (2 ** rng.uniform(0, 8, (200, 2))).astype(int).tolist():
        _, height, width = transform(np.zeros(shape, np.uint8)).shape
        assert (height % 4, width % 4) == (0, 0)
        assert 256 <= height * width <= 2048, shape
        if min(height, width) >= 16:
            assert abs(math.log(height / width * shape[1] / shape[0])) < 0.3


NEW_VIEWS = [
    {"size": (12, 20), "crop": "random", "flip": True},
    {"size": (40, 60), "crop": "random", "fill": (9, 8, 7), "flip": True, "rotate90": True},
    {"size": (12, 20), "crop": "random", "resize": (20, 60), "interpolation": "lanczos"},
    {"size": (30, 21), "crop": "pad", "flip": True, "rotate90": True, "interpolation": "area"},
    {"size": 16, "crop": "center", "resize": 19, "views": 3, "interpolation": "random"},
    {"resize": (10, 40), "rotate90": True},
    {"size": Fit(max_pixels=600, multiple_of=4), "flip": True},
]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_a_file_of_any_orientation_gives_the_views_of_its_upright_pixels(format, orientation, own_decoder):
    file = encoded(stored(IMAGE, orientation), format, exif=exif(orientation))
    upright = decode(file)
    assert distance(upright, IMAGE) <= (12 if format == "JPEG" else 0)
    for options in NEW_VIEWS:
        for ours, expected in zip(results(file, 4, **options), results(upright, 4, **options), strict=True):
            assert ours.shape == expected.shape
            assert np.abs(ours.astype(int) - expected).mean() < 0.4, options


@pytest.mark.parametrize("options", NEW_VIEWS)
def test_each_jpeg_decoder_gives_the_views_of_pillows_pixels(options, jpeg_path):
    file = encoded(picture(130, 90), quality=90)
    pixels = hwc(Image.open(io.BytesIO(file)))
    for ours, expected in zip(results(file, 6, **options), results(pixels, 6, **options), strict=True):
        np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_a_draft_shows_the_same_views(orientation):
    y, x = np.mgrid[:333, :501]
    file = encoded(
        Image.fromarray(np.dstack([x / 2, y / 2, (x + y) / 4]).astype(np.uint8)), quality=95, exif=exif(orientation)
    )
    for options in NEW_VIEWS:
        for draft, exact in zip(results(file, 3, draft=True, **options), results(file, 3, **options), strict=True):
            assert draft.shape == exact.shape
            rescaled = options.get("crop") != "random" or "resize" in options
            assert np.abs(draft.astype(int) - exact).mean() <= rescaled, options


def test_pictures_of_their_own_shapes_keep_the_guarantees():
    files = [encoded(picture(20 + 5 * n, 40 - 3 * n)) for n in range(8)]
    check(fl.from_sequence(files).shuffle().map(Decode(Fit(max_pixels=400, multiple_of=4), rotate90=True)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": "random"}, "needs a size"),
        ({"size": Fit(), "crop": "pad"}, "size"),
        ({"size": 8, "resize": 10}, 'crop="center"'),
        ({"size": 8, "crop": "random_resized", "resize": 10}, "resize=10"),
        ({"size": Fit(), "resize": 10}, "resize=10"),
        ({"size": 8, "crop": "center", "resize": (6, 10)}, "fill="),
        ({"resize": (10, 6)}, "resize="),
        ({"resize": 0}, "resize="),
        ({"resize": 1.5}, "resize="),
        ({"size": 8, "crop": "pad", "fill": -1}, "fill="),
        ({"size": 8, "crop": "pad", "fill": "white"}, "fill="),
        ({"size": 8, "crop": "pad", "fill": (1, 2, 3), "mode": "L"}, "one level"),
        ({"rotate90": 0.5}, "rotate90="),
        ({"rotate90": True, "views": 2}, "give a size"),
        ({"resize": (5, 9), "views": 2}, "give a size"),
    ],
)
def test_a_geometry_that_cannot_work_is_explained_at_once(options, message):
    with pytest.raises(fl.ConfigError, match=message):
        Decode(**options)


@pytest.mark.parametrize(
    "options",
    [
        {"min_pixels": 0},
        {"multiple_of": 2.5},
        {"min_pixels": 9, "max_pixels": 8},
        {"multiple_of": 28, "max_pixels": 512},
    ],
    ids=str,
)
def test_bounds_that_no_size_meets_are_named_at_once(options):
    with pytest.raises(fl.ConfigError, match=list(options)[-1]):
        Fit(**options)
