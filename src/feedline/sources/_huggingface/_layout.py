"""What the paths of a Hugging Face dataset show where no card lists its files. They are relative to its root."""

import posixpath
import re
from collections.abc import Collection, Iterable

from feedline.sources import _audio, _images
from feedline.storage._urls import is_junk

_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_SPLITS = {split: re.compile(rf"(?:^|[-._ 0-9])(?:{words})(?:$|[-._ 0-9])") for split, words in _KEYWORDS.items()}
_NO_DATA = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_IMAGES = (*_images.FORMAT.suffixes, ".heic", ".heif", ".hif", ".jxl")
_SAMPLES = {"imagefolder": _IMAGES, "audiofolder": _audio.FORMAT.suffixes}
_ROWS = re.compile(r"\.(parquet|arrow|feather|jsonl?|ndjson|[ct]sv|tar|tgz|zip)(\.(gz|zst|bz2|xz))?$", re.IGNORECASE)


def _split_in(path: str) -> tuple[str | None, list[str]]:
    """The split that a path is named for, and the folders above that name."""
    parts = path.split("/")
    # An image called `train_1.jpg` says nothing about its folder, which is a class.
    for depth, part in enumerate(parts[:-1] if path.lower().endswith((*_IMAGES, *_audio.FORMAT.suffixes)) else parts):
        if split := next((split for split, words in _SPLITS.items() if words.search(part)), None):
            return split, parts[:depth]
    return None, []


def is_split_name(name: str) -> bool:
    return any(words.search(name) for words in _SPLITS.values())


def data_paths(paths: Iterable[str], builder: str) -> list[str]:
    """Those that could be rows of a dataset. Beside tables, images and sounds are rather what the rows refer to."""
    kept = []
    for path in paths:
        name = posixpath.basename(path)
        is_data = _ROWS.search(name) or name.lower().endswith(_SAMPLES.get(builder, ()))
        if is_data and name not in _NO_DATA and not any(map(is_junk, path.split("/"))):
            kept.append(path)
    return kept


def folder_configs(paths: Iterable[str], split: str | None = None) -> dict[str, str]:
    """The folders that each hold splits, or this split, by their names below the folder that they share."""
    folders = {tuple(above) for named, above in map(_split_in, paths) if named and split in (None, named)}
    shared = 0
    while len(folders) > 1 and len({folder[shared : shared + 1] for folder in folders}) == 1:
        shared += 1
    if any(len(folder) == shared for folder in folders):  # the others are parts of this one
        return {}
    return {"/".join(folder[shared:]): "/".join(folder) for folder in sorted(folders)}


def are_parts(names: Collection[str]) -> bool:
    """Whether folders are numbered parts or partitions of one dataset, as `2023` and `2024`, but not `v1` and `v2`."""
    stems = {re.sub(r"\d+|=[^/]*", "#", name) for name in names}
    return len(names) < 2 or (len(stems) == 1 and not re.fullmatch(r"v(ersion)?[-_.]?#[.#]*", min(stems), re.I))


def left_out(paths: Iterable[str], split: str, own: Collection[str]) -> list[str]:
    """Those of `paths`, which are in no split, that look like more of this split's `own` files."""
    is_named = any(_split_in(path)[0] for path in own)
    return [
        path
        for path in paths
        # Beside the files of splits, a JSON file is mostly a description.
        if (named := _split_in(path)[0]) == split or (named is None and not (is_named and path.endswith(".json")))
    ]
