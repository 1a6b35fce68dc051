"""Vorbis and Opus in Ogg. libsndfile decodes them, but passes over lost pages and seeks only roughly."""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from feedline.audio._recording import LEAD_SECONDS, NEAR_START_SECONDS, Samples
from feedline.audio._sndfile import SMALL_BYTES, SndfileRecording
from feedline.plan._lanes import bit_reversal
from feedline.storage._media import Media, bad_media

MARK = b"OggS\0"

_HEADER = struct.Struct("<5xBqIIIB")
_LONGEST_PAGE = 27 + 255 + 255 * 255
_FIRST, _LAST = 2, 4  # the flags of a stream's first and last page
_REVERSED_BITS = bytes(bit_reversal(256).tolist())
_LONGEST_VORBIS_BLOCK = 8192
_OPUS_RATE = 48_000  # in which its pages count


class Page(NamedTuple):
    start: int
    stop: int
    flags: int
    granule: int  # the samples up to its last whole packet, or -1
    serial: int
    number: int


def _page_at(media: Media, start: int) -> Page | None:
    """`None` unless a whole page with the right checksum starts there."""
    head = media.read(start, 27 + 255)
    if len(head) < _HEADER.size or head[: len(MARK)] != MARK:
        return None
    flags, granule, serial, number, checksum, count = _HEADER.unpack_from(head)
    size = 27 + count + sum(head[27 : 27 + count])
    data = bytearray(media.read(start, size))
    data[22:26] = bytes(4)
    # Ogg's checksum is zlib's with all bits in the opposite order, and none inverted.
    found = zlib.crc32(data.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    if len(data) < size or found.to_bytes(4, "little").translate(_REVERSED_BITS) != checksum.to_bytes(4):
        return None
    return Page(start, start + size, flags, granule, serial, number)


def _pages_before(media: Media, stop: int) -> Iterator[Page]:
    """The whole pages that start shortly before `stop`, from the last one back."""
    start = max(stop - 2 * _LONGEST_PAGE, 0)
    data = bytes(media.read(start, stop - start))
    at = len(data)
    while (at := data.rfind(MARK, 0, at)) >= 0:
        if page := _page_at(media, start + at):
            yield page


def is_one_stream(media: Media) -> bool:
    """Whether it is Vorbis or Opus alone, with no other stream beside or after it. Raises if it is truncated."""
    first, last = _page_at(media, 0), next(_pages_before(media, media.size), None)
    if first is None or last is None:
        raise bad_media(media, "is truncated or damaged: its first or last Ogg page is incomplete")
    rest = bytes(media.read(last.stop, len(MARK)))
    if not last.flags & _LAST or (rest and MARK.startswith(rest)):
        raise bad_media(
            media,
            "is truncated: its Ogg stream has no last page",
            "replace the file, or if it is a recording that was never closed, copy it with `ffmpeg -i IN -c copy OUT`",
        )
    # Files that were joined have different serial numbers as a rule, but a writer may give every file the same.
    if media.size <= SMALL_BYTES and bytes(media.read(0, media.size)).count(MARK + bytes([_FIRST])) > 1:
        return False
    second = _page_at(media, first.stop)
    is_known = bytes(media.read(28, 7)) in (b"\x01vorbis", b"OpusHea")
    return is_known and second is not None and first.serial == second.serial == last.serial


def check_pages(media: Media, start: int, stop: int, *, chained: bool = False) -> None:
    """Raises if a page between these bytes is damaged or missing. If `chained`, one stream may follow another."""
    media.expect(at := max(start - 2 * _LONGEST_PAGE, 0), stop + _LONGEST_PAGE - at)
    page = next(_pages_before(media, start + len(MARK)), None)
    numbers: dict[int, int] = {}
    while page is not None:
        if page.flags & _FIRST and numbers and not chained:
            raise bad_media(media, "is several Ogg files with one serial number", "split it, or encode it again")
        if not page.flags & _FIRST and numbers.get(page.serial, page.number) != page.number:
            break
        numbers[page.serial] = page.number + 1
        if page.stop >= stop or (page.flags & _LAST and media.read(page.stop, len(MARK)) != MARK):
            return
        at, page = page.stop, _page_at(media, page.stop)
    raise bad_media(media, f"is damaged: an Ogg page near byte {at:,} is missing or fails its checksum")


class OggRecording(SndfileRecording):
    has_vorbis_order = True

    def read(self, start: int, stop: int) -> Samples:
        with self._naming_failures():
            first = start and (self._opus_start(start, stop) if self.codec == "OPUS" else self._vorbis_start(start))
            self._reach(first)
            # libsndfile has read ahead of the samples that it has given, by a page at most.
            position = max(self._file.tell() - _LONGEST_PAGE, 0) if first else 0
            self._skip(first, start)
            samples = self._take(start, stop)
            check_pages(self._media, position, self._media.size if stop == self.length else self._file.tell())
        return samples

    def _vorbis_start(self, start: int) -> int:
        """The last page ends early, and a seek into it is off by what was cut."""
        granules = (page.granule for page in _pages_before(self._media, self._media.size) if page.granule >= 0)
        last, before = next(granules, 0), next(granules, 0)
        return max(min(start, self.length - (last - before) - _LONGEST_VORBIS_BLOCK), 0)

    def _opus_start(self, start: int, stop: int) -> int:
        if start <= NEAR_START_SECONDS * self.rate and _has_speech_mode(self._media, stop * _OPUS_RATE // self.rate):
            return 0
        return max(start - LEAD_SECONDS * self.rate, 0)


def _has_speech_mode(media: Media, granule: int) -> bool:
    """Whether an Opus packet up to there is in a mode that uses SILK, which its first byte tells."""
    page, is_new = _page_at(media, 0), True
    while page is not None:
        data = bytes(media.read(page.start, page.stop - page.start))
        at = 27 + data[26]
        for size in data[27:at]:
            if is_new and size and page.granule and data[at] < 128 and not data.startswith(b"Opus", at):
                return True
            at, is_new = at + size, size < 255
        page = _page_at(media, page.stop) if page.granule < granule else None
    return False
