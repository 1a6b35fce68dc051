"""Runs `cache`'s pass into a file of rows, holding no more than a chunk's table in memory."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from feedline.dataset._code_digest import PYTHON
from feedline.dataset._row_file import KIND, ScratchFile
from feedline.dataset._row_job import NO_SEQUENCE, Field, RowJob, RowTable, join_tables
from feedline.dataset._scan_cache import is_by_other_code
from feedline.dataset._scan_job import ids_of, run_scan
from feedline.plan._types import Ids
from feedline.storage import _cache, _entry
from feedline.storage._store import Draft, NoRoom, Store, size_text

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

_COPIED_AT_ONCE = 4 << 20
_NUMBER_BYTES = 8
# The whole is judged from a hundredth of the samples, within these bounds.
_FEWEST_JUDGED, _MOST_JUDGED = 64, 100_000


class _TableSpool:
    """The chunks' tables, kept on disk until the last row is written."""

    def __init__(self, file: ScratchFile) -> None:
        self._file = file
        self._chunks: list[tuple[int, int, list[Field]]] = []  # each one's place in the file, rows and fields
        self._sequences: set[Field] = set()
        self.fields: list[Field] = []

    def add(self, table: RowTable) -> None:
        self._chunks.append((self._file.tell(), len(table.sizes), list(table.lengths)))
        self._file.write(np.concatenate([table.sizes, *table.lengths.values()]))
        self._sequences.update(field for field, lengths in table.lengths.items() if lengths.max() != NO_SEQUENCE)

    def _read(self, place: int, rows: int, column: int) -> Ids:
        size = rows * _NUMBER_BYTES
        return np.frombuffer(os.pread(self._file.fileno(), size, place + column * size), np.int64)

    def offsets(self) -> Iterator[Ids]:
        ends = np.zeros(1, np.int64)
        yield ends
        for place, rows, _ in self._chunks:
            yield (ends := ends[-1] + np.cumsum(self._read(place, rows, 0)))

    def lengths(self) -> Iterator[Ids]:
        """Also fills `fields`."""
        for field in self._chunks[0][2] if self._chunks else ():
            if field in self._sequences and all(field in fields for _, _, fields in self._chunks):
                self.fields.append(field)
                for place, rows, fields in self._chunks:
                    yield np.maximum(self._read(place, rows, 1 + fields.index(field)), 0)


class RowWriter:
    """With a `name`, each chunk is also kept as an entry of its own until the pass ends, for a later try to take up.

    The pass never reads back the chunks that it saves, so it does not matter if the cache evicts them.
    """

    def __init__(
        self, job: RowJob, backend: str, store: Store, name: str | None, code: str, check: Callable[[], None]
    ) -> None:
        self._job, self._backend, self._store, self._name = job, backend, store, name
        self._code, self._check = code, check
        self._rows = self._bytes = 0
        self.took_other_code = False

    def write(self, draft: Draft) -> None:
        self._check()
        with contextlib.closing(ScratchFile(self._store)) as file:
            spool = _TableSpool(file)
            with contextlib.closing(self._data(draft, spool)) as data:
                arrays = {"data": data, "offsets": spool.offsets(), "lengths": spool.lengths()}
                _entry.write(draft, arrays | {"fields": spool.fields} | self._origin(), self._finish)

    def _origin(self) -> dict[str, Any]:
        return {"python": PYTHON, "code": self._code}

    def _finish(self) -> None:
        """The chunks go before the whole appears, or the cache would evict other entries to hold both."""
        if self._name is not None:
            for chunk in self._job.chunks:
                self._store.remove(self._chunk_name(chunk))
        self._check()

    def _data(self, draft: Draft, spool: _TableSpool) -> Generator[Bytes, None, None]:
        job = self._job
        yield np.empty(0, np.uint8)
        saved = {chunk for chunk in job.chunks if self._load(chunk) is not None}
        missing = [chunk for chunk in job.chunks if chunk not in saved]
        with contextlib.closing(run_scan(job, self._backend, missing)) as fresh:
            for chunk in job.chunks:
                start, tables = draft.tell(), list[RowTable]()
                for data, table in self._again(chunk) if chunk in saved else _take(fresh, len(job.span(chunk))):
                    self._count(len(data), table)
                    tables.append(table)
                    yield np.frombuffer(data, np.uint8)
                spool.add(table := join_tables(tables))
                if self._name is not None and chunk not in saved:
                    self._save(chunk, _read_back(draft, start), table)

    def _count(self, size: int, table: RowTable) -> None:
        """Refuses as soon as the rows would not fit even if those to come were half the size of those so far."""
        self._rows += len(table.sizes)
        self._bytes += size + len(table.sizes) * _NUMBER_BYTES * (1 + len(table.lengths))
        total = self._job.stage.size
        to_come = self._bytes * (total - self._rows) // self._rows
        can_judge = self._rows >= min(max(total // 100, _FEWEST_JUDGED), _MOST_JUDGED)
        if self._bytes + can_judge * to_come // 2 > self._store.limit:
            raise NoRoom(
                f"going by the first {self._rows:,} of {total:,} samples they take about "
                f"{size_text(self._bytes + to_come)}, and the cache's limit is {size_text(self._store.limit)}; "
                "raise FEEDLINE_CACHE_SIZE, with FEEDLINE_CACHE on a disk that has the room, or drop fields first"
            )

    def _chunk_name(self, chunk: int) -> str:
        return _cache.entry_name(KIND, (self._name, chunk, self._job.chunks.step))

    def _load(self, chunk: int) -> dict[str, Any] | None:
        return None if self._name is None else _entry.read(self._store.path(self._chunk_name(chunk)))

    def _again(self, chunk: int) -> Iterator[tuple[Any, RowTable]]:
        if (saved := self._load(chunk)) is None:  # evicted since the pass began
            yield from (self._job.run_here(ids_of(task)) for task in self._job.tasks(chunk))
            return
        self.took_other_code |= is_by_other_code(saved, self._code)
        sizes, *lengths = saved["table"]
        yield saved["data"], RowTable(sizes, dict(zip(saved["fields"], lengths, strict=True)))

    def _save(self, chunk: int, data: Iterator[Bytes], table: RowTable) -> None:
        numbers = np.stack([table.sizes, *table.lengths.values()])
        values = {"data": data, "table": numbers, "fields": list(table.lengths)} | self._origin()
        # The pass can do without it, and holds the claim on the whole.
        with contextlib.suppress(NoRoom), Draft(self._store, self._chunk_name(chunk)) as draft:
            _entry.write(draft, values, lambda: None)


def _take(results: Iterator[tuple[bytes, RowTable]], rows: int) -> Iterator[tuple[Any, RowTable]]:
    while rows:
        data, table = next(results)
        rows -= len(table.sizes)
        yield data, table


def _read_back(draft: Draft, start: int) -> Iterator[Bytes]:
    for place in range(start, draft.tell(), _COPIED_AT_ONCE):
        yield np.frombuffer(os.pread(draft.fileno(), min(_COPIED_AT_ONCE, draft.tell() - place), place), np.uint8)
