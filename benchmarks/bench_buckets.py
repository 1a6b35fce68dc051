"""Text-to-image batches: bucketed crops of a megapixel with captions and geometry, and the sizes that they need."""

import itertools
import os
import random
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import feedline as fl
from benchmarks.converted_photos import captioned_folder
from benchmarks.harness import CORES, Options, compare
from benchmarks.image_sides import PILLOW
from benchmarks.photos import photo_folder
from benchmarks.turns import compare_in_turns, count_in_turns
from feedline import image as I

BATCH, MEASURED_FILES = 8, 100_000
BUCKETS = I.Buckets(area=1024**2, step=64, max_ratio=4)


def ours(options: Options, counter: str, folder: str, interpolation: str, floats: bool) -> dict[str, float]:
    """Without the seek index, as in a first epoch."""
    photos = fl.read_images(folder, sidecars={"caption": ".txt"})
    scale = (0.5, 0.5) if floats else None
    decode = I.Decode(BUCKETS, crop="random", flip=True, interpolation=interpolation, normalize=scale, seek_index=False)
    data = photos.shuffle().map(I.Joint(decode, geometry="geometry"))
    with fl.Loader(data, BATCH, group_by=BUCKETS.assign(I.sizes(photos)), output="torch") as loader:
        counts = (len(batch["caption"]) for _ in itertools.count() for batch in loader)
        return count_in_turns(counts, counter, warm_up=2)


class PillowBuckets:
    """As the training scripts of kohya and diffusers: resize to cover, flip, crop, and with `floats` normalise."""

    def __init__(self, paths: list[Path], buckets: list[list[int]], interpolation: str, floats: bool) -> None:
        self.floats = floats
        self.paths, self.buckets, self.resample = paths, buckets, Image.Resampling[interpolation.upper()]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict:
        from torchvision.transforms import functional

        path, (height, width) = self.paths[index], self.buckets[index]
        image = Image.open(path)
        ImageOps.exif_transpose(image, in_place=True)
        image = image if image.mode == "RGB" else image.convert("RGB")
        original, scale = (image.height, image.width), max(height / image.height, width / image.width)
        image = image.resize((round(image.width * scale), round(image.height * scale)), self.resample)
        if flipped := random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        top, left = random.randint(0, image.height - height), random.randint(0, image.width - width)
        image = image.crop((left, top, left + width, top + height))
        if self.floats:
            pixels = functional.normalize(functional.to_tensor(image), [0.5], [0.5], inplace=True)
        else:
            pixels = functional.pil_to_tensor(image)
        return {
            "image": pixels,
            "caption": path.with_suffix(".txt").read_text().strip(),
            "geometry": {"size": original, "crop": (top, left), "flipped": flipped},
        }


def _bucket_batches(buckets: list[list[int]]):
    members = defaultdict(list)
    for index, bucket in enumerate(buckets):
        members[tuple(bucket)].append(index)
    while True:
        orders = [random.sample(ids, len(ids)) for ids in members.values()]
        batches = [ids[at : at + BATCH] for ids in orders for at in range(0, len(ids), BATCH)]
        yield from random.sample(batches, len(batches))


def pillow(options: Options, counter: str, folder: str, interpolation: str, floats: bool) -> dict[str, float]:
    from torch.utils.data import DataLoader

    paths = sorted(Path(folder).rglob("*.jpg"))
    buckets = BUCKETS.assign(_pillow_sizes(paths)).tolist()
    data = PillowBuckets(paths, buckets, interpolation, floats)
    loader = DataLoader(data, batch_sampler=_bucket_batches(buckets), num_workers=CORES)
    return count_in_turns((len(batch["caption"]) for batch in loader), counter, warm_up=2)


def _pillow_sizes(paths: list[Path]) -> np.ndarray:
    sizes = []
    for path in paths:
        with Image.open(path) as image:
            sizes.append(image.size if image.getexif().get(0x112, 1) > 4 else image.size[::-1])
    return np.array(sizes)


def our_sizes(options: Options, folder: str) -> dict[str, float]:
    """Listing the folder counts too, and the cache starts empty."""
    with tempfile.TemporaryDirectory() as os.environ["FEEDLINE_CACHE"]:
        times = [time.perf_counter()]
        for _ in range(2):
            count = len(I.sizes(fl.read_images(folder)))
            times.append(time.perf_counter())
    first, again = np.diff(times).tolist()
    return {"rate": count / first, "seconds": first, "seconds_once_cached": again}


def pillow_sizes(options: Options, folder: str) -> dict[str, float]:
    start = time.perf_counter()
    count = len(_pillow_sizes(sorted(Path(folder).rglob("*.jpg"))))
    return {"rate": count / (seconds := time.perf_counter() - start), "seconds": seconds}


def run(options: Options) -> None:
    for interpolation, dtype in ("lanczos", "float32"), ("bilinear", "float32"), ("bilinear", "uint8"):
        if options.wants(title := f"Bucketed crops with captions and geometry: {interpolation}, {dtype}"):
            job = {"folder": captioned_folder(options), "interpolation": interpolation, "floats": dtype != "uint8"}
            compare_in_turns(title, options, {"feedline": (ours, job), PILLOW: (pillow, job)}, "images/s")
    if options.wants(title := f"The sizes of {MEASURED_FILES:,} JPEGs"):
        job = {"folder": photo_folder(options, MEASURED_FILES)}
        sides = {"feedline": (our_sizes, job), "a loop over Image.open": (pillow_sizes, job)}
        compare(title, options, sides, unit="files/s")
