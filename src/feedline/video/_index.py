"""A video's packet index: which packet holds each frame, and where decoding can start."""

import dataclasses
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Names the cache entries, with the version of the layout below.
KIND = "video1"
# Holds the `Display` of a video whose entry was written without one.
DISPLAY_KIND = "display1"
# Likewise for `VideoIndex.stated_end`.
END_KIND = "end1"

# One for each packet, in decoding order.
PACKET = np.dtype(
    [
        ("offset", "<i8"),  # of its bytes if `VideoHeader.direct`; otherwise as the demuxer reports it
        ("stamp", "<i8"),  # a time from which the demuxer reaches it
        ("size", "<i4"),
        ("frame", "<i4"),  # the frame that the decoder makes of it, or -1
        ("unreferenced", "?"),
    ]
)
# One for each frame, in the order of a sequential decode.
FRAME = np.dtype(
    [
        ("time", "<f8"),
        ("packet", "<i4"),
        ("start", "<i4"),  # the packet from which to decode it
        ("checksum", "<u4"),  # if `VideoHeader.checked`
        ("key", "?"),
    ]
)


@dataclasses.dataclass(frozen=True)
class VideoHeader:
    stream: int
    codec: str
    decoder: str
    options: dict[str, str]
    extradata: str  # in hexadecimal
    reorder_depth: int
    colorspace: int
    color_range: int
    height: int  # as stored, before turning upright
    width: int
    orientation: int  # as in EXIF
    fps: float
    # Packets lie in the file just as the decoder takes them, so reading needs no demuxer.
    direct: bool
    # Timestamps could not name the frames, so they were counted by decoding, and seeks are checked against that.
    checked: bool


@dataclasses.dataclass(frozen=True)
class Display:
    """The rest of what the file says about its frames."""

    crop: list[int]  # top, bottom, left and right, before turning upright
    findings: dict[str, str]  # what the frames do not live up to: topics of `_cautions.py`, with their details


@dataclasses.dataclass(frozen=True)
class VideoIndex:
    header: VideoHeader
    packets: NDArray[np.void]
    frames: NDArray[np.void]
    display: Display
    stated_end: float | None  # when the container says that the last frame ends, on the clock of the frames

    @property
    def upright_size(self) -> tuple[int, int]:
        top, bottom, left, right = self.display.crop
        height, width = self.header.height - top - bottom, self.header.width - left - right
        return (width, height) if self.header.orientation > 4 else (height, width)

    @functools.cached_property
    def nbytes(self) -> int:
        return self.packets.nbytes + self.frames.nbytes

    @functools.cached_property
    def time_rounding(self) -> float:
        """How far two times may be out of step. Matroska and FLV round a steady rate to whole milliseconds."""
        gaps = set((np.diff(self.frames["time"][:64]) * 1000).round(3).tolist())
        return 1e-3 if gaps and gaps == {round(min(gaps)), round(min(gaps)) + 1} else 0.0

    def to_entry(self) -> dict[str, Any]:
        tables = {"packets": self.packets.view(np.uint8), "frames": self.frames.view(np.uint8)}
        header, display = dataclasses.asdict(self.header), dataclasses.asdict(self.display)
        return {"header": header, "display": display, "end": self.stated_end, **tables}

    @staticmethod
    def from_entry(entry: dict[str, Any]) -> "VideoIndex":
        packets, frames = entry["packets"].view(PACKET), entry["frames"].view(FRAME)
        return VideoIndex(VideoHeader(**entry["header"]), packets, frames, Display(**entry["display"]), entry["end"])
