"""Generated photos, for the demo, tests and benchmarks."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_STRETCH = (0.7, 1.2)


def write_photos(
    folder: str | os.PathLike[str], count: int, *, classes: int = 4, seed: int = 0, size: tuple[int, int] = (375, 500)
) -> list[Path]:
    """Writes `count` different JPEGs of about `size` (height, width) to `folder/class_<c>/`, and returns their paths.

    Like photos, they have edges and detail at every scale, some stand upright, and both common subsamplings occur.
    """
    rng = np.random.default_rng(seed)
    side = int(max(size) * _STRETCH[1] * 1.5) + 2
    scene = _scene(rng, side)
    tints = rng.uniform(0.6, 1.0, (classes, 3))
    scenes: dict[int, Image.Image] = {}
    paths = []
    for number in range(count):
        label = number % classes
        home = Path(folder, f"class_{label:0{len(str(classes - 1))}}")
        if label not in scenes:
            home.mkdir(parents=True, exist_ok=True)
            scenes[label] = scene.point(np.outer(tints[label], np.arange(256)).astype(int).ravel().tolist())
        height, width = (max(1, int(length * rng.uniform(*_STRETCH))) for length in size)
        if rng.random() < 0.25:
            height, width = width, height
        top, left = int(rng.integers(side - height)), int(rng.integers(side - width))
        photo = scenes[label].crop((left, top, left + width, top + height))
        # A patch of a colour of its own tells apart photos that are cut from the same place.
        photo.paste(
            tuple(rng.integers(256, size=3).tolist()), (width // 3, height // 3, width // 2 + 1, height // 2 + 1)
        )
        paths.append(home / f"photo_{number:06}.jpg")
        photo.save(paths[-1], quality=int(rng.integers(85, 97)), subsampling=int(rng.choice([0, 2])))
    return paths


def _scene(rng: np.random.Generator, side: int) -> Image.Image:
    def noise(cells: int) -> NDArray[np.float32]:
        grid = Image.fromarray(rng.standard_normal((cells + 1, cells + 1), np.float32))
        return np.asarray(grid.resize((side, side), Image.Resampling.BILINEAR))

    regions = np.floor(noise(9) * 1.5 + noise(40) * 0.3).astype(int) % 8
    colours = rng.uniform(50, 220, (8, 3)).astype(np.float32)[regions]
    roughness = rng.uniform(0.2, 1.6, 8).astype(np.float32)[regions]
    texture = 18 * noise(side // 24) + roughness * (16 * noise(side // 6) + 14 * noise(side // 2) + 5 * noise(side))
    colours[..., 0] += 8 * noise(side // 4)
    return Image.fromarray((colours + texture[..., None]).clip(0, 255).astype(np.uint8))
