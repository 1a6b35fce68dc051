"""What a worker records about one task, for the report."""

from dataclasses import dataclass, field

COLLATE = 1  # the stage number of collation; every other stage has a random one


@dataclass(slots=True)
class Trace:
    """Times are in seconds; `started` and `ended` are readings of `time.time()`."""

    worker: int
    rows: int
    started: float
    ended: float = 0.0
    cpu: float = 0.0
    yields: int = 1  # cheap batches share a task
    stages: dict[int, float] = field(default_factory=dict)  # each stage's own time, in order of first use
    slowest: list[tuple[float, int, int]] = field(default_factory=list)  # a few of (seconds, stage, sample)
