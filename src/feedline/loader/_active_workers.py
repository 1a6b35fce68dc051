"""How many workers are worth using. Each one that has run a task keeps megabytes of its own, and competes for a CPU."""

from collections.abc import Collection

from feedline.report._trace import Trace
from feedline.workers._cpus import usable_cpus
from feedline.workers._system import count_waits


class WaitTimer:
    """Times how long this thread waits, from now on, for anything but a CPU."""

    def __init__(self) -> None:
        self._waits, self._queued = count_waits()

    def record(self, trace: Trace) -> None:
        waits, queued = count_waits()
        if waits > self._waits:
            trace.waited = max(0.0, trace.ended - trace.started - trace.cpu - (queued - self._queued))


class ActiveWorkers:
    """`count` is two for each CPU while tasks only compute, and grows with the share of their time that they wait."""

    def __init__(self, workers: int) -> None:
        self._workers, self.cpus = workers, usable_cpus()
        self.count = min(workers, 2 * self.cpus)

    def note(self, traces: Collection[Trace]) -> None:
        waited, computed = sum(trace.waited for trace in traces), sum(trace.cpu for trace in traces)
        self.count = min(self._workers, round(2 * self.cpus * (1 + waited / max(computed, 1e-6))))
