"""The transform from sound files to arrays of samples."""

import contextlib
import functools
import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from feedline._checks import check_amount, check_choice, check_optional_int
from feedline.audio._convert import convert, count_at, read_converted
from feedline.audio._open import open_recording
from feedline.audio._recording import Recording, library
from feedline.dataset._protocols import Transform
from feedline.errors import ConfigError
from feedline.plan._keys import fold
from feedline.plan._types import Keys
from feedline.storage._media import Media, Segment, bad_media, contents_of, segment_of
from feedline.workers._context import current

# Manifests round their durations, and some tools count an encoder's padding.
_END_TOLERANCE_SECONDS = 0.1
# Kept outside the transforms, since their attributes are part of a cache's key.
_first_rates: "weakref.WeakKeyDictionary[Decode, int]" = weakref.WeakKeyDictionary()


class Decode(Transform):
    """Gives float32 samples, shaped (channels, time), from a path, a URL, bytes or `{"bytes", "path"}`.

    With `"start"` and `"end"` beside `"path"` or `"bytes"`, it gives that segment, in seconds.

    Args:
        rate: The sample rate to resample to. `None` keeps each file's own.
        channels: 1 takes the mean of all channels, and `None` keeps each file's own. A mono file is repeated to any
            number, and 5.1 sound is mixed down to 2.
        seconds: Cuts a window of this length from the file or segment. A shorter one gets silence at its end.
        crop: `"random"` or `"center"`, which is where the window lies.
    """

    releases_gil = True
    _pure_ = True

    def __init__(
        self,
        rate: int | None = None,
        *,
        channels: int | None = 1,
        seconds: float | None = None,
        crop: Literal["random", "center"] = "random",
    ) -> None:
        library("soundfile")
        if rate is not None:
            library("soxr")
        self._rate = check_optional_int("rate", rate)
        self._channels = check_optional_int("channels", channels)
        self._seconds = None if seconds is None else check_amount("seconds", seconds)
        self._crop = check_choice("crop", crop, ("random", "center"))
        if self._seconds is not None and self._seconds * (self._rate or 2**20) <= 0.5:
            raise ConfigError(f"seconds={seconds!r} holds no sample; give None for the whole recording")

    @functools.cached_property
    def random(self) -> bool:
        """Whether the results depend on the keys."""
        return self._seconds is not None and self._crop == "random"

    def __call__(self, audio: Any, key: int = 0) -> NDArray[np.float32]:
        """One sample, for use inside your own functions. A random window comes from `key`."""
        return self._decode(audio, operator.index(key), None)

    def apply(self, samples: Sequence[Any], keys: Keys) -> Any:
        pairs = zip(samples, np.asarray(keys, np.uint64).tolist(), strict=True)
        if self._rate is None or self._channels is None or self._seconds is None:
            return [self._decode(sample, key, None) for sample, key in pairs]
        rows = Transform.allocate((len(samples), self._channels, round(self._seconds * self._rate)), np.float32)
        for row, (sample, key) in zip(rows, pairs, strict=True):
            self._decode(sample, key, row)
        return rows

    def _decode(self, value: Any, key: int, out: NDArray[np.float32] | None) -> NDArray[np.float32]:
        contents = contents_of(value, "audio")
        media = Media(contents, "audio")
        _refuse_other_times(value)
        segment = segment_of(value, media.name)
        with contextlib.closing(open_recording(contents, media)) as recording:
            rate = self._rate or self._note_rate(recording.rate, media)
            if self._seconds is None and not segment.start and segment.end is None:
                return np.ascontiguousarray(convert(recording.read_all(), recording, media, rate, self._channels).T)
            start, stop = _span(segment, recording, media, rate)
            size = stop - start if self._seconds is None else round(self._seconds * rate)
            slack = max(stop - start - size, 0)
            start += fold(key, "start") % (slack + 1) if self.random else slack // 2
            samples = read_converted(recording, media, start, min(start + size, stop), rate, self._channels).T
        if out is None and samples.shape[1] == size:
            return np.ascontiguousarray(samples)
        if out is None:
            out = np.empty((len(samples), size), np.float32)
        out[:, : samples.shape[1]] = samples
        out[:, samples.shape[1] :] = 0
        return out

    def _note_rate(self, rate: int, media: Media) -> int:
        if current().notes is not None and (first := _first_rates.setdefault(self, rate)) != rate:
            current().warn(
                "audio rates",
                f"{media.name} has {rate:,} samples a second and an earlier file {first:,}, which the arrays do not "
                "show; give fl.audio.Decode a rate",
            )
        return rate


def _refuse_other_times(value: Any) -> None:
    """NeMo and Lhotse state a segment in other words, and to pass over them would give the wrong part of the file."""
    if not isinstance(value, Mapping):
        return
    if (value.get("offset") and "start" not in value) or ({"start", "duration"} <= value.keys() and "end" not in value):
        raise ConfigError(
            f'a segment is given by "start" and "end" in seconds, but this value has {list(value)}; add them in a map '
            "before Decode, with None for the file's own start or end"
        )


def _span(segment: Segment, recording: Recording, media: Media, rate: int) -> tuple[int, int]:
    """Where the segment lies in the whole recording at `rate`."""
    total, duration = count_at(recording.length, recording.rate, rate), recording.length / recording.rate
    if not segment.start and segment.end is None:
        return 0, total
    first, last = segment.start or 0, duration if segment.end is None else segment.end
    if first >= duration or last > duration + _END_TOLERANCE_SECONDS:
        raise bad_media(media, f"lasts {duration:.10g} s, so {segment} lies past its end", "correct the times")
    start, stop = round(first * rate), total if segment.end is None else min(round(last * rate), total)
    if start >= stop:
        raise bad_media(media, f"has no sample in {segment}", "correct the times")
    return start, stop
