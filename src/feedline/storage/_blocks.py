"""Spans of remote files, as cached pieces: aligned blocks or, if `exact`, just these spans."""

import numpy as np

from feedline.plan._ranges import join_ranges
from feedline.plan._types import Ids
from feedline.storage._file import File
from feedline.storage._refetching import count_wanted

# Ranks whose lanes meet inside a block both fetch it, so small files get small blocks.
_BLOCKS_A_FILE = 64
_MIN_BLOCK_BYTES = 1 << 17
_MAX_BLOCK_BYTES = 1 << 20
_MAX_BLOCKS_AT_ONCE = 128


def read(files: list[File], which: Ids, starts: Ids, stops: Ids, exact: bool) -> list[bytes]:
    from feedline.storage import _pieces

    count_wanted(files[0], int((stops - starts).sum()), len(which))
    if exact:
        spans = zip(which.tolist(), starts.tolist(), stops.tolist(), strict=True)
        return _pieces.load([_pieces.Piece(files[index], start, stop) for index, start, stop in spans])
    blocks, block_of, row_of = _cover(files, which, starts, stops)
    first = np.maximum(starts[row_of] - blocks[block_of, 1], 0)
    last = np.minimum(stops[row_of], blocks[block_of, 2]) - blocks[block_of, 1]
    parts: list[list[bytes]] = [[] for _ in range(len(which))]
    for at in range(0, len(blocks), _MAX_BLOCKS_AT_ONCE):
        pieces = [
            _pieces.Piece(files[i], start, stop) for i, start, stop in blocks[at : at + _MAX_BLOCKS_AT_ONCE].tolist()
        ]
        here = (block_of >= at) & (block_of < at + len(pieces))
        cuts = _pieces.cut(pieces, block_of[here] - at, first[here], last[here])
        for row, part in zip(row_of[here].tolist(), cuts, strict=True):
            parts[row].append(part)
    return [b"".join(row) for row in parts]


def prefetch(files: list[File], which: Ids, starts: Ids, stops: Ids, exact: bool) -> None:
    from feedline.storage import _pieces

    count_wanted(files[which[0]], int((stops - starts).sum()), len(which), ahead=True)
    if not exact:
        which, starts, stops = _cover(files, which, starts, stops)[0].T
    spans = zip(which.tolist(), starts.tolist(), stops.tolist(), strict=True)
    _pieces.prefetch([_pieces.Piece(files[index], start, stop) for index, start, stop in spans])


def _cover(files: list[File], which: Ids, starts: Ids, stops: Ids) -> tuple[Ids, Ids, Ids]:
    """The sorted blocks (file, start, stop) under some spans; and for each overlap, its block and its span."""
    sizes = np.array([file.size for file in files], np.int64)
    steps = np.clip(sizes // _BLOCKS_A_FILE, _MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES)
    step = steps[which]
    counts = np.where(stops > starts, (stops - 1) // step - starts // step + 1, 0)
    row_of = np.repeat(np.arange(len(which)), counts)
    numbers = join_ranges(starts // step, counts)
    codes, block_of = np.unique(which[row_of] << 32 | numbers, return_inverse=True)
    index = codes >> 32
    first = (codes & 0xFFFFFFFF) * steps[index]
    last = np.minimum(first + steps[index], sizes[index])
    return np.stack([index, first, last], axis=1), block_of, row_of
