"""Keeps the entries of the JPEG seek index in the cache.

An entry is filed under a key made from the JPEG's bytes, so it serves that file from any source. The native code
checks it against all of those bytes before each use, so nothing here needs to be trusted.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline._native import image as native
from feedline.storage._blobs import BlobStore

_STORE = BlobStore("seek1")


class Entries:
    """What the cache has for some files, with `None` where it has nothing."""

    def __init__(self, files: list[Any]) -> None:
        self._keys = np.array(native.entry_keys(files), np.uint64)
        self.found = _STORE.get(self._keys)

    def add(self, entries: dict[int, bytes]) -> list[bytes]:
        """Stores new entries, given by row, and returns those that were kept."""
        # A batch may hold a file twice.
        by_key = {self._keys[row]: entry for row, entry in entries.items()}
        blobs = list(by_key.values())
        return blobs[: _STORE.put(np.array(list(by_key), np.uint64), blobs)]


def has_room() -> bool:
    return _STORE.has_room()


class BuildCounts(NamedTuple):
    added: int
    present: int
    skipped: int  # not a baseline JPEG, damaged or tiny; or the cache is full
    bytes: int  # of the added entries


def build_entries(files: Sequence[bytes]) -> BuildCounts:
    """Gives each file that can have an entry a sound one. It releases the GIL and is thread-safe."""
    files = list(files)
    entries = Entries(files)
    present, new = native.build_entries(files, entries.found)
    kept = entries.add(new)
    added = len(new) if kept else 0
    return BuildCounts(added, present, len(files) - added - present, sum(map(len, kept)))
