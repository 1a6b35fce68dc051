"""Opens a video's container so that FFmpeg sees the bytes that we hand it, and nothing else."""

import contextlib
import io
import re
from collections.abc import Generator, Iterator
from typing import Any, NoReturn

from feedline._optional import require
from feedline.errors import SampleError
from feedline.storage._media import Media, bad_media
from feedline.video._framing import declared_size

MAX_PIXELS = 2**26

# Demuxers of self-contained files. FFmpeg checks this list before a demuxer reads anything, so those that follow
# references (hls, dash, concat, imf, sdp, image2 and the like) never start.
_DEMUXERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,nut,mxf,ivf,gif,dv,yuv4mpegpipe,h264,hevc,m4v,mpegvideo,obu"
_PLAYLIST = re.compile(rb"(\xef\xbb\xbf)?\s*(#EXTM3U|ffconcat|file\s|\[playlist]|v=0\s|<\?xml|<MPD|<asx)", re.I)


def pyav() -> Any:
    return require("av", "Decoding video", extra="video")


@contextlib.contextmanager
def naming_failures(media: Media) -> Iterator[None]:
    av = pyav()
    try:
        yield
    except av.FFmpegError as error:
        raise bad_media(media, f"is damaged: FFmpeg says {error.strerror!r}") from error


class _MediaFile:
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


def open_container(media: Media, demuxers: str = _DEMUXERS, what: str = "a video") -> Any:
    def refuse(*_: object) -> NoReturn:
        raise _points_elsewhere(media)

    av = pyav()
    try:
        return av.open(
            _MediaFile(media),
            "r",
            container_options={"format_whitelist": demuxers, "protocol_whitelist": "none", "enable_drefs": "0"},
            options={"max_pixels": str(MAX_PIXELS), "skip_loop_filter": "all"},  # for the frames that probing decodes
            io_open=refuse,
            metadata_errors="ignore",
        )
    except av.FFmpegError as error:
        raise bad_media(media, f"is damaged, or is not {what} in a format that feedline reads") from error


def packets_of(container: Any, stream: Any) -> Generator[Any, None, None]:
    """The packets that hold data. A decoder would take an empty one for the end of the stream."""
    # PyAV frees its read buffer only if the generator is closed or runs out.
    with contextlib.closing(container.demux(stream)) as packets:
        for packet in packets:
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
    return bad_media(media, problem, "give the video file itself")


def check_whole(media: Media) -> None:
    """Refuses what is plainly not a whole video. FFmpeg would play a truncated file as if it were merely short."""
    head = bytes(media.read(0, 4096))
    if not head:
        raise bad_media(media, "is empty")
    if _PLAYLIST.match(head):
        raise _points_elsewhere(media)
    if head.startswith(b"version https://git-lfs"):
        raise bad_media(media, "is a Git LFS pointer, not a video", "run `git lfs pull`")
    if (declared := declared_size(media, head)) > media.size:
        raise bad_media(media, f"is truncated: it has {media.size:,} of at least {declared:,} bytes")
