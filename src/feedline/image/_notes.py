"""Removes metadata that no pixel depends on from PNG and JPEG files."""

import zlib

_PNG = b"\x89PNG\r\n\x1a\n"
_JPEG = b"\xff\xd8"
_ADOBE, _COMMENT, _SCAN = 0xEE, 0xFE, 0xDA
_MOST_PARTS = 100_000


def without_notes(data: bytes) -> bytes:
    """Keeps EXIF, for its orientation, and whatever follows a part that cannot be stepped over."""
    if data.startswith(_PNG):
        return _bare_png(data)
    return _bare_jpeg(data) if data.startswith(_JPEG) else data


def _bare_png(data: bytes) -> bytes:
    kept, at = [_PNG], len(_PNG)
    for _ in range(_MOST_PARTS):
        end = at + 12 + int.from_bytes(data[at : at + 4])
        if end > len(data):
            break
        kind = data[at + 4 : at + 8]
        is_sound_exif = kind == b"eXIf" and zlib.crc32(data[at + 4 : end - 4]) == int.from_bytes(data[end - 4 : end])
        if kind[:1].isupper() or is_sound_exif:
            kept.append(data[at:end])
        at = end
    return b"".join([*kept, data[at:]])


def _bare_jpeg(data: bytes) -> bytes:
    kept, at = [_JPEG], len(_JPEG)
    for _ in range(_MOST_PARTS):
        if at + 4 > len(data) or data[at] != 0xFF or data[at + 1] in (_SCAN, 0xFF):
            break
        code, end = data[at + 1], at + 2 + int.from_bytes(data[at + 2 : at + 4])
        body = data[at + 4 : end]
        # Whole JFIF and Adobe segments decide the colour space.
        matters = body.startswith(b"Exif\0\0") or (len(body) >= 12 and (code == _ADOBE or body.startswith(b"JFIF\0")))
        if matters or not (0xE0 <= code <= 0xEF or code == _COMMENT):
            kept.append(data[at:end])
        at = end
    return b"".join([*kept, data[at:]])
