"""Arrow IPC files and streams, and so Feather version 2."""

import functools
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._checks import check_flag
from feedline._native import tables as native
from feedline.dataset._dataset import Dataset
from feedline.errors import SourceError
from feedline.plan._types import Ids
from feedline.sources._format import Format
from feedline.sources._streamed._columnar import ArrowFormat
from feedline.sources._streamed._shards import stream_table
from feedline.sources._tables._arrow_file import FILE_MAGIC, find_contents, open_reader, stored_bytes
from feedline.sources._tables._column_buffers import OBJECTS, depends_on_values, observed_type
from feedline.sources._tables._columnar import ColumnarSource
from feedline.sources._tables._open import open_table
from feedline.sources._tables._ranges import arrow_file, merge_ranges, unchanged
from feedline.sources._tables._schema import blame_file, schema_logicals, schema_notes, schema_types
from feedline.sources._tables._sniff import read_head
from feedline.sources._tables._source import block_bounds, warn_caller
from feedline.sources._tables._validate import validated
from feedline.storage._compression import decompress
from feedline.storage._file import File
from feedline.storage._read import read_through
from feedline.storage._versions import WatchedFiles

_END_BYTES = 8
# The native gather checks the offsets of these; pyarrow trusts those of the rest.
_CHECKED_LATER = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def read_arrow(
    paths: Any,
    *,
    columns: Sequence[str] | None = None,
    raw: bool = False,
    stream: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """The rows of Arrow files or streams, each a dict of `columns` (default: all).

    With `raw`, each row is as pyarrow's `to_pylist` gives it. With `stream`, they are so too, nothing is indexed,
    and the data is endless.
    """
    if check_flag("stream", stream):
        return stream_table(FORMAT, paths, columns, storage_options, ArrowFormat)
    return Dataset(open_table(FORMAT, paths, columns, storage_options, raw=raw))


class ArrowSource(ColumnarSource):
    """An index also has `spans`, the bytes of each record batch, and `common`, the bytes that every block needs."""

    index_kind = "arrow1"

    def __init__(self, files: Sequence[File], columns: Any, *, raw: bool = False) -> None:
        self._note: str | None = None
        super().__init__(files, _index, columns, raw)
        self._first_rows = np.array(self._file_starts, np.int64)
        self._watched = WatchedFiles(files)
        if self._note:
            warn_caller(self._note)

    def _add_file(self, number: int, index: Mapping[str, Any]) -> None:
        super()._add_file(number, index)
        if not (self._note or index["is_file"] or index["compressed"]):
            self._note = _remark_on_end(self._files[number], index)

    def _read(self, ids: Ids, names: tuple[str, ...]) -> dict[str, Any]:
        """Open blocks point into the mapping of their file, and so change with it."""
        numbers = native.count_by_run(self._first_rows, ids)
        self._watched.check(numbers)  # spares a fault on the mapping of a file that has shrunk
        try:
            return super()._read(ids, names)
        finally:
            self._watched.check(numbers)

    def _measure(self, name: str) -> Iterator[Ids]:
        with unchanged(self._files):
            yield from super()._measure(name)

    def _in_place(self, number: int) -> bool:
        return bool(self._indexes[number]["mappable"])

    def _unpacked(self, number: int) -> File:
        return decompress(self._files[number]) if self._indexes[number]["compressed"] else self._files[number]

    def _schema(self, number: int) -> tuple[Any, list[bool]]:
        index = self._indexes[number]
        with arrow_file(self._unpacked(number), [(start, stop) for start, stop in index["common"]]) as stream:
            return open_reader(stream, index["is_file"], [], None).schema, []

    def _decode(self, number: int, block: int, names: Sequence[str]) -> Any:
        index = self._indexes[number]
        first, last = index["bounds"][block : block + 2]
        with arrow_file(self._unpacked(number), self._ranges(number, block, names)) as stream:
            if index["is_file"]:
                # Asked for some columns, pyarrow copies them, even out of a mapping.
                reader = open_reader(stream, True, index["names"], None if index["mappable"] else names)
                batches = [reader.get_batch(batch) for batch in range(first, last)]
            else:
                batches = _stream_batches(stream, index, first, last)
        table = pa.Table.from_batches(batches).select(names)
        columns = []
        for name, column in zip(names, table.columns, strict=True):
            full = column.type not in _CHECKED_LATER or self._modes[name] == [OBJECTS]
            columns.append(pa.chunked_array([validated(chunk, full=full) for chunk in column.chunks], column.type))
        return pa.Table.from_arrays(columns, schema=table.schema)

    def _ranges(self, number: int, block: int, names: Sequence[str]) -> list[tuple[int, int]]:
        index = self._indexes[number]
        if not self._files[number].remote or index["compressed"]:
            return []
        first, last = index["bounds"][block : block + 2]
        common = [(start, stop) for start, stop in index["common"]]
        # For a small share of a file's columns, pyarrow's own narrower reads fetch less.
        if index["is_file"] and 2 * sum(index["column_bytes"][name] for name in names) < index["bytes"]:
            return common
        return common + merge_ranges(map(tuple, index["spans"][first:last].tolist()))


def _remark_on_end(file: File, index: Mapping[str, Any]) -> str | None:
    """A stream may simply stop, but a writer that was closed has put a marker after the last batch."""
    rest = file.size - int(index["spans"][-1, 1] if len(index["spans"]) else index["common"][0][1])
    if not rest:
        return f"{file} ends without the marker of a finished stream, so it may be truncated; copy or write it again"
    if rest > _END_BYTES and len(index["spans"]):
        return (
            f"{file} has {rest - _END_BYTES:,} more bytes after the end of its stream, which are not read; "
            "keep each stream in a file of its own"
        )
    return None


def _stream_batches(stream: Any, index: Mapping[str, Any], first: int, last: int) -> list[Any]:
    """Reads the schema and the dictionaries that come before batch `first`, and then skips to it."""
    reader = open_reader(stream, False, [], None)
    starts = index["spans"][:, 0].tolist()
    for batch in index["with_dictionaries"]:
        if batch >= first:
            break
        stream.seek(starts[batch])
        reader.read_next_batch()
    stream.seek(starts[first])
    return [reader.read_next_batch() for _ in range(first, last)]


def _index(stored: File, settings: str) -> dict[str, Any]:
    file = decompress(stored)
    head = read_head(file, "arrow")
    is_file = head.startswith(FILE_MAGIC)
    if not head or (is_file and read_through(file, file.size - len(FILE_MAGIC), file.size) != FILE_MAGIC):
        raise SourceError(
            f"{file} is truncated: its {file.size:,} bytes end without an Arrow footer; copy or download it again"
        )
    known = is_file or head.startswith(b"\xff\xff\xff\xff")
    with (
        blame_file(file, "is truncated or damaged" if known else "is not an Arrow file"),
        unchanged([file]),
        arrow_file(file, None) as stream,
    ):
        reader = open_reader(stream, is_file, [], None)
        schema = reader.schema
        types = schema_types(file, schema, json.loads(settings)["columns"])
        logical = schema_logicals(schema, types)
        rows, sizes, asked_sizes, with_dictionaries = [], [], [], []
        column_bytes: Counter[str] = Counter()
        ends = [] if is_file else [stream.tell()]
        mappable, dictionaries = file is stored and not file.remote, 0
        for number, batch in enumerate(_batches(reader, is_file)):
            for array in batch.columns:
                if len(validated(array, full=False)) != batch.num_rows:
                    raise ValueError("a column does not have the rows that its batch declares")
            rows.append(batch.num_rows)
            sizes.append(stored_bytes(batch.columns))
            asked = {name: stored_bytes([batch[name]]) for name in types}
            asked_sizes.append(sum(asked.values()))
            column_bytes.update(asked)
            mappable = mappable and not _was_compressed(batch)
            if not is_file:
                ends.append(stream.tell())
                if reader.stats.num_dictionary_batches > dictionaries:
                    dictionaries = reader.stats.num_dictionary_batches
                    with_dictionaries.append(number)
            for name, column in types.items():
                if depends_on_values(column):
                    types[name] = observed_type(validated(batch[name], full=True), column)
        common, spans = (
            find_contents(file, functools.partial(read_through, file))
            if is_file
            else ([(0, ends[0])], list(itertools.pairwise(ends)))
        )
    bounds = block_bounds(sizes)
    return {
        "names": schema.names,
        "types": {name: column.dump() for name, column in types.items()},
        "block_rows": [sum(rows[start:stop]) for start, stop in itertools.pairwise(bounds)],
        "block_bytes": [sum(asked_sizes[start:stop]) for start, stop in itertools.pairwise(bounds)],
        "bytes": sum(sizes),
        "bounds": bounds,
        "is_file": is_file,
        "common": common,
        "spans": np.array(spans, np.int64).reshape(-1, 2),
        "column_bytes": column_bytes,
        "with_dictionaries": with_dictionaries,
        "compressed": file is not stored,
        "mappable": mappable,
        "logical": logical,
        "features": schema_notes(schema),
    }


def _batches(reader: Any, is_file: bool) -> Iterator[Any]:
    return map(reader.get_batch, range(reader.num_record_batches)) if is_file else iter(reader)


def _was_compressed(batch: Any) -> bool:
    """A buffer that pyarrow had to allocate is mutable; one that is a slice of our read-only mapping is not."""
    return any(buffer and buffer.is_mutable for array in batch.columns for buffer in array.buffers())


FORMAT = Format(
    "arrow",
    "Arrow",
    read_arrow,
    (".arrow", ".arrows", ".feather", ".ipc", ".arrow_file", ".stream"),
    hf_builder="arrow",
    table_source=ArrowSource,
)
