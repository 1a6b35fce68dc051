"""Finds the samples in tar shards: which members belong together, and where their bytes lie."""

import bisect
import functools
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from feedline.errors import SourceError
from feedline.plan._types import Ids
from feedline.sources._indexing import FileIndexes, index_files
from feedline.sources._tar_names import split_member
from feedline.sources._tar_scan import HARD_LINK, REGULAR, SPARSE, SYMBOLIC_LINK, ShardMembers, list_members
from feedline.storage._compression import decompress
from feedline.storage._file import File
from feedline.storage._read import read_ranges
from feedline.storage._store import local_store

MAX_MEMBER_BYTES = 2 << 30

_MAX_LINK_HOPS = 16
_BLOCK_BYTES = 32 << 20
_COMPARED_BYTES = 16 << 20
# A member that cannot be read has one of these for its size, so that the test of the limit finds it too.
_DIFFERS, _DANGLES, _IS_SPARSE = range(1 << 62, (1 << 62) + 3)
_FAULTS = {
    _DIFFERS: "is in the shard twice, with different contents; give each sample a key of its own",
    _DANGLES: "is a link to no file in the shard; write the archive with `tar --dereference`",
    _IS_SPARSE: "is sparse; write the archive again without `--sparse`",
}


def explain_size(size: int) -> str:
    """Why a member whose size in the index passes the limit cannot be read."""
    return _FAULTS.get(size, f"is larger than the limit of {MAX_MEMBER_BYTES >> 30} GiB")


def index_shards(files: Sequence[File]) -> dict[str, Any]:
    """One index for all shards, so that a batch takes the same few array operations however many it touches.

    Sample i has the members `firsts[i]` to `firsts[i + 1]`, and its key lies likewise in `keys` by `key_edges`.
    `unnamed`, which older entries lack, has the shard, count and first path of members that name no field.
    """
    keep = sum(file.size for file in files if file.remote) <= local_store().limit // 2
    shards = index_files("tar1", functools.partial(_index_shard, keep=keep), files, reads_all=True)
    numbers: dict[str, int] = {}
    unnamed: list[tuple[int, int, str]] = []

    def fields() -> Iterator[Any]:
        for number, shard in enumerate(shards):
            if found := shard.get("unnamed"):
                unnamed.append((number, found[0], found[1]))
            renumbered = [numbers.setdefault(name, len(numbers)) for name in shard["names"]]
            yield np.array(renumbered, np.int32)[shard["fields"]]

    return {
        "fields": fields(),
        "numbers": numbers,
        "unnamed": unnamed,
        "firsts": _join_edges(shards, "firsts"),
        "key_edges": _join_edges(shards, "key_edges"),
        **{name: _join(shards, name) for name in ("keys", "starts", "sizes", "blocks", "count", "bytes", "packed")},
    }


def _join(shards: FileIndexes, name: str) -> Iterator[Any]:
    return (shard[name] for shard in shards)


def _join_edges(shards: FileIndexes, name: str) -> Iterator[Ids]:
    yield np.zeros(1, np.int64)
    base = 0
    for edges in _join(shards, name):
        yield edges[1:] + base
        base += int(edges[-1])


def _index_shard(stored: File, *, keep: bool) -> dict[str, Any]:
    file = decompress(stored)
    listing = list_members(file, keep)
    unnamed: list[str] = []
    samples: dict[str, int] = {}
    names: dict[str, int] = {}
    rows: list[int] = []
    for row, (path, kind) in enumerate(zip(listing.paths, listing.kinds.tolist(), strict=True)):
        if (name := split_member(path, kind)) is None:
            continue
        if (field := name[1]) is None:
            unnamed.append(path)
        else:
            rows += (samples.setdefault(name[0], len(samples)), names.setdefault(field, len(names)), row)
    members = np.array(rows, np.int64).reshape(-1, 3)
    sample_of, fields, row_of = members[np.lexsort((members[:, 1], members[:, 0]))].T
    starts, sizes = _find_data(file, listing, row_of)
    is_first = (np.diff(sample_of, prepend=-1) != 0) | (np.diff(fields, prepend=-1) != 0)
    if not is_first.all():
        copies = np.flatnonzero(~is_first)
        originals = np.flatnonzero(is_first)[np.cumsum(is_first)[copies] - 1]
        sizes[originals[_differ(file, starts, sizes, originals, copies)]] = _DIFFERS
        sample_of, fields, starts, sizes = (values[is_first] for values in (sample_of, fields, starts, sizes))
    firsts = np.searchsorted(sample_of, np.arange(len(samples) + 1))
    keys = [key.encode(errors="surrogateescape") for key in samples]
    # Equal blocks of samples that are stored together.
    parts = min(max(round(file.size / _BLOCK_BYTES), 1), len(keys))
    return {
        "fields": fields.astype(np.int32),
        "names": list(names),
        "firsts": firsts,
        "key_edges": np.cumsum([0, *map(len, keys)]),
        "keys": np.frombuffer(b"".join(keys), np.uint8),
        "starts": starts,
        "sizes": sizes,
        "unnamed": [len(unnamed), unnamed[0]] if unnamed else None,
        "blocks": np.diff(np.arange(parts + 1) * len(keys) // max(parts, 1)),
        "count": np.array([len(keys)]),
        "bytes": np.array([file.size]),
        "packed": np.array([file is not stored]),  # compressed; the name is part of the stored format
    }


def _find_data(file: File, listing: ShardMembers, rows: Ids) -> tuple[Ids, Ids]:
    """The start and size of these members' data. Links are followed, since tar stores a repeated file as one."""
    targets = rows.copy()
    if len(linked := np.flatnonzero(np.isin(listing.kinds[rows], (HARD_LINK, SYMBOLIC_LINK)))):
        rows_of: dict[str, list[int]] = {}
        for row, path in enumerate(listing.paths):
            rows_of.setdefault(posixpath.normpath(path), []).append(row)
        targets[linked] = [_follow_link(listing, rows_of, row) for row in rows[linked].tolist()]
    kinds = listing.kinds[targets]
    sizes = np.where(np.isin(kinds, REGULAR), listing.sizes[targets], np.where(kinds == SPARSE, _IS_SPARSE, _DANGLES))
    if len(rows) and (sizes == _DANGLES).all():
        raise SourceError(
            f"{file} holds {listing.paths[rows[0]]} as a link to {listing.links[rows[0]]}, which is not a file in it; "
            "write the archive with `tar --dereference`"
        )
    return listing.starts[targets], sizes


def _follow_link(listing: ShardMembers, rows_of: dict[str, list[int]], row: int) -> int:
    """The member at which a chain of links ends or breaks."""
    for _ in range(_MAX_LINK_HOPS):
        if (kind := listing.kinds[row]) not in (HARD_LINK, SYMBOLIC_LINK):
            break
        folder = posixpath.dirname(listing.paths[row]) if kind == SYMBOLIC_LINK else ""
        if (named := rows_of.get(posixpath.normpath(posixpath.join(folder, listing.links[row])))) is None:
            break
        # A hard link means the last member of that name before it, and a file that tar was given twice links to itself.
        row = named[bisect.bisect_left(named, row) - 1 if kind == HARD_LINK else -1]
    return row


def _differ(file: File, starts: Ids, sizes: Ids, originals: Ids, copies: Ids) -> Any:
    """For each copy, whether its bytes differ from its original's."""
    differ = sizes[originals] != sizes[copies]
    unknown = np.flatnonzero(~differ & (starts[originals] != starts[copies]) & (sizes[copies] <= MAX_MEMBER_BYTES))
    for pairs in np.split(unknown, np.flatnonzero(np.diff(np.cumsum(sizes[copies[unknown]]) // _COMPARED_BYTES)) + 1):
        both = np.concatenate([originals[pairs], copies[pairs]])
        data = read_ranges(file, starts[both], starts[both] + sizes[both]) if len(both) else []
        differ[pairs] = [one != other for one, other in zip(data[: len(pairs)], data[len(pairs) :], strict=True)]
    return differ
