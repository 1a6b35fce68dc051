"""A pretrained classifier's predictions through our recipes and through timm's."""

import itertools
import math
import random
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import timm
import torch
from huggingface_hub import try_to_load_from_cache
from timm.data import ImageNetInfo, create_transform
from torchvision.transforms import Compose

from benchmarks.fidelity.candidates import timm_policy
from benchmarks.fidelity.pictures import load, some_paths
from benchmarks.harness import Options
from benchmarks.jpeg_peers import SIDE
from feedline.image import Decode, RandAugment

MODEL, WEIGHTS = "resnet18.a1_in1k", "model.safetensors"
PHOTOS, DRAWS, BATCH = 250, 4, 10
CROP_PCT = 0.95
TIE = 0.005  # a lead in probability that rounding alone can overturn, as happens on generated photos
ERRORS = 3  # standard errors that two accuracies may differ by
# timm does not apply EXIF orientation.
RECIPE = {"crop": "center", "interpolation": "bicubic", "normalize": "imagenet", "orient": False}
RESIZE = math.floor(SIDE / CROP_PCT)

Classifier = Callable[[Iterable], np.ndarray]


def _classifier(weights: str) -> Classifier:
    model = timm.create_model(MODEL, pretrained=True, pretrained_cfg_overlay={"file": weights})
    model = model.eval().to(memory_format=torch.channels_last)

    @torch.inference_mode()
    def classify(images: Iterable) -> np.ndarray:
        images, scores = map(torch.as_tensor, images), []
        while batch := list(itertools.islice(images, BATCH)):
            scores.append(model(torch.stack(batch).contiguous(memory_format=torch.channels_last)).softmax(1))
        return torch.cat(scores).numpy()

    return classify


def _labels(paths: list[Path]) -> np.ndarray | None:
    """ImageNet's classes, if each file's name or folder starts with its WordNet id."""
    classes = {name: number for number, name in enumerate(ImageNetInfo().label_names())}
    labels = [classes.get(path.name[:9], classes.get(path.parent.name[:9])) for path in paths]
    return None if None in labels else np.array(labels)


def _validation_misses(classify: Classifier, paths: list[Path], theirs: np.ndarray) -> int:
    def differing(note: str, judged: bool, **arguments) -> int:
        decode = Decode(SIDE, **RECIPE, **arguments)
        ours = classify(decode(path.read_bytes()) for path in paths)
        chosen = ours.argmax(axis=1)
        count = int((chosen != theirs.argmax(axis=1)).sum())
        clear = int((theirs.max(axis=1) - theirs[np.arange(len(paths)), chosen] > TIE).sum())
        print(
            f"  {note}: {count} of {len(paths)} top-1 predictions differ from timm's, {clear} of them not near a tie; "
            f"a probability changes by at most {np.abs(ours - theirs).max():.4f}{'  MISS' * (judged and clear > 0)}",
            flush=True,
        )
        return clear

    count = differing(f"resize={RESIZE}", True, resize=RESIZE)
    differing(f"crop_fraction={CROP_PCT}, for contrast", False, crop_fraction=CROP_PCT)
    return int(count > 0)


def _augmented_misses(classify: Classifier, paths: list[Path], labels: np.ndarray, steps: list) -> int:
    """On the validation crop, so that all the variation is RandAugment's."""
    random.seed(0)
    np.random.seed(0)
    decode, keys = Decode(SIDE, **RECIPE, resize=RESIZE, augment=[RandAugment()]), itertools.count()
    crop, finish = Compose(steps[:2]), Compose([timm_policy("rand-m9-mstd0.5-inc1", "bicubic"), *steps[2:]])
    ours = classify(decode(data, key=next(keys)) for data in map(Path.read_bytes, paths) for _ in range(DRAWS))
    theirs = classify(finish(picture) for picture in map(crop, map(load, paths)) for _ in range(DRAWS))
    wanted, misses = labels.repeat(DRAWS), 0
    measures = {
        "top-1 accuracy": lambda scores: scores.argmax(axis=1) == wanted,
        "probability of the label": lambda scores: scores[np.arange(len(wanted)), wanted],
    }
    for name, measure in measures.items():
        by_photo = [100 * measure(scores).reshape(-1, DRAWS).mean(axis=1) for scores in (ours, theirs)]
        gaps = by_photo[0] - by_photo[1]
        error = gaps.std(ddof=1) / math.sqrt(len(gaps))
        misses += (missed := bool(abs(gaps.mean()) > ERRORS * error))
        print(
            f"  RandAugment, {DRAWS} draws a photo, {name}: ours {by_photo[0].mean():.2f}%, timm's "
            f"{by_photo[1].mean():.2f}%, a gap of {gaps.mean():+.2f} with a standard error of {error:.2f}"
            + "  MISS"
            * missed
        )
    return misses


def count_misses(options: Options) -> int:
    weights = try_to_load_from_cache(f"timm/{MODEL}", WEIGHTS)
    if not isinstance(weights, str):
        print(f"  Left out: the model is not in the local cache. Fetch it with: hf download timm/{MODEL} {WEIGHTS}")
        return 0
    classify, paths = _classifier(weights), some_paths(options, PHOTOS)
    transform = create_transform(SIDE, interpolation="bicubic", crop_pct=CROP_PCT)
    clean = classify(transform(load(path)) for path in paths)
    if (labels := _labels(paths)) is None:
        labels = clean.argmax(axis=1)
        print(f"  timm/{MODEL}. The photos have no ImageNet labels, so timm's clean predictions stand in for them.")
    else:
        print(f"  timm/{MODEL} is right on {(clean.argmax(axis=1) == labels).mean():.1%} through timm's transform.")
    return _validation_misses(classify, paths, clean) + _augmented_misses(classify, paths, labels, transform.transforms)
