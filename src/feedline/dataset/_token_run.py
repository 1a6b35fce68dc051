"""Tokenised documents of a stream, and the spans of them that make a packed row."""

import array
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.dataset._origin import documents_in
from feedline.plan import _packing
from feedline.plan._types import Ids


class TokenRun(NamedTuple):
    """Documents end to end. Document i has the tokens from `bounds[i]` to `bounds[i + 1]`."""

    bounds: Sequence[int]  # a buffer of int64
    values: list[NDArray[np.uint8]]  # the bytes of each field that has a value for each token, perhaps narrowed
    widths: list[int]  # each one's bytes for a token in a batch
    kept: list[list[Any]]  # for each kept field, each document's value


RunSpan: TypeAlias = tuple[TokenRun, int, int]  # with a start and a stop


def narrow(values: NDArray[Any]) -> NDArray[Any]:
    """Ids take 2 or 4 bytes while they wait in a lane, so that its chunks can be larger in the same memory."""
    if values.dtype != np.int64 or values.ndim != 1:
        return values
    largest = int(values.view(np.uint64).max(initial=0))
    return values if largest >> 32 else values.astype(np.uint32 if largest >> 16 else np.uint16)


class PlacedSpans:
    """The spans of some rows, each with the place of its first token among all of theirs."""

    def __init__(self, rows: Sequence["PackedRow"], length: int) -> None:
        self._placed = []
        for place, row in zip(itertools.count(0, length), rows):
            for run, start, stop in row.spans:
                self._placed.append((run, start, stop, place))
                place += stop - start

    def find_segments(self) -> tuple[Ids, Ids]:
        """Each document's place, and its count of tokens."""
        return _packing.cut_spans([(run.bounds, start, stop, place) for run, start, stop, place in self._placed])

    def copy_field(self, field: int, out: NDArray[Any]) -> None:
        spans = [(run.values[field], run.bounds[-1], start, stop, place) for run, start, stop, place in self._placed]
        _packing.copy_spans(spans, self._placed[0][0].widths[field], out.reshape(-1).view(np.uint8))


class PackedRow:
    """A packed row before it is laid out. Only its own tokens are pickled."""

    __slots__ = ("spans",)

    def __init__(self, spans: list[RunSpan]) -> None:
        self.spans = spans

    def list_kept(self, field: int) -> list[Any]:
        spans = self.spans
        return [run.kept[field][index] for run, start, stop in spans for index in documents_in(run.bounds, start, stop)]

    def __reduce__(self) -> tuple[Any, ...]:
        first, placed = self.spans[0][0], PlacedSpans([self], 0)
        bounds = bounds_of(placed.find_segments()[1].tolist())
        values = [np.empty(bounds[-1] * width, np.uint8) for width in first.widths]
        for field, out in enumerate(values):
            placed.copy_field(field, out)
        kept = list(map(self.list_kept, range(len(first.kept))))
        return PackedRow, ([(TokenRun(bounds, values, first.widths, kept), 0, bounds[-1])],)


def bounds_of(lengths: Iterable[int]) -> Sequence[int]:
    return array.array("q", itertools.accumulate(lengths, initial=0))
