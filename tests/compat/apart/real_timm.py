"""timm's own dataset factory, readers and loader, without the parts of timm that need torchvision."""

import importlib.util
import sys
import types
from unittest import mock

import datasets  # noqa: F401  (it looks for torchvision once, and must not find the stand-in)
import numpy as np
import torch

from feedline import compat


def width_as_pixels(image):
    return np.full((3, 2, 2), image.width - 1, np.uint8)


# Bare packages, since their `__init__` files import every model and transform.
root = importlib.util.find_spec("timm").submodule_search_locations[0]
for name, folder in [("timm", ""), ("timm.data", "/data"), ("timm.utils", "/utils")]:
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [root + folder]
sys.modules["timm.data.transforms_factory"] = mock.Mock(create_transform=lambda *_, **__: width_as_pixels)
sys.modules["torchvision.datasets"] = mock.Mock()

factory = importlib.import_module("timm.data.dataset_factory")
loaders = importlib.import_module("timm.data.loader")
readers = importlib.import_module("timm.data.readers.reader_hfids")
MultiLabelTarget = importlib.import_module("timm.data.target_transforms").MultiLabelTarget

# What the argument parser of timm's train.py gives for options that were not set.
UNSET = {
    "root": None,
    "class_map": "",
    "download": False,
    "seed": 42,
    "input_img_mode": "RGB",
    "input_key": None,
    "target_key": None,
    "num_samples": None,
    "trust_remote_code": False,
}


def theirs(folder, **options):
    return factory.create_dataset(f"hfids/{folder}", **UNSET | {"split": "train"} | options)


def ours(folder, **options):
    with mock.patch.object(readers, "ReaderHfids", compat.ReaderHfids):
        return theirs(folder, **options)


def loader_of(dataset, batch_size, **options):
    """The images of its batches are float tensors, each filled with the sample's row."""
    options |= {"device": torch.device("cpu"), "mean": (0, 0, 0), "std": (1 / 255,) * 3}
    return loaders.create_loader(dataset, input_size=(3, 2, 2), batch_size=batch_size, **options)


def rows_in(images):
    return images[:, 0, 0, 0].round().int().tolist()
