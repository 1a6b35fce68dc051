"""Keeps `prefetch_factor` batches under way on each worker, and hands them over in torch's order."""

import os
import warnings
from collections import Counter, deque
from typing import Any

from feedline.torch._dataset_state import ReaderState
from feedline.torch._fetch import FetchResult
from feedline.torch._iterator import Batches
from feedline.torch._progress import SamplerBatch
from feedline.torch._values import has_state
from feedline.torch._worker import LOST, StartPass
from feedline.torch._worker_group import Assignment, WorkerGroup, WorkerRuntimeError
from feedline.torch._worker_states import WorkerStates
from feedline.workers._context import NO_SAMPLE
from feedline.workers._tasks import check_owner

_MOST_DEATHS = 3


class _WorkerBatches(Batches):
    _group: WorkerGroup | None = None
    _states: WorkerStates | None = None

    def _start_workers(self, loader: Any, skips: list[int], *, resumed: bool) -> WorkerGroup:
        """Starts the workers unless they have persisted, and opens the pass on each."""
        if loader.prefetch_factor <= 0:
            # The kind of error that torch raises.
            raise AssertionError(f"prefetch_factor={loader.prefetch_factor} loads nothing; use at least 1")
        # A resumed pass needs workers with its own seed, and a loaded state needs datasets that have not run.
        if (
            resumed
            or self._saved
            or (self._group is not None and not (self._group.sound and self._group.pid == os.getpid()))
        ):
            self._shutdown_workers()
        known = self._saved or (self._states.all() if self._states and self._persistent_workers else [])
        saved = self._saved or [None] * len(skips)
        if self._group is None:
            if not (resumed or self._saved) and any(known):
                saved = self._salvage(known)
            pinning = {"pin": self._pin_memory, "pin_device": self._pin_memory_device}
            self._group = WorkerGroup(loader, self._spec, self._base_seed, **pinning)
        self._in_order = getattr(loader, "in_order", True)
        self._assignments: deque[Assignment] = deque()
        self._openings = [
            self._group.submit(worker, StartPass(self._shared_seed, skip, saved[worker]))
            for worker, skip in enumerate(skips)
        ]
        if self._spec.snapshot_every and (self._spec.stream or has_state(self._spec.dataset)):
            known = saved if self._spec.stream else known or saved
            self._states = WorkerStates(known, self._openings, loader.timeout or None)
            self._progress.reader_states = self._states.all
        return self._group

    def _salvage(self, states: list[ReaderState | None]) -> list[ReaderState | None]:
        """What new workers take over from persistent ones that were lost or shut down."""
        if not self._spec.stream:
            return states
        if all(state and state.stage == "end" for state in states):
            return [state and state.for_next_pass() for state in states]
        warnings.warn(
            "the persistent workers ended inside a pass, and the state of their datasets with them, so this pass "
            "starts from the dataset in this process; to go on instead, call load_state_dict(state_dict()) first",
            stacklevel=2,
        )
        return [None] * len(states)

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
        self._deaths: Counter[int] = Counter()
        # Each worker's state belongs with the batches that the unbroken run would have dealt it.
        first = self._held[0] if self._held and self._saved else 0
        for slot in range(first, first + loader.prefetch_factor * self._num_workers):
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
        if self._states is not None:
            return self._receive_with_state(self._states, _earliest(assignments, assignments[index].worker))
        return self._take(index)

    def _take(self, index: int) -> FetchResult:
        self._submit(self._assignments[index].worker)
        self._owed = self._draws[index]
        del self._draws[index]
        loaded: FetchResult = self._running_group().result(_pop(self._assignments, index))
        return loaded

    def _receive_with_state(self, states: WorkerStates, index: int) -> FetchResult | None:
        worker, (_, keys), _ = self._assignments[index]
        if not _is_lost(self._assignments[index]):
            loaded = self._take(index)
            states.receive(worker, loaded.state, keys)
            return loaded
        number = self._draws[index][0]
        self._deaths[number] += 1
        fatal = self._deaths[number] == _MOST_DEATHS
        if fatal:
            self._take(index)
        self._restore(worker, states.get(worker) or ReaderState())
        if fatal:
            raise WorkerRuntimeError(f"{_MOST_DEATHS} workers in a row died on {self._spec.name(keys, NO_SAMPLE)}")
        return self._receive()

    def _restore(self, worker: int, state: ReaderState) -> None:
        """Gives a dead worker's state to its replacement, and then its batches again."""
        if state.error:
            warnings.warn(
                f"worker {worker} died, and its replacement starts without the dataset's state, because state_dict "
                f"had failed ({state.error})",
                stacklevel=2,
            )
        group = self._running_group()
        group.submit(worker, StartPass(self._shared_seed, 0, state))
        for index, assignment in enumerate(list(self._assignments)):
            if assignment.worker == worker:
                self._assignments[index] = group.submit(worker, assignment.task[1])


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
            self._check_replay(opening.worker, group.result(opening)[0])
        for assignment in list(self._assignments)[: self._num_workers]:
            group.wait([assignment], self._assignments)
            if assignment.future.exception() is not None or isinstance(assignment.future.result(), FetchResult):
                return True
        self._end()
        return False

    def _receive(self) -> FetchResult | None:
        while assignments := self._assignments:
            group = self._running_group()
            index = group.wait([assignments[0]] if self._in_order else assignments, assignments)
            worker = assignments[index].worker
            index = _earliest(assignments, worker)
            assignments.append(group.submit(worker, None))
            self._owed = worker
            loaded = group.result(_pop(assignments, index))
            state = loaded.state if isinstance(loaded, FetchResult) else loaded
            if state is not None and self._states is not None:
                self._states.receive(worker, state)
            if isinstance(loaded, FetchResult):
                if self._stream.digests[worker] is None:
                    self._stream.digests[worker] = loaded.digest
                return loaded
            self._owed = None
            self._assignments = deque(assignment for assignment in assignments if assignment.worker != worker)
        self._end()
        return None


def _earliest(assignments: deque[Assignment], worker: int) -> int:
    """Two of a worker's batches may finish between two looks, and the earlier must go first."""
    return next(index for index, assignment in enumerate(assignments) if assignment.worker == worker)


def _is_lost(assignment: Assignment) -> bool:
    return assignment.future.exception() is None and assignment.future.result() == LOST


def _pop(assignments: deque[Assignment], index: int) -> Assignment:
    assignment = assignments[index]
    del assignments[index]
    return assignment
