"""Parquet files."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from feedline._checks import check_flag
from feedline.dataset._dataset import Dataset
from feedline.errors import SourceError
from feedline.sources._format import Format
from feedline.sources._streamed._columnar import ParquetFormat
from feedline.sources._streamed._shards import stream_table
from feedline.sources._tables._column_buffers import (
    depends_on_values,
    expanded_bytes,
    is_huge,
    observed_type,
    plain_type,
)
from feedline.sources._tables._columnar import ColumnarSource
from feedline.sources._tables._open import open_table
from feedline.sources._tables._parquet_file import (
    chunk_ranges,
    chunks_of,
    count_chunks,
    decoded_bytes,
    has_int96,
    parse_footer,
    read_footer,
    read_table,
    unwrap_times,
)
from feedline.sources._tables._ranges import copying_file, unchanged
from feedline.sources._tables._schema import blame_file, schema_logicals, schema_notes, schema_types
from feedline.sources._tables._source import block_bounds
from feedline.sources._tables._types import Type
from feedline.storage._compression import decompress
from feedline.storage._file import File
from feedline.storage._read import read_through
from feedline.storage._store import size_text

MAX_ROW_GROUP_BYTES = 16 << 30

# Strings that take less room than this, on average, are mostly numbers in a dictionary.
_REPEATING_VALUE_BYTES = 16


def read_parquet(
    paths: Any,
    *,
    columns: Sequence[str] | None = None,
    raw: bool = False,
    stream: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """The rows of Parquet files, each a dict of `columns` (default: all). No other column is read.

    With `raw`, each row is as pyarrow's `to_pylist` gives it. With `stream`, they are so too, nothing is indexed,
    and the data is endless.
    """
    if check_flag("stream", stream):
        return stream_table(FORMAT, paths, columns, storage_options, ParquetFormat)
    return Dataset(open_table(FORMAT, paths, columns, storage_options, raw=raw))


class ParquetSource(ColumnarSource):
    index_kind = "parquet1"
    indexing_reads_all = False

    def __init__(self, files: Sequence[File], columns: Any, *, raw: bool = False) -> None:
        super().__init__(files, _index, columns, raw)

    def _schema(self, number: int) -> tuple[Any, list[bool]]:
        metadata = self._metadata(number)
        return metadata.schema.to_arrow_schema(), _uuids(metadata)

    def _rows_kind(self, number: int) -> str:
        """An earlier release may have left wrapped times in the cache."""
        is_suspect = _has_times(self._indexes[number]["types"]) and has_int96(self._metadata(number))
        return f"{self.index_kind} int96" if is_suspect else self.index_kind

    def _decode(self, number: int, block: int, names: Sequence[str]) -> Any:
        index = self._indexes[number]
        file = decompress(self._files[number]) if index["compressed"] else self._files[number]
        groups = range(*index["bounds"][block : block + 2])
        return _read_groups(file, self._metadata(number), groups, names, self._ranges(number, block, names))

    def _ranges(self, number: int, block: int, names: Sequence[str]) -> list[tuple[int, int]]:
        index = self._indexes[number]
        if not self._files[number].remote or index["compressed"]:
            return []
        chunks = [chunk for name in names for chunk in range(*index["chunks"][name])]
        return chunk_ranges(self._metadata(number), range(*index["bounds"][block : block + 2]), chunks)

    def _metadata(self, number: int) -> Any:
        return _parse_footer(_Footer(self._files[number].identity, self._indexes[number]["footer"]))


@dataclasses.dataclass(frozen=True)
class _Footer:
    identity: str
    data: Any = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=64)
def _parse_footer(footer: _Footer) -> Any:
    return parse_footer(footer.data)


def _uuids(metadata: Any) -> list[bool]:
    return [metadata.schema.column(leaf).logical_type.type == "UUID" for leaf in range(metadata.num_columns)]


def _read_groups(
    file: File, metadata: Any, groups: Sequence[int], names: Sequence[str], ranges: Sequence[tuple[int, int]]
) -> Any:
    with unchanged([file]), copying_file(file, ranges) as stream:
        _check_size(file, groups[0], sum(_repeated_bytes(stream, metadata, group, names) for group in groups))
        reader = pq.ParquetFile(stream, metadata=metadata, pre_buffer=False, page_checksum_verification=True)
        table = read_table(reader, groups, names)
        return (
            unwrap_times(table, stream, metadata, groups)
            if _has_times(table.schema.types) and has_int96(metadata)
            else table
        )


def _has_times(types: object) -> bool:
    """A test that costs less than `has_int96`, for which a footer must be parsed."""
    return "timestamp[ns" in str(types)


def _repeated_bytes(stream: Any, metadata: Any, number: int, names: Sequence[str]) -> int:
    """The decoded size of those strings that a dictionary might repeat past the limit. No footer shows it."""
    group, total = metadata.row_group(number), 0
    if group.num_rows * group.total_byte_size <= MAX_ROW_GROUP_BYTES:
        return 0
    for place in range(group.num_columns):
        chunk = group.column(place)
        name, size, count = chunk.path_in_schema, chunk.total_uncompressed_size, chunk.num_values
        repeats = chunk.physical_type == "BYTE_ARRAY" and size < _REPEATING_VALUE_BYTES * count
        if repeats and name in names and size * count > MAX_ROW_GROUP_BYTES:
            reader = pq.ParquetFile(stream, metadata=metadata, pre_buffer=False, read_dictionary=[place])
            arrays = reader.read_row_group(number, [name], use_threads=False).column(0).chunks
            total += sum(map(expanded_bytes, arrays))
    return total


def _check_size(file: File, group: int, size: int) -> None:
    if size > MAX_ROW_GROUP_BYTES:
        raise SourceError(
            f"row group {group} of {file} decodes to {size_text(size)}, past the limit of 16 GiB; "
            "read fewer columns, or write the file with smaller row groups"
        )


def _index(stored: File, settings: str) -> dict[str, Any]:
    file = decompress(stored)
    footer = read_footer(file, functools.partial(read_through, file))
    with blame_file(file, "is a damaged Parquet file"):
        metadata = _parse_footer(_Footer(stored.identity, footer))
        schema = metadata.schema.to_arrow_schema()
        types = schema_types(file, schema, json.loads(settings)["columns"])
        logical = schema_logicals(schema, types, _uuids(metadata))
        chunks = {name: [span.start, span.stop] for name, span in chunks_of(schema).items() if name in types}

        rows, sizes, asked_sizes = [], [], []
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            parts = [group.column(chunk) for chunk in range(group.num_columns)]
            decoded = [decoded_bytes(part) for part in parts]
            rows.append(group.num_rows)
            sizes.append(sum(decoded))
            asked_sizes.append(sum(sum(decoded[slice(*span)]) for span in chunks.values()))
            _check_size(file, number, asked_sizes[-1])
            for name, column in types.items():
                if group.num_rows and depends_on_values(column):
                    own = parts[slice(*chunks[name])]
                    types[name] = _from_statistics(column, schema.field(name).type, iter(own)) or _from_values(
                        column, file, metadata, number, name, range(*chunks[name])
                    )
    bounds = block_bounds(sizes)
    return {
        "names": schema.names,
        "types": {name: column.dump() for name, column in types.items()},
        "block_rows": [sum(rows[start:stop]) for start, stop in itertools.pairwise(bounds)],
        "block_bytes": [sum(asked_sizes[start:stop]) for start, stop in itertools.pairwise(bounds)],
        "bytes": sum(sizes),
        "bounds": bounds,
        "chunks": chunks,
        "compressed": file is not stored,
        "logical": logical,
        "features": schema_notes(schema),
        "footer": np.frombuffer(footer, np.uint8),
    }


def _from_statistics(column: Type, arrow: Any, chunks: Iterator[Any]) -> Type | None:
    """`column`, with what a row group's statistics say about missing and huge values; `None` if they leave it open."""
    arrow = plain_type(arrow)
    if not depends_on_values(column):
        list(itertools.islice(chunks, count_chunks(arrow)))
        return column
    if column.kind == "record":
        fields = {}
        for name, part in column.fields.items():
            if (known := _from_statistics(part, arrow.field(name).type, chunks)) is None:
                return None
            fields[name] = known
        return Type("record", fields=fields)

    number, statistics = column.item or column, next(chunks).statistics
    if number.kind == "null":
        return None
    # A list's count of nulls takes in empty lists, so it proves something only if it is zero.
    if statistics is None or not statistics.has_null_count or (column.item and statistics.null_count):
        return None
    huge = number.huge
    if number.name in ("int64", "uint64") and statistics.num_values:
        if not statistics.has_min_max:
            return None
        huge = huge or is_huge(statistics.min, statistics.max)
    number = Type(number.kind, number.name, number.missing or statistics.null_count > 0, huge)
    return Type("list", item=number) if column.item else number


def _from_values(column: Type, file: File, metadata: Any, group: int, name: str, chunks: Sequence[int]) -> Type:
    for array in _read_groups(file, metadata, [group], [name], chunk_ranges(metadata, [group], chunks))[0].chunks:
        column = observed_type(array, column)
    return column


FORMAT = Format(
    "parquet", "Parquet", read_parquet, (".parquet", ".parq", ".pq"), hf_builder="parquet", table_source=ParquetSource
)
