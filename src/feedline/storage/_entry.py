"""The format of a cache entry: aligned arrays, a JSON table of contents, and a footer with a checksum."""

import contextlib
import fcntl
import json
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from feedline._native import files as native
from feedline.storage._locks import try_lock
from feedline.storage._store import Draft

_MAGIC = b"feedlin1"
_FOOTER = struct.Struct("<QQ8s")  # the table's length, the checksum of all before the footer, the magic
_ALIGNMENT = 64
_CHUNK = 1 << 16
# Smaller entries are read: a process may have only some 65,000 mappings.
_MAP_FROM = 1 << 16
# A larger entry is flushed to the disk when written and only probed when opened, so that opening takes a bounded time.
_FULLY_CHECKED = 32 << 20
_PROBES = 256
_PROBE_BYTES = 1 << 13


class StoredValues(dict[str, Any]):
    """The values of the entry at `path`."""

    path: str


def write(draft: Draft, values: Mapping[str, Any], check: Callable[[], None]) -> None:
    """Values are arrays, iterators of arrays to be joined along their first axis, or anything that JSON holds.

    `check` runs when all values have been made, and keeps the entry from appearing if it raises.
    """
    table: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, np.ndarray | Iterator):
            draft.write(bytes(-draft.tell() % _ALIGNMENT))
            table[name] = _write_array(draft, iter([value]) if isinstance(value, np.ndarray) else value)
    # After the arrays, so that a dict or list may be filled in while an iterator runs.
    table = {name: table.get(name) or {"value": value} for name, value in values.items()}
    text = json.dumps(table, default=_plain).encode()
    draft.write(text)
    draft.write(_FOOTER.pack(len(text), _checksum(draft.fileno(), draft.tell(), text), _MAGIC))
    check()
    draft.publish(durable=draft.tell() > _FULLY_CHECKED)


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a cache entry cannot hold {type(value).__name__}")


def _write_array(draft: Draft, chunks: Iterator[np.ndarray[Any, Any]]) -> dict[str, Any]:
    offset, dtype, shape = draft.tell(), np.dtype(np.int64), None
    for chunk in chunks:
        if shape is None:
            dtype, shape = chunk.dtype, list(chunk.shape)
        elif chunk.dtype != dtype or list(chunk.shape[1:]) != shape[1:]:
            raise TypeError("the chunks of an array differ in type or shape")
        else:
            shape[0] += len(chunk)
        draft.write(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8))
    descr = np.lib.format.dtype_to_descr(dtype)
    return {"offset": offset, "dtype": descr, "shape": [0] if shape is None else shape}


def in_memory(values: Mapping[str, Any]) -> dict[str, Any]:
    """What `read` would return after `write`, without the disk."""
    joined = {
        name: np.concatenate([chunk.copy() for chunk in value] or [np.empty(0, np.int64)])
        for name, value in values.items()
        if isinstance(value, Iterator)
    }
    return {
        name: value if isinstance(value, np.ndarray) else json.loads(json.dumps(value, default=_plain))
        for name, value in {**values, **joined}.items()
    }


def read(path: str, *, checked: bool = True) -> dict[str, Any] | None:
    """The entry's values, or `None` if it is missing or damaged."""
    try:
        with open(path, "rb", buffering=0) as file:
            fd = file.fileno()
            end = os.fstat(fd).st_size - _FOOTER.size
            length, checksum, magic = _FOOTER.unpack(os.pread(fd, _FOOTER.size, max(end, 0)))
            if magic != _MAGIC or length > end:
                return None
            text = os.pread(fd, length, end - length)
            if checked and checksum != _checksum(fd, end, text):
                return None
            table = json.loads(text)
            data = np.frombuffer(os.pread(fd, end, 0), np.uint8) if end < _MAP_FROM else map_in_use(fd, end)
            with contextlib.suppress(OSError):
                os.utime(fd)
            values = StoredValues(
                (name, item["value"] if "value" in item else _array(data, **item)) for name, item in table.items()
            )
            values.path = path
            return values
    except (OSError, ValueError, TypeError, struct.error):
        return None


def map_in_use(fd: int, size: int) -> np.ndarray[Any, Any]:
    """Maps an entry. On Linux the lock lasts as long as the mapping, and tells eviction to take others first."""
    try_lock(fd, fcntl.LOCK_SH)
    return native.map_file(fd, size)


def _array(data: np.ndarray[Any, Any], offset: int, dtype: Any, shape: list[int]) -> np.ndarray[Any, Any]:
    kind = np.lib.format.descr_to_dtype(dtype)
    if kind.hasobject:
        raise ValueError("an entry never holds objects")
    return np.ndarray(shape, kind, data, offset)


def _checksum(fd: int, size: int, table: bytes) -> int:
    if size <= _FULLY_CHECKED:
        step, starts = _CHUNK, list(range(0, size, _CHUNK))
    else:
        step, starts = _PROBE_BYTES, [(size - _PROBE_BYTES) * i // (_PROBES - 1) for i in range(_PROBES)]
    return native.checksum_file(fd, starts, step, size, native.checksum(table, size))
