"""Hugging Face's "imagefolder" and "audiofolder": files labelled by their folders, or described by a metadata table."""

import itertools
import posixpath
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from feedline.dataset._columns import Columns
from feedline.dataset._form import LISTED, Form, Number
from feedline.dataset._protocols import FilePart, Source
from feedline.errors import SourceError
from feedline.plan._types import Ids
from feedline.sources._class_map import canonical
from feedline.sources._huggingface._builder import Split
from feedline.sources._huggingface._image_files import ImageFiles
from feedline.sources._huggingface._table import HfTable
from feedline.sources._tables._source import format_names, warn_caller
from feedline.storage._paths import fingerprint
from feedline.storage._urls import is_junk
from feedline.storage._walk import walk

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_ROWS = 1 << 16
_NO_NAME, _NO_FILE = -1, -2  # in place of an image's number


def _is_zip(path: str) -> bool:
    return path.lower().endswith(".zip")


def _unpacked(paths: Sequence[str], split: Split) -> dict[str, list[str]]:
    """The files of each zip archive, after those in none, which are under ""."""
    groups = {"": [path for path in paths if not _is_zip(path)]}
    for archive in filter(_is_zip, paths):
        folders = walk(archive, split.storage_options, lambda name: True)
        groups[archive] = sorted(f"{archive}/{folder.path}{name}" for folder in folders for name in folder.names)
    return groups


def _images(paths: Sequence[str], split: Split) -> list[str]:
    suffixes = tuple(f".{suffix}" for suffix in split.media)
    return [path for path in paths if path.lower().endswith(suffixes) and not is_junk(posixpath.basename(path))]


def _folders(images: Sequence[str]) -> list[str]:
    return [path.split("/")[-2] for path in images]


class HfImageSource(Source):
    """`open_table(paths)` reads metadata files. A file is `{"bytes", "path"}`, as in Hugging Face's other formats."""

    releases_gil = True

    def __init__(self, split: Split, open_table: Callable[[list[str]], HfTable]) -> None:
        is_audio = split.format == "audiofolder"
        self._field, self._one, many = (
            ("audio", "a sound file", "sound files") if is_audio else ("image", "an image", "images")
        )
        groups = _unpacked(split.paths, split)
        paths = [path for group in groups.values() for path in group]
        if not (images := _images(paths, split)):
            raise SourceError(f"{split.paths[0]} has no {many} in or beside it")
        roots = {
            archive or posixpath.commonprefix(group).rpartition("/")[0]: own
            for archive, group in groups.items()
            if (own := _images(group, split))
        }
        self._images = ImageFiles(roots, split.storage_options, by_path=is_audio)
        places = self._images.places()

        self.table: HfTable | None = None
        self.classes: list[str] | None = None
        self._labels: Ids | None = None
        self._places: dict[str, Ids] = {}  # for each image column, the numbers of its images
        self._edges: dict[str, Ids] = {}  # for a column of lists of images, where each row's start
        metadata = [path for path in paths if posixpath.basename(path) in _METADATA]
        if metadata and not split.settings.get("drop_metadata"):
            self.table = open_table(metadata)
            self.names = self._join(self.table, metadata, places)
            named = set(np.concatenate(list(self._places.values())).tolist())
            unused = [
                path for path in images if (place := places.get(canonical(path))) is not None and place not in named
            ]
            cause = f"no row of {posixpath.basename(metadata[0])} names"
        else:
            # What has no place at all, such as a notebook's checkpoints, is junk.
            found = {path: places[name] for path in images if (name := canonical(path)) in places}
            unused = [path for path, place in found.items() if place >= self._images.listed]
            cause = "lie in no class folder"
            found = {path: place for path, place in found.items() if place < self._images.listed}
            self._places[self._field] = np.array(list(found.values()), np.int64)
            self._label(_folders(list(found)), split)
            self.names = [self._field] if self._labels is None else [self._field, "label"]
        if unused:
            warn_caller(f"left out {len(unused):,} of {len(images):,} {many}, such as {unused[0]}, which {cause}")
        first = self._images.files(next(iter(self._places.values())))
        self.fingerprint = fingerprint(first, self.classes, self.table and self.table.fingerprint)

    def _label(self, folders: list[str], split: Split) -> None:
        """All splits share one numbering. The only folder of a split is taken for its name, not for a class."""
        drop = split.settings.get("drop_labels")
        if drop or any(map(_is_zip, set(folders))):
            return
        others = ([*itertools.chain(*_unpacked(paths, split).values())] for paths in split.other_paths)
        groups = [set(folders), *(set(_folders(_images(paths, split))) for paths in others)]
        classes = split.features.get("label", {}).get("names") or sorted(
            name
            for name in set().union(*(group for group in groups if len(group) > 1 or drop is False))
            if not is_junk(name) and not _is_zip(name)
        )
        numbers = {name: number for number, name in enumerate(classes)}
        if numbers.keys() >= groups[0]:
            self.classes = list(classes)
            self._labels = np.array([numbers[folder] for folder in folders], np.int64)
        elif len(groups[0]) > 1:
            raise SourceError(
                f"the folders {format_names(sorted(groups[0] - numbers.keys()))} are not among the card's classes"
            )

    def _join(self, table: HfTable, paths: list[str], places: dict[str, int]) -> list[str]:
        """Finds the images that each row names. `file_name` becomes `image`, `x_file_name` `x`, and so with lists."""
        renamed = {
            name: name.removesuffix(suffix).removesuffix("_") or default
            for name, column in table.types.items()
            for suffix, default, kind in (("file_name", self._field, "text"), ("file_names", f"{self._field}s", "list"))
            if column.kind == kind and (column.item or column).kind == "text" and f"_{name}".endswith(f"_{suffix}")
        }
        if not renamed:
            raise SourceError(f"{paths[0]} has no text column `file_name`; its columns are {format_names(table.types)}")
        folders = [posixpath.dirname(path) for path in paths]
        for name, column in renamed.items():
            is_list, found, edges, fault = table.types[name].kind == "list", [], [0], ""
            for start in range(0, len(table), _ROWS):
                ids = np.arange(start, min(start + _ROWS, len(table)))
                for row, cell in enumerate(table.read(ids, [name])._by_name[name], start):
                    for value in (cell or ()) if is_list else [cell]:
                        inner = posixpath.normpath((value or "").replace("\\", "/"))
                        path = _below(folders[table.file_of(row)], inner)
                        found.append(places.get(canonical(path), _NO_FILE) if value else _NO_NAME)
                        if found[-1] == _NO_FILE and not fault:
                            fault = f"{table.describe(row)} names {value!r}, which is not {self._one} of the dataset"
                    edges.append(len(found))
            self._places[column] = np.array(found, np.int64)
            if is_list:
                self._edges[column] = np.array(edges, np.int64)
            if 2 * (absent := found.count(_NO_FILE)) >= len(found) > 0:
                raise SourceError(f"{fault}; file names start at the folder of the metadata file")
            if absent:
                warn_caller(f'{fault}. Rows with such names ({absent:,}) fail when read, unless on_error="replace"')
        return [renamed.get(name, name) for name in table.types]

    def __len__(self) -> int:
        return len(self._places[self._field] if self.table is None else self.table)

    def _places_of(self, name: str, ids: Ids) -> Ids:
        if (edges := self._edges.get(name)) is None:
            return self._places[name][ids]
        return np.concatenate([ids[:0], *(self._places[name][edges[row] : edges[row + 1]] for row in ids)])

    def read(self, ids: Ids, wanted: Container[Any] | None = None) -> Columns:
        names = [name for name in self.names if wanted is None or name in wanted]
        columns: dict[str, Any] = {}
        if self.table is not None:
            columns = self.table.read(ids, [name for name in names if name not in self._places])._by_name
        if self._labels is not None:
            columns["label"] = self._labels[ids]
        for name in self._places.keys() & names:
            if _NO_FILE in (places := self._places_of(name, ids)):
                raise FileNotFoundError(f"the file that the row names for {name!r} is not {self._one} of the dataset")
            columns[name] = self._images.read(places)
            if (edges := self._edges.get(name)) is not None:
                cells = iter(columns[name])
                columns[name] = [list(itertools.islice(cells, count)) for count in edges[ids + 1] - edges[ids]]
        return Columns._of({name: columns[name] for name in names}, len(ids))

    def describe(self, index: int) -> str | None:
        files = self._images.files(self._places_of(next(iter(self._places)), np.array([index])))
        return self.table.describe(index) if self.table is not None and not files else str(files[0])

    def _locate_(self, index: int) -> tuple[str | None, int]:
        return self.describe(index), 0

    def _form_(self) -> dict[Any, Form]:
        form: dict[Any, Form] = {"label": Number(np.dtype(np.int64))} if self.table is None else self.table._form_()
        for name, places in self._places.items():
            is_record = name not in self._edges and _NO_NAME not in places
            form[name] = {"bytes": LISTED, "path": LISTED} if is_record else LISTED
        return {name: form[name] for name in self.names}

    def _file_parts_(self, ids: Ids, field: Any) -> list[FilePart | None] | None:
        if field not in self._places or field in self._edges:
            return None
        files = iter(self._images.files(places := self._places[field][ids]))
        return [FilePart(file := next(files), 0, file.size) if place >= 0 else None for place in places.tolist()]

    def _version_(self) -> list[Any] | None:
        images = self._images.version()
        return images and [*images, *(() if self.table is None else self.table._version_() or ())]

    def _is_remote_(self) -> bool:
        return self._images.is_remote()

    def read_ahead(self, ids: Ids) -> None:
        for name in self._places:
            self._images.read_ahead(self._places_of(name, ids))


def _below(folder: str, path: str) -> str:
    """Not `normpath` of the whole, which would spoil a URL."""
    while path.startswith("../"):
        folder, path = posixpath.dirname(folder), path[3:]
    return f"{folder}/{path}"
