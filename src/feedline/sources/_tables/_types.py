"""The type of a column over a whole dataset, and the form that it therefore takes in every batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

Kind = Literal["null", "bool", "int", "float", "text", "bytes", "list", "record", "other", "mixed"]
Form = Literal["number", "vector", "record", "plain", "opaque"]

EXACT_IN_FLOAT = 2**53
# An object with more keys than this is a mapping rather than a record, so its rows are not filled out to one shape.
MAX_RECORD_FIELDS = 256


@dataclass(frozen=True)
class Type:
    kind: Kind
    name: str = ""  # of the NumPy dtype for numbers, and of the Arrow type for "other"
    missing: bool = False  # some rows have no value
    huge: bool = False  # some integers are not exact in a float64
    item: "Type | None" = None
    fields: "dict[str, Type]" = field(default_factory=dict)

    @cached_property
    def form(self) -> Form:
        """How a batch holds the column.

        "opaque" values are handed on in an object array, because what collation made of them would depend on the rows.
        """
        if self.kind in ("bool", "int", "float"):
            return "opaque" if self.huge and self.dtype.kind not in "iu" else "number"
        if self.item is not None and self.item.form == "number":
            return "vector"
        if self.kind == "record" and self.fields:
            return "opaque" if any(part.form == "opaque" for part in self.fields.values()) else "record"
        return "opaque" if self.kind in ("mixed", "record") else "plain"

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of a number, or of a vector's items. Only floats have a value for "missing"."""
        if self.item is not None:
            return self.item.dtype
        return np.dtype(np.float64 if self.missing and self.kind != "float" else self.name)

    def with_gaps(self) -> "Type":
        """This type once a row lacks it. A missing record is one whose fields are all missing."""
        return replace(self, missing=True, fields={name: part.with_gaps() for name, part in self.fields.items()})

    def __str__(self) -> str:
        if self.kind == "list":
            return f"list of {self.item}"
        if self.kind == "record":
            return "{" + ", ".join(f"{name}: {part}" for name, part in self.fields.items()) + "}"
        return self.name or self.kind

    def dump(self) -> list[Any]:
        fields = [[name, part.dump()] for name, part in self.fields.items()]
        return [self.kind, self.name, self.missing, self.huge, self.item and self.item.dump(), fields]

    @staticmethod
    def load(dumped: list[Any]) -> "Type":
        kind, name, missing, huge, item, fields = dumped
        return Type(kind, name, missing, huge, item and Type.load(item), {key: Type.load(part) for key, part in fields})


NOTHING = Type("null")
MIXED = Type("mixed")


def merge(a: Type, b: Type, *, declared: bool) -> Type:
    """The type that holds the values of both; `MIXED` if there is none.

    Types that files have `declared` must match but for their widths. Among inferred ones, integers join floats,
    records may differ in their fields, and a conflict inside a record or a list stays there.
    """
    if a == b:
        return a
    if "null" in (a.kind, b.kind):
        empty, other = (a, b) if a.kind == "null" else (b, a)
        return other.with_gaps() if empty.missing else other
    missing = a.missing or b.missing
    if a.kind != b.kind and (declared or {a.kind, b.kind} != {"int", "float"}):
        return MIXED
    if a.kind in ("int", "float"):
        dtype = np.promote_types(a.name, b.name)
        if a.kind == b.kind == "int" and dtype.kind == "f":
            return MIXED
        return Type(a.kind if a.kind == b.kind else "float", dtype.name, missing, a.huge or b.huge)
    if a.item is not None and b.item is not None:
        item = merge(a.item, b.item, declared=declared)
        return MIXED if declared and item == MIXED else Type("list", missing=missing, item=item)
    if a.kind == "record":
        absent = NOTHING.with_gaps()
        fields = {
            name: merge(a.fields.get(name, absent), b.fields.get(name, absent), declared=declared)
            for name in a.fields | b.fields
        }
        if declared and (a.fields.keys() != b.fields.keys() or MIXED in fields.values()):
            return MIXED
        if not declared and len(fields) > MAX_RECORD_FIELDS:
            return MIXED
        return Type("record", missing=missing, fields=fields)
    return replace(a, missing=missing) if a.name == b.name else MIXED


def as_column(values: Sequence[Any], column: Type) -> Any:
    """Python values, with `None` for a missing one, in the form of their column."""
    if column.form == "number":
        return np.array(values, column.dtype)
    if column.form == "vector":
        return [np.array(value or (), column.dtype) for value in values]
    if column.form == "record":
        rows = [value or {} for value in values]
        return records({name: as_column([row.get(name) for row in rows], part) for name, part in column.fields.items()})
    return np.fromiter(values, object, len(values)) if column.form == "opaque" else list(values)


def records(columns: dict[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
