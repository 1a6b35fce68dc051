"""Lays documents out in rows of a fixed length, from their lengths alone.

A plan is a table of pieces, `(document, start, document's length)`, and the first piece of each row. A piece runs to
the end of its document or of its row, whichever comes first. Empty documents have no piece.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline._native import pack as native
from feedline.plan._ranges import join_ranges
from feedline.plan._types import Ids

# Best-fit mixes only the documents of one window, which keeps reads local. A window wastes about half a row.
WINDOW_ROWS = 1024
WINDOW_DOCUMENTS = 1 << 20
_SCAN = 1 << 16


class PlanChunk(NamedTuple):
    """A stretch of a plan. `firsts` counts from the stretch's own first piece."""

    pieces: Ids
    firsts: Ids


class Spans(NamedTuple):
    """The pieces of some rows, in order. `rows` counts from 0 in the order that the rows were asked for."""

    rows: Ids
    documents: Ids
    starts: Ids
    counts: Ids
    lengths: Ids  # of the whole documents
    places: Ids  # where the pieces go, in the rows laid end to end


def concat_plan(lengths: Ids, length: int, *, truncate: bool) -> Iterator[PlanChunk]:
    """Documents end to end, cut every `length` tokens."""
    used = 0
    for first in range(0, len(lengths), _SCAN):
        whole = np.asarray(lengths[first : first + _SCAN], np.int64)
        kept = np.minimum(whole, length) if truncate else whole
        begins = used + np.cumsum(kept) - kept
        cuts = np.where(kept > 0, (begins + kept - 1) // length - begins // length + 1, 0)
        ends = np.cumsum(cuts)
        for piece in range(0, int(ends[-1]), _SCAN):  # a few documents may be whole files, with millions of pieces
            numbers = np.arange(piece, min(piece + _SCAN, ends[-1]))
            documents = np.searchsorted(ends, numbers, side="right")
            begin, nth = begins[documents], numbers - ends[documents] + cuts[documents]
            places = np.maximum(begin, (begin // length + nth) * length)
            pieces = np.column_stack([first + documents, places - begin, whole[documents]])
            yield PlanChunk(pieces, np.flatnonzero(places % length == 0))
        used += int(kept.sum())


def best_fit_plan(lengths: Ids, length: int, *, truncate: bool) -> Iterator[PlanChunk]:
    """Best-fit decreasing in each window. An overlong document gives full rows, and a rest like any other item."""
    for first, stop in _windows(lengths, length, truncate):
        whole = np.asarray(lengths[first:stop], np.int64)
        kept = np.minimum(whole, length) if truncate else whole
        cuts = -(-kept // length)
        documents = np.repeat(np.arange(len(whole)), cuts)
        starts = join_ranges(0, cuts) * length
        rows = np.empty(len(documents), np.int64)
        native.best_fit(np.minimum(kept[documents] - starts, length), length, rows)
        pieces = np.column_stack([first + documents, starts, whole[documents]])
        sizes = np.bincount(rows)
        yield PlanChunk(pieces[np.argsort(rows, kind="stable")], np.cumsum(sizes) - sizes)


def _windows(lengths: Ids, length: int, truncate: bool) -> Iterator[tuple[int, int]]:
    """Runs of documents that just reach `WINDOW_ROWS` rows' worth of tokens."""
    first = 0
    while first < len(lengths):
        stop, missing = first, WINDOW_ROWS * length
        limit = min(first + WINDOW_DOCUMENTS, len(lengths))
        while missing > 0 and stop < limit:
            run = lengths[stop : min(stop + 4096, limit)]
            sums = np.cumsum(np.minimum(run, length) if truncate else run, dtype=np.int64)
            taken = min(int(np.searchsorted(sums, missing)) + 1, len(run))
            stop, missing = stop + taken, missing - int(sums[taken - 1])
        yield first, stop
        first = stop


def spans(pieces: Ids, firsts: Ids, rows: Ids, length: int, *, truncate: bool) -> Spans:
    """Looks `rows` up in a whole plan, whose `firsts` ends with the number of pieces."""
    sizes = firsts[rows + 1] - firsts[rows]
    documents, starts, lengths = pieces[join_ranges(firsts[rows], sizes)].T.copy()
    rests = (np.minimum(lengths, length) if truncate else lengths) - starts
    before = np.cumsum(rests) - rests
    offsets = before - np.repeat(before[np.cumsum(sizes) - sizes], sizes)
    owners = np.repeat(np.arange(len(rows)), sizes)
    return Spans(owners, documents, starts, np.minimum(rests, length - offsets), lengths, owners * length + offsets)


def place_tokens(tokens: Ids, places: Ids, counts: Ids, out: Ids) -> None:
    """Copies pieces that lie end to end in `tokens` to their places."""
    native.place_tokens(tokens, places, counts, out)


def cut_spans(spans: list[tuple[Sequence[int], int, int, int]]) -> tuple[Ids, Ids]:
    """The place and count of each piece. A span is the bounds of some documents, a start, a stop and a place."""
    places, counts = np.frombuffer(native.cut_spans(spans), np.int64).reshape(2, -1)
    return places, counts


def copy_spans(spans: list[tuple[NDArray[np.uint8], int, int, int, int]], width: int, out: NDArray[np.uint8]) -> None:
    """A span is the bytes of some tokens, their count, a start, a stop and a place. A token has `width` bytes in `out`.

    Where it has fewer in the span, it is an unsigned number that becomes an int64.
    """
    native.copy_spans(spans, width, out)


def number_tokens(rows: Ids, places: Ids, counts: Ids, positions: Ids, segment_ids: Ids) -> None:
    """Numbers the tokens of each piece from 0, and the pieces of each row from 1. Padding is a piece numbered 0."""
    segments = join_ranges(1, np.bincount(rows))
    native.number_tokens(places, counts, segments, positions, segment_ids)


def row_blocks(pieces: Ids, firsts: Ids, document_blocks: Ids, *, best_fit: bool) -> Ids:
    """The sizes of runs of rows that are cheap to read together, given the same for documents.

    Rows are in the order of their first documents, so a block starts at the first row that starts in it. Best-fit
    rows reach across their window, so their blocks are joined to about a window each.
    """
    count = len(firsts) - 1
    wanted = np.cumsum(document_blocks)[:-1]
    low, high = np.zeros(len(wanted), np.int64), np.full(len(wanted), count)
    while (unsettled := low < high).any():
        middle = (low + high) // 2
        below = pieces[firsts[np.minimum(middle, count - 1)], 0] < wanted
        low, high = np.where(unsettled & below, middle + 1, low), np.where(below, high, middle)
    if best_fit:
        low = low[np.diff(low // WINDOW_ROWS, prepend=0) > 0]
    return np.diff(np.unique(np.concatenate([[0], low, [count]])))
