"""A DataLoader's worker processes."""

import functools
import os
import weakref
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterDataPipe, MapDataPipe

from feedline.errors import WorkerError
from feedline.torch._fetch import FetchSpec
from feedline.torch._internals import get_distributed_settings, sharding_worker_init_fn
from feedline.torch._pinning import Pinner
from feedline.torch._worker import WorkerJob
from feedline.workers.process._pool import ProcessPool


class WorkerRuntimeError(WorkerError, RuntimeError):
    """torch raises `RuntimeError` for a timeout or a dead worker, and programs catch that."""


class Assignment(NamedTuple):
    """Work that has been given to a worker."""

    worker: int
    task: tuple[int, Any]
    future: "Future[Any]"


def _close(pool: ProcessPool, pinner: Pinner | None) -> None:
    pool.close()
    if pinner is not None:
        pinner.close()


class WorkerGroup:
    """Ends its workers when it is closed, dropped, or the program exits."""

    def __init__(self, loader: Any, spec: FetchSpec, base_seed: int, *, pin: bool, pin_device: str | None) -> None:
        init = loader.worker_init_fn
        if isinstance(spec.dataset, IterDataPipe | MapDataPipe):
            init = functools.partial(sharding_worker_init_fn, init, *get_distributed_settings())
        self.pid = os.getpid()
        self._timeout = loader.timeout or None
        self._turns = [0] * loader.num_workers
        # A stream's position dies with its worker, so it cannot be run again.
        watched = bool(self._timeout) or spec.stream
        self._job = WorkerJob(spec, loader.num_workers, base_seed, init, watched=watched)
        fork = (loader.multiprocessing_context or torch.multiprocessing).get_start_method() == "fork"
        self._pool = ProcessPool(self._job, loader.num_workers, None, None, fork=fork, rerun=not spec.stream)
        self.sound = True  # until a worker hangs or is lost for good; another pass then needs new ones
        self._pinner = Pinner(pin_device) if pin else None
        self.close = weakref.finalize(self, _close, self._pool, self._pinner)

    def submit(self, worker: int, work: Any) -> Assignment:
        task = self._turns[worker], work
        self._turns[worker] += 1
        future = self._pool.submit(task, worker=worker)
        return Assignment(worker, task, self._pinner.after(future) if self._pinner else future)

    def wait(self, wanted: Sequence[Assignment], others: Sequence[Assignment] = ()) -> int:
        """Returns the index of one of `wanted` that has finished.

        As in torch, the timeout is the longest that the caller waits with no batch arriving at all.
        """
        while True:
            for index, assignment in enumerate(wanted):
                if assignment.future.done():
                    return index
            pending = (
                [assignment.future for assignment in others if not assignment.future.done()] if self._timeout else []
            )
            if not wait([*pending, *(assignment.future for assignment in wanted)], self._timeout, FIRST_COMPLETED).done:
                self.sound, late = False, wanted[0]
                culprit = self._job.blame(late.task, *self._pool.last_mark(late.worker))
                raise WorkerRuntimeError(
                    f"DataLoader timed out after {self._timeout:g} seconds, waiting for {culprit} (worker "
                    f"{late.worker}); if it is slow rather than stuck, raise `timeout`"
                )

    def result(self, assignment: Assignment) -> Any:
        """What a worker returned, or else its error."""
        try:
            return assignment.future.result()
        except WorkerError as error:
            self.sound = False
            raise WorkerRuntimeError(*error.args) from error.__cause__
        finally:
            del assignment  # the error's traceback holds this frame, which must not hold the error in turn
