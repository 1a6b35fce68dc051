"""What Hugging Face features ask of stored values, worked out once for each column from its type.

Features are in the form of `datasets.Features.to_dict`. Without `raw`, a value changes only where a feature gives it
another meaning; with `raw`, wherever `datasets` would change it.
"""

import datetime
import decimal
import functools
import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from feedline.sources._tables._source import format_names
from feedline.sources._tables._types import MIXED, Type

_MEDIA = ("Image", "Audio", "Video", "Pdf", "Nifti", "Mesh", "BioSequence", "BioStructure")
_TEXT = {"_type": "Value", "dtype": "string"}
_NUMBER = re.compile(r"(bool)|u?(int)\d+|(float)\d+")
_JSON = Type("other", "json")


class Cast(NamedTuple):
    convert: Callable[[Any], Any]
    type: Type  # of its results
    may_fail: bool = False  # only the values can tell whether they are all of the declared type


def _plain(feature: Any) -> tuple[str, Any]:
    """Its kind, and for "record" its fields, for "list" its item, or else the feature itself."""
    if isinstance(feature, list):
        return "list", feature[0]
    if not isinstance(feature, dict):
        return "", None
    kind = feature.get("_type")
    if not isinstance(kind, str):
        return "record", feature
    if kind == "Sequence" and (inner := _plain(feature["feature"]))[0] == "record":  # stored inside out
        return "record", {name: [part] for name, part in inner[1].items()}
    if kind in ("Sequence", "List", "LargeList"):
        return "list", feature["feature"]
    if re.fullmatch(r"Array\dD", kind):
        item: Any = {"_type": "Value", "dtype": feature["dtype"]}
        return "list", functools.reduce(lambda inner, _: [inner], feature["shape"][1:], item)
    if kind == "Translation":
        return "record", dict.fromkeys(feature["languages"], _TEXT)
    if kind == "TranslationVariableLanguages":
        return "record", {"language": [_TEXT], "translation": [_TEXT]}
    return kind, feature


def plan_cast(feature: Any, stored: Type, *, raw: bool, parsed: bool, in_list: bool = False) -> Cast | None:
    """`None` if the stored values are right. `parsed` is for text files, whose objects may each lack other keys."""
    kind, detail = _plain(feature)
    inner = functools.partial(plan_cast, raw=raw, parsed=parsed)
    if kind == "list" and stored.kind in ("list", "mixed"):
        if (item := inner(detail, stored.item or MIXED, in_list=True)) is None:
            return None
        listed = replace(stored, item=item.type) if stored.item else stored
        return Cast(functools.partial(_each, item.convert), listed, item.may_fail)
    if kind == "record" and stored.kind in ("record", "mixed"):
        casts = {}
        for name, part in detail.items():
            own = stored.fields.get(name, MIXED if stored.kind == "mixed" else None)
            if cast := own and inner(part, own, in_list=in_list or stored.form != "record"):
                casts[name] = cast
        declared = list(detail) if raw and (parsed or detail.keys() - stored.fields.keys()) else []
        if not casts and not declared:
            return None
        converts = {name: cast.convert for name, cast in casts.items()}
        fills = not raw and not in_list and stored.form == "record"
        fields = {name: casts[name].type if name in casts else part for name, part in stored.fields.items()}
        return Cast(
            functools.partial(_record, converts, declared, fills),
            replace(stored, fields=fields),
            any(cast.may_fail for cast in casts.values()),
        )
    if kind == "Json" and detail.get("decode", True):
        # Beside values of other kinds, a string is itself the value.
        return Cast(_from_json if raw or stored.kind == "text" else _same, _JSON)
    if kind == "ClassLabel" and (stored.kind != "int" or (stored.missing and not stored.huge and not raw)):
        numbers = {name: number for number, name in enumerate(detail["names"])}
        convert = functools.partial(_label, numbers, None if raw else -1)
        return None if stored.kind in ("list", "record") else Cast(convert, Type("int", "int64", missing=raw))
    if kind in _MEDIA and raw and stored.fields.keys() != {"bytes", "path"}:
        return Cast(_media, MIXED)
    return _plan_value(detail["dtype"], stored, raw, parsed) if kind == "Value" and stored.kind != "null" else None


def _plan_value(dtype: str, stored: Type, raw: bool, parsed: bool) -> Cast | None:
    if dtype in ("string", "large_string", "string_view"):
        is_left = stored.kind in ("text", "bytes", "other", "list") or (stored.kind == "record" and not raw)
        return None if is_left else Cast(_text, Type("text", missing=stored.missing))
    if number := _NUMBER.fullmatch(dtype):
        kind: Any = number[number.lastindex or 0]
        if stored.kind == kind and not (raw and kind == "float" and (parsed or stored.name != dtype)):
            return None
        if stored.kind not in ("bool", "int", "float", "text", "mixed") or (
            kind == "float" and stored.huge and not raw
        ):
            return None
        convert = functools.partial(_float, np.dtype(dtype).type) if kind == "float" else _PARSERS[kind]
        is_sure = kind == "float" and stored.kind in ("int", "float")
        return Cast(
            functools.partial(_value, convert, dtype), Type(kind, dtype, stored.missing or not is_sure), not is_sure
        )
    parse = _PARSERS.get(re.split(r"[\d\[(]", dtype)[0])
    if raw and parse and stored.kind in ("text", "int", "float"):
        return Cast(functools.partial(_value, functools.partial(parse, dtype=dtype), dtype), MIXED)
    return None


def inferred_feature(stored: Type) -> Any:
    """What `datasets` takes a column of a text file for, where that changes its values."""
    return {"_type": "Value", "dtype": stored.name} if stored.kind == "float" and stored.form == "number" else None


def schema_features(notes: str | None, get_fields: Callable[[], Any]) -> dict[str, Any]:
    """The features that `datasets` noted in a schema, or else those that its fields imply."""
    try:
        return dict(json.loads(notes or "")["info"]["features"])
    except (ValueError, LookupError, TypeError):
        return {field.name: found for field in get_fields() if (found := json_features(field))}


def json_features(field: Any) -> Any:
    """The features of those parts of an Arrow field that have the JSON extension type, or `None`."""
    import pyarrow as pa

    arrow = field.type
    name = getattr(arrow, "extension_name", None) or (field.metadata or {}).get(b"ARROW:extension:name")
    if name in ("arrow.json", b"arrow.json"):
        return {"_type": "Json"}
    parts = {part.name: found for part in map(arrow.field, range(arrow.num_fields)) if (found := json_features(part))}
    return (parts if pa.types.is_struct(arrow) else list(parts.values())) or None


def _same(value: Any) -> Any:
    return value


def _each(convert: Callable[[Any], Any], values: Any) -> Any:
    return list(map(convert, values)) if isinstance(values, list) else values


def _record(converts: dict[str, Callable[[Any], Any]], declared: list[str], fills: bool, value: Any) -> Any:
    """With `fills`, a missing record is one whose fields are all missing."""
    if value is None and fills:
        value = {}
    if not isinstance(value, dict):
        return value
    value = dict.fromkeys(declared) | value
    return value | {name: convert(value.get(name)) for name, convert in converts.items() if fills or name in value}


def _from_json(value: Any) -> Any:
    """`datasets` takes a string that is no JSON for the value itself."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _label(numbers: dict[str, int], missing: int | None, label: Any) -> int | None:
    if isinstance(label, str):
        if (number := numbers.get(label, numbers.get(label.strip()))) is not None:
            return number
        if re.fullmatch(r"-1|\d{1,18}", label.strip()) and int(label) < len(numbers):
            return int(label)
    elif isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
        return int(label)
    if label in (None, "") or label != label:
        return missing
    raise ValueError(f"{label!r} is not among the card's classes, {format_names(numbers)}")


def _media(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {"bytes": None, "path": None} | cell
    if isinstance(cell, str | bytes):
        return {"bytes": None, "path": cell} if isinstance(cell, str) else {"bytes": cell, "path": None}
    return cell


def _text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)


def _value(convert: Callable[[Any], Any], dtype: str, value: Any) -> Any:
    try:
        return None if value is None or value == "" else convert(value)
    except (ValueError, TypeError, LookupError, ArithmeticError):
        raise ValueError(f"{value!r:.60} is not of the declared type {dtype}") from None


def _float(width: Any, value: Any) -> float:
    return float(width(float(value)))


def _integer(value: Any) -> int | None:
    if value != value:  # pandas stores a missing integer as NaN
        return None
    if isinstance(value, float) and not value.is_integer():
        raise ValueError(value)
    return int(value)


def _boolean(value: Any) -> bool:
    return {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}[str(value).strip().lower()]


def _timestamp(value: Any, dtype: str) -> datetime.datetime:
    """Text, or a count of the type's units, which is what `Dataset.to_json` writes."""
    if isinstance(value, str):
        found = datetime.datetime.fromisoformat(value)
    else:
        unit = dtype.partition("[")[2].partition(",")[0].rstrip("]")
        micros = value * 1000 // {"ms": 1, "us": 1000, "ns": 10**6}[unit] if unit != "s" else value * 10**6
        found = datetime.datetime(1970, 1, 1) + datetime.timedelta(microseconds=micros)
    found = found.astimezone(datetime.UTC) if found.tzinfo else found
    return found.replace(tzinfo=datetime.UTC if "tz=" in dtype else None)


def _date(value: Any, dtype: str) -> datetime.date:
    return datetime.datetime.fromisoformat(value).date()


def _decimal(value: Any, dtype: str) -> decimal.Decimal:
    return decimal.Decimal(str(value))


_PARSERS: dict[str, Callable[..., Any]] = {
    "int": _integer,
    "bool": _boolean,
    "timestamp": _timestamp,
    "date": _date,
    "decimal": _decimal,
}
