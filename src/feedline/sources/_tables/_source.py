"""Rows of typed columns, in many files and in blocks."""

import itertools
import json
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from feedline._checks import check_flag
from feedline.dataset._columns import Columns
from feedline.dataset._form import Form
from feedline.dataset._protocols import Layout, Source
from feedline.errors import ConfigError, SourceError
from feedline.plan._types import Ids
from feedline.sources._indexing import index_files
from feedline.sources._tables._types import (
    ABSENT,
    NOTHING,
    Type,
    alters_objects,
    batch_form,
    merge,
    only_widens,
    raw_batch_form,
    records,
)
from feedline.sources._warn import warn_caller as warn_caller
from feedline.storage import _cache
from feedline.storage._file import File
from feedline.storage._paths import fingerprint
from feedline.workers._context import current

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


def altered_message(names: Sequence[str]) -> str:
    return (
        f"the objects in the column {format_names(names)} are brought to one type: each gets the keys that it lacks, "
        "a missing number becomes NaN, and integers beside it or beside floats become floats; "
        "pass raw=True to get each row as it is stored"
    )


class TableSource(Source):
    """`build(file, settings)` indexes one file, given the columns and other settings as JSON.

    An index has `names` (all the file's columns), `types` (those asked for), `block_rows`, and `bytes` (the size of
    all columns once decompressed). `raw` changes only the rows: `types`, the indexes and the order stay the same.
    """

    releases_gil = True
    index_kind: ClassVar[str]  # also in the keys of all that is worked out from the rows
    entry_kind: ClassVar[str | None] = None  # of the indexes themselves, where their format has changed since
    indexing_holds_gil: ClassVar[bool] = False
    indexing_reads_all: ClassVar[bool] = True

    def __init__(
        self, files: Sequence[File], build: Callable[..., Mapping[str, Any]], columns: Any, raw: bool, **settings: Any
    ) -> None:
        self.raw = check_flag("raw", raw)
        self._files = list(files)
        self._asked = column_names(columns)
        self._settings = json.dumps({"columns": self._asked, **settings})
        entry_kind = self.entry_kind or self.index_kind
        for kind in (entry_kind, f"{entry_kind}-revised"):
            self._indexes = index_files(
                kind,
                build,
                self._files,
                self._settings,
                holds_gil=self.indexing_holds_gil,
                reads_all=self.indexing_reads_all,
            )
            if not any(map(self._is_outdated, range(len(self._files)))):
                break
        self.fingerprint = fingerprint(self._files, self._settings)

        block_rows, self._bytes = [], 0
        headers: dict[tuple[str, ...], int] = {}  # the first file that has each
        self._headers = headers
        for number, index in enumerate(self._indexes):
            self._add_file(number, index)
            block_rows.append(np.array(index["block_rows"], np.int64))
            self._bytes += index["bytes"]
            if any(index["block_rows"]):
                headers.setdefault(tuple(index["names"]), number)
        self._block_starts = np.cumsum(np.concatenate([[0], *block_rows]))
        self._file_blocks: list[int] = [0, *np.cumsum([len(rows) for rows in block_rows]).tolist()]
        self._file_starts: list[int] = self._block_starts[self._file_blocks].tolist()

        self.types = self._settle_types()
        self._has_one_header = len(headers) == 1 and (self._asked is not None or [*headers] == [tuple(self.types)])
        self._has_one_header &= all(self.types.keys() <= set(header) for header in headers)
        if not self.raw:
            self.check_headers()
        self._has_warned = False
        if altered := [
            name for name, column in self.types.items() if self._has_objects(name) and alters_objects(column)
        ]:
            self._has_warned = True
            warn_caller(altered_message(altered))

    def _warn_altered(self, names: Sequence[str]) -> None:
        """For what a read finds and the indexes did not show."""
        if names and not self._has_warned:
            self._has_warned = True
            current().warn(f"raw {self.fingerprint}", altered_message(names))

    def _is_outdated(self, number: int) -> bool:
        """Whether an earlier release made a file's index, and missed a type that the file declares."""
        return False

    def _add_file(self, number: int, index: Mapping[str, Any]) -> None:
        """Notes what else a format needs from each index."""

    def _has_objects(self, name: str) -> bool:
        """Whether a column's values are objects that are brought to the settled type."""
        return not self.raw and self.types[name].form == "record"

    def _file_types(self, index: Mapping[str, Any]) -> dict[str, Type]:
        return {name: Type.load(dumped) for name, dumped in index["types"].items()}

    def _merge(self, a: Type, b: Type) -> Type:
        return merge(a, b)

    def _settle_types(self) -> dict[str, Type]:
        """A file without rows may widen a type. Otherwise it has no say, since its writer had nothing to guess from."""
        types: dict[str, Type] | None = None
        available: dict[str, None] = {}
        unused: list[tuple[str, Type]] = []
        for index in self._indexes:
            available |= dict.fromkeys(index["names"])
            own = self._file_types(index)
            if not any(index["block_rows"]):
                unused += [(name, NOTHING if column.kind == "null" else column) for name, column in own.items()]
            elif types is None:
                types = own
            elif own != types:
                types = {name: self._merge(types.get(name, ABSENT), own.get(name, ABSENT)) for name in types | own}

        first = self._files[0]
        if not available and not (self.raw and len(self)):
            fault = "holds only empty objects" if len(self) else "holds no data"
            others = f", like the other {len(self._files) - 1} files" if len(self._files) > 1 else ""
            raise SourceError(f"{first} {fault}{others}; export or download it again")
        if absent := [name for name in self._asked or () if name not in available]:
            raise ConfigError(
                f"{first} has no column {format_names(absent)}; its columns are {format_names(available)}"
            )

        names = self._asked or [name for name in available if types is None or name in types]
        settled = {name: NOTHING if types is None else types.get(name, ABSENT) for name in names}
        for name, column in unused:
            if name in settled and only_widens(settled[name], merged := self._merge(settled[name], column)):
                settled[name] = merged
        return settled

    def check_headers(self) -> None:
        """For a reader that fills in the columns that a file lacks."""
        self._check_related()
        if (renamed := self._find_renamed()) is not None:
            a, b = (next(self._files[first] for own, first in self._headers.items() if name in own) for name in renamed)
            warn_caller(
                f"{a} has the column {renamed[0]!r} and {b} has {renamed[1]!r}, and no file has both, so each is "
                "missing in the other's rows; if they are one column, rename it in the files, or pass raw=True and "
                "join them with `map`"
            )

    def _find_renamed(self) -> tuple[str, str] | None:
        """Two columns that no file has together, of which at least one is read."""
        homes: dict[str, int] = {}  # a bit for each header that has the column
        for place, header in enumerate(self._headers):
            for name in header:
                homes[name] = homes.get(name, 0) | 1 << place
        groups: dict[str, dict[int, str]] = {}
        for name in sorted(homes, key=lambda name: name not in self.types):
            groups.setdefault(self._rename_group(name), {}).setdefault(homes[name], name)
        pairs = (pair for group in groups.values() for pair in itertools.combinations(group.values(), 2))
        return next(((a, b) for a, b in pairs if a in self.types and not homes[a] & homes[b]), None)

    def _rename_group(self, name: str) -> str:
        """What two names must share to be suspected of standing for one column."""
        return ""

    def _check_related(self) -> None:
        """Files that have no column in common are no shards of one table, but such things as its description."""
        groups: dict[int, dict[str, None]] = {}  # by their first file
        for header, number in self._headers.items():
            related = [first for first, names in groups.items() if not names.keys().isdisjoint(header)]
            if header:
                groups[min([number, *related])] = dict.fromkeys(
                    [*(name for first in related for name in groups.pop(first)), *header]
                )
        if len(groups) > 1:
            a, b = sorted(groups)[:2]
            raise SourceError(
                f"the files' schemas disagree: {self._files[b]} has the keys {format_names(groups[b])}, "
                f"and none of those in {self._files[a]} ({format_names(groups[a])}); "
                "name the files that you want with a pattern, or pass raw=True to read all as they are"
            )

    @abstractmethod
    def _read(self, ids: Ids, names: tuple[str, ...]) -> dict[str, Any]:
        """Under `raw`, each column has Python values, with `None` for the rows of a file that lacks it."""

    def _read_raw(self, ids: Ids, names: tuple[str, ...]) -> list[dict[str, Any]]:
        rows = records(self._read(ids, names)) if names else [{} for _ in range(len(ids))]
        if self._has_one_header:
            return rows
        numbers = self._file_numbers(ids)
        keys = {number: self._own_keys(self._indexes[number]["names"], names) for number in set(numbers)}
        return [{name: row[name] for name in keys[number]} for row, number in zip(rows, numbers, strict=True)]

    def _own_keys(self, stored: Iterable[str], names: tuple[str, ...]) -> list[str]:
        """Those of `names` that are `stored`, in the order of `columns=` or else as stored."""
        order, others = (stored, set(names)) if self._asked is None else (names, set(stored))
        return [name for name in order if name in others]

    def _file_numbers(self, ids: Ids) -> list[int]:
        return [bisect_right(self._file_starts, index) - 1 for index in ids.tolist()]

    def _measure(self, name: str) -> Iterator[Ids]:
        """The length of each row's list, in order. Formats that have lists provide it."""
        raise NotImplementedError

    def __len__(self) -> int:
        return self._file_starts[-1]

    def read(self, ids: Ids, wanted: Container[Any] | None = None) -> Any:
        """`Columns`, or under `raw` a list of dicts."""
        ids = np.ascontiguousarray(ids, np.int64)
        names = tuple(name for name in self.types if wanted is None or name in wanted)
        if self.raw:
            return self._read_raw(ids, names)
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

    def _form_(self) -> dict[Any, Form]:
        return {name: (raw_batch_form if self.raw else batch_form)(column) for name, column in self.types.items()}

    def _version_(self) -> list[Any]:
        return [self.index_kind, self._settings, self.raw, *self._files]

    def _is_remote_(self) -> bool:
        return any(file.remote for file in self._files)

    @property
    def list_fields(self) -> tuple[str, ...]:
        return tuple(name for name, column in self.types.items() if column.form == "vector")

    def _lengths_(self, field: str | None) -> Ids | None:
        lists = [name for name, column in self.types.items() if column.kind == "list"]
        if field is None and len(candidates := self.list_fields or lists) == 1:
            field = candidates[0]
        return self._lengths_of(field) if field is not None and field in lists else None

    def _lengths_of(self, name: str) -> Ids:
        entry = _cache.arrays("lengths1", (self.index_kind, name, *self._files), lambda: {"all": self._measure(name)})
        lengths: Ids = entry["all"]
        return lengths
