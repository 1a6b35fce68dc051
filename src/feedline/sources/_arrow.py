"""Arrow IPC files and streams, and so Feather version 2."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.dataset._dataset import Dataset
from feedline.errors import SourceError
from feedline.sources._tables._columnar import ColumnarSource, blaming, schema_notes, schema_types
from feedline.sources._tables._leaves import depends_on_values, observed_type
from feedline.sources._tables._ranges import arrow_file, joined
from feedline.sources._tables._sniff import checked_head
from feedline.sources._tables._source import block_bounds
from feedline.storage._compression import decompressed
from feedline.storage._file import File
from feedline.storage._paths import resolve
from feedline.storage._read import read_range

SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc", ".arrow_file", ".stream")

_FILE_MAGIC = b"ARROW1"


def read_arrow(
    paths: Any, *, columns: Sequence[str] | None = None, storage_options: Mapping[str, Any] | None = None
) -> Dataset:
    """The rows of Arrow files or streams, each a dict of `columns` (default: all)."""
    return Dataset(ArrowSource(resolve(paths, SUFFIXES, storage_options, compressed=True), columns))


class ArrowSource(ColumnarSource):
    """A stream has no table of contents, so its index has `ends`: where the schema and each record batch end."""

    index_kind = "arrow1"

    def __init__(self, files: Sequence[File], columns: Any) -> None:
        super().__init__(files, _index, columns)

    def _in_place(self, number: int) -> bool:
        return bool(self._indexes[number]["mappable"])

    def _decode(self, number: int, block: int, names: Sequence[str]) -> Any:
        index = self._indexes[number]
        file = decompressed(self._files[number]) if index["compressed"] else self._files[number]
        first, last = index["bounds"][block : block + 2]
        with arrow_file(file, self._ranges(number, block, names)) as stream:
            if not len(index["ends"]):
                reader = _open(stream, True, index["names"], names)
                batches = [reader.get_batch(batch) for batch in range(first, last)]
            else:
                batches = _stream_batches(stream, index, first, last)
        table = pa.Table.from_batches(batches).select(names)
        for column in table.columns:
            # The native gather checks the offsets of flat columns; pyarrow trusts those of the rest.
            column.validate(full=column.type.num_fields > 0 or column.type not in _CHECKED_LATER)
        return table

    def _ranges(self, number: int, block: int, names: Sequence[str]) -> list[tuple[int, int]]:
        index = self._indexes[number]
        ends = index["ends"]
        if not self._files[number].remote or index["compressed"] or not len(ends):
            return []
        first, last = index["bounds"][block : block + 2]
        return joined([(int(ends[first]), int(ends[last]))])


_CHECKED_LATER = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _open(stream: Any, is_file: bool, available: list[str], names: Sequence[str] | None) -> Any:
    included = None if names is None else [place for place, name in enumerate(available) if name in names]
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=included or None)
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(stream, options=options)


def _stream_batches(stream: Any, index: Mapping[str, Any], first: int, last: int) -> list[Any]:
    """Reads the schema and the dictionaries that come before batch `first`, and then skips to it."""
    reader = _open(stream, False, [], None)
    ends = index["ends"]
    for batch in index["with_dictionaries"]:
        if batch >= first:
            break
        stream.seek(ends[batch])
        reader.read_next_batch()
    stream.seek(ends[first])
    return [reader.read_next_batch() for _ in range(first, last)]


def _index(stored: File, settings: str) -> dict[str, Any]:
    file = decompressed(stored)
    head = checked_head(file, "arrow")
    is_file = head.startswith(_FILE_MAGIC)
    if not head or (is_file and read_range(file, file.size - len(_FILE_MAGIC), file.size) != _FILE_MAGIC):
        raise SourceError(
            f"{file} is truncated: its {file.size:,} bytes end without an Arrow footer; copy or download it again"
        )
    known = is_file or head.startswith(b"\xff\xff\xff\xff")
    with blaming(file, "is truncated or damaged" if known else "is not an Arrow file"), arrow_file(file) as stream:
        reader = _open(stream, is_file, [], None)
        schema = reader.schema
        types = schema_types(file, schema, json.loads(settings)["columns"])
        rows, sizes, asked_sizes, with_dictionaries = [], [], [], []
        ends = [] if is_file else [stream.tell()]
        mappable, dictionaries = file is stored and not file.remote, 0
        for number, batch in enumerate(_batches(reader, is_file)):
            batch.validate()
            rows.append(batch.num_rows)
            sizes.append(_stored_bytes(batch.columns))
            asked_sizes.append(_stored_bytes(batch[name] for name in types))
            mappable = mappable and not _was_compressed(batch)
            if not is_file:
                ends.append(stream.tell())
                if reader.stats.num_dictionary_batches > dictionaries:
                    dictionaries = reader.stats.num_dictionary_batches
                    with_dictionaries.append(number)
            for name, column in types.items():
                if depends_on_values(column):
                    batch[name].validate(full=True)
                    types[name] = observed_type(batch[name], column)
    bounds = block_bounds(sizes)
    return {
        "names": schema.names,
        "types": {name: column.dump() for name, column in types.items()},
        "block_rows": [sum(rows[start:stop]) for start, stop in itertools.pairwise(bounds)],
        "block_bytes": [sum(asked_sizes[start:stop]) for start, stop in itertools.pairwise(bounds)],
        "bytes": sum(sizes),
        "bounds": bounds,
        "ends": np.array(ends, np.int64),
        "with_dictionaries": with_dictionaries,
        "compressed": file is not stored,
        "mappable": mappable,
        "features": schema_notes(schema),
    }


def _batches(reader: Any, is_file: bool) -> Iterator[Any]:
    return map(reader.get_batch, range(reader.num_record_batches)) if is_file else iter(reader)


def _stored_bytes(arrays: Any) -> int:
    return sum(buffer.size for array in arrays for buffer in array.buffers() if buffer is not None)


def _was_compressed(batch: Any) -> bool:
    """A buffer that pyarrow had to allocate is mutable; one that is a slice of our read-only mapping is not."""
    return any(buffer and buffer.is_mutable for array in batch.columns for buffer in array.buffers())
