"""Many small values in one cache entry that grows."""

import contextlib
import os
from collections.abc import Sequence

import numpy as np

from feedline._native import files as native
from feedline.plan._types import Keys
from feedline.storage._cache import entry_name
from feedline.storage._store import NoRoom, local_store

_SHARE_OF_CACHE = 0.5
_BYTES_A_RECORD = 48  # its header and its share of the tables


class BlobStore:
    """Bytes under 64-bit keys, for a machine's threads and processes together. Any value may be lost at any time."""

    def __init__(self, kind: str) -> None:
        self._name = entry_name(kind, ["packed", 2])  # these words are part of the stored format

    def is_empty(self) -> bool:
        return not os.path.exists(local_store().path(self._name))

    def get(self, keys: Keys) -> list[bytes | None]:
        try:
            fd = os.open(local_store().path(self._name), os.O_RDONLY)
        except OSError:
            return [None] * len(keys)
        try:
            with contextlib.suppress(OSError):
                os.utime(fd)
            return native.blobs_get(fd, np.ascontiguousarray(keys, np.uint64))
        finally:
            os.close(fd)

    def has_room(self, size: int = 1 << 20) -> bool:
        """Whether `put` would keep `size` more bytes, so that a caller need not make values in vain."""
        store = local_store()
        try:
            used = os.stat(store.path(self._name)).st_size
        except OSError:
            used = 0
        return used + size <= store.limit * _SHARE_OF_CACHE

    def put(self, keys: Keys, blobs: Sequence[bytes]) -> int:
        """Returns how many were kept: none once the disk, or this store's share of the cache, is full."""
        size = sum(map(len, blobs)) + len(blobs) * _BYTES_A_RECORD
        if not blobs or not self.has_room(size):
            return 0
        store = local_store()
        path = store.path(self._name)
        with contextlib.suppress(OSError, NoRoom):
            store.reserve(size)
            with store.editing(path) as fd:
                native.blobs_put(fd, np.ascontiguousarray(keys, np.uint64), blobs)
            return len(blobs)
        return 0
