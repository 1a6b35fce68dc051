"""What a worker records about one task, for the report."""

from dataclasses import dataclass, field

# Stage numbers. Those of a dataset's own stages are random, and never equal these.
COLLATE = 1
MAP_BATCH = 4
STAGE_LABELS = {COLLATE: "collation", MAP_BATCH: "map_batch"}


@dataclass(slots=True)
class Trace:
    """Times are in seconds; `started` and `ended` are readings of `time.time()`."""

    worker: int
    rows: int
    started: float
    ended: float = 0.0
    cpu: float = 0.0
    yields: int = 1  # cheap batches share a task
    waited: float = 0.0  # for anything but a CPU; only a stream's chunks and the tasks of large batches measure it
    stages: dict[int, float] = field(default_factory=dict)  # each stage's own time, in order of first use
    slowest: list[tuple[float, int, int]] = field(default_factory=list)  # a few of (seconds, stage, sample)
