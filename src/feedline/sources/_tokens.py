"""`read_tokens`: files of token ids, read in place."""

import functools
import os
import warnings
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from feedline._checks import check_optional_int
from feedline.dataset._columns import Columns
from feedline.dataset._dataset import Dataset
from feedline.dataset._joined import group_rows
from feedline.dataset._protocols import Layout, Source
from feedline.errors import ConfigError, SourceError
from feedline.plan._packing import place_tokens
from feedline.plan._types import Ids
from feedline.sources._format import Format, ReaderOption
from feedline.sources._indexing import index_files, map_files
from feedline.sources._token_formats import check_declared, index_flat, index_megatron
from feedline.storage import _read
from feedline.storage._file import File, Missing, Refused
from feedline.storage._index import CachedIndex
from feedline.storage._paths import fingerprint, locate, resolve
from feedline.storage._urls import plain_path, split_query

_SUFFIXES = (".bin", ".npy", ".idx")
_BLOCK_BYTES = 1 << 24
_SCAN = 1 << 18


def read_tokens(
    paths: Any,
    *,
    dtype: DTypeLike | None = None,
    eos: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Samples `{"tokens": int64 array}` from Megatron `.bin`/`.idx` pairs, or from flat `.bin` or `.npy` files.

    A flat file is cut after each `eos`, and without one is a single document. `dtype` is needed where no header or
    index gives it.
    """
    files = _data_files(paths, storage_options)
    return Dataset(TokenSource(files, _check_dtype(dtype), check_optional_int("eos", eos, least=0)))


def _check_dtype(dtype: DTypeLike | None) -> str | None:
    try:
        if dtype is None or np.dtype(dtype).kind in "iu":
            return None if dtype is None else np.dtype(dtype).str
    except (TypeError, ValueError):
        pass
    raise ConfigError(f'dtype={dtype!r} is not a NumPy integer type, such as "uint16" or "int32"')


def _data_files(paths: Any, options: Mapping[str, Any] | None) -> list[File]:
    """A Megatron pair may be named by either file, by both, or by the prefix that they share."""
    try:
        files = resolve(paths, _SUFFIXES, options)
    except Missing:
        several = not isinstance(paths, str | bytes | os.PathLike)
        paths = [file for path in (paths if several else [paths]) for file in _by_prefix(path, options)]
        files = resolve(paths, _SUFFIXES, options)
    urls = {file.url for file in files}
    chosen = []
    for file in files:
        if not file.name.endswith(".idx"):
            chosen.append(file)
        elif (url := _with_suffix(file, ".bin")) not in urls:
            try:
                chosen.append(locate(url, options))
            except Missing:
                raise SourceError(f"{file} has no .bin beside it; copy that too") from None
    return resolve(chosen, _SUFFIXES, options)


def _by_prefix(path: Any, options: Mapping[str, Any] | None) -> list[File]:
    try:
        return resolve(path, _SUFFIXES, options)
    except Missing as error:
        base, query = split_query(plain_path(path))
        try:
            return resolve(f"{base}.bin{query}", _SUFFIXES, options)
        except Missing:
            raise error from None


def _with_suffix(file: File, suffix: str) -> str:
    base, query = split_query(file.url)
    return os.path.splitext(base)[0] + suffix + query


def _index_beside(dtype: str | None, file: File) -> File | None:
    try:
        return locate(_with_suffix(file, ".idx"), file.options) if file.name.endswith(".bin") else None
    except (Missing, Refused) as error:
        # A store that may not be listed refuses names that do not exist, and flat files there must still open.
        if isinstance(error, Missing) or (file.remote and dtype is not None):
            return None
        raise


def _join_indexes(files: list[File], idxs: list[File | None], dtype: str | None, eos: int | None) -> dict[str, Any]:
    """One index for all files: each document's first byte in its file, and its length."""
    pairs = list(zip(files, idxs, strict=True))
    megatron = index_files("megatron1", index_megatron, [idx for idx in idxs if idx is not None])
    flat = index_files("tokens1", index_flat, [file for file, idx in pairs if idx is None], dtype, eos)

    def each() -> Iterator[dict[str, Any]]:
        with_idx, without = iter(megatron), iter(flat)
        return (next(without if idx is None else with_idx) for idx in idxs)

    for (file, idx), part in zip(pairs, each(), strict=True):
        if idx is not None:
            check_declared(idx, np.dtype(part["dtype"]), dtype)
            if part["size"] != file.size:
                raise SourceError(
                    f"{idx} describes {part['size']:,} bytes of tokens, but {file} has {file.size:,}; "
                    "the .bin is truncated, or the two come from different runs: copy both again"
                )
    blocks: list[Ids] = []

    def offsets() -> Iterator[Ids]:
        first = 0
        for part in each():
            offset, block = part["offset"], -1
            for start in range(0, len(part["lengths"]), _SCAN):
                sizes = part["lengths"][start : start + _SCAN] * np.dtype(part["dtype"]).itemsize
                found = offset + np.cumsum(sizes) - sizes
                blocks.append(first + np.flatnonzero(np.diff(found // _BLOCK_BYTES, prepend=block)))
                first, offset, block = first + len(sizes), offset + sizes.sum(), found[-1] // _BLOCK_BYTES
                yield found

    return {
        "offsets": offsets(),
        "block_starts": iter(blocks),  # the cache drains the iterators in turn, so the list is complete by then
        "lengths": (part["lengths"] for part in each()),
        "file_starts": np.cumsum([0, *(len(part["lengths"]) for part in each())]),
        "dtypes": np.array([part["dtype"] for part in each()], "S3"),
        "never_cut": all(part["cut"] and len(part["lengths"]) <= 1 for part in each()),
    }


class TokenSource(Source):
    releases_gil = True

    def __init__(self, files: list[File], dtype: str | None, eos: int | None) -> None:
        self._files, self._remote = files, any(file.remote for file in files)
        beside = functools.partial(_index_beside, dtype)
        idxs = list(map_files(beside, files, label="looking for .idx files") if self._remote else map(beside, files))
        self._index = CachedIndex(
            "tokenset1",
            (*files, *idxs, dtype, eos),
            functools.partial(_join_indexes, files, idxs, dtype, eos),
            copy_small=True,
        )
        self._starts = np.array(self._index["file_starts"])
        kinds, self._kind_of = np.unique(self._index["dtypes"], return_inverse=True)
        self._kinds = [np.dtype(kind.decode()) for kind in kinds]
        self._widths = np.array([kind.itemsize for kind in self._kinds])[self._kind_of]
        self.fingerprint = fingerprint(files, len(self), [kind.str for kind in self._kinds])
        if self._index["never_cut"] and len(self):
            warnings.warn(f"eos={eos} ends no document inside {files[0]} or the others; check eos", stacklevel=3)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _file_of(self, ids: Any) -> Any:
        return np.searchsorted(self._starts, ids, side="right") - 1

    def _ranges(self, ids: Ids, starts: Ids, counts: Ids) -> tuple[Ids, Ids, Ids]:
        """Files and byte ranges, with neighbours joined into one read."""
        which = self._file_of(ids)
        widths = self._widths[which]
        first = self._index["offsets"][ids] + starts * widths
        last = first + counts * widths
        apart = np.flatnonzero((first[1:] != last[:-1]) | (which[1:] != which[:-1]))
        heads = np.concatenate([[0], apart + 1])
        return which[heads], first[heads], last[np.append(apart, -1)]

    def _read_spans_(self, ids: Ids, starts: Ids, counts: Ids) -> Ids:
        if len(self._kinds) == 1:
            return self._read(self._kinds[0], ids, starts, counts)
        tokens, places = np.empty(counts.sum(), np.int64), np.cumsum(counts) - counts
        for kind, rows in group_rows(self._kind_of[self._file_of(ids)]):
            found = self._read(self._kinds[kind], ids[rows], starts[rows], counts[rows])
            place_tokens(found, places[rows], counts[rows], tokens)
        return tokens

    def _read(self, kind: np.dtype[Any], ids: Ids, starts: Ids, counts: Ids) -> Ids:
        data = b"".join(_read.read_spans(self._files, *self._ranges(ids, starts, counts)))
        return np.frombuffer(data, kind).astype(np.int64)

    def _read_spans_ahead_(self, ids: Ids, starts: Ids, counts: Ids) -> None:
        if self._remote and len(ids):
            _read.read_ahead(self._files, *self._ranges(ids, starts, counts))

    def read(self, ids: Ids, wanted: Container[Any] | None = None) -> Sequence[Any]:
        if not len(ids) or (wanted is not None and "tokens" not in wanted):
            return Columns._of({}, len(ids))
        counts = self._index["lengths"][ids]
        tokens = self._read_spans_(ids, np.zeros_like(ids), counts)
        ends = np.cumsum(counts).tolist()
        return Columns._of({"tokens": [tokens[a:b] for a, b in zip([0, *ends], ends, strict=False)]}, len(ids))

    def read_ahead(self, ids: Ids) -> None:
        self._read_spans_ahead_(ids, np.zeros_like(ids), self._index["lengths"][ids])

    def _is_remote_(self) -> bool:
        return self._remote

    def describe(self, index: int) -> str:
        file, row = self._locate_(index)
        return f"document {row} of {file}"

    def _locate_(self, index: int) -> tuple[str | None, int]:
        number = self._file_of(index)
        return str(self._files[number]), index - int(self._starts[number])

    def _lengths_(self, field: str | None) -> Ids | None:
        return self._index["lengths"] if field in (None, "tokens") else None

    def _layout_(self) -> Layout:
        sizes = np.diff(self._index["block_starts"], append=len(self))
        return Layout(sizes, sum(file.size for file in self._files), wants_lanes=len(self._files) > 1)


FORMAT = Format(
    "tokens",
    "token files",
    read_tokens,
    _SUFFIXES,
    options=(
        ReaderOption("dtype", "the type of a flat .bin, such as uint16"),
        ReaderOption("eos", "the token that ends a document", int),
    ),
    finder=_data_files,
)
