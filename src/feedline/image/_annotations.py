"""Checks an image's masks, boxes and points, and takes them to where its view shows them."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._native import image as native
from feedline.errors import SampleError
from feedline.image import _png
from feedline.image._batch import BatchDecoder, Size
from feedline.image._inputs import get_file, is_array, is_pillow, name_failure
from feedline.workers._context import current

_BOX = "each box must be four numbers: left, top, right and bottom, in pixels"
_POINT = "each point must be x and y in pixels, and may have its visibility as a third number"


class AnnotationMover:
    """For one sample."""

    def __init__(self, decoder: BatchDecoder, recipe: native.Recipe, size: Size, key: int) -> None:
        self._decoder, self._recipe, self._size = decoder, recipe, size
        self._placement = native.Placement(recipe, size, key)

    def geometry(self, *, with_turns: bool) -> dict[str, Any]:
        placement = self._placement
        geometry = {"size": self._size, "crop": tuple(placement.window), "flipped": placement.flipped}
        return geometry | {"turns": placement.turns} if with_turns else geometry

    def move_boxes(self, value: Any) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """The boxes that are still in view, and which those are."""
        boxes = _coordinates(value, (0, 4), _BOX)
        if boxes.ndim != 2 or boxes.shape[1] != 4:
            hint = "; put a single box in a list" if boxes.shape == (4,) else ""
            raise SampleError(f"it has the shape {boxes.shape}, and {_BOX}{hint}")
        sound = np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] >= boxes[:, :2]).all(axis=1)
        if not sound.all():
            row = int(sound.argmin())
            raise SampleError(
                f"box {row} is {boxes[row].tolist()}, and {_BOX}; if it is COCO's, add the left and top to its width "
                "and height"
            )
        if boxes.size and 0 < boxes.max() <= 1 < min(self._size):
            current().warn(
                "boxes as shares",
                "all boxes of some images lie within their first pixel; Joint takes pixels, so multiply coordinates "
                "that run from 0 to 1 by the image's width and height",
            )
        self._placement.move_boxes(boxes)
        moved = boxes.astype(np.float32)
        kept: NDArray[np.bool_] = (moved[:, 2] > moved[:, 0]) & (moved[:, 3] > moved[:, 1])
        return moved[kept], kept

    def move_points(self, value: Any) -> NDArray[np.float32]:
        points = _coordinates(value, (0, 2), _POINT)
        if points.ndim == 0 or points.shape[-1] not in (2, 3):
            raise SampleError(f"it has the shape {points.shape}, and {_POINT}")
        self._placement.move_points(points.reshape(-1, points.shape[-1]))
        return points.astype(np.float32)

    def move_mask(self, value: Any, fill: float) -> NDArray[Any]:
        """A list of masks becomes one array with a first axis for them."""
        if not isinstance(value, list | tuple) or (value and _is_row_of_numbers(value[0])):
            return self._resample(self._read_mask(value), fill)
        masks = [self.move_mask(mask, fill) for mask in value]
        if len(shapes := {mask.shape for mask in masks}) > 1:
            raise SampleError(
                f"its masks become arrays of the shapes {sorted(shapes)}, which do not stack; make them alike"
            )
        return np.stack(masks) if masks else np.empty((0, *self._placement.size), np.uint8)

    def _read_mask(self, value: Any) -> NDArray[Any]:
        if isinstance(value, list | tuple) or (is_array(value) and value.ndim > 1):
            try:
                return np.asarray(value)
            except ValueError:
                raise SampleError("the mask's rows differ in length; give a rectangle of ids") from None
        if value is None:
            raise SampleError("the mask is missing (None); remove the sample")
        orient, _, max_pixels = self._decoder
        file = value if is_pillow(value) else get_file(value)
        if not is_pillow(file) and (ids := _png.read_ids(self._recipe, file, orient, max_pixels)) is not None:
            return ids
        from feedline.image import _pillow

        try:
            return _upright(*_pillow.decode_ids(file, orient=orient, max_pixels=max_pixels))
        except SampleError as error:
            raise name_failure(value, error) from error.__cause__

    def _resample(self, mask: NDArray[Any], fill: float) -> NDArray[Any]:
        if mask.dtype.kind not in "biuf":
            raise SampleError(f"the mask holds {mask.dtype} values, and not numbers")
        axis = mask.ndim - 2 if mask.shape[-2:] == self._size else 0
        if mask.shape[axis : axis + 2] != self._size:
            turned = self._size[::-1] in (mask.shape[:2], mask.shape[-2:]) and self._decoder.orient
            hint = "; if it was drawn without regard to the image's EXIF orientation, pass orient=False to Decode"
            raise SampleError(
                f"the mask has the shape {mask.shape}, but the image's height and width are {self._size}"
                + (hint if turned else "; resize the mask, or check that the two belong together")
            )
        dtype = _with_room_for(fill, mask.dtype)
        flat = mask.reshape(*mask.shape[:axis], self._size[0] * self._size[1], *mask.shape[axis + 2 :])
        moved: NDArray[Any] = flat.take(self._sources, axis).astype(dtype, copy=False)
        if self._placement.has_blanks:
            # No pixel of an instance's mask of booleans is "ignored": it only is not the instance.
            np.moveaxis(moved, (axis, axis + 1), (0, 1))[self._sources < 0] = False if mask.dtype == bool else fill
        return moved

    @functools.cached_property
    def _sources(self) -> NDArray[np.int64]:
        sources = np.empty(self._placement.size, np.int64)
        self._placement.find_sources(sources)
        return sources


def _with_room_for(fill: float, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Whether or not this view has blanks, so that every row of a batch has one dtype."""
    if dtype.kind not in "iu" or (fill.is_integer() and np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max):
        return dtype
    if not fill.is_integer() or (wider := np.promote_types(dtype, np.min_scalar_type(int(fill)))).kind == "f":
        raise SampleError(f"the mask holds {dtype} ids, which cannot be mask_fill={fill:g}; choose one that they can")
    return wider


def _is_row_of_numbers(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], int | float)


def _coordinates(value: Any, no_rows: tuple[int, int], rule: str) -> NDArray[np.float64]:
    """A copy, which may be changed."""
    try:
        # Tables give nested lists as arrays of arrays.
        array = np.asarray(value.tolist() if isinstance(value, np.ndarray) and value.dtype == object else value)
    except (TypeError, ValueError):
        array = None
    if array is None or array.dtype.kind not in "iuf":
        raise SampleError(f"it is {value!r:.120}, and {rule}" + "; give [] for none" * (value is None))
    return np.empty(no_rows) if array.shape == (0,) else np.array(array, np.float64, order="C")


def _upright(stored: NDArray[Any], orientation: int) -> NDArray[Any]:
    mirrored = stored[:: -1 if orientation in (3, 4, 6, 7) else 1, :: -1 if orientation in (2, 3, 7, 8) else 1]
    return mirrored.swapaxes(0, 1) if orientation > 4 else mirrored
