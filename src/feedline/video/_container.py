"""Opens a video's container so that FFmpeg sees the bytes that we hand it, and nothing else."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from feedline._optional import require
from feedline.errors import SampleError
from feedline.video._media import Media

MAX_PIXELS = 2**26

# Demuxers of self-contained files. FFmpeg checks this list before a demuxer reads anything, so those that follow
# references (hls, dash, concat, imf, sdp, image2 and the like) never start.
_DEMUXERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,nut,mxf,ivf,gif,dv,yuv4mpegpipe,h264,hevc,m4v,mpegvideo,obu"
_PLAYLIST = re.compile(rb"(\xef\xbb\xbf)?\s*(#EXTM3U|ffconcat|file\s|\[playlist]|v=0\s|<\?xml|<MPD|<asx)", re.I)
_REMEDY = "replace the file, or leave it out"


def pyav() -> Any:
    return require("av", "Decoding video", extra="video")


def bad_video(media: Media, problem: str, remedy: str = _REMEDY) -> SampleError:
    return SampleError(f"{media.name} {problem}; {remedy}")


@contextlib.contextmanager
def naming_failures(media: Media) -> Iterator[None]:
    av = pyav()
    try:
        yield
    except av.FFmpegError as error:
        raise bad_video(media, f"is damaged: FFmpeg says {error.strerror!r}") from error


class _File:
    """`media` as a file. It has no name, from which FFmpeg could guess a format or the path of a neighbour."""

    def __init__(self, media: Media) -> None:
        self._media = media
        self._position = 0

    def read(self, size: int) -> bytes:
        data = bytes(self._media.read(self._position, size))
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._media.size)[whence]
        if position < 0:
            return -1
        self._position = position
        return position

    def tell(self) -> int:
        return self._position


def open_container(media: Media) -> Any:
    def refuse(*_: object) -> NoReturn:
        raise _points_elsewhere(media)

    av = pyav()
    try:
        return av.open(
            _File(media),
            "r",
            container_options={"format_whitelist": _DEMUXERS, "protocol_whitelist": "none", "enable_drefs": "0"},
            options={"max_pixels": str(MAX_PIXELS)},
            io_open=refuse,
            metadata_errors="ignore",
        )
    except av.FFmpegError as error:
        raise bad_video(media, "is damaged, or is not a video in a format that feedline reads") from error


def packets_of(container: Any, stream: Any) -> Iterator[Any]:
    """The packets that hold data. A decoder would take an empty one for the end of the stream."""
    for packet in container.demux(stream):
        if packet.size:
            yield packet
        elif packet.pos is None and packet.dts is None:
            return  # PyAV's own end mark, after which it trips over streams that began in mid-file


def prepare_decoder(context: Any, options: dict[str, str]) -> None:
    # Workers supply the parallelism, and a decoder without threads survives a fork and idles when it is not called.
    context.thread_count = 1
    context.options = {"max_pixels": str(MAX_PIXELS), **options}


def _points_elsewhere(media: Media) -> SampleError:
    problem = "is a playlist or another file that points elsewhere, and feedline does not follow those"
    return bad_video(media, problem, "give the video file itself")


def check_whole(media: Media) -> None:
    """Refuses what is plainly not a whole video. FFmpeg would play a truncated file as if it were merely short."""
    head = bytes(media.read(0, 1024))
    if not head:
        raise bad_video(media, "is empty")
    if _PLAYLIST.match(head):
        raise _points_elsewhere(media)
    if head.startswith(b"version https://git-lfs"):
        raise bad_video(media, "is a Git LFS pointer, not a video", "run `git lfs pull`")
    if (declared := _declared_size(media, head)) > media.size:
        raise bad_video(media, f"is truncated: it has {media.size:,} of at least {declared:,} bytes")


def _declared_size(media: Media, head: bytes) -> int:
    """How long the container's own framing says that the file is, or 0 if it does not say."""
    if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        return _end_of_boxes(media)
    if head.startswith(b"\x1a\x45\xdf\xa3"):
        return _end_of_segment(head)
    if head.startswith(b"RIFF"):
        size = int.from_bytes(head[4:8], "little")
        return 0 if size == 0xFFFFFFFF else 8 + size
    for sync, step in ((0, 188), (4, 192)):  # MPEG-TS, and M2TS with a time before each packet
        if head[sync::step][:5] == b"GGGGG":
            return -(-media.size // step) * step
    return 0


def _end_of_boxes(media: Media) -> int:
    end = 0
    while len(header := bytes(media.read(end, 16))) >= 8:
        size = int.from_bytes(header[:4])
        size = int.from_bytes(header[8:]) if size == 1 else size
        # Some cameras append data of their own, which is not a box.
        if size < 8 or (end + size > media.size and header[4:8] not in (b"mdat", b"moov", b"moof")):
            break
        end += size
    return end


def _end_of_segment(head: bytes) -> int:
    """Matroska is a header element and then a segment element: each is a 4-byte id, a size and the contents."""
    end = 0
    for _ in range(2):
        field = head[end + 4 : end + 12]
        if not field or not field[0]:
            return 0
        width = 9 - field[0].bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(field[:width]) & unknown
        if size == unknown:
            return 0
        end += 4 + width + size
    return end
