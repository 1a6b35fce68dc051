"""Finds frames by time. A frame is shown from its own time until the next one's, and the last until the video ends."""

import bisect
import math

from feedline.errors import SampleError
from feedline.storage._media import Segment
from feedline.video._index import VideoIndex

# A time that is this near a frame's own means that frame, even if it lies before it.
_HAIR = 1e-4
_FLOAT32_STEP = 2.0**-23
# Manifests round their durations, or take them from a sound track that runs a little longer.
_OVERSHOOT = 0.1
# Between the starts of clips, however few frames there are.
_COARSEST_STEP = 0.25


class Timeline:
    """The times of one video's frames."""

    def __init__(self, index: VideoIndex, name: str) -> None:
        self._times, self._name = index.frames["time"], name
        self._interval = 1 / index.header.fps
        self._first, last = self._time(0), self._time(-1)
        self._end = last + self._interval
        # A small difference is rounding, or a trim inside the last frame, and would unsettle the starts of clips.
        if (stated := index.stated_end or last) > last and abs(stated - self._end) > _OVERSHOOT:
            self._end = stated
        self._hair = _HAIR + index.time_rounding

    def frame_at(self, time: float, tolerance: float | None, *, is_float32: bool) -> int:
        """The frame shown at `time` on the file's clock, or with `tolerance` the nearest one."""
        if not math.isfinite(time):
            raise SampleError(f"{self._name} has no frame at {time} s; give finite times")
        # A float64 may still be the sum of an offset and a float32, as in LeRobot.
        rounding = abs(time if is_float32 else time - self._first) * _FLOAT32_STEP
        if tolerance is None:
            if (number := self._shown(time, self._hair + rounding)) < 0 or time >= self._end:
                span = f"it runs from {self._first:.10g} s to {self._end:.10g} s"
                raise SampleError(f"{self._name} shows no frame at {time:.10g} s: {span}; {self._remedy(time)}")
        elif abs(self._time(number := self._shown(time, math.inf)) - time) > tolerance + rounding:
            raise SampleError(
                f"{self._name} has no frame within {tolerance:g} s of {time:.10g} s: the nearest is at "
                f"{self._time(number):.10g} s; {self._remedy(time)}, or raise tolerance"
            )
        return number

    def frames_in(self, segment: Segment) -> range:
        """The frames that begin in `segment`, which counts from the first frame, after a still that reaches into it."""
        start, length = segment.start or 0.0, self._end - self._first
        overshoot = max(min(self._interval, self._end - self._time(-1)), _OVERSHOOT)
        if (start and start > length - _HAIR) or (segment.end or 0) > length + overshoot:
            clock = f", which count from its first frame and not from {self._first:.10g} s before it, as timestamps do"
            raise SampleError(
                f"{self._name} lasts {length:.10g} s, so {segment} goes past its end; "
                f"correct the times{clock if self._first > 0 else ''}"
            )
        first = self._count_before(start)
        stop = len(self._times) if segment.end is None else self._count_before(segment.end)
        if first < stop:
            return range(first - (self._time(first) - self._first - start > _OVERSHOOT + self._slack(start)), stop)
        shown = self._shown(self._first + start, self._slack(start))
        return range(shown, shown + 1)

    def count_starts(self, frames: range, segment: Segment, span: float) -> int:
        """How many starts of clips leave `span` seconds of `segment`, whose frames are `frames`."""
        stop = self._time(frames.stop) if frames.stop < len(self._times) else self._end
        stop = min(stop, self._first + (segment.end or math.inf))
        earliest, step = self._grid(frames, segment)
        return max(math.ceil((stop - self._slack(stop - self._first) - earliest - span) / step), 1)

    def sample(self, frames: range, segment: Segment, start: int, count: int, fps: float) -> list[int]:
        """The frames shown at `count` times from start number `start` on. The last of `frames` stays on show."""
        earliest, step = self._grid(frames, segment)
        begin = earliest + start * step
        return [min(self._shown(begin + place / fps, self._hair), frames[-1]) for place in range(count)]

    def _time(self, number: int) -> float:
        return float(self._times[number])

    def _remedy(self, time: float) -> str:
        return (
            "add timestamps[0] to times that count from the first frame"
            if 0 <= time < self._first
            else "correct the time"
        )

    def _grid(self, frames: range, segment: Segment) -> tuple[float, float]:
        """The earliest start of a clip and the step to the next. At a steady rate, starts fall on the frames' times."""
        first, start, steps = self._time(frames.start), segment.start or 0.0, len(frames) - 1
        step = (self._time(frames[-1]) - first) / steps if steps else self._interval
        is_under_way = first < self._first + start - self._slack(start)
        return self._first + start if is_under_way else first, min(step, _COARSEST_STEP)

    def _slack(self, elapsed: float) -> float:
        return self._hair + elapsed * _FLOAT32_STEP

    def _count_before(self, elapsed: float) -> int:
        time, slack = self._first + elapsed, self._slack(elapsed)
        shown = self._shown(time, slack)
        return shown + (self._time(shown) < time - slack)

    def _shown(self, time: float, slack: float) -> int:
        """The next frame if it is the nearest and within `slack`, and else the last that has begun, or -1."""
        after = bisect.bisect_right(self._times, time)  # NumPy would first copy the column, which is not contiguous
        early = self._time(after) - time if after < len(self._times) else math.nan
        late = time - self._time(after - 1) if after else math.inf
        return after if early <= min(slack, late) else after - 1
