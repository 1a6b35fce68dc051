"""Lets the ranks of a job list a folder once between them.

No folder's times show a file that is rewritten in place, so a listing never serves a later job. It is offered only to
processes of the same script that were running when it began, and to each of them once.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feedline.sources._folder_table import to_entry
from feedline.storage import _cache
from feedline.storage._file import File
from feedline.storage._mounts import mount_of
from feedline.storage._urls import is_url
from feedline.storage._versions import this_host
from feedline.storage._walk import are_unchanged, folder_mark

TABLE_KIND = "listing1"

_OFFER_KIND = "listed1"
_OFFERED_SECONDS = 60
_IMPORTED = time.time()
_last_asked: dict[str, float] = {}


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
        self._key = (place, settings, sys.argv[:1])
        self._name = _cache.entry_name(_OFFER_KIND, self._key)

    def open(self) -> dict[str, Any]:
        """The table, with the time at which its listing `began`."""
        return self.list_after(max(_process_start(), _last_asked.get(self._name, 0)))

    def list_after(self, earliest: float) -> dict[str, Any]:
        try:
            return self._take_or_list(earliest)
        finally:
            _last_asked[self._name] = time.time()

    def _take_or_list(self, earliest: float) -> dict[str, Any]:
        own: dict[str, Any] = {}
        maker = [this_host(), os.getpid()]  # another of our threads may have begun before this one changed the folder
        asked, before = time.time(), _cache.lookup(_OFFER_KIND, self._key) or {}

        def make_offer() -> dict[str, Any]:
            own.update(self._list())
            _cache.arrays(TABLE_KIND, [own["key"]], lambda: to_entry(self._root, own))
            values = {name: value for name, value in own.items() if not isinstance(value, np.ndarray)}
            return values | {"ended": time.time(), "maker": maker}

        def accepts(offer: Mapping[str, Any]) -> bool:
            if offer["began"] <= earliest or offer["maker"] == maker:
                return False
            # Where a change to the folder would not show, only a listing that ended during this call will do.
            if offer["marks"] is None:
                return bool(offer["ended"] > asked and offer["began"] != before.get("began"))  # clocks may differ
            return time.time() - offer["ended"] < _OFFERED_SECONDS and are_unchanged(self._root, offer["marks"])

        offer = _cache.arrays(_OFFER_KIND, self._key, make_offer, accepts=accepts)
        if own:
            return own
        arrays = _cache.lookup(TABLE_KIND, [offer["key"]])
        return self._list() if arrays is None else arrays | offer

    def _list(self) -> dict[str, Any]:
        table = {"began": time.time()} | self._list_files()
        # A bucket that is mounted as a folder makes up its folders' times.
        return table | {"marks": None} if table["marks"] and mount_of(self._root).type.startswith("fuse") else table


def _process_start() -> float:
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open("/proc/self/stat", "rb") as file:
            ticks = int(file.read().rpartition(b")")[2].split()[19]) + 1  # since boot, rounded up
            return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
    return _IMPORTED
