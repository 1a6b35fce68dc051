"""Parquet files."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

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
    observed_type,
)
from feedline.sources._tables._columnar import ColumnarSource
from feedline.sources._tables._open import open_table
from feedline.sources._tables._parquet_file import (
    chunk_ranges,
    chunks_of,
    decoded_bytes,
    has_int96,
    parse_footer,
    read_footer,
    read_table,
    unwrap_times,
)
from feedline.sources._tables._parquet_footer import RawFooter, footer_parts, from_statistics, leaves_of, parse_groups
from feedline.sources._tables._ranges import copying_file, unchanged
from feedline.sources._tables._schema import blame_file, schema_logicals, schema_notes, schema_types
from feedline.sources._tables._source import block_bounds
from feedline.sources._tables._types import Type
from feedline.storage import _cache
from feedline.storage._compression import decompress
from feedline.storage._file import File
from feedline.storage._read import read_ranges, read_through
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
    """An index has a small `footer` whole. Of a large one it has what `footer_parts` lists."""

    index_kind = "parquet1"
    entry_kind = "parquet2"
    indexing_reads_all = False

    def __init__(self, files: Sequence[File], columns: Any, *, raw: bool = False) -> None:
        super().__init__(files, _migrate_or_index, columns, raw)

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
        if "footer" in index:
            metadata, skipped = self._metadata(number), 0
        else:
            start, stop = index["edges"][block : block + 2].tolist()
            [described] = read_ranges(file, [start], [stop], exact=True)
            metadata = parse_groups(bytes(index["before"]), bytes(index["after"]), described, len(groups))
            groups, skipped = range(len(groups)), groups[0]
        ranges = chunk_ranges(metadata, groups, leaves_of(index, names)) if file.remote else []
        return _read_groups(file, metadata, groups, names, ranges, skipped)

    def _ranges(self, number: int, block: int, names: Sequence[str]) -> list[tuple[int, int]]:
        index = self._indexes[number]
        if not self._files[number].remote or index["compressed"]:
            return []
        if "footer" in index:
            groups = range(*index["bounds"][block : block + 2])
            return chunk_ranges(self._metadata(number), groups, leaves_of(index, names))
        ranges = index["ranges"][index["ranges"][:, 0] == block, 1:]
        return [(start, stop) for start, stop in [index["edges"][block : block + 2].tolist(), *ranges.tolist()]]

    def _metadata(self, number: int) -> Any:
        """Without row groups, if the footer is large."""
        index = self._indexes[number]
        if "footer" in index:
            return _parse_footer(_Footer(self._files[number].identity, index["footer"]))
        return parse_groups(bytes(index["before"]), bytes(index["after"]))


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
    file: File,
    metadata: Any,
    groups: Sequence[int],
    names: Sequence[str],
    ranges: Sequence[tuple[int, int]],
    skipped: int = 0,
) -> Any:
    """`metadata` lacks the file's first `skipped` row groups."""
    with unchanged([file]), copying_file(file, ranges) as stream:
        repeated = sum(_repeated_bytes(stream, metadata, group, names) for group in groups)
        _check_size(file, skipped + groups[0], repeated)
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


def _migrate_or_index(stored: File, settings: str) -> dict[str, Any]:
    """Format 1 differs only in keeping every footer whole."""
    for kind in ("parquet1-revised", "parquet1"):
        if (index := _cache.lookup(kind, (stored, settings))) is not None and "logical" in index:
            footer = RawFooter(bytes(index.pop("footer")))
            file = decompress(stored) if index["compressed"] else stored
            return index | footer_parts(file, footer, parse_footer(footer.data), index)
    return _index(stored, settings)


def _index(stored: File, settings: str) -> dict[str, Any]:
    file = decompress(stored)
    footer = RawFooter(read_footer(file, functools.partial(read_through, file)))
    with blame_file(file, "is a damaged Parquet file"):
        metadata = parse_footer(footer.data)
        # Asking metadata for its schema makes a cycle of references, which would keep all of it until a collection.
        outline = metadata if footer.is_small else footer.parse(range(0))
        schema = outline.schema.to_arrow_schema()
        types = schema_types(file, schema, json.loads(settings)["columns"])
        logical = schema_logicals(schema, types, _uuids(outline))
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
                    levels = functools.partial(footer.definition_levels, number)
                    own = ((parts[leaf], functools.partial(levels, leaf)) for leaf in range(*chunks[name]))
                    types[name] = from_statistics(column, schema.field(name).type, own) or _from_values(
                        column, file, footer, number, name, range(*chunks[name])
                    )
    bounds = block_bounds(sizes)
    index = {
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
    }
    with blame_file(file, "is a damaged Parquet file"):
        return index | footer_parts(file, footer, metadata, index)


def _from_values(column: Type, file: File, footer: RawFooter, group: int, name: str, chunks: Sequence[int]) -> Type:
    metadata = footer.parse(range(group, group + 1))
    for array in _read_groups(file, metadata, [0], [name], chunk_ranges(metadata, [0], chunks), group)[0].chunks:
        column = observed_type(array, column)
    return column


FORMAT = Format(
    "parquet", "Parquet", read_parquet, (".parquet", ".parq", ".pq"), hf_builder="parquet", table_source=ParquetSource
)
