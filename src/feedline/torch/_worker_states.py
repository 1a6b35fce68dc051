"""The state of each worker's dataset as of the last batch that the caller received from it."""

from collections.abc import Sequence
from typing import Any

from feedline.torch._dataset_state import ReaderState
from feedline.torch._worker import LOST
from feedline.torch._worker_group import Assignment


class WorkerStates:
    """`known` stands until the worker has opened the pass, and stays if it never does."""

    def __init__(
        self, known: Sequence[ReaderState | None], openings: Sequence[Assignment], timeout: float | None
    ) -> None:
        self._timeout = timeout
        self._states = list(known)
        self._keys: list[list[Any]] = [[] for _ in known]
        self._openings = {opening.worker: opening.future for opening in openings}

    def receive(self, worker: int, state: ReaderState | None, keys: Any = None) -> None:
        """Notes a batch that came with a new state or, if it is map-style, with none."""
        last = self._latest(worker)
        if state is not None:
            self._states[worker] = state._replace(generators=state.generators or (last and last.generators))
            self._keys[worker] = []
        elif last is not None and not last.error:
            self._keys[worker].append(keys)

    def _latest(self, worker: int) -> ReaderState | None:
        if (opening := self._openings.pop(worker, None)) is not None:
            try:
                answer = opening.result(self._timeout)
            except Exception:  # the workers were shut down, or this one's batches report the failure
                answer = LOST
            if answer != LOST:
                self._states[worker] = answer[1] or self._states[worker]
        return self._states[worker]

    def get(self, worker: int) -> ReaderState | None:
        state = self._latest(worker)
        return state and state._replace(keys=(*state.keys, *self._keys[worker]))

    def all(self) -> list[ReaderState | None]:
        return [self.get(worker) for worker in range(len(self._states))]
