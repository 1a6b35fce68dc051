"""Estimates the memory that samples and batches take."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.dataset._columns import Columns

LARGE_ARRAY = 1 << 20  # bytes from which an array of a batch is worth a buffer that all workers can reach
_LOOKED_AT = 4  # entries of a long list, besides the first
_DEEPEST, _MOST_SEEN = 8, 1000
_OBJECT = 32  # bytes of a number, or of anything that does not tell its size
_TEXT, _NUMBERS = (bytes, str, bytearray), (int, float)


class Footprint(NamedTuple):
    """Of one yield, in bytes."""

    batch: int = 0
    inputs: int = 0  # of the samples, where the batch is not made in their memory
    arrays: tuple[int, ...] = ()  # the batch's large ones


def measure(batch: Any, inputs: int) -> Footprint:
    scale = _Scale(counts_files=True)
    return Footprint(scale.weigh(batch, 0), inputs, tuple(scale.arrays))


def weigh_rows(rows: Any) -> int:
    """The bytes of samples, as a stage gives them. A file that they map takes none."""
    scale = _Scale(counts_files=False)
    return scale.weigh_alike(rows, 0) if type(rows) is list and len(rows) > 1 else scale.weigh(rows, 0)


class _Scale:
    """Counts once what it meets twice, and judges a long list by a few entries."""

    def __init__(self, *, counts_files: bool) -> None:
        self._counts_files = counts_files
        self.arrays: list[int] = []
        self._seen: set[int] = set()

    def weigh(self, value: Any, depth: int) -> int:
        if isinstance(value, _TEXT):
            return len(value)
        if isinstance(value, _NUMBERS) or id(value) in self._seen or depth > _DEEPEST or len(self._seen) > _MOST_SEEN:
            return _OBJECT
        self._seen.add(id(value))
        if isinstance(value, np.memmap) and value.filename and not self._counts_files:
            return _OBJECT
        try:
            if not hasattr(type(value), "nbytes"):
                return self._weigh_parts(value, depth + 1)
            size = int(value.nbytes)
        except Exception:  # from the user's own classes
            return _OBJECT
        if size >= LARGE_ARRAY:
            self.arrays.append(size)
        return size

    def weigh_alike(self, values: Sequence[Any], depth: int) -> int:
        """The first entry is weighed only to leave out what all of them refer to."""
        self.weigh(values[0], depth)
        others = values[1 :: max(1, len(values) // _LOOKED_AT)]
        return sum([self.weigh(value, depth) for value in others]) * len(values) // len(others)

    def _weigh_parts(self, value: Any, depth: int) -> int:
        parts: Iterable[Any]
        if isinstance(value, dict):
            parts = itertools.islice(dict.values(value), _MOST_SEEN)
        elif isinstance(value, list | tuple):
            if len(value) > 2 * _LOOKED_AT and type(value) is list:
                return self.weigh_alike(value, depth)
            parts = value[:_MOST_SEEN]
        elif isinstance(value, Columns):
            parts = value._by_name.values()
        elif hasattr(type(value), "getbands"):  # a Pillow image
            return int(value.width * value.height * len(value.getbands()))
        elif dataclasses.is_dataclass(type(value)):
            parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
        else:
            parts = vars(value).values() if type(value).__dictoffset__ else ()
        return sum([self.weigh(part, depth) for part in parts])
