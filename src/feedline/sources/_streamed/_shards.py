"""A list of files as a stream, and what a format provides for it."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from feedline.dataset._content import digest
from feedline.dataset._dataset import Dataset
from feedline.dataset._file_stream import FileStream, Shards, Unhurried
from feedline.dataset._records import COLUMNS, INDEX, PART, ROW, SHARD, SIZE, START, STOP, Bundle, RecordTable
from feedline.dataset._stream_stages import StreamItems
from feedline.errors import ConfigError, SourceError
from feedline.plan._dealing import MANY_SHARDS, WHOLE, Pieces, Turn
from feedline.sources._format import Format
from feedline.sources._layouts._find import PartitionFile
from feedline.sources._tables._source import column_names, format_names
from feedline.storage._file import UNKNOWN, File, Missing
from feedline.storage._forward import ForwardFile, ReadPace, Unreadable
from feedline.storage._stat import stat_local, stat_remote
from feedline.storage._urls import strip_signature
from feedline.storage._versions import changed, take_witness
from feedline.workers._context import current

_BLOCK_BYTES, _BLOCK_RECORDS = 1 << 17, 512

# A record's value, where it starts and stops in the format's own measure, and its size in bytes.
StoredRecord = tuple[Any, int, int, int]


class RecordBlock(NamedTuple):
    """Consecutive records: the entries of `payload` from `first` on. The rest is as in `StoredRecord`, for each."""

    payload: Any
    first: int
    starts: Any
    stops: Any
    sizes: Any


def in_blocks(records: Iterator[StoredRecord], size: int = _BLOCK_BYTES) -> Iterator[RecordBlock]:
    """The records before an error still come."""
    while True:
        block, room, failure = [], size, None
        try:
            for record in records:
                block.append(record)
                if (room := room - record[3]) <= 0 or len(block) == _BLOCK_RECORDS:
                    break
        except SourceError as error:
            failure = error
        if block:
            values, *places = zip(*block, strict=True)
            payload, block, values, record = list(values), [], (), (None, 0, 0, 0)  # the payload alone holds them
            yield RecordBlock(payload, 0, *places)
        elif failure is None:
            return
        if failure is not None:
            raise failure


class Part(NamedTuple):
    blocks: Iterator[RecordBlock]
    first_row: int | None  # of the part in its file, if that is known
    is_whole: bool = False  # the file cannot be cut, so these are all its records, of which a part takes every n-th


class ShardFormat(ABC):
    """Where records start and how large they count decide the order, so both are a stored format."""

    windows = (1 << 20, 8 << 20)
    in_bytes = True  # whether a record's start is a byte of the decompressed file
    settings: Any  # all else that decides the rows

    @abstractmethod
    def count_pieces(self, source: ForwardFile) -> Pieces: ...

    @abstractmethod
    def open(self, source: ForwardFile, turn: Turn, offset: int) -> Part:
        """The records that start at or after `offset`, which is 0 or the stop of one of them."""

    @abstractmethod
    def bundle(self, records: RecordTable) -> Bundle: ...


def open_stream(files: list[File], found: ShardFormat, *, columns: Any = None, classes: Any = None) -> Dataset:
    """`columns` chooses among the partition columns."""
    shards = FileShards(files, found, columns)
    return Dataset._of(StreamItems(identity=shards.identity, classes=classes), FileStream.of(shards))


def stream_table(
    found: Format,
    paths: Any,
    columns: Any,
    storage_options: Mapping[str, Any] | None,
    make_reader: Callable[[list[str] | None], ShardFormat],
) -> Dataset:
    asked = column_names(columns)
    return open_stream(found.find_files(paths, storage_options, names_only=True), make_reader(asked), columns=asked)


class FileShards(Shards):
    def __init__(self, files: list[File], found: ShardFormat, columns: list[str] | None) -> None:
        self._files, self._format, self._columns = files, found, columns
        self._opened: dict[int, File] = {}
        self._pieces: Pieces | None = None
        unknown = [shard for shard, file in enumerate(files) if file.size == UNKNOWN]
        if unknown and len(files) < MANY_SHARDS:
            self._opened = dict(zip(unknown, _look_up([files[shard] for shard in unknown]), strict=True))
        self.names, self.windows = list(map(str, files)), found.windows
        self.sizes = [self._opened.get(shard, file).size for shard, file in enumerate(files)]
        self.is_remote = any(file.remote for file in files)
        self.locations = digest(
            [
                strip_signature(file.url) if "?" in file.url else name
                for file, name in zip(files, self.names, strict=True)
            ],
            self.sizes,
        )
        self.identity = digest([file.name for file in files], found.settings)

    def _file(self, shard: int) -> File:
        """The version that this process reads, in every cycle."""
        if shard not in self._opened:
            file = listed = self._files[shard]
            if listed.size == UNKNOWN or not listed.remote:
                [file] = _look_up([listed])
            if listed.size not in (UNKNOWN, file.size):
                raise changed(file)
            self._opened[shard] = (
                file if file.remote else dataclasses.replace(file, witness=take_witness(file, 1 << 18))
            )
        return self._opened[shard]

    def size_of(self, shard: int) -> int:
        return self._file(shard).size

    def count_pieces(self) -> Pieces:
        if self._pieces is None:
            largest = int(np.argmax(self.sizes)) if len(self.sizes) < MANY_SHARDS else 0
            try:
                with self._open(largest, Unhurried()) as source:
                    self._pieces = self._format.count_pieces(source)
            except Unreadable as error:
                raise SourceError(str(error)) from None
            except SourceError:  # damage, which a loader reports or skips
                self._pieces = WHOLE
        return self._pieces

    def _open(self, shard: int, pace: ReadPace) -> ForwardFile:
        try:
            return ForwardFile(self._file(shard), pace)
        except SourceError as error:
            raise Unreadable(str(error)) from None

    def read(self, turn: Turn, offset: int, row: int, pace: ReadPace) -> Iterator[RecordTable]:
        shard, part, parts = turn.shard, turn.part, turn.parts
        with self._open(shard, pace) as source:
            blocks, first_row, is_whole = self._format.open(source, turn, offset)
            row = row if offset else first_row or 0
            for payload, first, starts, stops, sizes in blocks:
                table, numbers = np.zeros((len(starts), COLUMNS), np.int64), np.arange(len(starts))
                table[:, INDEX], table[:, ROW], table[:, SHARD] = first + numbers, row + numbers, shard
                table[:, START], table[:, STOP], table[:, SIZE] = starts, stops, sizes
                table[:, PART], row = part if first_row is None else 0, row + len(table)
                if len(table := table[table[:, ROW] % parts == part] if is_whole and parts > 1 else table):
                    yield RecordTable([payload], table, {shard: self.names[shard]}, self._format.in_bytes)

    def bundle(self, records: RecordTable) -> Bundle:
        bundle, partitions = self._format.bundle(records), {shard: self._partition(shard) for shard in records.files}
        if not any(partitions.values()):
            return bundle
        added = [partitions[shard] for shard in records.table[:, SHARD].tolist()]
        return functools.partial(_with_partitions, bundle, added, self._columns)

    def _partition(self, shard: int) -> dict[str, Any]:
        file = self._files[shard]
        values = file.partition if isinstance(file, PartitionFile) else {}
        return {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in values.items()
            if name in (self._columns or values)
        }


def check_columns(file: File, columns: list[str] | None, stored: list[str]) -> None:
    """A row lacks the columns that its file lacks, as under `raw=True`. No pass tells whether any file has them."""
    stored = [*stored, *(file.partition if isinstance(file, PartitionFile) else ())]
    if absent := [name for name in columns or () if name not in stored]:
        message = f"{file} has no column {format_names(absent)}; its columns are {format_names(stored)}"
        if absent == columns:
            raise ConfigError(message)
        current().warn("absent columns", message)


def _look_up(files: list[File]) -> list[File]:
    urls = [file.url for file in files]
    found = stat_remote(urls, files[0].options) if files[0].remote else list(map(stat_local, urls))
    for listed, file in zip(files, found, strict=True):
        if not isinstance(file, File):
            raise SourceError(f"{listed} is a folder, not a file") if file else Missing(f"{listed} does not exist")
    return [
        dataclasses.replace(listed, size=file.size, stamp=file.stamp, seekable=file.seekable)
        for listed, file in zip(files, found, strict=True)
        if isinstance(file, File)
    ]


def _with_partitions(bundle: Bundle, added: list[dict[str, Any]], columns: list[str] | None) -> list[Any]:
    """A column that a file stores is not taken from its folder's name."""
    rows = []
    for row, more in zip(bundle(), added, strict=True):
        if isinstance(row, dict):
            row |= {name: value for name, value in more.items() if name not in row}
            row = row if columns is None else {name: row[name] for name in columns if name in row}
        rows.append(row)
    return rows
