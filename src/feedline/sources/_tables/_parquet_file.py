"""A Parquet file's footer and row groups, for the indexed and the streaming reader."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from feedline.errors import SourceError
from feedline.sources._tables._column_buffers import plain_type
from feedline.sources._tables._ranges import merge_ranges
from feedline.sources._tables._sniff import check_head
from feedline.storage._file import File

_MAGIC = b"PAR1"
_TAIL_BYTES = 1 << 16
_VALUE_BYTES = {"INT64": 8, "DOUBLE": 8, "INT96": 8, "BOOLEAN": 1}


def read_table(reader: Any, groups: Sequence[int], names: Sequence[str]) -> Any:
    try:
        return reader.read_row_groups(list(groups), columns=list(names), use_threads=False).select(names)
    except pa.ArrowNotImplementedError:  # pyarrow 17 cannot join the nested dictionaries of several row groups
        if len(groups) == 1:
            raise
    return pa.concat_tables(read_table(reader, [group], names) for group in groups)


def has_int96(metadata: Any) -> bool:
    return any(metadata.schema.column(leaf).physical_type == "INT96" for leaf in range(metadata.num_columns))


def unwrap_times(table: Any, stream: Any, metadata: Any, groups: Sequence[int]) -> Any:
    """pyarrow reads INT96 as nanoseconds, which wrap round outside the years 1677 to 2262. Microseconds do not."""
    reader = pq.ParquetFile(stream, metadata=metadata, pre_buffer=False, coerce_int96_timestamp_unit="us")
    for place, part in enumerate(table.schema):
        if reader.schema_arrow.field(part.name).type != part.type:
            coarse = read_table(reader, groups, [part.name]).column(0)
            try:
                coarse.cast(part.type)
            except pa.ArrowInvalid:
                table = table.set_column(place, part.name, coarse)
    return table


def chunk_ranges(metadata: Any, groups: Iterable[int], chunks: Sequence[int]) -> list[tuple[int, int]]:
    ranges = []
    for group in map(metadata.row_group, groups):
        for chunk in map(group.column, chunks):
            start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
            ranges.append((start, start + chunk.total_compressed_size))
    return merge_ranges(ranges)


def read_footer(file: File, read: Callable[[int, int], bytes]) -> bytes:
    tail = read(max(file.size - _TAIL_BYTES, 0), file.size) if file.size else b""
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(_MAGIC) or size + len(_MAGIC) > file.size:
        head = check_head(file, read(0, min(file.size, 512)) if file.size else b"", "parquet")
        if head and not head.startswith(_MAGIC):
            raise SourceError(f"{file} is not a Parquet file: it starts with {head[:24]!r}")
        raise SourceError(
            f"{file} is truncated: its {file.size:,} bytes end without a Parquet footer; copy or download it again"
        )
    return tail[-size:] if size <= len(tail) else read(file.size - size, file.size)


def count_chunks(arrow: Any) -> int:
    """How many of Parquet's own columns store one Arrow column."""
    arrow = plain_type(arrow)
    return sum(count_chunks(arrow.field(part).type) for part in range(arrow.num_fields)) or 1


def decoded_bytes(chunk: Any) -> int:
    size: int = max(chunk.total_uncompressed_size, chunk.num_values * _VALUE_BYTES.get(chunk.physical_type, 4))
    return size


def parse_footer(footer: Any) -> Any:
    return pq.read_metadata(pa.BufferReader(_MAGIC + bytes(footer)))


def chunks_of(schema: Any) -> dict[str, range]:
    """Which of Parquet's own columns store each column of an Arrow schema."""
    firsts = list(itertools.accumulate((count_chunks(part.type) for part in schema), initial=0))
    return {name: range(*firsts[place : place + 2]) for place, name in enumerate(schema.names)}
