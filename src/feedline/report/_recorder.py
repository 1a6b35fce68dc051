"""Running totals of where a loader's time goes, and the report that is made from them."""

import heapq
from collections import defaultdict, deque
from collections.abc import Mapping

from feedline.report._report import Report, SlowSample, StageTime
from feedline.report._stage_names import OTHER, ReportedStage, StageName, stage_names
from feedline.report._timeline import YieldTimes, make_events
from feedline.report._trace import STAGE_LABELS, Trace
from feedline.report._verdict import Limits, Pace, find_costliest, judge

_KEPT = 2000  # recent tasks and batches that a saved trace shows
_SLOWEST = 5


class Recorder:
    """Keeps totals and a bounded history. `task` and `batch` run for every batch, so they only add and append."""

    def __init__(self) -> None:
        self._loaded = self._rows = self._batches = self._steps = self._ready = self._queued = 0
        self._busy = self._cpu = self._startup = self._waited = self._stepped = 0.0
        self._last_got: float | None = None
        self.limits = Limits()
        self._stages: dict[int, float] = {}
        self._slowest: dict[tuple[int, int], float] = {}
        self._slow_enough = 0.0
        self._traces: deque[Trace] = deque(maxlen=_KEPT)
        self._yields: deque[YieldTimes] = deque(maxlen=_KEPT)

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
        names = {number: StageName(label) for number, label in STAGE_LABELS.items()} | stage_names(stages)
        totals: dict[StageName, float] = defaultdict(float)
        for stage, seconds in list(self._stages.items()):
            totals[names.get(stage, OTHER)] += seconds
        rows, busy = max(self._rows, 1), max(self._busy, sum(totals.values()), 1e-9)
        times = tuple(StageTime(str(name), seconds, seconds / busy, seconds / rows) for name, seconds in totals.items())
        slowest = tuple(
            SlowSample(stages[stage].describe(sample), str(names.get(stage, OTHER)), seconds)
            for (stage, sample), seconds in sorted(self._slowest.items(), key=lambda item: -item[1])
            if stage in stages
        )
        pace = Pace(
            wait=self._waited / max(self._batches - 1, 1),
            step=self._stepped / max(self._steps, 1),
            load=busy / max(self._loaded, 1),
            cpu=self._cpu / max(self._loaded, 1),
        )
        bottleneck, verdict = None, "too few batches have been loaded to tell what is slow"
        if self._batches > 1 and times:
            top, seconds = find_costliest(totals)
            active = self.limits.workers or workers
            bottleneck, verdict = judge(pace, top, seconds / busy, active, backend, self.limits.batches)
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
            _events=make_events(list(self._yields), self._traces.copy(), names),
        )

    def _note_slow(self, seconds: float, stage: int, sample: int) -> None:
        slowest = self._slowest | {(stage, sample): max(seconds, self._slowest.get((stage, sample), 0.0))}
        self._slowest = dict(heapq.nlargest(_SLOWEST, slowest.items(), key=lambda item: item[1]))
        if len(self._slowest) == _SLOWEST:
            self._slow_enough = min(self._slowest.values())
