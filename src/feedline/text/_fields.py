"""Takes one field out of samples, and puts token fields in its place."""

from collections.abc import Mapping, Sequence
from typing import Any

from feedline.dataset._columns import Columns
from feedline.dataset._form import Form


def take_field(samples: Sequence[Any], field: str) -> list[Any]:
    """A sample that has no fields is itself the value."""
    if isinstance(samples, Columns) and field in samples._by_name:
        return list(samples._by_name[field])
    for sample in samples:
        if isinstance(sample, Mapping) and field not in sample:
            raise LookupError(f"the sample has no field {field!r}; name one of {list(sample)} with field=")
    return [sample[field] if isinstance(sample, Mapping) else sample for sample in samples]


def replace_field(samples: Sequence[Any], field: str, added: dict[str, list[Any]]) -> Sequence[Any]:
    if isinstance(samples, Columns):
        return Columns._of(_omit(samples._by_name, field) | added, len(samples))
    rows = [_omit(sample, field) if isinstance(sample, Mapping) else {} for sample in samples]
    for name, values in added.items():
        for row, value in zip(rows, values, strict=True):
            row[name] = value
    return rows


def replace_form(given: Form, field: str, added: Sequence[str]) -> Form:
    return _omit(given, field) | dict.fromkeys(added) if isinstance(given, dict) else None


def _omit(fields: Mapping[Any, Any], name: str) -> dict[Any, Any]:
    others = dict(fields)
    others.pop(name, None)
    return others
