"""What a worker does with a task: fetch the rows, replace those that fail, collate, and map the batch."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from feedline._retry import LOCAL_RETRIES, TransientError, retry
from feedline.batching._replacements import find_replacements
from feedline.collation._by_field import collate_by_field, load_by_field
from feedline.collation._default import StackError, stack, truncate_to_empty
from feedline.collation._pad import PadCollate
from feedline.collation._stacker import Stacker
from feedline.dataset._columns import Columns, materialize
from feedline.dataset._content import Content
from feedline.dataset._form import Form
from feedline.dataset._joined import first_id_of
from feedline.dataset._ownership import own_mapped_batch
from feedline.dataset._request import Projection, Request
from feedline.dataset._runner import StageRunner
from feedline.errors import ConfigError, FeedlineError, SampleError, SourceError
from feedline.loader._footprint import Footprint, measure, weigh_rows
from feedline.loader._info import make_info
from feedline.loader._surveyor import Surveyor
from feedline.loader._task import BatchSpec, LoadResult, LoadTask, Replacement
from feedline.plan._keys import fold
from feedline.plan._types import Ids
from feedline.report._trace import COLLATE, MAP_BATCH, STAGE_LABELS, Trace
from feedline.topology._shard import FieldRows
from feedline.workers._context import NO_SAMPLE, collect_notes, current
from feedline.workers._generators import preserve_globals, seed_globals, torch_generator

T = TypeVar("T")

# Each footprint costs the trainer time, so of tiny batches that are quickly made only a few report theirs.
_TINY_BYTES, _UNREPORTED_TASKS, _LONG_SECONDS = 1 << 18, 31, 0.005
_NO_REPLACEMENT = "no other sample can take its place in the batch, so leave it out with `select` or `filter`"
_NOT_REPLACED = (
    'on_error="replace" cannot cover this, because which rows share a batch depends on the topology; '
    "to have such a sample replaced, raise an exception for it in a `map`"
)


def _format_ids(ids: Ids) -> str:
    return "samples " + ", ".join(map(str, ids[:8].tolist())) + (f" and {len(ids) - 8} more" if len(ids) > 8 else "")


def run_seeded(attempt: Callable[[], T], *, seeded: bool, inline: bool) -> tuple[T, dict[str, str]]:
    """The result of a task's work, tried again after a transient error, and the warnings that arose."""
    with collect_notes() as notes, preserve_globals() if seeded and inline else contextlib.nullcontext():
        try:
            had_torch = torch_generator() is not None
            result = retry(attempt)
            if seeded and not had_torch and torch_generator() is not None:
                result = retry(attempt)  # user code imported torch on the way, and may have drawn from it unseeded
        except TransientError as error:
            raise SourceError(f"{error} (tried {LOCAL_RETRIES + 1} times)") from error.__cause__
    return result, notes


@dataclasses.dataclass
class LoadJob:
    content: Content
    collate: Callable[[list[Any]], Any] | None
    map_batch: Callable[[Any, Any], Any] | None
    seeded: bool
    inline: bool
    replace: bool
    revisits: bool  # whether a worker's machine meets most samples again in the next pass
    form: Form
    surveyor: Surveyor
    _unreported: int = 0

    def __call__(self, task: LoadTask) -> LoadResult:
        return self.run(task, LoadAttempt.load)[1]

    def run(self, task: LoadTask, work: "Callable[[LoadAttempt], T]") -> tuple[T, LoadResult]:
        """Does `work`, which is all of a task or a part of it, and times it."""
        context = current()
        context.pass_number, context.revisits = task.rows.pass_number, self.revisits
        trace, cpu = Trace(context.worker, len(task.rows.ids), time.time()), time.thread_time()

        def attempt() -> "tuple[LoadAttempt, float, T, float]":
            return (loading := LoadAttempt(self, task)), time.perf_counter(), work(loading), time.perf_counter()

        (loading, start, value, stop), notes = run_seeded(attempt, seeded=self.seeded, inline=self.inline)
        trace.ended, trace.cpu = time.time(), time.thread_time() - cpu
        times, trace.yields = loading.runner.times, len(task.parts)
        trace.stages = times | {COLLATE: max(0.0, stop - start - sum(times.values()))}
        trace.slowest = list(loading.runner.slowest.values())
        footprint = None if self.inline or not loading.batches else self._measure(loading, stop - start)
        return value, LoadResult(loading.batches, loading.replaced, [trace], notes, footprint)

    def _measure(self, loading: "LoadAttempt", seconds: float) -> Footprint | None:
        inputs = 0 if loading.samples is None else weigh_rows(loading.samples) // len(loading.batches)
        footprint = measure(loading.batches[0], inputs)
        is_tiny = footprint.batch + inputs < _TINY_BYTES
        if is_tiny and self._unreported > 0 and seconds < _LONG_SECONDS:
            self._unreported -= 1
            return None
        self._unreported = _UNREPORTED_TASKS if is_tiny else 0
        return footprint

    def blame(self, task: LoadTask, stage: int, sample: int) -> str:
        found = next((node for node in self.content.walk() if node.number == stage), None)
        who = _format_ids(task.rows.ids) if found is None or sample == NO_SAMPLE else found.describe(sample)
        if found is not None and sample != NO_SAMPLE and task.rows.origins:
            who = str(task.rows.origins.get(sample + first_id_of(found, self.content), who))
        label = found.label if found else STAGE_LABELS.get(stage)
        return f"{who} in {label}" if label else who


class LoadAttempt:
    """One try at a task."""

    def __init__(self, job: LoadJob, task: LoadTask) -> None:
        self._job, self._rows, self._parts = job, task.rows, task.parts
        self._request = Request(task.rows.ids, task.rows.keys, task.rows.passes, task.rows.ids)
        self.runner = StageRunner(seeded=job.seeded, items=task.rows.items)
        self.runner.origins = task.rows.origins or {}
        self.replaced: list[Replacement] = []
        self.batches: list[Any] = []
        self.samples: Any = None  # if the batches lie elsewhere in memory
        self._stacker: Stacker | None = None
        self._by_row = task.parts[0].fields is None  # whether collation sees a part's rows as they are

    def load(self) -> None:
        parts = self._parts
        if len(parts) == 1 and parts[0].fields is not None and not parts[0].empty:
            self._map_batches([self._by_field(parts[0].fields)], [], is_apart=False)
        else:
            samples = self.fetch(stack_early=len(parts) == 1 and self._job.collate is None)
            self.finish(samples, self._stacker)

    def finish(self, samples: Any, stacker: Stacker | None, *, is_apart: bool = False) -> None:
        """Makes the batches. `is_apart` says that even the default collation cannot use the samples' memory."""
        self._stacker = stacker
        batches = [self._collate_guarded(samples[part.start : part.stop], part) for part in self._parts]
        self._map_batches(batches, samples, is_apart=is_apart)

    def _map_batches(self, batches: list[Any], samples: Any, *, is_apart: bool) -> None:
        job = self._job
        if job.map_batch is not None:
            pairs = zip(batches, self._parts, strict=True)
            batches = [self._map_batch(job.map_batch, batch, part, samples) for batch, part in pairs]
        self.batches = batches
        if is_apart or job.collate is not None or job.map_batch is not None:
            self.samples = samples

    def _fetch_rows(self, request: Request) -> Iterable[Any]:
        return self._job.content.fetch(request, self.runner)

    def fetch(self, *, stack_early: bool) -> Any:
        count = len(self._request.ids)
        try:
            samples = self._fetch_rows(self._request)
            if not stack_early or isinstance(samples, Columns | np.ndarray):
                return materialize(samples)
            stacker = Stacker(self.runner.context.empty)
            samples, self._stacker = stacker.collect(samples, count), stacker
            return samples
        except SampleError:
            if not self._job.replace:
                raise
        return [self._sample_or_replacement(row) for row in range(count)]

    def _sample_or_replacement(self, row: int) -> Any:
        request = self._request.take(slice(row, row + 1))
        try:
            return materialize(self._fetch_rows(request))[0]
        except SampleError as error:
            key = int(request.keys[0])
            if (others := (self._rows.replacements or {}).get(key)) is None:
                ceiling = None if self._rows.ceilings is None else float(self._rows.ceilings[row])
                others = find_replacements(self._job.content, int(request.ids[0]), key, ceiling).tolist()
            for other in others:
                with contextlib.suppress(SampleError):
                    ids = np.array([other])
                    sample = materialize(self._fetch_rows(request._replace(ids=ids, origin=ids)))[0]
                    self.replaced.append(Replacement(row, other, str(error), error.stage))
                    return sample
            tried = f"the {len(others)} samples tried in its place failed too"
            error.args = (f"{error}; {tried if others else _NO_REPLACEMENT}",)
            raise

    def _by_field(self, split: FieldRows) -> Any:
        count = len(self._request.ids)
        # Whether a row is replaced must not depend on the fields that a rank keeps, so "replace" loads them all.
        if self._job.collate is None and not self._job.replace:

            def load(rows: Ids, wanted: Projection | None) -> Any:
                return materialize(self._fetch_rows(self._request.take(rows)._replace(wanted=wanted)))

            return self._guard(functools.partial(load_by_field, split, count, load, self._job.form), slice(None))
        samples = list(self.fetch(stack_early=False))

        def collate_rows(rows: Ids, chosen: list[Any]) -> Any:
            first = int(rows[0]) if chosen else 0
            return self._collate_guarded(chosen or samples[:1], BatchSpec(first, count, not chosen, None))

        return collate_by_field(split, samples, collate_rows)

    def _collate_guarded(self, samples: Any, part: BatchSpec) -> Any:
        return self._guard(lambda: self._collate(samples, part), slice(part.start, part.stop))

    def _guard(self, work: Callable[[], Any], rows: slice) -> Any:
        self.runner.context.mark(COLLATE, NO_SAMPLE)
        try:
            return work()
        except FeedlineError:
            raise
        except Exception as error:
            failure = SampleError(
                f"{_format_ids(self._rows.ids[rows])} failed in collation: {type(error).__name__}: {error}"
            )
            if isinstance(error, StackError) and self._by_row:
                row = rows.start + error.row
                sample = next((one.sample_id for one in self.replaced if one.row == row), int(self._rows.ids[row]))
                name = self.runner.origins.get(sample) or self._job.content.describe(sample)
                failure = SampleError(f"{name} failed in collation: {error}")
                failure.id = sample
            if self._job.replace:
                failure.args = (f"{failure}. {_NOT_REPLACED}",)
            failure.stage = "collation"
            raise failure from error

    def _collate(self, samples: Any, part: BatchSpec) -> Any:
        fn = self._job.collate
        if fn is None:
            batch = stack(samples, stacker=self._stacker, form=self._job.form)
        elif isinstance(fn, PadCollate):
            batch = fn.collate(list(samples), self._job.form, self._job.surveyor)
        else:
            if self._job.seeded:
                seed_globals(fold(int(self._rows.keys[part.start]), "collate"))
            if part.empty:
                with contextlib.suppress(Exception):  # most collate functions cannot take an empty list
                    return fn([])
            batch = fn(list(samples))
        return truncate_to_empty(batch) if part.empty else batch

    def _map_batch(self, fn: Callable[[Any, Any], Any], batch: Any, part: BatchSpec, samples: Any) -> Any:
        try:
            return self._call_map_batch(fn, batch, part)
        except SampleError:
            if not part.empty:
                raise
        # As with `collate`, a function that cannot take zero rows gets one, and its result is cut to none.
        part = part._replace(empty=False, fields=None)
        batch = self._collate_guarded(samples[part.start : part.stop], part)
        return truncate_to_empty(self._call_map_batch(fn, batch, part))

    def _call_map_batch(self, fn: Callable[[Any, Any], Any], batch: Any, part: BatchSpec) -> Any:
        info, start = make_info(self._rows, part, self.replaced, keyed=True), time.perf_counter()
        ids = info.ids.copy()
        self.runner.context.mark(MAP_BATCH, NO_SAMPLE)
        if self._job.seeded:
            seed_globals(fold(int(self._rows.keys[part.start]), "map_batch"))
        try:
            result = own_mapped_batch(lambda: fn(batch, info), batch)
        except FeedlineError:
            raise
        except Exception as error:
            failure = SampleError(f"{_format_ids(ids)} failed in map_batch: {type(error).__name__}: {error}")
            failure.stage = STAGE_LABELS[MAP_BATCH]
            raise failure from error
        if result is None:
            raise ConfigError("map_batch returned None; it must return the batch, even if it changes it in place")
        self.runner.record(MAP_BATCH, time.perf_counter() - start, 0.0, NO_SAMPLE)
        return result
