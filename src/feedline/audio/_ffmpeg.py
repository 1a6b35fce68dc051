"""Whatever libsndfile does not read, such as M4A and a video's sound, decoded by FFmpeg.

Timestamps are often rounded or uneven, so they serve only to find a packet again. An index says how many samples have
come out after each packet.
"""

import contextlib
import functools
import hashlib
import itertools
import re
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from feedline.audio._ogg import check_pages
from feedline.audio._recording import (
    LEAD_SECONDS,
    NEAR_START_SECONDS,
    Recording,
    Samples,
    library,
    truncated,
)
from feedline.errors import SampleError
from feedline.storage import _cache
from feedline.storage._file import File
from feedline.storage._media import Media, bad_media
from feedline.video._container import naming_failures, open_container, packets_of
from feedline.video._display import demuxer_of
from feedline.video._elements import SEGMENT, elements
from feedline.video._framing import declared_size

# As for videos, none of these follows a reference to another file.
_DEMUXERS = (
    "wav,w64,flac,mp3,ogg,mov,matroska,aac,aiff,au,caf,asf,wv,amr,ac3,eac3,nistsphere,avi,flv,mpegts,mpeg,nut,mxf"
)
_BARE_STREAMS = ("mp3", "ac3", "eac3")  # "mp3" also reads MP2
_TAG_OR_PADDING = re.compile(rb"\0*(TAG|APETAGEX|ID3|LYRICSBEGIN|\Z)")
# Decoders that find their way again after a seek. Others, such as those of ADPCM, may stay wrong for good.
_RECOVERING = re.compile("PCM|FLAC|ALAC|WAVPACK|AAC|(LIB)?(OPUS|VORBIS)|MP[123]|E?AC3|WMA")
_KIND = "audiopackets1"
_NO_TIME = -(2**63)
_EDGE = 16  # the packets at each end of an MP4's track that are decoded to see what its edit list trims


class FfmpegRecording(Recording):
    _container: Any = None
    _stream: Any = None

    def __init__(self, contents: File | bytes, media: Media) -> None:
        library("av")
        self._contents, self._media = contents, media
        head = bytes(media.read(0, 4096))
        if head[8:12] != b"WAVE" and (declared := declared_size(media, head)) > media.size:
            raise truncated(media, media.size, declared, "bytes")
        self._open()
        self.demuxer, self.codec = demuxer_of(self._container), self._stream.codec_context.name.upper()
        # Such a file is decoded whole, and so leaves no index in the cache.
        self._is_short = 0 < (self._container.duration or 0) <= NEAR_START_SECONDS * library("av").time_base
        shown = self._stream.codec_context
        if not shown.sample_rate or not shown.layout.nb_channels:  # the sound starts past what FFmpeg looks at
            self._is_fresh = False
            with naming_failures(media), contextlib.closing(packets_of(self._container, self._stream)) as packets:
                shown = next((frame for packet in packets for frame in self._stream.decode(packet)), None)
        if shown is None:
            raise self._no_sound()
        self.rate, self.channels = shown.sample_rate, shown.layout.nb_channels
        if len(head) == media.size and head.endswith(b"data\0\0\0\0"):  # a whole WAV with no samples
            self._is_short, self._whole = True, np.empty((0, self.channels), np.float32)

    def _no_sound(self) -> SampleError:
        return bad_media(self._media, "is damaged: none of its sound can be decoded")

    def _open(self) -> None:
        """Only a new container starts exactly as a plain read of the file does."""
        self.close()
        self._container = container = open_container(self._media, _DEMUXERS, "audio")
        self._stream = next(iter(container.streams.audio), None)
        self._is_fresh = True
        if self._stream is None or self._stream.codec_context is None:
            problem = "has no audio stream" if self._stream is None else "has sound that this PyAV cannot decode"
            self.close()
            raise bad_media(self._media, problem)
        for other in container.streams:
            if other.index != self._stream.index:
                other.discard = library("av").stream.Discard.all
        context = self._stream.codec_context
        context.thread_count = 1
        context.options = {"err_detect": "crccheck+explode"} if context.name == "flac" else {}

    def close(self) -> None:
        if self._container is not None:
            self._container.close()
            self._container = None

    @property
    def length(self) -> int:
        return len(self._whole) if self._is_short else int(self._index["ends"][-1])

    def read_all(self) -> Samples:
        return self._whole

    @functools.cached_property
    def _whole(self) -> Samples:
        with naming_failures(self._media):
            frames = [frame for _, decoded in self._decode_all() for frame in decoded]
        if not frames:
            raise self._no_sound()
        return _join(frames)

    def read(self, start: int, stop: int) -> Samples:
        if self._is_short:
            return self._whole[start:stop]
        times, ends = self._index["times"], self._index["ends"]
        may_seek = self._index["seekable"] and _RECOVERING.match(self.codec) and start > NEAR_START_SECONDS * self.rate
        needed = int(np.searchsorted(ends, start - LEAD_SECONDS * self.rate, "right")) - 1
        with naming_failures(self._media):
            # A demuxer may land later than it was asked to. The last resort is the start.
            for target in (needed, needed - 256) if may_seek else ():
                if target > 0 and (samples := self._read_from(int(times[target]), needed, start, stop)) is not None:
                    return samples
            samples = self._read_from(None, 0, start, stop)
        if samples is None:
            raise bad_media(self._media, "is damaged: its sound does not decode the same way twice")
        return samples

    def _read_from(self, time: int | None, needed: int, start: int, stop: int) -> Samples | None:
        """`None` if the packets that follow the seek are not those of the index, from `needed` or earlier."""
        times, ends = self._index["times"], self._index["ends"]
        kept: list[Any] = []
        with contextlib.closing(self._decode(time, forgiven=_EDGE if time is not None else 0)) as packets:
            number = 0 if time is None else -1
            for packet_time, frames in packets:
                if number < 0 and (number := int(np.searchsorted(times, packet_time))) > needed:
                    return None
                if number >= len(times) or times[number] != packet_time:
                    return None
                if ends[number] > start:
                    if sum(frame.samples for frame in frames) != ends[number] - (ends[number - 1] if number else 0):
                        return None
                    kept += frames
                if ends[number] >= stop:
                    samples = _join(kept)
                    return samples[len(samples) - (ends[number] - start) :][: stop - start]
                number += 1
        return None

    def _decode_all(self) -> Iterator[tuple[int, list[Any]]]:
        """With checks for the losses that FFmpeg passes over."""
        media = self._media
        if self.demuxer == "ogg":
            check_pages(media, 0, media.size, chained=True)
        elif self.demuxer == "matroska":  # one that was written to a pipe has sizes only on its inner elements
            parts = itertools.takewhile(lambda part: part.kind != SEGMENT, elements(media, 0, media.size))
            if (end := max((part.stop for part in parts), default=0)) > media.size:
                raise truncated(media, media.size, end, "bytes")
        count = 0
        for time, frames in self._decode():
            count += sum(frame.samples for frame in frames)
            yield time, frames
        if self.demuxer == "flac" and count < (self._stream.duration or 0):
            raise truncated(media, count, self._stream.duration, "samples")

    def _decode(self, time: int | None = None, forgiven: int = 0) -> Generator[tuple[int, list[Any]], None, None]:
        """Each packet's time and frames, from the start or from `time`, and then what the decoder still holds."""
        if time is not None:
            self._container.seek(time, stream=self._stream)
        elif not self._is_fresh:
            self._open()
        self._is_fresh = False
        before = 0
        with contextlib.closing(packets_of(self._container, self._stream)) as packets:
            for number, packet in enumerate(packets):
                is_last = self.demuxer in _BARE_STREAMS and (packet.pos or 0) + packet.size == self._media.size
                if is_last and _TAG_OR_PADDING.match(bytes(packet)):
                    break
                # A bare stream of equal frames shows a cut only by a shorter last one. Those of MP3 may vary.
                is_last = is_last and not self.codec.startswith("MP3")
                is_cut, before = packet.is_corrupt or (is_last and packet.size < before - 2), packet.size
                if is_cut and number >= forgiven and not self.codec.startswith("PCM"):
                    raise bad_media(self._media, "is truncated or damaged: a packet of its sound is incomplete")
                try:
                    frames = self._checked(self._stream.decode(packet))
                except library("av").InvalidDataError:
                    if number >= forgiven:  # right after a seek, a packet may refer to those before it
                        raise
                    frames = []
                yield _NO_TIME if packet.pts is None else packet.pts, frames
        yield 2**63 - 1, self._checked(self._stream.decode(None))

    def _checked(self, frames: list[Any]) -> list[Any]:
        for frame in frames:
            if frame.sample_rate != self.rate or frame.layout.nb_channels != self.channels:
                raise bad_media(self._media, "changes its sample rate or channels midway", "convert it to one format")
        return frames

    @functools.cached_property
    def _index(self) -> dict[str, Any]:
        contents = self._contents
        key = contents if isinstance(contents, File) else hashlib.sha256(contents).hexdigest()
        return _cache.arrays(_KIND, (key, library("av").__version__), self._build_index)

    def _build_index(self) -> dict[str, Any]:
        with naming_failures(self._media):
            rows = self._count_from_table() if self.demuxer == "mov" and self.codec == "AAC" else None
            times, counts = (_count(self._decode_all()) if rows is None else rows).T
        if not counts.any():
            raise self._no_sound()
        seekable = bool(times[0] != _NO_TIME and (times[1:] > times[:-1]).all())
        return {"times": np.ascontiguousarray(times), "ends": np.cumsum(counts), "seekable": seekable}

    def _count_from_table(self) -> Any:
        """An MP4 lists its packets, and those of AAC are all as long, so only the two ends need be read."""
        entries = [(entry.timestamp, entry.is_discard) for entry in self._stream.index_entries]
        if len(entries) <= 3 * _EDGE or any(discard for _, discard in entries[_EDGE:-_EDGE]):
            return None
        times = np.array([time for time, _ in entries] + [2**63 - 1], np.int64)
        with contextlib.closing(self._decode()) as packets:
            head = _count(itertools.islice(packets, _EDGE + 1))
        tail = _count(self._decode(int(times[-2 * _EDGE])))[-_EDGE - 2 :]
        agrees = np.array_equal(head[:, 0], times[: _EDGE + 1]) and np.array_equal(tail[:, 0], times[-_EDGE - 2 :])
        if not agrees or head[-1, 1] != tail[0, 1]:
            return None
        rows = np.stack([times, np.full_like(times, head[-1, 1])], axis=1)
        rows[: len(head)], rows[-len(tail) :] = head, tail
        return rows


def _count(packets: Iterator[tuple[int, list[Any]]]) -> Any:
    """A row for each packet: its time, and how many samples it gave."""
    return np.fromiter(((time, sum(f.samples for f in frames)) for time, frames in packets), np.dtype((np.int64, 2)))


def _join(frames: list[Any]) -> Samples:
    """The frames as floats from -1 to 1."""
    first = frames[0]
    channels, is_planar = first.layout.nb_channels, first.format.is_planar
    dtype = np.dtype(library("av").audio.frame.format_dtypes[first.format.name])
    width = dtype.itemsize * (1 if is_planar else channels)
    planes = [(frame.planes, frame.samples * width) for frame in frames]
    data = bytearray().join(
        memoryview(own[plane])[:size] for plane in range(channels if is_planar else 1) for own, size in planes
    )
    stored = np.frombuffer(data, dtype)
    stored = stored.reshape(channels, -1).T if is_planar else stored.reshape(-1, channels)
    samples = stored.astype(np.float32, copy=False)
    if dtype.kind == "u":
        samples -= 128
    if dtype.kind != "f":
        samples *= 2.0 ** (1 - 8 * dtype.itemsize)
    return samples
