"""Parquet and Arrow files, read from front to back. Rows stay in Arrow's batches until a chunk is parsed."""

import collections
import contextlib
import functools
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline.dataset._columns import Columns
from feedline.dataset._records import INDEX, PAYLOAD, Bundle, RecordTable
from feedline.errors import FeedlineError, SampleError, SourceError
from feedline.plan._dealing import WHOLE, Pieces, Turn
from feedline.sources._streamed._shards import Part, RecordBlock, ShardFormat, check_columns
from feedline.sources._tables import _arrow_file, _parquet_file
from feedline.sources._tables._ranges import merge_ranges
from feedline.sources._tables._schema import blame_file, schema_types
from feedline.sources._tables._sniff import check_head
from feedline.sources._tables._validate import validated
from feedline.storage._file import File
from feedline.storage._forward import ForwardFile, Unreadable, read_exactly

Convert: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]
# From a file and the schema of its wanted columns: what to do with each of its rows, if anything.
ConvertFor: TypeAlias = Callable[[File, Any], Convert | None]

# Damage costs the batch or small row group in which it shows, so these are part of the stored order.
_BATCH_BYTES = 1 << 19
_SMALL_GROUP_BYTES = 8 << 20
_EVEN_WITHIN = 32  # a cut moves to a batch's or group's edge by at most this fraction of a part
_SHARED_FOOTERS = 16
_ROW_BITS = 32  # an Arrow record's start is its batch's number, and then its row there


class _Batch(NamedTuple):
    rows: Any
    convert: Convert | None


class _ColumnarFormat(ShardFormat):
    in_bytes = False

    def __init__(self, columns: list[str] | None, convert_for: ConvertFor | None = None) -> None:
        self._columns, self._convert_for = columns, convert_for
        self.settings = [type(self).__name__.removesuffix("Format").lower(), columns]

    def _choose(self, file: File, schema: Any) -> tuple[list[str], Convert | None]:
        check_columns(file, self._columns, schema.names)
        schema_types(file, schema, self._columns)
        names = [name for name in self._columns or schema.names if name in schema.names]
        wanted = pa.schema(map(schema.field, names), schema.metadata)
        return names, self._convert_for(file, wanted) if self._convert_for else None

    def bundle(self, records: RecordTable) -> Bundle:
        which, groups = records.table[:, PAYLOAD], list[tuple[_Batch, Any]]()
        order = np.argsort(which, kind="stable")
        rows, edges = records.table[order, INDEX], np.cumsum(np.bincount(which)).tolist()
        for payload, (first, last) in enumerate(itertools.pairwise([0, *edges])):
            if first < last:
                groups.append((records.payloads[payload], rows[first:last]))
        return _ChosenRows(groups, np.argsort(order).tolist())


class _ChosenRows:
    """Some rows of some batches, and for each sample its place among them. It pickles as those rows alone."""

    def __init__(self, groups: list[tuple[_Batch, Any]], places: list[int]) -> None:
        self._groups, self._places = groups, places

    def _take(self) -> list[_Batch]:
        batches = []
        for batch, rows in self._groups:
            try:
                if rows is not None:
                    has_columns = batch.rows.num_columns
                    batch = batch._replace(
                        rows=batch.rows.take(rows) if has_columns else batch.rows.slice(0, len(rows))
                    )
                batches.append(batch)
            except pa.ArrowNotImplementedError:  # for views and run-end encoding
                batches += [batch._replace(rows=batch.rows.slice(row, 1)) for row in rows.tolist()]
        return batches

    def __reduce__(self) -> tuple[Any, ...]:
        groups = [(batch, None) for batch in self._take()]
        return _ChosenRows, (groups, self._places)

    def __call__(self) -> Sequence[Any]:
        batches = self._take()
        names = batches[0].rows.schema.names if batches else []
        if names and all(convert is None and rows.schema.names == names for rows, convert in batches):
            with contextlib.suppress(ValueError, ArithmeticError):  # which row it was shows below
                columns = {
                    name: [rows.column(place).to_pylist() for rows, _ in batches] for place, name in enumerate(names)
                }
                return Columns._of({name: self._arrange(parts) for name, parts in columns.items()}, len(self._places))
        return self._arrange(list(map(_rows_of, batches)))

    def _arrange(self, parts: list[list[Any]]) -> list[Any]:
        return list(map(list(itertools.chain.from_iterable(parts)).__getitem__, self._places))


def _rows_of(batch: _Batch) -> list[Any]:
    try:
        rows: list[Any] = batch.rows.to_pylist() if batch.rows.num_columns else [{} for _ in range(batch.rows.num_rows)]
        return rows if batch.convert is None else list(map(batch.convert, rows))
    except FeedlineError:
        raise
    except (ValueError, ArithmeticError) as error:
        if batch.rows.num_rows == 1:
            return [SampleError(f"{type(error).__name__}: {error}")]
    return [_rows_of(batch._replace(rows=batch.rows.slice(row, 1)))[0] for row in range(batch.rows.num_rows)]


class _FooterKey:
    """Lanes that read parts of one file share its footer, which may take megabytes."""

    def __init__(self, source: ForwardFile) -> None:
        self.source: Any = source
        self._identity = source.file.identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _FooterKey) and self._identity == other._identity


@functools.lru_cache(maxsize=_SHARED_FOOTERS)
def _metadata(footer: _FooterKey) -> Any:
    source, footer.source = footer.source, None
    try:
        data = _parquet_file.read_footer(source.file, source.read)
    except SourceError:
        if source.codec:
            raise _compressed(source) from None
        raise
    with blame_file(source.file, "is a damaged Parquet file"):
        return _parquet_file.parse_footer(data)


def _compressed(source: ForwardFile) -> Unreadable:
    return Unreadable(
        f"{source.file} is compressed as a whole with {source.codec}, and its format has a footer that a stream cannot "
        "reach then; decompress it, or read it without stream=True"
    )


def _read_group(source: ForwardFile, metadata: Any, group: int, names: list[str], row_bytes: int) -> Iterator[Any]:
    """A row group's batches. A reader holds its pages three times over, so a small group is read to its end at once."""
    stream = pa.PythonFile(source.open_stored(), mode="r")
    is_small = metadata.row_group(group).num_rows * row_bytes <= _SMALL_GROUP_BYTES
    options = {"pre_buffer": False, "buffer_size": 0 if is_small else _BATCH_BYTES, "page_checksum_verification": True}
    reader = pq.ParquetFile(stream, metadata=metadata, **options)
    if _parquet_file.has_int96(metadata):
        table = _parquet_file.read_table(reader, [group], names)
        return iter(list(_parquet_file.unwrap_times(table, stream, metadata, [group]).to_batches()))
    batches: Iterator[Any] = reader.iter_batches(_BATCH_BYTES // row_bytes + 1, [group], names, use_threads=False)
    if not is_small:
        return map(_moved_out, batches)
    held = collections.deque(map(_moved_out, batches))
    del batches, reader
    if source.file.remote:  # or each of its many reader threads keeps the most that it has ever used
        pa.default_memory_pool().release_unused()
    return (held.popleft() for _ in range(len(held)))


def _find_first_row(edges: list[int], turn: Turn) -> int:
    """Of a part, given the row groups' edges. A cut inside a group has both of its parts read that group."""
    groups, row = len(edges) - 1, edges[-1] * turn.part // turn.parts
    if not turn.is_exact and 4 * groups >= 3 * turn.parts:  # among many parts, a few may be empty or double
        return edges[groups * turn.part // turn.parts]
    nearest = min(edges, key=lambda edge: abs(edge - row))
    return nearest if abs(nearest - row) * turn.parts * _EVEN_WITHIN <= edges[-1] else row


def _moved_out(batch: Any) -> Any:
    """A copy outside Arrow's default pool, which would take twice the memory for batches that are held this long."""
    with contextlib.suppress(pa.ArrowNotImplementedError):
        arrays = [pa.concat_arrays([array], pa.system_memory_pool()) for array in batch.columns]
        return pa.RecordBatch.from_arrays(arrays, schema=batch.schema) if arrays else batch
    return batch


class ParquetFormat(_ColumnarFormat):
    """A record's start is its row in the file."""

    def count_pieces(self, source: ForwardFile) -> Pieces:
        groups = _metadata(_FooterKey(source)).num_row_groups
        return Pieces(groups, groups)

    def open(self, source: ForwardFile, turn: Turn, offset: int) -> Part:
        metadata = _metadata(_FooterKey(source))
        groups = metadata.num_row_groups
        edges = [0, *itertools.accumulate(metadata.row_group(group).num_rows for group in range(groups))]
        start, stop = (_find_first_row(edges, turn._replace(part=number)) for number in (turn.part, turn.part + 1))
        return Part(self._records(source, metadata, edges, max(start, offset), stop), start)

    def _records(
        self, source: ForwardFile, metadata: Any, edges: list[int], start: int, stop: int
    ) -> Iterator[RecordBlock]:
        file = source.file
        with blame_file(file, "is a damaged Parquet file"):
            schema = metadata.schema.to_arrow_schema()
            names, convert = self._choose(file, schema)
            chunks = [
                chunk for name, span in _parquet_file.chunks_of(schema).items() if name in names for chunk in span
            ]
            groups = [n for n, (low, high) in enumerate(itertools.pairwise(edges)) if max(low, start) < min(high, stop)]
            source.plan(_parquet_file.chunk_ranges(metadata, groups, chunks), in_long_reads=True)
            for group in groups:
                row, stored = edges[group], metadata.row_group(group)
                size = sum(_parquet_file.decoded_bytes(stored.column(chunk)) for chunk in chunks) // stored.num_rows + 1
                if ranges := _parquet_file.chunk_ranges(metadata, [group], chunks):
                    source.forget_before(ranges[0][0])
                for found in _read_group(source, metadata, group, names, size):
                    batch, last = _Batch(found.select(names), convert), row + found.num_rows
                    if len(numbers := np.arange(max(row, start), min(last, stop))):
                        yield RecordBlock(batch, max(start - row, 0), numbers, numbers + 1, size)
                    if (row := last) >= stop:
                        return
                if row != edges[group + 1]:
                    raise ValueError(f"row group {group} does not have the rows that it declares")


class ArrowFormat(_ColumnarFormat):
    def count_pieces(self, source: ForwardFile) -> Pieces:
        if not source.head.startswith(_arrow_file.FILE_MAGIC):
            return WHOLE
        with _blame_arrow(source):
            batches = self._open_file(source).num_record_batches
        return Pieces(batches, batches)

    def _open_file(self, source: ForwardFile) -> Any:
        return _arrow_file.open_reader(pa.PythonFile(source.open_stored(), mode="r"), True, [], None)

    def open(self, source: ForwardFile, turn: Turn, offset: int) -> Part:
        part, parts = turn.part, turn.parts
        head = check_head(source.file, read_exactly(source.open_contents(), 512), "arrow")
        if head.startswith(_arrow_file.FILE_MAGIC) and source.codec:
            raise _compressed(source)
        with _blame_arrow(source):
            if not head.startswith(_arrow_file.FILE_MAGIC):
                source.plan_contents(0)
                reader = _arrow_file.open_reader(
                    pa.PythonFile(_Exact(source.open_contents()), mode="r"), False, [], None
                )
                return Part(self._records(source, reader.schema, enumerate(reader), offset), 0, is_whole=True)
            reader = self._open_file(source)
            count, spans = reader.num_record_batches, _arrow_file.find_contents(source.file, source.read)[1]
            is_whole = parts == 1 or (count < _EVEN_WITHIN * parts if turn.is_exact else 4 * count < 3 * parts)
            first, last = (0, count) if is_whole else (count * part // parts, count * (part + 1) // parts)
            numbers = range(max(first, offset >> _ROW_BITS), last)
            source.plan(merge_ranges(spans[numbers.start : last]))

            def batches() -> Iterator[tuple[int, Any]]:
                for number in numbers:
                    source.forget_before(spans[number][0])
                    yield number, reader.get_batch(number)

            return Part(self._records(source, reader.schema, batches(), offset), 0 if is_whole else None, is_whole)

    def _records(
        self, source: ForwardFile, schema: Any, batches: Iterator[tuple[int, Any]], offset: int
    ) -> Iterator[RecordBlock]:
        with _blame_arrow(source):
            names, convert = self._choose(source.file, schema)
            for number, found in batches:
                first, count = number << _ROW_BITS, found.num_rows
                if first + count <= offset or not count:
                    continue
                arrays = [validated(found.column(name), full=True) for name in names]
                if any(len(array) != count for array in arrays):
                    raise ValueError("a column does not have the rows that its batch declares")
                batch = _Batch(pa.RecordBatch.from_arrays(arrays, names) if names else found.select([]), convert)
                size = _arrow_file.stored_bytes(arrays) // count + 1
                numbers = np.arange(max(offset, first), first + count)
                yield RecordBlock(batch, max(offset - first, 0), numbers, numbers + 1, size)


def _blame_arrow(source: ForwardFile) -> contextlib.AbstractContextManager[None]:
    return blame_file(source.file, "is truncated or damaged, or is not an Arrow file")


class _Exact(io.RawIOBase):
    """pyarrow takes a short read for the end."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return read_exactly(self._stream, size)
