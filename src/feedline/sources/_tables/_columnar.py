"""Random access to columnar files: a block is decoded once, kept in the cache, and mapped from there."""

import contextlib
import itertools
from abc import abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._native import tables as native
from feedline._ordered_map import ordered_map
from feedline.errors import FeedlineError, SourceError
from feedline.plan._keys import fold
from feedline.plan._types import Ids
from feedline.sources._tables import _block_cache
from feedline.sources._tables._block_cache import BlockCache, CachedBlock, thrashing_message
from feedline.sources._tables._blocks import Block, from_entry, gather, join_blocks, to_entry
from feedline.sources._tables._column_buffers import assemble, declared_type, list_lengths, modes, to_buffers
from feedline.sources._tables._source import TableSource, format_names
from feedline.sources._tables._types import Type
from feedline.storage import _cache
from feedline.storage._file import File
from feedline.storage._progress import Progress
from feedline.storage._read import read_ahead
from feedline.workers._context import current
from feedline.workers._cpus import usable_cpus

_LOCAL_THREADS = 8
_REMOTE_THREADS = 16
_MAX_PIECES = 16
_REMEMBERED_AHEAD = 4096


@contextlib.contextmanager
def blame_file(file: File, what: str) -> Iterator[None]:
    """Turns what pyarrow raises on a bad file into an error that names it."""
    try:
        yield
    except (FeedlineError, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError, IndexError, StopIteration) as error:
        cause = " ".join(str(error).split())
        raise SourceError(f"{file} {what} ({cause}); copy or download it again") from error


def schema_types(file: File, schema: Any, columns: list[str] | None) -> dict[str, Type]:
    """The declared types of those of `columns` that the file has."""
    parts = [part for part in schema if columns is None or part.name in columns]
    if twice := [name for name, count in Counter(part.name for part in parts).items() if count > 1]:
        raise SourceError(f"{file} has several columns named {format_names(twice)}; leave them out with `columns=`")
    try:
        return {part.name: declared_type(part.type) for part in parts}
    except ValueError as error:
        raise SourceError(f"in {file}, {error}; leave it out with `columns=`") from None


def schema_notes(schema: Any) -> str | None:
    """The features, as JSON, that Hugging Face writes into a schema."""
    notes: bytes | None = (schema.metadata or {}).get(b"huggingface")
    return None if notes is None else notes.decode(errors="replace")


class ColumnarSource(TableSource):
    """An index also has `block_bytes`, an estimate of each block's size once the columns asked for are decoded."""

    def __init__(self, files: Sequence[File], build: Callable[..., Mapping[str, Any]], columns: Any) -> None:
        self._block_bytes: list[int] = []
        super().__init__(files, build, columns)
        self._modes = {name: modes(column) for name, column in self.types.items()}
        self._blocks: BlockCache[Block] = BlockCache()
        self._filled_blocks = len(self._layout_().block_sizes)
        self._asked_ahead: set[int] = set()

    def _add_file(self, number: int, index: Mapping[str, Any]) -> None:
        super()._add_file(number, index)
        self._block_bytes += index["block_bytes"]

    @abstractmethod
    def _decode(self, number: int, block: int, names: Sequence[str]) -> Any:
        """These columns of one of a file's blocks, as an Arrow table."""

    @abstractmethod
    def _ranges(self, number: int, block: int, names: Sequence[str]) -> list[tuple[int, int]]:
        """The ranges of a remote file that `_decode` reads."""

    def _in_place(self, number: int) -> bool:
        """Whether `_decode` only maps the file, so that a copy in the cache would gain nothing."""
        return False

    def describe(self, index: int) -> str:
        file, row = self._locate_(index)
        return f"{file}, row {row}"

    def features(self) -> str | None:
        notes: str | None = self._indexes[self._first or 0]["features"]
        return notes

    def _read(self, ids: Ids, names: tuple[str, ...]) -> dict[str, Any]:
        if len(self) and (whole := self._blocks.join_all(self._filled_blocks, names, join_blocks)) is not None:
            return self._gather([whole], ids, names)
        counts = native.count_by_run(self._block_starts, ids)
        blocks = self._blocks.take(counts, names)
        if len(blocks) < len(counts):
            absent = {block: count for block, count in counts.items() if block not in blocks}
            if len(absent) > 1 and sum(self._block_bytes[block] for block in absent) > _block_cache.MEMORY_BYTES:
                return self._read_in_halves(ids, names)
            places = (np.searchsorted(self._block_starts, ids, side="right") - 1).tolist()
            blocks |= self._open_blocks(absent, dict(zip(places, ids.tolist(), strict=True)), names)
        return self._gather(blocks.values(), ids, names)

    def _gather(self, blocks: Collection[Block], ids: Ids, names: tuple[str, ...]) -> dict[str, Any]:
        results = iter(gather(blocks, ids, [mode for name in names for mode in self._modes[name]]))
        return {name: assemble(results, self.types[name]) for name in names}

    def _read_in_halves(self, ids: Ids, names: tuple[str, ...]) -> dict[str, Any]:
        """Bounds how many blocks one call holds open."""
        order = np.argsort(ids, kind="stable")
        low, high = (self._read(ids[half], names) for half in np.array_split(order, 2))
        back = np.argsort(order)
        columns: dict[str, Any] = {}
        for name in names:
            if isinstance(low[name], np.ndarray):
                columns[name] = np.concatenate([low[name], high[name]])[back]
            else:
                columns[name] = list(map((low[name] + high[name]).__getitem__, back.tolist()))
        return columns

    def _threads(self) -> int:
        return _REMOTE_THREADS if self._is_remote_() else min(usable_cpus(), _LOCAL_THREADS)

    def _open_blocks(self, counts: dict[int, int], rows: dict[int, int], names: tuple[str, ...]) -> dict[int, Block]:
        """The first batch of a full shuffle needs nearly every block, so they are decoded in parallel."""
        pass_number = current().pass_number

        def opened(block: int) -> Block:
            return self._blocks.open(
                block, names, counts[block], lambda: self._load_block(block, names, pass_number, rows[block])
            )

        if len(counts) == 1:
            return {block: opened(block) for block in counts}
        pool = ThreadPoolExecutor(min(len(counts), self._threads()), "feedline-blocks")
        # Each worker has an order of its own, or they would all queue for the same block.
        order = sorted(counts, key=lambda block: fold(rows[block]))
        try:
            return dict(zip(order, pool.map(opened, order), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)

    def _block_in_file(self, block: int) -> tuple[int, int]:
        number = bisect_right(self._file_blocks, block) - 1
        return number, block - self._file_blocks[number]

    def _load_block(self, block: int, names: tuple[str, ...], pass_number: int, row: int) -> CachedBlock[Block]:
        number, local = self._block_in_file(block)
        built: dict[str, Any] = {}

        def build() -> dict[str, Any]:
            if self._blocks.is_thrashing(block, names, pass_number, row):
                raise SourceError(thrashing_message(self._files[number], sum(self._block_bytes)))
            built.update(to_entry(*self._pieces(block, names)))
            return built

        if self._in_place(number):
            sizes, pieces = self._pieces(block, names)
            arrays = (
                array
                for piece in pieces
                for buffers in piece
                if isinstance(buffers, dict)
                for array in buffers.values()
            )
            cached, held = 0, sum(array.nbytes for array in arrays if array.flags.writeable)
        else:
            key = (self.index_kind, self._files[number], local, [(name, self.types[name].dump()) for name in names])
            entry = _cache.arrays("rows1", key, build, shared=False)
            sizes, pieces = from_entry(entry)
            stored = {name: array for name, array in entry.items() if name != "sizes"}
            held = sum(array.nbytes for name, array in stored.items() if name in built and array is built[name])
            cached = sum(array.nbytes for array in stored.values()) - held
        starts = list(itertools.accumulate(sizes, initial=int(self._block_starts[block])))
        return CachedBlock(Block(starts, pieces), sum(sizes), cached, held)

    def _table(self, block: int, names: Sequence[str]) -> Any:
        number, local = self._block_in_file(block)
        with blame_file(self._files[number], f"is damaged near row {self._first_row(block)}"):
            table = self._decode(number, local, names)
            if table.num_rows != self._block_starts[block + 1] - self._block_starts[block]:
                raise ValueError("a block does not have the rows that the file declares")
            return table

    def _first_row(self, block: int) -> int:
        return int(self._block_starts[block]) - self._file_starts[self._block_in_file(block)[0]]

    def _pieces(self, block: int, names: Sequence[str]) -> tuple[list[int], list[list[Any]]]:
        table = self._table(block, names)
        number = self._block_in_file(block)[0]
        with blame_file(self._files[number], f"is damaged near row {self._first_row(block)}"):
            if table.column(0).num_chunks > _MAX_PIECES and not self._in_place(number):
                table = table.combine_chunks()
            batches = [batch for batch in table.to_batches() if batch.num_rows]
            pieces = [
                [buffers for name in names for buffers in to_buffers(rows[name], self.types[name])] for rows in batches
            ]
        return [batch.num_rows for batch in batches], pieces

    def _measure(self, name: str) -> Iterator[Ids]:
        def lengths(block: int) -> list[Ids]:
            return [list_lengths(chunk) for chunk in self._table(block, [name]).column(0).chunks]

        blocks, threads = range(len(self._block_bytes)), self._threads()
        with ThreadPoolExecutor(threads) as pool, Progress(f"measuring {name}", len(blocks), unit="blocks") as bar:
            for future in ordered_map(lambda block: pool.submit(lengths, block), blocks, ahead=4 * threads):
                yield from future.result()
                bar.advance()

    def read_ahead(self, ids: Ids) -> None:
        names = tuple(self.types)
        if len(self._asked_ahead) > _REMEMBERED_AHEAD:
            self._asked_ahead = set()
        spans = []
        with contextlib.suppress(FeedlineError, OSError):  # the read itself will report it
            for block in native.count_by_run(self._block_starts, np.ascontiguousarray(ids, np.int64)):
                number, local = self._block_in_file(block)
                if self._files[number].remote and block not in self._asked_ahead and not self._blocks.has(block, names):
                    self._asked_ahead.add(block)
                    spans += [(number, *span) for span in self._ranges(number, local, names)]
        if spans:
            which, starts, stops = np.array(spans, np.int64).T
            read_ahead(self._files, which, starts, stops, exact=True)
