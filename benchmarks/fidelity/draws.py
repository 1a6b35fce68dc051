"""Whether drawn parameters have the reference's distribution.

Both sides' results go through one function, which recovers the parameters or takes statistics. All of it is seeded.
"""

import math
import random
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from PIL import Image, ImageOps
from timm.data import mixup, random_erasing
from torchvision.transforms import v2

import feedline as fl
from benchmarks.fidelity import candidates
from benchmarks.fidelity.pictures import as_array, dull, load, our_draws, some_paths
from benchmarks.fidelity.two_samples import chi_square, kolmogorov_smirnov
from benchmarks.harness import Options
from feedline.image import Affine, ColorJitter, Erase, GaussianBlur, Mixup, RandAugment, TrivialAugment

DRAWS = 5000
LEVEL = 1e-4  # so that a hundred sound comparisons all pass 99 times in 100
CONTROL = "control"  # our parameters are wrong on purpose, to show that the test can tell
WIDTH, HEIGHT = 72, 56
ROWS, SMOOTHING = 50, 0.1

Figures = dict[str, float | str]  # a string is a category
Cases = Iterator[tuple[str, list[Figures], list[Figures]]]


def _seed() -> None:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def _both(picture, ours, theirs: Callable, **arguments) -> tuple[list[np.ndarray], list[np.ndarray]]:
    _seed()
    return our_draws(picture, ours, DRAWS, **arguments), [as_array(theirs(picture)) for _ in range(DRAWS)]


def _measure(function: Callable[[np.ndarray], Figures], sides: Iterable[list[np.ndarray]]) -> list[list[Figures]]:
    return [[function(result) for result in results] for results in sides]


def _photo(options: Options) -> Image.Image:
    """A colourful one, on which saturation and hue show."""
    photos = [ImageOps.fit(load(path), (WIDTH, HEIGHT)) for path in some_paths(options, 16)]
    return dull(max(photos, key=lambda photo: np.ptp(np.asarray(photo), axis=2).mean()))


def _statistics(photo: Image.Image) -> Callable[[np.ndarray], Figures]:
    """With a level of noise, or a result that often recurs would fail the test by a difference in rounding."""
    original, noise = np.asarray(photo, np.float32), np.random.default_rng(0)

    def measure(result: np.ndarray) -> Figures:
        red, green, blue = result.transpose(2, 0, 1).astype(np.float32)
        figures = {
            "mean": result.mean(),
            "deviation": green.std(),
            "red less blue": (red - blue).mean(),
            "green less red": (green - red).mean(),
            "change": np.abs(result - original).mean(),
        }
        return {name: value + noise.normal() for name, value in figures.items()}

    return measure


def _jitter(options: Options) -> Cases:
    photo = _photo(options)
    for label, amounts in {"timm's": (0.4, 0.4, 0.4, 0), "DINO's": (0.4, 0.4, 0.2, 0.1)}.items():
        ours = ColorJitter(**dict(zip(("brightness", "contrast", "saturation", "hue"), amounts, strict=True)))
        yield f"ColorJitter, {label}", *_measure(_statistics(photo), _both(photo, ours, v2.ColorJitter(*amounts)))
    sides = _both(photo, ColorJitter(brightness=0.48), v2.ColorJitter(0.4))
    yield f"{CONTROL}, brightness 0.48 for 0.4", *_measure(lambda result: {"mean": result.mean()}, sides)


def _blur(options: Options) -> Cases:
    def recover(result: np.ndarray) -> Figures:
        weights = result[8, :, 0] / result[8, :, 0].sum()
        return {"spread of a line": math.sqrt(weights @ (np.arange(17) - 8) ** 2) + noise.normal(0, 0.02)}

    line, noise = np.zeros((17, 17, 3), np.uint8), np.random.default_rng(0)
    line[:, 8] = 255
    theirs = v2.RandomApply([v2.GaussianBlur(9, (0.1, 2))], 0.8)
    yield "GaussianBlur", *_measure(recover, _both(Image.fromarray(line), GaussianBlur(p=0.8), theirs))


def _affine(options: Options) -> Cases:
    """Each pixel holds its own coordinates, so a least-squares fit gives the warp."""
    down, across = np.mgrid[:HEIGHT, :WIDTH]
    places = np.dstack([across, down, np.full_like(down, 255)]).astype(np.uint8)
    centre = np.array([(WIDTH - 1) / 2, (HEIGHT - 1) / 2, 254])  # blue becomes the constant term

    def recover(result: np.ndarray) -> Figures:
        inside = result[..., 2] == 255
        (a, c), (b, d), (x, y) = np.linalg.lstsq(result[inside] - centre, (places[inside] - centre)[:, :2])[0]
        # The fit scatters whole shifts a little, and not in the same way on both sides.
        shifts = {"shift across": round(x * 4) / 4, "shift down": round(y * 4) / 4}
        shear = (a * b + c * d) / (a * d - b * c)
        return {"angle": math.atan2(c, a), "scale": math.sqrt(a * d - b * c), "shear": shear, **shifts}

    ranges = {"degrees": 30, "translate": (0.1, 0.2), "scale": (0.7, 1.3), "shear": (-10, 15, -5, 5)}
    sides = _both(Image.fromarray(places), Affine(**ranges), v2.RandomAffine(**ranges), interpolation="nearest")
    yield "Affine", *_measure(recover, sides)


def _identify(sides: Iterable[list[np.ndarray]], possible: list[candidates.Candidate]) -> list[list[Figures]]:
    def describe(found: candidates.Candidate) -> Figures:
        figures = {"operation and sign": f"{found.name} {found.sign}"}
        return figures if found.name == candidates.IDENTITY else figures | {"magnitude": found.magnitude}

    return [[describe(found) for found in candidates.nearest(results, possible)] for results in sides]


def _rand_augment(options: Options) -> Cases:
    photo = _photo(options)

    def both(config: str, **arguments):
        theirs = candidates.timm_policy(config, "bicubic")
        return _both(photo, RandAugment(**arguments), theirs, interpolation="bicubic")

    yield "RandAugment, m9-mstd0.5-inc1", *_measure(_statistics(photo), both("rand-m9-mstd0.5-inc1"))
    magnitudes = np.linspace(10, 0, 41).tolist()
    possible = candidates.rand_augment(photo, magnitudes, True, "bicubic")
    yield "RandAugment, n1-m9-mstd0.5-inc1", *_identify(both("rand-n1-m9-mstd0.5-inc1", ops=1), possible)
    sides = _identify(both("rand-n1-m9-mstd0.5-inc1", ops=1, std=1), possible)
    yield f"{CONTROL}, std 1 for 0.5", *([{"magnitude": row.get("magnitude", 0)} for row in side] for side in sides)
    # timm reads a deviation over 100 as infinite.
    sides = both("rand-n1-m7-mstd101", ops=1, magnitude=7, std=math.inf, increasing=False)
    yield "RandAugment, n1-m7-mstd101", *_identify(sides, candidates.rand_augment(photo, magnitudes, False, "bicubic"))


def _trivial_augment(options: Options) -> Cases:
    photo = _photo(options)
    sides = _both(photo, TrivialAugment(), v2.TrivialAugmentWide(), interpolation="nearest")
    yield "TrivialAugment", *_identify(sides, candidates.trivial_augment(photo, "nearest"))
    yield "TrivialAugment", *_measure(_statistics(photo), sides)


def _box(changed: np.ndarray) -> tuple[slice, slice]:
    rows, columns = (np.flatnonzero(changed.any(axis=axis)) for axis in (1, 0))
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def _box_figures(rows: slice, columns: slice) -> Figures:
    height, width = rows.stop - rows.start, columns.stop - columns.start
    return {"box area": height * width, "box ratio": height / width, "box top": rows.start, "box left": columns.start}


def _erase(options: Options) -> Cases:
    def recover(result: np.ndarray) -> Figures:
        if not result.any():
            return {"erased": "no"}
        box = _box(result.any(axis=2))
        noise = result[box].astype(np.float64)
        figures = {"erased": "yes", **_box_figures(*box), "noise, one value": noise[0, 0, 0]}
        figures |= {"noise mean": noise.mean(), "noise deviation": noise.std()}
        figures |= {"noise extreme": np.abs(noise).max(), "noise beyond 3": (np.abs(noise) > 3).mean()}
        for axis, name in enumerate(("down", "across", "between channels")):
            lines = np.moveaxis(noise, axis, 0)
            figures[f"noise correlation {name}"] = (lines[1:] * lines[:-1]).mean()
        return figures

    theirs, black = (
        random_erasing.RandomErasing(0.6, mode="pixel", device="cpu"),
        np.zeros((HEIGHT, WIDTH, 3), np.uint8),
    )
    sides = _both(black, Erase(p=0.6), lambda _: theirs(torch.zeros(3, HEIGHT, WIDTH)), dtype="float32")
    yield "Erase", *_measure(recover, sides)


def _recover_mix(image: np.ndarray, target: np.ndarray, own: int, other: int) -> Figures:
    """Each image was filled with its label."""
    kept = (image[0].astype(np.float64) - other) / (own - other)
    share, cut = kept.mean(), np.ptp(kept) > 0.5
    labels = torch.tensor([own, other])
    error = np.abs(target - mixup.mixup_target(labels, ROWS, share, SMOOTHING)[0].numpy()).max()
    figures = {"cutmix": str(cut), "own target": target[own], "targets agree with pixels": str(error < 1e-4)}
    return figures | ({"lambda of cutmix": share, **_box_figures(*_box(kept < 0.5))} if cut else {"lambda": share})


def _mixup(options: Options) -> Cases:
    def sample(row: int) -> dict:
        return {"image": np.full((3, HEIGHT, WIDTH), row, np.float32), "label": row}

    samples, steps, ours, theirs = [sample(row) for row in range(ROWS)], 2 * DRAWS // ROWS, [], []
    # One row of each pair, since the other is its mirror and no new draw.
    with fl.Loader(samples * steps, ROWS, map_batch=Mixup(ROWS, smoothing=SMOOTHING), workers=0) as loader:
        for batch in loader:
            ours += [_recover_mix(batch["image"][i], batch["label"][i], i, i + 1) for i in range(0, ROWS, 2)]
    _seed()
    mix = mixup.Mixup(0.8, 1.0, mode="pair", label_smoothing=SMOOTHING, num_classes=ROWS)
    for _ in range(steps):
        images, targets = (part.numpy() for part in mix(*torch.utils.data.default_collate(samples).values()))
        theirs += [_recover_mix(images[i], targets[i], i, ROWS - 1 - i) for i in range(ROWS // 2)]
    yield "Mixup", ours, theirs


def count_misses(options: Options) -> int:
    torch.set_num_threads(1)
    print(f"  {f'{DRAWS} draws a side (limit: p of {LEVEL:g})':<72}{'ours':>11}{'theirs':>11}{'gap':>8}{'p':>10}")
    misses = 0
    for group in (_jitter, _blur, _affine, _rand_augment, _trivial_augment, _erase, _mixup):
        for label, *sides in group(options):
            for name in dict.fromkeys(name for row in sides[1] for name in row):
                ours, theirs = ([row[name] for row in side if name in row] for side in sides)
                categories = isinstance(theirs[0], str)
                gap, p = (chi_square if categories else kolmogorov_smirnov)(ours, theirs) if ours else (1, 0)
                misses += (missed := (p < LEVEL) != label.startswith(CONTROL))
                # For categories, the share of the reference's commonest; for numbers, the mean.
                usual = max(sorted(set(theirs)), key=theirs.count) if categories else None
                means = "".join(f"{np.mean(np.equal(x, usual) if categories else x):>11.4g}" for x in (ours, theirs))
                title = f"{label}: {name}" + f" ({usual})" * categories
                print(f"  {title:<72}{means}{gap:>8.3f}{p:>10.2g}{'  MISS' * missed}", flush=True)
    return misses
