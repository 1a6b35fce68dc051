"""One sample as bytes, and back. This is a stored format: a change needs a new `VERSION`.

A row is a value and then the CRC-32 of that value's bytes. A value is a tag byte and what the tag calls for. Counts
take seven bits a byte, lowest first, and everything else is little-endian.
"""

import functools
import math
import struct
import sys
import zlib
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np

from feedline.dataset._tree import is_tensor

VERSION = 1

_NONE, _FALSE, _TRUE, _INT, _FLOAT, _COMPLEX, _STR, _BYTES, _BYTEARRAY = range(9)
_DICT, _LIST, _TUPLE, _NUMBER_LIST, _ARRAY, _OBJECT_ARRAY, _SCALAR, _TENSOR = range(9, 17)

_NARROW = [np.dtype(name) for name in ("u1", "i1", "<u2", "<i2", "<u4", "<i4")]
_RANGES = [(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) for dtype in _NARROW]
_AS_IT_IS = len(_NARROW)
_LIST_DTYPES = [np.dtype("<i8"), np.dtype("<f8")]
_BITS_OF_SIZE = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}
_DOUBLE, _TWO_DOUBLES = struct.Struct("<d"), struct.Struct("<2d")
_CHECKSUM_BYTES = 4


class DamagedRow(Exception):
    """The bytes are not what `encode_row` wrote."""


class _Unstorable(Exception):
    def __init__(self, what: str, remedy: str) -> None:
        self.what, self.remedy = what, remedy
        self.path: list[Any] = []  # from the inside out


def encode_row(sample: Any) -> bytes:
    """Raises a `TypeError` that names the field, for a value that would not come back as it is."""
    out = bytearray()
    try:
        _write(out, sample)
    except _Unstorable as error:
        names = error.path[::-1]
        where = f"the field {names[0]!r}" + "".join(f"[{name!r}]" for name in names[1:]) if names else "the sample"
        raise TypeError(
            f"{where} is {error.what}, which cannot be cached; {error.remedy} in a `map` before cache()"
        ) from None
    return bytes(out + zlib.crc32(out).to_bytes(_CHECKSUM_BYTES, "little"))


def decode_row(row: memoryview, wanted: Container[Any] | None = None) -> Any:
    """The sample, which shares no memory with `row`. Of a dict, only the `wanted` fields are decoded."""
    body = row[:-_CHECKSUM_BYTES]
    if not body or zlib.crc32(body) != int.from_bytes(row[-_CHECKSUM_BYTES:], "little"):
        raise DamagedRow
    try:
        return (_read_dict(body, 1, wanted) if body[0] == _DICT else _read(body, 0))[0]
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError, struct.error) as error:
        raise DamagedRow from error


def _write(out: bytearray, value: Any) -> None:
    kind = type(value)
    if kind is str:
        _write_bytes(out, _STR, value.encode(errors="surrogatepass"))
    elif kind is dict:
        _write_dict(out, value)
    elif kind is np.ndarray or kind is np.memmap:
        _write_array(out, value)
    elif kind is list or kind is tuple:
        _write_sequence(out, value)
    elif kind is int:
        _write_bytes(out, _INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))
    elif kind is float:
        out.append(_FLOAT)
        out += _DOUBLE.pack(value)
    elif value is None or kind is bool:
        out.append(_NONE if value is None else _TRUE if value else _FALSE)
    elif kind is bytes or kind is bytearray:
        _write_bytes(out, _BYTES if kind is bytes else _BYTEARRAY, value)
    elif kind is complex:
        out.append(_COMPLEX)
        out += _TWO_DOUBLES.pack(value.real, value.imag)
    elif isinstance(value, np.generic):
        out.append(_SCALAR)
        _write_array(out, np.asarray(value))
    elif is_tensor(value) and kind is sys.modules["torch"].Tensor:
        _write_tensor(out, value)
    elif isinstance(value, Mapping | tuple):
        plain = "dict" if isinstance(value, Mapping) else "tuple"
        raise _Unstorable(f"of type {kind.__name__}", f"make it a plain {plain} with {plain}(...)")
    else:
        raise _Unstorable(
            f"of type {kind.__name__}", "drop it, or turn it into a number, str, bytes, list, dict, array or tensor,"
        )


def _write_count(out: bytearray, count: int) -> None:
    while count > 0x7F:
        out.append(count & 0x7F | 0x80)
        count >>= 7
    out.append(count)


def _write_bytes(out: bytearray, tag: int, data: bytes | bytearray) -> None:
    out.append(tag)
    _write_count(out, len(data))
    out += data


def _write_part(out: bytearray, name: Any, value: Any) -> None:
    try:
        _write(out, value)
    except _Unstorable as error:
        error.path.append(name)
        raise


def _write_dict(out: bytearray, fields: dict[Any, Any]) -> None:
    """Each value follows its size, so that a reader can pass over it."""
    out.append(_DICT)
    _write_count(out, len(fields))
    for name, value in fields.items():
        _write_part(out, name, name)
        part = bytearray()
        _write_part(part, name, value)
        _write_count(out, len(part))
        out += part


def _write_sequence(out: bytearray, items: list[Any] | tuple[Any, ...]) -> None:
    if type(items) is list and (numbers := _as_numbers(items)) is not None:
        out.extend((_NUMBER_LIST, _LIST_DTYPES.index(numbers.dtype)))
        _write_count(out, len(numbers))
        _write_numbers(out, numbers)
        return
    out.append(_LIST if type(items) is list else _TUPLE)
    _write_count(out, len(items))
    for index, item in enumerate(items):
        _write_part(out, index, item)


def _as_numbers(items: list[Any]) -> np.ndarray[Any, Any] | None:
    if (kinds := set(map(type, items))) not in ({int}, {float}):
        return None
    try:
        return np.fromiter(items, _LIST_DTYPES[float in kinds], len(items))
    except OverflowError:
        return None


def _write_array(out: bytearray, array: np.ndarray[Any, Any]) -> None:
    if array.dtype.kind == "O":
        out.append(_OBJECT_ARRAY)
        _write_shape(out, array.shape)
        _write_sequence(out, list(array.flat))
        return
    out.append(_ARRAY)
    out += _encoded_dtype(array.dtype)
    _write_shape(out, array.shape)
    _write_numbers(out, array)


@functools.lru_cache(maxsize=256)
def _encoded_dtype(dtype: np.dtype[Any]) -> bytes:
    description = dtype.str if dtype.names is None else dtype.descr
    if dtype.hasobject or _dtype_of(description) != dtype:
        raise _Unstorable(f"an array of dtype {dtype}", "give it one of NumPy's own dtypes of fixed size")
    out = bytearray()
    _write(out, description)
    return bytes(out)


def _write_shape(out: bytearray, shape: tuple[int, ...]) -> None:
    for count in (len(shape), *shape):
        _write_count(out, count)


def _write_numbers(out: bytearray, array: np.ndarray[Any, Any]) -> None:
    """Integers go in the narrowest type that holds them."""
    stored = _AS_IT_IS
    if array.dtype.kind in "iu" and array.itemsize > 1 and array.size:
        low, high = int(array.min()), int(array.max())
        stored = next((i for i, (least, most) in enumerate(_RANGES) if least <= low and high <= most), _AS_IT_IS)
    out.append(stored)
    out += (array if stored == _AS_IT_IS else array.astype(_NARROW[stored])).tobytes()


def _write_tensor(out: bytearray, tensor: Any) -> None:
    torch = sys.modules["torch"]
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise _Unstorable("a tensor that is sparse, quantized, nested or off the CPU", "make it a dense CPU tensor")
    try:
        array, name = tensor.numpy(force=True), None
    except TypeError:  # a type that NumPy lacks, such as bfloat16
        array = tensor.detach().view(getattr(torch, _BITS_OF_SIZE[tensor.element_size()])).numpy()
        name = str(tensor.dtype).removeprefix("torch.")
    out.append(_TENSOR)
    _write(out, name)
    _write_array(out, array)


# Each reader takes the place after its tag, and returns a value and the place after that.
_Read = tuple[Any, int]


def _read(data: memoryview, at: int) -> _Read:
    return _READERS[data[at]](data, at + 1)


def _read_count(data: memoryview, at: int) -> tuple[int, int]:
    count = shift = 0
    while (byte := data[at]) > 0x7F:
        count, shift, at = count | (byte & 0x7F) << shift, shift + 7, at + 1
    return count | byte << shift, at + 1


def _sized(convert: Callable[[memoryview], Any]) -> Callable[[memoryview, int], _Read]:
    def read(data: memoryview, at: int) -> _Read:
        size, at = _read_count(data, at)
        return convert(data[at : at + size]), at + size

    return read


def _read_dict(data: memoryview, at: int, wanted: Container[Any] | None = None) -> _Read:
    count, at = _read_count(data, at)
    fields = {}
    for _ in range(count):
        name, at = _read(data, at)
        size, at = _read_count(data, at)
        if wanted is None or name in wanted:
            fields[name] = _read(data, at)[0]
        at += size
    return fields, at


def _read_list(data: memoryview, at: int) -> _Read:
    count, at = _read_count(data, at)
    items = []
    for _ in range(count):
        item, at = _read(data, at)
        items.append(item)
    return items, at


def _read_tuple(data: memoryview, at: int) -> _Read:
    items, at = _read_list(data, at)
    return tuple(items), at


def _read_numbers(data: memoryview, at: int, dtype: np.dtype[Any], shape: list[int]) -> _Read:
    """A view of `data`, in the type that the numbers are stored in."""
    stored = dtype if data[at] == _AS_IT_IS else _NARROW[data[at]]
    numbers: np.ndarray[Any, Any] = np.ndarray(shape, stored, data, at + 1)
    return numbers, at + 1 + numbers.nbytes


def _read_number_list(data: memoryview, at: int) -> _Read:
    count, start = _read_count(data, at + 1)
    numbers, end = _read_numbers(data, start, _LIST_DTYPES[data[at]], [count])
    return numbers.tolist(), end


def _read_shape(data: memoryview, at: int) -> tuple[list[int], int]:
    axes, at = _read_count(data, at)
    shape = []
    for _ in range(axes):
        count, at = _read_count(data, at)
        shape.append(count)
    return shape, at


def _dtype_of(description: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("bytes are never taken for objects")
    return dtype


def _read_array(data: memoryview, at: int) -> _Read:
    description, at = _read(data, at)
    dtype = _dtype_of(description)
    shape, at = _read_shape(data, at)
    numbers, at = _read_numbers(data, at, dtype, shape)
    return numbers.astype(dtype), at


def _read_object_array(data: memoryview, at: int) -> _Read:
    shape, at = _read_shape(data, at)
    items, at = _read(data, at)
    if len(items) != math.prod(shape):
        raise ValueError("the items do not fill the shape")
    return np.fromiter(items, object, len(items)).reshape(shape), at


def _read_scalar(data: memoryview, at: int) -> _Read:
    array, at = _read(data, at)
    return array[()], at


def _read_tensor(data: memoryview, at: int) -> _Read:
    import torch

    name, at = _read(data, at)
    array, at = _read(data, at)
    if name is None:
        return torch.from_numpy(array), at
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"torch has no dtype {name!r}")
    return torch.from_numpy(array).view(dtype), at


_READERS: dict[int, Callable[[memoryview, int], _Read]] = {
    _NONE: lambda data, at: (None, at),
    _FALSE: lambda data, at: (False, at),
    _TRUE: lambda data, at: (True, at),
    _INT: _sized(lambda data: int.from_bytes(data, "little", signed=True)),
    _FLOAT: lambda data, at: (_DOUBLE.unpack_from(data, at)[0], at + _DOUBLE.size),
    _COMPLEX: lambda data, at: (complex(*_TWO_DOUBLES.unpack_from(data, at)), at + _TWO_DOUBLES.size),
    _STR: _sized(lambda data: str(data, "utf-8", "surrogatepass")),
    _BYTES: _sized(bytes),
    _BYTEARRAY: _sized(bytearray),
    _DICT: _read_dict,
    _LIST: _read_list,
    _TUPLE: _read_tuple,
    _NUMBER_LIST: _read_number_list,
    _ARRAY: _read_array,
    _OBJECT_ARRAY: _read_object_array,
    _SCALAR: _read_scalar,
    _TENSOR: _read_tensor,
}
