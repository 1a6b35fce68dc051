"""The files of a folder tree with their classes, as a few arrays in the cache."""

import functools
import hashlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.errors import ConfigError, SourceError
from feedline.plan._types import Ids
from feedline.sources._class_map import canonical, read_class_map
from feedline.storage._file import File
from feedline.storage._index import CachedIndex
from feedline.storage._paths import check_options
from feedline.storage._progress import Progress
from feedline.storage._urls import child, is_url, plain_path, redact
from feedline.storage._walk import walk


class Listing:
    """The files with one of `suffixes` below `root`. Top-level folders are classes; with none, there are no labels."""

    def __init__(
        self,
        root: Any,
        suffixes: Sequence[str],
        class_map: Any,
        storage_options: Mapping[str, Any] | None,
        *,
        what: str = "images",
    ) -> None:
        self._root = plain_path(root, "root")
        self._options = check_options(storage_options)
        self._what = what
        self.remote = is_url(self._root)
        label_of = None if class_map is None else read_class_map(class_map, self._options)
        list_files = functools.partial(_list, self._root, tuple(map(str.lower, suffixes)), self._options, what)
        table = list_files()
        self._seekable = table["seekable"]
        self._count = len(table["sizes"])
        self.total_bytes = int(table["sizes"].sum())
        self._firsts = np.cumsum([0, *table["counts"][:-1]])
        self.classes, self._labels = self._classify(table["tops"], table["counts"], label_of)
        self._warn(table["strays"], table["empty"] if label_of is None else [])
        self.fingerprint = _digest(table["contents"].encode(), b"" if self._labels is None else self._labels.tobytes())
        list_again = functools.partial(_list_again, list_files, self._root, table["contents"])
        self._index = CachedIndex("listing1", [table["key"]], list_again, shared=False)
        self._index.open(lambda: table)

    def __len__(self) -> int:
        return self._count

    def names(self, ids: Ids) -> list[str]:
        table = self._index.open()
        text, edges = memoryview(table["text"]), table["edges"]
        spans = zip(edges[ids].tolist(), edges[ids + 1].tolist(), strict=True)
        return [os.fsdecode(bytes(text[start : stop - 1])) for start, stop in spans]

    def urls(self, ids: Ids) -> list[str]:
        return self.urls_of(self.names(ids))

    def urls_of(self, names: Sequence[str]) -> list[str]:
        if self.remote:
            return [child(self._root, name) for name in names]
        prefix = child(self._root, "")
        return [prefix + name for name in names]

    def sizes(self, ids: Ids) -> Ids:
        sizes: Ids = self._index.open()["sizes"][ids]
        return sizes

    def labels(self, ids: Ids) -> Ids | None:
        return None if self._labels is None else self._labels[np.searchsorted(self._firsts, ids, side="right") - 1]

    def files(self, ids: Ids) -> list[File]:
        names, stamps = self.names(ids), self._index.open()["stamps"][ids].tolist()
        rows = zip(self.urls_of(names), names, self.sizes(ids).tolist(), stamps, strict=True)
        return [File(url, name, size, stamp, self._options, self._seekable) for url, name, size, stamp in rows]

    def describe(self, index: int) -> str:
        return redact(self.urls(np.array([index]))[0])

    def _warn(self, strays: list[str], empty: list[str]) -> None:
        root = redact(self._root)
        if strays:
            warnings.warn(f"{root}: left out {_some(strays)}, for lying in no class folder", stacklevel=4)
        # Only these would shift labels against a split of the data that has such classes.
        if shifting := [top for top in empty if self.classes and top < self.classes[-1]]:
            warnings.warn(
                f"{root}: the folders {_some(shifting)} hold no {self._what}, so they are no classes and later "
                "labels are lower; give class_map to fix the labels",
                stacklevel=4,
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


def _list(root: str, suffixes: tuple[str, ...], options: Mapping[str, Any], what: str) -> dict[str, Any]:
    remote = is_url(root)
    if not remote and os.path.isfile(root):
        raise SourceError(f"{root} is a file; give the folder that holds the {what}")
    text, sizes, stamps = bytearray(), bytearray(), bytearray()
    counts: dict[str, int] = {}
    seekable = True
    with Progress(f"listing {redact(root)}", None) as progress:
        for folder in walk(root, options, lambda name: name.lower().endswith(suffixes)):
            top = folder.path.partition("/")[0]
            counts[top] = counts.get(top, 0) + len(folder.names)
            if folder.names:
                text += os.fsencode(folder.path + ("\0" + folder.path).join(folder.names) + "\0")
                sizes += folder.sizes.tobytes()
                stamps += folder.stamps.tobytes()
                seekable &= folder.seekable
                if not remote:  # a remote walk has ended before its first folder comes
                    progress.advance(len(folder.names))
    empty = [top for top, count in counts.items() if top and not count]
    counts = {top: count for top, count in counts.items() if count}
    if not counts:
        raise SourceError(f"{redact(root)} holds no {what} ({', '.join(suffixes)})")
    strays = []
    if "" in counts and 2 * counts[""] < sum(counts.values()):  # they come first
        *strays, text = text.split(b"\0", counts.pop(""))
        del sizes[: 8 * len(strays)], stamps[: 8 * len(strays)]
    contents = _digest(text, sizes)
    return {
        "text": np.frombuffer(text, np.uint8),
        "edges": np.concatenate([[0], *_ends(np.frombuffer(text, np.uint8))]),
        "sizes": np.frombuffer(sizes, np.int64),
        "stamps": np.frombuffer(stamps, np.int64),
        "tops": list(counts),
        "counts": list(counts.values()),
        "empty": empty,
        "strays": [os.fsdecode(bytes(name)) for name in strays],
        "seekable": seekable,
        "contents": contents,
        "key": _digest(contents.encode(), stamps),
    }


def _list_again(list_files: Callable[[], dict[str, Any]], root: str, contents: str) -> dict[str, Any]:
    table = list_files()
    if table["contents"] != contents:
        raise SourceError(f"the files in {redact(root)} have changed since it was opened; open it again")
    return table


def _ends(text: np.ndarray[Any, Any]) -> Iterator[Ids]:
    step = 1 << 20
    return (np.flatnonzero(text[at : at + step] == 0) + (at + 1) for at in range(0, len(text), step))


def _digest(*parts: bytes | bytearray) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
