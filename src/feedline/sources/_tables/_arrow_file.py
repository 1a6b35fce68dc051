"""An Arrow file's footer and batches, for the indexed and the streaming reader."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.sources._tables._ranges import merge_ranges
from feedline.storage._file import File

FILE_MAGIC = b"ARROW1"
_FOOTER_BLOCK = np.dtype([("start", "<i8"), ("metadata", "<i4"), ("padding", "<i4"), ("body", "<i8")])


def open_reader(stream: Any, is_file: bool, available: list[str], names: Sequence[str] | None) -> Any:
    included = None if names is None else [place for place, name in enumerate(available) if name in names]
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=included or None)
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(stream, options=options)


def find_contents(file: File, read: Callable[[int, int], bytes]) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """Where the footer and the dictionaries lie, and where each record batch does. pyarrow has checked the footer.

    The footer is a flatbuffer table, whose third and fourth fields list the dictionaries and the record batches.
    """
    end = file.size - 4 - len(FILE_MAGIC)
    start = end - int.from_bytes(read(end, end + 4), "little")
    footer = read(start, end)

    def number(code: str, at: int) -> int:
        return int(struct.unpack_from(code, footer, at)[0])

    table = number("<I", 0)
    slots = table - number("<i", table)

    def spans(field: int) -> list[tuple[int, int]]:
        slot = 4 + 2 * field
        if slot >= number("<H", slots) or not (offset := number("<H", slots + slot)):
            return []
        vector = table + offset + number("<I", table + offset)
        blocks = np.frombuffer(footer, _FOOTER_BLOCK, number("<I", vector), vector + 4).tolist()
        return [(first, first + metadata + body) for first, metadata, _, body in blocks]

    return merge_ranges([(start, file.size), *spans(2)]), spans(3)


def stored_bytes(arrays: Any) -> int:
    return sum(buffer.size for array in arrays for buffer in array.buffers() if buffer is not None)
