"""How a video ends: at the time that its container states, or with signs that it was cut short."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.storage._media import Media
from feedline.video._container import open_container, packets_of, prepare_decoder, pyav
from feedline.video._decoder import decode_in_order, demux_from
from feedline.video._display import demuxer_of
from feedline.video._elements import SEGMENT, elements
from feedline.video._index import VideoIndex
from feedline.video._pixels import checksum

_RAW_STREAMS = {"h264", "hevc", "m4v", "mpegvideo"}
_MPEG_STREAMS = {"mpegts", "mpeg", *_RAW_STREAMS}
_DV_FRAME_BYTES = (120_000, 144_000)
_MXF_HEADER = bytes.fromhex("060e2b34020501010d0102010102")
_NUT_INDEX = bytes.fromhex("4e58dd672f23e64e")
_LAST_FRAMES = 8


def stated_end(container: Any, stream: Any) -> float | None:
    """In seconds, which alone tells how long the last frame is shown. Other containers' times may be estimates."""
    demuxer = demuxer_of(container)
    if demuxer in ("mov", "gif") and stream.duration:
        return float(((stream.start_time or 0) + stream.duration) * stream.time_base)
    if demuxer == "matroska" and container.duration:
        longest = float(container.duration / pyav().time_base)  # of all its streams
        if tag := re.fullmatch(r"(\d{1,9}):(\d\d):(\d\d\.\d+)", stream.metadata.get("DURATION", "")):
            return min(int(tag[1]) * 3600 + int(tag[2]) * 60 + float(tag[3]), longest)
        return longest if len(container.streams) == 1 else None
    return None


def signs_of_a_cut(media: Media, demuxer: str, index: VideoIndex) -> dict[str, str]:
    """Findings: `"cut"` where that is certain, and `"unfinished"` where a writer may have left the file so."""
    if demuxer == "gif":
        return _gif_ending(media)
    if demuxer == "nut" and not _has_nut_index(media):
        return {"unfinished": "it lacks the index that ends a NUT file"}
    if _ends_inside_a_frame(media, demuxer, index):
        return {"cut": "it ends before its data does"}
    if demuxer in _MPEG_STREAMS and _ends_without_a_frame(index):
        return {"unfinished": "its last packet holds no whole frame"}
    if demuxer == "mpegts" and _ends_with_a_gap(index):
        return {"unfinished": "frames are missing just before its last one"}
    return {}


def _ends_inside_a_frame(media: Media, demuxer: str, index: VideoIndex) -> bool:
    if demuxer == "yuv4mpegpipe":
        last = index.packets[-1]
        return bytes(media.read(int(last["offset"] + last["size"]), 1)) == b"F"  # of the next FRAME
    if demuxer == "dv":
        return all(media.size % size for size in _DV_FRAME_BYTES)
    if demuxer == "mxf":
        return _mxf_footer(media) >= media.size
    if demuxer == "matroska":
        return _ends_inside_an_element(media)
    return demuxer in _MPEG_STREAMS and _last_packet_is_cut(media, index)


def _gif_ending(media: Media) -> dict[str, str]:
    """A GIF is a header, then extensions and images, which both end in a chain of short blocks, then a semicolon."""

    def byte(at: int) -> int:
        return int.from_bytes(media.read(at, 1))

    def palette_bytes(at: int) -> int:
        return 6 << (byte(at) & 7) if byte(at) & 128 else 0

    if bytes(media.read(media.size - 2, 2)) == b"\0;":
        return {}
    at = 13 + palette_bytes(10)
    while (mark := byte(at)) in b"!,":
        at += 2 if mark == ord("!") else 11 + palette_bytes(at + 9)
        while length := byte(at):
            at += 1 + length
        at += 1
    if at > media.size:
        return {"cut": "it ends before its data does"}
    return {} if mark == ord(";") else {"unfinished": "it lacks the mark that ends a GIF"}


def _has_nut_index(media: Media) -> bool:
    """The last 12 bytes are the index's distance from the end, and a checksum."""
    distance = int.from_bytes(media.read(media.size - 12, 8))
    return distance <= media.size and media.read(media.size - distance, 8) == _NUT_INDEX


def _mxf_footer(media: Media) -> int:
    """Where the header partition says that the footer starts; 0 if it does not say."""
    head = bytes(media.read(0, 64))
    if not head.startswith(_MXF_HEADER):
        return 0
    at = 17 + (head[16] & 127 if head[16] & 128 else 0) + 24
    return int.from_bytes(head[at : at + 8])


def _ends_inside_an_element(media: Media) -> bool:
    for element in elements(media, 0, media.size):
        if element.kind == SEGMENT:  # it has a size, which the file was held to
            return False
        if element.stop > media.size:
            return True
    return False


def _last_packet_is_cut(media: Media, index: VideoIndex) -> bool:
    last = _decode_last_packet(media, index, b"")
    if last is None or last.is_corrupt:
        return last is not None
    if index.header.codec != "hevc":
        return False
    # HEVC's decoder reads past the end of a slice without complaint, but only a cut one lets that change the picture.
    padded = _decode_last_packet(media, index, b"\xaa" * 64)
    return padded is not None and checksum(padded) != checksum(last)


def _decode_last_packet(media: Media, index: VideoIndex, padding: bytes) -> Any:
    """Its frame, or `None` if it gives none that can be judged."""
    start = int(index.frames["start"][index.frames["packet"].argmax()])
    with contextlib.suppress(pyav().FFmpegError), open_container(media) as container:
        stream = container.streams[index.header.stream]
        prepare_decoder(stream.codec_context, index.header.options)
        last = len(index.packets) - 1
        if demuxer_of(container) in _RAW_STREAMS:  # they have no times to seek by
            packets: Iterator[Any] = itertools.islice(packets_of(container, stream), start, None)
        else:
            packets = demux_from(container, stream, index, start)
        for number, packet in enumerate(packets, start):
            fed = pyav().Packet(bytes(packet) + padding) if padding and number == last else packet
            fed.pts, fed.dts = number, None
            frames = decode_in_order(stream.codec_context, fed, started=False)
            if number == last:
                frames += decode_in_order(stream.codec_context, None, started=False)
                return next((frame for frame in frames if frame.pts == last), None)
    return None


def _ends_without_a_frame(index: VideoIndex) -> bool:
    """Where fields are packets of their own, every second packet gives no frame."""
    *before, last = index.packets["frame"][-3:].tolist()
    return last < 0 <= min(before, default=0)


def _ends_with_a_gap(index: VideoIndex) -> bool:
    """Frames are stored out of order, so a cut between packets may take some that are shown before the last."""
    steps = np.diff(index.frames["time"])
    if not index.header.reorder_depth or len(steps) < 3:
        return False
    uneven = np.flatnonzero(steps > 1.75 * steps.min())
    return len(uneven) > 0 and bool(uneven[0] >= max(len(steps) - _LAST_FRAMES, 2))
