"""Runs a yield as slices on the workers of this machine, where the memory budget asks for that."""

import collections
import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.collation._pad import PadCollate
from feedline.errors import SampleError, SourceError, WorkerError
from feedline.loader._budget import MemoryBudget
from feedline.loader._footprint import LARGE_ARRAY, Footprint, weigh_rows
from feedline.loader._job import LoadJob
from feedline.loader._slices import BlockKey, Join, Slice, SliceJob, SliceResult, cut, gather
from feedline.loader._task import LoadResult, LoadTask
from feedline.report._trace import MAP_BATCH, STAGE_LABELS
from feedline.workers._buffers import SMALL, buffer_size, serves
from feedline.workers._future import new_future
from feedline.workers._pool import LendingPool

_MOST_BLOCKS = 8  # of one batch
_MOST_REFUSALS = 2  # batches in a row that fail in slices and load whole
_NO_ROOM = np.empty(0, np.uint8)


class Divider:
    """Stands between the executor and its pool. It lays out each batch's memory as the last batch needed it."""

    def __init__(self, pool: LendingPool, job: LoadJob, slice_job: SliceJob, budget: MemoryBudget) -> None:
        self.pool, self.budget, self._collate = pool, budget, job.collate
        # Draws from the global generators are noticed only in a call on several rows.
        self.watches_notes = job.seeded and slice_job.calls_user_on_many
        self.obstacle: str | None = None  # why batches must go whole
        self.refusals = 0
        self._keys: tuple[BlockKey, ...] = ()
        self._room_a_row = 0
        self._footprint = Footprint()

    def load(self, task: LoadTask) -> "Future[Any]":
        if not self.budget.divides:
            return self.pool.submit(task)
        self.pool.memory.end_task()
        slices = None if self.obstacle else cut(task, self.budget.slices, 2 if self.watches_notes else 1)
        return _Division(self, task, slices).future

    def learn(self, task: LoadTask, result: LoadResult) -> None:
        """Takes note of a task whose batches have arrived."""
        self.read_notes(result.notes)
        if (footprint := result.footprint) is None:
            return
        was_cut = self.budget.divides, self.budget.large
        self._footprint = footprint
        self.budget.learn(footprint, weigh_rows(list(task.rows.items.values())) if task.rows.items else 0)
        if was_cut != (self.budget.divides, self.budget.large):
            self.pool.memory.shrink(0)
        if self.budget.limits:
            obstacle = "split_by gives each field rows of its own" if task.parts[0].fields else self.obstacle
            if obstacle and self.budget.tasks < self.budget.workers:
                result.notes["undivided"] = (
                    f"only {self.budget.tasks} of the {self.budget.workers} workers are in use: no more batches of "
                    f"{max(footprint[:2]) / 1e6:,.0f} MB are kept in flight, and workers cannot share a batch "
                    f"because {obstacle}; if there is memory for more, pass prefetch="
                )

    def read_notes(self, notes: dict[str, str]) -> None:
        if notes and any(topic.startswith("draws ") for topic in notes):
            self.obstacle = "a stage draws from the global random generators in a call that covers many rows"

    def furnish(self, slices: list[Slice]) -> tuple[list[Slice], list[NDArray[Any]], int]:
        """The slices with memory to write to, the blocks among that, and the bytes of the rest."""
        total, empty = slices[0].total, self.pool.memory.empty
        blocks = {key: empty((total, *key.shape), key.dtype) for key in self._keys}
        # Anything under `SMALL` would reach a process as a copy.
        each = -(-self._room_a_row * max(len(one.task.rows.ids) for one in slices) // SMALL) * SMALL
        rooms = list(empty((len(slices), each), np.uint8)) if each >= SMALL * 2 else [_NO_ROOM] * len(slices)
        furnished = [
            one._replace(keep=self.budget.keep(self.budget.active), blocks=blocks, room=room)
            for one, room in zip(slices, rooms, strict=True)
        ]
        return furnished, list(blocks.values()), len(slices) * len(rooms[0])

    def note_layout(self, results: list[SliceResult]) -> None:
        [(keys, _)] = collections.Counter(result.keys for result in results).most_common(1)
        usual = [result for result in results if result.keys == keys]
        # Slices that had no blocks yet needed room for those fields too.
        new = sum(np.dtype((key.dtype, key.shape)).itemsize for key in keys[:_MOST_BLOCKS] if key not in self._keys)
        self._room_a_row = max(0, max(result.room_needed // result.trace.rows for result in usual) - new) * 17 // 16
        self._keys = keys[:_MOST_BLOCKS]
        waited = sum(one.trace.ended - one.trace.started for one in results if one.has_waited)
        self.budget.note_waiting(waited, sum(one.trace.cpu for one in results))

    def spares(self, blocks: list[NDArray[Any]], room: int) -> list[NDArray[Any]]:
        """Memory for the large arrays of a batch, except those that can lie where its samples lay."""
        free = [block.nbytes for block in blocks] + ([room] if self._collate is not None else [])
        if isinstance(self._collate, PadCollate):  # it asks for memory while it holds the samples
            free = []
        spares = []
        for size in sorted(self._footprint.arrays, reverse=True)[:_MOST_BLOCKS]:
            if fit := next((one for one in free if one >= LARGE_ARRAY and serves(buffer_size(one), size)), None):
                free.remove(fit)
            else:
                spares.append(self.pool.memory.empty((size,), np.uint8))
        return spares


class _Division:
    """One yield on its way through slices and a join. Each step is taken by the thread that ends the one before.

    Where a slice or the collation fails, the yield is loaded again whole, which gives the very error or batch that it
    would have given undivided.
    """

    def __init__(self, divider: Divider, task: LoadTask, slices: list[Slice] | None) -> None:
        self._divider, self._task = divider, task
        self._pending: list[Future[Any]] = []
        self._results: list[SliceResult] = []
        self._blocks: list[NDArray[Any]] = []
        self._room = 0
        self._failure: str | None = None
        self._notes: dict[str, str] = {}
        self.future = new_future()
        # It must not refer to this object, or the batch would live until the garbage collector next runs.
        self.future.add_done_callback(functools.partial(_cancel, self._pending))
        if slices is None:
            self._load_whole()
            return
        slices, self._blocks, self._room = divider.furnish(slices)
        self._pending += [divider.pool.submit(one, among=divider.budget.active) for one in slices]
        for future in self._pending[:] if divider.watches_notes else ():
            future.add_done_callback(self._read_notes)
        self._when_done(self._pending[0], self._collect)

    def _when_done(self, future: "Future[Any]", step: "Callable[[Future[Any]], None]") -> None:
        def take(future: "Future[Any]") -> None:
            try:
                if future.cancelled() or isinstance(future.exception(), CancelledError):
                    self.future.cancel()
                elif not self.future.done():
                    step(future)
            except Exception as error:  # a future would only log it, and the trainer would wait for ever
                self._fail(error)

        future.add_done_callback(take)

    def _read_notes(self, future: "Future[Any]") -> None:
        """A worker tells only once of draws, so its other slices must not be joined before this is heard."""
        if not future.cancelled() and future.exception() is None:
            self._divider.read_notes(future.result().notes)

    def _collect(self, _: "Future[Any]") -> None:
        """Takes the slices in order, so that of several failures the first row's counts."""
        for future in self._pending[len(self._results) :]:
            if not future.done() or future.cancelled():
                return self._when_done(future, self._collect)
            if (error := future.exception()) is not None:
                return self._recover(error)
            self._results.append(future.result())
        if self.future.done():
            return None
        divider, join = self._divider, gather(self._task, self._results)
        assert join.earlier is not None
        divider.read_notes(join.earlier.notes)
        if divider.obstacle:
            self._notes = join.earlier.notes
            return self._load_whole()
        divider.note_layout(self._results)
        if items := self._task.rows.items:  # one stays, to carry its class to a worker process
            rows = self._task.rows._replace(items=dict([next(iter(items.items()))]), replacements=None)
            join = join._replace(task=self._task._replace(rows=rows), has_items=False)
        return self._submit(join._replace(blocks=self._blocks), self._joined)

    def _submit(self, join: Join, step: "Callable[[Future[Any]], None]") -> None:
        divider = self._divider
        join = join._replace(
            keep=divider.budget.keep(divider.budget.workers), spares=divider.spares(join.blocks or [], self._room)
        )
        self._results, self._blocks, self._room = [], [], 0
        _cancel(self._pending)
        self._pending.append(future := divider.pool.submit(join, first=True))
        self._when_done(future, step)

    def _joined(self, future: "Future[Any]") -> None:
        if (error := future.exception()) is not None:
            self._recover(error)
        elif future.result() is None:
            self._load_whole()
        else:
            self._divider.refusals = 0
            self._succeed(future.result())

    def _recover(self, error: BaseException) -> None:
        # A death or a timeout has no cause, unlike a sample that could not be unpickled.
        is_fault = isinstance(error, WorkerError) and not isinstance(error.__cause__, Exception)
        in_map_batch = isinstance(error, SampleError) and error.stage == STAGE_LABELS[MAP_BATCH]
        if is_fault or in_map_batch or isinstance(error, SourceError):
            self._fail(error)
            return
        self._failure = f"{type(error).__name__}: {error}"
        if isinstance(error, SampleError):
            self._notes["slices"] = f"a batch failed while workers shared its rows, and then loaded whole: {error}"
        self._load_whole()

    def _load_whole(self) -> None:
        self._room = 0
        self._submit(Join(self._task, []), self._loaded_whole)

    def _loaded_whole(self, future: "Future[Any]") -> None:
        if (error := future.exception()) is not None:
            self._fail(error)
            return
        divider, result = self._divider, future.result()
        divider.refusals += self._failure is not None
        if divider.refusals >= _MOST_REFUSALS and not divider.obstacle:
            divider.obstacle = f"that gave {self._failure}"
        self._succeed(result._replace(notes=self._notes | result.notes))

    def _succeed(self, result: LoadResult) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_result(result)

    def _fail(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)


def _cancel(pending: "list[Future[Any]]", _: object = None) -> None:
    futures, pending[:] = pending[:], []
    for future in futures:
        future.cancel()
