"""Turns decoded frames into upright RGB."""

import threading
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.storage._media import Media, bad_media
from feedline.video._container import pyav
from feedline.video._index import VideoIndex


class _Scalers(threading.local):
    """One for each thread, since setting one up costs more than converting a frame."""

    def __init__(self) -> None:
        self.scaler: Any = None

    def get(self) -> Any:
        if self.scaler is None:
            self.scaler = pyav().video.reformatter.VideoReformatter()
        return self.scaler


_scalers = _Scalers()


# For EXIF's orientations 1 to 8: whether to swap the axes, then to reverse the rows, then to reverse the columns.
_TURNS = [(0, 0, 0), (0, 0, 1), (0, 1, 1), (0, 1, 0), (1, 0, 0), (1, 0, 1), (1, 1, 1), (1, 1, 0)]


def to_rgb(frame: Any, media: Media, index: VideoIndex) -> NDArray[np.uint8]:
    """HWC and cropped, by the frame's own colour matrix and range. Frames of another size get the first one's."""
    height, width = index.header.height, index.header.width
    try:
        rgb = _scalers.get().reformat(frame, width, height, "rgb24", threads=1)
    except pyav().FFmpegError as error:
        problem = f"has frames that FFmpeg cannot turn into RGB ({frame.format.name}, colour matrix {frame.colorspace})"
        raise bad_media(media, problem) from error
    top, bottom, left, right = index.display.crop
    pixels: NDArray[np.uint8] = rgb.to_ndarray()[top : height - bottom, left : width - right]
    return pixels


def upright(pixels: NDArray[np.uint8], orientation: int) -> NDArray[np.uint8]:
    swap, rows, columns = _TURNS[orientation - 1]
    return pixels.swapaxes(0, swap)[:: -1 if rows else 1, :: -1 if columns else 1]


def orientation(frame: Any) -> int:
    """The display matrix as an EXIF orientation, to the nearest quarter turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    # A stored point (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    return 1 + _TURNS.index((1, b < 0, c < 0) if abs(b) > abs(a) else (0, d < 0, a < 0))


def checksum(frame: Any) -> int:
    """Of the pixels alone: the padding after each row holds whatever was there before."""
    layout = frame.format
    total = 0
    if not layout.is_planar or len(frame.planes) != len(layout.components):
        return zlib.crc32(_scalers.get().reformat(frame, format="rgb24", threads=1).to_ndarray().tobytes())
    for plane, component in zip(frame.planes, layout.components, strict=True):
        rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)
        total = zlib.crc32(rows[:, : plane.width * -(-component.bits // 8)].tobytes(), total)
    return total
