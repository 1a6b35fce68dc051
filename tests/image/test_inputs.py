"""Arrays, tensors, Pillow images and lists as input, and calls on one sample."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.image import ColorJitter, Decode
from tests.image.jpegs import decode, encoded, exif, picture
from tests.image.references import apply, hwc, stored
from tests.support import check, loader

IMAGE = picture(21, 14)
PIXELS = hwc(IMAGE)
FILE = encoded(IMAGE, "PNG")
TRAIN = Decode(8, crop="random_resized", flip=True, augment=[ColorJitter(brightness=0.4)])
FORMS = {
    "HWC": PIXELS,
    "CHW": PIXELS.transpose(2, 0, 1).copy(),
    "column-major": np.asfortranarray(PIXELS),
    "strided": PIXELS.repeat(2, axis=1)[:, ::2],
    "reversed": PIXELS[::-1, :, ::-1].copy()[::-1, :, ::-1],
    "opaque RGBA": hwc(IMAGE.convert("RGBA")),
    "Pillow": IMAGE,
    "Pillow RGBA": IMAGE.convert("RGBA"),
}


@pytest.mark.parametrize("form", FORMS)
def test_decoded_pixels_give_what_their_file_gives(form):
    np.testing.assert_array_equal(apply(TRAIN, FORMS[form], 4), apply(TRAIN, FILE, 4))
    np.testing.assert_array_equal(decode(FORMS[form], mode="L"), hwc(IMAGE.convert("L")))


def test_tensors_are_taken_with_channels_first_or_last():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(PIXELS)
    for sample in (tensor, tensor.permute(2, 0, 1)):
        np.testing.assert_array_equal(TRAIN(sample), TRAIN(FILE))
    with pytest.raises(fl.SampleError, match="convert it to uint8"):
        TRAIN(tensor.float())


def test_a_tensor_of_a_files_bytes_is_taken_as_an_array_of_them_is():
    torch = pytest.importorskip("torch")
    np.testing.assert_array_equal(TRAIN(torch.frombuffer(bytearray(FILE), dtype=torch.uint8)), TRAIN(FILE))


@pytest.mark.parametrize("shape", [(14, 21), (14, 21, 1), (1, 14, 21)])
def test_a_grey_array_fills_all_three_channels(shape):
    grey = IMAGE.convert("L")
    np.testing.assert_array_equal(decode(np.reshape(grey, shape)), grey.convert("RGB"))


@pytest.mark.parametrize("mode", ["1", "L", "P", "CMYK", "YCbCr", "HSV"])
def test_a_pillow_image_of_any_mode_is_converted_as_by_pillow(mode):
    np.testing.assert_array_equal(decode(IMAGE.convert(mode)), IMAGE.convert(mode).convert("RGB"))


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", [3, 6])
def test_an_opened_image_is_turned_upright_once_however_often_it_is_used(format, orientation):
    image = Image.open(io.BytesIO(encoded(stored(IMAGE, orientation), format, exif=exif(orientation))))
    for _ in range(2):
        np.testing.assert_array_equal(decode(image), PIXELS)


def test_the_input_is_neither_changed_nor_shared():
    pixels = PIXELS.copy()
    assert not np.shares_memory(decode(pixels), pixels)
    decode(pixels, augment=[fl.image.Solarize(), fl.image.Erase(p=1)])
    np.testing.assert_array_equal(pixels, PIXELS)


def test_an_array_with_transparency_gets_a_warning():
    with pytest.warns(UserWarning, match="alpha|transparen"):
        np.testing.assert_array_equal(decode(np.dstack([PIXELS, PIXELS[..., 0]])), PIXELS)


def test_one_batch_may_mix_all_forms():
    samples = [FILE, *FORMS.values(), {"bytes": FILE, "path": None}]
    rows = TRAIN.apply(samples, np.arange(len(samples), dtype=np.uint64))
    np.testing.assert_array_equal(rows, apply(TRAIN, FILE, len(samples)))


@pytest.mark.parametrize(
    "images",
    [[FILE, PIXELS, IMAGE], (FILE,) * 3, np.stack([PIXELS] * 3), np.array([FILE] * 3, object)],
    ids=["list", "tuple", "stack", "objects"],
)
def test_a_list_of_images_gives_a_list_with_draws_for_each(images):
    rows = TRAIN(images, key=4)
    assert isinstance(rows, list)
    assert len({row.tobytes() for row in rows}) == 3
    np.testing.assert_array_equal(rows[:2], TRAIN([FILE, FILE], key=4))


def test_lists_may_be_empty_or_lie_beside_single_images():
    none, single, two = TRAIN.apply([[], FILE, [FILE, FILE]], np.arange(3, dtype=np.uint64))
    assert none == []
    np.testing.assert_array_equal(single, TRAIN(FILE, key=1))
    np.testing.assert_array_equal(two, TRAIN([FILE, FILE], key=2))
    assert [image.size for image in Decode(layout="PIL")([FILE, picture(3, 5)])] == [(21, 14), (3, 5)]


def test_a_bad_image_in_a_list_is_named_by_its_sample_and_place():
    data = fl.from_sequence([{"images": [FILE]}, {"images": [FILE, FILE, FILE[:50]]}]).map(TRAIN, field="images")
    with pytest.raises(fl.SampleError, match="image 2 of the list") as caught:
        list(loader(data, 2))
    assert caught.value.id == 1


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (PIXELS / 255, "float64; convert it to uint8"),
        (PIXELS.astype(np.int64), "int64; convert it to uint8"),
        (np.zeros((8, 8, 2), np.uint8), r"\(8, 8, 2\).*1, 3 or 4 channels"),
        (np.zeros((0, 8, 3), np.uint8), r"\(0, 8, 3\)"),
        (np.zeros((2, 2, 8, 8, 3), np.uint8), "shape"),
        (Image.new("RGB", (0, 4)), "no pixels"),
        (np.zeros((40, 40), np.uint8), "max_pixels"),
        (Image.new("L", (40, 40)), "max_pixels"),
        ((PIXELS, 3), "field=0"),
        ([FILE, None], "image 1 of the list.*missing"),
    ],
)
def test_pixels_that_are_no_image_say_what_to_do(sample, message):
    with pytest.raises(fl.SampleError, match=message):
        decode(sample, 8, max_pixels=1000)


def test_a_call_draws_from_its_key_alone():
    rows = apply(TRAIN, FILE, 3)
    np.testing.assert_array_equal([TRAIN(FILE), TRAIN(FILE, key=np.int64(1)), TRAIN(FILE, 2)], rows)
    np.testing.assert_array_equal(TRAIN(FILE, key=-1), TRAIN(FILE, key=2**64 - 1))


@pytest.mark.parametrize("key", [0.5, None, True, "a", np.random.default_rng(0)], ids=lambda key: type(key).__name__)
def test_a_key_that_is_no_whole_number_says_how_to_draw_one(key):
    with pytest.raises(fl.ConfigError, match=r"rng\.integers"):
        TRAIN(FILE, key=key)


def test_calls_inside_a_users_function_and_lists_keep_the_guarantees():
    data = fl.from_sequence([{"one": PIXELS + n, "many": [FILE] * (n % 3)} for n in range(8)]).shuffle()
    check(
        data.random_map(lambda image, rng: TRAIN(image, key=rng.integers(2**63)), field="one").map(TRAIN, field="many")
    )


def test_a_dataset_of_arrays_is_augmented_row_by_row():
    images = np.stack([hwc(picture(8, 8, seed=seed)) for seed in range(4)])
    data = fl.from_arrays(image=images, label=np.arange(4)).map(
        Decode(8, augment=[fl.image.Solarize(threshold=0)]), field="image"
    )
    (batch,) = loader(data, 4)
    np.testing.assert_array_equal(batch["image"], 255 - images.transpose(0, 3, 1, 2))


def test_threads_may_share_a_pillow_image_that_is_not_loaded_yet():
    file, decode = encoded(picture(600, 400)), Decode(8)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            image = Image.open(io.BytesIO(file))
            assert len({result.tobytes() for result in pool.map(decode, [image] * 4)}) == 1
    assert pickle.loads(pickle.dumps(image)).size == (600, 400)
