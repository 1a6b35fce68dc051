"""A chunk: some consecutive records of a lane, which a worker takes through a stream's `filter` and `pack`."""

import array
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.dataset._columns import Columns
from feedline.dataset._origin import Origins, OriginTable
from feedline.dataset._records import Bundle
from feedline.dataset._request import Request
from feedline.dataset._runner import StageRunner
from feedline.dataset._stream_stages import ChunkItems, Gathering
from feedline.dataset._token_run import TokenRun
from feedline.dataset._tree import get_children, is_tensor
from feedline.errors import SampleError
from feedline.plan._types import Keys

_OBJECT_BYTES = 64
_WEIGHED_ROWS = 4


class Chunk(NamedTuple):
    stage: int  # the number of the last `Gathering`
    bundle: Bundle
    origins: OriginTable
    keys: Keys


class Failure(NamedTuple):
    """Something that was left out: a record, or the rest of a shard."""

    at: int
    message: str
    stage: str | None


class ChunkRows(NamedTuple):
    """What a chunk adds to its lane. A lane counts rows, or tokens if its rows run on from chunk to chunk."""

    rows: list[Any] | TokenRun
    origins: Origins  # of the rows, or of the run's documents
    count_added: int
    # The records from which the lane can go on, and the count before each.
    records: Sequence[int]
    counts: Sequence[int]
    failures: list[Failure]  # each at the count before it
    nbytes: int


def run_chunk(chunk: Chunk, stage: Gathering | None, runner: StageRunner) -> ChunkRows:
    samples = chunk.bundle()
    items = ChunkItems(samples, np.arange(len(chunk.keys)), chunk.keys, chunk.origins)
    bad = [] if isinstance(samples, Columns) else [row for row, one in enumerate(samples) if type(one) is SampleError]
    failures = [Failure(row, f"{chunk.origins[row]} failed in reading: {samples[row]}", "reading") for row in bad]
    if bad:
        items = items.keep(np.delete(items.ids, bad))
    if stage is not None:
        items = _selected(stage, items, runner, failures)
    rows: list[Any] | TokenRun
    counts: Sequence[int]
    if stage is not None and stage.row_tokens:
        rows = stage.join(items.samples)
        counts, nbytes = rows.bounds, sum(map(len, rows.values)) + _weigh(rows.kept)
    else:
        items = items if stage is None else stage.gather(items)
        rows = list(items.samples)
        counts, nbytes = range(len(rows) + 1), _weigh(rows)
    if stage is not None and stage.closed_chunks:
        records, places = [0], [0] * len(failures)
    else:
        failures.sort(key=lambda failure: failure.at)
        records, places = items.ids.tolist(), [counts[int(items.ids.searchsorted(one.at))] for one in failures]
    failures = [failure._replace(at=place) for failure, place in zip(failures, places, strict=True)]
    return ChunkRows(
        rows, items.origins, counts[-1], array.array("q", records), counts[: len(records)], failures, nbytes
    )


def _selected(stage: Gathering, items: ChunkItems, runner: StageRunner, failures: list[Failure]) -> ChunkItems:
    if stage.below is not None:
        items = stage.below.gather(_selected(stage.below, items, runner, failures))
    if not len(items.ids):
        return items
    runner.items, runner.origins = items, items

    def select(request: Request) -> tuple[Any, Any]:
        return stage.select(stage.children[0].fetch(request, runner), request, runner)

    request = Request(items.ids, items.keys, items.keys, items.ids)
    try:
        rows, samples = select(request)
    except SampleError:
        rows, samples = [], []
        for row, sample in enumerate(items.ids.tolist()):
            try:
                samples += (found := select(request.take(slice(row, row + 1)))[1])
                rows += [row] * len(found)
            except SampleError as error:
                failures.append(Failure(sample, str(error), error.stage))
    return items.keep(np.array(rows, np.int64), samples)


def _weigh(value: Any) -> int:
    """Roughly the bytes that a value holds."""
    if isinstance(value, np.ndarray) or is_tensor(value):
        return int(value.nbytes)
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, list):
        some = value[:_WEIGHED_ROWS]
        return sum(map(_weigh, some)) * len(value) // max(len(some), 1)
    if (children := get_children(value)) is not None:
        return sum(map(_weigh, itertools.islice(children.values(), 256)))
    if isinstance(size := getattr(value, "size", None), tuple) and len(size) == 2:  # a Pillow image
        return int(4 * size[0] * size[1])
    return _OBJECT_BYTES
