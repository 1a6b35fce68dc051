"""The photos with what goes with them: a mask and boxes, or a smaller partner."""

import functools
import json
import math
import os
import random
import shutil
from collections.abc import Callable
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from benchmarks.harness import Options
from benchmarks.photos import photo_folder, photo_paths, source_name

OBJECTS, OBJECT_CLASSES = (3, 11), 80  # seven an image on average, as in COCO
TILE, MULTIPLE = 480, 4
PAIRS, DIFFERENT_PAIRS = 2048, 128


def objects_folder(options: Options) -> str:
    """Beside each JPEG, a palette PNG of made-up objects and a JSON file of their boxes and labels."""
    return _write_once(options, "objects", _write_objects)


def pairs_folder(options: Options) -> str:
    """PNG tiles in `gt`, and the same tiles at a quarter of the size in `lq`."""
    return _write_once(options, "pairs", _write_pairs)


def _write_once(options: Options, kind: str, write: Callable[[Options, Path], None]) -> str:
    folder = Path(options.scratch, f"{kind}-{source_name(options)}")
    if not folder.exists():
        partial = Path(f"{folder}.{os.getpid()}")
        write(options, partial)
        partial.rename(folder)
    return str(folder)


def _write_objects(options: Options, folder: Path) -> None:
    shutil.copytree(photo_folder(options, distinct=True), folder, copy_function=os.link)
    different, written = len(photo_paths(options)), {}
    for path in folder.glob("*/*.jpg"):
        number = int(path.stem) % different
        if (first := written.setdefault(number, path)) == path:
            _annotate(path, random.Random(number))
            continue
        for suffix in (".png", ".json"):
            os.link(first.with_suffix(suffix), path.with_suffix(suffix))


def _annotate(path: Path, chance: random.Random) -> None:
    with Image.open(path) as photo:
        mask = Image.new("P", photo.size)
    mask.putpalette(random.Random(0).randbytes(768))
    boxes, labels = [], []
    for _ in range(chance.randint(*OBJECTS)):
        outline = _outline(mask.size, chance)
        across, down = zip(*outline, strict=True)
        boxes.append([round(edge, 2) for edge in (min(across), min(down), max(across), max(down))])
        labels.append(chance.randint(1, OBJECT_CLASSES))
        ImageDraw.Draw(mask).polygon(outline, fill=labels[-1])
    mask.save(path.with_suffix(".png"))
    path.with_suffix(".json").write_text(json.dumps({"boxes": boxes, "labels": labels}))


def _outline(size: tuple[int, int], chance: random.Random, corners: int = 24) -> list[tuple[float, float]]:
    """A ragged ring that lies inside the picture."""
    radii = [side * chance.uniform(0.04, 0.3) for side in size]
    x, y = (chance.uniform(radius, side - radius) for side, radius in zip(size, radii, strict=True))
    spokes = [(math.tau * corner / corners, chance.uniform(0.7, 1)) for corner in range(corners)]
    return [(x + radii[0] * reach * math.cos(turn), y + radii[1] * reach * math.sin(turn)) for turn, reach in spokes]


def _write_pairs(options: Options, folder: Path) -> None:
    import cv2
    import numpy as np

    paths = photo_paths(options)
    for name in ("gt", "lq"):
        (folder / name).mkdir(parents=True)
    for number in range(DIFFERENT_PAIRS):
        tile = _tile(paths, random.Random(number))
        for name, picture in {"gt": tile, "lq": tile.resize((TILE // MULTIPLE,) * 2, Image.Resampling.BICUBIC)}.items():
            path = functools.partial("{}/{:07}.png".format, folder / name)
            cv2.imwrite(path(number), np.asarray(picture)[..., ::-1], [cv2.IMWRITE_PNG_COMPRESSION, 3])
            for copy in range(number + DIFFERENT_PAIRS, PAIRS, DIFFERENT_PAIRS):
                os.link(path(number), path(copy))


def _tile(paths: list[Path], chance: random.Random) -> Image.Image:
    """Four photos, since one would have to be enlarged, and would then compress better than real tiles do."""
    tile, half = Image.new("RGB", (TILE, TILE)), TILE // 2
    for corner in [(0, 0), (half, 0), (0, half), (half, half)]:
        with Image.open(chance.choice(paths)) as photo:
            tile.paste(ImageOps.fit(photo.convert("RGB"), (half, half)), corner)
    return tile
