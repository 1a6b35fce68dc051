"""Names the bottleneck, and its remedy."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping

from feedline.report._report import format_duration
from feedline.report._stage_names import StageName
from feedline.topology._machine import cpu_share

_KEEPS_UP = 0.05  # a trainer that waits for less than this share of its time is not held back


@dataclasses.dataclass(frozen=True)
class Pace:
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


@dataclasses.dataclass(frozen=True)
class Limits:
    """What large batches have made the loader hold itself to."""

    batches: int | None = None  # in flight
    workers: int | None = None  # in use


def find_costliest(totals: Mapping[StageName, float]) -> tuple[str, float]:
    """A step that several branches have counts as one, unless a single branch takes most of its time."""
    steps: dict[str, float] = defaultdict(float)
    for name, seconds in totals.items():
        steps[name.step] += seconds
    step = max(steps, key=steps.__getitem__)
    worst = max((name for name in totals if name.step == step), key=totals.__getitem__)
    return (str(worst), totals[worst]) if totals[worst] >= 2 / 3 * steps[step] else (step, steps[step])


def judge(pace: Pace, top: str, share: float, workers: int, backend: str, held_to: int | None) -> tuple[str, str]:
    """The bottleneck, and a sentence that gives it with its remedy. `held_to` batches fit the memory budget."""
    needed = math.ceil(pace.load / max(pace.step, 1e-9))
    waits = f"the trainer waits {pace.wait_share:.0%} of its time"
    if pace.wait_share < _KEEPS_UP:
        spare = f"; about {_format_workers(needed + 1)} would do" if 2 * (needed + 1) <= workers else ""
        return "training step", f"the training step sets the pace: {waits}, so the loader keeps up{spare}"
    if needed <= workers and pace.wait_share < 5 * _KEEPS_UP:
        return "training step", (
            f"the training step mostly sets the pace: the workers keep up on average, yet {waits}; "
            "raise `prefetch`, and leave the trainer a CPU of its own"
        )
    busy = pace.load / (max(workers, 1) * pace.period)
    if workers and busy < 0.5 and pace.load < 2e-3:
        return "hand-over", (
            f"{waits}, but a batch takes only {format_duration(pace.load)} to load, so the cost is in handing it over; "
            "use larger batches, or try workers=0"
        )
    takes = f"{top} takes {share:.0%} of worker time"
    if workers and (busy < 0.5 or needed <= workers):
        idle = f"{waits} though workers are idle for {max(0.0, 1 - busy):.0%} of theirs"
        if held_to is not None:
            return top, (
                f"{idle}, since the batches are so large that only {held_to} are in flight; {takes}; "
                "raise `prefetch` if there is memory for more, or move work from `collate` and `map_batch` to a `map`"
            )
        return top, f"{idle}, so batches come unevenly; {takes}; raise `prefetch`, and look at the slowest samples"
    if pace.step < 0.01 * pace.period:
        remedy = "the loop does almost no work of its own, so this is the loader's top speed"
    else:
        remedy = f"about {_format_workers(needed)} would keep up"
        cpus, wanted = cpu_share(), math.ceil(pace.cpu / pace.step)
        if backend != "ray" and wanted > cpus:
            remedy += (
                f', but they need {wanted} CPUs and this rank has {cpus}: make that stage cheaper, or use backend="ray"'
            )
    if pace.cpu < 0.5 * pace.load:
        causes = "storage, a busy CPU or the GIL" if backend == "thread" else "storage or a busy CPU"
        remedy += f". Workers compute for only {pace.cpu / pace.load:.0%} of that time, and may be waiting for {causes}"
    return top, f"{waits}; {takes}; {remedy}"


def _format_workers(workers: int) -> str:
    return "1 worker" if workers == 1 else f"{workers} workers"
