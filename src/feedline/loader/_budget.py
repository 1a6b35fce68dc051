"""How many batches are in flight, and into how many slices each is cut, so that their memory stays within a budget."""

from collections import deque

from feedline.loader._footprint import Footprint
from feedline.workers._cpus import usable_cpus

BYTES = 1 << 30
_FEW_WORKERS = 4  # these start on whole batches, whose size is not known yet
_FIRST_SLICES = 16  # or one for each CPU: the first batch waits until every worker with a slice of it has started
_SHARES = 3  # batches that a worker of whole ones keeps buffers for; and slices in flight for each worker
_HELD = 2  # by the trainer: the batch that it takes, and the one before
_REMEMBERED = 16  # tasks, of which the largest counts


class MemoryBudget:
    """Small batches go whole, each to one worker. Of large ones a few are in flight, and all workers share their rows.

    A `prefetch` that the user has given stays the number in flight.
    """

    def __init__(self, workers: int, prefetch: int, *, given: bool) -> None:
        self.workers, self._prefetch, self._given = workers, prefetch, given
        self._share = BYTES // (_SHARES * workers)
        self._recent: deque[tuple[int, int, int]] = deque(maxlen=_REMEMBERED)
        self.keep = 2 * self._share  # bytes for each worker's own use, while the batches lie in the pool's memory
        self.most_yields = 1  # in one task
        self.large = False
        self.tasks, self.slices = prefetch, 1
        if workers > _FEW_WORKERS and not given:
            self.tasks, self.slices = 1, min(workers, max(usable_cpus(), _FIRST_SLICES))

    @property
    def limits(self) -> bool:
        """Whether it holds fewer batches in flight than there would be."""
        return self.large and self.tasks < self._prefetch

    def learn(self, footprint: Footprint, items: int) -> None:
        """Takes note of a yield. `items` is the bytes that a stream sent with it."""
        larger, smaller = max(footprint[:2]), min(footprint[:2])
        # Slices that are running need memory of their own. Samples and batch are both there only during collation.
        self._recent.append((items + larger + larger // _SHARES + smaller // 4, items + larger, footprint.batch))
        cost, size, batch = max(self._recent)
        self.most_yields = self._share // max(size, 1)
        self.large = size > self._share and not (self._given and self._prefetch >= self.workers)
        self.tasks, self.slices = self._prefetch, 1
        if self.large:
            if not self._given:
                self.tasks = min(self._prefetch, max(2, (BYTES - _HELD * batch) // cost))
            self.slices = -(-_SHARES * self.workers // max(self.tasks, 1))
