"""Keeps `prefetch_factor` batches under way on each worker, and hands them over in torch's order."""

import os
from collections import deque
from typing import Any

from feedline.torch._fetch import FetchResult
from feedline.torch._iterator import Batches
from feedline.torch._progress import SamplerBatch
from feedline.torch._worker import StartPass
from feedline.torch._worker_group import Assignment, WorkerGroup
from feedline.workers._tasks import check_owner


class _WorkerBatches(Batches):
    _group: WorkerGroup | None = None

    def _start_workers(self, loader: Any, skips: list[int], *, resumed: bool) -> WorkerGroup:
        """Starts the workers unless they have persisted, and opens the pass on each."""
        if loader.prefetch_factor <= 0:
            # The kind of error that torch raises.
            raise AssertionError(f"prefetch_factor={loader.prefetch_factor} loads nothing; use at least 1")
        # A resumed pass needs workers with its own seed.
        if resumed or (self._group is not None and not (self._group.sound and self._group.pid == os.getpid())):
            self._shutdown_workers()
        if self._group is None:
            pinning = {"pin": self._pin_memory, "pin_device": self._pin_memory_device}
            self._group = WorkerGroup(loader, self._spec, self._base_seed, **pinning)
        self._in_order = getattr(loader, "in_order", True)
        self._assignments: deque[Assignment] = deque()
        self._openings = [
            self._group.submit(worker, StartPass(self._shared_seed, skip)) for worker, skip in enumerate(skips)
        ]
        return self._group

    def __next__(self) -> Any:
        if self._group is not None:
            check_owner(self._group.pid)
        return super().__next__()

    def _fill(self) -> tuple[int, int]:
        return sum([assignment.future.done() for assignment in self._assignments]), len(self._assignments)

    def _end(self) -> None:
        if self._group is not None and not self._persistent_workers:
            try:
                for opening in self._openings:  # a worker that had no batch may still be in `worker_init_fn`
                    self._group.wait([opening])
            finally:
                self._shutdown_workers()

    def _shutdown_workers(self) -> None:
        """Trainers call this on torch's iterator, by this name."""
        if self._group is not None:
            self._group.close()
            self._group = None

    def _running_group(self) -> WorkerGroup:
        if self._group is None:
            raise RuntimeError("this iterator's workers have been shut down; start a new loop over the DataLoader")
        return self._group


class IndexBatches(_WorkerBatches):
    """Deals a sampler's batches to the workers in turn."""

    def _begin(self, loader: Any, *, resumed: bool) -> None:
        self._start_workers(loader, [0] * self._num_workers, resumed=resumed)
        self._draws: deque[SamplerBatch] = deque()
        for slot in range(loader.prefetch_factor * self._num_workers):
            self._submit(slot % self._num_workers)

    def _submit(self, worker: int) -> None:
        if (draw := self._draw()) is not None:
            # A copy, since a sampler may fill one list again and again.
            self._assignments.append(
                self._running_group().submit(worker, list(draw[1]) if type(draw[1]) is list else draw[1])
            )
            self._draws.append(draw)

    def _receive(self) -> FetchResult | None:
        assignments = self._assignments
        if not assignments:
            self._end()
            return None
        group = self._running_group()
        index = group.wait([assignments[0]] if self._in_order else assignments, assignments)
        self._submit(assignments[index].worker)
        self._owed = self._draws[index]
        del self._draws[index]
        loaded: FetchResult = group.result(_pop(assignments, index))
        return loaded


class StreamBatches(_WorkerBatches):
    """Takes a batch from each worker's copy of an `IterableDataset` in turn."""

    def _begin(self, loader: Any, *, resumed: bool) -> None:
        taken = self._stream.batches
        group = self._start_workers(loader, taken, resumed=resumed)
        # Whoever has given the fewest batches is next in turn.
        turns = sorted(range(self._num_workers), key=taken.__getitem__)
        self._assignments.extend(group.submit(worker, None) for _ in range(loader.prefetch_factor) for worker in turns)

    def _stream_goes_on(self) -> bool:
        group = self._running_group()
        for opening in self._openings:
            # No timeout here: the replay takes as long as the saved part did.
            self._check_replay(opening.worker, group.result(opening))
        for assignment in list(self._assignments)[: self._num_workers]:
            group.wait([assignment], self._assignments)
            if assignment.future.exception() is not None or assignment.future.result() is not None:
                return True
        self._end()
        return False

    def _receive(self) -> FetchResult | None:
        while assignments := self._assignments:
            group = self._running_group()
            index = group.wait([assignments[0]] if self._in_order else assignments, assignments)
            # Two of a worker's batches may finish between two looks, and the earlier must go first.
            worker = assignments[index].worker
            index = next(at for at, assignment in enumerate(assignments) if assignment.worker == worker)
            assignments.append(group.submit(worker, None))
            self._owed = worker
            loaded: FetchResult | None = group.result(_pop(assignments, index))
            if loaded is not None:
                if loaded.digest is not None:
                    self._stream.digests[worker] = loaded.digest
                return loaded
            self._owed = None
            self._assignments = deque(assignment for assignment in assignments if assignment.worker != worker)
        self._end()
        return None


def _pop(assignments: deque[Assignment], index: int) -> Assignment:
    assignment = assignments[index]
    del assignments[index]
    return assignment
