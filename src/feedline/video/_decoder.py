"""Decodes chosen frames of an indexed video, with as little work as gives the pixels of a sequential decode."""

import collections
import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from feedline.image._colour import unusual_space
from feedline.storage._media import Media, bad_media
from feedline.video._cautions import caution
from feedline.video._container import naming_failures, open_container, packets_of, prepare_decoder, pyav
from feedline.video._index import VideoHeader, VideoIndex
from feedline.video._pixels import checksum
from feedline.workers._heap import keep_memory

# A flush leaves nothing of a stream in dav1d, so it can serve any video that is encoded alike, with its memory warm.
# FFmpeg's own decoders keep parameter sets and pictures, so each seek takes a new one.
_REUSABLE = "libdav1d"
_spare: collections.deque[tuple[str, Any]] = collections.deque(maxlen=8)
_UNSPECIFIED = 2


def _open_decoder(header: VideoHeader) -> Any:
    if (context := _take_spare(header)) is None:
        context = pyav().CodecContext.create(header.decoder, "r")
        context.extradata = bytes.fromhex(header.extradata) or None
        context.reorder_depth = header.reorder_depth
        prepare_decoder(context, header.options)
    # Frames that declare no colours get the context's, and a spare one still has those of its last video.
    context.colorspace, context.color_range = header.colorspace, header.color_range
    context.color_primaries = context.color_trc = _UNSPECIFIED
    return context


def _take_spare(header: VideoHeader) -> Any:
    if header.decoder == _REUSABLE:
        with contextlib.suppress(IndexError):
            extradata, context = _spare.pop()
            if extradata == header.extradata:
                return context
    return None


def decode_in_order(context: Any, packet: Any, *, started: bool) -> list[Any]:
    """One step of a sequential decode. A recording may begin mid-stream, so errors count from the first frame on."""
    try:
        return list(context.decode(packet))
    except pyav().InvalidDataError:
        if started:
            raise
        return []


class _Lost(Exception):
    """A short cut did not lead to the frame."""


class _PacketDecoder:
    """A decoder on its way through the packets from `start`. Each packet's time is replaced by its number.

    Without `start`, it is the plain sequential decode that defines the frames: it leaves nothing out, and counts.
    """

    def __init__(self, media: Media, index: VideoIndex, start: int | None) -> None:
        self._media, self._index = media, index
        self._counts = start is None
        self._counted = 0
        self._ready: collections.deque[tuple[int, Any]] = collections.deque()
        self._reached = 0
        self._drained = False
        self._next = start or 0
        self._container: Any = None
        self._new_packet = pyav().Packet
        header = index.header
        if header.direct and not self._counts:
            self._context = _open_decoder(header)
        else:
            self._container = open_container(media)
            stream = self._container.streams[header.stream]
            self._context = stream.codec_context
            self._demuxed = demux_from(self._container, stream, index, self._next)
            prepare_decoder(self._context, header.options)

    def close(self) -> None:
        if self._container is not None:
            self._demuxed.close()
            self._container.close()
        elif self._index.header.decoder == _REUSABLE:
            self._context.flush_buffers()
            _spare.append((self._index.header.extradata, self._context))

    def leads_to(self, number: int) -> bool:
        """Whether going on is the quickest way to frame `number`."""
        if self._drained:
            return any(number == ready for ready, _ in self._ready)
        return number >= self._reached and (self._counts or self._index.frames["start"][number] <= self._next)

    def frame(self, number: int, wanted: set[int], skip_below: int, last_packet: int) -> Any:
        """Decodes up to frame `number`, leaving out what it can of the frames below `skip_below` and not `wanted`.

        The decoder is drained after `last_packet`, unless an earlier read has taken it further.
        """
        self._reached = number
        while True:
            while self._ready and self._ready[0][0] < number:
                self._ready.popleft()
            if self._ready or self._drained:
                break
            self._feed(wanted, skip_below, last_packet)
        if not self._ready or self._ready[0][0] != number:
            raise _Lost
        frame = self._ready[0][1]
        if self._index.header.checked and not self._counts:
            if checksum(frame) != self._index.frames["checksum"][number]:
                raise _Lost
        elif self._counts and not self._index.header.checked and frame.pts != self._index.frames["packet"][number]:
            raise _Lost
        return frame

    def _feed(self, wanted: set[int], skip_below: int, last_packet: int) -> None:
        index, number = self._index, self._next
        packet = None
        if number < len(index.packets) and (number != last_packet + 1 or self._counts):
            self._next += 1
            offset, _, size, shown, unreferenced = index.packets.item(number)
            skip = unreferenced and shown < skip_below and shown not in wanted and not self._counts
            if self._container is not None:
                if (packet := next(self._demuxed, None)) is None:
                    raise _Lost
            elif not skip:
                # A packet of FFmpeg's own making has the zeroed margin that decoders read into.
                packet = self._new_packet(size)
                packet.update(self._media.read(offset, size))
            if skip:
                return
            assert packet is not None
            packet.pts, packet.dts = number, None
        self._drained = packet is None
        for frame in decode_in_order(self._context, packet, started=self._counted > 0):
            if self._counts:
                self._ready.append((self._counted, frame))
            elif frame.pts is not None:
                self._ready.append((index.packets["frame"].item(frame.pts), frame))
            self._counted += 1


def demux_from(container: Any, stream: Any, index: VideoIndex, start: int) -> Generator[Any, None, None]:
    """Packets from number `start` on, or none if the container cannot find that one."""
    packets = index.packets
    found = start == 0
    if not found:
        # Demuxers land near a time, not on it, and may need a packet or two to find their footing.
        container.seek(int(packets["stamp"][max(start - 2, 0)]), stream=stream)
    offset, _, size, *_ = packets[start].item()
    for packet in packets_of(container, stream):
        if not found and packet.pos is not None and packet.pos >= offset:
            if packet.pos > offset:
                return
            found = packet.size == size
        if found:
            yield packet


def _ends_of_stretches(starts: Sequence[int], packets: Sequence[int]) -> list[int]:
    """For each of some rising frames, the last packet of the unbroken stretch in which it is decoded."""
    ends = list(itertools.accumulate(packets, max))
    for row in reversed(range(len(ends) - 1)):
        if starts[row + 1] <= ends[row] + 1:
            ends[row] = ends[row + 1]
    return ends


class FrameCursor:
    """Reads frames of one video, and goes on from where it stopped when it can. One thread uses it at a time."""

    def __init__(self, media: Media, index: VideoIndex) -> None:
        self._media, self._index = media, index
        self._run: _PacketDecoder | None = None
        keep_memory()  # outside a loader, each new decoder's pictures would be faulted in anew

    def close(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.close()

    def read(self, numbers: Sequence[int], *, once: bool) -> Iterator[Any]:
        """Yields the frames `numbers`, which rise. With `once` nothing is read later, so the decoder may end early."""
        if not numbers:
            return
        index = self._index
        _, packets, starts, *_ = zip(*map(index.frames.item, numbers), strict=True)
        ends = _ends_of_stretches(starts, packets)
        wanted, skip_below = set(numbers), len(index.frames) if once and not index.header.checked else numbers[-1]
        with naming_failures(self._media):
            for number, start, end in zip(numbers, starts, ends, strict=True):
                frame = None
                # Draining a decoder gives up its frames without the packets that it would wait for, and ends it.
                drains = self._may_end(end == ends[-1], once, end, numbers[-1] + 1)
                with contextlib.suppress(_Lost, pyav().FFmpegError):
                    run = self._run
                    if run is None or not run.leads_to(number):
                        run = self._restart(start)
                        self._expect(start, end if drains else end + index.header.reorder_depth)
                    frame = run.frame(number, wanted, skip_below, end if drains else len(index.packets))
                frame = self._by_counting(number) if frame is None else frame
                self._look_at(frame)
                yield frame

    def _may_end(self, is_last: bool, once: bool, packet: int, following: int) -> bool:
        """Whether nothing is lost if the decoder ends at `packet`. A later read may go on with frame `following`."""
        header, starts = self._index.header, self._index.frames["start"]
        if not header.direct:  # starting again would open the container again
            return is_last and once and not header.checked
        return not is_last or once or following == len(starts) or bool(starts[following] > packet)

    def _look_at(self, frame: Any) -> None:
        """Warns of what the first frame could not show."""
        media, header = self._media, self._index.header
        if frame.is_corrupt and "cut" not in self._index.display.findings:
            caution(media, "damaged")
        if (frame.width, frame.height) != (header.width, header.height):
            caution(media, "size", f"from {header.width}x{header.height} to {frame.width}x{frame.height}")
        if "colours" not in self._index.display.findings and (
            space := unusual_space(frame.color_primaries, frame.color_trc)
        ):
            caution(media, "colours", space)

    def _by_counting(self, number: int) -> Any:
        try:
            return self._restart(None).frame(number, set(), 0, 0)
        except _Lost:
            raise bad_media(self._media, f"is damaged: frame {number} cannot be decoded") from None

    def _restart(self, start: int | None) -> _PacketDecoder:
        self.close()
        self._run = _PacketDecoder(self._media, self._index, start)
        return self._run

    def _expect(self, first: int, last: int) -> None:
        if self._index.header.direct:
            packets = self._index.packets
            (begin, *_), (offset, _, size, *_) = packets.item(first), packets.item(min(last, len(packets) - 1))
            self._media.expect(begin, offset + size - begin)
