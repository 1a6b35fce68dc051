"""A chunk: some consecutive records of a lane, which a worker takes through a stream's `filter` and `pack`."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from feedline.dataset._origin import Origin, RecordOrigin
from feedline.dataset._request import Request
from feedline.dataset._runner import StageRunner
from feedline.dataset._stream import Bundle
from feedline.dataset._stream_stages import DROPPED, ChunkItem, Gathering
from feedline.dataset._token_run import TokenRun
from feedline.dataset._tree import get_children, is_tensor
from feedline.errors import SampleError
from feedline.plan._types import Keys

_ROW_IDS = 1 << 32
_OBJECT_BYTES = 64
_WEIGHED_ROWS = 4


class Chunk(NamedTuple):
    stage: int  # the number of the last `Gathering`
    bundle: Bundle
    places: list[RecordOrigin]
    keys: Keys


class Failure(NamedTuple):
    """Something that was left out: a record, or the rest of a shard."""

    at: int
    message: str
    stage: str | None


class ChunkRows(NamedTuple):
    """What a chunk adds to its lane. A lane counts rows, or tokens if its rows run on from chunk to chunk."""

    rows: list[tuple[Any, Origin]] | TokenRun
    count_added: int
    # The records from which the lane can go on, and the count before each.
    records: list[int]
    counts: list[int]
    failures: list[Failure]  # each at the count before it
    nbytes: int


def run_chunk(chunk: Chunk, stage: Gathering | None, runner: StageRunner) -> ChunkRows:
    items, failures = [], []
    for record, (value, place, key) in enumerate(zip(chunk.bundle(), chunk.places, chunk.keys.tolist(), strict=True)):
        if isinstance(value, SampleError):
            failures.append(Failure(record, f"{place} failed in reading: {value}", "reading"))
        else:
            items.append(ChunkItem(value, place, key, record))
    rows: list[tuple[Any, Origin]] | TokenRun
    if stage is not None:
        items = _examined(stage, items, runner, failures)
    if stage is not None and stage.row_tokens:
        rows = TokenRun([item.value for item in items], [item.origin for item in items])
        counts, nbytes = rows.bounds, rows.nbytes
    else:
        items = items if stage is None else stage.gather(items)
        rows, counts = [(item.value, item.origin) for item in items], list(range(len(items) + 1))
        nbytes = (
            sum(_weigh(value) for value, _ in rows[:_WEIGHED_ROWS]) * len(rows) // min(len(rows) or 1, _WEIGHED_ROWS)
        )
    records = [0] if stage is not None and stage.closed_chunks else [item.record for item in items]
    failures.sort(key=lambda failure: failure.at)
    before = np.searchsorted(records, [failure.at for failure in failures]).tolist() if failures else []
    is_closed = stage is not None and stage.closed_chunks is not None
    failures = [one._replace(at=0 if is_closed else counts[at]) for one, at in zip(failures, before, strict=True)]
    return ChunkRows(rows, counts[-1], records, counts[: len(records)], failures, nbytes)


def _examined(
    stage: Gathering, items: list[ChunkItem], runner: StageRunner, failures: list[Failure]
) -> list[ChunkItem]:
    if stage.below is not None:
        items = stage.below.gather(_examined(stage.below, items, runner, failures))
    if not items:
        return []
    # A document's id is its place in the chunk, by which a worker that dies is blamed. Packed rows lie past those.
    numbers = [
        item.record if isinstance(item.origin, RecordOrigin) else _ROW_IDS + row for row, item in enumerate(items)
    ]
    runner.items = {number: item.value for number, item in zip(numbers, items, strict=True)}
    runner.origins = {number: item.origin for number, item in zip(numbers, items, strict=True)}
    ids, keys = np.array(numbers), np.array([item.key for item in items], np.uint64)

    def examine(request: Request) -> list[Any]:
        samples = stage.children[0].fetch(request, runner)
        return list(runner.call_each(stage, request, stage.examine, samples, user=stage.is_users))

    request = Request(ids, keys, keys, ids)
    try:
        results = examine(request)
    except SampleError:
        results = []
        for row, item in enumerate(items):
            try:
                results += examine(request.take(slice(row, row + 1)))
            except SampleError as error:
                results.append(DROPPED)
                failures.append(Failure(item.record, str(error), error.stage))
    pairs = zip(results, items, strict=True)
    return [ChunkItem(value, item.origin, item.key, item.record) for value, item in pairs if value is not DROPPED]


def _weigh(value: Any) -> int:
    """Roughly the bytes that a sample holds."""
    if isinstance(value, np.ndarray) or is_tensor(value):
        return int(value.nbytes)
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, list):
        return len(value) * _weigh(value[0]) if value else 0
    if (children := get_children(value)) is not None:
        return sum(map(_weigh, itertools.islice(children.values(), 256)))
    if isinstance(size := getattr(value, "size", None), tuple) and len(size) == 2:  # a Pillow image
        return int(4 * size[0] * size[1])
    return _OBJECT_BYTES
