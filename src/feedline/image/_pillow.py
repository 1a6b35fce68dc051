"""Decoding of whatever the native JPEG and PNG decoders leave."""

import contextlib
import functools
import io
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

from feedline._native import image as native
from feedline.errors import SampleError
from feedline.image._cautions import warn_of_losses
from feedline.image._notes import png_pixels_are_sound, without_notes
from feedline.workers._context import current

# Pillow renders these by running another program on the file, or by opening a file nested in it as any format.
_NEVER = frozenset({"EPS", "WMF", "IPTC"})
_SIZED_BY_LOADING = frozenset({"ICO", "ICNS", "PCD"})
_REMEDY = "replace or remove it"
_HEIC = (b"ftypheic", b"ftypheix")
_END_OF_JPEG = b"\xff\xd9"
_UNDO = {6: 8, 8: 6}  # every other orientation undoes itself

_Convert = Callable[[Image.Image], NDArray[Any]]


class _StrictBytesIO(io.BytesIO):
    """Once `strict`, refuses to be read at its end."""

    strict = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self.strict and not data and size and size > 0:
            raise OSError("image file is truncated")
        return data


def decode(data: Any, *, grey: bool, orient: bool, max_pixels: int) -> tuple[NDArray[np.uint8], int]:
    """The first frame as stored, in HWC with 1 or 3 channels, and the EXIF orientation that is still to be applied.

    `data` is a file's bytes or a Pillow image.
    """
    pixels, orientation = _decode_despite_notes(data, functools.partial(_levels, grey=grey), orient, max_pixels, True)
    return pixels.reshape(*pixels.shape[:2], -1), orientation


def decode_ids(data: Any, *, orient: bool, max_pixels: int) -> tuple[NDArray[Any], int]:
    """The same for a mask, whose values stay as they are: a palette's indexes, and grey of more than 8 bits."""
    return _decode_despite_notes(data, _ids, orient, max_pixels, False)


def _decode_despite_notes(
    data: Any, convert: _Convert, orient: bool, max_pixels: int, warns: bool
) -> tuple[NDArray[Any], int]:
    if isinstance(data, Image.Image):
        _check_size(data, max_pixels)
        # Rows on several threads may share one image that is not loaded yet. Pillow neither copies nor pickles this.
        with vars(data).setdefault("_feedline_lock", threading.Lock()):
            return _load(data, b"", None, convert, orient, warns)
    try:
        return _decode(data, convert, orient, max_pixels, warns)
    except SampleError:
        # Pillow refuses a whole file for a fault in one of its notes.
        bare = without_notes(bytes(data))
        if len(bare) < len(data):
            with contextlib.suppress(SampleError):
                return _decode(bare, convert, orient, max_pixels, warns)
        raise


def describe(data: bytes) -> str:
    """The format, size and mode that the header gives."""
    with _open(_StrictBytesIO(without_notes(data))) as image:
        return f"{image.format} {image.width}x{image.height} {image.mode}"


def measure(file: Any, *, orient: bool) -> tuple[int, int] | None:
    """The height and width that `decode` would end with, or `None` if only decoding tells."""
    try:
        with _open(file) as image:
            if image.format in _SIZED_BY_LOADING or not image.width * image.height:
                return None
            width, height = image.size
            if image.format == "TIFF":  # whose size Pillow may give as upright
                width, height = (_tiff_tag(image, tag) for tag in (ExifTags.Base.ImageWidth, ExifTags.Base.ImageLength))
            return (width, height) if orient and _orientation(image) > 4 else (height, width)
    except SampleError:
        return None


def _check_size(image: Image.Image, max_pixels: int) -> None:
    if image.width * image.height > max_pixels:
        raise SampleError(
            f"the image has {image.width} x {image.height} pixels, more than max_pixels={max_pixels:,}; "
            "raise max_pixels, or remove it"
        )
    if not image.width * image.height:
        raise SampleError(f"the image has no pixels; {_REMEDY}")


def _decode(data: Any, convert: _Convert, orient: bool, max_pixels: int, warns: bool) -> tuple[NDArray[Any], int]:
    file = _StrictBytesIO(data)
    with _open(file) as image:
        _check_size(image, max_pixels)
        if image.format in ("JPEG", "MPO"):
            _vouch_for_jpeg(data, file)
        elif image.format == "PNG" and not png_pixels_are_sound(bytes(data)):
            raise SampleError(f"the PNG file is damaged: its pixel data fails its checksum; {_REMEDY}")
        return _load(image, data, file, convert, orient, warns)


def _load(
    image: Image.Image, data: Any, file: _StrictBytesIO | None, convert: _Convert, orient: bool, warns: bool
) -> tuple[NDArray[Any], int]:
    """`file` is `None` for an image that the user opened."""
    # Pillow turns a TIFF upright as it loads it, whatever we want.
    turned = _orientation(image) if image.format == "TIFF" and not orient and file else 1
    try:
        if file:
            # Many training scripts set this flag, with which Pillow would fill in what a file lacks.
            file.strict = ImageFile.LOAD_TRUNCATED_IMAGES
        image.load()
        pixels = convert(image)
    except MemoryError:
        raise
    except Image.DecompressionBombError as error:
        raise SampleError(f"{error} Raise PIL.Image.MAX_IMAGE_PIXELS, or remove it") from error
    except Exception as error:
        raise SampleError(f"the {image.format} file is truncated or damaged ({error}); {_REMEDY}") from error
    if image.mode == "P" and image.palette is None:
        raise SampleError(f"the {image.format} file is damaged: its palette is missing; {_REMEDY}")
    orientation = _orientation(image) if orient else _UNDO.get(turned, turned)
    if warns:
        # The user has chosen the frame, and looking for others would move it.
        shown = image if file else image.copy()
        warn_of_losses(shown, data, bits=_grey_bits(image), lenient=bool(file and file.strict))
    return pixels, orientation


def _vouch_for_jpeg(data: Any, file: _StrictBytesIO) -> None:
    """Pillow fills in a scan that stops early at a marker, and refuses a whole one that lacks only the end marker."""
    whole = native.jpeg_is_whole(data)
    if whole is False:
        raise SampleError(f"the JPEG is truncated: its data ends before the image does; {_REMEDY}")
    if whole and bytes(data[-2:]) != _END_OF_JPEG:
        file.seek(0, io.SEEK_END)
        file.write(_END_OF_JPEG)


def _open(file: Any) -> ImageFile.ImageFile:
    """`Image.open`, less its process-wide limit on pixels and the formats that run programs."""
    start = file.read(16)
    if not start:
        raise SampleError(f"the image is empty (0 bytes); {_REMEDY}")
    if start == b"version https://":
        raise SampleError("the file is a Git LFS pointer, not an image; run `git lfs pull`")
    cause = f"the data is not an image in a known format (it starts with {start!r})"
    remedy = _REMEDY
    if start[4:12] in _HEIC:
        cause = "the file is HEIC, which Pillow reads only with a plugin"
        remedy = "convert it, or install pillow-heif and call its register_heif_opener()"
    tried = set(_NEVER)
    for register in (Image.preinit, Image.init):
        register()
        for name in [name for name in Image.ID if name not in tried]:
            tried.add(name)
            factory, accepts = Image.OPEN[name]
            claimed = False
            try:
                claimed = accepts is not None and accepts(start) is True
                if claimed or accepts is None:
                    file.seek(0)
                    return factory(file, "")
            except MemoryError:
                raise
            except Exception as error:  # Each format has its own way to refuse a file.
                if claimed:
                    cause = f"the {name} file is truncated, damaged or of an unsupported kind ({error})"
                    remedy = _REMEDY
    raise SampleError(f"{cause}; {remedy}")


def _tiff_tag(image: Image.Image, tag: int) -> Any:
    return getattr(image, "tag_v2", {}).get(tag)


def _grey_bits(image: Image.Image) -> int | None:
    """For unsigned grey of more than 8 bits. Pillow stretches that to 16, except in a TIFF."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return 12 if _tiff_tag(image, ExifTags.Base.BitsPerSample) == (12,) else 16
    return None


def _levels(image: Image.Image, grey: bool) -> NDArray[np.uint8]:
    if bits := _grey_bits(image):
        white = 2**bits - 1
        levels: NDArray[np.uint8] = ((np.asarray(image).astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8)
        # Pillow inverts a TIFF whose zero is white only at 8 bits or fewer.
        return 255 - levels if _tiff_tag(image, ExifTags.Base.PhotometricInterpretation) == 0 else levels
    if "transparency" in image.info:  # Alpha is dropped, as by `convert("RGB")`, which would warn of a palette's.
        image = image.copy()
        del image.info["transparency"]
    if image.mode == "LAB":  # Pillow takes it to grey only by way of RGB.
        image = image.convert("RGB")
    mode = "L" if grey or image.mode in ("1", "L", "LA") else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode))


def _ids(image: Image.Image) -> NDArray[Any]:
    if image.format in ("JPEG", "MPO"):
        current().warn("lossy masks", "some masks are JPEG files, whose compression invents ids; save them as PNG")
    ids = np.asarray(image)
    return (ids.view(np.uint8) > 0).view(np.uint8) if image.mode == "1" else ids.astype(ids.dtype.name, copy=False)


def _orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Damaged metadata never fails sound pixels, and Pillow's parser raises many types.
        return 1
    return value if isinstance(value, int) and 1 <= value <= 8 else 1
