"""How many batches are in flight, and into how many slices each is cut, so that their memory stays within a budget."""

import math
from collections import deque

from feedline.loader._active_workers import ActiveWorkers
from feedline.loader._footprint import Footprint

BYTES = 1 << 30
_FEW_WORKERS = 4  # these start on whole batches, whose size is not known yet
_FIRST_SLICES = 16  # or one for each CPU: the first batch waits until every worker with a slice of it has started
_SHARES = 3  # batches that a worker of whole ones keeps buffers for; and slices in flight for each worker
_HELD = 2  # by the trainer: the batch that it takes, and the one before
_SLICE_SHARE = 48  # a slice makes about this part of the budget at most, since its worker needs as much again
_HEAP = 64 << 20  # what glibc may keep of the memory that one thread has freed
_GROWTH = 8  # the second batch may be this many times the size of the first; each one seen allows for less
_REMEMBERED = 16  # tasks, of which the largest counts
_FADING = 0.75  # from batch to batch, of what the heaviest slice copied


class MemoryBudget:
    """Small batches go whole, each to one worker. Of large ones a few are in flight, and all workers share their rows.

    A `prefetch` that the user has given stays the number in flight.
    """

    def __init__(self, workers: int, prefetch: int, *, given: bool, shares_first: bool) -> None:
        """Without `shares_first`, a batch is cut only once batches are known to be large."""
        self._shares_first = shares_first
        self.workers, self._prefetch, self._given = workers, prefetch, given
        self._share = BYTES // (_SHARES * workers)
        self._recent: deque[tuple[int, int, int]] = deque(maxlen=_REMEMBERED)
        self.active = ActiveWorkers(workers)  # those that get slices
        self.most_yields = 1  # in one task
        self.large = False
        self._size = 0
        self._is_first = workers > _FEW_WORKERS and not given
        self.tasks = self.fitting = 1 if self._is_first else prefetch  # in flight; and those that there is memory for

    @property
    def divides(self) -> bool:
        return self._is_first or self.large

    @property
    def slices(self) -> int:
        """Of each batch, where it `divides` them."""
        if self._is_first:
            return min(self.workers, max(self.active.cpus, _FIRST_SLICES)) if self._shares_first else 1
        return max(2, math.ceil(_SHARES * self.active.count / max(self.tasks, 1)), self._size * _SLICE_SHARE // BYTES)

    @property
    def slicers(self) -> int:
        """The workers among which a batch's slices go."""
        return self.slices if self._is_first else self.active.count

    @property
    def joining_threads(self) -> int | None:
        """Those among which joins go. Each may keep the memory of the arrays that `collate` or `map_batch` made."""
        return None if self._given else max(2, BYTES // 2 // _HEAP)

    @property
    def limits(self) -> bool:
        """Whether it holds fewer batches in flight than there would be."""
        return self.large and self.fitting < self._prefetch

    def keep(self, workers: int) -> int:
        """The bytes that each of so many workers may keep for itself, while the batches lie in the pool's memory."""
        if self._is_first:  # it lies in the workers' own, as its size is not known
            return 0
        return 2 * BYTES // (_SHARES * workers)

    def learn(self, footprint: Footprint, items: int) -> None:
        """Takes note of a yield. `items` is the bytes that a stream sent with it."""
        size = max(footprint.batch, footprint.inputs)
        # A batch needs most memory either while its slices run, or while it is made from samples that lie elsewhere.
        cost = max(size + size // _SHARES, footprint.batch + footprint.inputs)
        self._recent.append((items + cost, items + size, footprint.batch))
        cost, self._size, batch = max(self._recent)
        self.most_yields = self._share // max(self._size, 1)
        self.large = self._size > self._share and not (self._given and self._prefetch >= self.workers)
        seen = len(self._recent)
        if self._is_first:  # it was made with no memory laid out for it, and so may have cost more than later ones
            self._recent.clear()
        self._is_first, self.tasks, self.fitting = False, self._prefetch, self._prefetch
        if self._given:
            return
        if self.large:
            self.fitting = min(self._prefetch, max(2, (BYTES - _HELD * batch) // cost))
            self.tasks = min(self.fitting, self.active.count + max(2, self.active.count // 2))
        elif seen < _GROWTH:
            affordable = BYTES * seen // (_GROWTH * max(cost, 1))
            self.tasks = min(self._prefetch, max(affordable, _FEW_WORKERS + 2))


class CopyLimit:
    """Samples may refer to something large, such as a table or a memory map, which each slice must copy to hand it on.

    Such a batch gets few enough slices that their copies take at most twice what its samples should, or goes whole.
    """

    def __init__(self) -> None:
        self.size: int | None = None  # the most that a batch's samples should take
        self.heaviest = 0  # the most that a slice has lately had to copy

    def limit_slices(self, slices: int) -> int:
        return min(slices, 2 * self.size // self.heaviest) if self.size is not None and self.heaviest else slices

    def share(self, slices: int) -> int:
        """The bytes that each of so many slices may copy. It leaves a margin for rows of uneven size."""
        return BYTES // slices if self.size is None else max(4 * self.size // slices, BYTES // _SLICE_SHARE)

    def note_slice(self, copied: int) -> None:
        self.heaviest = max(copied, int(_FADING * self.heaviest))

    def note_batch(self, footprint: Footprint, *, was_cut: bool) -> None:
        # The samples of a batch that was cut hold the slices' copies, and so may the batch.
        size = max(footprint.arrays, default=0) if was_cut else max(footprint.batch, min(footprint.inputs, BYTES // 4))
        self.size = max(self.size or 0, size)
