"""Lanes: a shuffle that keeps each rank's reads within a few blocks, without knowing the ranks.

The blocks are permuted, that sequence is cut by sample count into a power of two of lanes, and each lane is shuffled
over `window` blocks at a time. Positions visit the lanes in bit-reversed turn, so that any run of them spreads evenly.
A global batch is sorted by lane before it is sliced, so a rank meets the same lanes at every step.
"""

import functools

import numpy as np

from feedline.plan._keys import fold, fold_each
from feedline.plan._permutation import permute, permute_each
from feedline.plan._types import Ids

MOST_LANES = 2**20
LARGE_DATA = 2**30  # bytes; anything smaller gets a full permutation
_WORKING_SET = 8 * 2**30  # bytes of open blocks that the default window aims at


def floor_power_of_two(value: int) -> int:
    return 1 << max(value, 1).bit_length() - 1


def default_lanes(blocks: int) -> int:
    """At least four blocks a lane, since a block that a lane's edge cuts is read twice."""
    return min(64, floor_power_of_two(blocks // 4))


def default_window(lanes: int, blocks: int, nbytes: int) -> int:
    return min(8, max(1, _WORKING_SET * blocks // (lanes * max(nbytes, 1))))


@functools.lru_cache(maxsize=16)
def bit_reversal(lanes: int) -> Ids:
    table = np.zeros(1, np.int64)
    while len(table) < lanes:
        table = np.concatenate([2 * table, 2 * table + 1])
    return table


def lane_of(positions: Ids, lanes: int) -> Ids:
    return bit_reversal(lanes)[positions % lanes]


class LanePass:
    """One pass's order. It holds two numbers for each block and none for each sample."""

    def __init__(self, block_sizes: Ids, lanes: int, window: int, key: int) -> None:
        blocks, total = len(block_sizes), int(block_sizes.sum())
        order = permute(np.arange(blocks), blocks, fold(key, "blocks"))
        self._lanes, self._window, self._key = lanes, min(window, blocks), fold(key, "windows")
        self._first_id = (np.cumsum(block_sizes) - block_sizes)[order]
        # Offsets count samples along the permuted sequence of blocks.
        self._block_offset = np.concatenate([[0], np.cumsum(block_sizes[order])])
        lane_sizes = total // lanes + (bit_reversal(lanes) < total % lanes)
        self._lane_offset = np.concatenate([[0], np.cumsum(lane_sizes)])
        self._first_block = self._block_at(self._lane_offset[:-1])

    def _block_at(self, offsets: Ids) -> Ids:
        return np.searchsorted(self._block_offset, offsets, side="right") - 1

    def ids(self, positions: Ids) -> Ids:
        lane = lane_of(positions, self._lanes)
        offset = self._lane_offset[lane] + positions // self._lanes
        block = self._block_at(offset)
        first = block - (block - self._first_block[lane]) % self._window
        past = np.minimum(first + self._window, len(self._first_id))
        low = np.maximum(self._block_offset[first], self._lane_offset[lane])
        high = np.minimum(self._block_offset[past], self._lane_offset[lane + 1])
        offset = low + permute_each(offset - low, high - low, fold_each(self._key, low))
        block = self._block_at(offset)
        ids: Ids = self._first_id[block] + offset - self._block_offset[block]
        return ids
