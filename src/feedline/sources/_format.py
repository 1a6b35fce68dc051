"""The record in which a reader says what its files are called and which options it takes."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from feedline.dataset._dataset import Dataset
from feedline.sources._layouts._find import find_table_files
from feedline.storage._file import File
from feedline.storage._paths import resolve


@dataclasses.dataclass(frozen=True)
class ReaderOption:
    """A keyword argument of a `read_*` function, which the command line offers as `--name`."""

    name: str
    help: str
    parse: Callable[[str], Any] = str  # from the command line's text
    card: str | None = None  # its name in a Hugging Face dataset card
    card_default: Any = None  # what `datasets` reports where the card leaves it out


@dataclasses.dataclass(frozen=True)
class Format:
    name: str  # as in `--format`
    title: str  # as in a sentence
    read: Callable[..., Dataset]
    suffixes: tuple[str, ...] = ()
    options: tuple[ReaderOption, ...] = ()
    file_per_sample: bool = False  # such files are read from a folder, and are never compressed
    hf_builder: str | None = None  # what `datasets` calls it, if `read_hf` reads it
    table_source: Callable[..., Any] | None = None  # for tables: takes the files, `columns` and the options
    finder: Callable[[Any, Mapping[str, Any] | None], list[File]] | None = None  # where suffixes do not say enough

    def find_files(
        self, paths: Any, storage_options: Mapping[str, Any] | None, *, names_only: bool = False
    ) -> list[File]:
        if self.finder is not None:
            return self.finder(paths, storage_options)
        if self.table_source is not None:
            return find_table_files(paths, self.suffixes, storage_options, names_only=names_only)
        return resolve(
            paths, self.suffixes, storage_options, compressed=not self.file_per_sample, names_only=names_only
        )
