"""Tokenised documents of a stream, and the spans of them that make a packed row."""

import bisect
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.dataset._origin import documents_in


class TokenRun(NamedTuple):
    """Documents end to end. Document i has the tokens from `bounds[i]` to `bounds[i + 1]`."""

    bounds: Sequence[int]  # compact, since a lane's rows are cut from it long after it has left the CPU's caches
    values: list[NDArray[np.uint8]]  # the bytes of each field that has a value for each token
    kept: list[list[Any]]  # for each kept field, each document's value

    def bytes_of(self, field: int, start: int, stop: int) -> memoryview:
        width = len(self.values[field]) // self.bounds[-1]
        return self.values[field].data[start * width : stop * width]


class PackedRow:
    """A packed row before it is laid out. A span is a run, a start and a stop; only those tokens are pickled."""

    __slots__ = ("spans",)

    def __init__(self, spans: list[tuple[TokenRun, int, int]]) -> None:
        self.spans = spans

    def count_tokens(self) -> list[int]:
        """Of each segment."""
        counts: list[int] = []
        for run, start, stop in self.spans:
            bounds = run.bounds
            inner = bounds[(first := bisect.bisect_right(bounds, start)) : bisect.bisect_left(bounds, stop, first)]
            counts += map(operator.sub, [*inner, stop], [start, *inner])
        return counts

    def list_kept(self, field: int) -> list[Any]:
        spans = self.spans
        return [run.kept[field][index] for run, start, stop in spans for index in documents_in(run.bounds, start, stop)]

    def __reduce__(self) -> tuple[Any, ...]:
        first, bounds = self.spans[0][0], [0, *itertools.accumulate(self.count_tokens())]
        values = [
            join_bytes([run.bytes_of(field, start, stop) for run, start, stop in self.spans])
            for field in range(len(first.values))
        ]
        run = TokenRun(bounds, values, list(map(self.list_kept, range(len(first.kept)))))
        return PackedRow, ([(run, 0, bounds[-1])],)


def join_bytes(buffers: Sequence[Any]) -> NDArray[np.uint8]:
    """NumPy would give up the GIL for each buffer that it copies, and then wait to get it back."""
    return np.frombuffer(bytearray().join(buffers), np.uint8)
