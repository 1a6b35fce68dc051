"""The table of an image or video folder, which one rank lists for all."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feedline.sources._folder_table import to_entry
from feedline.storage import _cache
from feedline.storage._file import File
from feedline.storage._mounts import mount_of
from feedline.storage._offers import take_or_offer
from feedline.storage._urls import is_url
from feedline.storage._walk import are_unchanged, folder_mark

TABLE_KIND = "listing1"


class SharedListing:
    """`list_files` gives the table of `list_folder`, which `settings` decide."""

    def __init__(
        self,
        root: str,
        options: Mapping[str, Any],
        settings: tuple[Any, ...],
        list_files: Callable[[], dict[str, Any]],
    ) -> None:
        self._root, self._list_files = root, list_files
        # The mark keeps machines that have a copy each under one path from waiting for each other.
        place = File(root, "", 0, 0, options).identity if is_url(root) else (root, folder_mark(root))
        self._key = (place, settings)

    def open(self) -> dict[str, Any]:
        """The table, with the time at which its listing `began`."""
        return self.list_after(None)

    def list_after(self, earliest: float | None) -> dict[str, Any]:
        own: dict[str, Any] = {}

        def make_offer() -> dict[str, Any]:
            own.update(self._list())
            _cache.arrays(TABLE_KIND, [own["key"]], lambda: to_entry(self._root, own))
            return {name: value for name, value in own.items() if not isinstance(value, np.ndarray)}

        are_current = functools.partial(are_unchanged, self._root)
        offer = take_or_offer(self._key, make_offer, after=earliest, are_current=are_current)
        if own:
            return own
        arrays = _cache.lookup(TABLE_KIND, [offer["key"]])
        return self._list() if arrays is None else arrays | offer

    def _list(self) -> dict[str, Any]:
        table = {"began": time.time()} | self._list_files()
        # A bucket that is mounted as a folder makes up its folders' times.
        return table | {"marks": None} if table["marks"] and mount_of(self._root).type.startswith("fuse") else table
