"""Tar shards, read from front to back. Neighbouring members with one key make a sample."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline._native import files as native
from feedline.dataset._records import Bundle, RecordTable
from feedline.errors import FeedlineError, SampleError, SourceError
from feedline.plan._dealing import WHOLE, Pieces, Turn
from feedline.sources._streamed._shards import Part, ShardFormat, StoredRecord, in_blocks
from feedline.sources._tar_fields import decoder
from feedline.sources._tar_index import MAX_MEMBER_BYTES, explain_size
from feedline.sources._tar_names import split_member
from feedline.sources._tar_scan import REGULAR, scan_error
from feedline.storage._file import File
from feedline.storage._forward import PIECE, ForwardFile, Unreadable, read_exactly

_BLOCK = 512
_UNKNOWN_SIZE = 1 << 60
_LONGEST_HEADERS = 4 << 20
_PART_BYTES, _PART_MEMBERS = 32 << 20, 64  # the least in a part, unless the user asks for more lanes
_CUT_MEMBERS = 4  # about what is read in vain for each part
_SEARCH_BYTES = 1 << 16
_MAGIC, _MAGIC_AT = b"ustar", 257
_REMEMBERED_KEYS = 2048


class _TarMember(NamedTuple):
    path: str
    kind: int
    data: bytes
    stop: int  # where the next one's header starts


class _Fault(NamedTuple):
    """In place of a member's bytes."""

    cause: str


def _members(source: ForwardFile, at: int, step: int = PIECE) -> Iterator[_TarMember]:
    """From the header at byte `at` on."""
    file, stream = source.file, source.open_contents(at)
    size, window = _UNKNOWN_SIZE if source.codec else file.size, b""
    while True:
        if fresh := stream.read(step):
            window += fresh
        else:
            size = at + len(window)
        names, table, reached, reason = native.scan_tar(-1, window, at, size)
        position, paths = at + len(window), names.decode(errors="surrogateescape").split("\0")[:-1:2]
        for path, (kind, start, length) in zip(
            paths, np.frombuffer(table, np.int64).reshape(-1, 3).tolist(), strict=True
        ):
            if length > MAX_MEMBER_BYTES:
                raise SourceError(f"the member {path} of {file} {explain_size(length)}")
            data = window[start - at : start - at + length]
            if missing := length - len(data):
                data, position = read_exactly(stream, missing, data), position + missing
                if len(data) < length:
                    raise scan_error(file, "truncated", start, start + len(data))
            yield _TarMember(path.removeprefix("./"), kind, data, start + length + -length % _BLOCK)
        if reason == "end":
            return
        if reason != "more" or not fresh or (reached == at and len(window) > _LONGEST_HEADERS):
            raise scan_error(file, reason if reason != "more" else "oversized" if fresh else "truncated", reached, size)
        read_exactly(stream, reached - position)
        at, window = reached, window[reached - at :]


def _samples(source: ForwardFile, start: int, stop: int | None) -> Iterator[StoredRecord]:
    """A record is a key and its members' bytes by field."""
    file, key, fields, end, unnamed = source.file, None, dict[str, Any](), start, None
    first_fields: dict[str, str] = {}
    for member in _members(source, start):
        if (name := split_member(member.path, member.kind)) is None:
            pass
        elif name[1] is None:
            unnamed = unnamed or member.path
        else:
            if name[0] != key:
                if key is not None:
                    yield (key, fields), start, end, end - start
                    start = end
                key, fields = name[0], {}
                if first_fields.get(key, name[1]) != name[1]:
                    raise _apart(file, key)
                if len(first_fields) < _REMEMBERED_KEYS:
                    first_fields[key] = name[1]
            value: Any = member.data
            if member.kind not in REGULAR:
                value = _Fault("is a link, which a stream cannot follow; write the archive with `tar --dereference`")
            if fields.setdefault(name[1], value) != value and member.kind in REGULAR:
                fields[name[1]] = _Fault("is in the shard twice, with different contents")
            end = member.stop
        if stop is not None and member.stop >= stop:
            if member.stop > stop:
                raise Unreadable(
                    f"{file} holds another tar archive as a member, so it cannot be cut into parts; "
                    "use shuffle(lanes=) with a number that divides the number of shards"
                )
            break
    if key is not None:
        yield (key, fields), start, end, end - start
    elif unnamed and not start:
        raise SourceError(f"{file} holds no samples: members must be named like `key.jpg`, not `{unnamed}`")


def _apart(file: File, key: str) -> Unreadable:
    return Unreadable(
        f"the members of the sample {key} do not lie next to each other in {file}, as stream=True needs; "
        "read it without stream=True, or write it again with `tar --sort=name`"
    )


def _find_header(source: ForwardFile, at: int) -> int:
    size = source.file.size
    for base in range(at + -at % _BLOCK, size, _SEARCH_BYTES):
        window = source.read(base, base + _SEARCH_BYTES)
        for block in range(0, len(window), _BLOCK):
            if window.startswith(_MAGIC, block + _MAGIC_AT):
                names, _, _, reason = native.scan_tar(-1, window[block : block + _BLOCK], base + block, _UNKNOWN_SIZE)
                if names or reason == "more":
                    return base + block
    return size


def _find_cut(source: ForwardFile, part: int, parts: int) -> int:
    """Where a part starts. The part before it asks the same, and checks that its own walk ends there."""
    if not part or part == parts:
        return source.file.size if part else 0
    cut, key = _find_header(source, source.file.size * part // parts), None
    try:
        # The first member may have lost its long name, and the first sample its first members.
        for number, member in enumerate(_members(source, cut, _SEARCH_BYTES) if cut < source.file.size else ()):
            if number and (name := split_member(member.path, member.kind)) and name[1] is not None:
                if key not in (None, name[0]):
                    return cut
                key = name[0]
            cut = member.stop
    except Unreadable:
        raise
    except SourceError:  # the part that starts here meets the damage
        return min(cut, source.file.size)
    return source.file.size


def _largest_first_member(source: ForwardFile) -> int | None:
    """Its size, or `None` if the archive cannot be cut, since its headers cannot be told from other bytes."""
    if source.codec or not source.head.startswith(_MAGIC, _MAGIC_AT):
        return None
    names, table, _, _ = native.scan_tar(-1, source.head, 0, source.file.size)
    return None if b".tar\0" in names else int(np.frombuffer(table, np.int64)[2::3].max(initial=0))


class TarFormat(ShardFormat):
    windows = (4 << 20, 32 << 20)

    def __init__(self, decode: str) -> None:
        self._decode, self.settings = decode, ["tar", decode]

    def count_pieces(self, source: ForwardFile) -> Pieces:
        if (member := _largest_first_member(source)) is None:
            return WHOLE
        size = source.file.size
        return Pieces(
            size // max(_PART_BYTES, _PART_MEMBERS * member), size // (_CUT_MEMBERS * (member + _SEARCH_BYTES))
        )

    def open(self, source: ForwardFile, turn: Turn, offset: int) -> Part:
        part, parts = turn.part, turn.parts
        if not source.file.size:
            raise SourceError(f"{source.file} is empty; fetch or write it again")
        if parts == 1 or _largest_first_member(source) is None:
            source.plan_contents(offset)
            return Part(in_blocks(_samples(source, offset, None), PIECE), 0, is_whole=True)
        start, stop = offset or _find_cut(source, part, parts), _find_cut(source, part + 1, parts)
        source.plan_contents(start, stop)
        samples = _samples(source, start, None if stop == source.file.size else stop)
        return Part(in_blocks(samples, PIECE) if start < stop else iter(()), None)

    def bundle(self, records: RecordTable) -> Bundle:
        return functools.partial(_decode_all, records.pop_values(), self._decode)


def _decode_all(values: list[tuple[str, dict[str, Any]]], decoding: str) -> list[Any]:
    samples: list[Any] = []
    for key, fields in values:
        sample: Any = {"__key__": key}
        for name, data in fields.items():
            try:
                if isinstance(data, _Fault):
                    sample = SampleError(f"the `{name}` member of {key} {data.cause}")
                    break
                sample[name] = data if (decode := _decoder(name, decoding)) is None else decode(data)
            except (MemoryError, FeedlineError):
                raise
            except Exception as error:
                sample = SampleError(f"the `{name}` member of {key} cannot be decoded: {error}")
                break
        samples.append(sample)
    return samples


_decoder = functools.lru_cache(maxsize=256)(decoder)
