import zlib

import numpy as np
import pytest

import feedline as fl
from feedline.image import Affine, ColorJitter, Decode, Erase, Fit, GaussianBlur, Mixup, RandAugment, Solarize
from feedline.video import Clip
from tests.image.references import apply, coordinates
from tests.support import check, loader
from tests.video.clips import write_video

AUGMENT = [ColorJitter(brightness=0.4, hue=0.1), GaussianBlur(p=0.5), Affine(degrees=20), RandAugment(), Erase(p=0.5)]
RANDOM = [
    {"size": (14, 20), "crop": "random_resized", "flip": True, "augment": AUGMENT},
    {"size": (14, 20), "crop": "random", "resize": (20, 40), "rotate90": True, "interpolation": "random"},
    {"size": (60, 50), "crop": "random", "fill": 9, "normalize": "imagenet", "augment": AUGMENT},
    {"resize": (10, 30), "rotate90": True, "augment": AUGMENT},
    {"size": Fit(max_pixels=500, multiple_of=4), "augment": AUGMENT},
]


def numbered(number):
    pixels = coordinates(64, 48)
    pixels[..., 2] = number
    return pixels


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Lossless, with x, y and the frame's number in its channels."""
    return write_video(tmp_path_factory.mktemp("video") / "a.mov", 12, codec="png", pix_fmt="rgb24", draw=numbered)


@pytest.mark.parametrize(
    ("options", "checksum"),
    [
        ({"size": (24, 32), "flip": True}, 2996597604),
        ({"size": 16, "crop": "random_resized", "flip": True}, 3306733636),
        ({"size": 16, "crop": "center"}, 340863511),
        ({"size": 16, "views": (2, 3)}, 497993000),
    ],
    ids=str,
)
def test_released_pipelines_draw_the_same_clips(video, options, checksum):
    assert zlib.crc32(apply(Clip(2, stride=2, layout="THWC", **options), video, 6).tobytes()) == checksum


@pytest.mark.parametrize("options", RANDOM)
def test_all_frames_of_a_clip_have_one_draw_and_each_sample_its_own(tmp_path, options):
    still = write_video(tmp_path / "still.mov", 3, codec="png", pix_fmt="rgb24", draw=lambda _: numbered(0))
    clips = apply(Clip(3, **options), still, 8)
    for clip in clips:
        np.testing.assert_array_equal(clip, [clip[0]] * 3)
    assert len({clip.tobytes() for clip in clips}) == 8


@pytest.mark.parametrize("options", RANDOM)
def test_layouts_hold_the_same_augmented_pixels(video, options):
    expected = apply(Clip(3, layout="THWC", **options), video, 4)
    for layout, axes in {"TCHW": (0, 3, 1, 2), "CTHW": (3, 0, 1, 2)}.items():
        for clip, other in zip(apply(Clip(3, layout=layout, **options), video, 4), expected, strict=True):
            np.testing.assert_array_equal(clip, other.transpose(axes))


@pytest.mark.parametrize(
    "options",
    [
        {"size": (30, 20), "crop": "pad", "fill": (1, 2, 3), "interpolation": "lanczos"},
        {"size": 16, "crop": "center", "resize": 21, "interpolation": "area", "normalize": "imagenet"},
        {"resize": 15, "augment": [Affine(degrees=(20, 20)), ColorJitter(contrast=(1.5, 1.5)), GaussianBlur(sigma=1)]},
        {"size": Fit(max_pixels=500, multiple_of=4)},
    ],
)
@pytest.mark.parametrize("turned", [False, True])
def test_each_frame_is_what_decode_makes_of_it(tmp_path, options, turned):
    settings = {"matrix": [0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30]} if turned else {}
    path = write_video(tmp_path / "a.mp4", 2, **settings)
    (clip,) = apply(Clip(2, sample="center", **options), path, 1)
    expected = [Decode(**options)(frame) for frame in fl.video.Reader(path)[:]]
    np.testing.assert_allclose(clip, expected, atol=0.02 if "normalize" in options else 2)


def test_augmenting_moves_neither_the_start_nor_the_crop(video):
    options = {"size": 12, "crop": "random_resized", "flip": True}
    inverted = apply(Clip(2, augment=[Solarize(threshold=0)], **options), video, 8)
    np.testing.assert_array_equal(255 - inverted, apply(Clip(2, **options), video, 8))


def test_each_view_of_a_grid_has_one_draw_of_its_own(video):
    (views,) = apply(Clip(2, views=(2, 3), size=12, augment=[Erase(p=1, value=255)], layout="THWC"), video, 1)
    erased = views[..., 2] == 255
    np.testing.assert_array_equal(erased[:, 0], erased[:, 1])
    assert len({box.tobytes() for box in erased}) == 6


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"crop": "pad"},
        {"crop": "random"},
        {"rotate90": True},
        {"augment": [Solarize()]},
        {"augment": [Solarize(threshold=9, p=0.5)]},
    ],
)
def test_a_clip_is_random_exactly_when_its_keys_matter(video, options):
    clip = Clip(1, sample="center", size=8, **options)
    assert clip.random == (len({row.tobytes() for row in apply(clip, video, 8)}) > 1)


def test_a_video_smaller_than_its_window_is_named_with_the_remedies(video):
    with pytest.raises(fl.SampleError, match=rf"sample 0.*{video.name}: .*64 x 48.*resize=.*fill="):
        list(loader(fl.from_sequence([str(video)]).map(Clip(2, size=50, crop="random")), 1))


def test_mixup_swaps_one_box_in_all_frames_of_a_clip(video):
    samples = fl.from_sequence([{"video": str(video), "label": n % 2} for n in range(6)])
    data = samples.map(Clip(3, size=16, crop="random", layout="CTHW"), field="video")
    (plain,), (batch,) = loader(data, 6), loader(data, 6, map_batch=Mixup(2, mixup=0, smoothing=0, image="video"))
    swapped = (batch["video"] != plain["video"]).any(axis=1)
    np.testing.assert_array_equal(swapped[:, 1:], swapped[:, :-1])
    np.testing.assert_allclose(swapped[::2].mean(axis=(1, 2, 3)), batch["label"][::2, 1], atol=1e-6)


def test_augmented_clips_keep_the_guarantees(video):
    check(fl.from_sequence([str(video)] * 7).shuffle().map(Clip(2, augment=AUGMENT, **RANDOM[1])))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"augment": [Solarize]}, r"Solarize\(\)"),
        ({"crop": "pad"}, "needs a size"),
        ({"size": 8, "resize": 10}, "resize=10"),
        ({"interpolation": "hamming"}, "interpolation"),
        ({"rotate90": True, "views": (2, 1)}, "give a size"),
        ({"size": Fit(), "views": (1, 3)}, "needs a size"),
    ],
)
def test_a_geometry_that_cannot_work_is_explained_at_once(options, message):
    with pytest.raises(fl.ConfigError, match=message):
        Clip(2, **options)
