"""Lists the members of one tar archive from its headers."""

import contextlib
import struct
from typing import NamedTuple

import numpy as np

from feedline._native import files as native
from feedline.errors import SourceError
from feedline.plan._types import Ids
from feedline.storage import _cache
from feedline.storage._file import File
from feedline.storage._read import open_file, read_range, read_through

REGULAR, HARD_LINK, SYMBOLIC_LINK, SPARSE = (ord("0"), ord("7")), ord("1"), ord("2"), ord("S")
_MIN_WINDOW, _MAX_WINDOW = 1 << 16, 8 << 20
# Below this size it is quicker to download a member than to ask again for the header behind it.
_SKIP_FROM = 4 << 20
_FAULTS = {
    "truncated": "is truncated: it ends at byte {size:,}, before the archive does; fetch or write it again",
    "damaged": "is damaged: there is no valid tar header after byte {at:,}; fetch or write it again",
    "oversized": "passes the limit of 4,096 bytes for a name or 1 MiB for extended headers after byte {at:,}",
    "sparse": "has a sparse member after byte {at:,}; write the archive again without `--sparse`",
    "unreadable": "cannot be read after byte {at:,}; check the disk, and that nothing is changing the file",
}


class ShardMembers(NamedTuple):
    """An entry for each member, in stored order."""

    paths: list[str]
    links: list[str]
    kinds: Ids
    starts: Ids
    sizes: Ids


def is_downloaded(file: File) -> bool:
    """Whether indexing left this remote shard's blocks in this machine's cache."""
    return _cache.lookup("scanned1", [file], shared=False) is not None


def list_members(file: File, keep: bool) -> ShardMembers:
    """Finding the headers of a remote shard means downloading it. If `keep`, it stays cached for the first pass."""
    read = read_range if keep else read_through
    text, numbers = bytearray(), bytearray()
    at, span, reason = 0, _MIN_WINDOW, "more" if file.size else "end"
    with contextlib.nullcontext() if file.remote and file.seekable else open_file(file) as stream:
        while reason == "more":
            window = b"" if stream else read(file, min(at, file.size), min(at + span, file.size))
            names, table, reached, reason = native.scan_tar(stream.fileno() if stream else -1, window, at, file.size)
            text += names
            numbers += table
            if reason == "sparse":
                name, reached = _pass_sparse(file, reached)
                text += name + b"\0\0"
                numbers += struct.pack("3q", SPARSE, 0, 0)
                reason = "more"
            if reached == at and span == _MAX_WINDOW and reason == "more":
                reason = "oversized"
            skipping = reached > at + span + _SKIP_FROM
            span, keep = (_MIN_WINDOW, False) if skipping else (min(span * 4, _MAX_WINDOW), keep)
            at = reached
    if reason != "end":
        raise scan_error(file, reason, at, file.size)
    if keep and not stream:
        _cache.arrays("scanned1", [file], dict, shared=False)
    words = text.decode(errors="surrogateescape").split("\0")[:-1]
    paths = [path.removeprefix("./") for path in words[::2]]
    return ShardMembers(paths, words[1::2], *np.frombuffer(numbers, np.int64).reshape(-1, 3).T)


def scan_error(file: File, reason: str, at: int, size: int) -> SourceError:
    """For a walk that stopped at byte `at` of an archive of `size` bytes."""
    if at == 0 and (reason == "damaged" or size < 512):
        return SourceError(f"{file} is not a tar archive")
    return SourceError(f"{file} {_FAULTS[reason].format(at=at, size=size)}")


def _pass_sparse(file: File, at: int) -> tuple[bytes, int]:
    """The name of the sparse member at `at`, and where the next one starts."""
    import tarfile

    with open_file(file, cached=False) as stream:
        stream.seek(at)
        with (
            contextlib.suppress(tarfile.TarError, ValueError, IndexError),
            tarfile.open(fileobj=stream, mode="r:", ignore_zeros=True, encoding="utf-8") as archive,
        ):
            if (member := archive.next()) is not None and at < archive.offset <= file.size:
                return member.name.encode(errors="surrogateescape").partition(b"\0")[0], archive.offset
    raise SourceError(f"{file} {_FAULTS['damaged'].format(at=at)}")
