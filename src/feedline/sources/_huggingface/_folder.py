"""Finds a split in a local folder or archive, or in a stand-in for one."""

import contextlib
import glob
import json
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

from feedline._optional import require
from feedline.errors import ConfigError, FeedlineError, SourceError
from feedline.sources._huggingface._builder import FileTree, Split, find_via_builder, no_split
from feedline.sources._huggingface._layout import is_split_name
from feedline.storage._paths import is_folder, locate
from feedline.storage._read import read_all
from feedline.storage._walk import walk

DESCRIPTIONS = ("README.md", "dataset_infos.json")


def local_split(folder: str, split: str, config: str | None, revision: str | None) -> Split:
    if not is_folder(folder, {}):
        raise ConfigError(
            f"{folder} is a file; give its dataset's folder, or use the fl.read_* function for its format"
        )
    if revision is not None:
        raise ConfigError(f"revision={revision!r} needs a Hub dataset, and {folder} is a local folder")
    with naming_failures(folder):
        # `zip -r set.zip set` puts all below one folder, whose name might be taken for that of a split.
        while not os.path.isdir(folder) and (top := _wrapping_folder(paths_in(folder))):
            folder = f"{folder}/{top}"
        if "dataset_dict.json" in (names := paths_in(folder, 1)) or {"state.json", "dataset_info.json"} <= set(names):
            if config is not None:
                raise ConfigError(f"config={config!r} was given, but {folder} was saved by save_to_disk and has none")
            return _find_saved(folder, split)
        if os.path.isdir(folder) and not glob.has_magic(root := os.path.realpath(folder)):
            return find_via_builder(_local_tree(folder, root, folder), split, config)
        return find_via_mirror(folder, split, config)


@contextlib.contextmanager
def naming_failures(folder: str) -> Iterator[None]:
    try:
        yield
    except FeedlineError:
        raise
    except Exception as error:  # a card can be wrong in many ways, each with an exception of its own
        raise SourceError(
            f"cannot open {folder} as a dataset: {' '.join(str(error).split()) or repr(error)}"
        ) from error


def _wrapping_folder(names: list[str]) -> str | None:
    tops = {name.partition("/")[0] if "/" in name else "" for name in names}
    return top if len(tops) == 1 and not is_split_name(top := tops.pop()) else None


def paths_in(folder: str, depth: int | None = None) -> list[str]:
    return [inner.path + name for inner in walk(folder, {}, lambda name: True, depth) for name in inner.names]


def _local_tree(name: str, root: str, shown: str) -> FileTree:
    hub, card = require("huggingface_hub", "read_hf", extra="hf"), pathlib.Path(root, "README.md")
    # Loading a card that has no metadata logs a complaint.
    has_configs = card.is_file() and b"configs" in card.read_bytes() and hub.DatasetCard.load(card).data.get("configs")
    if has_configs or os.path.isfile(f"{root}/.huggingface.yaml"):
        return FileTree(name, root, [], True, shown)
    paths: list[str] = []
    with contextlib.suppress(SourceError):  # `datasets` passes over a folder that it may not list
        paths = paths_in(root)
    return FileTree(name, root, paths, False, shown)


def find_via_mirror(folder: str, split: str, config: str | None, absent: Iterable[str] = ()) -> Split:
    """`datasets` cannot open an archive, and reads brackets in a path as a pattern, so it is shown a stand-in.

    That also has the files that are `absent` from the folder.
    """
    with open_mirror(folder) as mirror:
        if os.path.isdir(folder):
            shutil.copytree(folder, mirror, copy_function=os.symlink, ignore=shutil.ignore_patterns(".git"))
        else:
            for name in paths_in(folder):
                path = pathlib.Path(f"{mirror}/{name}")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(read_all(locate(f"{folder}/{name}")) if name in DESCRIPTIONS else b"")
        add_empty_files(mirror, absent)
        return move_paths(find_via_builder(_local_tree(mirror, mirror, folder), split, config), mirror, folder)


@contextlib.contextmanager
def open_mirror(shown: str) -> Iterator[str]:
    """The path for a stand-in of a dataset's folder. Errors name the dataset itself."""
    with tempfile.TemporaryDirectory() as temporary:
        mirror = os.path.join(os.path.realpath(temporary), "dataset")
        try:
            yield mirror
        except ConfigError as error:
            raise ConfigError(str(error).replace(mirror, shown)) from None
        except FileNotFoundError as error:
            raise FileNotFoundError(str(error).replace(mirror, shown)) from None


def add_empty_files(folder: str, names: Iterable[str]) -> None:
    os.makedirs(folder, exist_ok=True)
    for path in (pathlib.Path(f"{folder}/{name}") for name in names if ".." not in name.split("/")):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # a link to a purged file would lead into the user's cache
        path.touch()


def move_paths(found: Split, mirror: str, root: str) -> Split:
    found.root = root
    found.paths, *found.other_paths = (
        [root + path.removeprefix(mirror) if path.startswith(mirror) else path for path in paths]
        for paths in (found.paths, *found.other_paths)
    )
    return found


def _find_saved(folder: str, split: str) -> Split:
    """What `save_to_disk` wrote."""

    def load(name: str) -> Any:
        return json.loads(read_all(locate(f"{folder}/{name}")))

    if "dataset_dict.json" in paths_in(folder, 1):
        if split not in (splits := load("dataset_dict.json")["splits"]):
            raise no_split(folder, split, splits)
        return _find_saved(os.path.join(folder, split), "train")
    state = load("state.json")
    if split not in ("train", state.get("_split")):
        raise no_split(folder, split, [state.get("_split") or "train"])
    paths, order = (
        [os.path.join(folder, file["filename"]) for file in state.get(key) or ()]
        for key in ("_data_files", "_indices_data_files")
    )
    if order:  # `load_from_disk` ignores it, and so is no remedy
        raise SourceError(
            f"{folder} keeps its order of rows in a separate file; read it with "
            f"fl.read_arrow({paths!r}).select(fl.read_arrow({order!r}).column('indices'))"
        )
    if not paths:
        raise SourceError(f"{folder} holds no data: the dataset was empty when it was saved")
    shown = None if state.get("_output_all_columns") else state.get("_format_columns")
    return Split("arrow", paths, features=load("dataset_info.json").get("features") or {}, shown=shown)
