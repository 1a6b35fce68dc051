"""Tar shards in the WebDataset layout, read by offset."""

import dataclasses
import functools
import itertools
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from feedline._checks import check_choice, check_flag
from feedline.dataset._columns import Columns
from feedline.dataset._dataset import Dataset
from feedline.dataset._form import LISTED, Form
from feedline.dataset._protocols import FilePart, Layout, Source
from feedline.errors import SourceError
from feedline.plan._types import Ids
from feedline.sources._format import Format, ReaderOption
from feedline.sources._streamed._shards import open_stream
from feedline.sources._streamed._tar import TarFormat
from feedline.sources._tar_census import describe_oddities, read_keys, take_census
from feedline.sources._tar_fields import DECODINGS, decoder
from feedline.sources._tar_index import MAX_MEMBER_BYTES, explain_size, index_shards
from feedline.sources._tar_scan import is_downloaded
from feedline.storage._compression import decompress
from feedline.storage._file import File
from feedline.storage._index import CachedIndex
from feedline.storage._left_out import warn
from feedline.storage._paths import fingerprint
from feedline.storage._read import read_ahead, read_spans
from feedline.storage._store import local_store

# From this mean size on, a request or a seek for each sample costs little beside its bytes.
_LARGE_SAMPLE_BYTES = 64 << 10
_MAX_GAP = 4096


def read_tar(
    paths: Any, *, decode: str = "common", stream: bool = False, storage_options: Mapping[str, Any] | None = None
) -> Dataset:
    """Samples from tar shards, as `{"__key__": str, "jpg": bytes, "cls": int, "json": object, "txt": str, ...}`.

    Members of one shard whose paths agree up to the first dot of the base name make a sample, and the rest of each name
    is its field. `cls`, `json`, `txt` and `npy` are decoded; other fields stay bytes. With `decode="webdataset"`, so
    is all else that WebDataset decodes, except images and pickles. With `stream`, nothing is indexed, and the data is
    endless.
    """
    check_choice("decode", decode, DECODINGS)
    if check_flag("stream", stream):
        return open_stream(FORMAT.find_files(paths, storage_options, names_only=True), TarFormat(decode))
    return Dataset(TarSource(FORMAT.find_files(paths, storage_options), decode=decode))


@dataclasses.dataclass
class _Members:
    """Some samples' members, sample by sample."""

    rows: Ids
    fields: Ids
    shards: Ids
    starts: Ids
    stops: Ids

    def readable(self) -> "_Members":
        keep = self.stops - self.starts <= MAX_MEMBER_BYTES
        return _Members(self.rows[keep], self.fields[keep], self.shards[keep], self.starts[keep], self.stops[keep])


class _DecompressedFiles(Sequence[File]):
    """The shards' decompressed forms, each made when it is first read."""

    def __init__(self, files: list[File]) -> None:
        self._files = files
        self._known: dict[int, File] = {}

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, number: Any) -> Any:
        if number not in self._known:
            self._known[number] = decompress(self._files[number])
        return self._known[number]


class TarSource(Source):
    """With `fill`, every sample has all the fields of the dataset, and those that it has no member for are `None`."""

    releases_gil = True

    def __init__(self, files: list[File], *, fill: bool = False, decode: str = "common") -> None:
        self._files, self._fill, self._decoding = files, fill, decode
        # Fetched blocks may evict the index before a worker opens it, which would then download every shard.
        is_costly = sum(file.size for file in files if file.remote) > local_store().limit // 2
        self._index = CachedIndex("tars1", files, functools.partial(index_shards, files), copy_small=is_costly)
        self._singly: bool | None = None
        index = self._index.open()
        self._edges = np.concatenate([[0], np.cumsum(index["count"])])
        if not len(self):
            raise SourceError(_explain_no_samples(files, index))
        self._names = list(index["numbers"])
        self._bytes = int(index["bytes"].sum())
        self._large = self._bytes >= _LARGE_SAMPLE_BYTES * len(self)
        self._plain = _DecompressedFiles(files)
        # A compressed shard can only be fetched whole.
        self._compressed = index["packed"].copy()
        self._remote = np.array([file.remote for file in files]) & ~self._compressed
        self.fingerprint = fingerprint(files, "tar")
        self._census = take_census(files, index)
        for message in describe_oddities(files, index, self._census):
            warn(message)

    @property
    def field_names(self) -> list[str]:
        """Every field that some sample has, `__key__` first."""
        return ["__key__", *self._names]

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_singly": None, "_plain": _DecompressedFiles(self._files)}

    def read(self, ids: Ids, wanted: Container[Any] | None = None) -> Sequence[Any]:
        members = self._members(ids, wanted)
        sizes = members.stops - members.starts
        if len(bad := np.flatnonzero(sizes > MAX_MEMBER_BYTES)):
            raise ValueError(f"its `{self._names[members.fields[bad[0]]]}` member {explain_size(int(sizes[bad[0]]))}")
        values = self._contents(members)
        keys = read_keys(self._index.open(), ids)
        if self._fill and self._census.optional:
            return Columns._of({"__key__": keys, **self._filled(members, values, len(ids), wanted)}, len(ids))
        width = len(values) // max(len(ids), 1)
        fields = members.fields[:width]
        if np.array_equal(members.fields, np.tile(fields, len(ids))) and np.array_equal(
            members.rows, np.arange(len(ids)).repeat(width)
        ):
            names = [self._names[field] for field in fields.tolist()]
            columns = {name: self._decode(name, values[at::width]) for at, name in enumerate(names)}
            return Columns._of({"__key__": keys, **columns}, len(ids))
        samples: list[dict[str, Any]] = [{"__key__": key} for key in keys]
        for row, field, value in zip(members.rows.tolist(), members.fields.tolist(), values, strict=True):
            samples[row][self._names[field]] = self._decode(self._names[field], [value])[0]
        return samples

    def _filled(
        self, members: _Members, values: list[bytes], count: int, wanted: Container[Any] | None
    ) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {n: [None] * count for n in self._names if wanted is None or n in wanted}
        for row, field, value in zip(members.rows.tolist(), members.fields.tolist(), values, strict=True):
            columns[self._names[field]][row] = self._decode(self._names[field], [value])[0]
        return columns

    def _form_(self) -> Form:
        listed = {self._names[field] for field in self._census.optional if self._fill}
        return {name: LISTED if name in listed else None for name in self.field_names}

    def _stored_fields_(self, ids: Ids) -> list[frozenset[Any]] | None:
        if self._fill:
            return [frozenset(self.field_names)] * len(ids)
        members, fields = self._members(ids, None), [{"__key__"} for _ in ids]
        for row, field in zip(members.rows.tolist(), members.fields.tolist(), strict=True):
            fields[row].add(self._names[field])
        return list(map(frozenset, fields))

    def _file_parts_(self, ids: Ids, field: Any) -> list[FilePart | None] | None:
        # Indexing has left the blocks of remote shards in the cache, unless their samples are fetched singly.
        if self._compressed.any() or (self._is_remote_() and not self._fetches_singly()):
            return None
        members, parts = self._members(ids, [field]).readable(), list[FilePart | None]([None] * len(ids))
        spans = (members.rows, members.shards, members.starts, members.stops)
        for row, shard, start, stop in zip(*(column.tolist() for column in spans), strict=True):
            parts[row] = FilePart(self._files[shard], start, stop - start)
        return parts

    def _version_(self) -> Sequence[Any]:
        return [*self._files, self._decoding, self._fill]

    def describe(self, index: int) -> str:
        ids = np.array([index])
        return f"{read_keys(self._index.open(), ids)[0]} in {self._files[self._shards(ids)[0]]}"

    def _locate_(self, index: int) -> tuple[str | None, int]:
        shard = int(self._shards(np.array([index]))[0])
        return str(self._files[shard]), index - int(self._edges[shard])

    def _layout_(self) -> Layout:
        counts, compressed = self._index["count"], bool(self._compressed.any())
        sizes = counts[counts > 0] if compressed else self._index["blocks"]
        return Layout(sizes, self._bytes, wants_lanes=compressed or not self._large)

    def _is_remote_(self) -> bool:
        return bool(self._remote.any())

    def read_ahead(self, ids: Ids) -> None:
        members = self._members(ids[self._remote[self._shards(ids)]], None).readable()
        if self._fetches_singly():
            read_ahead(self._files, *_runs(members)[1:], exact=True)
        else:
            read_ahead(self._files, members.shards, members.starts, members.stops)

    def _fetches_singly(self) -> bool:
        """Large samples are shuffled freely, so a block would be mostly other machines' rows."""
        if self._singly is None:
            remote = itertools.compress(self._files, self._remote)
            self._singly = self._large and not all(map(is_downloaded, remote))
        return self._singly

    def _shards(self, ids: Ids) -> Ids:
        return np.searchsorted(self._edges, ids, side="right") - 1

    def _members(self, ids: Ids, wanted: Container[Any] | None) -> _Members:
        index = self._index.open()
        firsts = index["firsts"][ids]
        counts = index["firsts"][ids + 1] - firsts
        rows = np.arange(len(ids)).repeat(counts)
        members = (firsts - np.cumsum(counts) + counts)[rows] + np.arange(len(rows))
        if wanted is not None:
            keep = np.array([name in wanted for name in self._names])[index["fields"][members]]
            rows, members = rows[keep], members[keep]
        starts = index["starts"][members]
        # Shards may store the same fields in different orders.
        order = np.lexsort((index["fields"][members], rows))
        members, starts = members[order], starts[order]
        return _Members(
            rows, index["fields"][members], self._shards(ids)[rows], starts, starts + index["sizes"][members]
        )

    def _contents(self, members: _Members) -> list[bytes]:
        files = self._plain if self._compressed.any() else self._files
        if not self._fetches_singly():
            return read_spans(files, members.shards, members.starts, members.stops)
        run_of, shards, starts, stops = _runs(members)
        runs = read_spans(files, shards, starts, stops, exact=True)
        cuts = run_of.tolist(), (members.starts - starts[run_of]).tolist(), (members.stops - starts[run_of]).tolist()
        return [runs[run][start:stop] for run, start, stop in zip(*cuts, strict=True)]

    def _decode(self, field: str, contents: list[bytes]) -> list[Any]:
        if (decode := decoder(field, self._decoding)) is None:
            return contents
        try:
            return list(map(decode, contents))
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(f"its `{field}` member cannot be decoded: {error}") from None


def _runs(members: _Members) -> tuple[Ids, Ids, Ids, Ids]:
    """Joins each sample's neighbouring members. Returns each member's run, and each run's shard, start and stop."""
    order = np.lexsort((members.starts, members.rows))
    rows, starts, stops = members.rows[order], members.starts[order], members.stops[order]
    opens = np.ones(len(order), bool)
    opens[1:] = (rows[1:] != rows[:-1]) | (starts[1:] - stops[:-1] > _MAX_GAP)
    run_of = np.empty(len(order), np.int64)
    run_of[order] = np.cumsum(opens) - 1
    return run_of, members.shards[order][opens], starts[opens], stops[np.roll(opens, -1)]


def _explain_no_samples(files: list[File], index: dict[str, Any]) -> str:
    if unnamed := index.get("unnamed"):
        shard, _, path = unnamed[0]
        return f"{files[shard]} holds no samples: members must be named like `key.jpg`, not `{path}`"
    if files[1:]:
        return f"{files[0]} and the other shards hold no samples"
    return f"{files[0]} {'holds no samples' if files[0].size else 'is empty'}"


FORMAT = Format(
    "tar",
    "WebDataset",
    read_tar,
    (".tar", ".tgz"),
    options=(ReaderOption("decode", "`webdataset` decodes the suffixes that WebDataset does"),),
    hf_builder="webdataset",
)
