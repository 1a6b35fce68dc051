"""Mixup and CutMix, for a loader's `map_batch`."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.dataset._tree import field_of, is_tensor, with_field
from feedline.errors import ConfigError, SampleError
from feedline.image import _arguments as check

_MOST_CLASSES = 2**31
_LARGEST_ALPHA = 1000
_MOST_CHANNELS = 4  # a longer last axis is a width


class Mixup:
    """Mixes the images of each two neighbouring rows, and turns labels into float32 targets of shape (rows, classes).

    It is timm's pair mode. Give it to `Loader(map_batch=)`; steps are then the same on any topology that gives each
    yield an even number of rows. Images may be uint8 or floats, with their channels first or last, or clips.

    Args:
        mixup: The alpha of the beta distribution from which a blend's share is drawn. 0 turns blending off.
        cutmix: The same for the share of a box that two images swap. With both, each pair gets one at random.
        smoothing: The share of each target that is spread over all classes.
        p: The chance that a pair is mixed at all.
    """

    releases_gil = True

    def __init__(
        self,
        classes: int,
        *,
        mixup: float = 0.8,
        cutmix: float = 1.0,
        smoothing: float = 0.1,
        image: Hashable = "image",
        label: Hashable = "label",
        p: float = 1.0,
    ) -> None:
        self._classes = check.count("classes", classes, most=_MOST_CLASSES)
        self._mixup = check.bounded("mixup", mixup, 0, _LARGEST_ALPHA)
        self._cutmix = check.bounded("cutmix", cutmix, 0, _LARGEST_ALPHA)
        self._smoothing = check.bounded("smoothing", smoothing, 0, 1)
        self._p = check.bounded("p", p, 0, 1)
        self._image, self._label = self._paired_fields_ = image, label

    def __call__(self, batch: Any, info: Any = None) -> Any:
        """Changes the batch's images in place."""
        if not isinstance(getattr(info, "keys", None), np.ndarray):
            raise ConfigError(
                "Mixup works on whole batches; give it to the loader, as in Loader(map_batch=Mixup(1000))"
            )
        given, keys = _field(batch, self._image, "image"), info.keys.tolist()
        if len(keys) % 2:
            raise ConfigError(
                f"Mixup pairs neighbouring rows, and this batch has {len(keys)}; give each rank an even batch size, "
                'and pass tail="drop" so that an epoch does not end on a short batch'
            )
        images = given.numpy() if is_tensor(given) else given
        if not isinstance(images, np.ndarray) or images.ndim < 3 or len(images) != len(keys):
            found = (
                f"has the shape {images.shape}" if isinstance(images, np.ndarray) else f"is a {type(given).__name__}"
            )
            raise ConfigError(
                f"Mixup needs the {len(keys)} images stacked in one array, and the field {self._image!r} {found}; "
                "map a Decode with a size over it"
            )
        labels = self._check_labels(_field(batch, self._label, "label"), info.ids)
        shares = np.repeat([self._mix(images[i], images[i + 1], keys[i]) for i in range(0, len(keys), 2)], 2)
        rows = np.arange(len(keys))
        targets = np.full((len(keys), self._classes), self._smoothing / self._classes, np.float32)
        targets[rows, labels] += (1 - self._smoothing) * shares
        targets[rows, labels[rows ^ 1]] += (1 - self._smoothing) * (1 - shares)
        return with_field(batch, self._label, targets)

    def _check_labels(self, given: Any, ids: NDArray[Any]) -> NDArray[np.int64]:
        labels = np.asarray(given if len(ids) else np.empty(0, np.int64))
        if labels.shape != ids.shape or labels.dtype.kind not in "iub":
            raise ConfigError(
                f"Mixup needs one whole class number for each row, and the field {self._label!r} is {given!r:.80}"
            )
        labels = labels.astype(np.int64)
        if (wrong := (labels < 0) | (labels >= self._classes)).any():
            error = SampleError(
                f"sample {ids[wrong][0]} has the label {labels[wrong][0]}, and Mixup({self._classes}) takes 0 to "
                f"{self._classes - 1}; give it the number of classes, or remove the sample"
            )
            error.id, error.stage = int(ids[wrong][0]), "map_batch"
            raise error
        return labels

    def _mix(self, first: NDArray[Any], second: NDArray[Any], key: int) -> float:
        """Returns the share of itself that each image keeps."""
        rng = np.random.Generator(np.random.PCG64(key))
        if rng.random() >= self._p or not (self._mixup or self._cutmix):
            return 1.0
        if self._cutmix and (not self._mixup or rng.random() < 0.5):
            return _swap_box(first, second, rng.beta(self._cutmix, self._cutmix), rng)
        share = rng.beta(self._mixup, self._mixup)
        _blend(first, second, share)
        return share


def _field(batch: Any, name: Hashable, option: str) -> Any:
    try:
        return field_of(batch, name)
    except (LookupError, TypeError) as error:
        raise ConfigError(f"Mixup cannot find its {option}s: {error}; name their field in {option}=") from None


def _blend(first: NDArray[Any], second: NDArray[Any], share: float) -> None:
    change = np.subtract(second, first, dtype=np.promote_types(first.dtype, np.float32))
    change *= 1 - share
    if first.dtype.kind != "f":
        np.rint(change, out=change)
    np.add(first, change, out=first, casting="unsafe")
    np.subtract(second, change, out=second, casting="unsafe")


def _swap_box(first: NDArray[Any], second: NDArray[Any], share: float, rng: np.random.Generator) -> float:
    """The box is centred on any pixel and then clipped, so the share that it leaves is returned."""
    if first.ndim > 2 and first.shape[-1] <= _MOST_CHANNELS:
        first, second = np.moveaxis(first, -1, 0), np.moveaxis(second, -1, 0)
    sides = []
    for length in first.shape[-2:]:
        side = int(length * math.sqrt(1 - share))
        start = int(rng.integers(length)) - side // 2
        sides.append(slice(max(start, 0), start + side))
    one, other = first[..., sides[0], sides[1]], second[..., sides[0], sides[1]]
    held = one.copy()
    one[...], other[...] = other, held
    return 1 - one.size / first.size
