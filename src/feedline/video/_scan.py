"""Builds a packet index: from timestamps where they provably name the frames, otherwise by decoding them all."""

import contextlib
import dataclasses
import hashlib
import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.storage import _cache
from feedline.storage._file import File
from feedline.storage._media import Media, bad_media
from feedline.video._container import (
    MAX_PIXELS,
    check_whole,
    naming_failures,
    open_container,
    packets_of,
    prepare_decoder,
)
from feedline.video._decoder import decode_in_order
from feedline.video._display import demuxer_of, read_display, video_streams
from feedline.video._ending import signs_of_a_cut, stated_end
from feedline.video._index import DISPLAY_KIND, END_KIND, FRAME, KIND, PACKET, Display, VideoHeader, VideoIndex
from feedline.video._nal import UnitScan
from feedline.video._pixels import checksum, orientation

# Containers that store when each packet is shown. AVI and raw streams do not, and FFmpeg makes their times up.
_TIMED_CONTAINERS = {"mov", "matroska", "mpegts", "flv", "ivf", "nut"}
# Codecs whose packets show one frame each, and whose decoders need nothing from the container but extradata.
_PLAIN_CODECS = {"h264", "hevc", "vp9", "av1"}
_LASTING_SIDE_DATA = {"new_extradata", "palette", "param_change"}
_LARGEST_BLOCK_HEADER = 16
_NO_TIME = -(2**63)
_PROGRESSIVE_OR_UNKNOWN = (0, 1)

_SEEN = np.dtype([("pts", "i8"), ("dts", "i8"), ("position", "i8"), ("size", "i4"), ("key", "?"), ("hidden", "?")])


@dataclasses.dataclass
class _PacketScan:
    """What one pass of the demuxer shows."""

    packets: NDArray[np.void]
    offsets: list[int] | None  # where each packet's bytes lie, if all lie in the file unchanged
    units: UnitScan | None
    first_frame: Any
    reconfigured: bool  # by side data, which a seek would pass by


def cache_key(video: File | bytes) -> _cache.Key:
    return (video if isinstance(video, File) else hashlib.sha256(video).hexdigest(),)


def index_of(video: File | bytes, key: _cache.Key | None = None) -> VideoIndex:
    """From the cache, where the first use puts it. A long video's tables are mapped from there."""
    key = key or cache_key(video)
    entry = _cache.arrays(KIND, key, lambda: _scan(Media(video)).to_entry())
    if "end" not in entry:
        entry = entry | _cache.arrays(END_KIND, key, lambda: _end_for(Media(video)))
    if "display" not in entry:
        entry = entry | _cache.arrays(DISPLAY_KIND, key, lambda: _display_for(video, entry))
    return VideoIndex.from_entry(entry)


def adopt(key: _cache.Key, index: VideoIndex) -> None:
    """Keeps an index that another process built."""
    _cache.arrays(KIND, key, index.to_entry)


def _end_for(media: Media) -> dict[str, Any]:
    with naming_failures(media), open_container(media) as container:
        return {"end": stated_end(container, _video_stream(media, container))}


def _display_for(video: File | bytes, entry: dict[str, Any]) -> dict[str, Any]:
    """Completes an entry from the file's header and its ends, with no second scan."""
    media = Media(video)
    with naming_failures(media), open_container(media) as container:
        stream = _video_stream(media, container)
        with contextlib.closing(packets_of(container, stream)) as packets:
            steps = itertools.chain(packets, [None])
            frames = (decode_in_order(stream.codec_context, packet, started=False) for packet in steps)
            first = next(itertools.chain.from_iterable(frames), None)
        if first is None:
            raise bad_media(media, "is damaged: none of its frames can be decoded")
        display, demuxer = read_display(media, container, stream, first), demuxer_of(container)
    index = VideoIndex.from_entry(entry | {"display": dataclasses.asdict(display)})
    return {"display": dataclasses.asdict(_with_ending(media, demuxer, index).display)}


def _with_ending(media: Media, demuxer: str, index: VideoIndex) -> VideoIndex:
    findings = index.display.findings | signs_of_a_cut(media, demuxer, index)
    return dataclasses.replace(index, display=Display(index.display.crop, findings))


def _scan(media: Media) -> VideoIndex:
    media.expect(0, media.size)
    check_whole(media)
    with naming_failures(media), open_container(media) as container:
        stream = _video_stream(media, container)
        context, end = stream.codec_context, stated_end(container, stream)
        scan = _scan_packets(media, container, stream)
        timed = _times_name_frames(container, context, scan)
        frames = _frames_by_time(scan) if timed else _frames_by_decoding(media, stream.index, scan)
        rate = float(stream.average_rate or stream.guessed_rate or 25)
        frames["time"] = _times(scan.packets["pts"], frames["packet"], float(stream.time_base), rate)
        direct = timed and scan.offsets is not None
        header = VideoHeader(
            stream.index,
            context.codec.canonical_name,
            context.name,
            scan.units.options if scan.units else {},
            (context.extradata or b"").hex(),
            context.reorder_depth,
            int(scan.first_frame.colorspace),
            int(scan.first_frame.color_range),
            scan.first_frame.height,
            scan.first_frame.width,
            orientation(scan.first_frame),
            fps=_mean_rate(frames["time"], rate),
            direct=direct,
            checked=not timed,
        )
        display, demuxer = read_display(media, container, stream, scan.first_frame), demuxer_of(container)
    seen = scan.packets
    packets = np.zeros(len(seen), PACKET)
    packets["offset"] = scan.offsets if direct else seen["position"]
    packets["stamp"] = np.where(seen["dts"] == _NO_TIME, seen["pts"], seen["dts"])
    packets["size"] = seen["size"]
    packets["frame"] = -1
    known = np.flatnonzero(frames["packet"] >= 0)
    packets["frame"][frames["packet"][known]] = known
    if timed and scan.units:
        packets["unreferenced"] = scan.units.unreferenced()
    return _with_ending(media, demuxer, VideoIndex(header, packets, frames, display, end))


def _video_stream(media: Media, container: Any) -> Any:
    streams = video_streams(container)
    if not streams:
        raise bad_media(media, "has no video stream" + (", only audio" if container.streams.audio else ""))
    best = container.streams.best("video")
    stream = best if best in streams else streams[0]
    context = stream.codec_context
    if context is None:
        raise bad_media(media, "uses a codec that this build of PyAV cannot decode", "encode it as H.264")
    if context.width * context.height > MAX_PIXELS:
        problem = f"has frames of {context.width}x{context.height}, past the limit of {MAX_PIXELS:,} pixels"
        raise bad_media(media, problem, "scale it down")
    prepare_decoder(context, {"skip_loop_filter": "all"})  # the scan looks at no pixel
    return stream


def _scan_packets(media: Media, container: Any, stream: Any) -> _PacketScan:
    context = stream.codec_context
    codec = context.codec.canonical_name
    units = UnitScan(codec, context.extradata or b"") if codec in ("h264", "hevc") else None
    offsets: list[int] | None = [] if codec in _PLAIN_CODECS else None
    rows: list[tuple[int, int, int, int, bool, bool]] = []
    first, cut, reconfigured = None, False, False
    for packet in packets_of(container, stream):
        if first is None:
            first = _first_frame(context, packet, alone=bool(units) and not rows)
        data, position, cut = bytes(packet), _or(packet.pos, -1), packet.is_corrupt
        times = _or(packet.pts, _NO_TIME), _or(packet.dts, _NO_TIME)
        rows.append((*times, position, len(data), packet.is_keyframe, packet.is_discard))
        for side in packet.iter_sidedata():
            reconfigured |= side.data_type in _LASTING_SIDE_DATA
        if units:
            units.add(data)
        if offsets is not None:
            offsets.append(media.find(data, position, _LARGEST_BLOCK_HEADER) if position >= 0 else -1)
            if offsets[-1] < 0:  # the demuxer changed or gathered the bytes
                offsets = None
    if first is None:
        first = _first_frame(context, None, alone=False)
    if cut:
        raise bad_media(media, f"is truncated: packet {len(rows)} is cut short")
    if not rows:
        raise bad_media(media, "holds no frames: it is truncated, or points to other files, which are not followed")
    if first is None:
        raise bad_media(media, "is damaged: none of its frames can be decoded")
    return _PacketScan(np.array(rows, _SEEN), offsets, units, first, reconfigured)


def _first_frame(context: Any, packet: Any, *, alone: bool) -> Any:
    """With `alone`, a key frame is drained at once, since a decoder that reorders would want several more packets."""
    if alone and context.reorder_depth and packet.is_keyframe and not packet.is_discard:
        frames = decode_in_order(context, packet, started=False) or decode_in_order(context, None, started=False)
        if frames:
            return frames[0]
        context.flush_buffers()
    return next(iter(decode_in_order(context, packet, started=False)), None)


def _or(value: int | None, otherwise: int) -> int:
    return otherwise if value is None else value


def _times_name_frames(container: Any, context: Any, scan: _PacketScan) -> bool:
    """Whether a sequential decode gives one frame for each packet that is not hidden, in the order of their times."""
    seen, units = scan.packets, scan.units
    pts, dts = seen["pts"], seen["dts"][seen["dts"] != _NO_TIME]
    in_order = bool(np.all(pts[1:] > pts[:-1]))
    if scan.reconfigured or context.field_order not in _PROGRESSIVE_OR_UNKNOWN or np.any(pts == _NO_TIME):
        return False
    if context.codec.intra_only:
        return in_order
    if context.codec.canonical_name not in _PLAIN_CODECS:
        return False
    if demuxer_of(container) not in _TIMED_CONTAINERS:
        return False
    if units and not (units.regular and units.starts[0]):
        return False
    # A stream that was cut out of a longer one begins with frames that cannot be decoded.
    if not seen["key"][0] or pts[0] != pts.min() or scan.first_frame.pts != pts[~seen["hidden"]].min():
        return False
    # Times that rise with every packet, in a stream that reorders, were made up by a tool that remuxed it. An encoder
    # declares a depth even where key frames come too often for it to reorder any.
    if in_order:
        return not context.reorder_depth or bool(units and not units.may_reorder)
    return bool(units and len(np.unique(pts)) == len(pts) and np.all(dts[1:] >= dts[:-1]))


def _frames_by_time(scan: _PacketScan) -> NDArray[np.void]:
    seen = scan.packets
    shown = np.flatnonzero(~seen["hidden"])
    order = shown[np.argsort(seen["pts"][shown])]
    starts = np.flatnonzero(seen["key"] & (scan.units.starts if scan.units else True))
    # A frame starts from the last key frame that is neither decoded nor shown after it. The second condition sends the
    # leading frames of an open GOP to the GOP before.
    decoded_before = np.searchsorted(starts, order, "right")
    shown_before = np.searchsorted(np.maximum.accumulate(seen["pts"][starts]), seen["pts"][order], "right")
    frames = np.zeros(len(order), FRAME)
    frames["packet"] = order
    frames["start"] = starts[np.minimum(decoded_before, shown_before) - 1]
    frames["key"] = seen["key"][order]
    return frames


def _frames_by_decoding(media: Media, stream_index: int, scan: _PacketScan) -> NDArray[np.void]:
    rows: list[tuple[float, int, int, int, bool]] = []
    start, claimed = 0, set()
    with open_container(media) as container:
        stream = container.streams[stream_index]
        prepare_decoder(stream.codec_context, {})
        for number, packet in enumerate(itertools.chain(packets_of(container, stream), [None])):
            if packet is not None:
                packet.pts, packet.dts = number, None
            for frame in decode_in_order(stream.codec_context, packet, started=bool(rows)):
                source = frame.pts if frame.pts is not None and frame.pts not in claimed else -1
                claimed.add(source)
                key = bool(source >= 0 and frame.key_frame and scan.packets["key"][source])
                start = source if key and rows else start
                rows.append((0.0, source, start, checksum(frame), key))
    return np.array(rows, FRAME)


def _times(pts: NDArray[np.int64], packets: NDArray[np.int32], tick: float, rate: float) -> NDArray[np.float64]:
    times = np.sort(pts[packets])
    if packets.min() < 0 or times[0] == _NO_TIME or np.any(times[1:] == times[:-1]):
        return np.arange(len(packets)) / rate
    return times.astype(np.float64) * tick


def _mean_rate(times: NDArray[np.float64], stated: float) -> float:
    """The stated rate where it fits the times to half a frame, since containers round times; else the measured one."""
    steps, span = len(times) - 1, float(times[-1] - times[0])
    return stated if abs(span * stated - steps) < 0.5 else steps / span
