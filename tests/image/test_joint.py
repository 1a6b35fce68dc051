"""One geometry for an image, its partners, masks, boxes and points."""

import zlib

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.image import (
    Affine,
    ColorJitter,
    Decode,
    Erase,
    Fit,
    GaussianBlur,
    Joint,
    RandAugment,
    Solarize,
    TrivialAugment,
)
from tests.image import pngs
from tests.image.jpegs import encoded, exif, picture
from tests.image.references import affine_map, apply, coordinates, fixed_affine, hwc, stored

WIDTH, HEIGHT = 48, 36
PIXELS = coordinates(WIDTH, HEIGHT)
IDS = np.arange(1, WIDTH * HEIGHT + 1, dtype=np.int32).reshape(HEIGHT, WIDTH)
WARP = Affine(degrees=180, translate=0.15, scale=(0.8, 1.3), shear=(-15, 15, -15, 15))
VIEWS = {
    "whole": {},
    "stretched": {"size": (50, 31)},
    "centre": {"size": (30, 40), "crop": "center"},
    "random_resized": {"size": (40, 33), "crop": "random_resized", "scale": (0.3, 1)},
    "window": {"size": (24, 30), "crop": "random"},
    "padded window": {"size": (44, 40), "crop": "random", "fill": 0},
    "resized window": {"size": 36, "crop": "random", "resize": (28, 60), "fill": 0},
    "pad": {"size": (60, 41), "crop": "pad"},
    "short side": {"resize": (30, 50)},
    "fit": {"size": Fit(multiple_of=14)},
}


def decoder(size=None, **options):
    return Decode(size, **{"layout": "HWC", "interpolation": "nearest"} | options)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("view", VIEWS)
def test_a_marked_point_stays_on_its_mark_inside_its_box_and_on_its_mask(view, orientation):
    rng, seen = np.random.default_rng(orientation), 0
    for key in range(12):
        x, y = rng.integers(10, (WIDTH - 10, HEIGHT - 10)).tolist()
        mark = np.zeros((HEIGHT, WIDTH), np.uint8)
        mark[y - 4 : y + 4, x - 4 : x + 4] = 255
        file = encoded(
            stored(Image.fromarray(mark), orientation), ["JPEG", "PNG", "TIFF"][key % 3], exif=exif(orientation)
        )
        augment = [[], [WARP], [], [WARP, WARP]][key % 4]
        decode = decoder(flip=True, rotate90=True, interpolation="bilinear", augment=augment, **VIEWS[view])
        sample = {"image": file, "mask": mark // 255, "boxes": [[x - 4, y - 4, x + 4, y + 4]], "points": [x, y, 2]}
        out = Joint(decode, masks=["mask"], boxes="boxes", points="points")(sample, key=key + 100 * orientation)
        assert out["mask"].shape == out["image"].shape[:2]
        rows, columns = np.nonzero(out["mask"])
        for left, top, right, bottom in out["boxes"]:
            assert 0 <= left < right <= out["mask"].shape[1]
            assert 0 <= top < bottom <= out["mask"].shape[0]
            # Each resampling may move a mask's edge by a pixel.
            slack = 1 + len(augment)
            assert np.all((columns + 0.5 > left - slack) & (columns + 0.5 < right + slack))
            assert np.all((rows + 0.5 > top - slack) & (rows + 0.5 < bottom + slack))
        x, y, visible = out["points"]
        if visible:
            ((left, top, right, bottom),) = out["boxes"]
            assert left - 1e-4 <= x <= right + 1e-4
            assert top - 1e-4 <= y <= bottom + 1e-4
            # The point may lie on the cut that a crop or a warp made through its mark.
            if min(x - left, right - x, y - top, bottom - y) > 1.5:
                reach = 1 if augment else 0
                near = np.s_[int(y) - reach : int(y) + reach + 1, int(x) - reach : int(x) + reach + 1]
                assert out["mask"][near].max() == 1
                assert out["image"][near].max() > 200
                seen += 1
    assert seen >= 4


@pytest.mark.parametrize("augment", [[], [WARP], [WARP, WARP, WARP]], ids=["plain", "warp", "warps"])
@pytest.mark.parametrize("view", VIEWS)
def test_a_mask_takes_each_id_from_where_the_image_takes_its_pixel(view, augment):
    decode = decoder(flip=True, rotate90=True, augment=augment, **VIEWS[view])
    sample = {"image": encoded(Image.fromarray(PIXELS), "PNG"), "mask": IDS}
    for key, out in enumerate(apply(Joint(decode, masks=["mask"], mask_fill=-1), sample, 12)):
        x, y, shown = np.moveaxis(out["image"], 2, 0)
        np.testing.assert_array_equal(out["mask"], np.where(shown, IDS[y, x], np.int32(-1)), strict=True)
        np.testing.assert_array_equal(out["image"], decode(PIXELS, key=key))


@pytest.mark.parametrize("policy", [RandAugment(ops=1, fill=0), TrivialAugment()], ids=["rand", "trivial"])
def test_annotations_follow_the_warps_of_a_policy_and_none_of_its_colours(policy):
    sample = {"image": PIXELS, "mask": IDS, "points": [[20.5, 15.5, 1]]}
    warped = 0
    for out in apply(Joint(decoder(augment=[policy]), masks=["mask"], points="points"), sample, 150):
        if np.array_equal(out["mask"], IDS):
            np.testing.assert_allclose(out["points"], sample["points"], atol=0.5)
            continue
        warped += 1
        x, y, shown = np.moveaxis(out["image"], 2, 0)
        np.testing.assert_array_equal(out["mask"], np.where(shown, IDS[y, x], 0))
        ((x, y, visible),) = out["points"]
        assert not visible or np.abs(out["image"][int(y), int(x), :2] - np.array([20, 15])).max() <= 1
    assert 15 < warped < 75


@pytest.mark.parametrize("view", VIEWS)
def test_without_a_warp_a_box_is_the_outline_of_its_mask(view):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[8:25, 11:37] = True
    joint = Joint(decoder(flip=True, rotate90=True, **VIEWS[view]), masks=["mask"], boxes="boxes")
    for out in apply(joint, {"image": PIXELS, "mask": mask, "boxes": [[11, 8, 37, 25]]}, 12):
        rows, columns = np.nonzero(out["mask"])
        np.testing.assert_allclose(
            out["boxes"], [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]], atol=0.501
        )


def test_a_warp_moves_points_by_its_matrix_and_a_box_around_its_corners():
    amounts = {"degrees": 25, "translate": (0.1, -0.05), "scale": 0.8, "shear": (10, -5)}
    corners = np.array([[15, 12], [30, 12], [15, 22], [30, 22]])
    joint = Joint(decoder(augment=[fixed_affine(**amounts)]), boxes="boxes", points="points")
    out = joint({"image": PIXELS, "boxes": [[15, 12, 30, 22]], "points": corners})
    expected = np.column_stack([corners, np.ones(4)]) @ affine_map((WIDTH, HEIGHT), **amounts)[:2].T
    np.testing.assert_allclose(out["points"], expected, atol=1e-4)
    np.testing.assert_allclose(out["boxes"], [[*expected.min(axis=0), *expected.max(axis=0)]], atol=1e-4)


# It shows x from 14 to 34, and y from 8 to 28.
MIDDLE = decoder(20, crop="center", resize=HEIGHT)


def test_boxes_are_clipped_and_those_left_empty_go_with_their_entries():
    boxes = [[16, 10, 20, 15], [0, 0, 10, 36], [-5, -5, 99, 99], [34, 8, 40, 28], [20, 20, 20, 25], [30.5, 25, 40, 30]]
    sample = {
        "image": PIXELS,
        "boxes": boxes,
        "labels": np.arange(6, dtype=np.int16),
        "names": list("abcdef"),
        "masks": np.stack([IDS * n for n in range(6)]),
        "joints": [[[15 + n, 9, 2]] for n in range(6)],
        "other": list(range(6)),
    }
    fields = ["labels", "names", "masks", "joints"]
    out = Joint(MIDDLE, boxes="boxes", masks=["masks"], points="joints", box_fields=fields)(sample)
    np.testing.assert_array_equal(
        out["boxes"], np.float32([[2, 2, 6, 7], [0, 0, 20, 20], [16.5, 17, 20, 20]]), strict=True
    )
    np.testing.assert_array_equal(out["labels"], np.int16([0, 2, 5]), strict=True)
    np.testing.assert_array_equal(out["masks"], sample["masks"][[0, 2, 5], 8:28, 14:34])
    assert out["joints"].tolist() == [[[1, 1, 2]], [[3, 1, 2]], [[6, 1, 2]]]
    assert (out["names"], out["other"], list(out)) == (["a", "c", "f"], sample["other"], list(sample))


def test_the_annotations_of_the_dataset_are_not_changed():
    def make():
        return {
            "image": PIXELS.copy(),
            "boxes": np.array([[16.0, 10, 20, 15]]),
            "points": np.ones((1, 3)),
            "mask": IDS.copy(),
        }

    sample = make()
    Joint(decoder(20, crop="pad", augment=[WARP]), boxes="boxes", points="points", masks=["mask"])(sample)
    np.testing.assert_equal(sample, make())


@pytest.mark.parametrize("none", [[], (), np.empty((0, 4)), np.empty(0, object)], ids=repr)
def test_a_sample_may_have_no_boxes(none):
    joint = Joint(MIDDLE, boxes="boxes", masks=["masks"], points="points", box_fields=["labels", "masks"])
    out = joint({"image": PIXELS, "boxes": none, "labels": [], "masks": [], "points": []})
    assert (out["boxes"].shape, out["boxes"].dtype) == ((0, 4), np.float32)
    assert (out["masks"].shape, out["points"].shape, out["labels"]) == ((0, 20, 20), (0, 2), [])


def test_a_point_out_of_view_keeps_its_place_and_loses_its_visibility():
    points = [[[20, 10, 2], [13, 10, 2]], [[34, 28, 1], [20, 10, 0]]]
    out = Joint(MIDDLE, points="points")({"image": PIXELS, "points": points})
    np.testing.assert_array_equal(
        out["points"], np.float32([[[6, 2, 2], [-1, 2, 0]], [[20, 20, 1], [6, 2, 0]]]), strict=True
    )


def test_what_a_crop_cut_off_stays_out_of_view_when_a_warp_makes_room():
    decode = decoder(20, crop="center", resize=HEIGHT, augment=[fixed_affine(scale=0.5)])
    out = Joint(decode, boxes="boxes", points="points")(
        {"image": PIXELS, "boxes": [[0, 0, 48, 36], [8, 10, 13, 20]], "points": [12, 18, 1]}
    )
    assert (out["boxes"].tolist(), out["points"].tolist()) == ([[5, 5, 15, 15]], [4, 10, 0])


def test_tensors_serve_as_annotations():
    torch = pytest.importorskip("torch")
    sample = {
        "image": PIXELS,
        "boxes": np.array([[0, 0, 5, 5], [16, 10, 20, 15]]),
        "labels": np.array([7, 8]),
        "mask": IDS,
    }
    joint = Joint(MIDDLE, boxes="boxes", box_fields=["labels"], masks=["mask"])
    out = joint({name: torch.tensor(value) for name, value in sample.items()})
    np.testing.assert_equal({name: np.asarray(value) for name, value in out.items()}, joint(sample))


@pytest.mark.parametrize("view", ["whole", "stretched", "random_resized", "window", "padded window"])
def test_the_geometry_tells_how_to_make_the_result_again(view):
    joint = Joint(decoder(flip=True, rotate90=True, **VIEWS[view]), geometry="geometry")
    for out in apply(joint, {"image": encoded(stored(Image.fromarray(PIXELS), 6), "PNG", exif=exif(6))}, 16):
        geometry = out["geometry"]
        top, left, height, width = geometry["crop"]
        unturned = np.rot90(out["image"], -geometry["turns"])
        window = Image.fromarray(PIXELS).crop((left, top, left + width, top + height))
        again = decoder(unturned.shape[:2])(window)
        np.testing.assert_array_equal(unturned, again[:, ::-1] if geometry["flipped"] else again)
        assert geometry["size"] == (HEIGHT, WIDTH)


def test_the_geometry_of_a_padded_picture_reaches_outside_it():
    out = Joint(decoder(24, crop="pad"), geometry="geometry")({"image": PIXELS})
    assert out["geometry"] == {"size": (36, 48), "crop": (-6, 0, 48, 48), "flipped": False}


def interlaced(ids, kind, depth, before):
    passes = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
    stream = b"".join(pngs.filtered(ids[top::down, left::across], depth, 0) for top, left, down, across in passes)
    return pngs.assembled(WIDTH, HEIGHT, kind, depth, zlib.compress(stream), before=before, interlace=1)


@pytest.mark.parametrize("variant", ["plain", "transparent", "interlaced"])
@pytest.mark.parametrize(
    ("kind", "depth"),
    [*((pngs.PALETTE, depth) for depth in (1, 2, 4, 8)), *((pngs.GREY, depth) for depth in (1, 2, 4, 8, 16))],
)
def test_a_png_mask_keeps_the_ids_that_pillow_reads(kind, depth, variant):
    ids = pngs.noise(WIDTH, HEIGHT, kind, depth)
    before = pngs.palette(2**depth) if kind == pngs.PALETTE else b""
    before += pngs.chunk(b"tRNS", b"\0\1") if variant == "transparent" else b""
    file = (
        interlaced(ids, kind, depth, before)
        if variant == "interlaced"
        else pngs.png_of(ids, kind, depth, before=before)
    )
    colours = [ColorJitter(brightness=0.5), Solarize(), GaussianBlur(), Erase(p=1)]
    decode = Decode(
        (50, 31), crop="random_resized", interpolation="bicubic", normalize="imagenet", augment=[WARP, *colours]
    )
    # Optimisers store the 8-bit greys 0, 85, 170 and 255 in two bits, which every reader stretches again.
    stretch = 255 // (2**depth - 1) if kind == pngs.GREY and depth in (2, 4) else 1
    out = Joint(decode, masks=["file", "array"])({"image": PIXELS, "file": file, "array": ids[..., 0] * stretch})
    np.testing.assert_array_equal(out["file"], out["array"])
    assert out["file"].dtype == (np.uint16 if depth == 16 else np.uint8)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "BMP", None])
def test_ids_whose_colours_are_the_same_stay_apart_in_any_format(format):
    ids = (IDS % 256).astype(np.uint8)
    mask = Image.fromarray(ids)
    mask.putpalette([200, 10, 10] * 255 + [0, 0, 0])
    sample = {"image": PIXELS, "mask": {"bytes": encoded(mask, format), "path": "m"} if format else mask}
    np.testing.assert_array_equal(Joint(MIDDLE, masks=["mask"])(sample)["mask"], ids[8:28, 14:34], strict=True)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("format", "dtype"), [("PNG", np.uint8), ("PNG", np.uint16), ("TIFF", np.int32)])
def test_a_mask_is_turned_upright_by_its_own_orientation(format, dtype, orientation):
    mask = stored(Image.fromarray(IDS.astype(dtype)), orientation)
    file = encoded(mask, format, exif=exif(orientation))
    out = Joint(decoder(), masks=["mask"])({"image": PIXELS, "mask": file})
    np.testing.assert_array_equal(out["mask"], IDS.astype(dtype), strict=True)
    image = encoded(stored(Image.fromarray(PIXELS), orientation), exif=exif(orientation))
    out = Joint(decoder(orient=False), masks=["mask"])({"image": image, "mask": file})
    np.testing.assert_array_equal(out["mask"], mask)


def test_masks_keep_their_dtype_and_other_axes():
    window, colours = IDS[8:28, 14:34], picture(WIDTH, HEIGHT)
    given = {
        "depth": (IDS / 7, window / 7),
        "flow": (np.dstack([IDS, -IDS]), np.dstack([window, -window])),
        "instances": ([IDS > 500, IDS > 900], np.stack([window > 500, window > 900])),
        "files": ([encoded(Image.fromarray(IDS.astype(np.uint8)), "PNG")] * 2, np.stack([window] * 2).astype(np.uint8)),
        "nested": (IDS.tolist(), window.astype(int)),
        "panoptic": (encoded(colours, "PNG"), hwc(colours)[8:28, 14:34]),
    }
    out = Joint(MIDDLE, masks=list(given))({"image": PIXELS} | {name: pair[0] for name, pair in given.items()})
    for name, (_, expected) in given.items():
        np.testing.assert_array_equal(out[name], expected, strict=True)


def test_padding_gets_mask_fill_except_in_a_mask_of_booleans():
    sample = {"image": PIXELS, "ids": np.ones(IDS.shape, np.uint8), "instances": np.ones((2, *IDS.shape), bool)}
    out = Joint(decoder(8, crop="pad"), masks=["ids", "instances"], mask_fill=255)(sample)
    assert out["ids"].tolist() == [[level] * 8 for level in (255, 1, 1, 1, 1, 1, 1, 255)]
    np.testing.assert_array_equal(out["instances"], [out["ids"] == 1] * 2)


@pytest.mark.parametrize("multiple", [1, 2, 4])
@pytest.mark.parametrize(("format", "orientation"), [("PNG", 1), ("PNG", 6), ("BMP", 1), ("TIFF", 7)])
def test_a_partner_keeps_its_multiple_and_lines_up_exactly(format, orientation, multiple):
    def enlarge(pixels):
        return pixels.repeat(multiple, 0).repeat(multiple, 1)

    large = encoded(stored(Image.fromarray(enlarge(PIXELS)), orientation), format, exif=exif(orientation))
    augment = [ColorJitter(brightness=0.5, contrast=0.3, hue=0.2), Affine(translate=0.2), Erase(p=0.5, value=9)]
    for view in ("whole", "window", "padded window"):
        joint = Joint(
            decoder(flip=True, rotate90=True, interpolation="bicubic", augment=augment, **VIEWS[view]), images=["large"]
        )
        for out in apply(joint, {"image": PIXELS, "large": large}, 6):
            np.testing.assert_array_equal(out["large"], enlarge(out["image"]))


@pytest.mark.parametrize("view", VIEWS)
def test_a_partner_shows_the_same_place_when_it_is_rescaled_and_warped(view):
    # Red and green give the place in quarters of a pixel of the small image.
    small, large = PIXELS * np.uint8([4, 4, 1]) + np.uint8([2, 2, 0]), coordinates(4 * WIDTH, 4 * HEIGHT)
    joint = Joint(
        decoder(flip=True, rotate90=True, interpolation="bilinear", augment=[WARP], **VIEWS[view]), images=["large"]
    )
    for out in apply(joint, {"image": small, "large": large}, 4):
        height, width, _ = out["image"].shape
        shrunk = out["large"].reshape(height, 4, width, 4, 3).mean(axis=(1, 3))
        inside = (shrunk[..., 2] == 255) & (out["image"][..., 2] == 255)
        assert np.abs((shrunk + 0.5 - out["image"])[inside][:, :2].mean(axis=0)).max() < 1


def test_partners_come_in_the_layout_of_the_image():
    sample = {"image": PIXELS, "large": encoded(picture(2 * WIDTH, 2 * HEIGHT)), "mask": IDS}
    out = Joint(Decode((6, 8), layout="PIL", mode="L"), images=["large"], masks=["mask"])(sample)
    assert [(out[name].mode, out[name].size) for name in ("image", "large")] == [("L", (8, 6)), ("L", (16, 12))]
    out = Joint(Decode((6, 8), normalize="imagenet"), images=["large"], masks=["mask"])(sample)
    assert (out["large"].shape, out["large"].dtype, out["mask"].shape) == ((3, 12, 16), np.float32, (6, 8))


def test_the_fields_of_a_tuple_go_by_their_places():
    image, mask, label = Joint(MIDDLE, image=0, masks=[1])((PIXELS, IDS, "cat"))
    np.testing.assert_equal((image, mask, label), (PIXELS[8:28, 14:34], IDS[8:28, 14:34], "cat"))


def test_a_field_may_have_a_dot_in_its_own_name():
    out = Joint(MIDDLE, image="jpg", masks=["seg.png"])({"jpg": PIXELS, "seg.png": IDS})
    np.testing.assert_array_equal(out["seg.png"], IDS[8:28, 14:34])


def test_a_joint_is_random_if_its_decode_is():
    assert (Joint(MIDDLE).random, Joint(Decode(flip=True)).random) == (False, True)


@pytest.mark.parametrize(
    ("decode", "options", "message"),
    [
        (224, {}, "takes a Decode first"),
        (Decode(8, views=2), {}, "leave views out"),
        (MIDDLE, {"image": None}, "image="),
        (MIDDLE, {"boxes": ["a", "b"]}, "one field"),
        (MIDDLE, {"masks": [["a"]]}, "masks="),
        (MIDDLE, {"box_fields": ["labels"]}, "boxes="),
        (MIDDLE, {"masks": ["image"]}, "'image' twice"),
        (MIDDLE, {"boxes": "a", "box_fields": ["a"]}, "'a' twice"),
        (MIDDLE, {"boxes": "a", "masks": ["m"], "box_fields": ["m", "m"]}, "'m' twice"),
        (MIDDLE, {"mask_fill": "ignore"}, "mask_fill="),
    ],
)
def test_fields_that_cannot_work_are_explained_at_once(decode, options, message):
    with pytest.raises(fl.ConfigError, match=message):
        Joint(decode, **options)


def test_a_jpeg_mask_gets_a_warning():
    with pytest.warns(UserWarning, match="masks are JPEG"):
        Joint(Decode(8), masks=["mask"])({"image": PIXELS, "mask": encoded(picture(WIDTH, HEIGHT).convert("L"))})


def test_a_map_of_depths_can_be_padded_with_nan_but_ids_cannot():
    joint = Joint(Decode(WIDTH, crop="pad"), masks=["mask"], mask_fill=float("nan"))
    depths = joint({"image": PIXELS, "mask": IDS.astype(np.float32)})["mask"]
    assert np.isnan(depths[:6]).all() and np.array_equal(depths[6:-6], IDS)
    with pytest.raises(fl.SampleError, match="cannot be mask_fill=nan"):
        joint({"image": PIXELS, "mask": IDS})


def test_a_mask_is_widened_for_its_fill_whether_or_not_a_draw_needs_it():
    joint = Joint(Decode(augment=[Affine(degrees=45, p=0.5)]), masks=["mask"], mask_fill=-100)
    sample = {"image": PIXELS, "mask": np.full((HEIGHT, WIDTH), 200, np.uint8)}
    masks = [joint(sample, key=key)["mask"] for key in range(12)]
    assert {mask.dtype.name for mask in masks} == {"int16"}
    assert {tuple(np.unique(mask)) for mask in masks} == {(200,), (-100, 200)}


@pytest.mark.parametrize("wrap", [Joint, lambda decode: fl.image.Crops(only=decode)])
def test_a_decode_with_an_apply_of_its_own_is_refused_rather_than_skipped(wrap):
    class Inverted(Decode):
        def apply(self, samples, keys):
            return 255 - super().apply(samples, keys)

    with pytest.raises(fl.ConfigError, match="skip the `apply` of Inverted"):
        wrap(Inverted(4))
