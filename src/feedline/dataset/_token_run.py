"""Tokenised documents of a stream, and the pieces of them that make a packed row."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.dataset._origin import Origin, PackedOrigin


class Document(NamedTuple):
    length: int
    values: list[NDArray[Any]]  # for each field with a value for each token
    kept: tuple[Any, ...]


class RowPieces(NamedTuple):
    """A packed row before it is laid out."""

    values: list[list[NDArray[Any]]]  # runs of tokens, each with an array for each field
    counts: list[int]  # the tokens of each segment
    kept: list[tuple[Any, ...]]  # for each segment


class TokenRun:
    """Documents end to end. Document i has the tokens from `bounds[i]` to `bounds[i + 1]`."""

    def __init__(self, documents: Sequence[Document], origins: list[Origin]) -> None:
        self.bounds = [0, *itertools.accumulate(document.length for document in documents)]
        self.values = [np.concatenate(field) for field in zip(*(one.values for one in documents), strict=True)]
        self.kept, self.origins = [document.kept for document in documents], origins
        self.nbytes = sum(field.nbytes for field in self.values)

    def cut(self, start: int, stop: int, row: RowPieces, origin: PackedOrigin) -> None:
        """Adds these tokens to a row."""
        row.values.append([field[start:stop] for field in self.values])
        bounds, document = self.bounds, bisect.bisect_right(self.bounds, start) - 1
        while start < stop:
            first, end = bounds[document], min(bounds[document + 1], stop)
            row.counts.append(end - start)
            row.kept.append(self.kept[document])
            origin.pieces.append((self.origins[document], start - first, end - first))
            start, document = end, document + 1
