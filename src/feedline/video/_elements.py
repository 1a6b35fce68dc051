"""Walks the boxes of MP4 and the elements of Matroska, for the few facts that PyAV does not pass on."""

from collections.abc import Iterator
from typing import NamedTuple

from feedline.storage._media import Media

SEGMENT = b"\x18\x53\x80\x67"  # the Matroska element that holds all but the header


class Element(NamedTuple):
    kind: bytes
    start: int  # of its contents
    stop: int  # as declared, so it may lie past the end of the file


def boxes(media: Media, start: int, stop: int) -> Iterator[Element]:
    """A box is a size, a kind and the contents."""
    while start < stop and len(header := bytes(media.read(start, 16))) >= 8:
        size, width = int.from_bytes(header[:4]), 8
        if size == 1:
            size, width = int.from_bytes(header[8:]), 16
        if 0 < size < 8 or (size == 0 and width == 16):
            return
        end = start + size if size else stop
        yield Element(header[4:8], start + width, end)
        start = end


def elements(media: Media, start: int, stop: int) -> Iterator[Element]:
    """An element is a kind, a size and the contents. One of unknown size gives way to the elements in it."""
    while start < stop and (header := bytes(media.read(start, 12))):
        kind = header[: _width(header)]
        width = _width(header[len(kind) :] or b"\x80")
        if len(kind) > 4 or width > 8:
            return
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(header[len(kind) : len(kind) + width]) & unknown
        start += len(kind) + width
        if size != unknown:
            yield Element(kind, start, start + size)
            start += size


def _width(number: bytes) -> int:
    """Matroska's numbers give their length by the place of their first set bit."""
    return 9 - number[0].bit_length()
