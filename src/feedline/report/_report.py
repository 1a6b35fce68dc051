"""What `report()` returns."""

import dataclasses
import json
import os
from typing import Any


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
            "first batch": format_duration(self.startup_seconds),
            "trainer waited": f"{self.wait_share:.1%}",
            "queue fill": f"{self.queue_fill:.0%}",
            "CPU per sample": format_duration(self.cpu_seconds_per_sample),
        }
        lines = [f"{name:<{width}}  {value}" for name, value in figures.items()]
        if self.stages:
            lines += ["", f"{'stage':<{width}}  {'share':>6}  {'per sample':>10}  {'total':>9}"]
        for stage in self.stages:
            each, total = format_duration(stage.seconds_per_sample), format_duration(stage.seconds)
            lines.append(f"{stage.name:<{width}}  {stage.share:>6.1%}  {each:>10}  {total:>9}")
        if self.slowest:
            lines += ["", "slowest samples"]
            lines += [f"{format_duration(slow.seconds):>9}  {slow.sample} in {slow.stage}" for slow in self.slowest]
        return "\n".join([*lines, "", self.verdict])


def format_duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"
