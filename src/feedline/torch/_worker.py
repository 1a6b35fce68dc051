"""The job that runs in a DataLoader's worker process."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterDataPipe, graph_settings

from feedline.plan._keys import fold
from feedline.report._trace import COLLATE
from feedline.torch._dataset_state import ReaderState, StateKeeper
from feedline.torch._fetch import Fetcher, FetchResult, FetchSpec
from feedline.torch._internals import numpy_worker_seed, set_worker_info
from feedline.torch._stack import TorchStacker
from feedline.torch._values import has_state
from feedline.workers._context import NO_SAMPLE, current

_START = 3  # the stage number of `worker_init_fn`
LOST = "lost"  # what a replacement answers until it has been given the state of the dead worker's dataset


class StartPass(NamedTuple):
    """Opens a pass. A stream goes on after its first `skip` batches, from `saved` if there is one."""

    shared_seed: int | None
    skip: int
    saved: ReaderState | None


class WorkerJob:
    """Runs `(turn, work)`: `turn` counts the worker's earlier tasks; `work` is a `StartPass` or a batch's indices."""

    def __init__(
        self, spec: FetchSpec, workers: int, base_seed: int, init: Callable[[int], object] | None, *, watched: bool
    ) -> None:
        self._spec = spec
        self._workers = workers
        self._base_seed = base_seed
        self._init = init
        self._watched = watched
        self._stacker: TorchStacker | None = None
        self._fetcher: Fetcher | None = None
        self._keeper: StateKeeper
        self._batches = 0
        self._start_error: Exception | None = None
        self._open_error: Exception | None = None

    def __call__(self, task: tuple[int, Any]) -> Any:
        turn, work = task
        if self._stacker is None and turn and self._lacks_state(work):
            return LOST
        if isinstance(work, StartPass):
            self._open(turn, work.shared_seed, work.saved)
            self._batches = work.skip
            if self._fetcher is None:
                return None, None
            return self._fetcher.catch_up(work.saved, work.skip), self._keeper.last
        if self._stacker is None:
            self._open(turn, None, None)
        if self._fetcher is None:
            assert self._open_error is not None
            raise self._open_error
        if self._keeper.last is None:
            return self._fetcher.fetch(work)
        return self._fetch_with_state(self._fetcher, work)

    def _lacks_state(self, work: Any) -> bool:
        given = isinstance(work, StartPass) and work.saved is not None
        return bool(self._spec.snapshot_every) and has_state(self._spec.dataset) and not given

    def _fetch_with_state(self, fetcher: Fetcher, work: Any) -> FetchResult | ReaderState | None:
        """The end of a stream is answered by its last state alone."""
        self._batches += 1
        loaded = fetcher.fetch(work)
        self._batches -= loaded is None
        state = self._keeper.after(loaded and loaded.batch, self._batches, ended=fetcher.ended)
        return state if loaded is None else loaded._replace(state=state)

    def blame(self, task: tuple[int, Any], stage: int, sample: int) -> str:
        if stage == _START:
            return "worker_init_fn"
        if isinstance(task[1], StartPass) and sample == NO_SAMPLE:
            return "the start of a pass"
        return f"{self._spec.name(task[1], sample)} in {'collate_fn' if stage == COLLATE else 'the dataset'}"

    def _open(self, turn: int, shared_seed: int | None, saved: ReaderState | None) -> None:
        """As in torch, a failure here is kept, to be raised in place of the worker's batches."""
        context, dataset = current(), self._spec.dataset
        if isinstance(dataset, IterDataPipe):
            graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(shared_seed))
        if self._stacker is None:
            self._stacker = TorchStacker(context.empty, in_worker=True)
            self._keeper = StateKeeper(dataset, self._spec.snapshot_every, context.worker, self._workers)
            context.mark(_START, NO_SAMPLE)
            try:
                self._start(context.worker, turn)
            except Exception as error:
                error.add_note(f"raised by worker_init_fn in worker {context.worker}")
                self._start_error = error
        self._fetcher, self._open_error = None, self._start_error
        if self._start_error is None:
            try:
                items = self._keeper.open(saved, self._spec.batch_size)
                self._fetcher = Fetcher(self._spec, items, context, self._stacker, watched=self._watched)
            except Exception as error:
                self._open_error = error

    def _start(self, worker: int, turn: int) -> None:
        # A worker that joins late replaces a dead one, whose random draws it must not repeat.
        base_seed = fold(self._base_seed, turn) >> 2 if turn else self._base_seed
        seed = base_seed + worker
        torch.set_num_threads(1)
        random.seed(seed)
        torch.manual_seed(seed)
        np.random.seed(numpy_worker_seed(base_seed, worker))
        set_worker_info(id=worker, num_workers=self._workers, seed=seed, dataset=self._spec.dataset)
        if self._init is not None:
            self._init(worker)
