from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

WRONG_SIZE: int
WRONG_STAMP: int

def read_files(
    paths: Sequence[bytes], sizes: NDArray[np.int64], limit: int, /, stamps: NDArray[np.int64] | None = None
) -> list[bytes | int]:
    """Each file's contents, or an errno. A right guess in `sizes` saves a copy; a file above `limit` gives EFBIG.

    `stamps` receives the stamp that each file had once it was read.
    """

def read_spans(
    paths: Sequence[bytes],
    sizes: NDArray[np.int64],
    which: NDArray[np.int64],
    starts: NDArray[np.int64],
    stops: NDArray[np.int64],
    /,
    stamps: NDArray[np.int64] | None = None,
) -> tuple[list[bytes], int, int]:
    """The spans, and the index of the last path tried with its errno: 0 if all had these sizes and stamps."""

def have_versions(files: Sequence[tuple[bytes, int, int]], /) -> bool:
    """Whether each path that exists has this size and stamp."""

def read_sealed(paths: Sequence[bytes], sizes: Sequence[int], /) -> list[bytes | None]:
    """The contents of files that end with their `checksum`, which are marked as used; `None` if missing or damaged."""

def publish_sealed(fd: int, data: bytes, path: bytes, target: bytes, /) -> bool:
    """Writes what `read_sealed` reads to `fd`, an empty file at `path`, and renames it. Returns whether all worked."""

def checksum(data: bytes, seed: int, /) -> int: ...
def checksum_file(fd: int, starts: Sequence[int], step: int, size: int, seed: int, /) -> int:
    """Chains `checksum` over `step` bytes from each start, up to `size`."""

def map_file(fd: int, size: int, /) -> NDArray[np.uint8]:
    """A read-only mapping that outlives `fd`."""

def list_folder(path: bytes, /) -> tuple[bytes, bytes, bytes]:
    """The sorted names that are not hidden, each ended by a null; int64 size (-1: a folder), mtime and ctime; inodes.

    All the numbers of a broken link are 0.
    """

def blobs_get(fd: int, keys: NDArray[np.uint64], /) -> list[bytes | None]: ...
def blobs_put(fd: int, keys: NDArray[np.uint64], blobs: Sequence[bytes], /) -> None:
    """Appends records. The caller holds the file's lock."""

def scan_tar(fd: int, window: bytes, at: int, size: int, /) -> tuple[bytes, bytes, int, str]:
    """Members from byte `at` of an archive of `size` bytes, in `fd` or, if that is -1, in `window`, which starts there.

    Returns names and link targets, each ended by a null; int64 type, start and size; the offset reached; and why the
    walk stopped: "end", "more", "truncated", "damaged", "sparse", "oversized" or "unreadable".
    """

def thrift_fields(data: bytes, at: int, /) -> list[tuple[int, int, int]]:
    """The number, start and stop of each field of the compact Thrift struct at `at`. `ValueError` if it is damaged."""

def thrift_items(data: bytes, at: int, /) -> list[tuple[int, int, int]]:
    """The same for a list, with each item's place."""
