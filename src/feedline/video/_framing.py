"""Reads how long a container's own framing says that the file is."""

import re
import struct
import uuid
from itertools import islice

from feedline.storage._media import Media
from feedline.video._elements import SEGMENT, boxes, elements

_ASF_FILE_PROPERTIES = uuid.UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
_FLV_FILE_SIZE = re.compile(rb"\0\x08filesize\0(.{8})", re.S)
_OGG_PAGE, _MPEG_PACK = b"OggS\0", b"\0\0\1\xba"
_LONGEST_TAIL = 2**17  # holds the start of the last Ogg page or MPEG packet, whose lengths have 16 bits


def declared_size(media: Media, head: bytes) -> int:
    """A lower bound, which is 0 if the container does not say. `head` is the start of the file."""
    if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        return _end_of_boxes(media)
    if head.startswith(b"\x1a\x45\xdf\xa3"):
        return _end_of_segment(media)
    if head.startswith(b"RIFF"):
        size = int.from_bytes(head[4:8], "little")
        return 0 if size == 0xFFFFFFFF else 8 + size
    if head.startswith(b"FLV") and (match := _FLV_FILE_SIZE.search(head)):
        (stated,) = struct.unpack(">d", match[1])
        return int(stated) if 0 < stated < 2**63 else 0
    if head.startswith(b"\x30\x26\xb2\x75") and (at := head.find(_ASF_FILE_PROPERTIES)) >= 0:
        broadcast = int.from_bytes(head[at + 88 : at + 89]) & 1
        return 0 if broadcast else int.from_bytes(head[at + 40 : at + 48], "little")
    if head.startswith(_OGG_PAGE):
        return _end_of_pages(media)
    if head.startswith(_MPEG_PACK):
        return _end_of_packs(media)
    for sync, step in ((0, 188), (4, 192)):  # MPEG-TS, and M2TS with a time before each packet
        if head[sync::step][:5] == b"GGGGG":
            return -(-media.size // step) * step
    return 0


def _end_of_boxes(media: Media) -> int:
    # Some cameras append data of their own, which is not a box.
    ends = [stop for kind, _, stop in boxes(media, 0, media.size) if kind in (b"mdat", b"moov", b"moof")]
    return max(ends, default=0)


def _end_of_segment(media: Media) -> int:
    """Matroska is a header element and then a segment element."""
    return next((stop for kind, _, stop in islice(elements(media, 0, media.size), 2) if kind == SEGMENT), 0)


def _from_last(media: Media, mark: bytes) -> bytes:
    tail = bytes(media.read(max(media.size - _LONGEST_TAIL, 0), _LONGEST_TAIL))
    return tail[tail.rfind(mark) :] if mark in tail else b""


def _end_after(media: Media, last: bytes, length: int, mark: bytes) -> int:
    """`last` runs from a unit of `length` bytes to the end of the file, which may be inside the next one's `mark`."""
    begun = len(last) > length and mark.startswith(last[length:])
    return media.size - len(last) + length + begun * len(mark) if last else 0


def _end_of_pages(media: Media) -> int:
    """An Ogg page has 27 bytes that end with a count, that many sizes, and the contents."""
    page = _from_last(media, _OGG_PAGE)
    count = int.from_bytes(page[26:27])
    return _end_after(media, page, 27 + count + sum(page[27 : 27 + count]), _OGG_PAGE)


def _end_of_packs(media: Media) -> int:
    """An MPEG program stream's pack is a header and then packets: each is a 4-byte id, a size and the contents."""
    pack = _from_last(media, _MPEG_PACK)
    second_version = int.from_bytes(pack[4:5]) >> 6 == 1
    end = 14 + (int.from_bytes(pack[13:14]) & 7) if second_version else 12
    while b"\0\0\1\xbb" <= pack[end : end + 4] <= b"\0\0\1\xff":
        end += 6 + int.from_bytes(pack[end + 4 : end + 6])
    return _end_after(media, pack, end, _MPEG_PACK)
