"""What the trainer sends to a worker, and what comes back."""

from typing import Any, NamedTuple

from feedline.loader._footprint import Footprint
from feedline.report._trace import Trace
from feedline.schedule._base import Rows
from feedline.topology._shard import FieldRows


class BatchLabel(NamedTuple):
    """What a yield's info says that its rows do not."""

    real_rows: int  # filler follows them
    global_rows: int
    epoch: int
    step: int
    micro: int


class BatchSpec(NamedTuple):
    """The rows of a task that make one yield."""

    start: int
    stop: int
    empty: bool  # the one row is only a model for a batch of none
    fields: FieldRows | None
    label: BatchLabel | None = None  # where anything asks for the info


class Replacement(NamedTuple):
    row: int  # in the task
    sample_id: int
    message: str
    stage: str | None


class LoadTask(NamedTuple):
    rows: Rows
    parts: list[BatchSpec]


class LoadResult(NamedTuple):
    batches: list[Any]
    replaced: list[Replacement]
    traces: list[Trace]  # those of its slices, if it was cut, and last its own
    notes: dict[str, str]  # warnings, by topic
    footprint: Footprint | None = None  # most tiny batches leave it out
