"""Keeps each lane's reads on one machine of a cluster.

A yield's rows are sorted by lane, so equal slices of it hold the same lanes step after step, as the ranks' shares do.
Each machine loads one slice, and one of them collates.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

from feedline.dataset._content import Content
from feedline.dataset._request import Request
from feedline.dataset._runner import StageRunner
from feedline.loader._job import LoadJob
from feedline.loader._task import BatchSpec, LoadResult, LoadTask
from feedline.report._trace import COLLATE


class _Slice(NamedTuple):
    """Rows to load and leave uncollated."""

    task: LoadTask


class _Join(NamedTuple):
    task: LoadTask
    slices: list[LoadResult]


class _LoadedSamples(Content):
    def __init__(self, content: Content, samples: list[Any]) -> None:
        super().__init__(content.size, content)
        self._samples = samples

    def fetch(self, request: Request, runner: StageRunner) -> list[Any]:
        return self._samples


class LaneJob:
    """A `LoadJob` that a cluster may divide."""

    def __init__(self, job: LoadJob) -> None:
        self._job = job

    def __call__(self, work: LoadTask | _Slice | _Join) -> LoadResult:
        if isinstance(work, _Slice):
            return dataclasses.replace(self._job, collate=list, map_batch=None)(work.task)
        return self._join(work) if isinstance(work, _Join) else self._job(work)

    def blame(self, work: LoadTask | _Slice | _Join, stage: int, sample: int) -> str:
        return self._job.blame(work if isinstance(work, LoadTask) else work.task, stage, sample)

    def split(self, task: LoadTask, ways: int) -> list[_Slice] | None:
        rows = task.rows
        # Under `split_by` each field has rows of its own.
        if len(task.parts) > 1 or task.parts[0].fields is not None or len(rows.ids) < 2:
            return None
        ways = min(ways, len(rows.ids))
        edges = [len(rows.ids) * way // ways for way in range(ways + 1)]
        return [
            _Slice(LoadTask(rows.cut(a, b), [BatchSpec(0, b - a, False, None)])) for a, b in itertools.pairwise(edges)
        ]

    def join(self, task: LoadTask, results: list[LoadResult]) -> _Join:
        return _Join(task, results)

    def _join(self, work: _Join) -> LoadResult:
        samples: list[Any] = []
        replaced = []
        for result in work.slices:
            replaced += [one._replace(row=len(samples) + one.row) for one in result.replaced]
            samples += result.batches[0]
        job = dataclasses.replace(self._job, content=_LoadedSamples(self._job.content, samples))
        batches, _, trace, notes = job(work.task._replace(replaced=replaced))
        stages: dict[int, float] = {}
        for earlier in (result.trace for result in work.slices):
            # The report takes the span of a trace for the time that workers spent on the task.
            trace.started -= earlier.ended - earlier.started
            trace.cpu += earlier.cpu
            trace.slowest += earlier.slowest
            for stage, seconds in earlier.stages.items():
                stages[stage] = stages.get(stage, 0.0) + seconds
        trace.stages = stages | trace.stages | {COLLATE: stages[COLLATE] + trace.stages[COLLATE]}
        for result in work.slices:
            notes = result.notes | notes
        return LoadResult(batches, replaced, trace, notes)
