"""Turns a schedule's steps into tasks for workers, and notes what each yield will mean to the trainer."""

from collections.abc import Iterator
from typing import NamedTuple

from feedline.loader._job import Part, Task
from feedline.plan._types import Ids
from feedline.schedule._base import Cursor, Schedule, Step
from feedline.topology._shard import Cut, Share, as_ids


class Slot(NamedTuple):
    """One yield."""

    step: Step
    micro: int
    cut: Cut


class Planned(NamedTuple):
    task: Task
    slots: list[Slot]  # one for each of the task's parts


class Planner:
    def __init__(self, schedule: Schedule, share: Share, cursor: Cursor, micro: int) -> None:
        self._schedule = schedule
        self._slots = _slots(schedule, share, cursor, micro)
        self._last_micro = share.accumulate - 1

    def plan(self, yields: int) -> Planned:
        """The next task: up to `yields` yields of one epoch."""
        slots, parts, start = [], [], 0
        picks: list[tuple[Step, range | Ids]] = []
        for slot in self._slots:
            step, rows = slot.step, slot.cut.rows
            empty = not len(rows)
            if empty:
                rows = range(1)  # loaded only to give the empty batch its fields, shapes and types
            elif step.size > step.rows:
                rows = as_ids(rows) % step.rows
            slots.append(slot)
            picks.append((step, rows))
            parts.append(Part(start, start + len(rows), empty, slot.cut.fields))
            start += len(rows)
            if len(slots) == yields or (step.after.epoch != step.at.epoch and slot.micro == self._last_micro):
                break
        return Planned(Task(self._schedule.rows(picks), parts), slots)


def _slots(schedule: Schedule, share: Share, cursor: Cursor, first_micro: int) -> Iterator[Slot]:
    cuts: list[Cut] = []
    size = None
    for step in schedule.walk(cursor):
        edges = schedule.edges(step, share.ranks * share.accumulate)
        if edges is not None or step.size != size:
            cuts = [share.cut(micro, step.size, edges) for micro in range(share.accumulate)]
            size = step.size if edges is None else None
        for micro in range(first_micro, share.accumulate):
            yield Slot(step, micro, cuts[micro])
        first_micro = 0
