"""Hugging Face's "imagefolder" layout: images labelled by their folders, or described by a metadata table."""

import posixpath
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from feedline.dataset._columns import Columns
from feedline.dataset._protocols import Source
from feedline.errors import SourceError
from feedline.plan._types import Ids
from feedline.sources._class_map import canonical
from feedline.sources._folders import Listing
from feedline.sources._images import ImageSource
from feedline.sources._tables._hub import Split
from feedline.sources._tables._source import TableSource, format_names
from feedline.storage._paths import fingerprint
from feedline.storage._urls import is_junk

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_ROWS = 1 << 16


class _Unlabelled(Listing):
    """A split may take any of a folder's files, so its labels do not follow from the listing."""

    def _classify(self, tops: list[str], counts: list[int], label_of: dict[str, int] | None) -> tuple[None, None]:
        return None, None


def _images(paths: Sequence[str]) -> list[str]:
    return [path for path in paths if (name := posixpath.basename(path)) not in _METADATA and not is_junk(name)]


def _folders(paths: Sequence[str]) -> list[str]:
    return [path.split("/")[-2] for path in _images(paths)]


class HfImageSource(Source):
    """`open_table(paths)` reads metadata files. An image is `{"bytes", "path"}`, as in Hugging Face's other formats."""

    releases_gil = True

    def __init__(self, split: Split, open_table: Callable[[list[str]], TableSource]) -> None:
        images = _images(split.paths)
        if archives := [path for path in images if path.lower().endswith(".zip")]:
            raise SourceError(f"{archives[0]} is a zip archive, which cannot be read in place; unpack it")
        if not images:
            raise SourceError(f"{split.paths[0]} has no images beside it")
        root = posixpath.commonprefix(split.paths).rpartition("/")[0]
        suffixes = sorted({posixpath.splitext(path)[1] for path in images})
        listing = _Unlabelled(root, suffixes, None, split.storage_options)
        self._images = ImageSource(listing)
        self._root = root
        places = {canonical(name): place for place, name in enumerate(listing.names(np.arange(len(listing))))}

        self.table: TableSource | None = None
        self.classes: list[str] | None = None
        self._labels: Ids | None = None
        self._places: dict[str, Ids] = {}  # for each image column, where its rows are in the listing
        metadata = [path for path in split.paths if posixpath.basename(path) in _METADATA]
        if metadata and not split.settings.get("drop_metadata"):
            self.table = open_table(metadata)
            self.names = self._join(self.table, metadata, places)
        else:
            found = [places.get(canonical(path[len(root) + 1 :]), -1) for path in images]
            # What the listing leaves out, such as a notebook's checkpoints, is junk.
            images = [path for path, place in zip(images, found, strict=True) if place >= 0]
            self._places["image"] = np.array([place for place in found if place >= 0], np.int64)
            self._label(_folders(images), split)
            self.names = ["image"] if self._labels is None else ["image", "label"]
        first = next(iter(self._places.values()))
        self.fingerprint = fingerprint(listing.files(first), self.classes, self.table and self.table.fingerprint)

    def _label(self, folders: list[str], split: Split) -> None:
        """All splits share one numbering. The only folder of a split is taken for its name, not for a class."""
        drop = split.settings.get("drop_labels")
        groups = [set(folders), *(set(_folders(paths)) for paths in split.other_paths)]
        classes = split.features.get("label", {}).get("names") or sorted(
            name
            for name in set().union(*(group for group in groups if len(group) > 1 or drop is False))
            if not is_junk(name)
        )
        numbers = {name: number for number, name in enumerate(classes)}
        if not drop and numbers.keys() >= groups[0]:
            self.classes = list(classes)
            self._labels = np.array([numbers[folder] for folder in folders], np.int64)
        elif not drop and len(groups[0]) > 1:
            raise SourceError(
                f"the folders {format_names(sorted(groups[0] - numbers.keys()))} are not among the card's classes"
            )

    def _join(self, table: TableSource, paths: list[str], places: dict[str, int]) -> list[str]:
        """Finds the image that each row names. `file_name` becomes `image`, and `x_file_name` becomes `x`."""
        renamed = {
            name: name.removesuffix("file_name").removesuffix("_") or "image"
            for name, column in table.types.items()
            if column.kind == "text" and (name == "file_name" or name.endswith("_file_name"))
        }
        if not renamed:
            raise SourceError(f"{paths[0]} has no text column `file_name`; its columns are {format_names(table.types)}")
        folders = [posixpath.dirname(path)[len(self._root) + 1 :] for path in paths]
        for name, column in renamed.items():
            self._places[column] = np.empty(len(table), np.int64)
            for start in range(0, len(table), _ROWS):
                ids = np.arange(start, min(start + _ROWS, len(table)))
                for row, value in enumerate(table.read(ids, [name])._by_name[name], start):
                    path = posixpath.join(folders[table.row_in_file(row)[0]], (value or "").replace("\\", "/"))
                    if (place := places.get(canonical(posixpath.normpath(path)))) is None:
                        raise SourceError(
                            f"{table.describe(row)} names {value!r}, which is not an image of the dataset"
                        )
                    self._places[column][row] = place
        return [renamed.get(name, name) for name in table.types]

    def __len__(self) -> int:
        return len(next(iter(self._places.values())))

    def read(self, ids: Ids, wanted: Container[Any] | None = None) -> Columns:
        names = [name for name in self.names if wanted is None or name in wanted]
        columns: dict[str, Any] = {}
        if self.table is not None:
            columns = self.table.read(ids, [name for name in names if name not in self._places])._by_name
        if self._labels is not None:
            columns["label"] = self._labels[ids]
        for name in self._places.keys() & names:
            read = self._images.read(self._places[name][ids], None)._by_name
            columns[name] = [
                {"bytes": data, "path": path} for data, path in zip(read["image"], read["path"], strict=True)
            ]
        return Columns._of({name: columns[name] for name in names}, len(ids))

    def describe(self, index: int) -> str:
        return self._images.describe(int(next(iter(self._places.values()))[index]))

    def _locate_(self, index: int) -> tuple[str | None, int]:
        return self.describe(index), 0

    def _is_remote_(self) -> bool:
        return self._images._is_remote_()

    def read_ahead(self, ids: Ids) -> None:
        for places in self._places.values():
            self._images.read_ahead(places[ids])
