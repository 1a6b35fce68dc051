import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

import feedline as fl
from feedline._native import image as native
from tests.image.jpegs import SAMPLINGS, decode, encoded, exif, handmade, picture, segment, with_segment
from tests.image.references import STORING

IMAGE = picture(160, 120)
JPEG = encoded(IMAGE, quality=90)


def by_pillow(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA"))[..., :3]


def with_chunk(png, kind, body, checksum=None):
    checksum = zlib.crc32(kind + body) if checksum is None else checksum
    return png[:33] + struct.pack(">I", len(body)) + kind + body + struct.pack(">I", checksum) + png[33:]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"format": "PNG"}, {"format": "WEBP"}, {"format": "TIFF"}], ids=str
)
def test_an_image_is_upright_before_it_is_cropped(orientation, options, jpeg_path):
    upright = picture(40, 20).point(lambda level: level // 3)
    upright.paste((255, 255, 255), (0, 0, 8, 8))
    stored = upright.transpose(STORING[orientation]) if orientation > 1 else upright
    data = encoded(stored, exif=exif(orientation), **options)

    whole = decode(data)
    assert whole.shape == (20, 40, 3)
    assert whole[:6, :6].min() > 200
    assert np.array_equal(whole, by_pillow(data))
    plain = encoded(Image.fromarray(whole), "PPM")
    for key, seek_index in enumerate([False, True, None]):
        crop = {"crop": "random_resized", "scale": (0.1, 0.4), "flip": True, "views": 1 + key, "key": key}
        assert np.array_equal(decode(data, 12, seek_index=seek_index, **crop), decode(plain, 12, **crop))
    assert np.abs(decode(data, orient=False).astype(int) - stored).mean() < 12


def test_orientation_comes_from_xmp_where_exif_has_none(jpeg_path):
    xmp = b'<rdf:Description tiff:Orientation="6"/>'
    assert decode(encoded(IMAGE, xmp=xmp)).shape == (160, 120, 3)
    assert decode(encoded(IMAGE, xmp=xmp, exif=exif(1))).shape == (120, 160, 3)


def test_cmyk_ycck_grey_and_a_png_named_jpeg_share_a_batch(tmp_path, jpeg_path):
    inks = Image.merge("CMYK", [*IMAGE.split(), picture(160, 120, seed=1).convert("L")])
    cmyk = encoded(inks)
    transform_at = cmyk.index(b"Adobe") + 11
    files = {
        "cmyk.jpg": cmyk,
        "grey.jpg": encoded(IMAGE.convert("L")),
        "png.JPEG": encoded(IMAGE, "PNG"),
        "rgb.jpg": encoded(IMAGE, keep_rgb=True),
        "ycck.jpg": cmyk[:transform_at] + b"\x02" + cmyk[transform_at + 1 :],
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    (batch,) = fl.Loader(fl.read_images(tmp_path).map(fl.image.Decode(layout="HWC"), field="image"), 5)
    assert np.array_equal(batch["image"], [by_pillow(files[name]) for name in batch["path"]])


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_subsampling_decodes_as_in_pillow(sampling):
    data = handmade(45, 39, sampling)
    assert np.array_equal(decode(data), by_pillow(data))


def test_the_odd_images_decode_as_in_pillow_or_say_why_not(media, jpeg_path):
    for path in sorted((media / "odd-images").iterdir()):
        data = path.read_bytes()
        if path.name == "monkey12.jpg":
            with pytest.raises(fl.SampleError, match=r"monkey12.jpg.*12-bit"):
                decode({"bytes": data, "path": path.name})
        elif (image := Image.open(path)).mode.startswith("I;16"):
            assert (decode(data) == np.round(np.asarray(image) / 257)[..., None]).all(), path.name
        else:
            assert np.array_equal(decode(data), by_pillow(data)), path.name


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bit_grey_is_scaled_rather_than_clipped(format):
    data = encoded(Image.fromarray(np.array([[0, 257, 32896, 65535]], np.uint16)), format)
    assert decode(data)[0, :, 1].tolist() == [0, 1, 128, 255]


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize(
    "data",
    [
        with_segment(JPEG, 0xE1, b"Exif\0\0"),
        with_segment(JPEG, 0xE1, b"Exif\0\0II*\0\xff\xff\xff\xff"),
        with_segment(JPEG, 0xE1, exif(6)[:20]),
        with_segment(JPEG, 0xE1, exif(9)),
        with_segment(JPEG, 0xE2, b"ICC_PROFILE\0"),
        with_segment(JPEG, 0xE2, b"MPF\0junk"),
        with_segment(JPEG, 0xE0, b"JFIF\0"),
        with_segment(JPEG, 0xEE, b"Adobe"),
        with_segment(JPEG, 0xED, b"Photoshop 3.0\x008BIM\x04"),
        with_segment(JPEG, 0xFE, encoded(picture(8, 8))),
        JPEG.replace(b"\xff\xdb", b"stray\xff\xff\xdb", 1),
        JPEG[:-2] + b"stray bytes\xff\xff\xd9",
        JPEG + b"a trailer \xff\xd8\xff" + bytes(100),
        JPEG[:-2],
        JPEG + bytes(512),
        JPEG[:-2] + bytes(1024),
    ],
    ids=lambda data: str(len(data) - len(JPEG)),
)
def test_damaged_jpeg_metadata_never_fails_sound_pixels(data, jpeg_path):
    assert np.array_equal(decode(data), decode(JPEG))
    crop = {"crop": "random_resized", "scale": (0.1, 0.2)}
    assert np.array_equal(decode(data, 16, **crop), decode(JPEG, 16, **crop))


@pytest.mark.parametrize(
    ("kind", "body", "checksum"),
    [
        (b"tEXt", b"note\0text", 0),
        (b"iCCP", b"name\0\x07junk", None),
        (b"zTXt", b"note\0\0" + zlib.compress(bytes(2**21)), None),
        (b"eXIf", b"junk", None),
        (b"pHYs", b"\0", None),
    ],
    ids=lambda value: value.decode() if isinstance(value, bytes) and len(value) == 4 else "",
)
def test_damaged_png_metadata_never_fails_sound_pixels(kind, body, checksum):
    assert np.array_equal(decode(with_chunk(encoded(IMAGE, "PNG"), kind, body, checksum)), IMAGE)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("lenient_pillow", [False, True])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_truncated_file_is_an_error(format, lenient_pillow, jpeg_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient_pillow)
    data = encoded(IMAGE, format)
    assert decode(data, 8).shape == (8, 8, 3)
    for length in (20, len(data) // 2, len(data) - 100):
        with pytest.raises(fl.SampleError, match="truncated"):
            decode(data[:length], 8)


@pytest.mark.parametrize("restarts", [0, 1])
def test_a_jpeg_that_was_cut_and_closed_is_not_silently_grey(restarts, jpeg_path):
    data = encoded(IMAGE, restart_marker_rows=restarts)
    with pytest.raises(fl.SampleError, match="truncated"):
        decode(data[: len(data) // 2] + b"\xff\xd9", 8)


@pytest.mark.parametrize("seek_index", [False, True])
@pytest.mark.parametrize("optimize", [False, True])
def test_a_jpeg_that_was_cut_and_filled_with_zeros_is_truncated(optimize, seek_index, jpeg_path):
    data = encoded(IMAGE, quality=90, optimize=optimize)
    with pytest.raises(fl.SampleError, match="truncated"):
        decode(data[: len(data) // 2] + bytes(2**16), 8, crop="random_resized", seek_index=seek_index)


@pytest.mark.parametrize("lenient_pillow", [False, True])
def test_a_damaged_png_is_not_silently_black(lenient_pillow, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient_pillow)
    data = encoded(IMAGE, "PNG")
    assert np.array_equal(decode(with_chunk(data, b"tEXt", b"note\0text", 0)), IMAGE)
    large = encoded(picture(200, 200), "PNG")
    between_chunks = large[: large.index(b"IDAT", 100) - 4].ljust(len(large), b"\0")
    for damaged in (data[:2000] + b"\xff" * 500 + data[2500:], data[:2000].ljust(len(data), b"\0"), between_chunks):
        with pytest.raises(fl.SampleError, match="damaged"):
            decode(damaged)


def test_a_lab_tiff_can_be_made_grey():
    colour = Image.new("LAB", (4, 4), (150, 140, 110))
    assert np.array_equal(decode(encoded(colour, "TIFF"), mode="L")[..., 0], colour.convert("RGB").convert("L"))


@pytest.mark.skipif(not native.LIBJPEG_VERSION, reason="Pillow insists on the marker")
def test_a_progressive_jpeg_that_lacks_only_its_end_marker_is_whole():
    data = encoded(IMAGE, progressive=True)
    assert np.array_equal(decode(data[:-2]), decode(data))


@pytest.mark.skipif(not native.LIBJPEG_VERSION, reason="Pillow does not notice")
def test_a_jpeg_that_ends_before_its_colour_scans_is_an_error():
    grey = encoded(IMAGE.convert("L"))
    at = grey.index(b"\xff\xc0")
    frame = segment(0xC0, grey[at + 4 : at + 9] + bytes([3, 1, 0x11, 0, 2, 0x11, 0, 3, 0x11, 0]))
    with pytest.raises(fl.SampleError, match="truncated"):
        decode(grey[:at] + frame + grey[at + 13 :])


def test_a_progressive_jpeg_cut_between_scans_is_an_error(jpeg_path):
    data = encoded(IMAGE, progressive=True)
    with pytest.raises(fl.SampleError, match="truncated"):
        decode(data[: data.rindex(b"\xff\xc4")], 8)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html><title>404</title>", "not an image.*DOCTYPE"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC.*pillow-heif"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "not an image"),
        (b"\xff\xd8\xff" + bytes(100), "JPEG"),
    ],
)
def test_other_data_is_refused_with_the_cause(data, message):
    with pytest.raises(fl.SampleError, match=message):
        decode(data, 8)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_max_pixels_is_the_only_limit(format, jpeg_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    data = encoded(IMAGE, format)
    assert decode(data, max_pixels=160 * 120).shape == (120, 160, 3)
    with pytest.raises(fl.SampleError, match=r"160 x 120 pixels, more than max_pixels=19,199"):
        decode(data, max_pixels=160 * 120 - 1)


@pytest.mark.parametrize(("side", "message"), [(60_000, "max_pixels"), (14_000, "truncated")])
def test_a_header_that_claims_a_huge_image_is_refused(side, message):
    at = JPEG.index(b"\xff\xc0") + 5
    with pytest.raises(fl.SampleError, match=message):
        decode(JPEG[:at] + struct.pack(">HH", side, side) + JPEG[at + 4 :], 8, crop="random_resized")


def test_bad_files_are_named_or_replaced_in_lockstep(tmp_path):
    for number in range(20):
        data = encoded(picture(64, 48, seed=number))
        (tmp_path / f"{number:02}.jpg").write_bytes({3: data[: len(data) // 2], 14: b""}.get(number, data))
    images = fl.read_images(tmp_path).map(fl.image.Decode(16, crop="random_resized"), field="image")

    for rank, message in enumerate([r"14\.jpg.*empty", r"03\.jpg.*truncated"]):
        with (
            fl.Loader(images, 2 if rank else 3, rank=rank, world_size=2) as loader,
            pytest.raises(fl.SampleError) as caught,
        ):
            list(loader)
        caught.match("(?s)" + message)

    options = {"world_size": 2, "on_error": "replace", "with_info": True}
    ranks = [[info for _, info in fl.Loader(images, 2, rank=rank, **options)] for rank in range(2)]
    assert [len(steps) for steps in ranks] == [5, 5]
    assert sum(info.valid.sum() for steps in ranks for info in steps) == 18
