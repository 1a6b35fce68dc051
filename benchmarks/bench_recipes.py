"""Whole training recipes, from files to float32 batches: DeiT, timm's default, DINO, masks and boxes, and pairs.

Each peer runs in several forms, and the last line of a comparison is against the fastest.
"""

import importlib
import itertools
from collections.abc import Callable

import feedline as fl
from benchmarks.annotated_photos import MULTIPLE, objects_folder, pairs_folder
from benchmarks.harness import Options, Side, compare, throughput
from benchmarks.image_sides import DALI, RANDOM_CROP, build_index, crops, is_installed
from benchmarks.jpeg_peers import BATCH
from benchmarks.photos import photo_folder
from feedline.image import (
    ColorJitter,
    Crops,
    Decode,
    Erase,
    GaussianBlur,
    Grayscale,
    Joint,
    Mixup,
    RandAugment,
    Solarize,
)

OURS = "feedline"
TRAINING = RANDOM_CROP | {"normalize": "imagenet"}
SMALL_BATCH = 16  # for large samples, of which a peer would otherwise finish too few batches to time
CLASSES = 1000
SMALL_CROP = 128 // MULTIPLE
LATE = {"": False, ", uint8 from workers": True}
FORMS = {"Pillow": True, "tensors": False}


def _time(options: Options, dataset: fl.Dataset, batch: int, rows: Callable, **arguments) -> dict[str, float]:
    with fl.Loader(dataset, batch, **arguments) as loader:
        return throughput((len(rows(batch)) for _ in itertools.count() for batch in loader), options.seconds)


def deit(options: Options, folder: str, mixup: bool = False, **arguments) -> dict[str, float]:
    dataset = crops(folder, **TRAINING, interpolation="bicubic", augment=[RandAugment(), Erase(p=0.25)], **arguments)
    return _time(options, dataset, BATCH, lambda batch: batch["image"], map_batch=Mixup(CLASSES) if mixup else None)


def timm_default(options: Options, folder: str) -> dict[str, float]:
    jitter = ColorJitter(brightness=0.4, contrast=0.4, saturation=0.4)
    dataset = crops(folder, **TRAINING, interpolation="random", augment=[jitter])
    return _time(options, dataset, BATCH, lambda batch: batch["image"])


def dino(options: Options, folder: str) -> dict[str, float]:
    def view(side: int, scale: tuple[float, float], *last, views: int | None = None) -> Decode:
        colour = [ColorJitter(brightness=0.4, contrast=0.4, saturation=0.2, hue=0.1, p=0.8), Grayscale(p=0.2)]
        return Decode(side, **TRAINING, scale=scale, interpolation="bicubic", views=views, augment=[*colour, *last])

    views = Crops(
        first=view(224, (0.32, 1), GaussianBlur()),
        second=view(224, (0.32, 1), GaussianBlur(p=0.1), Solarize(p=0.2)),
        small=view(96, (0.05, 0.32), GaussianBlur(p=0.5), views=8),
    )
    dataset = fl.read_images(folder).shuffle().map(views, field="image")
    return _time(options, dataset, SMALL_BATCH, lambda batch: batch["image"]["small"])


def objects(options: Options, folder: str, batch: int, side: int) -> dict[str, float]:
    # The masks are drawn on the stored pixels, which is how the peer reads them.
    decode = Decode(side, **TRAINING, orient=False)
    joint = Joint(decode, masks=["mask"], boxes="objects.boxes", box_fields=["objects.labels"])
    dataset = fl.read_images(folder, sidecars={"mask": ".png", "objects": ".json"}).shuffle().map(joint)
    return _time(options, dataset, batch, lambda batch: batch["image"])


def pairs(options: Options, folder: str, side: int) -> dict[str, float]:
    decode = Decode(side, crop="random", flip=True, rotate90=True, dtype="float32")
    dataset = fl.zip(on="path", lq=fl.read_images(f"{folder}/lq"), gt=fl.read_images(f"{folder}/gt"))
    dataset = dataset.shuffle().map(Joint(decode, image="lq.image", images=["gt.image"]))
    return _time(options, dataset, BATCH, lambda batch: batch["gt"]["image"])


def peer(options: Options, name: str, module: str = "recipe_peers", **arguments) -> dict[str, float]:
    """Imports the peer only in its own process, so that ours is not charged for its memory."""
    return throughput(getattr(importlib.import_module(f"benchmarks.{module}"), name)(**arguments), options.seconds)


def _torch_sides(label: str, name: str, **arguments) -> dict[str, Side]:
    return {label + note: Side(peer, arguments | {"name": name, "late": late}) for note, late in LATE.items()}


def _torchvision_sides(name: str, **arguments) -> dict[str, Side]:
    groups = [_torch_sides(f"torchvision, {form}", name, pillow=pillow, **arguments) for form, pillow in FORMS.items()]
    return {label: side for group in groups for label, side in group.items()}


def _deit_sides(options: Options) -> dict[str, Side]:
    data = {"folder": photo_folder(options, distinct=True)}
    recipe = {"interpolation": "bicubic", "auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    sides = {
        OURS: Side(deit, data),
        f"{OURS}, with Mixup too": Side(deit, data | {"mixup": True}),
        f"{OURS}, no index": Side(deit, data | {"seek_index": False}),
        **_torch_sides("timm", "timm", **data, **recipe),
    }
    if is_installed(DALI, "nvidia.dali"):
        data = data | {"module": "dali_deit", "name": "batches"}
        sides[f"{DALI}, timm's policy"] = Side(peer, data | {"stock": False})
        sides[f"{DALI}, its own policy, one draw"] = Side(peer, data | {"stock": True})
    return sides


def _timm_default_sides(options: Options) -> dict[str, Side]:
    data = {"folder": photo_folder(options, distinct=True)}
    peers = _torch_sides("timm", "timm", **data, interpolation="random", color_jitter=0.4)
    return {OURS: Side(timm_default, data), **peers}


def _dino_sides(options: Options) -> dict[str, Side]:
    data = {"folder": photo_folder(options, distinct=True)}
    return {OURS: Side(dino, data), **_torchvision_sides("dino", **data, batch=SMALL_BATCH)}


def _objects_sides(options: Options, side: int, batch: int) -> dict[str, Side]:
    data = {"folder": objects_folder(options), "side": side, "batch": batch}
    return {OURS: Side(objects, data), **_torchvision_sides("objects", **data)}


def _pairs_sides(options: Options) -> dict[str, Side]:
    data = {"folder": pairs_folder(options), "side": SMALL_CROP}
    return {OURS: Side(pairs, data), **_torch_sides("OpenCV", "pairs", **data)}


COMPARISONS = {
    "DeiT: bicubic crop, RandAugment, erasing": _deit_sides,
    "timm's default: colour jitter": _timm_default_sides,
    "DINO: 2 crops of 224 and 8 of 96": _dino_sides,
    "Crop of 224 with a mask and boxes": lambda options: _objects_sides(options, 224, BATCH),
    "Crop of 512 with a mask and boxes": lambda options: _objects_sides(options, 512, SMALL_BATCH),
    "Paired x4 crops from PNG": _pairs_sides,
}


def run(options: Options) -> None:
    build_index(options, photo_folder(options, distinct=True))
    for title, make_sides in COMPARISONS.items():
        if not options.wants(title):
            continue
        results = compare(title, options, make_sides(options), unit="images/s")
        rates = {name: figures["rate"] for name, figures in results.items()}
        fastest = max((name for name in rates if not name.startswith(OURS)), key=rates.get)
        for name in (name for name in rates if name.startswith(OURS)):
            print(f"  {name}: {rates[name] / rates[fastest]:.2f}x the fastest peer ({fastest})", flush=True)
