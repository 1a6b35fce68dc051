"""Whole recipes in a torch DataLoader. Each yields, without end, the size of each float32 batch.

With `late`, workers send uint8 and the main process converts whole batches, as timm's prefetcher does on a GPU. That
moves a quarter of the bytes between processes.
"""

import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from torchvision import datasets, io, tv_tensors
from torchvision.transforms import v2

from benchmarks.annotated_photos import MULTIPLE
from benchmarks.harness import CORES
from benchmarks.jpeg_peers import BATCH, MEAN, SIDE, STD

_MEAN, _STD = (255 * torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))


class _Files(torch.utils.data.Dataset):
    def __init__(self, paths: list[Path], load: Callable[[Path], object]) -> None:
        self.paths, self.load = paths, load

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int):
        return self.load(self.paths[index])


def _batches(dataset, batch: int = BATCH, collate=None):
    torch.set_num_threads(1)
    # One long epoch, so that the workers never drain at a boundary.
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**9)
    return torch.utils.data.DataLoader(dataset, batch, sampler=sampler, num_workers=CORES, collate_fn=collate)


def _normalise(images: torch.Tensor) -> torch.Tensor:
    """In place after the conversion, which is faster than `ToDtype` and `Normalize`."""
    return images.float().sub_(_MEAN).div_(_STD)


def _decode(path: str | Path) -> torch.Tensor:
    return io.decode_image(str(path), mode="RGB")


def timm(folder: str, late: bool, **recipe) -> Iterator[int]:
    from timm.data import create_transform
    from timm.data.loader import fast_collate
    from timm.data.random_erasing import RandomErasing

    erase = RandomErasing(recipe.get("re_prob", 0), mode=recipe.get("re_mode", "const"), device="cpu")
    transform = create_transform(SIDE, is_training=True, use_prefetcher=late, **recipe)
    for images, _ in _batches(datasets.ImageFolder(folder, transform), collate=fast_collate if late else None):
        yield len(erase(_normalise(images)) if late else images)


def dino(folder: str, batch: int, pillow: bool, late: bool) -> Iterator[int]:
    def view(side: int, scale: tuple[float, float], blur: float, solarize: float = 0):
        steps = [
            v2.RandomResizedCrop(side, scale, interpolation=v2.InterpolationMode.BICUBIC),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            v2.RandomGrayscale(0.2),
            *[v2.PILToTensor()] * pillow,  # the blur would otherwise convert to a tensor and back
            v2.RandomApply([v2.GaussianBlur(9, (0.1, 2))], blur),
            *[v2.RandomSolarize(128, solarize)] * bool(solarize),
        ]
        return v2.Compose(steps)

    large, small = [view(224, (0.32, 1), 1), view(224, (0.32, 1), 0.1, 0.2)], [view(96, (0.05, 0.32), 0.5)] * 8

    def crops(image) -> list[torch.Tensor]:
        groups = [torch.stack([step(image) for step in steps]) for steps in (large, small)]
        return groups if late else [_normalise(group) for group in groups]

    dataset = datasets.ImageFolder(folder, crops, loader=datasets.folder.pil_loader if pillow else _decode)
    for groups, _ in _batches(dataset, batch):
        groups = [_normalise(group) for group in groups] if late else groups
        yield len(groups[0])


def objects(folder: str, batch: int, side: int, pillow: bool, late: bool) -> Iterator[int]:
    steps = [v2.RandomResizedCrop(side), v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes()]
    transform = v2.Compose(steps + [v2.PILToTensor()] * pillow)

    def load(path: Path):
        image = datasets.folder.pil_loader(path) if pillow else tv_tensors.Image(_decode(path))
        with Image.open(path.with_suffix(".png")) as ids:
            mask = tv_tensors.Mask(ids)
        found = json.loads(path.with_suffix(".json").read_bytes())
        boxes = tv_tensors.BoundingBoxes(found["boxes"], format="XYXY", canvas_size=mask.shape[-2:])
        image, target = transform(image, {"mask": mask, "boxes": boxes, "labels": torch.tensor(found["labels"])})
        return image if late else _normalise(image), target["mask"], target["boxes"], target["labels"]

    def collate(samples):
        """Boxes travel as one tensor, since each tensor costs a piece of shared memory."""
        images, masks, boxes, labels = zip(*samples, strict=True)
        stack = torch.utils.data.default_collate
        return stack(images), stack(masks), torch.cat(boxes), torch.cat(labels), [len(rows) for rows in labels]

    for images, *_ in _batches(_Files(sorted(Path(folder).glob("*/*.jpg")), load), batch, collate):
        yield len(_normalise(images) if late else images)


def pairs(folder: str, side: int, late: bool) -> Iterator[int]:
    """BasicSR's steps, except that only the crops become floats, where it converts whole tiles first."""
    cv2.setNumThreads(0)

    def load(path: Path) -> list[torch.Tensor]:
        small, large = (cv2.imread(f"{folder}/{name}/{path.name}", cv2.IMREAD_COLOR_RGB) for name in ("lq", "gt"))
        top, left = (random.randint(0, length - side) for length in small.shape[:2])
        across, down, transpose = (random.random() < 0.5 for _ in range(3))
        crops = []
        for image, k in ((small, 1), (large, MULTIPLE)):
            crop = image[top * k : (top + side) * k, left * k : (left + side) * k]
            crop = crop[:: -1 if down else 1, :: -1 if across else 1].transpose((2, 1, 0) if transpose else (2, 0, 1))
            crops.append(torch.from_numpy(np.ascontiguousarray(crop)))
        return crops if late else [crop / 255 for crop in crops]

    for crops in _batches(_Files(sorted(Path(folder, "lq").iterdir()), load)):
        crops = [crop / 255 for crop in crops] if late else crops
        yield len(crops[0])
