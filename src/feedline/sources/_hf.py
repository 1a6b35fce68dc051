"""Hugging Face datasets, on the Hub or in a folder, read in place by the reader of their format."""

import csv
import json
import os
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.dataset._columns import Columns, to_columns
from feedline.dataset._dataset import Dataset
from feedline.dataset._protocols import Layout, Source
from feedline.errors import ConfigError, SourceError
from feedline.plan._types import Ids
from feedline.sources._format import Format, ReaderOption
from feedline.sources._registry import BY_HF_BUILDER, format_of
from feedline.sources._tables._columnar import ColumnarSource
from feedline.sources._tables._hf_images import HfImageSource
from feedline.sources._tables._hub import Split, find_split
from feedline.sources._tables._source import TableSource, column_names, format_names
from feedline.sources._tables._types import Type
from feedline.sources._tar import TarSource
from feedline.storage._paths import check_options, fingerprint, resolve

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
_STREAM = "stream it with fl.from_iterable(datasets.load_dataset(..., streaming=True))"


def read_hf(
    name: str | os.PathLike[str],
    *,
    split: str = "train",
    config: str | None = None,
    revision: str | None = None,
    columns: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """One split of a Hub dataset or a local dataset folder. `ds.classes` has the names of its labels.

    `revision` is a branch, tag or commit. The token is the one that you logged in with, or `storage_options["token"]`.
    """
    found = find_split(name, split, config, revision, check_options(storage_options))
    return Dataset(HfSource(found, columns))


class HfSource(Source):
    """`names` are the columns, and `class_names` the classes of each column that is a `ClassLabel`."""

    releases_gil = True

    def __init__(self, split: Split, columns: Any = None) -> None:
        harmless = _UNSUPPORTED | {"header": ("infer", None if split.settings.get("names") else 0)}
        if used := [name for name, value in split.settings.items() if name in harmless and value not in harmless[name]]:
            raise SourceError(f"the dataset's card sets {format_names(used)}, which read_hf does not follow; {_STREAM}")
        asked = column_names(columns) or split.settings.get("columns")
        self._inner, available = _open(split, asked)
        if absent := [name for name in asked or () if name not in available]:
            raise ConfigError(
                f"the dataset has no column {format_names(absent)}; its columns are {format_names(available)}"
            )
        self.names: list[str] = asked or available
        self._asked = asked

        features = split.features or _stored_features(self._inner)
        self.class_names: dict[str, list[str]] = {
            name: list(feature["names"])
            for name in self.names
            if isinstance(feature := features.get(name), dict) and feature.get("_type") == "ClassLabel"
        }
        if isinstance(self._inner, HfImageSource) and self._inner.classes is not None and "label" in self.names:
            self.class_names["label"] = self._inner.classes
        self.classes = self.class_names.get("label") or next(iter(self.class_names.values()), None)
        table = self._inner.table if isinstance(self._inner, HfImageSource) else self._inner
        # A label may be spelt out or missing, and is a whole number all the same.
        self._numbers = {
            name: {label: number for number, label in enumerate(classes)}
            for name, classes in self.class_names.items()
            if isinstance(table, TableSource) and _needs_numbering(table.types[name])
        }
        self.fingerprint = fingerprint([], self._inner.fingerprint, asked, self.class_names)

    def __len__(self) -> int:
        return len(self._inner)

    def read(self, ids: Ids, wanted: Container[Any] | None = None) -> Sequence[Any]:
        if self._asked is None:
            rows = self._inner.read(ids, wanted)
        else:
            names = [name for name in self._asked if wanted is None or name in wanted]
            rows = self._inner.read(ids, names)
            if (table := to_columns(rows)) is None:
                return [{name: row[name] for name in names if name in row} for row in rows]
            rows = Columns._of({name: table._by_name[name] for name in names if name in table._by_name}, len(ids))
        if isinstance(rows, Columns):
            for name in self._numbers.keys() & rows._by_name:
                rows._by_name[name] = self._number_labels(name, rows._by_name[name])
        return rows

    def _number_labels(self, name: str, labels: Any) -> Ids:
        """A missing label is -1, as in Hugging Face's unlabelled test splits."""
        if isinstance(labels, np.ndarray):
            return np.where(np.isnan(labels), -1, labels).astype(np.int64)
        numbers = self._numbers[name]
        if unknown := [label for label in labels if label and label not in numbers]:
            raise ValueError(
                f"{name!r} is {unknown[0]!r}, which is not among the card's classes, {format_names(numbers)}"
            )
        return np.array([numbers.get(label or "", -1) for label in labels], np.int64)

    def describe(self, index: int) -> str | None:
        return self._inner.describe(index)

    def _locate_(self, index: int) -> tuple[str | None, int]:
        return self._inner._locate_(index)

    def _layout_(self) -> Layout | None:
        return self._inner._layout_()

    def _lengths_(self, field: str | None) -> Ids | None:
        return self._inner._lengths_(field)

    def _is_remote_(self) -> bool:
        return self._inner._is_remote_()

    def read_ahead(self, ids: Ids) -> None:
        self._inner.read_ahead(ids)


def _needs_numbering(column: Type) -> bool:
    return column.kind in ("text", "null") or (column.kind == "int" and column.missing and not column.huge)


def _open(split: Split, columns: list[str] | None) -> tuple[TableSource | TarSource | HfImageSource, list[str]]:
    """The reader of the split's format, and its columns."""
    if (found := BY_HF_BUILDER.get(split.format)) is None:
        *others, last = (known.title for known in BY_HF_BUILDER.values())
        raise SourceError(
            f"the dataset's format is {split.format!r}, and read_hf reads {', '.join(others)} and {last}; {_STREAM}"
        )
    if found.table_source is not None:
        table = _open_table(found, split.paths, columns, split)
        return table, list(table.types)
    if found.file_per_sample:
        images = HfImageSource(split, lambda paths: _open_table(format_of(paths[0]), paths, None, split))
        return images, images.names
    tars = TarSource(resolve(split.paths, (), split.storage_options))
    first = tars.read(np.arange(min(len(tars), 8)))
    return tars, list(dict.fromkeys(name for sample in first for name in sample))


def _open_table(found: Format | None, paths: list[str], columns: list[str] | None, split: Split) -> TableSource:
    assert found is not None and found.table_source is not None
    options = {
        option.name: value
        for option in found.options
        if option.card and (value := split.settings.get(option.card, option.card_default)) != option.card_default
    }
    table: TableSource = found.table_source(resolve(paths, (), split.storage_options), columns, **options)
    return table


def _stored_features(source: Source) -> dict[str, Any]:
    """Without a card, the features may still be in the schema of the files."""
    try:
        notes = source.features() if isinstance(source, ColumnarSource) else None
        return dict(json.loads(notes or "")["info"]["features"])
    except (ValueError, LookupError, TypeError):
        return {}


FORMAT = Format(
    "hf",
    "Hugging Face datasets",
    read_hf,
    options=tuple(ReaderOption(name, f"the {name}") for name in ("split", "config", "revision")),
)
