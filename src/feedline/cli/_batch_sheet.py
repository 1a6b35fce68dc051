"""The sheet of `feedline profile`: the rows that a loader yields, with their masks, boxes, points and labels."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from feedline.cli._batch_roles import Array, Role, as_frames, find_levels, find_roles
from feedline.cli._batch_rows import Row, split_rows
from feedline.cli._captions import caption_of
from feedline.cli._overlays import as_planes, draw_boxes, draw_mask, draw_points
from feedline.cli._sheet import Tile, write_sheet
from feedline.cli._text import format_count
from feedline.errors import ConfigError
from feedline.loader._loader import Loader

_SIDE, _COLUMNS = 224, 6
_MOST_ROWS, _MOST_TILES = 24, 60
_MOST_FRAMES, _MOST_IN_A_ROW = 8, 12


class BatchSheet:
    """Copies a loader's first rows, so that the batches' buffers stay free for reuse, and draws them afterwards."""

    def __init__(self, loader: Loader) -> None:
        self._options, self._classes = loader._session.options, loader.dataset.classes or []
        self._batch_size = loader.batch_size
        self._rows: list[Row] = []

    def add(self, yielded: Any) -> None:
        if room := _MOST_ROWS - len(self._rows):
            batch = yielded[0] if self._options.with_info else yielded
            self._rows += split_rows(batch, room, batch_size=self._batch_size, uncollated=self._options.collate is list)

    def write(self, path: str) -> list[str]:
        """Returns lines that say what each field was taken for."""
        painter = _Painter(self._rows, self._classes)
        rows = [painter.tiles(number, row) for number, row in enumerate(self._rows)]
        if not (width := max(map(len, rows), default=0)):
            fields = ", ".join(name for name in self._rows[0] if name) if self._rows else ""
            raise ConfigError(
                f"--sheet found no decoded images in the loader's batches{f' (fields: {fields})' * bool(fields)}; "
                "map fl.image.Decode over the images, or look at stored ones with feedline inspect --sheet"
            )
        rows = rows[: _MOST_TILES // width]
        tiles = [tile for row in rows for tile in (*row, *[None] * (width - len(row)))]
        write_sheet(path, tiles, columns=width * max(1, _COLUMNS // width), side=_SIDE)
        return [f"wrote {format_count(len(rows), 'row')} to {path}", *painter.legend()]


class _Painter:
    def __init__(self, rows: Sequence[Row], classes: Sequence[str]) -> None:
        self._classes, self._roles = classes, find_roles(rows)
        self._levels = {
            name: find_levels([as_frames(array) for row in rows for array in self._fields(row, role, name).values()])
            for name, role in self._roles.items()
            if role == "picture"
        }

    def legend(self) -> Iterator[str]:
        for name, role in self._roles.items():
            levels = f", with values taken as {self._levels[name][0]}" if role == "picture" else ""
            yield f"  {name or 'the batch'}: {role}{levels}"

    def _fields(self, row: Row, role: Role, only: str | None = None) -> dict[str, Array]:
        found = ((name, row.get(name)) for name, own in self._roles.items() if own == role and only in (None, name))
        return {name: value for name, value in found if isinstance(value, np.ndarray) and value.size}

    def tiles(self, number: int, row: Row) -> list[Tile]:
        pictures = {name: as_frames(array) for name, array in self._fields(row, "picture").items()}
        masks = {name: as_planes(array) for name, array in self._fields(row, "mask").items()}
        drawn: list[tuple[str, Image.Image]] = []
        for name, frames in pictures.items():
            size = frames.shape[1:3]
            own = [mask for field, mask in masks.items() if _owner(field, pictures, mask.shape[1:]) == name]
            for frame in np.linspace(0, len(frames) - 1, min(len(frames), _MOST_FRAMES)).round().astype(int).tolist():
                levels = np.nan_to_num(self._levels[name][1](frames[frame])).clip(0, 255).round()
                picture = _scaled(levels.astype(np.uint8))
                for planes in own:
                    picture = draw_mask(picture, planes[[frame]] if len(planes) == len(frames) else planes)
                self._annotate(picture, _SIDE / max(size), row, name, pictures)
                drawn.append((f"{name}{f'[{frame}]' * (len(frames) > 1)} {size[1]}x{size[0]}", picture))
        for name, planes in masks.items():
            if pictures and _owner(name, pictures, size := planes.shape[1:]) is None:
                picture = draw_mask(_scaled(np.zeros((*size, 3), np.uint8)), planes)
                drawn.append((f"{name} {size[1]}x{size[0]}", picture))
        captions = itertools.chain(
            ["; ".join(filter(None, [*self._labels(row), caption_of(row)]))], itertools.repeat("")
        )
        return [Tile(picture, f"{number}: {title}", next(captions)) for title, picture in drawn[:_MOST_IN_A_ROW]]

    def _annotate(self, picture: Image.Image, scale: float, row: Row, name: str, pictures: dict[str, Array]) -> None:
        for field, boxes in self._fields(row, "boxes").items():
            if _owner(field, pictures) == name:
                draw_boxes(picture, boxes, self._box_names(row, boxes.size // 4), scale)
        for field, points in self._fields(row, "points").items():
            if _owner(field, pictures) == name:
                draw_points(picture, points, scale)

    def _box_names(self, row: Row, count: int) -> list[str]:
        for label in self._fields(row, "label").values():
            if label.shape == (count,) and label.dtype.kind != "f":
                return list(map(str, label.tolist()))  # `classes` are those of whole samples
        return []

    def _labels(self, row: Row) -> Iterator[str]:
        for label in self._fields(row, "label").values():
            if not label.ndim:
                yield f"{label:.4g}" if label.dtype.kind == "f" else self._class_name(int(label))
            elif label.dtype.kind == "f" and label.min() >= 0 and label.max() <= 1:
                # Smoothing gives every class a little, which is not worth naming.
                top = [at for at in np.argsort(-label, kind="stable")[:3].tolist() if label[at] > label.min()]
                yield ", ".join(f"{self._class_name(at)} ({label[at]:.0%})" for at in top or range(min(len(label), 3)))
        yield from (value for name, value in row.items() if name == "label" and isinstance(value, str))

    def _class_name(self, label: int) -> str:
        return (self._classes[label] if 0 <= label < len(self._classes) else "") or f"class {label}"


def _owner(field: str, pictures: dict[str, Array], size: tuple[int, ...] | None = None) -> str | None:
    """The picture that an annotation belongs to: one in the same record, or else `image`, or else the first."""
    fitting = [name for name, frames in pictures.items() if size in (None, frames.shape[1:3])]
    record = field.rpartition(".")[0]
    return min(fitting, key=lambda name: (name.rpartition(".")[0] != record, name != "image"), default=None)


def _scaled(pixels: Array) -> Image.Image:
    """Enlarging keeps pixels square, so that it hides no blur or aliasing."""
    height, width = pixels.shape[:2]
    scale = _SIDE / max(height, width)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    return Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.LANCZOS)
