"""Foresees from the last few batches what memory the slices of the next will need."""

import collections
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.loader._slices import NO_ROOM, BlockKey, Slice, SliceResult
from feedline.workers._buffers import SMALL, PoolBuffers

MOST_BLOCKS = 8  # of one batch
_REMEMBERED = 16  # batches
_USUAL = 0.75  # the share of a batch's slices, or of the batches, that must agree on a block


class _Needs(NamedTuple):
    """Of one batch."""

    keys: frozenset[BlockKey]
    rows: int
    nbytes: int  # if all its slices were like the one with the heaviest rows


def _usual(choices: list[frozenset[BlockKey]]) -> frozenset[BlockKey]:
    keys, count = collections.Counter(choices).most_common(1)[0]
    return keys if count >= _USUAL * len(choices) else frozenset()


class SliceMemory:
    """A large field gets a block while its rows keep their shape from batch to batch. All else goes in the rooms.

    Those are sized by whole batches, whose bytes vary less than their rows do when they are cut by area or duration.
    """

    def __init__(self) -> None:
        self._recent: tuple[_Needs, ...] = ()  # never changed in place, since `note` runs on other threads
        self._lasting = frozenset([0])

    def note(self, results: list[SliceResult]) -> None:
        keys, rows = _usual([result.keys for result in results]), sum(result.trace.rows for result in results)
        heaviest = max(result.nbytes / result.trace.rows for result in results if result.keys >= keys)
        self._recent = (*self._recent, _Needs(keys, rows, math.ceil(heaviest * rows)))[-_REMEMBERED:]
        self._lasting = frozenset(key.ordinal for key in keys or results[0].keys)

    def furnish(
        self, slices: list[Slice], memory: PoolBuffers[Any], guess: int
    ) -> tuple[list[Slice], list[NDArray[Any]], NDArray[np.uint8]]:
        """The slices with memory to write to, the blocks among that, and the rest as one array.

        `guess` is the bytes of the samples, for the time until some slices have been seen.
        """
        total, usual = slices[0].total, _usual([needs.keys for needs in self._recent] or [frozenset()])
        keys = sorted(usual, key=lambda key: key.ordinal)[:MOST_BLOCKS]
        blocks = {key: memory.empty((total, *key.shape), key.dtype) for key in keys}
        in_blocks = sum(block[0].nbytes for block in blocks.values())
        # Until the blocks have proved right, the rooms can take those fields too. Pages that stay unused cost nothing.
        is_sure = len(self._recent) > 1 and all(needs.keys >= usual for needs in self._recent)
        rest = max((needs.nbytes - is_sure * in_blocks * needs.rows for needs in self._recent), default=guess)
        # Anything under `SMALL` would reach a process as a copy.
        sizes = [math.ceil(rest * 17 / 16 * len(one.task.rows.ids) / total / SMALL) * SMALL for one in slices]
        whole, rooms = NO_ROOM, [NO_ROOM] * len(slices)
        if max(sizes) > SMALL:
            whole = memory.empty((sum(sizes),), np.uint8)
            rooms = np.split(whole, list(itertools.accumulate(sizes[:-1])))
        furnished = [
            one._replace(blocks=blocks, lasting=self._lasting, room=room)
            for one, room in zip(slices, rooms, strict=True)
        ]
        return furnished, list(blocks.values()), whole
