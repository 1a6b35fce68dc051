"""`pack` on a stream.

Under `mode="concat"` a lane counts tokens, and its rows run on from chunk to chunk, so that none is padded. Best-fit
rows, and rows that a `filter` must see, are made within closed chunks.
"""

import collections
import contextlib
import itertools
import math
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.dataset._chunk import Chunk, Failure, run_chunk
from feedline.dataset._columns import Columns, Ragged, materialize
from feedline.dataset._content import Content
from feedline.dataset._origin import Origin, PackedOrigin
from feedline.dataset._pack_options import PackOptions
from feedline.dataset._records import RecordTable
from feedline.dataset._request import Request
from feedline.dataset._runner import StageRunner
from feedline.dataset._stream import Stream
from feedline.dataset._stream_stages import ROW_IDS, ChunkItems, Gathering
from feedline.dataset._token_fields import ADDED, PROBED_DOCUMENTS, PackedFields, TokenField, blank_rows, is_blank
from feedline.dataset._token_run import PackedRow, PlacedSpans, TokenRun, bounds_of, narrow
from feedline.dataset._tree import copy_column, field_of
from feedline.errors import ConfigError, SampleError, SourceError
from feedline.plan import _packing
from feedline.plan._keys import fold, fold_each
from feedline.storage._progress import Progress
from feedline.workers._context import NO_SAMPLE
from feedline.workers._generators import preserve_globals

# The size of a closed chunk decides which documents share a row, so these are part of the stored order.
_CLOSED_ROWS = 64
_TOKEN_BYTES = 4

_PROBED_TOKENS = 4096  # no field is this long by chance
_PROBED_RECORDS = 1_000
_MOST_PROBED_RECORDS = 1_000_000
_PROBED_FAILURES = 100


def pack_stream(content: Content, stream: Stream, options: PackOptions) -> "StreamPacked":
    with preserve_globals():
        fields = PackedFields(_probes(content, stream, options.field), options)
    if fields.dropped:
        warnings.warn(fields.describe_dropped(fields.dropped), stacklevel=3)
    return StreamPacked(content, options, fields)


def _probes(content: Content, stream: Stream, field: str) -> list[Any]:
    """The first few documents that are not empty. Those that fail are left for the loader to report or skip."""
    samples, failures, seen, tokens, stage = list[Any](), list[Failure](), 0, 0, Gathering(content)
    with Progress("looking for a few documents to pack", None, unit="samples") as progress:
        for records in _in_growing_runs(stream, samples):
            keys = fold_each(fold("probe"), np.arange(seen, seen := seen + len(records.table)))
            chunk = Chunk(stage.number, stream.bundle(records), records.origins(), keys)
            result = run_chunk(chunk, stage, StageRunner(seeded=stage.needs_seeds))
            failures += result.failures
            progress.advance(len(keys))
            assert isinstance(result.rows, list)
            for sample in result.rows:
                if not (isinstance(sample, Mapping) and field in sample and is_blank(sample[field])):
                    samples.append(sample)
                    with contextlib.suppress(TypeError, LookupError):
                        tokens += len(sample[field])
            if len(samples) >= PROBED_DOCUMENTS or tokens >= _PROBED_TOKENS or len(failures) >= _PROBED_FAILURES:
                break
            if seen >= (_PROBED_RECORDS if samples else _MOST_PROBED_RECORDS):
                break
    if samples:
        return samples[:PROBED_DOCUMENTS]
    if failures:
        raise SampleError(failures[0].message)
    raise ConfigError(f"{seen:,} of the stream's samples leave no document to pack; check its files and its filter")


def _in_growing_runs(stream: Stream, found: list[Any]) -> Iterator[RecordTable]:
    """One record at a time at first, since a document may be long. Damage is an error only if nothing is `found`."""
    seen = 0
    try:
        for records in stream.peek():
            start = 0
            while start < len(records.table):
                yield (run := records.take(slice(start, start + 1 + seen // 8)))
                start, seen = start + len(run.table), seen + len(run.table)
    except SourceError:
        if not found:
            raise


class StreamPacked(Gathering):
    label = "packing"
    lays_out = True

    def __init__(self, content: Content, options: PackOptions, fields: PackedFields) -> None:
        super().__init__(content)
        self._options, self._fields = options, fields
        self.words = f".pack({options.length}, {options.field}, {options.mode}, {options.overlong})"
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

    def select(self, samples: Iterable[Any], request: Request, runner: StageRunner) -> tuple[Sequence[int], Any]:
        rows = materialize(samples)
        began = time.perf_counter()
        try:
            return self._check(rows)
        except Exception:
            collections.deque(runner.call_each(self, request, lambda row: self._check([row]), rows, user=False), 0)
            raise
        finally:
            runner.record(self.number, time.perf_counter() - began, 0.0, NO_SAMPLE)

    def _check(self, rows: Any) -> tuple[Sequence[int], Columns]:
        """Of the documents that are not empty: the fields that rows get, as arrays that can be joined."""
        options, fields = self._options, self._fields
        lengths = [0 if tokens is None else len(tokens) for tokens in _column(rows, options.field)]
        places: Sequence[int] = range(len(rows))
        if not all(lengths):
            places = [row for row in places if lengths[row]]
            rows, lengths = [rows[row] for row in places], [lengths[row] for row in places]
        longest = max(lengths, default=0)
        if longest > options.length and options.overlong == "error":
            raise SampleError(
                f"it has {longest:,} tokens, more than length={options.length}; "
                'raise length, filter such documents out, or use overlong="split" or "truncate"'
            )
        if not (isinstance(rows, Columns) and fields.known.issuperset(rows._by_name)):
            for row, length in zip(rows, lengths, strict=True):
                if not fields.known.issuperset(row):
                    fields.check_others(row, length, lambda: "it")
        columns = {name: _arrays(name, field, _column(rows, name), lengths) for name, field in fields.per_token.items()}
        if longest > options.length and options.overlong == "truncate":
            columns = {name: [array[: options.length] for array in arrays] for name, arrays in columns.items()}
        return places, Columns._of(columns | {name: _column(rows, name, True) for name in options.keep}, len(places))

    def join(self, samples: Any) -> TokenRun:
        bounds, fields = bounds_of(map(len, _column(samples, self._options.field))), self._fields.per_token
        values = [narrow(_join(_column(samples, name), field)) for name, field in fields.items()]
        return TokenRun(
            bounds,
            [array.reshape(-1).view(np.uint8) for array in values],
            [field.dtype.itemsize * math.prod(field.shape) for field in fields.values()],
            [_column(samples, name) for name in self._options.keep],
        )

    def gather(self, items: ChunkItems) -> ChunkItems:
        run, length = self.join(items.samples), self._options.length
        plan = list(_best_fit(run, length) if self._options.mode == "best_fit" else _end_to_end(run, length))
        rows = [PackedRow([(run, *span) for span in spans]) for spans in plan]
        origins: list[Origin] = [PackedOrigin([(run.bounds, items.origins, *span) for span in spans]) for spans in plan]
        numbers = np.arange(len(rows))
        return ChunkItems(rows, ROW_IDS + numbers, fold_each(fold(*items.keys[:1].tolist(), "rows"), numbers), origins)

    def fetch(self, request: Request, runner: StageRunner) -> Iterable[Any]:
        runner.context.mark(self.number, NO_SAMPLE)
        began, length, fields = time.perf_counter(), self._options.length, self._fields.per_token
        rows: list[PackedRow] = self.take_items(request, runner)
        spans = PlacedSpans(rows, length)
        places, counts = spans.find_segments()
        is_full = counts.sum() == len(rows) * length
        columns: dict[str, Any] = {}
        for number, (name, field) in enumerate(fields.items()):
            columns[name] = array = blank_rows(field, len(rows), length, filled=not is_full)
            spans.copy_field(number, array)
            if field.first is not None:
                array.reshape(-1, *field.shape)[places] = field.first
        columns |= {name: blank_rows(None, len(rows), length) for name in ADDED}
        _packing.number_tokens(places // length, places, counts, *(columns[name].reshape(-1) for name in ADDED))
        for number, name in enumerate(self._options.keep):
            columns[name] = [copy_column(row.list_kept(number)) for row in rows]
        runner.record(self.number, time.perf_counter() - began, 0.0, NO_SAMPLE)
        return Columns._of(columns, len(rows))


def _column(rows: Any, name: str, is_optional: bool = False) -> list[Any]:
    if isinstance(rows, Columns) and name in rows._by_name:
        values = rows._by_name[name]
        return values if isinstance(values, list) else list(values)
    return [row[name] if name in row else None if is_optional else field_of(row, name) for row in rows]


def _join(arrays: list[Any], field: TokenField) -> NDArray[Any]:
    if isinstance(arrays, Ragged):
        return arrays.flat  # type: ignore[no-any-return]
    # NumPy would give up the GIL for each array that it copies, and then wait to get it back.
    return np.frombuffer(bytearray().join(arrays), field.dtype).reshape(sum(map(len, arrays)), *field.shape)


def _arrays(name: str, field: TokenField, values: list[Any], lengths: list[int]) -> list[Any]:
    is_joined = isinstance(values, Ragged) and (values.flat.dtype, values.flat.shape[1:]) == (field.dtype, field.shape)
    if is_joined and list(map(len, values)) == lengths:
        return values
    arrays = list(map(np.asarray, values))
    for array, length in zip(arrays, lengths, strict=True):
        if array.shape[1:] != field.shape or not array.ndim or len(array) != length:
            raise SampleError(
                f"it has {length} tokens and the shape {array.shape} in {name!r}; "
                "give each per-token field one value for each token"
            )
    return [array.astype(field.dtype, "C", "same_kind", False, False) for array in arrays]


def _end_to_end(run: TokenRun, length: int) -> Iterator[list[tuple[int, int]]]:
    return ([(start, min(start + length, run.bounds[-1]))] for start in range(0, run.bounds[-1], length))


def _best_fit(run: TokenRun, length: int) -> Iterator[list[tuple[int, int]]]:
    for pieces, firsts in _packing.best_fit_plan(np.diff(run.bounds), length, truncate=False):
        spans = [
            (run.bounds[document] + start, run.bounds[document] + min(start + length, whole))
            for document, start, whole in pieces.tolist()
        ]
        yield from (spans[first:last] for first, last in itertools.pairwise([*firsts.tolist(), len(spans)]))
