"""Keeps tasks in flight, and hands their batches over in the order planned. It runs on across epochs."""

import contextlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Any, NamedTuple

from feedline.errors import NotReady, WorkerError
from feedline.loader._executor import Executor
from feedline.loader._planner import BatchSlot, PlannedTask, Planner
from feedline.loader._task import BatchSpec, LoadResult, Replacement
from feedline.report._recorder import Recorder
from feedline.schedule._base import Cursor, Rows, Schedule
from feedline.topology._shard import ShardSpec
from feedline.workers._context import show_notes
from feedline.workers._future import new_future
from feedline.workers._open import open_pool

_MOVED_AHEAD = 2  # tasks whose batches are on the device before the trainer asks
# Handing a task to a thread costs more than gathering a batch from memory, so cheap yields share a task.
_TASK_SECONDS = 0.002
_MOST_YIELDS = 64
_FETCHED_ROWS, _FETCHED_TASKS = 384, 32  # of remote data on its way, beyond the tasks in flight


class ReadyBatch(NamedTuple):
    batch: Any
    slot: BatchSlot
    part: BatchSpec
    rows: Rows  # of the whole task, like those in `replaced`
    replaced: list[Replacement]


class _InFlight:
    """One task on its way: planned, loaded, and perhaps moved. `future` is the last of those begun."""

    __slots__ = ("future", "links", "moving", "planned")

    def __init__(self) -> None:
        self.planned: PlannedTask | None = None
        self.future: Future[Any]
        self.links: list[Future[Any]] = []
        self.moving = False

    def then(self, start: "Callable[[Any], Future[Any]]") -> None:
        """Adds a stage, which `start` begins from the result so far."""
        before, after, links = self.future, new_future(), self.links
        self.future = after
        links.append(before)

        def settle(source: "Future[Any]") -> None:
            with contextlib.suppress(InvalidStateError):
                if source.cancelled():
                    after.cancel()
                elif (error := source.exception()) is not None:
                    after.set_exception(error)
                else:
                    after.set_result(source.result())

        def begin(source: "Future[Any]") -> None:
            if after.cancelled() or source.cancelled() or source.exception() is not None:
                return settle(source)
            links.append(stage := _attempt(start, source.result()))
            stage.add_done_callback(settle)

        before.add_done_callback(begin)

    def cancel(self) -> None:
        for future in (self.future, *self.links):
            future.cancel()


def _attempt(start: "Callable[[Any], Future[Any]]", argument: Any) -> "Future[Any]":
    """An error waits in a future, so that the batches before it still reach the trainer."""
    try:
        return start(argument)
    except Exception as error:
        failed: Future[Any] = Future()
        failed.set_exception(error)
        return failed


class _StreamReadJob:
    """The job of a stream's reader thread."""

    def __call__(self, task: Planner) -> PlannedTask:
        return task.plan(1)

    def blame(self, task: Any, stage: int, sample: int) -> str:
        return f"sample {max(sample, 0)} of the stream" + (f"'s shard {stage - 1}" if stage > 1 else "")


class Prefetcher:
    """A queue of tasks from one cursor on. Each is planned, then loaded by a worker, then moved if there is a device.

    It is topped up whenever the trainer takes a batch, and has no thread of its own unless it must read a stream.
    """

    def __init__(
        self,
        executor: Executor,
        schedule: Schedule,
        shard_spec: ShardSpec,
        cursor: Cursor,
        micro: int,
        recorder: Recorder | None,
    ) -> None:
        """Without a `recorder` it loads nothing ahead, for a look at one step."""
        self._lanes = executor.serve_lanes() if schedule.blocks else None
        if self._lanes is not None:
            schedule = schedule.served_by(self._lanes)
        self._executor, self._schedule, self._shard_spec, self._recorder = executor, schedule, shard_spec, recorder
        self._planner = Planner(schedule, shard_spec, cursor, micro, labelled=executor.needs_info)
        self._entries: deque[_InFlight] = deque()
        self.ready: deque[ReadyBatch] = deque()
        self.finished = self.queued = 0  # tasks, when one was last taken
        self._yields = 1
        self._fetching: deque[PlannedTask] = deque()
        self._plan_failure: Exception | None = None
        self._may_group = (
            recorder is not None and executor.may_group and schedule.groups_steps and not shard_spec.fields
        )
        self._reader = None
        if schedule.blocks and executor.backend != "inline":
            self._reader = open_pool("thread", _StreamReadJob(), workers=1, timeout=executor.timeout)

    @property
    def _capacity(self) -> int:
        return self._executor.prefetch if self._recorder else 0

    def head(self) -> "Future[Any]":
        """What the next batch waits for."""
        self._fill(max(self._capacity, 1))
        return self._entries[0].future

    def refill(self, *, wait: bool) -> None:
        """Puts the next task's batches into `ready`. After an error other than `NotReady`, the prefetcher is spent."""
        if wait and self._executor.watches_draws:
            with self._executor.watch_draws():
                self.refill(wait=True)
        while not self.ready:
            future = self.head()
            if not wait and not future.done():
                raise NotReady("the next batch is still loading")
            self.finished, self.queued = sum(entry.future.done() for entry in self._entries), len(self._entries)
            try:
                result = future.result()
            except CancelledError:
                raise WorkerError("the loader was closed while it waited for a batch") from None
            except Exception:
                planned = self._entries[0].planned
                if planned is None or len(planned.slots) == 1:
                    raise
                self._ungroup(planned.slots[0])
            else:
                # The links refer to each other, and would hold the batch until the garbage collector next runs.
                self._entries[0].links.clear()
                self._accept(self._entries.popleft().planned, result)
            finally:
                del future  # it holds the error, whose traceback holds this frame

    def close(self) -> None:
        self._drop()
        if self._lanes is not None:
            self._lanes.close()
        if self._reader is not None:
            self._reader.close()

    def _drop(self) -> None:
        entries, self._entries = self._entries, deque()
        for entry in entries:
            entry.cancel()

    def _ungroup(self, first: BatchSlot) -> None:
        """Plans again yield by yield, so that the error comes with the batch that it belongs to."""
        self._drop()
        self._may_group, self._yields = False, 1
        self._planner = Planner(
            self._schedule, self._shard_spec, first.step.at, first.micro, labelled=self._executor.needs_info
        )

    def _accept(self, planned: PlannedTask | None, result: LoadResult) -> None:
        assert planned is not None
        while self._lanes is not None and self._lanes.results:
            trace, notes = self._lanes.results.popleft()
            show_notes(notes, self._executor.topics_shown)
            if self._recorder is not None:
                self._recorder.task(trace)
        if result.footprint is not None or result.notes:
            self._executor.learn(planned.task, result)
            show_notes(result.notes, self._executor.topics_shown)
            if self._recorder is not None:
                self._recorder.limits = self._executor.limits
        rows = planned.task.rows
        for batch, slot, part in zip(result.batches, planned.slots, planned.task.parts, strict=True):
            self.ready.append(ReadyBatch(batch, slot, part, rows, result.replaced))
        if self._recorder is not None:
            for trace in result.traces:
                self._recorder.task(trace)
        if self._may_group:
            affordable = int(_TASK_SECONDS * len(planned.slots) / max(sum(trace.cpu for trace in result.traces), 1e-6))
            self._yields = max(1, self._executor.limit_yields(min(affordable, 4 * self._yields, _MOST_YIELDS)))
        self._fill(self._capacity)

    def _fill(self, count: int) -> None:
        while len(self._entries) < count:
            if self._entries and self._entries[-1].planned is None and self._reader is None:
                break  # planning failed there, and nothing can follow
            self._entries.append(self._start_task())
        if self._executor.moves:
            for index in range(min(_MOVED_AHEAD, len(self._entries))):
                if not (entry := self._entries[index]).moving:
                    entry.moving = True
                    entry.then(lambda result, entry=entry: self._executor.move(result, entry.planned.slots))  # type: ignore[misc]

    def _plan(self, yields: int) -> PlannedTask:
        """The next task. Remote data is asked for further ahead than tasks are submitted, to hide the latency."""
        if not (self._executor.reads_ahead and self._recorder):
            return self._planner.plan(yields)
        ahead = self._fetching
        while self._plan_failure is None and len(ahead) < _FETCHED_TASKS:
            if sum(len(planned.task.rows.ids) for planned in ahead) >= _FETCHED_ROWS:
                break
            try:
                ahead.append(self._planner.plan(1))
            except Exception as error:
                self._plan_failure = error
            else:
                self._executor.read_ahead(ahead[-1].task)
        if not ahead and self._plan_failure is not None:
            raise self._plan_failure
        return ahead.popleft()

    def _start_task(self) -> _InFlight:
        entry, executor = _InFlight(), self._executor

        def load(planned: PlannedTask) -> "Future[Any]":
            entry.planned = planned
            if self._reader is not None and executor.reads_ahead:  # for the indexed sources of a mix
                executor.read_ahead(planned.task)
            return executor.load(planned.task)

        if self._reader is None:
            entry.future = _attempt(lambda yields: load(self._plan(yields)), self._yields)
        else:
            entry.future = self._reader.submit(self._planner)
            entry.then(load)
        return entry
