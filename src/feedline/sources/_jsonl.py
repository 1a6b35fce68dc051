"""JSON Lines files: one object on each line."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from feedline._checks import check_flag
from feedline.dataset._dataset import Dataset
from feedline.errors import SourceError
from feedline.plan._types import Ids
from feedline.sources._format import Format
from feedline.sources._streamed._shards import stream_table
from feedline.sources._streamed._text import JsonlFormat
from feedline.sources._tables._json import infer, parse, parse_checked, row_texts
from feedline.sources._tables._open import open_table
from feedline.sources._tables._text import MAX_COLUMNS, BadRow, RowIndex, Text, TextSource, at_end
from feedline.sources._tables._types import Type, alters_objects, as_column, merge, merge_fields
from feedline.storage._file import File
from feedline.storage._progress import Progress

_MEASURED_ROWS = 1024


def read_jsonl(
    paths: Any,
    *,
    columns: Sequence[str] | None = None,
    raw: bool = False,
    stream: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """The objects of JSON Lines files, each a dict of `columns` (default: every key that any row has).

    With `raw`, each row is as `json.loads` gives it. With `stream`, they are so too, nothing is indexed,
    and the data is endless.
    """
    if check_flag("stream", stream):
        return stream_table(FORMAT, paths, columns, storage_options, JsonlFormat)
    return Dataset(open_table(FORMAT, paths, columns, storage_options, raw=raw))


class JsonlSource(TextSource):
    """An index may also have `objects`: the types of the columns that hold objects, with what is uneven in them."""

    index_kind = "jsonl1"

    def __init__(self, files: Sequence[File], columns: Any, *, raw: bool = False) -> None:
        super().__init__(files, _index, columns, raw)
        # An earlier release's index does not tell whether objects differ, so the rows must.
        has_old_index = any("objects" not in index for index in self._indexes)
        self._unsure = set(filter(self._has_objects, self.types)) if has_old_index else set()

    def _rename_group(self, name: str) -> str:
        """Optional keys are usual in JSON, so only another spelling is suspect."""
        return "".join(filter(str.isalnum, name.casefold()))

    def _file_types(self, index: Mapping[str, Any]) -> dict[str, Type]:
        return {name: Type.load(dumped) for name, dumped in (index["types"] | index.get("objects", {})).items()}

    def _read_raw(self, ids: Ids, names: tuple[str, ...]) -> list[dict[str, Any]]:
        rows = list(map(parse, self._texts(ids)[0]))
        if self._asked is None and len(names) == len(self.types):
            return rows
        return [{name: row[name] for name in self._own_keys(row, names)} for row in rows]

    def _parse(self, texts: list[str], indexes: list[Mapping[str, Any]], names: tuple[str, ...]) -> dict[str, Any]:
        rows = list(map(parse, texts))
        if self._unsure and rows and not self._has_warned:
            seen = {name: infer([row.get(name) for row in rows]) for name in names if name in self._unsure}
            self._warn_altered([name for name, own in seen.items() if alters_objects(merge(self.types[name], own))])
        return {name: as_column([row.get(name) for row in rows], self.types[name]) for name in names}

    def _check(self, text: str, index: Mapping[str, Any]) -> None:
        parse_checked(text, index["encoding"])

    def _measure(self, name: str) -> Iterator[Ids]:
        for file, index in zip(self._files, self._indexes, strict=True):
            if index["bad"]:
                raise SourceError(f"every row's length is needed, but {file}, {index['first_bad']}; mend or delete it")
        with Progress(f"measuring {name}", len(self), unit="rows") as bar:
            for start in range(0, len(self), _MEASURED_ROWS):
                texts, _ = self._texts(np.arange(start, min(start + _MEASURED_ROWS, len(self))))
                yield np.array([len(parse(text).get(name) or ()) for text in texts], np.int64)
                bar.advance(len(texts))


class _JsonTypeInference:
    """What the rows of one file show about its columns."""

    def __init__(self, file: File, columns: list[str] | None) -> None:
        self._file, self._columns = file, columns
        self.names: dict[str, None] = {}
        self.types: dict[str, Type] | None = None

    def examine(self, rows: list[dict[str, Any]], lines: list[int]) -> None:
        keys = dict.fromkeys(chain.from_iterable(rows))
        self.names |= keys
        if len(self.names) > MAX_COLUMNS:
            raise SourceError(
                f"{self._file} has more than the limit of {MAX_COLUMNS:,} different keys by line {lines[-1]}; "
                "rows must share their keys, so move those that vary into a nested object"
            )
        asked = [name for name in keys if self._columns is None or name in self._columns]
        types = {name: infer([row.get(name) for row in rows]) for name in asked}
        self.types = types if self.types is None else merge_fields(self.types, types)


def _index(stored: File, settings: str) -> dict[str, Any]:
    text = Text(stored, "jsonl")
    inference = _JsonTypeInference(stored, json.loads(settings)["columns"])
    with RowIndex(text, inference.examine) as rows:
        for row, start, stop, line in row_texts(text):
            try:
                value = parse_checked(row, text.encoding)
            except BadRow as error:
                rows.add_bad(at_end(error, row) if stop == text.file.size else error, start, stop, line)
            else:
                rows.add(value, start, stop, line)
        index = rows.finish()
    types = inference.types or {}
    return index | {
        "names": list(inference.names),
        "types": {name: column.dump() for name, column in types.items()},
        "objects": {name: column.dump(uneven=True) for name, column in types.items() if column.fields},
        "firsts": {},  # an earlier release that shares the cache looks this up
    }


FORMAT = Format(
    "jsonl", "JSON Lines", read_jsonl, (".jsonl", ".ndjson", ".json"), hf_builder="json", table_source=JsonlSource
)
