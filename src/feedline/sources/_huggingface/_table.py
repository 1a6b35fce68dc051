"""A table with its Hugging Face features applied."""

import contextlib
import json
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.dataset._columns import Columns
from feedline.dataset._form import Form
from feedline.errors import SampleError
from feedline.plan._types import Ids
from feedline.sources._csv import CsvSource
from feedline.sources._huggingface._features import (
    Cast,
    inferred_feature,
    plan_cast,
    schema_features,
)
from feedline.sources._tables._cells import convert
from feedline.sources._tables._columnar import ColumnarSource
from feedline.sources._tables._json import infer
from feedline.sources._tables._source import TableSource, altered_message, warn_caller
from feedline.sources._tables._types import (
    NOTHING,
    Type,
    alters_objects,
    as_column,
    batch_form,
    merge,
    raw_batch_form,
)
from feedline.sources._wrapper import SourceWrapper
from feedline.storage import _cache
from feedline.storage._progress import Progress

_SCANNED_ROWS = 2048
# The cells that `datasets`, through pandas, takes for missing text.
_NO_TEXT = frozenset({
    "", "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN", "<NA>", "N/A", "NA",
    "NULL", "NaN", "None", "n/a", "nan", "null",
})  # fmt: skip


def no_text_of(settings: Mapping[str, Any]) -> Collection[str]:
    return _NO_TEXT if settings.get("keep_default_na", True) and settings.get("na_filter", True) else ()


class HfTable(SourceWrapper):
    """`open_files(raw)` opens the files. `features` are the card's, or else those in the files' own schema.

    A column that a feature changes is made from the values as stored, so that no guess at its type comes between.
    """

    _inner: TableSource

    def __init__(
        self,
        open_files: Callable[[bool], TableSource],
        features: Mapping[str, Any],
        settings: Mapping[str, Any],
        *,
        raw: bool,
        parsed: bool,
    ) -> None:
        # A text file's typed reader would warn of guesses that the features overrule.
        table = open_files(raw or (parsed and bool(features)))
        self._raw = raw
        self._no_text = no_text_of(settings)
        self.features = dict(features) or _stored_features(table)
        self._casts: dict[str, Cast] = {}
        for name, stored in table.types.items():
            feature = self.features.get(name) or (inferred_feature(stored) if raw and parsed else None)
            if cast := plan_cast(feature, stored, raw=raw, parsed=parsed):
                self._casts[name] = cast
        self._typed: TableSource | None = None if table.raw else table
        if table.raw and not raw and not self._casts:
            table = self._typed = open_files(False)
        super().__init__(open_files(True) if self._casts and not table.raw else table)

        for name, cast in list(self._casts.items()):
            if cast.may_fail and not raw:
                self._settle(name, cast)
        self.types = table.types | {name: cast.type for name, cast in self._casts.items()}
        self.fingerprint = table.fingerprint
        if self._typed is None and not raw:
            table.check_headers()
            if altered := [name for name, column in self.types.items() if alters_objects(column)]:
                warn_caller(altered_message(altered))

    def _settle(self, name: str, cast: Cast) -> None:
        """Reads a column once, to learn whether it fits its feature and whether any of its values is missing."""

        def scan() -> dict[str, Any]:
            found = NOTHING
            for values in self._chunks(name):
                try:
                    found = merge(found, infer(list(map(cast.convert, values))))
                except ValueError as error:
                    return {"fault": str(error)}
            return {"type": _joined(cast.type, found).dump()}

        key = (*self._version_(), name)
        entry = _cache.arrays("features1", key, scan)
        if "type" in entry:
            self._casts[name] = cast._replace(type=Type.load(entry["type"]))
        else:
            del self._casts[name]
            warn_caller(
                f"the column {name!r} is read as it is stored, because {entry['fault']}; mend the files or the card"
            )

    def _chunks(self, name: str) -> Iterator[list[Any]]:
        with Progress(f"checking {name}", len(self), unit="rows") as bar:
            for start in range(0, len(self), _SCANNED_ROWS):
                ids = np.arange(start, min(start + _SCANNED_ROWS, len(self)))
                try:
                    yield self._stored(ids, [name])[name]
                except SampleError:  # a bad line fails by itself when it is read
                    for row in ids.reshape(-1, 1):
                        with contextlib.suppress(SampleError):
                            yield self._stored(row, [name])[name]
                bar.advance(len(ids))

    def _stored(self, ids: Ids, names: list[str]) -> dict[str, list[Any]]:
        rows = self._inner.read(ids, names)
        columns = {name: [row.get(name) for row in rows] for name in names}
        if isinstance(self._inner, CsvSource):
            return {name: self._from_cells(name, cells) for name, cells in columns.items()}
        return columns

    def _from_cells(self, name: str, cells: list[str | None]) -> list[Any]:
        stored, cast = self._inner.types[name], self._casts.get(name)
        if stored.form != "number" or (cast and cast.type.kind == "text"):
            is_text = cast is None or not cast.may_fail
            return cells if is_text and not self._raw else [None if cell in self._no_text else cell for cell in cells]
        kind = {"bool": bool, "int": int, "float": float}[stored.kind]
        return [kind(value) if value == value else None for value in convert(cells, stored).tolist()]

    def read(self, ids: Ids, wanted: Container[Any] | None = None) -> Columns:
        if self._typed is not None and not self._casts:
            rows: Columns = self._typed.read(ids, wanted)
            return rows
        names = [name for name in self.types if wanted is None or name in wanted]
        own = [name for name in names if self._typed is None or name in self._casts]
        columns = {} if self._typed is None else self._typed.read(ids, set(names) - set(own))._by_name
        for name, values in self._stored(ids, own).items():
            if cast := self._casts.get(name):
                try:
                    values = list(map(cast.convert, values))
                except ValueError as error:
                    raise ValueError(f"in the column {name!r}, {error}") from None
            columns[name] = values if self._raw else as_column(values, self.types[name])
        return Columns._of({name: columns[name] for name in names}, len(ids))

    def file_of(self, row: int) -> int:
        return self._inner.row_in_file(row)[0]

    def _form_(self) -> dict[Any, Form]:
        typed = {} if self._typed is None else self._typed._form_()
        form_of = raw_batch_form if self._raw else batch_form
        return {
            name: form_of(column) if self._typed is None or name in self._casts else typed[name]
            for name, column in self.types.items()
        }

    def _version_(self) -> list[Any]:
        return [*self._inner._version_(), self._raw, json.dumps([self.features, bool(self._no_text)])]


def _joined(planned: Type, seen: Type) -> Type:
    """`planned`, with what the values show about its numbers."""
    if planned.kind in ("bool", "int") and seen.kind == planned.kind:
        return seen
    if planned.item is not None and seen.item is not None:
        return replace(planned, item=_joined(planned.item, seen.item))
    fields = {name: _joined(part, seen.fields.get(name, NOTHING)) for name, part in planned.fields.items()}
    return replace(planned, fields=fields)


def _stored_features(table: TableSource) -> dict[str, Any]:
    if not isinstance(table, ColumnarSource):
        return {}
    return schema_features(
        table.features(), lambda: [f for f in table._schema(table._first or 0)[0] if f.name in table.types]
    )
