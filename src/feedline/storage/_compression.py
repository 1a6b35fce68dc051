"""Compressed files, read through a decompressed copy in the cache."""

import contextlib
import dataclasses
import functools
import importlib
import os
import re
from typing import Any, BinaryIO

from feedline.errors import FeedlineError, SourceError
from feedline.storage._cache import arrays, file_entry
from feedline.storage._file import FREE_BYTES, LFS_MAGIC, MAX_RATIO, File, lfs_message, stamp_of
from feedline.storage._progress import Progress
from feedline.storage._read import open_file, read_once
from feedline.storage._store import NoRoom

_MAGICS = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}
_CHUNK = 1 << 20


def decompress(file: File) -> File:
    """`file` itself, or if its leading bytes say that it is compressed, a file with its decompressed contents."""
    if file.recipe is not None:
        return file
    codec = arrays("codec1", [file], lambda: {"codec": _codec(file)})["codec"] if file.remote else _codec(file)
    if codec is None:
        return file
    recipe = functools.partial(_inflate, file, codec)
    # The copy's identity cannot hold its own size, which is not known yet, so its stamp covers the original's.
    copy = dataclasses.replace(file, stamp=stamp_of((file.stamp, file.size)), recipe=recipe)

    def measure() -> dict[str, int]:
        while True:
            try:
                path = file_entry("copy1", [copy], recipe)
            except NoRoom as error:
                raise SourceError(f"{file} must be decompressed into the cache, but {error}") from None
            with contextlib.suppress(FileNotFoundError):  # in a small cache, another file's copy may have evicted it
                return {"size": os.stat(path).st_size}

    return dataclasses.replace(copy, size=arrays("size1", [file], measure)["size"])


def _codec(file: File) -> str | None:
    head = read_once(file, [0], [min(file.size, len(LFS_MAGIC))])[0]
    if head == LFS_MAGIC:
        raise SourceError(lfs_message(file))
    return codec_of(head)


def codec_of(head: bytes) -> str | None:
    """The compression that a file's leading bytes declare, if any."""
    return next((codec for codec, magic in _MAGICS.items() if magic.match(head)), None)


def _inflate(file: File, codec: str, out: BinaryIO) -> None:
    with (
        open_file(file, cached=False) as source,
        open_decoder(codec, source) as decoder,
        Progress(f"decompressing {file}", file.size >> 20, unit="MiB") as progress,
    ):
        consumed = 0
        try:
            while data := decoder.read(_CHUNK):
                before, consumed = consumed, source.tell()
                progress.advance((consumed >> 20) - (before >> 20))
                if out.tell() + len(data) > FREE_BYTES + MAX_RATIO * consumed:
                    raise SourceError(
                        f"{file} expands to more than {MAX_RATIO} times its size, which is past the limit; "
                        "if it is sound, decompress it yourself"
                    )
                out.write(data)
        except (FeedlineError, MemoryError):
            raise
        except Exception as error:  # each codec has types of its own
            raise SourceError(f"{file} is a truncated or damaged {codec} file ({error}); fetch it again") from None


def open_decoder(codec: str, source: BinaryIO) -> Any:
    if codec == "zstd":
        import pyarrow

        return pyarrow.CompressedInputStream(source, "zstd")
    # Imported late, because some builds of Python lack bz2 or lzma.
    return importlib.import_module({"gzip": "gzip", "bzip2": "bz2", "xz": "lzma"}[codec]).open(source)
