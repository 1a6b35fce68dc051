"""Finds frames by time. A frame is shown from its own time until the next one's, and the last for a mean interval."""

import bisect
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import SampleError
from feedline.storage._media import Segment
from feedline.video._index import VideoIndex

# A time that is this near a frame's own means that frame, even if it lies before it.
_HAIR = 1e-4
_FLOAT32_STEP = 2.0**-23
# Manifests round their durations, or take them from a sound track that runs a little longer.
_OVERSHOOT = 0.1


class Timeline:
    """The times of one video's frames. No search reads more than the part of the index that it asks about."""

    def __init__(self, index: VideoIndex, name: str) -> None:
        self._times, self._name = index.frames["time"], name
        self._interval = 1 / index.header.fps
        self._first, self._end = float(self._times[0]), float(self._times[-1]) + self._interval
        self._hair = _HAIR + index.time_rounding

    def frames_at(self, seconds: NDArray[Any], tolerance: float | None) -> NDArray[np.intp]:
        """The frames shown at `seconds` on the file's clock, or with `tolerance` the nearest ones."""
        times = seconds.astype(np.float64)
        if not np.isfinite(times).all():
            raise SampleError(f"{self._name} has no frame at {times[~np.isfinite(times)][0]} s; give finite times")
        if not times.size:
            return np.empty(0, np.intp)
        # A float64 may still be the sum of an offset and a float32, as in LeRobot.
        rounding = np.abs(times if seconds.dtype == np.float32 else times - self._first) * _FLOAT32_STEP
        if tolerance is None:
            numbers = self._shown(times, self._hair + rounding)
            if (outside := (numbers < 0) | (times >= self._end)).any():
                span = f"it runs from {self._first:.10g} s to {self._end:.10g} s"
                raise SampleError(f"{self._name} shows no frame at {times[outside][0]:.10g} s: {span}")
            return numbers
        numbers = self._shown(times, math.inf)
        if (far := np.abs(self._times[numbers] - times) > tolerance + rounding).any():
            raise SampleError(
                f"{self._name} has no frame within {tolerance:g} s of {times[far][0]:.10g} s: the nearest is at "
                f"{self._times[numbers[far][0]]:.10g} s; correct the time, or raise tolerance"
            )
        return numbers

    def frames_in(self, segment: Segment) -> range:
        """The frames that begin in `segment`, which counts from the first frame; if none does, the one shown in it."""
        start, length = segment.start or 0.0, self._end - self._first
        if start >= length or (segment.end or 0) > length + max(self._interval, _OVERSHOOT):
            raise SampleError(f"{self._name} lasts {length:.10g} s, so {segment} goes past its end; correct the times")
        first = self._count_before(start)
        stop = len(self._times) if segment.end is None else self._count_before(segment.end)
        if first < stop:
            return range(first, stop)
        (shown,) = self._shown(np.array([self._first + start]), self._slack(start)).tolist()
        return range(shown, shown + 1)

    def count_starts(self, frames: range, segment: Segment, span: float) -> int:
        """In how many ways, a mean interval apart, two times that are `span` apart fit among `frames` of `segment`."""
        stop = self._times[frames.stop] if frames.stop < len(self._times) else self._end
        stop = min(stop - self._first, segment.end or math.inf)
        room = stop - self._slack(stop) - (self._times[frames.start] - self._first) - span
        return max(math.ceil(room / self._interval_in(frames)), 1)

    def sample(self, frames: range, start: int, offsets: NDArray[np.float64]) -> list[int]:
        """The frames shown at `offsets` after start number `start` of `count_starts`, or else the last of `frames`."""
        times = self._times[frames.start] + start * self._interval_in(frames) + offsets
        return list(np.minimum(self._shown(times, self._hair), frames[-1]).tolist())

    def _interval_in(self, frames: range) -> float:
        steps = len(frames) - 1
        return float(self._times[frames[-1]] - self._times[frames.start]) / steps if steps else self._interval

    def _slack(self, elapsed: float) -> float:
        return self._hair + elapsed * _FLOAT32_STEP

    def _count_before(self, elapsed: float) -> int:
        time = self._first + elapsed
        (shown,) = self._shown(np.array([time]), self._slack(elapsed)).tolist()
        return int(shown + (self._times[shown] < time - self._slack(elapsed)))

    def _shown(self, times: NDArray[np.float64], slack: float | NDArray[np.float64]) -> NDArray[np.intp]:
        """The nearest frame if it is within `slack`, and else the last that has begun, or -1."""
        # NumPy would copy the whole column to search it, since it is not contiguous.
        low = max(bisect.bisect_right(self._times, times.min()) - 1, 0)
        window = self._times[low : bisect.bisect_right(self._times, times.max(), low) + 1]
        edges = np.concatenate([[-np.inf], window, [np.inf]])
        after = edges.searchsorted(times, "right")
        early = edges[after] - times
        numbers: NDArray[np.intp] = low + after - 2 + (early <= np.minimum(slack, times - edges[after - 1]))
        return numbers
