"""Rows of typed columns, in many files and in blocks."""

import json
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from feedline.dataset._columns import Columns
from feedline.dataset._protocols import Layout, Source
from feedline.errors import ConfigError, SourceError
from feedline.plan._types import Ids
from feedline.sources._indexing import index_files
from feedline.sources._tables._types import MIXED, NOTHING, Type, merge
from feedline.storage import _cache
from feedline.storage._file import File
from feedline.storage._paths import fingerprint

# Block sizes decide the default lanes, and so the sample order: changing these changes a stored format.
_BLOCK_BYTES = 2 << 20
_BLOCKS_PER_FILE = 1024


def block_bytes(file_bytes: int) -> int:
    """The size up to which a file's rows, row groups or record batches are joined into a block."""
    return max(_BLOCK_BYTES, file_bytes // _BLOCKS_PER_FILE)


def block_bounds(sizes: Sequence[int]) -> list[int]:
    """Cuts parts of these sizes into blocks: block b has the parts from `bounds[b]` to `bounds[b + 1]`."""
    target, filled, bounds = block_bytes(sum(sizes)), 0, [0]
    for part, size in enumerate(sizes, 1):
        filled += size
        if filled >= target or part == len(sizes):
            bounds.append(part)
            filled = 0
    return bounds


def column_names(columns: Any, argument: str = "columns") -> list[str] | None:
    if columns is None:
        return None
    names = [columns] if isinstance(columns, str) or not hasattr(columns, "__iter__") else list(columns)
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ConfigError(f"{argument}={columns!r} must be a list of distinct column names")
    return sorted(names) if isinstance(columns, set | frozenset) else names


def format_names(names: Any) -> str:
    shown = [repr(name) for name in names]
    return ", ".join(shown[:20]) + (f" and {len(shown) - 20} more" if len(shown) > 20 else "")


class TableSource(Source):
    """`build(file, settings)` indexes one file, given the columns and other settings as JSON.

    An index has `names` (all the file's columns), `types` (those asked for), `block_rows`, and `bytes` (the size of
    all columns once decompressed).
    """

    releases_gil = True
    index_kind: ClassVar[str]
    indexing_holds_gil: ClassVar[bool] = False

    def __init__(
        self, files: Sequence[File], build: Callable[..., Mapping[str, Any]], columns: Any, **settings: Any
    ) -> None:
        self._files = list(files)
        self._asked = column_names(columns)
        self._settings = json.dumps({"columns": self._asked, **settings})
        self._indexes = index_files(
            self.index_kind, build, self._files, self._settings, holds_gil=self.indexing_holds_gil
        )
        self.fingerprint = fingerprint(self._files, self._settings)
        self.types: dict[str, Type] = {}
        self._first: int | None = None  # the first file that has columns

        block_rows, self._bytes = [], 0
        available: dict[str, None] = {}
        for number in range(len(self._files)):
            index = self._indexes[number]
            available |= dict.fromkeys(index["names"])
            self._add_file(number, index)
            block_rows.append(np.array(index["block_rows"], np.int64))
            self._bytes += index["bytes"]
        self._block_starts = np.cumsum(np.concatenate([[0], *block_rows]))
        self._file_blocks: list[int] = [0, *np.cumsum([len(rows) for rows in block_rows]).tolist()]
        self._file_starts: list[int] = self._block_starts[self._file_blocks].tolist()

        if not available:
            others = f", nor do the other {len(files) - 1} files" if len(files) > 1 else ""
            raise SourceError(f"{files[0]} holds no data{others}; export or download it again")
        if self._asked is not None:
            if absent := [name for name in self._asked if name not in available]:
                raise ConfigError(
                    f"{files[0]} has no column {format_names(absent)}; its columns are {format_names(available)}"
                )
            self.types = {name: self.types[name] for name in self._asked}

    def _add_file(self, number: int, index: Mapping[str, Any]) -> None:
        if index["names"]:
            self._add_types(number, index)
            self._first = number if self._first is None else self._first

    def _add_types(self, number: int, index: Mapping[str, Any]) -> None:
        """Joins one more file's types to those of the files before it."""
        types = {name: Type.load(dumped) for name, dumped in index["types"].items()}
        if not any(index["block_rows"]):
            types = {name: NOTHING if column.kind == "null" else column for name, column in types.items()}
        if self._first is None:
            self.types = types
            return
        first, file = self._files[self._first], self._files[number]
        for names, has, lacks in ((self.types.keys() - types, first, file), (types.keys() - self.types, file, first)):
            if names:
                raise SourceError(
                    f"the files' schemas disagree: {has} has the column {format_names(sorted(names))} "
                    f"and {lacks} does not; read them apart, or pass `columns=` with the columns that they share"
                )
        for name, before in self.types.items():
            self.types[name] = self._merge(before, types[name])
            if self.types[name] == MIXED:
                other = next(
                    self._files[earlier]
                    for earlier in (*range(number), self._first)
                    if name in (known := self._indexes[earlier]["types"])
                    and self._merge(Type.load(known[name]), types[name]) == MIXED
                )
                raise SourceError(
                    f"the files' schemas disagree: column {name!r} is {before} in {other} but {types[name]} in {file}; "
                    "read them apart, or leave it out with `columns=`"
                )

    def _merge(self, a: Type, b: Type) -> Type:
        return merge(a, b, declared=True)

    @abstractmethod
    def _read(self, ids: Ids, names: tuple[str, ...]) -> dict[str, Any]: ...

    def _measure(self, name: str) -> Iterator[Ids]:
        """The length of each row's list, in order. Formats that have lists provide it."""
        raise NotImplementedError

    def __len__(self) -> int:
        return self._file_starts[-1]

    def read(self, ids: Ids, wanted: Container[Any] | None = None) -> Columns:
        ids = np.ascontiguousarray(ids, np.int64)
        names = tuple(name for name in self.types if wanted is None or name in wanted)
        return Columns._of(self._read(ids, names) if names else {}, len(ids))

    def row_in_file(self, index: int) -> tuple[int, int]:
        number = bisect_right(self._file_starts, index) - 1
        return number, index - self._file_starts[number]

    def _locate_(self, index: int) -> tuple[str | None, int]:
        number, row = self.row_in_file(index)
        return str(self._files[number]), row

    def _layout_(self) -> Layout:
        rows = np.diff(self._block_starts)
        return Layout(rows[rows > 0], self._bytes, wants_lanes=len(self._files) > 1)

    def _is_remote_(self) -> bool:
        return any(file.remote for file in self._files)

    @property
    def list_fields(self) -> tuple[str, ...]:
        return tuple(name for name, column in self.types.items() if column.form == "vector")

    def _lengths_(self, field: str | None) -> Ids | None:
        lists = [name for name, column in self.types.items() if column.kind == "list"]
        if field is None and len(candidates := self.list_fields or lists) == 1:
            field = candidates[0]
        if field is None or field not in lists:
            return None
        name = field
        entry = _cache.arrays("lengths1", (self.index_kind, name, *self._files), lambda: {"all": self._measure(name)})
        lengths: Ids = entry["all"]
        return lengths
