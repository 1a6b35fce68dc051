"""Finds a picture's upright size in as little of its file as it can, by the rules of the decoder that would take it."""

import io
import struct
import zlib
from collections.abc import Callable
from typing import Any

from feedline._native import image as native
from feedline.errors import SampleError
from feedline.image._batch import BatchDecoder, Size
from feedline.image._inputs import get_file
from feedline.image._render import Renderer

_PNG = b"\x89PNG\r\n\x1a\n"
_MOST_PIXELS = 200_000_000  # of a picture that must be decoded to be measured, as by `Decode`'s default
_LEAST_READ = 1 << 14
_MOST_CHUNKS = 10_000
_MOST_GUESSES = 6  # past which one read of a whole PNG is cheaper than a read for each chunk
_ORIENTING_WORDS = (b"eXIf", b"exif", b"xmp")  # the chunk, and parts of the keywords of texts that act like it
_FRAMING = 12  # a PNG chunk's length, kind and checksum
_WEBP_NOTES = 0x0C  # the flags for EXIF and XMP

_PLAIN = Renderer()


class PartlyReadFile(io.RawIOBase):
    """A file of which `head` is at hand. `fetch(start, stop)` gives any other range."""

    def __init__(self, head: Any, size: int, fetch: Callable[[int, int], bytes] | None = None) -> None:
        self.head, self.size, self._fetch = head, size, fetch
        self._window, self._position = (0, b""), 0

    def extend_head(self) -> bool:
        """False once it is the whole file."""
        if self._fetch is None or len(self.head) == self.size:
            return False
        self.head += self._fetch(len(self.head), min(5 * len(self.head), self.size))
        return True

    def between(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        if stop <= max(start, len(self.head)) or self._fetch is None:
            return bytes(self.head[start:stop])
        at, data = self._window
        if not at <= start < stop <= at + len(data):
            at, data = self._window = start, self._fetch(start, min(max(stop, start + _LEAST_READ), self.size))
        return data[start - at : stop - at]

    def read(self, size: int | None = -1, /) -> bytes:
        data = self.between(self._position, self.size if size is None or size < 0 else self._position + size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = max((0, self._position, self.size)[whence] + offset, 0)
        return self._position


def measure_headers(file: PartlyReadFile, orient: bool) -> Size | None:
    """`None` where they leave any doubt."""
    start = bytes(file.head[:32])
    if start.startswith(b"\xff\xd8\xff"):
        while (size := native.jpeg_size(file.head, orient, 2**62)) is None and file.extend_head():
            pass
        return size
    if start.startswith(_PNG):
        return _measure_png(file, orient)
    if start.startswith(b"RIFF") and start[8:12] == b"WEBP" and (size := _measure_webp(start, orient)):
        return size
    from feedline.image import _pillow

    return _pillow.measure(file, orient=orient)


def measure_image(image: Any, orient: bool) -> Size:
    """For anything that `Decode` takes."""
    file = get_file(image)
    size = None if file is None else measure_headers(PartlyReadFile(file, len(file)), orient)
    return size or _measure_by_decoding(image, orient)


def _measure_by_decoding(image: Any, orient: bool) -> Size:
    """A sound JPEG or PNG is still spared the decoding."""
    return BatchDecoder(orient, False, _MOST_PIXELS).open(_PLAIN, image)[1]


def _measure_webp(start: bytes, orient: bool) -> Size | None:
    """Pillow would read the whole file. That is needed only for the notes at its end, which a flag announces."""
    kind, body = start[12:16], start[20:]
    if len(body) < 10:
        return None
    if kind == b"VP8 " and body[3:6] == b"\x9d\x01\x2a":
        width, height = (side & 0x3FFF for side in struct.unpack("<2H", body[6:10]))
    elif kind == b"VP8L" and body[0] == 0x2F:
        width, height = (1 + (int.from_bytes(body[1:5], "little") >> at & 0x3FFF) for at in (0, 14))
    elif kind == b"VP8X" and not (orient and body[0] & _WEBP_NOTES):
        width, height = (1 + int.from_bytes(body[at : at + 3], "little") for at in (4, 7))
    else:
        return None
    return (height, width) if height and width else None


def _measure_png(file: PartlyReadFile, orient: bool) -> Size | None:
    frame = file.between(len(_PNG), len(_PNG) + _FRAMING + 13)
    if len(frame) < 16 or frame != _chunk(b"IHDR", frame[8:-4]):
        return None
    width, height = struct.unpack(">2I", frame[8:16])
    if not (0 < width < 2**31 and 0 < height < 2**31):
        return None
    if not orient:
        return height, width
    if (notes := _find_png_notes(file, len(_PNG) + len(frame))) is None:
        return None
    if not any(word in part for part in notes for word in _ORIENTING_WORDS):
        return height, width
    # Which note wins, and what damage does, is left to the decoders: they get the same notes around two pixels.
    frame, pixels = _chunk(b"IHDR", struct.pack(">2I5B", 2, 1, 8, 0, 0, 0, 0)), _chunk(b"IDAT", zlib.compress(bytes(3)))
    try:
        is_turned = _measure_by_decoding(_PNG + frame + notes[0] + pixels + notes[1] + _chunk(b"IEND"), True) == (2, 1)
    except SampleError:
        return None
    return (width, height) if is_turned else (height, width)


def _chunk(kind: bytes, body: bytes = b"") -> bytes:
    return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def _find_png_notes(file: PartlyReadFile, at: int) -> tuple[bytes, bytes] | None:
    """The chunks that do not concern pixels: those before the pixels, and those after."""
    before: list[bytes] = []
    after: list[bytes] = []
    notes, guesses = before, 0
    for _ in range(_MOST_CHUNKS):
        if len(start := file.between(at, at + 8)) < 8:
            return None
        kind, step = start[4:], _FRAMING + int.from_bytes(start[:4])
        if kind == b"IEND":
            return b"".join(before), b"".join(after)
        if kind == b"acTL" or not kind.isalpha():
            return None
        if kind == b"IDAT":
            notes, guesses = after, guesses + (at > len(file.head))
            if guesses > _MOST_GUESSES:
                return None
            # Encoders cut the pixels into equal chunks, so the last one's place can be guessed.
            last = at + (file.size - _FRAMING - at) // step * step
            if last > at + step and file.between(last + 4, last + 8) == b"IDAT":
                at = last
                continue
        elif kind[:1].islower() and kind != b"tRNS":
            notes.append(file.between(at, at + step))
        at += step
    return None
