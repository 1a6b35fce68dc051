"""How many batches are in flight, and into how many slices each is cut, so that their memory stays within a budget."""

from collections import deque

from feedline.loader._footprint import Footprint
from feedline.workers._cpus import usable_cpus

BYTES = 1 << 30
_FEW_WORKERS = 4  # these start on whole batches, whose size is not known yet
_FIRST_SLICES = 16  # or one for each CPU: the first batch waits until every worker with a slice of it has started
_SHARES = 3  # batches that a worker of whole ones keeps buffers for; and slices in flight for each worker
_HELD = 2  # by the trainer: the batch that it takes, and the one before
_WAITS = 0.25  # slices that wait for less than this share of their CPU time count as only computing
_REMEMBERED = 16  # tasks, of which the largest counts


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
        self._cpus = usable_cpus()
        self.active = workers  # those that get slices
        self.most_yields = 1  # in one task
        self.large = False
        self._is_first = workers > _FEW_WORKERS and not given
        self.tasks = 1 if self._is_first else prefetch

    @property
    def divides(self) -> bool:
        return self._is_first or self.large

    @property
    def slices(self) -> int:
        """Of each batch, where it `divides` them."""
        if self._is_first:
            return min(self.workers, max(self._cpus, _FIRST_SLICES)) if self._shares_first else 1
        return max(2, -(-_SHARES * self.active // max(self.tasks, 1)))

    @property
    def limits(self) -> bool:
        """Whether it holds fewer batches in flight than there would be."""
        return self.large and self.tasks < self._prefetch

    def keep(self, workers: int) -> int:
        """The bytes that each of so many workers may keep for itself, while the batches lie in the pool's memory."""
        return 2 * BYTES // (_SHARES * workers)

    def note_waiting(self, waited: float, computed: float) -> None:
        """Takes the seconds of one batch's slices. If they only compute, workers far beyond the CPUs just slow them."""
        self.active = self.workers if waited > _WAITS * computed else min(self.workers, 2 * self._cpus)

    def learn(self, footprint: Footprint, items: int) -> None:
        """Takes note of a yield. `items` is the bytes that a stream sent with it."""
        larger, smaller = max(footprint[:2]), min(footprint[:2])
        # Slices that are running need memory of their own. Samples and batch are both there only during collation.
        self._recent.append((items + larger + larger // _SHARES + smaller // 4, items + larger, footprint.batch))
        cost, size, batch = max(self._recent)
        self.most_yields = self._share // max(size, 1)
        self.large = size > self._share and not (self._given and self._prefetch >= self.workers)
        self._is_first, self.tasks = False, self._prefetch
        if self.large and not self._given:
            self.tasks = min(self._prefetch, max(2, (BYTES - _HELD * batch) // cost))
