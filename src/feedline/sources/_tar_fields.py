"""Decodes a tar member by its extension. Nothing here can run code from the data: pickles stay bytes."""

import functools
import gzip
import io
import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.storage._encoding import decode_text

MAX_MEMBER_BYTES = 2 << 30
MAX_INFLATED_BYTES = 256 << 20


def decoder(field: str) -> Callable[[bytes], Any] | None:
    """`None` for a field that stays bytes."""
    rest, _, extension = field.rpartition(".")
    if extension == "gz" and (inner := _DECODERS.get(rest.rpartition(".")[2])):
        return functools.partial(_inflate, inner)
    return _DECODERS.get(extension)


def _integer(data: bytes) -> int:
    try:
        return int(data)
    except ValueError:
        return int(decode_text(data))


def _json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _array(data: bytes) -> Any:
    stream = io.BytesIO(data)
    first = np.lib.format.read_magic(stream) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(stream)
    if math.prod(shape) * dtype.itemsize > len(data) and not dtype.hasobject:  # before NumPy allocates that much
        raise ValueError(f"it is too short for its shape {shape}")
    return np.load(io.BytesIO(data), allow_pickle=False)


def _inflate(inner: Callable[[bytes], Any], data: bytes) -> Any:
    parts: list[bytes] = []
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as stream:
        while part := stream.read(1 << 16):
            parts.append(part)
            if len(parts) << 16 > MAX_INFLATED_BYTES:
                raise ValueError(f"it expands past the limit of {MAX_INFLATED_BYTES >> 20} MiB")
    return inner(b"".join(parts))


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "cls": _integer,
    "cls2": _integer,
    "json": _json,
    "npy": _array,
    "text": decode_text,
    "txt": decode_text,
}
