"""Runs a yield as slices on the workers of this machine, where the memory budget asks for that."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.collation._pad import PadCollate
from feedline.errors import SampleError, SourceError, WorkerError
from feedline.loader._budget import CopyLimit, MemoryBudget
from feedline.loader._footprint import LARGE_ARRAY, weigh_rows
from feedline.loader._job import LoadJob
from feedline.loader._slice_memory import MOST_BLOCKS, SliceMemory
from feedline.loader._slices import NO_ROOM, Join, Slice, SliceJob, SliceResult, cut, gather
from feedline.loader._task import LoadResult, LoadTask
from feedline.report._trace import MAP_BATCH, STAGE_LABELS
from feedline.workers._buffers import buffer_size, serves
from feedline.workers._future import new_future
from feedline.workers._pool import LendingPool

_MOST_HELD = 16  # batches; the memory of one that the trainer holds for longer is freed when it lets go
_MOST_REFUSALS = 2  # batches in a row that fail in slices and load whole


class Divider:
    """Stands between the executor and its pool, and decides how each batch is cut."""

    def __init__(
        self, pool: LendingPool, job: LoadJob, slice_job: SliceJob, budget: MemoryBudget, *, on_threads: bool
    ) -> None:
        self.pool, self.budget, self.on_threads, self._collate = pool, budget, on_threads, job.collate
        self.memory, self.copies = SliceMemory(), CopyLimit()
        # Draws from the global generators are noticed only in a call on several rows, and so is padding.
        self.watches_notes = job.seeded and slice_job.calls_user_on_many
        self._least_rows = 2 if slice_job.calls_user_on_many else 1
        self._must_copy = slice_job.calls_user_on_many or not on_threads
        # Why batches must go whole.
        self.obstacle = "the dataset's `__getitems__` takes all its rows at once" if slice_job.needs_whole else None
        self.refusals = 0
        self._arrays: tuple[int, ...] = ()
        self._is_apart = False

    @property
    def joiners(self) -> int | None:
        return self.budget.joining_threads if self.on_threads and self._is_apart else None

    def load(self, task: LoadTask) -> "Future[Any]":
        if not self.budget.divides:
            return self.pool.submit(task)
        self.pool.memory.end_task(kept=self.budget.fitting + _MOST_HELD)
        ways = 1 if self.obstacle else self.copies.limit_slices(self.budget.slices)
        slices, keep = cut(task, ways, self._least_rows) or [], self.budget.keep(self.budget.slicers)
        slices = [one._replace(keep=keep, most_copied=self.copies.share(len(slices))) for one in slices]
        return _Division(self, task, slices).future

    def learn(self, task: LoadTask, result: LoadResult) -> None:
        """Takes note of a task whose batches have arrived."""
        self.read_notes(result.notes)
        if (footprint := result.footprint) is None:
            return
        budget, mode = self.budget, (self.budget.divides, self.budget.large)
        self._arrays, self._is_apart = footprint.arrays, footprint.inputs >= LARGE_ARRAY
        self.copies.note_batch(footprint, was_cut=len(result.traces) > 1)
        if budget.divides:
            budget.active.note(result.traces)
        budget.learn(footprint, weigh_rows(list(task.rows.items.values())) if task.rows.items else 0)
        if mode != (budget.divides, budget.large):
            self.pool.memory.shrink(0)
            self.pool.set_frugal(budget.large)
        if budget.limits and budget.fitting < budget.workers and (obstacle := self._find_obstacle(task)):
            result.notes["undivided"] = (
                f"only {budget.fitting} of the {budget.workers} workers are in use: no more batches of "
                f"{max(footprint[:2]) / 1e6:,.0f} MB are kept in flight, and workers cannot share a batch "
                f"because {obstacle}; if there is memory for more, pass prefetch="
            )

    def _find_obstacle(self, task: LoadTask) -> str | None:
        if task.parts[0].fields:
            return "split_by gives each field rows of its own"
        if self.copies.limit_slices(2) < 2 and not self.obstacle:
            return (
                f"each would copy {self.copies.heaviest / 1e6:,.0f} MB that the samples hold or refer to (give them "
                "an index in place of a table, or only their own rows of a memory map)"
            )
        return self.obstacle

    def note_copied(self, nbytes: int) -> None:
        if self._must_copy:
            self.copies.note_slice(nbytes)

    def read_notes(self, notes: dict[str, str]) -> None:
        if notes and any(topic.startswith("draws ") for topic in notes):
            self.obstacle = "a stage draws from the global random generators in a call that covers many rows"

    def spares(self, blocks: list[NDArray[Any]], room: int) -> list[NDArray[Any]]:
        """Memory for the large arrays of a batch, except those that can lie where its samples lay."""
        if self.on_threads:  # they take the pool's memory by themselves
            return []
        free = [block.nbytes for block in blocks] + ([room] if self._collate is not None else [])
        if isinstance(self._collate, PadCollate):  # it asks for memory while it holds the samples
            free = []
        spares = []
        for size in sorted(self._arrays, reverse=True)[:MOST_BLOCKS]:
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

    def __init__(self, divider: Divider, task: LoadTask, slices: list[Slice]) -> None:
        self._divider, self._task = divider, task
        self._pending: list[Future[Any]] = []
        self._results: list[SliceResult] = []
        self._blocks: list[NDArray[Any]] = []
        self._room, self._nbytes = NO_ROOM, 0
        self._failure: str | None = None
        self._notes: dict[str, str] = {}
        self.future = new_future()
        # It must not refer to this object, or the batch would live until the garbage collector next runs.
        self.future.add_done_callback(functools.partial(_cancel, self._pending))
        if not slices:
            self._load_whole()
            return
        self._most_copied = slices[0].most_copied
        slices, self._blocks, self._room = divider.memory.furnish(slices, divider.pool.memory, divider.copies.size or 0)
        self._pending += [divider.pool.submit(one, among=divider.budget.slicers) for one in slices]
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
            self._results.append(result := future.result())
            if result.copied > self._most_copied:
                self._divider.note_copied(result.copied)
                return self._load_whole()
        if self.future.done():
            return None
        divider, join = self._divider, gather(self._task, self._results)
        assert join.earlier is not None
        divider.read_notes(join.earlier.notes)
        if divider.obstacle:
            self._notes = join.earlier.notes
            return self._load_whole()
        divider.memory.note(self._results)
        divider.note_copied(max(result.copied for result in self._results))
        self._nbytes = sum(result.nbytes for result in self._results)
        if items := self._task.rows.items:  # one stays, to carry its class to a worker process
            rows = self._task.rows._replace(items=dict([next(iter(items.items()))]), replacements=None)
            join = join._replace(task=self._task._replace(rows=rows), has_items=False)
        return self._submit(join._replace(blocks=self._blocks, rooms=[self._room]), self._joined)

    def _submit(self, join: Join, step: "Callable[[Future[Any]], None]") -> None:
        divider = self._divider
        among = divider.joiners if join.samples else None
        join = join._replace(
            keep=divider.budget.keep(divider.budget.workers), spares=divider.spares(join.blocks or [], len(self._room))
        )
        self._results, self._blocks, self._room = [], [], NO_ROOM
        _cancel(self._pending)
        self._pending.append(future := divider.pool.submit(join, first=True, among=among))
        self._when_done(future, step)

    def _joined(self, future: "Future[Any]") -> None:
        if (error := future.exception()) is not None:
            self._recover(error)
        elif (result := future.result()) is None:
            self._load_whole()
        else:
            self._divider.refusals = 0
            # What all the rows of a slice share can pass for each row's own, and processes know better what they sent.
            if (footprint := result.footprint) and not self._divider.on_threads:
                result = result._replace(footprint=footprint._replace(inputs=min(footprint.inputs, self._nbytes)))
            self._succeed(result)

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
        self._room = NO_ROOM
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
