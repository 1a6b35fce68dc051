import io
import pickle
import zipfile

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline._native import image as native
from feedline.image._synthetic import write_photos
from tests.image.jpegs import decode, encoded, picture

FILTERS = {
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "nearest": Image.Resampling.NEAREST,
}
PHOTO = encoded(picture(200, 150), quality=90)


def resized(image, height, width, interpolation="bilinear"):
    """Pillow's resize. The order of its two passes is that of Pillow 13, whichever version is installed."""
    down_first = image.height - height > max(0, 2 * (image.width - width))
    between = (image.width, height) if down_first else (width, image.height)
    return image.resize(between, FILTERS[interpolation]).resize((width, height), FILTERS[interpolation])


def assert_close(ours, reference, largest=2):
    difference = np.abs(ours.astype(int) - np.asarray(reference).reshape(ours.shape))
    assert difference.mean() < 0.1
    assert difference.max() <= largest


def coordinates(width, height):
    """A lossless image whose red and green are x and y."""
    x, y = np.meshgrid(np.arange(width), np.arange(height))
    return encoded(Image.fromarray(np.dstack([x, y, x * 0]).astype(np.uint8)), "PPM")


def boxes(width, height, count, **options):
    """The left, top, right and bottom of the crops for keys 0 to count - 1, and whether each is flipped."""
    transform = fl.image.Decode(max(width, height), crop="random_resized", interpolation="nearest", **options)
    rows = transform.apply([coordinates(width, height)] * count, np.arange(count, dtype=np.uint64))
    x, y = rows[:, 0, 0].astype(int), rows[:, 1, :, 0].astype(int)
    return np.stack([x.min(1), y.min(1), x.max(1) + 1, y.max(1) + 1], 1), x[:, 0] > x[:, -1]


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize(
    "size", [(150, 200), (64, 64), (224, 224), (100, 211), (33, 190), (301, 17), (9, 11), (50, 400)]
)
def test_resizing_matches_pillow(size, interpolation, jpeg_path):
    reference = resized(Image.open(io.BytesIO(PHOTO)), *size, interpolation)
    assert_close(decode(PHOTO, size, interpolation=interpolation), reference, 0 if interpolation == "nearest" else 2)


def test_resizing_matches_pillow_between_any_small_sizes():
    rng = np.random.default_rng(0)
    differences = []
    for _ in range(300):
        width, height, new_width, new_height = (int(2 ** rng.uniform(0, 7)) for _ in range(4))
        interpolation, mode = rng.choice(list(FILTERS)), rng.choice(["RGB", "L"])
        image = Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))
        ours = decode(encoded(image, "PPM"), (new_height, new_width), interpolation=interpolation, mode=mode)
        reference = np.asarray(resized(image.convert(mode), new_height, new_width, interpolation)).reshape(ours.shape)
        differences.append(np.abs(ours.astype(int) - reference).ravel())
    assert np.concatenate(differences).max() <= 2
    assert np.concatenate(differences).mean() < 0.03


def test_a_strong_reduction_keeps_flat_colour():
    flat = encoded(Image.new("RGB", (6000, 8), (255, 128, 1)), "PPM")
    for interpolation in FILTERS:
        assert (decode(flat, (2, 3), interpolation=interpolation) == (255, 128, 1)).all()


@pytest.mark.parametrize(("width", "height"), [(200, 150), (97, 203), (50, 50), (20, 31)])
def test_center_crop_resizes_the_short_side_then_takes_the_middle(width, height):
    data = encoded(picture(width, height))
    short = min(width, height)
    new_width, new_height = 64 * width // short, 64 * height // short
    left, top = round((new_width - 56) / 2), round((new_height - 56) / 2)
    reference = resized(Image.open(io.BytesIO(data)), new_height, new_width).crop((left, top, left + 56, top + 56))
    assert_close(decode(data, 56, crop="center"), reference)


def test_center_crop_of_another_shape_keeps_proportions():
    row = decode(coordinates(200, 100), (20, 100), crop="center", crop_fraction=0.5)
    assert (row[0, 0, :2].tolist(), row[-1, -1, :2].tolist()) == ([50, 40], [149, 59])


def test_center_views_are_spread_along_the_longer_side():
    views = decode(coordinates(120, 40), 40, crop="center", crop_fraction=1, views=3)
    assert views[:, 0, 0, 0].tolist() == [0, 40, 80]


def test_a_random_crop_is_pillows_crop_then_resize(jpeg_path):
    image = Image.open(io.BytesIO(PHOTO))
    for key, (box, flipped) in enumerate(zip(*boxes(200, 150, 20, flip=True), strict=True)):
        reference = np.asarray(resized(image.crop(tuple(box)), 96, 96))
        assert_close(
            decode(PHOTO, 96, crop="random_resized", flip=True, key=key), reference[:, :: -1 if flipped else 1]
        )


def test_random_crops_follow_the_random_resized_crop_distribution():
    found, flipped = boxes(64, 48, 3000, flip=True)
    rng = np.random.default_rng(0)
    area, ratio = rng.uniform(0.08, 1, 10**5) * 64 * 48, np.exp(rng.uniform(np.log(3 / 4), np.log(4 / 3), 10**5))
    width, height = np.round(np.sqrt(area * ratio)), np.round(np.sqrt(area / ratio))
    width, height = (side[(width <= 64) & (height <= 48)] for side in (width, height))
    left, top = rng.integers(64 - width + 1), rng.integers(48 - height + 1)
    for ours, expected in zip(found.T, (left, top, left + width, top + height), strict=True):
        assert max(abs((ours <= at).mean() - (expected <= at).mean()) for at in range(65)) < 0.035
    assert 0.46 < flipped.mean() < 0.54


def test_a_crop_that_cannot_fit_falls_back_to_the_middle():
    assert boxes(200, 6, 1, scale=(0.9, 1))[0].tolist() == [[96, 0, 104, 6]]
    assert boxes(6, 200, 1, scale=(0.9, 1))[0].tolist() == [[0, 96, 6, 104]]


def test_the_crops_of_a_key_never_change():
    found, flipped = boxes(200, 150, 3, flip=True)
    assert found.tolist() == [[10, 13, 114, 150], [94, 43, 159, 117], [89, 2, 186, 104]]
    assert flipped.tolist() == [False, True, True]


def test_views_differ_and_the_first_is_the_lone_crop():
    views = decode(PHOTO, 32, crop="random_resized", flip=True, views=4, key=5)
    assert len({view.tobytes() for view in views}) == 4
    assert np.array_equal(views[0], decode(PHOTO, 32, crop="random_resized", flip=True, key=5))


@pytest.mark.parametrize("layout", ["CHW", "HWC"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-6), ("float32", 1e-6), (np.float16, 2e-3)])
def test_normalising_matches_the_formula(layout, dtype, tolerance):
    expected = (decode(PHOTO, (30, 37)) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    ours = decode(PHOTO, (30, 37), normalize="imagenet", dtype=dtype, layout=layout)
    assert ours.dtype == (dtype or np.float32)
    np.testing.assert_allclose(ours.transpose(1, 2, 0) if layout == "CHW" else ours, expected, atol=tolerance)


def test_floats_run_from_0_to_1_and_one_mean_serves_all_channels():
    levels = decode(PHOTO, 20)
    np.testing.assert_allclose(decode(PHOTO, 20, dtype="float32"), levels / 255, atol=1e-6)
    np.testing.assert_allclose(decode(PHOTO, 20, normalize=(0.5, 0.5)), levels / 127.5 - 1, atol=1e-6)


def test_grey_mode_has_one_channel_as_pillow_converts_it(jpeg_path):
    assert np.array_equal(decode(PHOTO, mode="L", layout="CHW")[0], Image.open(io.BytesIO(PHOTO)).convert("L"))


def test_the_pil_layout_gives_images():
    image = decode(PHOTO, (20, 30), layout="PIL")
    assert (image.mode, image.size) == ("RGB", (30, 20))
    assert np.array_equal(image, decode(PHOTO, (20, 30)))
    assert [view.mode for view in decode(PHOTO, 8, layout="PIL", mode="L", views=2)] == ["L", "L"]


def test_without_a_size_each_image_keeps_its_own(jpeg_path):
    files = [PHOTO, encoded(picture(7, 9), "PNG")]
    rows = fl.image.Decode().apply(files, np.zeros(2, np.uint64))
    for row, data in zip(rows, files, strict=True):
        assert np.array_equal(row.transpose(1, 2, 0), Image.open(io.BytesIO(data)))


@pytest.mark.skipif(not native.VECTOR_KERNELS, reason="needs AVX2 or NEON")
def test_the_portable_kernels_give_the_same_bytes(monkeypatch):
    rng = np.random.default_rng(0)
    files = [PHOTO, encoded(picture(90, 70), "PPM"), encoded(picture(90, 70).convert("L"))]
    for key in range(150):
        size = [int(2 ** rng.uniform(0, 8)) for _ in range(2)]
        choices = {"interpolation": list(FILTERS), "layout": ["CHW", "HWC"], "mode": ["RGB", "L"]}
        options = {name: rng.choice(values) for name, values in choices.items()}
        options |= {"crop": "random_resized", "flip": True, "key": key, "normalize": (0.4, 0.3) if key % 2 else None}
        results = []
        for kernels in ("any", ""):
            monkeypatch.setattr(native, "VECTOR_KERNELS", kernels)
            results.append(decode(files[key % 3], size, **options).tobytes())
        assert results[0] == results[1]


def test_any_container_of_the_bytes_will_do(tmp_path):
    (tmp_path / "a.jpg").write_bytes(PHOTO)
    samples = [
        bytearray(PHOTO),
        memoryview(PHOTO),
        np.frombuffer(PHOTO, np.uint8),
        np.frombuffer(PHOTO, np.uint8).repeat(2)[::2],
        {"bytes": PHOTO, "path": None},
        {"bytes": None, "path": str(tmp_path / "a.jpg")},
    ]
    assert (fl.image.Decode(16, layout="HWC").apply(samples, np.zeros(6, np.uint64)) == decode(PHOTO, 16)).all()


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ("a.jpg", "ReadFile"),
        ({"image": PHOTO}, "field="),
        (None, "missing"),
        (np.zeros((4, 4, 3), np.float32), "convert it to uint8"),
        ({"bytes": None, "path": "absent/b.jpg"}, "b.jpg"),
        ({"bytes": b"", "path": "cats/c.jpg"}, "cats/c.jpg: the image is empty"),
    ],
)
def test_a_sample_that_is_no_image_says_what_to_do(sample, message):
    with pytest.raises(fl.SampleError, match=message):
        decode(sample, 8)


def test_no_samples_give_no_rows():
    assert fl.image.Decode(8).apply([], np.zeros(0, np.uint64)).shape == (0, 3, 8, 8)


def test_a_used_transform_pickles():
    transform, keys = fl.image.Decode(16, crop="random_resized"), np.ones(1, np.uint64)
    before = transform.apply([PHOTO], keys)
    assert np.array_equal(pickle.loads(pickle.dumps(transform)).apply([PHOTO], keys), before)


@pytest.mark.parametrize(
    "options",
    [
        {"size": 0},
        {"size": 2.5},
        {"size": (1, 2, 3)},
        {"size": 10**6},
        {"size": None, "crop": "center"},
        {"crop": "corner"},
        {"scale": (1, 0.5)},
        {"scale": 0.5},
        {"scale": (8, 100)},
        {"ratio": (0, 1)},
        {"ratio": (1, float("nan"))},
        {"crop_fraction": 1.5},
        {"flip": 0.5},
        {"views": 0},
        {"interpolation": "hamming"},
        {"mode": "RGBA"},
        {"normalize": "cifar"},
        {"normalize": ((0.5, 0.5), 0.2)},
        {"normalize": (0.5, 0)},
        {"normalize": (123.7, 58.4)},
        {"mode": "L", "normalize": "imagenet"},
        {"dtype": "uint8", "normalize": "imagenet"},
        {"dtype": "int64"},
        {"dtype": "bfloat16"},
        {"layout": "NCHW"},
        {"normalize": "imagenet", "layout": "PIL"},
        {"orient": "yes"},
        {"seek_index": "auto"},
        {"max_pixels": 0},
    ],
    ids=str,
)
def test_a_bad_argument_is_named_at_once(options):
    with pytest.raises(fl.ConfigError, match=list(options)[-1]):
        fl.image.Decode(**{"size": 8} | options)


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_decoding_keeps_the_guarantees(tmp_path, backend):
    write_photos(tmp_path, 10, size=(110, 130))
    transform = fl.image.Decode(16, crop="random_resized", flip=True, views=2)
    data = fl.read_images(tmp_path).shuffle().map(transform, field="image")
    fl.testing.check_loader(lambda **options: fl.Loader(data, global_batch_size=6, backend=backend, **options))


def test_generated_photos_differ_and_depend_on_the_seed_alone(tmp_path):
    first, again = ([p.read_bytes() for p in write_photos(tmp_path / n, 9, classes=3, size=(30, 40))] for n in "ab")
    assert first == again
    assert len(set(first)) == 9
    assert len(fl.read_images(tmp_path / "a").classes) == 3


def test_images_are_decoded_inside_a_zip_archive(tmp_path):
    data = encoded(picture(24, 16))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.jpg", data)
    images = fl.read_images(tmp_path / "a.zip").map(fl.image.Decode(layout="HWC"), field="image")
    assert np.array_equal(images[0]["image"], decode(data))
    assert np.array_equal(decode({"bytes": None, "path": f"{tmp_path}/a.zip/a.jpg"}), decode(data))
