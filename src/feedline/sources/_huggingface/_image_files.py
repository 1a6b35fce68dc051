"""The image or sound files of a Hugging Face split, which may lie in a folder and in zip archives."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.plan._types import Ids
from feedline.sources._audio import AudioSource
from feedline.sources._class_map import canonical
from feedline.sources._folders import Listing
from feedline.sources._images import ImageSource
from feedline.storage._file import File
from feedline.storage._media import ListedUrl
from feedline.storage._paths import resolve
from feedline.storage._read import read_all
from feedline.storage._urls import is_junk


class _Unlabelled(Listing):
    """A split may take any of a folder's files, so its labels do not follow from the listing."""

    def _classify(self, tops: list[str], counts: list[int], label_of: dict[str, int] | None) -> tuple[None, None]:
        return None, None

    def _warn(self, strays: list[str], empty: list[str]) -> None:
        pass


class ImageFiles:
    """Numbers the images of several roots in turn. `groups` has the images below each root.

    A listing leaves out a few images beside class folders. Those are the `strays`, and come last. With `by_path`,
    a cell names its file and does not hold it.
    """

    def __init__(self, groups: Mapping[str, Sequence[str]], options: Mapping[str, Any], *, by_path: bool) -> None:
        self._by_path = by_path
        self._listings = [
            _Unlabelled(root, sorted({posixpath.splitext(path)[1] for path in paths}), None, options)
            for root, paths in groups.items()
        ]
        self._sources = [AudioSource(listing, {}) if by_path else ImageSource(listing) for listing in self._listings]
        self._starts = np.cumsum([0, *map(len, self._listings)])
        self.strays: list[File] = []
        listed = self.places()
        strays = [
            path
            for root, paths in groups.items()
            for path in paths
            if canonical(path) not in listed and not any(map(is_junk, path[len(root) + 1 :].split("/")))
        ]
        self.strays = resolve(strays, (), options) if strays else []

    @property
    def listed(self) -> int:
        return int(self._starts[-1])

    def places(self) -> dict[str, int]:
        """Each image's number, by its `canonical` path."""
        urls = [url for listing in self._listings for url in listing.urls(np.arange(len(listing)))]
        return {canonical(url): place for place, url in enumerate([*urls, *(file.url for file in self.strays)])}

    def _by_root(self, places: Ids) -> Iterator[tuple[int, Ids, Ids]]:
        """Each root's number, which of `places` are its own, and their numbers there. A negative place has none."""
        numbers = np.searchsorted(self._starts, places, side="right") - 1
        for number in set(numbers.tolist()) - {-1}:
            rows = np.flatnonzero(numbers == number)
            yield number, rows, places[rows] - self._starts[number]

    def files(self, places: Ids) -> list[File]:
        found: dict[int, File] = {}
        for number, rows, ids in self._by_root(places):
            own = self._listings[number].files(ids) if number < len(self._listings) else [self.strays[i] for i in ids]
            found |= dict(zip(rows.tolist(), own, strict=True))
        return [found[row] for row in sorted(found)]

    def read(self, places: Ids) -> list[dict[str, Any] | None]:
        if self._by_path:
            paths = (ListedUrl.of(file) if file.remote else file.url for file in self.files(places))
            return [{"bytes": None, "path": next(paths)} if place >= 0 else None for place in places.tolist()]
        cells: list[dict[str, Any] | None] = [None] * len(places)
        for number, rows, ids in self._by_root(places):
            if number < len(self._sources):
                read = self._sources[number].read(ids, None)._by_name
            else:
                read = {"image": [read_all(self.strays[i]) for i in ids], "path": [self.strays[i].name for i in ids]}
            for row, data, path in zip(rows.tolist(), read["image"], read["path"], strict=True):
                cells[row] = {"bytes": data, "path": path}
        return cells

    def is_remote(self) -> bool:
        return any(source._is_remote_() for source in self._sources)

    def read_ahead(self, places: Ids) -> None:
        for number, _, ids in self._by_root(places):
            if number < len(self._sources) and self._sources[number]._is_remote_():
                self._sources[number].read_ahead(ids)

    def version(self) -> list[Any] | None:
        versions = [source._version_() for source in self._sources]
        return None if None in versions else [*(part for own in versions for part in own or ()), *self.strays]
