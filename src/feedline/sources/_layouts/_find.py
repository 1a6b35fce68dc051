"""From the paths that a table reader was given to the table's files, each with its partition columns."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

from feedline.errors import SourceError
from feedline.sources._layouts._logs import follow_logs
from feedline.sources._layouts._place import Names, names_of
from feedline.storage._file import File
from feedline.storage._paths import check_options, in_full, resolve
from feedline.storage._urls import expand_braces, plain_path, redact
from feedline.storage._zip import Archives

_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclasses.dataclass(frozen=True, slots=True, repr=False)
class PartitionFile(File):
    """A file that carries its partition columns, so that they hold in whatever company it is opened."""

    partition: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)  # numbers as NumPy scalars


def find_table_files(
    paths: Any, suffixes: Sequence[str], options: Mapping[str, Any] | None, *, names_only: bool = False
) -> list[File]:
    several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes | Mapping)
    paths = list(paths) if several and not isinstance(paths, set | frozenset) else paths
    files = resolve(paths, suffixes, options, compressed=True, names_only=names_only)
    given = [plain_path(path) for path in (paths if several else [paths]) if not isinstance(path, File)]
    if not given:
        return files
    archives = Archives(check_options(options))
    targets = {_target(in_full(path, archives)) for pattern in given for path in (pattern, *expand_braces(pattern))}
    found = [file for file in files if names_of(file.url) not in targets]
    dead, declared = follow_logs(found, targets, parquet=".parquet" in suffixes)
    if dead:
        if not (files := [file for file in files if file.url not in dead]):
            raise SourceError(
                f"the table's log lists none of the files of {redact(given[0])} as live; "
                "to read them all the same, pass a list of files"
            )
        # Their names, which are in the fingerprint, must not depend on dead files.
        files = resolve(files, (), options, names_only=names_only)

    places = {*targets, *(names_of(file.url)[:-1] for file in files)}
    shared = [names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, zip(*places, strict=False))]
    depth = len(shared)
    # A list of files may happen to lie in one partition.
    while several and not found and depth and "=" in shared[depth - 1]:
        depth -= 1
    partitions = _hive_partitions([file for file in files if file.url not in declared], depth) | declared
    return [_with_partition(file, partitions[file.url]) for file in files]


def _target(path: str) -> Names:
    names = names_of(path)
    return names if names[-1] else names[:-1]


def _with_partition(file: File, partition: Mapping[str, Any]) -> File:
    if not partition:
        return file
    return PartitionFile(
        **{part.name: getattr(file, part.name) for part in dataclasses.fields(File)}, partition=partition
    )


def _hive_partitions(files: list[File], depth: int) -> dict[str, Mapping[str, Any]]:
    """By URL, the `key=value` folders from `depth` on, as `pyarrow.dataset` reads them."""
    folders = {file.url: names_of(file.url)[depth:-1] for file in files}
    texts: dict[Names, dict[str, str | None]] = {folder: {} for folder in folders.values()}
    for folder, found in texts.items():
        for key, equals, value in (name.partition("=") for name in folder):
            if key and equals:
                found.setdefault(unquote(key), None if value == _NULL else unquote(value, errors="surrogateescape"))
    keys = dict.fromkeys(key for found in texts.values() for key in found)
    columns = {key: _typed([found.get(key) for found in texts.values()]) for key in keys}
    rows = {folder: {key: values[row] for key, values in columns.items()} for row, folder in enumerate(texts)}
    return {url: rows[folder] for url, folder in folders.items()}


def _typed(texts: list[str | None]) -> list[Any]:
    import pyarrow as pa

    try:
        numbers = pa.array(texts, pa.string()).cast(pa.int32()).to_pylist()
    except ValueError:
        return texts
    return [None if number is None else np.int32(number) for number in numbers]
