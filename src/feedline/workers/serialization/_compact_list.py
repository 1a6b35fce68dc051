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
import types
from collections import UserList
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SHORTEST = 50_000
_SMALL_DICT = 100
_CHUNK = 10_000
_ATOMS = {str, bytes, int, float, bool, type(None)}
_PATHS = {pathlib.PosixPath, pathlib.PurePosixPath}


class EncodedList:
    """Pickles as the `CompactList` of some items."""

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
        return CompactList, self._arguments


class ListCompactor:
    """Chooses the lists to compact while a job is pickled.

    They must be held by Python code, which takes any sequence. A list in the pickled state of a compiled type, such as
    an array of objects, has to stay a real one.
    """

    def __init__(self) -> None:
        self._candidates: dict[int, list[Any]] = {}
        self._encoded_lists: dict[int, EncodedList | None] = {}

    def look_in(self, holder: object) -> None:
        """Notes the long lists among an object's attributes or a function's variables, and in small dicts of theirs."""
        for value in _held(holder):
            for found in value.values() if type(value) is dict and len(value) <= _SMALL_DICT else (value,):
                if type(found) is list and len(found) >= _SHORTEST:
                    self._candidates[id(found)] = found

    def encode(self, items: list[Any]) -> EncodedList | None:
        """Only immutable items are encoded, since only then can nobody tell a fresh copy from the original."""
        if id(items) in self._candidates and id(items) not in self._encoded_lists:
            kinds = set(map(type, items))
            if kinds == {tuple}:
                kinds = set(map(type, itertools.chain.from_iterable(items)))
            self._encoded_lists[id(items)] = EncodedList(items, kinds <= _ATOMS) if kinds <= _ATOMS | _PATHS else None
        return self._encoded_lists.get(id(items))


def _held(holder: Any) -> Iterable[object]:
    try:
        if type(holder) is types.FunctionType:
            return [holder.__globals__.get(name) for name in holder.__code__.co_names]
        if type(holder) is types.CellType:
            return [holder.cell_contents]
        return list(object.__getattribute__(holder, "__dict__").values())
    except (AttributeError, ValueError):
        return ()


class CompactList(UserList[Any]):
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

    def _reduce_compact(self) -> tuple[Any, ...]:
        """For a process that passes its job on."""
        if self._indices is None:
            return list, (self.data,)
        return CompactList, (np.asarray(self._encoded), np.asarray(self._bounds), self._loads is marshal.loads)

    def _item(self, index: int) -> Any:
        return self._loads(self._encoded[self._bounds[index] : self._bounds[index + 1]])
