"""Random access to the frames of one video."""

import contextlib
import operator
import os
import reprlib
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline._checks import check_amount
from feedline.errors import ConfigError
from feedline.storage._media import Media, Segment, contents_of, segment_of
from feedline.video._cautions import warn_of_findings
from feedline.video._container import pyav
from feedline.video._decoder import FrameCursor
from feedline.video._index import VideoIndex
from feedline.video._pixels import to_rgb, upright
from feedline.video._recent import IndexHandle
from feedline.video._times import Timeline

_MAX_IDLE_DECODERS = 8

# Where the readers that were used last have stopped. A read takes its cursor out and then puts it back, each in one
# atomic step, so threads never share a decoder and there is no lock for a fork to inherit.
_idle: OrderedDict[object, FrameCursor] = OrderedDict()


def _park(owner: object, cursor: FrameCursor) -> None:
    if _idle.setdefault(owner, cursor) is not cursor:
        cursor.close()
    with contextlib.suppress(KeyError):
        while len(_idle) > _MAX_IDLE_DECODERS:
            _idle.popitem(last=False)[1].close()


def _release(owner: object) -> None:
    if (cursor := _idle.pop(owner, None)) is not None:
        cursor.close()


class Reader:
    """The frames of a video, given as a path, a URL or bytes.

    Frame i is always the i-th frame of a sequential decode, as upright RGB. A reader holds no descriptor and no thread,
    so there is nothing to close; it may be shared by threads, and pickled.
    """

    def __init__(self, path_or_bytes: str | os.PathLike[str] | bytes) -> None:
        pyav()
        self._handle = IndexHandle(contents_of(path_or_bytes, "video"))
        media = Media(self._handle.video)
        if (segment := segment_of(path_or_bytes, media.name)) != Segment():
            raise ConfigError(
                f"a Reader takes all of {media.name}, not {segment}; give its path, and the times to at()"
            )
        warn_of_findings(media, self._index)
        self._claim()

    @property
    def _index(self) -> VideoIndex:
        return self._handle.get()

    def _claim(self) -> None:
        self._owner = object()
        weakref.finalize(self, _release, self._owner)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._claim()

    def __len__(self) -> int:
        return len(self._index.frames)

    @property
    def fps(self) -> float:
        """Frames a second; the mean, if the rate varies."""
        return self._index.header.fps

    @property
    def timestamps(self) -> NDArray[np.float64]:
        """When each frame is shown, in seconds on the file's own clock, which need not start at 0."""
        return self._index.frames["time"].copy()

    @property
    def key_frames(self) -> NDArray[np.int64]:
        """The indices of the key frames."""
        return np.flatnonzero(self._index.frames["key"])

    def __getitem__(self, index: SupportsIndex | slice) -> NDArray[np.uint8]:
        """One frame as uint8 HWC, or a slice of them as THWC."""
        if isinstance(index, slice):
            return self.get_batch(range(len(self))[index])
        frame: NDArray[np.uint8] = self.get_batch([index])[0]
        return frame

    def get_batch(self, indices: Iterable[SupportsIndex]) -> NDArray[np.uint8]:
        """The frames at `indices`, in that order, as uint8 THWC. Each is decoded once, however often it is named."""
        media, index = Media(self._handle.video), self._index
        numbers, count = list(map(operator.index, indices)), len(index.frames)
        for number in numbers:
            if not -count <= number < count:
                raise IndexError(f"frame {number} is out of range: {media.name} has {count} frames")
        return self._read(media, index, [number % count for number in numbers])

    def at(self, seconds: ArrayLike, tolerance: float | None = None) -> NDArray[np.uint8]:
        """The frames shown at `seconds`, on the clock of `timestamps`: uint8 THWC, or HWC for a single number.

        With `tolerance`, each time takes the frame whose own time is nearest, and that must be within so many seconds.
        A time that has no frame is a `SampleError`.
        """
        media, index, times = Media(self._handle.video), self._index, np.asarray(seconds)
        if times.dtype.kind not in "iuf":
            raise TypeError(f"seconds must be a number or a sequence of numbers, not {reprlib.repr(seconds)}")
        limit = None if tolerance is None else check_amount("tolerance", tolerance)
        timeline, is_float32 = Timeline(index, media.name), times.dtype == np.float32
        numbers = [timeline.frame_at(time, limit, is_float32=is_float32) for time in times.ravel().tolist()]
        batch = self._read(media, index, numbers)
        return batch.reshape(*times.shape, *batch.shape[1:])

    def _read(self, media: Media, index: VideoIndex, numbers: list[int]) -> NDArray[np.uint8]:
        rows: dict[int, list[int]] = {}
        for row, number in enumerate(numbers):
            rows.setdefault(number, []).append(row)
        batch = np.empty((len(numbers), *index.upright_size, 3), np.uint8)
        wanted = sorted(rows)
        cursor = _idle.pop(self._owner, None) or FrameCursor(media, index)
        try:
            for number, frame in zip(wanted, cursor.read(wanted, once=False), strict=True):
                pixels = upright(to_rgb(frame, media, index), index.header.orientation)
                for row in rows[number]:
                    batch[row] = pixels
        except BaseException:
            cursor.close()
            raise
        _park(self._owner, cursor)
        return batch
