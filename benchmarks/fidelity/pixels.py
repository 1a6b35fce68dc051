"""With fixed parameters, each operation against its reference."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import cv2
import numpy as np
from PIL import Image
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional

from benchmarks.fidelity import candidates
from benchmarks.fidelity.pictures import difference, dull, fitted, load, our_draws, some_paths
from benchmarks.harness import Options
from feedline.image import (
    Affine,
    ColorJitter,
    Decode,
    Fit,
    GaussianBlur,
    Grayscale,
    RandAugment,
    Solarize,
    TrivialAugment,
)

LIMIT = 1.0  # levels, on average
PHOTOS, POLICY_PHOTOS = 24, 6
FORMS = {"Pillow": lambda picture: picture, "tensor": functional.pil_to_tensor}
ALIASED = "area, one side of each, OpenCV in one call (not judged)"
FILL = [124, 116, 104]
# Degrees, shift as shares of the size, scale, and shear across and down.
WARPS = [
    (17, (0, 0), 1, (0, 0)),
    (0, (0.1, -0.2), 1, (0, 0)),
    (0, (0, 0), 0.7, (0, 0)),
    (0, (0, 0), 1, (12, 0)),
    (-40, (-0.07, 0.05), 1.3, (-8, 6)),
]

Rows = Iterator[tuple[str, list[float]]]


def _fixed(value: float) -> tuple[float, float]:
    return value, value


def _colour_cases() -> Iterator[tuple[str, list[tuple[object, Callable]]]]:
    factors = (0.2, 0.6, 1.4, 1.9)
    amounts = {"brightness": factors, "contrast": factors, "saturation": factors, "hue": (-0.5, -0.1, 0.03, 0.25)}
    for name, values in amounts.items():
        yield name, [(ColorJitter(**{name: _fixed(x)}), v2.ColorJitter(**{name: _fixed(x)})) for x in values]
    yield "grey", [(Grayscale(), v2.Grayscale(3))]
    yield "solarize", [(Solarize(threshold=x), v2.RandomSolarize(x, p=1)) for x in (1, 77, 128, 255)]
    blurs = [(9, 0.1), (9, 0.7), (9, 2), (3, 1), (23, 4)]
    yield "blur", [(GaussianBlur(kernel=k, sigma=_fixed(x)), v2.GaussianBlur(k, x)) for k, x in blurs]


def _colours(options: Options) -> Rows:
    photos = fitted(options, PHOTOS)
    for (name, cases), (form, convert) in itertools.product(_colour_cases(), FORMS.items()):
        pairs = itertools.product(cases, photos)
        yield f"{name}, {form}", [difference(our_draws(p, op, 1)[0], theirs(convert(p))) for (op, theirs), p in pairs]


def _warp_difference(photo: Image.Image, warp: tuple, interpolation: str, form: str) -> float:
    degrees, shift, scale, shear = warp
    operation = Affine(
        degrees=_fixed(degrees),
        translate=[_fixed(share) for share in shift],
        scale=_fixed(scale),
        shear=_fixed(shear[0]) + _fixed(shear[1]),
        fill=FILL,
    )
    whole = [round(share * side) for share, side in zip(shift, photo.size, strict=True)]  # as RandomAffine rounds it
    mode = InterpolationMode(interpolation)
    theirs = functional.affine(FORMS[form](photo), degrees, whole, scale, list(shear), mode, FILL)
    return difference(our_draws(photo, operation, 1, interpolation=interpolation)[0], theirs)


def _warps(options: Options) -> Rows:
    photos = fitted(options, PHOTOS)
    for interpolation, form in itertools.product(("nearest", "bilinear", "bicubic"), FORMS):
        if (interpolation, form) != ("bicubic", "tensor"):  # which torchvision lacks
            pairs = itertools.product(photos, WARPS)
            yield f"affine, {interpolation}, {form}", [_warp_difference(*pair, interpolation, form) for pair in pairs]


def _matched(label: str, cases: Iterable[tuple[list[np.ndarray], list[candidates.Candidate]]]) -> Rows:
    """Files each different result under the operation that it is nearest to. One that never comes has no figures."""
    by_name = collections.defaultdict(list)
    for drawn, possible in cases:
        for candidate in possible:
            by_name.setdefault(candidate.name, [])
        results = list({result.tobytes(): result for result in drawn}.values())
        for result, candidate in zip(results, candidates.nearest(results, possible), strict=True):
            by_name[candidate.name].append(difference(result, candidate.pixels))
    yield from ((f"{label}: {name}", differences) for name, differences in by_name.items())


def _policy_photos(options: Options) -> list[Image.Image]:
    return [dull(photo) if number % 2 else photo for number, photo in enumerate(fitted(options, POLICY_PHOTOS))]


def _rand_augment(options: Options) -> Rows:
    def case(photo: Image.Image, magnitude: float, interpolation: str, increasing: bool):
        operation = RandAugment(ops=1, magnitude=magnitude, std=0, increasing=increasing)
        drawn = our_draws(photo, operation, 300, interpolation=interpolation)
        return drawn, candidates.rand_augment(photo, [magnitude], increasing, interpolation)

    settings = list(itertools.product(_policy_photos(options), (2, 6.5, 9, 10), ("bilinear", "bicubic")))
    for label, increasing in {"RandAugment, increasing": True, "RandAugment, plain": False}.items():
        yield from _matched(label, (case(*setting, increasing) for setting in settings))


def _trivial_augment(options: Options) -> Rows:
    def case(photo: Image.Image, interpolation: str):
        drawn = our_draws(photo, TrivialAugment(), 800, interpolation=interpolation)
        return drawn, candidates.trivial_augment(photo, interpolation)

    settings = zip(_policy_photos(options), itertools.cycle(("nearest", "bilinear")))
    yield from _matched("TrivialAugment", itertools.starmap(case, settings))


def _qwen_size(height: int, width: int, unit: int, least: int, most: int) -> tuple[int, ...]:
    """The rule of Qwen2-VL's `smart_resize`."""
    sides, area = (height, width), height * width
    rounded = tuple(max(round(side / unit), 1) * unit for side in sides)
    if math.prod(rounded) > most:
        return tuple(max(math.floor(side / math.sqrt(area / most) / unit), 1) * unit for side in sides)
    if math.prod(rounded) < least:
        return tuple(math.ceil(side * math.sqrt(least / area) / unit) * unit for side in sides)
    return rounded


def _fit_case(unit: int, least: int, most: int) -> tuple[dict, Callable]:
    def theirs(photo: Image.Image) -> Image.Image:
        return photo.resize(_qwen_size(photo.height, photo.width, unit, least, most)[::-1], Image.Resampling.BICUBIC)

    return {"size": Fit(min_pixels=least, max_pixels=most, multiple_of=unit), "interpolation": "bicubic"}, theirs


def _resize_cases() -> Iterator[tuple[str, list[tuple[dict, Callable]]]]:
    def lanczos(photo: Image.Image, size: tuple[int, int]) -> Image.Image:
        return photo.resize(size[::-1], Image.Resampling.LANCZOS)

    def area(photo: Image.Image, size: tuple[int, int]) -> np.ndarray:
        pixels = np.asarray(photo)
        if (size[0] - photo.height) * (size[1] - photo.width) < 0:
            # OpenCV stops averaging on both axes once either grows, so here it is given one axis at a time.
            pixels = cv2.resize(pixels, (size[1], photo.height), interpolation=cv2.INTER_AREA)
        return cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_AREA)

    directions = {"smaller": [(224, 224), (61, 97)], "larger": [(900, 1100)], "one side of each": [(100, 1100)]}
    for (reference, function), (direction, sizes) in itertools.product(
        {"Pillow": lanczos, "OpenCV": area}.items(), directions.items()
    ):
        name = function.__name__
        cases = [({"size": size, "interpolation": name}, functools.partial(function, size=size)) for size in sizes]
        yield f"{name}, {direction}, {reference}", cases
    in_one_call = functools.partial(cv2.resize, dsize=(1100, 100), interpolation=cv2.INTER_AREA)
    case = {"size": (100, 1100), "interpolation": "area"}, v2.Compose([np.asarray, in_one_call])
    yield ALIASED, [case]
    for name, (form, convert) in itertools.product(("bilinear", "bicubic"), FORMS.items()):
        steps = {x: [convert, v2.Resize(x, InterpolationMode(name)), v2.CenterCrop(224)] for x in (224, 235, 256)}
        ours = {"size": 224, "crop": "center", "interpolation": name}
        yield f"resize and centre, {name}, {form}", [(ours | {"resize": x}, v2.Compose(steps[x])) for x in steps]
    bounds = [(28, 56**2, 28**2 * 1280), (28, 56**2, 28**2 * 64), (32, 640**2, 1024**2)]
    yield "Fit, smart_resize and Pillow", [_fit_case(*bound) for bound in bounds]


def _resizes(options: Options) -> Rows:
    """Ours starts from the file, so its decoding counts too."""
    files = [(path.read_bytes(), load(path)) for path in some_paths(options, PHOTOS)]
    for name, cases in _resize_cases():
        decodes = [(Decode(**arguments, layout="HWC", orient=False), theirs) for arguments, theirs in cases]
        yield name, [difference(ours(data), theirs(photo)) for ours, theirs in decodes for data, photo in files]


def _fit_misses() -> int:
    """Sizes alone, for more shapes than the photos have."""
    shapes = np.random.default_rng(0).integers(20, 900, (500, 2)).tolist()
    bounds, wrong = [(28, 56**2, 28**2 * 256), (32, 256**2, 512**2)], 0
    for bound in bounds:
        decode = Decode(_fit_case(*bound)[0]["size"], mode="L", interpolation="nearest")
        wrong += sum(decode(np.zeros(shape, np.uint8)).shape[1:] != _qwen_size(*shape, *bound) for shape in shapes)
    print(f"  Fit: {wrong} of {len(shapes) * len(bounds)} sizes differ from smart_resize's{'  MISS' * bool(wrong)}")
    return int(wrong > 0)


def count_misses(options: Options) -> int:
    print(f"  {f'absolute difference in levels (limit: a mean of {LIMIT:g})':<58}{'cases':>6}{'mean':>8}{'worst':>8}")
    misses = 0
    for group in (_colours, _warps, _rand_augment, _trivial_augment, _resizes):
        for name, differences in group(options):
            mean, worst = (np.mean(differences), max(differences)) if differences else (math.inf, math.inf)
            misses += (missed := bool(mean >= LIMIT) and name != ALIASED)
            print(f"  {name:<58}{len(differences):>6}{mean:>8.3f}{worst:>8.3f}{'  MISS' * missed}", flush=True)
    return misses + _fit_misses()
