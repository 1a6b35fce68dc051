"""A Hugging Face split as a stream, with its features applied as under `raw=True`."""

import functools
from collections.abc import Mapping
from typing import Any

from feedline.dataset._dataset import Dataset
from feedline.dataset._records import SHARD, Bundle, RecordTable
from feedline.errors import ConfigError, SampleError
from feedline.plan._dealing import Pieces, Turn
from feedline.sources._format import Format
from feedline.sources._huggingface._builder import Split
from feedline.sources._huggingface._features import Cast, plan_cast, schema_features
from feedline.sources._huggingface._table import no_text_of
from feedline.sources._huggingface._tars import as_raw
from feedline.sources._streamed._columnar import ArrowFormat, Convert, ParquetFormat
from feedline.sources._streamed._shards import Part, ShardFormat, open_stream
from feedline.sources._streamed._tar import TarFormat
from feedline.sources._streamed._text import CsvFormat, JsonlFormat
from feedline.sources._tables._json import infer
from feedline.sources._tables._schema import schema_notes, schema_types
from feedline.sources._tables._source import column_names, format_names
from feedline.storage._file import File
from feedline.storage._forward import ForwardFile


def stream_split(split: Split, found: Format, files: list[File], columns: list[str] | None, **options: Any) -> Dataset:
    """`options` are the card's arguments for the format's reader."""
    features = split.features
    if features and (absent := [name for name in columns or () if name not in features]):
        raise ConfigError(f"the dataset has no column {format_names(absent)}; its columns are {format_names(features)}")
    columns = columns or split.shown
    reader: ShardFormat
    if found.name in ("parquet", "arrow"):
        kind = ParquetFormat if found.name == "parquet" else ArrowFormat
        reader = kind(columns, functools.partial(_convert_for, features, columns))
    elif found.name == "tar":
        reader = _Converted(TarFormat("webdataset"), functools.partial(_tar_row, split.media, features, columns))
    elif found.name == "jsonl":
        reader = _Converted(JsonlFormat(columns), _ParsedRows(features, columns, ()))
    else:
        cells = CsvFormat(columns, options.get("delimiter"), column_names(options.get("names"), "names"))
        reader = _Converted(cells, _ParsedRows(features, columns, no_text_of(split.settings)))
    reader.settings = [reader.settings, "hf"]
    labels = {
        name: list(feature["names"])
        for name, feature in features.items()
        if name in (columns or features) and isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
    return open_stream(files, reader, classes=labels.get("label") or next(iter(labels.values()), None))


def _convert_for(features: Mapping[str, Any], columns: list[str] | None, file: File, schema: Any) -> Convert | None:
    features = features or schema_features(schema_notes(schema), lambda: schema)
    casts = {
        name: cast
        for name, stored in schema_types(file, schema, None).items()
        if (cast := plan_cast(features.get(name), stored, raw=True, parsed=False))
    }
    names = columns or list(dict.fromkeys([*features, *schema.names]))
    return functools.partial(_cast_row, names, casts) if casts or names != schema.names else None


def _cast_row(names: list[str], casts: Mapping[str, Cast | None], row: dict[str, Any]) -> dict[str, Any]:
    """A column that only the features have is `None`."""
    row = {name: row.get(name) for name in names}
    for name, cast in casts.items():
        try:
            if cast is not None and row[name] is not None:
                row[name] = cast.convert(row[name])
        except ValueError as error:
            raise ValueError(f"in the column {name!r}, {error}") from None
    return row


class _ParsedRows:
    """A text file declares no types, so each value's own type says what its feature asks of it."""

    def __init__(self, features: Mapping[str, Any], columns: list[str] | None, no_text: Any) -> None:
        self._features, self._columns, self._no_text = features, columns, no_text
        self._plain: dict[tuple[str, type], Cast | None] = {}

    def __call__(self, row: dict[str, Any], url: str) -> dict[str, Any]:
        if self._no_text:
            row = {name: None if cell in self._no_text else cell for name, cell in row.items()}
        casts = {name: self._cast(name, value) for name, value in row.items() if name in self._features}
        return _cast_row(self._columns or list(dict.fromkeys([*self._features, *row])), casts, row)

    def _cast(self, name: str, value: Any) -> Cast | None:
        if isinstance(value, list | dict) or (name, type(value)) not in self._plain:
            self._plain[name, type(value)] = plan_cast(self._features[name], infer([value]), raw=True, parsed=True)
        return self._plain[name, type(value)]


def _tar_row(media: Any, features: Any, columns: list[str] | None, row: dict[str, Any], url: str) -> dict[str, Any]:
    row = {name: as_raw(row["__key__"], name, value, media) for name, value in row.items()} | {"__url__": url}
    return {name: row.get(name) for name in columns or dict.fromkeys([*features, *row])}


class _Converted(ShardFormat):
    """`convert(row, url)` is applied to each row of another format."""

    def __init__(self, inner: ShardFormat, convert: Any) -> None:
        self._inner, self._convert = inner, convert
        self.windows, self.settings = inner.windows, inner.settings

    def count_pieces(self, source: ForwardFile) -> Pieces:
        return self._inner.count_pieces(source)

    def open(self, source: ForwardFile, turn: Turn, offset: int) -> Part:
        return self._inner.open(source, turn, offset)

    def bundle(self, records: RecordTable) -> Bundle:
        urls = [records.files[shard] for shard in records.table[:, SHARD].tolist()]
        return functools.partial(_convert_all, self._inner.bundle(records), urls, self._convert)


def _convert_all(bundle: Bundle, urls: list[str], convert: Any) -> list[Any]:
    rows: list[Any] = []
    for row, url in zip(bundle(), urls, strict=True):
        try:
            rows.append(row if isinstance(row, SampleError) else convert(row, url))
        except ValueError as error:
            rows.append(SampleError(str(error)))
    return rows
