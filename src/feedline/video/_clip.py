"""The transform from videos to clips in the rows of a batch."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from feedline._checks import check_choice
from feedline.dataset._protocols import Transform
from feedline.errors import ConfigError, SampleError
from feedline.image import _arguments as check
from feedline.image._augment import Augmentation
from feedline.image._buckets import Buckets
from feedline.image._fit import Fit
from feedline.image._render import CropName, InterpolationName, Renderer
from feedline.plan._keys import fold
from feedline.plan._types import Keys
from feedline.storage._media import Media, Segment, contents_of, segment_of
from feedline.video._cautions import warn_of_findings
from feedline.video._container import pyav
from feedline.video._decoder import FrameCursor
from feedline.video._index import VideoIndex
from feedline.video._pixels import to_rgb
from feedline.video._recent import IndexHandle
from feedline.video._times import Timeline


class Clip(Transform):
    """Takes a clip from each video, given as a path, a URL, bytes or `{"bytes", "path"}`.

    With `"start"` and `"end"` beside `"path"` or `"bytes"`, the video is that segment, in seconds from its first frame.

    Args:
        frames: How many frames a clip has. A short video repeats its last frame.
        stride: The step from one frame to the next.
        fps: In place of `stride`, takes the frames that are shown at this many times a second.
        sample: `"random"` starts the clip anywhere, `"center"` takes the middle, and `"uniform"` takes the middle frame
            of each of `frames` equal parts of the video.
        views: `(clips, crops)` stacks the evaluation grid on a new first axis, clip by clip: clips evenly spaced from
            the video's start to its end, and crops evenly spaced along the longer side.
        layout: `"TCHW"`, `"THWC"` or `"CTHW"`.

    The other arguments are as in `image.Decode`. All frames of a clip have the same crop, flip, turn and augmentation.
    """

    releases_gil = False  # PyAV takes it back several times for each packet
    _pure_ = True

    def __init__(
        self,
        frames: int,
        *,
        stride: int = 1,
        fps: float | None = None,
        sample: Literal["random", "center", "uniform"] = "random",
        views: Sequence[int] | None = None,
        size: int | Sequence[int] | Fit | Buckets | None = None,
        crop: CropName | None = None,
        flip: bool = False,
        normalize: Literal["imagenet"] | Sequence[Any] | None = None,
        layout: Literal["TCHW", "THWC", "CTHW"] = "TCHW",
        interpolation: InterpolationName = "bilinear",
        resize: int | Sequence[int] | None = None,
        fill: int | Sequence[int] | None = None,
        rotate90: bool = False,
        augment: Sequence[Augmentation] = (),
    ) -> None:
        pyav()
        self._frames = check.count("frames", frames, most=2**20)
        self._stride = check.count("stride", stride, most=2**31)
        self._sample = check_choice("sample", sample, ("random", "center", "uniform"))
        self._layout = check_choice("layout", layout, ("TCHW", "THWC", "CTHW"))
        if sample == "uniform" and stride != 1:
            raise ConfigError(f'sample="uniform" spreads the frames over the whole video; leave out stride={stride}')
        self._fps = None if fps is None else check.bounded("fps", fps, 1e-6, 1e6)
        if fps is not None and stride != 1:
            raise ConfigError(f"fps={fps} and stride={stride} both set the step between frames; give one of them")
        if fps is not None and sample == "uniform":
            raise ConfigError(f'sample="uniform" spreads the frames over the whole video; leave out fps={fps}')
        if views is not None and not (isinstance(views, tuple | list) and len(views) == 2):
            raise ConfigError(f"views={views!r} must be (clips, crops), such as (4, 3)")
        self._clips, self._crops = (check.count("views", count, most=1024) for count in views or (1, 1))
        self._views = () if views is None else (self._clips * self._crops,)
        self._random_start = sample == "random" and views is None
        if self._crops > 1 and (size is None or isinstance(size, Fit | Buckets)):
            raise ConfigError(f"views={views!r} takes {self._crops} crops, so it needs a size, such as size=224")
        self._renderer = Renderer(
            size,
            crop=crop or ("center" if self._crops > 1 else None),
            crop_fraction=1.0 if self._crops > 1 else 0.875,  # the crops of a grid span the shorter side
            flip=flip,
            views=self._crops,
            normalize=normalize,
            channels_first=layout != "THWC",
            interpolation=interpolation,
            resize=resize,
            fill=fill,
            rotate90=rotate90,
            augment=augment,
        )
        if self._clips > 1:
            self._renderer.require_one_shape(views)

    @functools.cached_property
    def random(self) -> bool:
        """Whether the results depend on the keys."""
        return self._random_start or self._renderer.is_random

    def __call__(self, video: Any, key: int = 0) -> Any:
        """One clip, for use inside your own functions. All random choices come from `key`."""
        return self.apply([video], check.key(key))[0]

    def apply(self, samples: Sequence[Any], keys: Keys) -> Any:
        size, dtype = self._renderer.size, self._renderer.dtype
        rows: Any = Transform.allocate((len(samples), *self._shape(*size)), dtype) if size else [None] * len(samples)
        for row, (sample, key) in enumerate(zip(samples, np.asarray(keys, np.uint64).tolist(), strict=True)):
            video = contents_of(sample, "video")
            media = Media(video)
            segment, index = segment_of(sample, media.name), IndexHandle(video).get()
            warn_of_findings(media, index)
            try:
                sizes = [self._renderer.result_size(index.upright_size, fold(key, clip)) for clip in range(self._clips)]
            except SampleError as error:
                raise SampleError(f"{media.name}: {error}") from None
            if not size:
                rows[row] = np.empty(self._shape(*sizes[0]), dtype)
            self._fill(rows[row], media, index, self._choose(Timeline(index, media.name), segment, key), key)
        return rows

    def _shape(self, height: int, width: int) -> tuple[int, ...]:
        first, *rest = self._renderer.shape(height, width)
        leading = (first, self._frames) if self._layout == "CTHW" else (self._frames, first)
        return (*self._views, *leading, *rest)

    def _choose(self, timeline: Timeline, segment: Segment, key: int) -> list[list[int]]:
        """The frames of each clip."""
        clips, frames, inside = self._clips, self._frames, timeline.frames_in(segment)
        count = len(inside)
        if self._sample == "uniform":
            # Each clip takes one frame of each part, a little later than the clip before.
            middles = [inside[(2 * part + 1) * count // (2 * frames * clips)] for part in range(frames * clips)]
            return [middles[clip::clips] for clip in range(clips)]
        if self._fps is not None:
            starts = self._starts(timeline.count_starts(inside, segment, (frames - 1) / self._fps) - 1, key)
            return [timeline.sample(inside, segment, start, frames, self._fps) for start in starts]
        starts = self._starts(max(count - 1 - (frames - 1) * self._stride, 0), key)
        return [[inside[min(start + step * self._stride, count - 1)] for step in range(frames)] for start in starts]

    def _starts(self, latest: int, key: int) -> list[int]:
        if self._clips > 1:
            return [clip * latest // (self._clips - 1) for clip in range(self._clips)]
        return [fold(key, "start") % (latest + 1) if self._random_start else latest // 2]

    def _fill(self, row: NDArray[Any], media: Media, index: VideoIndex, chosen: list[list[int]], key: int) -> None:
        grid = row.reshape(self._clips, self._crops, *row.shape[-4:])
        grid = grid.swapaxes(2, 3) if self._layout == "CTHW" else grid
        places: dict[int, list[tuple[int, int]]] = {}
        for clip, numbers in enumerate(chosen):
            for step, number in enumerate(numbers):
                places.setdefault(number, []).append((clip, step))
        wanted, header = sorted(places), index.header
        with contextlib.closing(FrameCursor(media, index)) as cursor:
            for number, frame in zip(wanted, cursor.read(wanted, once=True), strict=True):
                pixels = [to_rgb(frame, media, index)]
                for clip, step in places[number]:
                    out = grid[clip, :, step : step + 1]
                    self._renderer.render(pixels, fold(key, clip), out, orientation=header.orientation)
