"""Takes a batch apart again, into a flat dict of NumPy arrays and plain values for each row."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from feedline.dataset._tree import get_children, is_tensor

Row = dict[str, Any]  # the names of nested fields are joined by dots


def split_rows(batch: Any, limit: int, *, batch_size: int | None, uncollated: bool) -> list[Row]:
    """The first `limit` rows. With `uncollated`, a list is known to hold samples."""
    columns = {"": batch} if uncollated and isinstance(batch, list) else dict(_columns("", batch, batch_size))
    if not columns:
        return []
    count = collections.Counter(map(len, columns.values())).most_common(1)[0][0]
    return [
        dict(pair for name, column in columns.items() if len(column) == count for pair in _values(name, column[row]))
        for row in range(min(count, limit))
    ]


def _join(outer: str, inner: object) -> str:
    return f"{outer}.{inner}" if outer else str(inner)


def _columns(name: str, node: Any, batch_size: int | None) -> Iterator[tuple[str, Any]]:
    if isinstance(node, list | tuple) and _holds_rows(node, batch_size, nested=bool(name)):
        yield name, node
    elif (children := dict(enumerate(node)) if isinstance(node, list) else get_children(node)) is not None:
        for key, child in children.items():
            yield from _columns(_join(name, key), child, batch_size)
    elif getattr(node, "ndim", 0):
        yield name, node


def _holds_rows(items: list[Any] | tuple[Any, ...], batch_size: int | None, *, nested: bool) -> bool:
    """A `collate` of the user's may put rows in a tuple, as `zip(*samples)` does, and fields or views in a list."""
    if isinstance(items, tuple):
        is_single = [isinstance(item, Image.Image | dict | str) or getattr(item, "ndim", 0) == 3 for item in items]
        return nested and all(is_single)
    if nested and len(items) == batch_size:
        return True
    stacked = any(getattr(item, "ndim", 0) >= 4 for item in items)
    return not stacked or len({len(item) if hasattr(item, "__len__") else None for item in items}) > 1


def _values(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple) and (numbers := _as_numbers(value)) is not None:
        yield name, numbers
    elif (children := dict(enumerate(value)) if isinstance(value, list) else get_children(value)) is not None:
        for key, child in children.items():
            yield from _values(_join(name, key), child)
    elif isinstance(value, Image.Image):
        # A palette's indices are a mask's ids.
        yield name, np.asarray(value if value.mode in ("1", "L", "P", "I", "I;16", "F") else value.convert("RGB"))
    elif is_tensor(value):
        yield name, (value.float() if value.is_floating_point() else value).numpy(force=True).copy()
    elif hasattr(value, "__array__") or isinstance(value, int | float):
        array = np.array(value)
        yield name, array.astype(np.float32) if "float" in array.dtype.name else array
    else:
        yield name, value


def _as_numbers(items: list[Any] | tuple[Any, ...]) -> Any:
    """Python lists of numbers, such as boxes from JSON, as an array."""
    first: Any = items
    while isinstance(first, list | tuple) and first:
        first = first[0]
    with contextlib.suppress(ValueError, TypeError):  # ragged, or mixed with other things
        if isinstance(first, int | float | np.number) and (array := np.array(items)).dtype.kind in "biuf":
            return array
    return None
