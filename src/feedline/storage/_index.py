"""Arrays that were worked out once, kept in the cache, and are mapped by each process that uses them."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feedline.storage import _cache
from feedline.storage._entry import StoredValues
from feedline.storage._file import File

Build = Callable[[], Mapping[str, Any]]

_LARGEST_COPY = 1 << 23  # bytes


class CachedIndex:
    """A handle on the cache entry that `build` makes, opened at first use.

    It pickles as its key: the other process maps the same entry, or builds it again if it is on another machine or the
    entry was evicted. With `copy_small`, for entries that are costly to build, a small one travels by value. So
    does one that the cache has refused, or a small one of remote files that it has evicted, since each worker would
    otherwise build it for itself.
    """

    def __init__(
        self, kind: str, key: _cache.Key, build: Build, *, shared: bool = True, copy_small: bool = False
    ) -> None:
        self._entry, self._copy_small = (kind, key, build, shared), copy_small
        self._values: dict[str, Any] | None = None

    def open(self, build: Build | None = None) -> dict[str, Any]:
        """The entry's values. A caller that already has them passes a `build` that returns them."""
        if self._values is None:
            kind, key, own, shared = self._entry
            self._values = _cache.arrays(kind, key, build or own, shared=shared)
        return self._values

    def open_if_built(self) -> bool:
        if self._values is None:
            kind, key, _, shared = self._entry
            self._values = _cache.lookup(kind, key, shared=shared)
        return self._values is not None

    def __getitem__(self, name: str) -> Any:
        return self.open()[name]

    @property
    def is_open(self) -> bool:
        return self._values is not None

    @property
    def nbytes(self) -> int:
        """Of the arrays that are open."""
        return sum(value.nbytes for value in (self._values or {}).values() if isinstance(value, np.ndarray))

    def is_only_copy(self) -> bool:
        """Whether it is open, and to close it would mean building it again."""
        values = self._values
        return values is not None and not (isinstance(values, StoredValues) and os.path.exists(values.path))

    def keep_in_memory(self) -> None:
        """Gives up the mapping, of which a process may have only so many."""
        self._values = {name: np.array(v) if isinstance(v, np.ndarray) else v for name, v in self.open().items()}

    def _travels_by_value(self) -> bool:
        if not isinstance(self._values, StoredValues):
            return self._values is not None
        return self.nbytes <= _LARGEST_COPY and (
            self._copy_small
            or (self.is_only_copy() and any(isinstance(part, File) and part.remote for part in self._entry[1]))
        )

    def __getstate__(self) -> dict[str, Any]:
        if self._travels_by_value():
            return {"_values": dict(self.open()), "_copy_small": True}  # its builder may not be picklable
        return vars(self) | {"_values": None}


class IndexArray:
    """One array of an index, for code that takes whatever `np.asarray` does."""

    def __init__(self, index: CachedIndex, name: str) -> None:
        self._index, self._name = index, name

    def __len__(self) -> int:
        return len(self._index[self._name])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return (np.array if copy else np.asarray)(self._index[self._name], dtype)
