"""DeiT's recipe in DALI on the CPU.

Wherever DALI cannot follow timm's `rand-m9-mstd0.5-inc1` cheaply, it is given less work: the magnitude has no noise,
warps are bilinear and not bicubic, shifts are by whole pixels, contrast pivots on the mean of all channels, and the
erased box is filled with one level and not with noise. Where other operators do the job of one of its own
augmentations faster, they are used.
"""

import math
import warnings
from collections.abc import Callable, Iterator

import numpy as np
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali import math as dali_math
from nvidia.dali.auto_aug import augmentations, rand_augment
from nvidia.dali.auto_aug.core import augmentation, select, signed_bin

from benchmarks.harness import CORES
from benchmarks.jpeg_peers import BATCH, MEAN, SIDE, STD

MAGNITUDE, BINS = 9, 11


def _table(name: str, function: Callable[[int], int]):
    """At a fixed magnitude, a change of levels is a look-up."""
    levels = list(range(256))
    values = [float(function(level)) for level in levels]
    return augmentation(lambda data, _: fn.lookup_table(data, keys=levels, values=values, dtype=types.UINT8), name=name)


def _translate(name: str, axis: str):
    def shift(data, offset):
        return fn.slice(data, start=offset, shape=[SIDE], axis_names=axis, out_of_bounds_policy="pad", fill_values=128)

    return augmentation(
        shift, mag_range=(0, 0.45 * SIDE), randomly_negate=True, mag_to_param=lambda x: np.int32([x]), name=name
    )


@augmentation(mag_range=(0, 0.9), randomly_negate=True, mag_to_param=augmentations.shift_enhance_range)
def _contrast(data, factor):
    return fn.contrast(data, contrast=factor, contrast_center=fn.reductions.mean(data))


@augmentation
def _auto_contrast(data, _):
    low, high = (end(data, axis_names="HW", keep_dims=True) * 1.0 for end in (fn.reductions.min, fn.reductions.max))
    return fn.normalize(data, mean=low, stddev=dali_math.max(high - low, 1.0) / 255, dtype=types.UINT8)


def _timm_policy(images):
    """Two draws from timm's fifteen operations, each skipped half of the time."""
    share = MAGNITUDE / (BINS - 1)
    kept = ("shear_x", "shear_y", "rotate", "brightness", "color", "sharpness", "equalize")
    operations = [
        *(operation for operation in rand_augment.get_rand_augment_suite() if operation.name in kept),
        augmentations.invert,
        augmentations.posterize.augmentation(mag_range=(4, 0)),
        _translate("translate_x", "W"),
        _translate("translate_y", "H"),
        _contrast,
        _auto_contrast,
        _table("solarize", lambda level: level if level < 256 - int(share * 256) else 255 - level),
        _table("solarize_add", lambda level: level + int(share * 110) if level < 128 else level),
    ]
    choices = [*range(len(operations)), *[len(operations)] * len(operations)]
    for _ in range(2):
        images = select(
            [*operations, augmentations.identity],
            fn.random.uniform(values=choices, dtype=types.INT32),
            data=images,
            magnitude_bin=signed_bin(MAGNITUDE),
            num_magnitude_bins=BINS,
        )
    return images


def _stock_policy(images):
    """DALI's own suite has no inversion or additive solarising, and never skips a draw.

    So it gets one draw, of which one in fourteen is the identity. timm's two draws run one operation on average.
    """
    return rand_augment.rand_augment(images, n=1, m=MAGNITUDE, num_magnitude_bins=BINS, shape=(SIDE, SIDE))


def _erase(images):
    area = fn.random.uniform(range=[0.02, 1 / 3])
    ratio = dali_math.exp(fn.random.uniform(range=[math.log(0.3), math.log(3.3)]))
    shape = dali_math.min(dali_math.sqrt(fn.stack(area * ratio, area / ratio)), 1.0)
    anchor = fn.random.uniform(range=[0, 1], shape=[2]) * (1 - shape)
    return fn.erase(images, anchor=anchor, shape=shape, axis_names="HW", normalized=True, fill_value=128)


def batches(folder: str, stock: bool) -> Iterator[int]:
    """Yields, without end, the size of each float32 batch."""
    policy = _stock_policy if stock else _timm_policy
    mean, std = (255 * np.float32(values).reshape(3, 1, 1) for values in (MEAN, STD))

    @pipeline_def(batch_size=BATCH, num_threads=CORES, device_id=None, seed=0, enable_conditionals=True)
    def deit():
        files, labels = fn.readers.file(file_root=folder, random_shuffle=True)
        images = fn.decoders.image_random_crop(
            files, device="cpu", output_type=types.RGB, random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3]
        )
        # The flip costs nothing as a part of the resize.
        images = fn.resize_crop_mirror(
            images, size=[SIDE, SIDE], interp_type=types.INTERP_CUBIC, antialias=True, mirror=fn.random.coin_flip()
        )
        images = policy(images)
        if fn.random.coin_flip(probability=0.25):
            images = _erase(images)
        # On the CPU these two are faster than crop_mirror_normalize.
        return fn.normalize(fn.transpose(images, perm=[2, 0, 1]), mean=mean, stddev=std), labels

    with warnings.catch_warnings(record=True):  # DALI's augmentations use operators that it has itself deprecated
        pipeline = deit()
    pipeline.build()
    while True:
        yield len(pipeline.run()[0])
