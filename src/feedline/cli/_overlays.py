"""Draws masks, boxes and points over a picture that has been scaled for a sheet."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from feedline.cli._batch_roles import Array
from feedline.cli._sheet import drawable

_COLOURS = np.array(
    [
        (255, 40, 40), (40, 220, 40), (40, 110, 255), (255, 220, 0), (255, 0, 255), (0, 230, 230), (255, 140, 0),
        (150, 60, 255), (170, 255, 110), (255, 150, 190), (0, 140, 120),
    ],
    np.uint8,
)  # fmt: skip
_OPACITY = 0.4
_IGNORED = 255


def _colour(number: int) -> tuple[int, ...]:
    return tuple(_COLOURS[number % len(_COLOURS)].tolist())


def as_planes(mask: Array) -> Array:
    """Ids as `(count, height, width)`: one plane of classes, or one for each instance or frame."""
    mask = mask[..., 0] if mask.ndim > 2 and mask.shape[-1] == 1 else mask
    mask = np.rint(np.nan_to_num(mask, posinf=0, neginf=0)) if mask.dtype.kind == "f" else mask
    return mask.reshape(-1, *mask.shape[-2:])


def draw_mask(picture: Image.Image, planes: Array) -> Image.Image:
    """0 stays clear. Beside other ids, those that losses ignore (255 and negative ones) are white."""
    if len(planes) == 1:
        ids = planes[0].astype(np.int32)
    else:
        ids = np.zeros(planes.shape[1:], np.int32)
        for number, plane in enumerate(planes):
            ids[plane > 0] = 1 + number % len(_COLOURS)
    ids = np.asarray(Image.fromarray(ids).resize(picture.size, Image.Resampling.NEAREST))
    colours = _COLOURS[(ids - 1) % len(_COLOURS)]
    if ((ids > 0) & (ids != _IGNORED)).any():
        colours[ids == _IGNORED] = 255
    colours[ids < 0] = 255
    around = np.pad(ids, 1, "edge")
    edge = (
        (around[:-2, 1:-1] != ids) | (around[2:, 1:-1] != ids) | (around[1:-1, :-2] != ids) | (around[1:-1, 2:] != ids)
    )
    opacity = ((ids != 0) * np.where(edge, 1, _OPACITY))[..., None]
    return Image.fromarray((np.asarray(picture) * (1 - opacity) + colours * opacity).round().astype(np.uint8))


def draw_boxes(picture: Image.Image, boxes: Array, names: Sequence[str], scale: float) -> None:
    """Boxes without area, as padding leaves them, are skipped."""
    draw, limit = ImageDraw.Draw(picture), 2 * max(picture.size)
    for number, box in enumerate((boxes.reshape(-1, 4) * scale).clip(-limit, limit).tolist()):
        left, top, right, bottom = box
        if right > left and bottom > top:
            corners = round(left), round(top), max(round(right) - 1, round(left)), max(round(bottom) - 1, round(top))
            draw.rectangle(corners, outline=_colour(number), width=2)
            if names:
                place = max(left, 0) + 3, max(top, 0) + 2
                draw.text(place, drawable(names[number]), "white", stroke_width=1, stroke_fill="black")


def draw_points(picture: Image.Image, points: Array, scale: float) -> None:
    """Points with visibility 0 are skipped, and so are those at (0, 0), as padding leaves them."""
    draw = ImageDraw.Draw(picture)
    for number, group in enumerate(points if points.ndim == 3 else points[:, None]):
        for x, y, *visibility in group.tolist():
            x, y = x * scale, y * scale
            if (x or y) and visibility != [0] and 0 <= x <= picture.width and 0 <= y <= picture.height:
                draw.ellipse((x - 3, y - 3, x + 3, y + 3), _colour(number), "black")
