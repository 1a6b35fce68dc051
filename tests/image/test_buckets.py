import itertools
import zlib
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline import image as I
from tests.image.jpegs import encoded, exif, picture
from tests.image.references import apply, assert_uniform, coordinates, distance, stored

SMALL = I.Buckets(area=64**2, step=8, max_ratio=3)


def every_bucket(buckets):
    sides = np.unique(np.geomspace(1, 10_000, 2000).astype(int))
    sizes = [(100, side) for side in sides] + [(side, 100) for side in sides]
    return {tuple(row) for row in buckets.assign(sizes).tolist()}


def covered(image, bucket, resample):
    scale = max(Fraction(bucket[0], image.height), Fraction(bucket[1], image.width))
    return image.resize((int(image.width * scale), int(image.height * scale)), resample)


def test_the_default_buckets_are_the_usual_ones_of_a_megapixel():
    wide = {(1024, 1024), (960, 1088), (896, 1152), (832, 1216), (768, 1280), (768, 1344), (704, 1408), (704, 1472)}
    wide |= {(640, 1536), (640, 1600), (576, 1664), (576, 1728), (576, 1792)}
    wide |= {(512, 1856), (512, 1920), (512, 1984), (512, 2048)}
    assert every_bucket(I.Buckets()) == wide | {shape[::-1] for shape in wide}


@pytest.mark.parametrize(("area", "step", "ratio"), [(64**2, 8, 3), (5000, 7, 2.5), (300**2, 16, 1), (64**2, 64, 4)])
def test_each_picture_gets_the_bucket_that_crops_least(area, step, ratio):
    buckets = I.Buckets(area=area, step=step, max_ratio=ratio)
    shapes = every_bucket(buckets)
    assert all(h * w <= area and h % step == w % step == 0 and max(h, w) <= ratio * min(h, w) for h, w in shapes)
    sizes = [*itertools.product(range(1, 16), repeat=2), (1, 2**31 - 1), (2**31 - 1, 1), (2**31 - 1, 2**31 - 2)]

    def cost(size, shape):
        stretch = Fraction(size[1] * shape[0], size[0] * shape[1])
        return max(stretch, 1 / stretch)

    expected = [list(min(shapes, key=lambda shape: cost(size, shape))) for size in sizes]
    assert buckets.assign(sizes).tolist() == expected


@pytest.mark.parametrize(("orientation", "draft"), [(1, True), (6, True), (7, False)])
def test_decode_picks_the_assigned_bucket_for_every_kind_of_input(jpeg_path, orientation, draft):
    decode = I.Decode(SMALL, crop="random", flip=True, draft=draft)
    for height, width in [(211, 351), (90, 61), (1, 700), (900, 2), (1, 1), (64, 64)]:
        upright = picture(width, height)
        files = [encoded(stored(upright, orientation), kind, exif=exif(orientation)) for kind in ("JPEG", "PNG")]
        files.append(encoded(stored(upright, orientation), "WEBP", exif=exif(orientation), method=0))
        rows = decode.apply([*files, {"bytes": files[0]}, upright, np.asarray(upright)], np.arange(6, dtype=np.uint64))
        assert rows.shape == (6, 3, *SMALL.assign([(height, width)])[0])


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos", "nearest"])
@pytest.mark.parametrize("size", [(300, 170), (41, 97), (400, 60)])
def test_the_result_is_the_centre_of_the_picture_scaled_to_cover(jpeg_path, interpolation, size):
    data = encoded(picture(*size), quality=95)
    ours = I.Decode(SMALL, interpolation=interpolation, layout="HWC")(data)
    height, width = ours.shape[:2]
    whole = covered(I.Decode(layout="PIL")(data), (height, width), Image.Resampling[interpolation.upper()])
    top, left = round((whole.height - height) / 2), round((whole.width - width) / 2)
    assert distance(ours, whole.crop((left, top, left + width, top + height))) < 0.25


def test_random_crops_lie_anywhere_and_geometry_tells_where():
    joint = I.Joint(I.Decode(SMALL, crop="random", flip=True, layout="HWC"), geometry="geometry")
    rows = list(apply(joint, {"image": coordinates(250, 40)}, 300))
    for row in rows:
        (top, left, height, width), flipped = row["geometry"]["crop"], row["geometry"]["flipped"]
        assert row["geometry"]["size"] == (40, 250) and (top, height) == (0, 40)
        ends = row["image"][0, [0, -1], 0].tolist()[:: -1 if flipped else 1]
        assert np.allclose(ends, [left, left + width - 1], atol=1)
    assert_uniform([row["geometry"]["crop"][1] for row in rows], 0, 250 - width, step=1)


def test_pad_fits_the_whole_picture_inside_its_bucket():
    result = I.Decode(SMALL, crop="pad", fill=9, layout="HWC")(np.full((20, 200, 3), 200, np.uint8))
    assert result.shape == (40, 96, 3) and result[:, 0, 0].tolist() == [9] * 15 + [200] * 10 + [9] * 15


def test_augmentation_and_normalising_act_as_on_one_size(jpeg_path):
    data = encoded(picture(200, 120))
    options = {"flip": True, "normalize": "imagenet", "views": 2, "augment": [I.RandAugment(), I.Erase(p=1)]}
    fixed = I.Decode(SMALL.assign([(120, 200)])[0], crop="center", crop_fraction=1, **options)
    np.testing.assert_array_equal(apply(I.Decode(SMALL, **options), data, 6), apply(fixed, data, 6))


def test_masks_boxes_and_larger_partners_follow_the_bucket():
    image = coordinates(200, 50)
    sample = {"image": image, "large": image.repeat(2, 0).repeat(2, 1), "mask": image[..., 0], "box": [[0, 0, 200, 50]]}
    decode = I.Decode(SMALL, crop="random", flip=True, interpolation="nearest", layout="HWC")
    for row in apply(I.Joint(decode, images=["large"], masks=["mask"], boxes="box"), sample, 8):
        assert row["large"].shape == (80, 192, 3) and row["box"].tolist() == [[0, 0, 96, 40]]
        np.testing.assert_array_equal(row["mask"], row["image"][..., 0])
        assert distance(row["large"][::2, ::2], row["image"]) < 1


def test_crops_gives_each_name_its_own_bucket():
    crops = I.Crops(large=I.Decode(I.Buckets(area=128**2, step=16)), small=I.Decode(SMALL), square=I.Decode(8))
    result = crops(encoded(picture(300, 200)))
    assert [result[name].shape[1:] for name in result] == [(96, 160), (48, 80), (8, 8)]


@pytest.mark.parametrize("kind", ["JPEG", "BMP"])
def test_rows_of_one_bucket_are_decoded_into_the_batchs_buffer(monkeypatch, kind):
    addresses = []

    def empty(_, shape, dtype):
        addresses.append((array := np.empty(shape, dtype)).ctypes.data)
        return array

    monkeypatch.setattr("feedline.workers._context.Context.empty", empty)
    files = [encoded(picture(*size), kind) for size in [(300, 200), (151, 100), (90, 61)]]
    with fl.Loader(fl.from_sequence(files).map(I.Decode(SMALL)), 3, workers=0) as loader:
        [batch] = loader
    assert addresses == [batch.ctypes.data]


@pytest.mark.parametrize("kinds", list(itertools.product(["JPEG", "BMP"], repeat=2)))
def test_rows_of_several_buckets_are_whole_and_their_batch_points_to_group_by(kinds):
    files = [encoded(picture(*size), kinds[row % 2]) for row, size in enumerate([(90, 60), (91, 60), (60, 90)] * 2)]
    data = fl.from_sequence(files).map(decode := I.Decode(SMALL))
    with fl.Loader(data, 6, workers=0, collate=list) as loader:
        [rows] = loader
    assert all(np.array_equal(row, decode(file)) for row, file in zip(rows, files, strict=True))
    with fl.Loader(data, 6, workers=0) as loader, pytest.raises(fl.SampleError, match=r"sample 2 .*group_by="):
        next(iter(loader))


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["thread", "process"])
def test_large_batches_that_workers_share_are_whole_though_their_shapes_change(backend):
    buckets, shapes = I.Buckets(), [(60, 90), (90, 60), (70, 70)] * 16
    files = [encoded(picture(width, height, seed=seed)) for seed, (height, width) in enumerate(shapes)]
    data = fl.from_sequence(files).shuffle().map(I.Decode(buckets, crop="random", dtype="float32"))

    def checksums(**options):
        with fl.Loader(data, 8, group_by=buckets.assign(shapes), **options) as loader:
            return [(batch.shape, zlib.crc32(batch)) for batch in loader]

    assert checksums(backend=backend, workers=8) == checksums(workers=0)


def test_unreadable_pictures_are_shared_among_the_buckets_of_the_others():
    chosen = SMALL.assign([[0, 0]] * 4 + [[60, 90]] * 30 + [[90, 60]] * 10 + [[50, 50]])
    assert sorted(chosen[:4].tolist()) == [[48, 80]] * 3 + [[80, 48]]
    assert SMALL.assign([[0, 0]]).tolist() == [[64, 64]] and SMALL.assign([]).shape == (0, 2)


def test_fit_tells_its_sizes_ahead_too():
    fit, sizes = I.Fit(min_pixels=56**2, max_pixels=112**2, multiple_of=28), [(10, 13), (70, 98), (480, 640), (3, 900)]
    decoded = [list(I.Decode(fit)(np.zeros((*size, 3), np.uint8)).shape[1:]) for size in sizes]
    assert fit.assign([*sizes, (0, 0)]).tolist() == [*decoded, [0, 0]]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: I.Decode(SMALL, rotate90=True), "out of its bucket"),
        (lambda: I.Decode(SMALL, crop="random_resized"), 'leave out crop="random_resized"'),
        (lambda: I.Decode(SMALL, resize=80), "leave out resize=80"),
        (lambda: I.Decode(SMALL, crop_fraction=0.5), "leave out crop_fraction"),
        (lambda: I.Buckets(area=1024), r"area=1024\*\*2"),
        (lambda: I.Buckets(step=0), "step"),
        (lambda: I.Buckets(max_ratio=0.5), "max_ratio"),
        (lambda: SMALL.assign([3, 4]), r"shape \(2,\)"),
        (lambda: SMALL.assign([[3, 4], [5]]), "height and width"),
        (lambda: SMALL.assign([[3, 4], [0, 5]]), r"row 1 is \[0, 5\]"),
        (lambda: SMALL.assign([[3, np.nan]]), "row 0"),
    ],
)
def test_what_makes_no_sense_is_refused(make, words):
    with pytest.raises(fl.ConfigError, match=words):
        make()
