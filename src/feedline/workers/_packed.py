"""Long lists of small values, stored so that forked workers can read them without each ending up with a copy.

Reading a Python object writes to its reference count, which makes the kernel copy the page for that worker. Over an
epoch, every worker would copy a whole list of paths. Two flat arrays have no counts to write.
"""

import functools
import itertools
import marshal
import operator
import pathlib
import pickle
from collections import UserList
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

SHORTEST = 50_000
_CHUNK = 10_000
_ATOMS = {str, bytes, int, float, bool, type(None)}
_PATHS = {pathlib.PosixPath, pathlib.PurePosixPath}


class Packing:
    """Pickles as the `PackedList` of some items."""

    def __init__(self, items: list[Any], plain: bool) -> None:
        dumps = marshal.dumps if plain else pickle.dumps
        data = bytearray()
        bounds = np.zeros(len(items) + 1, np.int64)
        for start in range(0, len(items), _CHUNK):
            encoded = list(map(dumps, items[start : start + _CHUNK]))
            bounds[start + 1 : start + 1 + len(encoded)] = list(map(len, encoded))
            data += b"".join(encoded)
        self._arguments = (np.frombuffer(data, np.uint8), np.cumsum(bounds), plain)

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedList, self._arguments


def packing(items: list[Any]) -> Packing | None:
    """`None` unless the items are immutable, since only then can nobody tell a fresh copy from the original."""
    kinds = set(map(type, items))
    if kinds == {tuple}:
        kinds = set(map(type, itertools.chain.from_iterable(items)))
    return Packing(items, kinds <= _ATOMS) if kinds <= _ATOMS | _PATHS else None


class PackedList(UserList[Any]):
    """Reads like a list. Any use but indexing and iteration first turns its contents into a real list, in `data`."""

    def __init__(self, encoded: NDArray[np.uint8], bounds: NDArray[np.int64], plain: bool) -> None:
        self._encoded = encoded.data
        self._bounds = bounds.data
        self._loads = marshal.loads if plain else pickle.loads
        self._indices: range | None = range(len(bounds) - 1)

    @functools.cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        items = list(self)
        self._indices = None
        return items

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Satisfies `isinstance(x, list)`, and makes `UserList` build real lists for sums and copies."""
        return list

    def __len__(self) -> int:
        return len(self.data if self._indices is None else self._indices)

    def __getitem__(self, index: Any) -> Any:
        if self._indices is None:
            return self.data[index]
        if isinstance(index, slice):
            return list(map(self._item, self._indices[index]))
        try:
            return self._item(self._indices[operator.index(index)])
        except IndexError:
            raise IndexError("list index out of range") from None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.data) if self._indices is None else map(self._item, self._indices)

    def __copy__(self) -> Any:
        return list(self)

    copy = __copy__

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)

    def _item(self, index: int) -> Any:
        return self._loads(self._encoded[self._bounds[index] : self._bounds[index + 1]])
