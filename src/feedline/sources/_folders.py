"""The files of a folder tree with their classes, as a few arrays in the cache."""

import functools
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline._native import files as native
from feedline.errors import ConfigError, SourceError
from feedline.plan._types import Ids
from feedline.sources._class_map import canonical, read_class_map
from feedline.sources._folder_table import digest, list_again, list_folder, to_entry, total_checksum
from feedline.sources._read_file import read_local
from feedline.sources._shared_listing import TABLE_KIND, SharedListing
from feedline.sources._sidecars import MISSING, expected_name
from feedline.storage._file import File
from feedline.storage._index import CachedIndex
from feedline.storage._left_out import warn
from feedline.storage._paths import check_options, in_full
from feedline.storage._urls import child, is_url, plain_path, redact
from feedline.storage._versions import changed, this_host, touched_message
from feedline.storage._zip import Archives, Inside
from feedline.workers._context import current


class Listing:
    """The files with one of `suffixes` below `root`. Top-level folders are classes; with none, there are no labels.

    The files with a suffix in `sidecars` have ids too, which follow those of the samples.
    """

    def __init__(
        self,
        root: Any,
        suffixes: Sequence[str],
        class_map: Any,
        storage_options: Mapping[str, Any] | None,
        *,
        what: str = "images",
        sidecars: tuple[str, ...] = (),
    ) -> None:
        self._options = check_options(storage_options)
        archives = Archives(self._options)
        self._root = in_full(plain_path(root, "root"), archives)
        self._what = what
        label_of = None if class_map is None else read_class_map(class_map, self._options)
        endings = tuple(map(str.lower, suffixes))
        inside = archives.find(self._root)
        if (
            inside
            and not inside.path
            and not self._root.startswith("zip://")
            and (top := _top_folder(inside, endings, label_of))
        ):
            self._root, inside = child(self._root, top), Inside(inside.archive, top)
        self._archive = inside.archive if inside else None
        self.remote = is_url(self._root) or inside is not None  # as `File.remote`
        list_files = functools.partial(list_folder, self._root, inside, endings, self._options, what, sidecars)
        self._opened = time.time()
        shared = SharedListing(self._root, self._options, (endings, what, sidecars), list_files)
        table = list_files() if inside else shared.open()
        # A remote file is read in the version that was listed, but a local one as it is now.
        self._is_borrowed = not self.remote and table["began"] < self._opened
        self._to_confirm = shared if self._is_borrowed else None
        self._seekable = table["seekable"]
        self._count = sum(table["counts"])
        self.total_bytes = int(table["sizes"][: self._count].sum())
        self._firsts = np.cumsum([0, *table["counts"][:-1]])
        self.classes, self._labels = self._classify(table["tops"], table["counts"], label_of)
        warn(table["left_out"])
        if orphans := table["orphans"]:
            warn(f"{redact(self._root)}: {orphans}")
        self._warn(table["strays"], table["empty"] if label_of is None else [])
        # Sidecars are no part of it, so that a run resumes after a caption was mended.
        self.fingerprint = digest(table["samples"].encode(), b"" if self._labels is None else self._labels.tobytes())
        self._keys = [table["key"]]
        self._first = {"contents": table["contents"], "key": table["key"], "host": this_host()}
        again = functools.partial(list_again, list_files, self._root, self._first)
        self._index = CachedIndex(TABLE_KIND, [table["key"]], again)
        self._first["checksum"] = total_checksum(self._index.open(lambda: to_entry(self._root, table)))
        for number, suffix in enumerate(sidecars):
            self._warn_of_missing(np.flatnonzero(table["sidecars"][:, number] == MISSING), suffix)

    def __len__(self) -> int:
        return self._count

    @property
    def version(self) -> list[Any]:
        """Names cached results, so it must show a file that was rewritten after another rank had listed it."""
        if self._to_confirm is not None and (key := self._to_confirm.list_after(self._opened)["key"]) not in self._keys:
            self._keys.append(key)
        self._to_confirm = None
        # The listing of an archive has only its members' names, sizes and rows.
        return [self.fingerprint, *self._keys, *([self._archive.file] if self._archive else [])]

    def names(self, ids: Ids) -> list[str]:
        table = self._index.open()
        text, edges = memoryview(table["text"]), table["edges"]
        spans = zip(edges[ids].tolist(), edges[ids + 1].tolist(), strict=True)
        return [os.fsdecode(bytes(text[start : stop - 1])) for start, stop in spans]

    def urls(self, ids: Ids) -> list[str]:
        return self.urls_of(self.names(ids))

    def urls_of(self, names: Sequence[str]) -> list[str]:
        if is_url(self._root):
            return [child(self._root, name) for name in names]
        prefix = child(self._root, "")
        return [prefix + name for name in names]

    def sizes(self, ids: Ids) -> Ids:
        sizes: Ids = self._index.open()["sizes"][ids]
        return sizes

    def labels(self, ids: Ids) -> Ids | None:
        return None if self._labels is None else self._labels[np.searchsorted(self._firsts, ids, side="right") - 1]

    def sidecars(self, ids: Ids) -> Ids:
        """A row for each sample, with the id of its sidecar for each suffix, or `MISSING`."""
        found: Ids = self._index.open()["sidecars"][ids]
        return found

    def files(self, ids: Ids) -> list[File]:
        names, stamps = self.names(ids), self._index.open()["stamps"][ids]
        if self._archive is not None:
            return self._archive.files(stamps, self.urls_of(names), names, self._options)
        rows = zip(self.urls_of(names), names, self.sizes(ids).tolist(), stamps.tolist(), strict=True)
        return [File(url, name, size, stamp, self._options, self._seekable) for url, name, size, stamp in rows]

    def read_local(self, ids: Ids, names: Sequence[str]) -> list[bytes]:
        """The contents of the files `ids` of a folder that is not `remote`, which have these `names`."""
        table, paths, stamps = self._index.open(), self.urls_of(names), np.zeros(len(ids), np.int64)
        contents = read_local(paths, table["sizes"][ids], stamps)
        for row in np.flatnonzero(stamps != table["stamps"][ids]).tolist():
            self._check_touched(int(ids[row]), paths[row], contents[row])
        return contents

    def _check_touched(self, index: int, path: str, data: bytes) -> None:
        """A file of another size counts as mended. An entry of an earlier release has neither checksums nor inodes."""
        table = self._index.open()
        if len(data) != table["sizes"][index]:
            message = f"{path} has another size than when its folder was opened, and is read as it is now"
            effect = "; a state saved in this run will not fit the folder" * (index < self._count)
            current().warn("file resized", message + effect)
        elif self._is_borrowed and os.stat(path).st_ctime < self._opened:
            return  # rewritten after another rank listed it, and before this one opened the folder
        elif "checksums" in table:
            if native.checksum(data, 0) != int(table["checksums"][index]):
                raise changed(path)
        elif self._first["host"] == this_host():
            if "inodes" in table and np.uint64(os.stat(path).st_ino).view(np.int64) != table["inodes"][index]:
                raise changed(path)
            current().warn("file touched", touched_message(path))

    def describe(self, index: int) -> str:
        return redact(self.urls(np.array([index]))[0])

    def _warn(self, strays: list[str], empty: list[str]) -> None:
        root = redact(self._root)
        if strays:
            warn(f"{root}: left out {_some(strays)}, for lying in no class folder")
        # Only these would shift labels against a split of the data that has such classes.
        if shifting := [top for top in empty if self.classes and top < self.classes[-1]]:
            warn(
                f"{root}: the folders {_some(shifting)} hold no {self._what}, so they are no classes and later "
                "labels are lower; give class_map to fix the labels"
            )

    def _warn_of_missing(self, ids: Ids, suffix: str) -> None:
        if len(ids):
            [name] = self.names(ids[:1])
            warn(
                f"{redact(self._root)}: {len(ids):,} of {self._count:,} {self._what} lack their sidecar, as {name!r} "
                f"lacks {expected_name(name, suffix)!r}, and will fail when they are read; add the files, or pass "
                'on_error="replace" to the loader'
            )

    def _classify(
        self, tops: list[str], counts: list[int], label_of: dict[str, int] | None
    ) -> tuple[list[str] | None, Ids | None]:
        root = redact(self._root)
        if tops == [""]:
            if label_of is not None:
                raise ConfigError(f"class_map was given, but {root} has no class folders, so it has no labels")
            return None, None
        if tops[0] == "":
            raise SourceError(
                f"{root} has {counts[0]:,} {self._what} outside its class folders ({_some(tops[1:])}), where they "
                "have no label; move them into a class folder, or move the folders away"
            )
        if label_of is None:
            return tops, np.arange(len(tops))
        if unknown := [top for top in tops if canonical(top) not in label_of]:
            raise ConfigError(f"class_map lacks the folders {_some(unknown)} of {root}; add them, or move them away")
        classes = [""] * (max(label_of.values()) + 1)
        for name, label in reversed(label_of.items()):
            classes[label] = name
        return classes, np.array([label_of[canonical(top)] for top in tops], np.int64)


def _top_folder(inside: Inside, endings: tuple[str, ...], label_of: Mapping[str, int] | None) -> str:
    """The folder that an archive was made of, where it holds nothing else; empty if its one folder is a class."""
    archive, top = inside.archive, ""
    stem = archive.file.name[: -len(".zip")]
    while (inner := archive.only_folder(top)) is not None:
        name = inner.rpartition("/")[2]
        if label_of is not None and canonical(name) in label_of:
            break
        if name == stem:
            return inner
        nested = ["/" in path for path in archive.names_below(inner) if path.lower().endswith(endings)]
        if 2 * sum(nested) <= len(nested):
            break
        top = inner
    return top


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
