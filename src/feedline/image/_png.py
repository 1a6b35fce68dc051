"""Decoding of sound, ordinary PNG files, with the pixels and the warnings that Pillow's path would give."""

import functools
import sys
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline._native import image as native
from feedline.image import _cautions


class Cautions(NamedTuple):
    """What the native decoder saw in a file that may call for a warning."""

    profile: slice  # where the file holds its compressed ICC profile, if anywhere
    gamma: float
    code_points: bool
    transparent: bool
    dark: bool

    def warn(self, file: Any) -> None:
        profile = bytes(file[self.profile])
        if profile or self.gamma or self.code_points:
            head = file if self.code_points else b""
            _cautions.warn_of_colours(head, _inflate(profile) if profile else None, self.gamma)
        if self.dark:
            _cautions.warn_of_range("PNG", _cautions.describe_dark(16))
        if self.transparent:
            _cautions.warn_of_alpha()


def measure(recipe: native.Recipe, files: list[Any], orient: bool, max_pixels: int) -> Sequence[tuple[int, int] | None]:
    """The upright size of each file that may be ours to decode."""
    return native.png_sizes(recipe, files, orient, max_pixels) if _is_usable() else [None] * len(files)


def decode(
    recipes: list[native.Recipe],
    files: list[Any],
    keys: list[int],
    outs: Sequence[Sequence[NDArray[Any]]],
    rows: list[int],
    orient: bool,
    max_pixels: int,
) -> dict[int, Cautions]:
    """Decodes those of `rows` that are not for Pillow."""
    if not rows or not _is_usable():
        return {}
    files, keys = [files[row] for row in rows], [keys[row] for row in rows]
    results = native.decode_pngs(recipes, files, keys, [outs[row] for row in rows], orient, max_pixels)
    return {row: Cautions(*result) for row, result in zip(rows, results, strict=True) if result}


def read_ids(recipe: native.Recipe, file: Any, orient: bool, max_pixels: int) -> NDArray[np.uint8] | None:
    """A mask's palette indexes or 8-bit grey, unless it is for Pillow."""
    return native.png_ids(recipe, file, orient, max_pixels) if _is_usable() else None


def _is_usable() -> bool:
    return bool(native.LIBDEFLATE_VERSION) and not _pillow_drops_more_notes()


def _pillow_drops_more_notes() -> bool:
    """Whether Pillow's limits on notes were lowered, so that it may ignore an orientation that we would apply."""
    limits = getattr(sys.modules.get("PIL.PngImagePlugin"), "__dict__", {})
    most = native.MOST_PNG_NOTE_BYTES
    return any(limits.get(name, most) < most for name in ("MAX_TEXT_CHUNK", "MAX_TEXT_MEMORY"))


@functools.lru_cache(8)
def _inflate(profile: bytes) -> bytes | None:
    try:
        return zlib.decompress(profile)
    except zlib.error:  # zlib is a little stricter than libdeflate
        return None
