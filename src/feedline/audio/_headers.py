"""Compares the size in an uncompressed file's header with the file. libsndfile takes the smaller, and says nothing."""

import re
from typing import Literal

from feedline.audio._recording import truncated
from feedline.storage._media import Media

UNCOMPRESSED = re.compile(rb"(RIFF|RIFX|RF64)....WAVE|riff\x2e\x91|FORM....AIF[FC]|\.snd|caff|NIST_1A", re.S)

_CHUNK_OR_TAG = re.compile(rb"\0?(ID3|TAG|APETAGEX|LIST|RIFF|id3 )")
_LONGEST_PADDING = 4096
_MOST_CHUNKS = 4096


def check_size(media: Media, offset: int) -> bytes:
    """Raises if the file, which starts at `offset`, is truncated. Returns a header to use for one with a wrong size."""
    head = bytes(media.read(offset, 1024))
    if head.startswith((b"RIFF", b"RIFX")):
        return _check_wav(media, offset, "little" if head.startswith(b"RIFF") else "big")
    _require(media, offset + _declared_size(media, head))
    return b""


def _require(media: Media, size: int) -> None:
    if size > media.size:
        raise truncated(media, media.size, size, "bytes")


def _is_placeholder(size: int) -> bool:
    """A writer that cannot seek back leaves a size close to the largest that 31 or 32 bits hold."""
    return 0x7F000000 <= size <= 0x80010000 or size >= 0xFFFF0000


def _check_wav(media: Media, offset: int, order: Literal["little", "big"]) -> bytes:
    start = offset + 12
    for _ in range(_MOST_CHUNKS):
        _require(media, start + 8)
        header, start = bytes(media.read(start, 8)), start + 8
        size = int.from_bytes(header[4:], order)
        if header.startswith(b"data"):
            break
        start += size + size % 2
        if not re.fullmatch(rb"[ -~]{4}", header[:4]):
            return b""  # libsndfile finds its way past a chunk that lacks its padding
    else:
        return b""
    if not _is_placeholder(size):
        _require(media, start + size)
    rest = media.size - start - size
    if rest <= (_LONGEST_PADDING if size else 0) or _CHUNK_OR_TAG.match(media.read(start + size, 9)):
        return b""
    outer = int.from_bytes(media.read(offset + 4, 4), order)
    if size and offset + outer > start + size:  # the header counts what follows the samples as other chunks
        return b""
    # The header went out before the samples did.
    head = bytearray(media.read(offset, start - offset))
    head[4:8] = min(media.size - offset - 8, 0xFFFFFFFF).to_bytes(4, order)
    head[-4:] = min(media.size - start, 0xFFFFFFFF).to_bytes(4, order)
    return bytes(head)


def _declared_size(media: Media, head: bytes) -> int:
    """A lower bound, which is 0 where the header does not say."""
    if head.startswith(b"RF64"):
        return _known(int.from_bytes(head[20:28], "little", signed=True))
    if head.startswith(b"riff"):  # Wave64
        return _known(int.from_bytes(head[16:24], "little", signed=True))
    if head.startswith(b"FORM"):  # some writers count these first 8 bytes too
        return 0 if _is_placeholder(size := int.from_bytes(head[4:8])) else size
    if head.startswith(b".snd"):
        return 0 if _is_placeholder(size := int.from_bytes(head[8:12])) else int.from_bytes(head[4:8]) + size
    if head.startswith(b"caff"):
        return _end_of_caf(media)
    fields = dict(re.findall(rb"sample_(count|n_bytes) -\w+ (\d{1,18})", head))
    channels = re.search(rb"channel_count -i (\d{1,4})", head)
    if len(fields) < 2 or channels is None or b"embedded-" in head:  # which means compressed
        return 0
    return len(head) + int(fields[b"count"]) * int(fields[b"n_bytes"]) * int(channels[1])


def _known(size: int) -> int:
    return size if 0 < size < 2**62 else 0


def _end_of_caf(media: Media) -> int:
    """A chunk is a kind, a size and the contents. The last may have the size -1."""
    end = 8
    while end + 12 <= media.size and (size := int.from_bytes(media.read(end + 4, 8), signed=True)) >= 0:
        end += 12 + size
    return end
