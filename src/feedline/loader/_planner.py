"""Turns a schedule's steps into tasks for workers, and notes what each yield will mean to the trainer."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

from feedline.loader._task import BatchLabel, BatchSpec, LoadTask
from feedline.plan._types import Ids, as_ids
from feedline.schedule._base import Cursor, Schedule, Step
from feedline.topology._shard import RowSlice, ShardSpec


class BatchSlot(NamedTuple):
    """One yield."""

    step: Step
    micro: int
    row_slice: RowSlice


class PlannedTask(NamedTuple):
    task: LoadTask
    slots: list[BatchSlot]  # one for each of the task's parts


class Planner:
    def __init__(
        self, schedule: Schedule, shard_spec: ShardSpec, cursor: Cursor, micro: int, *, labelled: bool = False
    ) -> None:
        self._schedule, self._labelled = schedule, labelled
        self._slots = _slots(schedule, shard_spec, cursor, micro)
        self._last_micro = shard_spec.accumulate - 1

    def plan(self, yields: int) -> PlannedTask:
        """The next task: up to `yields` yields of one epoch."""
        slots, parts, start = [], [], 0
        picks: list[tuple[Step, range | Ids]] = []
        for slot in self._slots:
            step, rows = slot.step, slot.row_slice.rows
            empty = not len(rows)
            if empty:
                rows = range(1)  # loaded only to give the empty batch its fields, shapes and types
            elif step.size > step.rows:
                rows = as_ids(rows) % step.rows
            label = make_label(slot) if self._labelled else None
            slots.append(slot)
            picks.append((step, rows))
            parts.append(BatchSpec(start, start + len(rows), empty, slot.row_slice.fields, label))
            start += len(rows)
            if len(slots) == yields or (step.after.epoch != step.at.epoch and slot.micro == self._last_micro):
                break
        return PlannedTask(LoadTask(self._schedule.rows(picks), parts), slots)


def make_label(slot: BatchSlot) -> BatchLabel:
    step, micro, row_slice = slot
    return BatchLabel(bisect.bisect_left(row_slice.rows, step.rows), step.rows, step.at.epoch, step.at.step, micro)


def _slots(schedule: Schedule, shard_spec: ShardSpec, cursor: Cursor, first_micro: int) -> Iterator[BatchSlot]:
    row_slices: list[RowSlice] = []
    size = None
    for step in schedule.walk(cursor):
        edges = schedule.edges(step, shard_spec.ranks * shard_spec.accumulate)
        if edges is not None or step.size != size:
            row_slices = [shard_spec.row_slice(micro, step.size, edges) for micro in range(shard_spec.accumulate)]
            size = step.size if edges is None else None
        for micro in range(first_micro, shard_spec.accumulate):
            yield BatchSlot(step, micro, row_slices[micro])
        first_micro = 0
