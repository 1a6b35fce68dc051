import numpy as np
import pytest

import feedline as fl
from feedline.image import ColorJitter, Crops, Decode, Fit, GaussianBlur, Solarize
from tests.image.jpegs import decode, encoded, exif, picture
from tests.image.references import apply
from tests.support import check, loader

IMAGE = picture(150, 110)
PHOTO = encoded(IMAGE, quality=90)
LARGE = Decode(16, crop="random_resized", scale=(0.4, 1), flip=True, views=2, augment=[GaussianBlur(p=0.5)])
SMALL = Decode(
    8, crop="random_resized", scale=(0.05, 0.2), views=3, normalize="imagenet", augment=[ColorJitter(hue=0.1)]
)


@pytest.mark.parametrize(
    "file", [PHOTO, encoded(IMAGE, exif=exif(6)), encoded(IMAGE, "PNG"), IMAGE], ids=["JPEG", "turned", "PNG", "Pillow"]
)
def test_each_name_gets_what_its_decode_gives_alone(file, jpeg_path):
    decodes = {
        "middle": Decode(12, crop="center", resize=60, dtype="float16"),
        "whole": Decode(layout="HWC"),
        "padded": Decode((9, 30), crop="pad", interpolation="lanczos", augment=[Solarize()]),
        "fitted": Decode(Fit(max_pixels=300), layout="PIL"),
    }
    crops = Crops(**decodes)(file)
    assert list(crops) == list(decodes)
    for name, alone in decodes.items():
        assert type(crops[name]) is type(alone(file))
        np.testing.assert_array_equal(crops[name], alone(file), strict=True)


@pytest.mark.parametrize("seek_index", [False, True])
def test_crops_far_apart_in_a_jpeg_equal_those_of_its_pixels(seek_index, jpeg_path):
    crops = Crops(a=Decode(9, crop="random", seek_index=seek_index), b=Decode((5, 20), crop="random", views=2))
    expected = apply(crops, decode(PHOTO), 20)
    for _ in range(2):
        for ours, theirs in zip(apply(crops, PHOTO, 20), expected, strict=True):
            np.testing.assert_equal(ours, theirs)


def test_each_name_has_its_own_draws_whatever_the_other_names_are():
    both = Crops(first=LARGE, second=LARGE)(PHOTO, key=3)
    assert len({view.tobytes() for views in both.values() for view in views}) == 4
    np.testing.assert_array_equal(Crops(second=LARGE, other=SMALL)(PHOTO, key=3)["second"], both["second"])


def test_a_decode_that_has_been_used_is_not_changed_by_joining_crops():
    used = Decode(8, crop="random_resized")
    before = used(PHOTO)
    crops = Crops(a=used, b=used)(PHOTO)
    assert not np.array_equal(crops["a"], crops["b"])
    np.testing.assert_array_equal(used(PHOTO), before)


def test_a_draft_for_one_name_leaves_another_exact():
    file = encoded(picture(400, 300), quality=90)
    crops = Crops(rough=Decode(16, draft=True), exact=Decode(16))(file)
    np.testing.assert_array_equal(crops["exact"], Decode(16)(file))


def test_crops_are_random_if_any_decode_is():
    assert Crops(a=Decode(8), b=LARGE).random
    assert not Crops(a=Decode(8), b=Decode(4, crop="center")).random


def test_a_list_of_images_gives_a_list_for_each_name():
    crops = Crops(large=LARGE, small=SMALL)([PHOTO, IMAGE])
    assert {name: np.shape(rows) for name, rows in crops.items()} == {
        "large": (2, 2, 3, 16, 16),
        "small": (2, 3, 3, 8, 8),
    }


def test_a_batch_has_an_array_for_each_name_and_keeps_the_guarantees():
    samples = [{"image": encoded(picture(40, 30, seed=n)), "label": n} for n in range(8)]
    data = fl.from_sequence(samples).shuffle().map(Crops(large=LARGE, small=SMALL), field="image")
    batch = next(iter(loader(data, 4)))["image"]
    assert (batch["large"].shape, batch["large"].dtype) == ((4, 2, 3, 16, 16), np.uint8)
    assert (batch["small"].shape, batch["small"].dtype) == ((4, 3, 3, 8, 8), np.float32)
    check(data)


def test_a_bad_image_is_named():
    data = fl.from_sequence([PHOTO, PHOTO[:900], PHOTO]).map(Crops(large=LARGE, small=SMALL))
    with pytest.raises(fl.SampleError, match="truncated") as caught:
        list(loader(data, 3))
    assert caught.value.id == 1


def test_the_lowest_max_pixels_holds():
    with pytest.raises(fl.SampleError, match="max_pixels=100"):
        Crops(a=Decode(8), b=Decode(8, max_pixels=100))(PHOTO)


@pytest.mark.parametrize(
    ("decodes", "message"),
    [
        ({}, "a Decode for each name"),
        ({"large": 224}, "a Decode for each name"),
        ({"a": Decode(8), "b": Decode(8, mode="L")}, r"one mode.*Grayscale\(\)"),
        ({"a": Decode(8), "b": Decode(8, orient=False)}, "orient"),
        ({"a": Decode(8, seek_index=True), "b": Decode(8, seek_index=False)}, "seek_index"),
    ],
)
def test_decodes_that_cannot_share_an_image_are_explained_at_once(decodes, message):
    with pytest.raises(fl.ConfigError, match=message):
        Crops(**decodes)
