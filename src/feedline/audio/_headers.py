"""Compares the size in an uncompressed file's header with the file. libsndfile takes the smaller, and says nothing."""

import re
from typing import Literal, NamedTuple, TypeAlias

from feedline.audio._recording import truncated
from feedline.storage._media import Media

UNCOMPRESSED = re.compile(rb"(RIFF|RIFX|RF64)....WAVE|riff\x2e\x91|FORM....AIF[FC]|\.snd|caff|NIST_1A", re.S)

ByteOrder: TypeAlias = Literal["little", "big"]

_CHUNK_KIND = re.compile(rb"[ -~]{4}")
_CAF_CHUNK = re.compile(rb"[a-z]{4}\0\0\0.{5}", re.S)
_CHUNK_OR_TAG = re.compile(rb"\0?(ID3|TAG|APETAGEX|LIST|RIFF|id3 |FORM|[a-z]{4}\0{4})")  # the last is CAF's
_LONGEST_PADDING = 4096
_MOST_CHUNKS = 4096


class SizeField(NamedTuple):
    """A number in a header, which says how many bytes follow `start`. Places count from the start of the file."""

    at: int
    width: int
    start: int


def check_size(media: Media, offset: int) -> bytes:
    """Raises if the file, which starts at `offset`, is truncated. Returns a header to use for one with a wrong size."""
    head = bytes(media.read(offset, 1024))
    _require(media, offset + _declared_size(media, head))
    order: ByteOrder = "little" if head.startswith((b"RIFF", b"RF64")) else "big"
    outer, empty = None, 0
    if head.startswith(b".snd"):
        inner: SizeField | None = SizeField(offset + 8, 4, offset + max(int.from_bytes(head[4:8]), 24))
    elif head.startswith(b"caff"):
        inner, empty = _find_chunk(media, offset + 8, b"data", 8, order), 4
    elif head.startswith(b"FORM"):
        inner, empty = _find_chunk(media, offset + 12, b"SSND", 4, order), 8
        outer = SizeField(offset + 4, 4, offset + 8)
    elif head.startswith(b"RF64"):
        chunk = _find_chunk(media, offset + 12, b"data", 4, order) if head[12:16] == b"ds64" else None
        inner, outer = chunk and SizeField(offset + 28, 8, chunk.start), SizeField(offset + 20, 8, offset + 8)
    elif head.startswith(b"RIF"):
        inner, outer = _find_chunk(media, offset + 12, b"data", 4, order), SizeField(offset + 4, 4, offset + 8)
    else:  # libsndfile reads the others to the end of the file
        return b""
    if inner is None or not _is_unfinished(media, inner, outer, order, empty):
        return b""
    mended = bytearray(media.read(offset, inner.start - offset))
    for at, width, start in filter(None, (inner, outer)):
        mended[at - offset : at - offset + width] = min(media.size - start, 256**width - 1).to_bytes(width, order)
    return bytes(mended)


def _require(media: Media, size: int) -> None:
    if size > media.size:
        raise truncated(media, media.size, size, "bytes")


def _is_placeholder(size: int) -> bool:
    """A writer that cannot seek back leaves a size close to the largest that 31, 32 or 63 bits hold."""
    return 0x7F000000 <= size <= 0x80010000 or 0xFFFF0000 <= size <= 0xFFFFFFFF or size >= 2**62


def _find_chunk(media: Media, start: int, kind: bytes, width: int, order: ByteOrder) -> SizeField | None:
    """A chunk is a kind, a size and the contents. Those with narrow sizes are padded to an even length."""
    for _ in range(_MOST_CHUNKS):
        _require(media, start + 4 + width)
        header, start = bytes(media.read(start, 4 + width)), start + 4 + width
        if header.startswith(kind):
            return SizeField(start - width, width, start)
        if not _CHUNK_KIND.match(header):
            break  # libsndfile finds its way past a chunk that lacks its padding
        size = int.from_bytes(header[4:], order)
        start += size + size % 2 * (width == 4)
    return None


def _is_unfinished(media: Media, inner: SizeField, outer: SizeField | None, order: ByteOrder, empty: int) -> bool:
    """Whether the header went out before the samples did, so that more follow than it states. Raises if fewer do."""
    size = int.from_bytes(media.read(inner.at, inner.width), order)
    end, has_samples = inner.start + size, size > empty
    _require(media, inner.start if _is_placeholder(size) else end)
    if media.size - end <= _LONGEST_PADDING * has_samples or _CHUNK_OR_TAG.match(media.read(end, 9)):
        return False
    # The size of the whole counts what follows the samples as other chunks.
    counted = outer.start + int.from_bytes(media.read(outer.at, outer.width), order) if outer else 0
    return not (has_samples and counted > end + 8)


def _declared_size(media: Media, head: bytes) -> int:
    """A lower bound, which is 0 where the header does not say."""
    if head.startswith(b"RF64"):
        return _known(int.from_bytes(head[20:28], "little", signed=True))
    if head.startswith(b"riff"):  # Wave64
        return _known(int.from_bytes(head[16:24], "little", signed=True))
    if head.startswith(b"FORM"):  # some writers count these first 8 bytes too
        return 0 if _is_placeholder(size := int.from_bytes(head[4:8])) else size
    if head.startswith(b"caff"):
        return _end_of_caf(media)
    if not head.startswith(b"NIST"):
        return 0
    fields = dict(re.findall(rb"sample_(count|n_bytes) -\w+ (\d{1,18})", head))
    channels = re.search(rb"channel_count -i (\d{1,4})", head)
    if len(fields) < 2 or channels is None or b"embedded-" in head:  # which means compressed
        return 0
    return len(head) + int(fields[b"count"]) * int(fields[b"n_bytes"]) * int(channels[1])


def _known(size: int) -> int:
    return size if 0 < size < 2**62 else 0


def _end_of_caf(media: Media) -> int:
    """Where its chunks end. The last may have the size -1, or be followed by samples that it does not count."""
    end = 8
    while _CAF_CHUNK.match(header := media.read(end, 12)):
        end += 12 + int.from_bytes(header[4:])
    return end
