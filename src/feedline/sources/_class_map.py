"""A user's own numbering of classes."""

import numbers
import os
import unicodedata
from collections.abc import Mapping
from typing import Any

from feedline.errors import ConfigError
from feedline.storage._encoding import decode_text
from feedline.storage._paths import locate
from feedline.storage._read import read_all

_MAX_CLASS_MAP_BYTES = 64 << 20
_MAX_LABEL = 10_000_000


def canonical(name: str) -> str:
    """macOS stores an accented letter as two code points, where an editor writes one."""
    return unicodedata.normalize("NFC", name)


def read_class_map(class_map: Any, options: Mapping[str, Any]) -> dict[str, int]:
    if isinstance(class_map, Mapping):
        for name, label in class_map.items():
            whole = isinstance(label, numbers.Integral) and not isinstance(label, bool)
            if not isinstance(name, str) or not whole or not 0 <= int(label) < _MAX_LABEL:
                raise ConfigError(
                    f"class_map must map folder names to labels in range({_MAX_LABEL}); it has {name!r}: {label!r}"
                )
        return {canonical(name): int(label) for name, label in class_map.items()}
    if not isinstance(class_map, str | os.PathLike):
        kind = type(class_map).__name__
        raise ConfigError(f"class_map must be a dict from name to label or a text file of names, not {kind}")
    file = locate(class_map, options)
    if file.size > _MAX_CLASS_MAP_BYTES:
        raise ConfigError(f"{file} is too large for a class_map, which lists one class name a line")
    try:
        text = decode_text(read_all(file))
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text; a class_map file lists one class name a line") from None
    label_of: dict[str, int] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if (name := canonical(line.strip())) in label_of:
            raise ConfigError(f"{file}, line {number}: the class {name!r} is listed twice")
        if name:
            label_of[name] = len(label_of)
    return label_of
