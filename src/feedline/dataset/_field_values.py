"""One field of every sample."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.dataset._columns import Columns, would_round
from feedline.dataset._content import Content
from feedline.dataset._fetch import fetch_samples
from feedline.dataset._form import Listed, field_form
from feedline.dataset._joined import Concatenated, Zipped
from feedline.dataset._lengths import Measured, resolve_ids
from feedline.dataset._map import MapEach, MapMany
from feedline.dataset._order import Order, Stored
from feedline.dataset._request import Projection
from feedline.dataset._subset import Subset
from feedline.dataset._tree import field_of, is_tensor
from feedline.errors import ConfigError

_COLUMN_ROWS = 4096  # read at a time
_LISTED_SHUFFLED: weakref.WeakSet[Content] = weakref.WeakSet()
_RANDOM = "a field that is made by or after a random transform may change every pass, so make it before the transform"


def read_column(content: Content, order: Order, name: str | int, asked: str) -> Any:
    """In a finite `order`: an array of numbers, or else a list. `asked` begins a message."""
    positions, parts = range(order.size or 0), []
    listed = isinstance(field_form(content.form(), name), Listed)
    for start in positions[::_COLUMN_ROWS]:
        rows = fetch_samples(content, order, positions[start : start + _COLUMN_ROWS], Projection([name]))
        if isinstance(rows, Columns) and name in rows._by_name:
            parts.append(rows._by_name[name])
            continue
        if listed and all(type(row) is dict for row in rows):
            parts.append([row.get(name) for row in rows])
            continue
        try:
            parts.append([field_of(row, name) for row in rows])
        except (LookupError, TypeError):
            whole = fetch_samples(content, order, range(start, start + 1))[0]  # so that the message lists every field
            try:
                field_of(whole, name)
            except (LookupError, TypeError) as error:
                raise ConfigError(f"{asked}: {error}") from None
            raise ConfigError(f"{asked}: only some of the samples have this field") from None
    if listed and any(isinstance(part, list) or str in set(map(type, part)) for part in parts):
        return [value for part in parts for value in part]
    return _as_column(parts)


def find_column(content: Content, name: str, asked: str) -> Any:
    """As `read_column`, by id. It looks below each `map`, and runs one only if that makes the field."""
    return _find(content, np.arange(content.size), name, asked) if content.size else []


def _find(content: Content, ids: Any, name: str, asked: str) -> Any:
    if isinstance(content, Subset | Concatenated):
        holders, inner, rows = zip(*resolve_ids(content, ids, np.arange(len(ids))), strict=True)
        values = _as_column([_find(*pair, name, asked) for pair in zip(holders, inner, strict=True)])
        if len(rows) == 1:
            return values
        places = np.argsort(np.concatenate(rows), kind="stable")
        return values[places] if isinstance(values, np.ndarray) else list(map(values.__getitem__, places.tolist()))
    if isinstance(content, Measured):
        return _find(content.children[0], ids, name, asked)
    if isinstance(content, MapEach | MapMany):
        if content.out != name:
            try:
                return _find(content.children[0], ids, name, asked)
            except ConfigError as error:
                if content.out is not None or content.children[0].is_random:
                    raise
                if content.is_random:
                    raise ConfigError(f"{error}; {_RANDOM}") from None
        elif content.is_random:
            raise ConfigError(f"{asked}: {_RANDOM}")
    if isinstance(content, Zipped) and name in content.names and content.children[content.names.index(name)].is_random:
        raise ConfigError(f"{asked}: {_RANDOM}")
    for chosen in (Subset(content, ids[:1]), Subset(content, ids)):  # a wrong name then costs one sample
        values = read_column(chosen, Stored(chosen), name, asked)
    return values


def may_be_overwritten(content: Content, name: str) -> bool:
    """Whether a `map` may give a field other values than `find_column` found."""
    return any(isinstance(node, MapEach | MapMany) and node.out in (None, name) for node in content.walk())


def note_listed(content: Content, order: Order) -> None:
    """Remembers whether a column was last listed in a shuffled order, which is easily mistaken for the stored one."""
    (_LISTED_SHUFFLED.add if order.shuffled else _LISTED_SHUFFLED.discard)(content)


def warn_if_listed_shuffled(content: Content, option: str, stacklevel: int) -> None:
    """For values by id. Anything may have been computed from the column, so the values themselves show nothing."""
    if any(node in _LISTED_SHUFFLED for node in content.walk()):
        warnings.warn(
            f"{option} takes values in stored order, and `column` has listed these samples in a shuffled one; if the "
            "values come from that, they are those of other samples. Call `column` before `shuffle`, or pass the "
            "column's name",
            stacklevel=stacklevel + 1,
        )


def _as_column(parts: Sequence[Any]) -> Any:
    if parts and all(isinstance(part, np.ndarray) and part.shape[1:] == parts[0].shape[1:] for part in parts):
        column = np.concatenate(parts)
        if not would_round(parts, column.dtype):
            return column
    values = [value for part in parts for value in part]
    if all(isinstance(v, int | float | np.number | np.bool_) or (is_tensor(v) and not v.ndim) for v in values):
        column = np.array(values)
        if not would_round(values, column.dtype):
            return column
    return values
