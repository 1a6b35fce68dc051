"""Finds the documents in one token file: Megatron, datatrove, llm.c, NumPy or bare."""

import io
import re
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.dataset._token_fields import IGNORED_LABEL
from feedline.errors import ConfigError, SourceError
from feedline.plan._types import Ids
from feedline.storage._compression import codec_of
from feedline.storage._file import File
from feedline.storage._read import read_once, read_through

_MEGATRON = struct.Struct("<9sQBQ")  # magic, version, dtype code, sequences
MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_LLM_C_MAGICS = (struct.pack("<i", 20240520), struct.pack("<i", 20240801))
_LLM_C_HEADER = 1024
_ZIP_MAGIC = b"PK\x03\x04"
_RESAVE = "save its tokens with numpy.save"
# Any two bytes are a plausible id, so only its signature gives another format away. Each must be unlikely as tokens.
_OTHER_FORMATS = {
    rb".{257}ustar[\x00 ]": "a tar archive; unpack it first",
    rb"\x04\x22\x4d\x18[\x40-\x7f]": "compressed with LZ4; unpack it first",
    rb"PAR1\x15": "a Parquet file; use fl.read_parquet",
    rb"ARROW1\x00\x00|\xff{4}.{3}\x00[\x04-\x14]\x00{3}": "an Arrow file; use fl.read_arrow",
    rb"\x89HDF\r\n": f"an HDF5 file; {_RESAVE}",
    rb'.{4}\x00{4}\{"': f"a safetensors file; {_RESAVE}",
    rb"\x80([\x04\x05]\x95.{4}\x00{4}|[\x02\x03](cnumpy|\x8a\x0a\x6c\xfc))": f"a pickle; {_RESAVE}",
}
HEAD_BYTES = 1 << 16
_SCAN_BYTES = 1 << 24
_RUN = 1 << 19  # entries of a table
_LARGEST_ID = 1 << 24


def read_header(file: File, head: bytes, dtype: str | None) -> tuple[np.dtype[Any], int, tuple[int, ...]]:
    """A flat file's type, the offset of its first token, and the shape that it declares, if any."""
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _npy(file, head)
    if head.startswith(_LLM_C_MAGICS):
        return _llm_c(file, head), _LLM_C_HEADER, ()
    return _bare(file, head, dtype), 0, ()


def index_flat(file: File, dtype: str | None, eos: int | None, bos: int | None = None) -> dict[str, Any]:
    """The file's `dtype`, the `offset` of its first token, and the `lengths` of its documents, which lie end to end."""
    kind, offset, shape = read_header(file, read_once(file, [0], [min(file.size, HEAD_BYTES)])[0], dtype)
    check_declared(file, kind, dtype)
    count = (file.size - offset) // kind.itemsize
    found: Ids | Iterator[Ids]
    if len(shape) == 2:
        found = np.full(shape[0], shape[1], np.int64)
    elif eos is None and bos is None:
        found = np.full(min(count, 1), count, np.int64)
    else:
        for name, mark in (("eos", eos), ("bos", bos)):
            if mark is not None and mark > np.iinfo(kind).max:
                raise ConfigError(
                    f"{name}={mark} cannot occur in {file}, whose tokens are {kind.name}; check {name} and dtype"
                )
        found = _cut(file, offset, kind, eos, bos)
    return {"dtype": kind.str, "offset": offset, "lengths": found, "cut": isinstance(found, Iterator)}


def check_declared(file: File, kind: np.dtype[Any], dtype: str | None) -> None:
    if dtype is not None and np.dtype(dtype).name != kind.name:
        raise ConfigError(
            f"dtype={np.dtype(dtype).name!r}, but {file} says {kind.name}; leave dtype out, "
            "and if other files need it, read those apart and join the two with fl.concat"
        )


def is_datatrove(index: File) -> bool:
    return index.name.endswith(".ds.index")


def index_datatrove(index: File) -> dict[str, Any]:
    """The `lengths` of the documents in a `.ds.index`, which has where each ends, and the count of all `tokens`."""
    if index.size % 8:
        raise SourceError(f"{index} is truncated or damaged: it does not hold whole offsets; copy it again")

    def lengths() -> Iterator[Ids]:
        last = 0
        for start in range(0, index.size, _SCAN_BYTES):
            ends = np.frombuffer(read_through(index, start, min(start + _SCAN_BYTES, index.size)), "<i8")
            if (found := np.diff(ends, prepend=last)).min() < 0:
                raise SourceError(f"{index} is damaged: its documents are out of order; copy it again")
            last = int(ends[-1])
            yield found

    tokens = int.from_bytes(read_through(index, max(index.size - 8, 0), index.size), "little")
    return {"offset": 0, "lengths": lengths(), "cut": False, "tokens": tokens}


def datatrove_dtype(file: File, index: File, tokens: int) -> str:
    for kind in (np.dtype("<u2"), np.dtype("<u4")):
        if file.size == tokens * kind.itemsize:
            return kind.str
    raise SourceError(
        f"{index} describes {tokens:,} tokens, but {file} has {file.size:,} bytes; "
        "one is truncated, or the two come from different runs: copy both again"
    )


def check_one_mode(index: File) -> None:
    """A multimodal index ends with each sequence's mode. Those of other modes than text are the bytes of images."""
    (data,) = read_once(index, [0], [min(index.size, _MEGATRON.size + 8)])
    if len(data) < _MEGATRON.size + 8 or not data.startswith(MEGATRON_MAGIC):
        return
    count, marks = _MEGATRON.unpack_from(data)[3], int.from_bytes(data[-8:], "little")
    if index.size != len(data) + 13 * count + 8 * marks:
        return
    modes: set[int] = set()
    for start in range(index.size - count, index.size, _SCAN_BYTES):
        run = read_through(index, start, min(start + _SCAN_BYTES, index.size))
        modes.update(np.flatnonzero(np.bincount(np.frombuffer(run, np.uint8))).tolist())
        if len(modes) > 1:
            raise SourceError(
                f"{index} is multimodal: its sequences have the modes {sorted(modes)}, such as text and images, which "
                "would merge into one run of tokens; pass Megatron's `IndexedDataset(prefix, multimodal=True)` to "
                "fl.from_sequence"
            )


def index_megatron(index: File) -> dict[str, Any]:
    """The same from a `.idx`, with the `size` that its `.bin` must have."""
    (data,) = read_once(index, [0], [min(index.size, _MEGATRON.size + 8)])
    magic = data[: len(MEGATRON_MAGIC)]
    if magic.startswith(b"TNTIDX"):
        raise SourceError(f"{index} is in Megatron's old 'lazy' format; write it again with --dataset-impl mmap")
    if not MEGATRON_MAGIC.startswith(magic):
        raise SourceError(f"{index} is not a Megatron index; if its .bin is a flat file of tokens, move the .idx away")
    truncated = f"{index} is truncated or damaged: its {index.size:,} bytes do not match its header; copy it again"
    if len(data) < _MEGATRON.size:
        raise SourceError(truncated)
    _, version, code, count = _MEGATRON.unpack_from(data)
    if version != 1:
        raise SourceError(f"{index} is a Megatron index of version {version}; only version 1 can be read")
    if code not in MEGATRON_DTYPES:
        raise SourceError(f"{index} has dtype code {code}, which is not an integer type, so it holds no tokens")
    kind = np.dtype(MEGATRON_DTYPES[code])
    # fairseq has no table of documents, nor its length. Multimodal data ends with one more byte for each sequence.
    at, marks = _MEGATRON.size, 0
    if index.size != at + 12 * count:
        at, marks = at + 8, int.from_bytes(data[at : at + 8], "little")
        if index.size - at - 8 * marks not in (12 * count, 13 * count):
            raise SourceError(truncated)
    tables = _MegatronTables(index, at, count, kind.itemsize)
    lengths = tables.document_lengths(marks) if marks > 1 else tables.sequence_lengths()
    return {"dtype": kind.str, "offset": 0, "lengths": lengths, "cut": False, "size": tables.size}


class _MegatronTables:
    """Each sequence's size, each one's byte offset, and each document's first sequence, read a run at a time."""

    def __init__(self, index: File, at: int, count: int, width: int) -> None:
        self._index, self._at, self._count, self._width = index, at, count, width
        self.size = 0  # of the .bin
        for start, sizes in zip(range(0, count, _RUN), self.sequence_lengths(), strict=True):
            ends = self.size + np.cumsum(sizes) * width
            if sizes.min() < 0 or (self._offsets(start, start + len(sizes)) != ends - sizes * width).any():
                raise SourceError(f"{index} is truncated or damaged: its offsets and sizes disagree; copy it again")
            self.size = int(ends[-1])

    def _table(self, at: int, width: int, start: int, stop: int) -> Ids:
        data = read_through(self._index, self._at + at + start * width, self._at + at + stop * width)
        return np.frombuffer(data, f"<i{width}").astype(np.int64)

    def _offsets(self, start: int, stop: int) -> Ids:
        """The offset after the last sequence is the size of the `.bin`."""
        offsets = self._table(4 * self._count, 8, start, min(stop, self._count))
        return np.append(offsets, self.size) if stop > self._count else offsets

    def sequence_lengths(self) -> Iterator[Ids]:
        return (self._table(0, 4, start, min(start + _RUN, self._count)) for start in range(0, self._count, _RUN))

    def document_lengths(self, marks: int) -> Iterator[Ids]:
        """Sequences after the last mark are one more document."""
        for start in range(0, marks - 1, _RUN):
            firsts = self._table(12 * self._count, 8, start, min(start + _RUN + 1, marks))
            if (firsts[0] and not start) or firsts[-1] > self._count or (firsts[1:] < firsts[:-1]).any():
                raise SourceError(f"{self._index} is damaged: its table of documents is out of order; copy it again")
            if start + len(firsts) == marks and firsts[-1] < self._count:
                firsts = np.append(firsts, self._count)
            yield np.diff(self._offsets(int(firsts[0]), int(firsts[-1]) + 1)[firsts - firsts[0]]) // self._width


def _npy(file: File, head: bytes) -> tuple[np.dtype[Any], int, tuple[int, ...]]:
    stream = io.BytesIO(head)
    try:
        old = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, by_column, kind = read_header(stream)
    except Exception as error:  # NumPy's parser raises the errors of Python's tokenizer too
        raise SourceError(f"{file} has a damaged .npy header ({error}); save it again") from None
    if kind.kind not in "iu" or len(shape) not in (1, 2) or (by_column and len(shape) == 2):
        raise SourceError(
            f"{file} holds {kind} of shape {shape}{' in Fortran order' * by_column}; "
            "save integers, flat or with one document in each row, in C order"
        )
    expected = stream.tell() + int(np.prod(shape, dtype=object)) * kind.itemsize
    if expected != file.size:
        raise SourceError(
            f"{file} has {file.size:,} bytes, but its header says {expected:,}; it is truncated or was appended to"
        )
    return kind, stream.tell(), shape


def _llm_c(file: File, head: bytes) -> np.dtype[Any]:
    count = int.from_bytes(head[8:12], "little")
    for kind in (np.dtype("<u2"), np.dtype("<u4")):
        if file.size == _LLM_C_HEADER + count * kind.itemsize:
            return kind
    raise SourceError(f"{file} is truncated: its llm.c header says {count:,} tokens, but it has {file.size:,} bytes")


def _bare(file: File, head: bytes, dtype: str | None) -> np.dtype[Any]:
    if codec_of(head) or head.startswith(_ZIP_MAGIC):
        raise SourceError(f"{file} is compressed or an archive, so it cannot be read in place; unpack it first")
    if dtype is None:
        raise ConfigError(f'{file} has no header and no .idx beside it; give its type, such as dtype="uint16"')
    kind = np.dtype(dtype)
    if kind.itemsize == 2:  # any file is fit to be read as bytes, and wider ids are checked for their range below
        for signature, what in _OTHER_FORMATS.items():
            if re.match(signature, head, re.DOTALL):
                raise SourceError(f"{file} is {what}")
    wrong = f"dtype={kind.name!r} does not fit {file}"
    if file.size % kind.itemsize:
        raise ConfigError(f"{wrong}: its {file.size:,} bytes are not a whole number of tokens, or it is truncated")
    remedy = "give the type that it was written in, or save it with numpy.save, which records the type"
    tokens = np.frombuffer(head, kind)
    if len(tokens):
        for extreme in (int(tokens.min()), int(tokens.max())):
            if not IGNORED_LABEL <= extreme < _LARGEST_ID:
                raise ConfigError(f"{wrong}: it gives the token id {extreme:,}; {remedy}")
    # Read too narrow, every other value is the upper half of an id, which is zero or nearly so.
    lower, upper = tokens[::2], tokens[1::2]
    if len(np.unique(lower)) > 16 and upper.max() <= (3 if kind.itemsize == 2 else 0):
        raise ConfigError(f"{wrong}: every other token is almost 0, so its tokens are wider; {remedy}")
    return kind


def _cut(file: File, offset: int, kind: np.dtype[Any], eos: int | None, bos: int | None) -> Iterator[Ids]:
    """Cuts after each `eos` and before each `bos`. Tokens before the first cut, or after the last, are a document."""
    seen = last = 0
    for start in range(offset, file.size, _SCAN_BYTES):
        tokens = np.frombuffer(read_through(file, start, min(start + _SCAN_BYTES, file.size)), kind)
        cuts = [np.flatnonzero(tokens == mark) + seen + past for mark, past in ((eos, 1), (bos, 0)) if mark is not None]
        ends = np.union1d(*cuts) if cuts[1:] else cuts[0]
        ends = ends[ends > last]
        yield np.diff(ends, prepend=last)
        seen, last = seen + len(tokens), int(ends[-1]) if len(ends) else last
    if seen > last:
        yield np.array([seen - last], np.int64)
