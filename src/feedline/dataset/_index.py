"""Arrays that were worked out once, kept in the cache, and are mapped by each process that uses them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feedline.storage import _cache

_LARGEST_COPY = 1 << 23  # bytes


class Index:
    """A small index travels to workers by value. A large one travels by its key, and is built again if it is gone."""

    def __init__(self, kind: str, key: _cache.Key, build: Callable[[], Mapping[str, Any]]) -> None:
        self._entry = kind, key, build
        self._values: dict[str, Any] | None = _cache.arrays(kind, key, build)

    def __getitem__(self, name: str) -> Any:
        if self._values is None:
            self._values = _cache.arrays(*self._entry)
        return self._values[name]

    def __getstate__(self) -> dict[str, Any]:
        size = sum(value.nbytes for value in (self._values or {}).values() if isinstance(value, np.ndarray))
        if self._values is not None and size <= _LARGEST_COPY:
            return {"_values": self._values}
        return {"_entry": self._entry, "_values": None}


class IndexArray:
    """One array of an index, for code that takes whatever `np.asarray` does."""

    def __init__(self, index: Index, name: str) -> None:
        self._index, self._name = index, name

    def __len__(self) -> int:
        return len(self._index[self._name])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return (np.array if copy else np.asarray)(self._index[self._name], dtype)
