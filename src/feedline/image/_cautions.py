"""Warns where a decoded image is not what a viewer would show. The messages name no file, so each is shown once."""

import re
from typing import Any

import numpy as np

from feedline.image._colour import unusual_profile, unusual_space
from feedline.image._notes import jpeg_profile
from feedline.workers._context import current

LATER_FRAMES = "image frames"

_OWN_FUNCTION = "open them with Pillow in a function of your own"
# H.273's primaries and transfer, as AVIF and HEIC store them, and as PNG does.
_CODE_POINTS = re.compile(rb"colrnclx\0(.)\0(.)|\0\0\0\x04cICP(.)(.)", re.S)
_HEAD_BYTES = 2**14
_USUAL_GAMMAS = (0.4, 0.5)
# Their other frames are previews or layers of the first.
_ONE_PICTURE = frozenset({"MPO", "PSD"})
# Pillow reports damage in these whatever its flag says, or feedline looks for itself.
_NEVER_LENIENT = frozenset({"JPEG", "MPO", "PNG", "WEBP", "AVIF", "BMP", "PPM", "TIFF"})


def warn_of_jpeg_profiles(files: list[Any]) -> None:
    for profile in set(map(jpeg_profile, files)):
        if profile:
            _warn_of_space(unusual_profile(profile))


def warn_of_losses(image: Any, data: Any, *, bits: int | None, lenient: bool) -> None:
    """For a loaded Pillow image, whose pixels this may unload. `bits` is the depth of grey that was scaled to 8."""
    kind, warn = image.format or "Pillow", current().warn
    gamma = image.info.get("gamma") if kind == "PNG" and "srgb" not in image.info else None
    warn_of_colours(data, image.info.get("icc_profile"), gamma)
    if loss := _lost_range(image, bits):
        warn_of_range(kind, loss)
    if image.has_transparency_data and _lowest_alpha(image) < 255:
        warn_of_alpha()
    if lenient and kind not in _NEVER_LENIENT:
        warn(
            "image leniency",
            f"PIL.ImageFile.LOAD_TRUNCATED_IMAGES is set, so a damaged {kind} image may come out partly blank, with no "
            'error; leave it unset, and go past bad files with on_error="replace"',
        )
    if kind not in _ONE_PICTURE and _has_more_frames(image):
        warn(
            LATER_FRAMES,
            f"some {kind} images have several frames or pages, and Decode gives only the first; for the others, "
            f"{_OWN_FUNCTION} that calls ImageSequence.all_frames",
        )


def warn_of_colours(data: Any, profile: object, gamma: float | None) -> None:
    _warn_of_space(_colours(data, profile, gamma))


def warn_of_range(kind: str, loss: str) -> None:
    current().warn("image range", f"some {kind} images have {loss}; to keep their values, {_OWN_FUNCTION}")


def describe_dark(bits: int) -> str:
    return f"{bits} bits but only small values, which Decode scales to near black"


def warn_of_alpha() -> None:
    current().warn(
        "image alpha",
        "some images have transparent parts, where Decode drops the alpha channel and so shows whatever colour is "
        f'stored; to put them on a background, {_OWN_FUNCTION} that calls convert("RGBA") and then '
        "Image.alpha_composite",
    )


def _warn_of_space(space: str | None) -> None:
    if space:
        current().warn(
            "image colours",
            f"some images have their colours in {space}, and Decode gives their levels as stored, which are off as "
            "sRGB; if that matters, convert the files to sRGB"
            + " (PIL.ImageCms.profileToProfile applies a profile)"
            * space.startswith("the profile"),
        )


def _colours(data: Any, profile: object, gamma: float | None) -> str | None:
    if match := _CODE_POINTS.search(data, 0, _HEAD_BYTES):
        primaries, transfer = b"".join(match.groups(b""))
        if space := unusual_space(primaries, transfer):
            return space
    if isinstance(profile, bytes):
        return unusual_profile(profile)
    return f"a gamma of {1 / gamma:.2g}" if gamma and not _USUAL_GAMMAS[0] <= gamma <= _USUAL_GAMMAS[1] else None


def _lost_range(image: Any, bits: int | None) -> str | None:
    if image.mode not in ("I", "F") and not image.mode.startswith("I;16"):
        return None
    values = np.asarray(image)
    low, high = values.min(), values.max()
    if bits:
        dark = 0 < high < 2 ** (bits - 4)
        return describe_dark(bits) if dark else None
    if not (low >= 0 and high <= 255):
        return "float or 32-bit values outside 0 to 255, which Decode clips"
    return "float values from 0 to 1, which Decode makes black" if image.mode == "F" and 0 < high <= 1 else None


def _lowest_alpha(image: Any) -> int:
    if image.mode.startswith("I"):  # Pillow has no alpha for these
        return 255
    try:
        return int((image if "A" in image.getbands() else image.convert("RGBA")).getchannel("A").getextrema()[0])
    except (TypeError, ValueError):  # a damaged note of the transparent colour
        return 255


def _has_more_frames(image: Any) -> bool:
    try:
        return bool(getattr(image, "is_animated", False))
    except Exception:  # GIF looks for a second frame, whose damage never fails the first.
        return True
