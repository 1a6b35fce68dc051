"""Reads the borders that a container tells players to cut off. The decoder cuts those that the codec declares."""

import itertools
import struct
from collections.abc import Iterable, Iterator
from fractions import Fraction

from feedline.storage._media import Media
from feedline.video._elements import SEGMENT, Element, boxes, elements

NO_CROP = [0, 0, 0, 0]

_SAMPLE_ENTRY_BYTES = 78  # before the boxes in it
_TRACKS = b"\x16\x54\xae\x6b"
_TRACK, _VIDEO = b"\xae", b"\xe0"
_PIXEL_CROPS = (b"\x54\xbb", b"\x54\xaa", b"\x54\xcc", b"\x54\xdd")


def declared_crop(media: Media, demuxer: str, ordinal: int, height: int, width: int) -> list[int]:
    """Top, bottom, left and right, for the video track number `ordinal`. As in FFmpeg, a crop must fit to count."""
    if demuxer not in ("mov", "matroska"):
        return NO_CROP
    crops = _clean_apertures(media) if demuxer == "mov" else _pixel_crops(media)
    top, bottom, left, right = crop = next(itertools.islice(crops, ordinal, None), NO_CROP)
    return crop if min(crop) >= 0 and top + bottom < height and left + right < width else NO_CROP


def _first(found: Iterable[Element], kind: bytes) -> Element:
    return next((element for element in found if element.kind == kind), Element(kind, 0, 0))


def _box(media: Media, parent: Element, *path: bytes) -> Element:
    for kind in path:
        parent = _first(boxes(media, parent.start, parent.stop), kind)
    return parent


def _clean_apertures(media: Media) -> Iterator[list[int]]:
    movie = _first(boxes(media, 0, media.size), b"moov")
    for track in boxes(media, movie.start, movie.stop):
        if track.kind == b"trak" and bytes(media.read(_box(media, track, b"mdia", b"hdlr").start + 8, 4)) == b"vide":
            table = _box(media, track, b"mdia", b"minf", b"stbl", b"stsd")
            entry = next(boxes(media, table.start + 8, table.stop), table)
            clap = _first(boxes(media, entry.start + _SAMPLE_ENTRY_BYTES, entry.stop), b"clap")
            if min(clap.stop, media.size) - clap.start < 32:
                yield NO_CROP
                continue
            width, height = struct.unpack(">2H", media.read(entry.start + 24, 4))
            terms = struct.unpack(">8i", media.read(clap.start, 32))
            if min(terms[1::2]) <= 0:
                yield NO_CROP
                continue
            across, down, right, lower = map(Fraction, terms[::2], terms[1::2])
            yield [*_borders(height, down, lower), *_borders(width, across, right)]


def _borders(whole: int, kept: Fraction, shift: Fraction) -> tuple[int, int]:
    """The aperture is given by its length and by how far its middle lies from the picture's."""
    first = (whole - kept) / 2 + shift
    return int(first), whole - int(first + kept)


def _pixel_crops(media: Media) -> Iterator[list[int]]:
    tracks = _tracks(media)
    for track in elements(media, tracks.start, tracks.stop):
        video = _first(elements(media, track.start, track.stop), _VIDEO) if track.kind == _TRACK else None
        if video and video.stop:
            found = {kind: (start, min(stop - start, 8)) for kind, start, stop in elements(media, *video[1:])}
            yield [int.from_bytes(media.read(*found[kind])) if kind in found else 0 for kind in _PIXEL_CROPS]


def _tracks(media: Media) -> Element:
    inside = itertools.chain.from_iterable(
        elements(media, *element[1:]) if element.kind == SEGMENT else [element]
        for element in elements(media, 0, media.size)
    )
    return _first(inside, _TRACKS)
