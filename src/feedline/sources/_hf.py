"""Hugging Face datasets, on the Hub or in a folder, read in place by the reader of their format."""

import csv
import os
import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

from feedline._checks import check_flag
from feedline.dataset._columns import Columns
from feedline.dataset._dataset import Dataset
from feedline.dataset._form import LISTED, Form
from feedline.errors import ConfigError, SourceError
from feedline.plan._types import Ids
from feedline.sources._format import Format, ReaderOption
from feedline.sources._huggingface._builder import Split
from feedline.sources._huggingface._hub import find_split
from feedline.sources._huggingface._images import HfImageSource
from feedline.sources._huggingface._stream import stream_split
from feedline.sources._huggingface._table import HfTable
from feedline.sources._huggingface._tars import HfTarSource
from feedline.sources._layouts._logs import UUID, follow_logs
from feedline.sources._layouts._place import names_of
from feedline.sources._registry import BY_HF_BUILDER, format_of
from feedline.sources._tables._source import TableSource, column_names, format_names, warn_caller
from feedline.sources._wrapper import SourceWrapper
from feedline.storage._file import File
from feedline.storage._paths import check_options, fingerprint, resolve
from feedline.storage._urls import is_url

# Arguments in a card that would change the rows and that our readers do not follow, with their harmless values.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("filters", "field", "skiprows", "nrows", "usecols", "escapechar", "comment"), (None,)),
    **dict.fromkeys(("thousands", "na_values", "true_values", "false_values", "converters"), (None,)),
    "index_col": (None, False),
    "skipfooter": (0,),
    "decimal": (".",),
    "quotechar": ('"',),
    "quoting": (csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC),
    "doublequote": (True,),
}
_LOG_FILE = re.compile(r"/_delta_log/|/metadata/v?\d+[^/]*\.metadata\.json$")
_STREAM = "stream it with fl.from_iterable(datasets.load_dataset(name, split=..., streaming=True))"


def read_hf(
    name: str | os.PathLike[str],
    *,
    split: str = "train",
    config: str | None = None,
    revision: str | None = None,
    columns: Sequence[str] | None = None,
    raw: bool = False,
    stream: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """One split of a Hub dataset, or of a local folder or zip archive. `ds.classes` has the names of its labels.

    `revision` is a branch, tag or commit. The token is the one that you logged in with, or `storage_options["token"]`.
    With `raw`, each row is as `datasets` gives it, but with its media undecoded. With `stream` it is so too,
    nothing is indexed, and the data is endless.
    """
    raw, stream = check_flag("raw", raw), check_flag("stream", stream)
    found = find_split(name, split, config, revision, check_options(storage_options))
    return _open_stream(found, columns) if stream else Dataset(HfSource(found, columns, raw=raw))


class HfSource(SourceWrapper):
    """`names` are the columns, `features` their declared types, and `class_names` the classes of each `ClassLabel`."""

    _inner: HfTable | HfImageSource | HfTarSource

    def __init__(self, split: Split, columns: Any = None, *, raw: bool = False) -> None:
        _check_settings(split)
        asked = column_names(columns) or split.settings.get("columns")
        super().__init__(inner := _open(split, asked, raw))
        available = list(inner.types) if isinstance(inner, HfTable) else inner.names
        if absent := [name for name in asked or () if name not in available]:
            raise ConfigError(
                f"the dataset has no column {format_names(absent)}; its columns are {format_names(available)}"
            )
        self.features = features = inner.features if isinstance(inner, HfTable) else split.features
        self.names: list[str] = asked or available
        self.class_names: dict[str, list[str]] = {
            name: list(feature["names"])
            for name in self.names
            if isinstance(feature := features.get(name), dict) and feature.get("_type") == "ClassLabel"
        }
        if isinstance(inner, HfImageSource) and inner.classes is not None and "label" in self.names:
            self.class_names["label"] = inner.classes
        self.classes = self.class_names.get("label") or next(iter(self.class_names.values()), None)
        self.fingerprint = fingerprint([], inner.fingerprint, asked, self.class_names)

        if raw and not asked:  # a column that only the features have is `None`
            self.names = [name for name in dict.fromkeys([*features, *available]) if name in (split.shown or [name])]
        self._is_whole = self.names == available

    def read(self, ids: Ids, wanted: Container[Any] | None = None) -> Columns:
        if self._is_whole:
            return self._inner.read(ids, wanted)
        names = [name for name in self.names if wanted is None or name in wanted]
        columns = self._inner.read(ids, names)._by_name
        return Columns._of({name: columns.get(name, [None] * len(ids)) for name in names}, len(ids))

    def _form_(self) -> Form:
        form = self._inner._form_()
        return {name: form.get(name, LISTED) for name in self.names} if isinstance(form, dict) else None

    def _version_(self) -> list[Any] | None:
        parts = self._inner._version_()
        return None if parts is None else [*parts, self.fingerprint, *self.names]


def _check_settings(split: Split) -> None:
    harmless = _UNSUPPORTED | {"header": ("infer", None if split.settings.get("names") else 0)}
    if used := [name for name, value in split.settings.items() if name in harmless and value not in harmless[name]]:
        raise SourceError(f"the dataset's card sets {format_names(used)}, which read_hf does not follow; {_STREAM}")
    if ignored := [name for name in ("skipinitialspace", "dialect") if split.settings.get(name)]:
        warn_caller(f"the dataset's card sets {format_names(ignored)}, which read_hf ignores; to follow it, {_STREAM}")


def _format_of(split: Split) -> Format:
    if (found := BY_HF_BUILDER.get(split.format)) is None:
        *others, last = (known.title for known in BY_HF_BUILDER.values())
        raise SourceError(
            f"the dataset's format is {split.format!r}, and read_hf reads {', '.join(others)} and {last}; {_STREAM}"
        )
    return found


def _open_stream(split: Split, columns: Any) -> Dataset:
    _check_settings(split)
    if (found := _format_of(split)).file_per_sample:
        raise ConfigError(
            "the dataset has a file for each sample, and so opens from its list of files anyway; leave out stream=True"
        )
    files = resolve(split.paths, found.suffixes, split.storage_options, compressed=True, names_only=True)
    if found.table_source is not None:
        files = _live_files(files, found, split, names_only=True)
    asked = column_names(columns) or split.settings.get("columns")
    return stream_split(split, found, files, asked, **_card_options(found, split))


def _open(split: Split, columns: list[str] | None, raw: bool) -> HfTable | HfImageSource | HfTarSource:
    if (found := _format_of(split)).file_per_sample:

        def open_metadata(paths: list[str]) -> HfTable:
            return _open_table(format_of(paths[0]), resolve(paths, (), split.storage_options), None, split, raw)

        return HfImageSource(split, open_metadata)
    files = resolve(split.paths, found.suffixes, split.storage_options, compressed=True)
    if found.table_source is None:
        return HfTarSource(files, split, raw=raw)
    return _open_table(found, _live_files(files, found, split), columns, split, raw)


def _live_files(files: list[File], found: Format, split: Split, *, names_only: bool = False) -> list[File]:
    """`datasets` knows no table logs, and would take dead files and the log itself for data."""
    if log := next((file for file in files if _LOG_FILE.search(file.url)), None):
        raise SourceError(f"{log} is part of a table's log, not data; read the table with fl.read_parquet")
    # Each look at the Hub counts against its limits.
    if not split.root or (is_url(files[0].url) and not any(UUID.search(file.name) for file in files)):
        return files
    dead, _ = follow_logs(files, {names_of(split.root)}, parquet=found.name == "parquet", whole=False)
    if not (live := [file for file in files if file.url not in dead]):
        raise SourceError(f"the table's log lists none of the split's files in {split.root} as live")
    return resolve(live, (), split.storage_options, names_only=names_only) if dead else files


def _card_options(found: Format, split: Split) -> dict[str, Any]:
    return {
        option.name: value
        for option in found.options
        if option.card and (value := split.settings.get(option.card, option.card_default)) != option.card_default
    }


def _open_table(found: Format | None, files: list[File], columns: list[str] | None, split: Split, raw: bool) -> HfTable:
    assert found is not None

    def open_files(stored: bool) -> TableSource:
        assert found.table_source is not None
        table: TableSource = found.table_source(files, columns, raw=stored, **_card_options(found, split))
        return table

    return HfTable(open_files, split.features, split.settings, raw=raw, parsed=found.name in ("jsonl", "csv"))


FORMAT = Format(
    "hf",
    "Hugging Face datasets",
    read_hf,
    options=tuple(ReaderOption(name, f"the {name}") for name in ("split", "config", "revision")),
)
