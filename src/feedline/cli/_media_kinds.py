"""Tells `"images"`, `"videos"` and `"audio"` apart, by a file's name or by its first bytes."""

import os
import re

from feedline.cli._target import guess_media_kind
from feedline.storage._urls import is_url
from feedline.workers.serialization._pillow_plugins import plugin_suffixes

OTHER = "other"  # known to be something that no command decodes

_BARE_VIDEO_SUFFIXES = {".nut", ".ivf", ".dv", ".vob", ".h264", ".264", ".h265", ".hevc", ".m2v", ".obu"}
_HEIC = re.compile(rb"....ftyp(hei|hev|mif1|msf1)", re.S)
_MAGIC = {
    "images": re.compile(
        rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*|....ftypavi|\0\0\0\x0cjP  ", re.S
    ),
    "audio": re.compile(rb"(RIFF|RF64)....WAVE|fLaC|OggS\0|ID3[\x02-\x04]\0|FORM....AIF[FC]|....ftypM4[AB]", re.S),
    "videos": re.compile(rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI |FLV\x01", re.S),
    OTHER: re.compile(rb"%PDF|PK\x03\x04|\x93NUMPY|\x1f\x8b\x08|\x89HDF|<svg|v/1\x01|\xff\x0a|.{128}DICM", re.S),
}


def suffix_of(name: str) -> str:
    return os.path.splitext(name.partition("?")[0] if is_url(name) else name)[1].lower()


def kind_by_name(name: str) -> str | None:
    suffix = suffix_of(name)
    if suffix in _BARE_VIDEO_SUFFIXES:
        return "videos"
    return guess_media_kind(name) or ("images" if suffix in plugin_suffixes() else None)


def kind_by_contents(data: bytes) -> str | None:
    if _HEIC.match(data):
        return OTHER if needs_a_plugin(data) else "images"
    return next((kind for kind, magic in _MAGIC.items() if magic.match(data)), None)


def needs_a_plugin(data: bytes) -> bool:
    """A training script can read such an image, though this process cannot."""
    return bool(_HEIC.match(data)) and b"avif" not in data[:64] and ".heic" not in plugin_suffixes()
