"""`pack` on a stream.

Under `mode="concat"` a lane counts tokens, and its rows run on from chunk to chunk, so that none is padded. Best-fit
rows, and rows that a `filter` must see, are made within closed chunks.
"""

import contextlib
import itertools
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from feedline.dataset._chunk import Chunk, Failure, run_chunk
from feedline.dataset._columns import Columns
from feedline.dataset._content import Content
from feedline.dataset._origin import PackedOrigin
from feedline.dataset._pack_options import PackOptions
from feedline.dataset._request import Request
from feedline.dataset._runner import StageRunner
from feedline.dataset._stream import Stream
from feedline.dataset._stream_stages import DROPPED, ChunkItem, Gathering
from feedline.dataset._token_fields import ADDED, PROBED_DOCUMENTS, PackedFields, blank_rows, is_blank
from feedline.dataset._token_run import Document, RowPieces, TokenRun
from feedline.dataset._tree import copy_sample, field_of
from feedline.errors import ConfigError, SampleError
from feedline.plan import _packing
from feedline.plan._keys import fold, fold_each
from feedline.workers._context import NO_SAMPLE
from feedline.workers._generators import preserve_globals

# The size of a closed chunk decides which documents share a row, so these are part of the stored order.
_CLOSED_ROWS = 64
_TOKEN_BYTES = 4

_PROBED_TOKENS = 4096  # no field is this long by chance
_PROBED_RECORDS = 1_000
_MOST_PROBED_RECORDS = 100_000
_MOST_PROBE_FAILURES = 100


def pack_stream(content: Content, stream: Stream, options: PackOptions) -> "StreamPacked":
    with preserve_globals():
        fields = PackedFields(_probes(content, stream, options.field), options)
    if fields.dropped:
        warnings.warn(fields.describe_dropped(fields.dropped), stacklevel=3)
    return StreamPacked(content, options, fields)


def _probes(content: Content, stream: Stream, field: str) -> list[Any]:
    """The first few documents that are not empty. Those that fail are left for the loader to report or skip."""
    samples, failures, seen, tokens, stage = list[Any](), list[Failure](), 0, 0, Gathering(content)
    with contextlib.closing(record for record in stream.peek()) as records:
        while seen < (_PROBED_RECORDS if samples else _MOST_PROBED_RECORDS) and len(failures) < _MOST_PROBE_FAILURES:
            if len(samples) >= PROBED_DOCUMENTS or tokens >= _PROBED_TOKENS:
                break
            if not (some := list(itertools.islice(records, 1 + seen // 4))):
                break
            keys = fold_each(fold("probe"), np.arange(seen, seen := seen + len(some)))
            chunk = Chunk(stage.number, stream.bundle(some), [record.place for record in some], keys)
            result = run_chunk(chunk, stage, StageRunner(seeded=stage.needs_seeds))
            failures += result.failures
            assert isinstance(result.rows, list)
            for sample, _ in result.rows:
                if not (isinstance(sample, Mapping) and field in sample and is_blank(sample[field])):
                    samples.append(sample)
                    with contextlib.suppress(TypeError, LookupError):
                        tokens += len(sample[field])
    if samples:
        return samples[:PROBED_DOCUMENTS]
    if failures:
        raise SampleError(failures[0].message)
    raise ConfigError(f"the stream's first {seen:,} samples leave no document to pack; check its files and its filter")


class StreamPacked(Gathering):
    label = "packing"

    def __init__(self, content: Content, options: PackOptions, fields: PackedFields) -> None:
        super().__init__(content)
        self._options, self._fields = options, fields
        self.words = f".pack({options.length}, {options.mode}, {options.overlong})"
        if options.mode == "best_fit":
            self.closed_chunks = self.chunks_for_rows()
        else:
            self.row_tokens = options.length

    def chunks_for_rows(self) -> tuple[int, int]:
        """A record counts for a row at most, since its bytes may be those of an image."""
        row_bytes = _TOKEN_BYTES * self._options.length
        return _CLOSED_ROWS * row_bytes, row_bytes

    def classes(self) -> None:
        return None

    def examine(self, sample: Any) -> Any:
        options, fields = self._options, self._fields
        length = len(tokens) if (tokens := field_of(sample, options.field)) is not None else 0
        if not length:
            return DROPPED
        if length > options.length and options.overlong == "error":
            raise SampleError(
                f"it has {length:,} tokens, more than length={options.length}; "
                'raise length, filter such documents out, or use overlong="split" or "truncate"'
            )
        if not fields.known.issuperset(sample):
            fields.check_others(sample, length, lambda: "it")
        used, values = min(length, options.length) if options.overlong == "truncate" else length, []
        for name, field in fields.per_token.items():
            array = np.asarray(field_of(sample, name))
            if array.shape != (length, *field.shape):
                raise SampleError(
                    f"it has {length} tokens and the shape {array.shape} in {name!r}; "
                    "give each per-token field one value for each token"
                )
            values.append(array[:used].astype(field.dtype, casting="same_kind", copy=False))
        return Document(used, values, fields.kept_values(sample))

    def gather(self, items: list[ChunkItem]) -> list[ChunkItem]:
        run, length = TokenRun([item.value for item in items], [item.origin for item in items]), self._options.length
        rows: list[ChunkItem] = []
        for spans in _best_fit(run, length) if self._options.mode == "best_fit" else _end_to_end(run, length):
            row, origin = RowPieces([], [], []), PackedOrigin([])
            for start, stop in spans:
                run.cut(start, stop, row, origin)
            rows.append(ChunkItem(row, origin, fold(items[0].key, "row", len(rows)), items[0].record))
        return rows

    def fetch(self, request: Request, runner: StageRunner) -> Iterable[Any]:
        runner.context.mark(self.number, NO_SAMPLE)
        began, length, fields = time.perf_counter(), self._options.length, self._fields.per_token
        rows: list[RowPieces] = [runner.items[item] for item in request.origin.tolist()]
        counts = np.array([count for row in rows for count in row.counts], np.int64)
        segments = np.array([len(row.counts) for row in rows])
        owners, before = np.repeat(np.arange(len(rows)), segments), np.cumsum(counts) - counts
        places = owners * length + before - np.repeat(before[np.cumsum(segments) - segments], segments)
        is_full = counts.sum() == len(rows) * length
        columns: dict[str, Any] = {}
        for number, (name, field) in enumerate(fields.items()):
            columns[name] = array = blank_rows(field, len(rows), length, filled=not is_full)
            flat = array.reshape(-1, *field.shape)
            for start, row in zip(itertools.count(0, length), rows):
                for run in row.values:
                    flat[start : (start := start + len(run[number]))] = run[number]
            if field.first is not None:
                flat[places] = field.first
        columns |= {name: blank_rows(None, len(rows), length) for name in ADDED}
        _packing.number_tokens(owners, places, counts, *(columns[name].reshape(-1) for name in ADDED))
        for number, name in enumerate(self._options.keep):
            columns[name] = [[copy_sample(kept[number]) for kept in row.kept] for row in rows]
        runner.record(self.number, time.perf_counter() - began, 0.0, NO_SAMPLE)
        return Columns._of(columns, len(rows))


def _end_to_end(run: TokenRun, length: int) -> Iterator[list[tuple[int, int]]]:
    return ([(start, min(start + length, run.bounds[-1]))] for start in range(0, run.bounds[-1], length))


def _best_fit(run: TokenRun, length: int) -> Iterator[list[tuple[int, int]]]:
    for pieces, firsts in _packing.best_fit_plan(np.diff(run.bounds), length, truncate=False):
        spans = [
            (run.bounds[document] + start, run.bounds[document] + min(start + length, whole))
            for document, start, whole in pieces.tolist()
        ]
        yield from (spans[first:last] for first, last in itertools.pairwise([*firsts.tolist(), len(spans)]))
