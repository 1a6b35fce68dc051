"""The photos in other forms: as PNG, as large as a camera's, and in a tar."""

import functools
import os
import random
import tarfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image, ImageOps

from benchmarks.harness import CORES, Options
from benchmarks.photos import photo_folder, photo_paths, source_name

FILES, CLASSES = 2048, 8
MOSAICS, MOSAIC_SIZE = 16, (4000, 3000)
SHAPED, SHAPE_RATIOS = 64, (1, 4 / 3, 3 / 4, 3 / 2, 2 / 3, 16 / 9, 9 / 16, 4 / 5, 5 / 4, 1.41, 2.2)
TILE = (500, 375)  # the commonest size in ImageNet, so that most photos keep all their detail


def png_folder(options: Options) -> str:
    """The photos as Pillow saves them by default."""
    paths = photo_paths(options)[:FILES]
    return _write_folder(options, "png", ".png", len(paths), functools.partial(_write_png, paths))


def large_folder(options: Options) -> str:
    """Mosaics of the photos, saved as by a camera: baseline JPEG of 12 megapixels, 4:2:0, quality 90."""
    return _write_folder(options, "large", ".jpg", MOSAICS, functools.partial(_write_mosaic, photo_paths(options)))


def captioned_folder(options: Options) -> str:
    """Mosaics of 1 to 4 megapixels in many shapes, saved like the large ones, each with a caption beside it."""
    paths = photo_paths(options)

    def write(number: int, target: Path) -> None:
        area, ratio = 1e6 + 3e6 * number / (SHAPED - 1), SHAPE_RATIOS[number % len(SHAPE_RATIOS)]
        _write_mosaic(paths, number, target, (round((area * ratio) ** 0.5), round((area / ratio) ** 0.5)))

    folder = _write_folder(options, "captioned", ".jpg", SHAPED, write)
    for path in Path(folder).rglob("*.jpg"):
        if not (caption := path.with_suffix(".txt")).exists():
            caption.write_text(f"a mosaic of photographs, number {path.stem}, animals, tools, food, daylight, sharp\n")
    return folder


def photo_tar(options: Options) -> str:
    """The files of the main job in one archive, for a loader that reads no folders."""
    folder = Path(photo_folder(options, distinct=True))
    target = Path(f"{folder}.tar")
    if not target.exists():
        partial = Path(f"{target}.{os.getpid()}")
        with tarfile.open(partial, "w", format=tarfile.USTAR_FORMAT) as archive:
            for path in sorted(folder.rglob("*.jpg")):
                archive.add(path, path.name)
        partial.rename(target)
    return str(target)


def _write_png(paths: list[Path], number: int, target: Path) -> None:
    with Image.open(paths[number]) as photo:
        (photo if photo.mode in ("L", "RGB") else photo.convert("RGB")).save(target, icc_profile=None)


def _write_mosaic(paths: list[Path], number: int, target: Path, size: tuple[int, int] = MOSAIC_SIZE) -> None:
    chance, mosaic = random.Random(number), Image.new("RGB", size)
    for top in range(0, mosaic.height, TILE[1]):
        for left in range(0, mosaic.width, TILE[0]):
            with Image.open(chance.choice(paths)) as photo:
                mosaic.paste(ImageOps.fit(photo.convert("RGB"), TILE), (left, top))
    mosaic.save(target, quality=90, subsampling="4:2:0")


def _write_folder(options: Options, kind: str, suffix: str, different: int, write: Callable[[int, Path], None]) -> str:
    """A subfolder for each class. `write(number, target)` makes the different files, and the rest are hard links."""
    folder = Path(options.scratch, f"{kind}-{source_name(options)}")
    if not folder.exists():
        partial = Path(f"{folder}.{os.getpid()}")
        targets = [partial / f"class_{number % CLASSES}" / f"{number:07}{suffix}" for number in range(FILES)]
        for target in targets[:CLASSES]:
            target.parent.mkdir(parents=True)
        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(write, range(different), targets))
        for number in range(different, FILES):
            os.link(targets[number % different], targets[number])
        partial.rename(folder)
    return str(folder)
