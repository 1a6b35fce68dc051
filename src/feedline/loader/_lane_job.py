"""Keeps each lane's reads on one machine of a cluster.

A yield's rows are sorted by lane, so equal slices of it hold the same lanes step after step, as the ranks' shares do.
Each machine loads one slice, and one of them collates.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

from feedline.dataset._content import Content, Request
from feedline.dataset._runner import Run
from feedline.loader._job import Done, LoadJob, Part, Task
from feedline.report._trace import COLLATE


class _Slice(NamedTuple):
    """Rows to load and leave uncollated."""

    task: Task


class _Join(NamedTuple):
    task: Task
    slices: list[Done]


class _Loaded(Content):
    def __init__(self, samples: list[Any]) -> None:
        super().__init__(len(samples))
        self._samples = samples

    def fetch(self, request: Request, run: Run) -> list[Any]:
        return self._samples


class LaneJob:
    """A `LoadJob` that a cluster may divide."""

    def __init__(self, job: LoadJob) -> None:
        self._job = job

    def __call__(self, work: Task | _Slice | _Join) -> Done:
        if isinstance(work, _Slice):
            return dataclasses.replace(self._job, collate=list)(work.task)
        return self._join(work) if isinstance(work, _Join) else self._job(work)

    def blame(self, work: Task | _Slice | _Join, stage: int, sample: int) -> str:
        return self._job.blame(work if isinstance(work, Task) else work.task, stage, sample)

    def split(self, task: Task, ways: int) -> list[_Slice] | None:
        rows = task.rows
        # A stream's items were read by the trainer, and under `split_by` each field has rows of its own.
        if len(task.parts) > 1 or task.parts[0].fields is not None or len(rows.ids) < 2 or rows.items is not None:
            return None
        ways = min(ways, len(rows.ids))
        edges = [len(rows.ids) * way // ways for way in range(ways + 1)]
        return [_Slice(Task(rows.cut(a, b), [Part(0, b - a, False, None)])) for a, b in itertools.pairwise(edges)]

    def joined(self, task: Task, results: list[Done]) -> _Join:
        return _Join(task, results)

    def _join(self, work: _Join) -> Done:
        samples: list[Any] = []
        replaced = []
        for done in work.slices:
            replaced += [stand_in._replace(row=len(samples) + stand_in.row) for stand_in in done.replaced]
            samples += done.batches[0]
        batches, _, trace = dataclasses.replace(self._job, content=_Loaded(samples))(work.task)
        stages: dict[int, float] = {}
        for earlier in (done.trace for done in work.slices):
            # The report takes the span of a trace for the time that workers spent on the task.
            trace.started -= earlier.ended - earlier.started
            trace.cpu += earlier.cpu
            trace.slowest += earlier.slowest
            for stage, seconds in earlier.stages.items():
                stages[stage] = stages.get(stage, 0.0) + seconds
        trace.stages = stages | {COLLATE: stages[COLLATE] + trace.stages[COLLATE]}
        return Done(batches, replaced, trace)
