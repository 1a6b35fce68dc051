"""Where a loader's time goes: running totals, and the report that is made from them."""

import dataclasses
import heapq
import json
import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

from feedline.report._stage_names import ReportedStage, StageName, stage_names
from feedline.report._trace import COLLATE, Trace
from feedline.workers._cpus import usable_cpus

_KEPT = 2000  # recent tasks and batches that a saved trace shows
_SLOWEST = 5
_KEEPS_UP = 0.05  # a trainer that waits for less than this share of its time is not held back
_OTHER = StageName("other")


@dataclasses.dataclass(frozen=True)
class StageTime:
    name: str
    seconds: float
    share: float  # of all the time that workers spent on tasks
    seconds_per_sample: float


@dataclasses.dataclass(frozen=True)
class SlowSample:
    sample: str
    stage: str
    seconds: float


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What a loader has done so far. The wait for the very first batch counts only as `startup_seconds`."""

    verdict: str
    bottleneck: str | None  # a stage's name, "training step" or "hand-over"; None until two batches have come
    backend: str
    workers: int
    batches: int
    samples: int  # loaded, which includes those loaded ahead
    samples_per_second: float
    startup_seconds: float
    wait_seconds: float
    step_seconds: float
    wait_share: float
    queue_fill: float  # the mean share of the prefetched tasks that were ready when the trainer asked
    cpu_seconds_per_sample: float
    stages: tuple[StageTime, ...]
    slowest: tuple[SlowSample, ...]
    _events: tuple[dict[str, Any], ...]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, fit for JSON."""
        figures = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del figures["_events"]
        return figures | {name: [dataclasses.asdict(row) for row in figures[name]] for name in ("stages", "slowest")}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the most recent tasks and steps as JSON that Perfetto and chrome://tracing open."""
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": self._events, "displayTimeUnit": "ms"}, file)

    def __repr__(self) -> str:
        width = max([20, *(len(stage.name) for stage in self.stages)])
        figures = {
            "workers": f"{self.workers} ({self.backend})",
            "batches": f"{self.batches:,}",
            "samples a second": f"{self.samples_per_second:,.0f}",
            "first batch": _duration(self.startup_seconds),
            "trainer waited": f"{self.wait_share:.1%}",
            "queue fill": f"{self.queue_fill:.0%}",
            "CPU per sample": _duration(self.cpu_seconds_per_sample),
        }
        lines = [f"{name:<{width}}  {value}" for name, value in figures.items()]
        if self.stages:
            lines += ["", f"{'stage':<{width}}  {'share':>6}  {'per sample':>10}  {'total':>9}"]
        for stage in self.stages:
            each, total = _duration(stage.seconds_per_sample), _duration(stage.seconds)
            lines.append(f"{stage.name:<{width}}  {stage.share:>6.1%}  {each:>10}  {total:>9}")
        if self.slowest:
            lines += ["", "slowest samples"]
            lines += [f"{_duration(slow.seconds):>9}  {slow.sample} in {slow.stage}" for slow in self.slowest]
        return "\n".join([*lines, "", self.verdict])


class Recorder:
    """Keeps totals and a bounded history. `task` and `batch` run for every batch, so they only add and append."""

    def __init__(self) -> None:
        self._loaded = self._rows = self._batches = self._steps = self._ready = self._queued = 0
        self._busy = self._cpu = self._startup = self._waited = self._stepped = 0.0
        self._last_got: float | None = None
        self._stages: dict[int, float] = {}
        self._slowest: dict[tuple[int, int], float] = {}
        self._slow_enough = 0.0
        self._traces: deque[Trace] = deque(maxlen=_KEPT)
        self._yields: deque[tuple[float | None, float, float, int]] = deque(maxlen=_KEPT)

    def task(self, trace: Trace) -> None:
        self._traces.append(trace)
        self._loaded += trace.yields
        self._rows += trace.rows
        self._cpu += trace.cpu
        self._busy += trace.ended - trace.started
        totals = self._stages
        for stage, seconds in trace.stages.items():
            totals[stage] = totals.get(stage, 0.0) + seconds
        for seconds, stage, sample in trace.slowest:
            if seconds > self._slow_enough and sample >= 0:
                self._note_slow(seconds, stage, sample)

    def batch(self, asked: float, got: float, ready: int, queued: int) -> None:
        """`asked` and `got` are readings of `perf_counter`; `ready` of the `queued` tasks had finished."""
        last, self._last_got = self._last_got, got
        self._yields.append((last, asked, got, ready))
        if self._batches:
            self._waited += got - asked
            self._ready += ready
            self._queued += queued
        else:
            self._startup = got - asked
        self._batches += 1
        if last is not None:
            self._stepped += asked - last
            self._steps += 1

    def pause(self) -> None:
        """A new loop starts, so the time since the last batch is no training step."""
        self._last_got = None

    def report(self, stages: Mapping[int, ReportedStage], *, workers: int, backend: str) -> Report:
        names = {COLLATE: StageName("collation")} | stage_names(stages)
        totals: dict[StageName, float] = defaultdict(float)
        for stage, seconds in list(self._stages.items()):
            totals[names.get(stage, _OTHER)] += seconds
        rows, busy = max(self._rows, 1), max(self._busy, sum(totals.values()), 1e-9)
        times = tuple(StageTime(str(name), seconds, seconds / busy, seconds / rows) for name, seconds in totals.items())
        slowest = tuple(
            SlowSample(stages[stage].describe(sample), str(names.get(stage, _OTHER)), seconds)
            for (stage, sample), seconds in sorted(self._slowest.items(), key=lambda item: -item[1])
            if stage in stages
        )
        pace = _Pace(
            wait=self._waited / max(self._batches - 1, 1),
            step=self._stepped / max(self._steps, 1),
            load=busy / max(self._loaded, 1),
            cpu=self._cpu / max(self._loaded, 1),
        )
        bottleneck, verdict = None, "too few batches have been loaded to tell what is slow"
        if self._batches > 1 and times:
            top, seconds = _costliest(totals)
            bottleneck, verdict = _judge(pace, top, seconds / busy, workers, backend)
        return Report(
            verdict=verdict,
            bottleneck=bottleneck,
            backend=backend,
            workers=workers,
            batches=self._batches,
            samples=self._rows,
            samples_per_second=self._rows / max(self._loaded, 1) / pace.period if pace.period else 0.0,
            startup_seconds=self._startup,
            wait_seconds=self._waited,
            step_seconds=self._stepped,
            wait_share=pace.wait_share,
            queue_fill=self._ready / max(self._queued, 1),
            cpu_seconds_per_sample=self._cpu / rows,
            stages=times,
            slowest=slowest,
            _events=self._events(names),
        )

    def _note_slow(self, seconds: float, stage: int, sample: int) -> None:
        slowest = self._slowest | {(stage, sample): max(seconds, self._slowest.get((stage, sample), 0.0))}
        self._slowest = dict(heapq.nlargest(_SLOWEST, slowest.items(), key=lambda item: item[1]))
        if len(self._slowest) == _SLOWEST:
            self._slow_enough = min(self._slowest.values())

    def _events(self, names: Mapping[int, StageName]) -> tuple[dict[str, Any], ...]:
        """The history in the Trace Event Format: track 0 is the trainer, and track i + 1 is worker i."""
        events: list[dict[str, Any]] = []
        free: dict[int, int] = defaultdict(int)  # where each track's last span ended

        def add(track: int, name: object, begin: int, end: int, **args: int) -> None:
            span = {"ph": "X", "pid": 1, "tid": track, "name": str(name), "ts": begin, "dur": end - begin, "args": args}
            events.append(span)

        def add_next(track: int, name: str, start: float, stop: float, **args: int) -> tuple[int, int]:
            """Perfetto drops spans that overlap, as rounding, a clock that is set, or a cluster's slices make them."""
            begin = max(round(start * 1e6), free[track])
            free[track] = end = max(round(stop * 1e6), begin)
            add(track, name, begin, end, **args)
            return begin, end

        to_wall = time.time() - time.perf_counter()
        for last, asked, got, ready in list(self._yields):
            if last is not None:
                add_next(0, "training step", last + to_wall, asked + to_wall)
            begin, _ = add_next(0, "wait", asked + to_wall, got + to_wall)
            events.append({"ph": "C", "pid": 1, "name": "queue", "ts": begin, "args": {"ready": ready}})
        for trace in sorted(self._traces.copy(), key=lambda trace: trace.ended):
            begin, end = add_next(trace.worker + 1, "batch", trace.started, trace.ended, rows=trace.rows)
            # Stages take turns sample by sample; the trace shows each one's total for the batch, end to end.
            for stage, seconds in trace.stages.items():
                stop = min(begin + round(seconds * 1e6), end)
                add(trace.worker + 1, names.get(stage, _OTHER), begin, stop)
                begin = stop
        for track in sorted({event["tid"] for event in events if "tid" in event}):
            name = f"worker {track - 1}" if track else "trainer"
            events.append({"ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": {"name": name}})
        return tuple(events)


@dataclasses.dataclass(frozen=True)
class _Pace:
    """Mean seconds for one batch."""

    wait: float  # the trainer, inside the loader
    step: float  # the trainer, outside it
    load: float  # a worker
    cpu: float  # the part of `load` spent on a CPU

    @property
    def period(self) -> float:
        return self.wait + self.step

    @property
    def wait_share(self) -> float:
        return self.wait / self.period if self.period else 0.0


def _costliest(totals: Mapping[StageName, float]) -> tuple[str, float]:
    """A step that several branches have counts as one, unless a single branch takes most of its time."""
    steps: dict[str, float] = defaultdict(float)
    for name, seconds in totals.items():
        steps[name.step] += seconds
    step = max(steps, key=steps.__getitem__)
    worst = max((name for name in totals if name.step == step), key=totals.__getitem__)
    return (str(worst), totals[worst]) if totals[worst] >= 2 / 3 * steps[step] else (step, steps[step])


def _judge(pace: _Pace, top: str, share: float, workers: int, backend: str) -> tuple[str, str]:
    """The bottleneck, and a sentence that gives it with its remedy."""
    needed = math.ceil(pace.load / max(pace.step, 1e-9))
    waits = f"the trainer waits {pace.wait_share:.0%} of its time"
    if pace.wait_share < _KEEPS_UP:
        spare = f"; about {_count(needed + 1)} would do" if 2 * (needed + 1) <= workers else ""
        return "training step", f"the training step sets the pace: {waits}, so the loader keeps up{spare}"
    if needed <= workers and pace.wait_share < 5 * _KEEPS_UP:
        return "training step", (
            f"the training step mostly sets the pace: the workers keep up on average, yet {waits}; "
            "raise `prefetch`, and leave the trainer a CPU of its own"
        )
    busy = pace.load / (max(workers, 1) * pace.period)
    if workers and busy < 0.5 and pace.load < 2e-3:
        return "hand-over", (
            f"{waits}, but a batch takes only {_duration(pace.load)} to load, so the cost is in handing it over; "
            "use larger batches, or try workers=0"
        )
    takes = f"{top} takes {share:.0%} of worker time"
    if workers and (busy < 0.5 or needed <= workers):
        return top, (
            f"{waits} though workers are idle for {max(0.0, 1 - busy):.0%} of theirs, so batches come unevenly; "
            f"{takes}; raise `prefetch`, and look at the slowest samples"
        )
    if pace.step < 0.01 * pace.period:
        remedy = "the loop does almost no work of its own, so this is the loader's top speed"
    else:
        remedy = f"about {_count(needed)} would keep up"
        cpus, wanted = usable_cpus(), math.ceil(pace.cpu / pace.step)
        if backend != "ray" and wanted > cpus:
            remedy += (
                f", but they need {wanted} CPUs and this process may use {cpus}: "
                'make that stage cheaper, or use backend="ray"'
            )
    if pace.cpu < 0.5 * pace.load:
        causes = "storage, a busy CPU or the GIL" if backend == "thread" else "storage or a busy CPU"
        remedy += f". Workers compute for only {pace.cpu / pace.load:.0%} of that time, and may be waiting for {causes}"
    return top, f"{waits}; {takes}; {remedy}"


def _count(workers: int) -> str:
    return "1 worker" if workers == 1 else f"{workers} workers"


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"
