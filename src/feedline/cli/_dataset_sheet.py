"""The sheet of `feedline inspect`: a picture for each image, and a row of frames for each video."""

import contextlib
from typing import Any

import numpy as np
from PIL import Image

from feedline.cli._captions import caption_of
from feedline.cli._media_fields import MediaFields
from feedline.cli._sheet import Tile, write_sheet
from feedline.cli._target import Target
from feedline.dataset._dataset import Dataset
from feedline.errors import ConfigError, SampleError
from feedline.image import Decode
from feedline.video import Clip

_COLUMNS, _ROWS = 6, 6
_SIDE = 160
_SIDECARS = {"txt": ".txt", "caption": ".caption"}


def draw_dataset(path: str, dataset: Dataset, media: MediaFields, target: Target) -> int:
    """Returns how many samples it shows."""
    if not media.kinds or not len(dataset):
        raise ConfigError("--sheet found no images or videos to draw; for a manifest, give --path-field and --root")
    per_sample = _COLUMNS if "videos" in media.kinds else 1
    count = min(len(dataset), _COLUMNS * _ROWS // per_sample)
    sidecars = target.open_with_sidecars(_SIDECARS)
    tiles: list[Tile] = []
    for number in range(count):
        # A folder is stored class by class, and any of its files is as cheap to read as the first.
        index = number * len(dataset) // count if target.is_media else number
        tiles += _tiles(dataset, index, media, _sidecar_caption(sidecars, index) if sidecars else "")
    write_sheet(path, tiles, columns=_COLUMNS, side=_SIDE)
    return count


def _sidecar_caption(sidecars: Dataset, index: int) -> str:
    for field in _SIDECARS:
        with contextlib.suppress(SampleError):  # an image without a caption is still worth showing
            return str(sidecars.select([index]).column(field)[0])
    return ""


def _tiles(dataset: Dataset, index: int, media: MediaFields, caption: str) -> list[Tile]:
    try:
        sample = dataset[index]
        pictures = [
            picture for _, kind, value in list(media.of(sample))[:_COLUMNS] for picture in _pictures(kind, value)
        ]
    except (SampleError, TypeError):
        return [Tile(None, f"{index}: unreadable")] * (_COLUMNS if "videos" in media.kinds else 1)
    label, classes = sample.get("label", sample.get("cls")), dataset.classes
    if classes and isinstance(label, int | np.integer) and 0 <= label < len(classes):
        label = classes[label]
    title = f"{index}: {sample.get('path', sample.get('__key__', '')) if label is None else label}"
    caption = caption or caption_of(sample)
    return [Tile(picture, title, "" if number else caption) for number, picture in enumerate(pictures)]


def _pictures(kind: str, value: Any) -> list[Image.Image]:
    key = np.zeros(1, np.uint64)
    if kind == "images":
        value = {"bytes": None, "path": value} if isinstance(value, str) else value
        pictures = list(Decode(layout="PIL", seek_index=False).apply([value], key))
    else:
        pictures = list(map(Image.fromarray, Clip(_COLUMNS, sample="uniform", layout="THWC").apply([value], key)[0]))
    for picture in pictures:
        picture.thumbnail((_SIDE, _SIDE))
    return pictures
