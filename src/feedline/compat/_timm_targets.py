"""A sample's target, as timm's `target_key`, `target_format` and `class_map` describe it."""

import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline._checks import check_choice
from feedline.errors import ConfigError
from feedline.sources._class_map import canonical, read_class_map
from feedline.sources._hf import HfSource
from feedline.sources._tables._source import format_names

_LIST_FEATURES = ("Sequence", "List", "LargeList")


class TargetRule:
    """`key` is a column, a path into one such as `objects/category`, or several on/off fields such as `cat,dog`."""

    def __init__(self, source: HfSource, key: str, form: str | None, class_map: Any, root: str | None) -> None:
        keys = [key] if key in source.names else [part.strip() for part in key.split(",")]
        if not all(keys) or len(set(keys)) < len(keys):
            raise ConfigError(f"target_key={key!r} must name each field once, and have no empty name")
        self._paths = [[name] if name in source.names else name.split("/") for name in keys]
        self.columns = [path[0] for path in self._paths]
        for column in self.columns:
            if column not in source.names:
                raise ConfigError(f"target_key={key!r} is not among the columns, {format_names(source.names)}")
        features = [_feature_at(source.features.get(path[0]), path) for path in self._paths]

        self._dense = check_choice("target_format", form or "indices", ("indices", "multihot")) == "multihot"
        if self._dense and len(keys) > 1:
            raise ConfigError(f"target_key={key!r} names several fields, which give indices; leave out target_format")
        self._classes: list[str] = keys if len(keys) > 1 else source.class_names.get(key) or _names_in(features[0])
        self._remaps = bool(class_map)
        stored = {label: number for number, label in enumerate(self._classes)}
        self.class_to_idx: dict[Any, int] = _class_map(class_map, root) if class_map else stored
        if self._dense and class_map and not all(isinstance(old, numbers.Integral) for old in self.class_to_idx):
            raise ConfigError("a multihot target has no class names; give class_map as a dict from old to new position")

    def stored(self, row: Mapping[str, Any]) -> Any:
        """The target in the dataset's own numbering. Several fields give the places of those that are on."""
        values = [_value_at(row, path) for path in self._paths]
        if len(values) == 1:
            return values[0]
        for name, value in zip(self._classes, values, strict=True):
            if value is None or value != value:
                raise ValueError(f"the target field {name!r} has no value")
        return [place for place, value in enumerate(values) if value > 0]

    def remapped(self, target: Any) -> Any:
        if not self._remaps:
            return target
        return self._reorder(target) if self._dense else self._renumber(target)

    def _reorder(self, values: list[Any]) -> list[float]:
        moved = [0.0] * (max(self.class_to_idx.values()) + 1)
        for old, new in self.class_to_idx.items():
            if not 0 <= old < len(values):
                raise LookupError(f"class_map has the position {old}, and the target has {len(values)} entries")
            moved[new] = float(values[old])
        return moved

    def _renumber(self, label: Any) -> Any:
        if isinstance(label, list):
            return [self._renumber(one) for one in label]
        if isinstance(label, int) and label not in self.class_to_idx:
            # A class map file may name classes, or list the numbers of a column that has no names.
            label = self._classes[label] if 0 <= label < len(self._classes) else str(label)
        if isinstance(label, str) and label not in self.class_to_idx:
            label = canonical(label)
        if label not in self.class_to_idx:
            raise LookupError(f"class_map has no {label!r}; add it")
        return self.class_to_idx[label]


def _value_at(value: Any, path: list[str]) -> Any:
    """Follows `path`, through every item of a list on the way."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if not path:
        return value
    if isinstance(value, list):
        return [_value_at(item, path) for item in value]
    if not isinstance(value, Mapping) or path[0] not in value:
        raise LookupError(f"target_key names the field {path[0]!r}, which {value!r:.60} lacks")
    return _value_at(value[path[0]], path[1:])


def _element(feature: Any) -> Any:
    """What a feature holds inside any number of lists."""
    if isinstance(feature, list):
        return _element(feature[0])
    is_list = isinstance(feature, dict) and feature.get("_type") in _LIST_FEATURES
    return _element(feature["feature"]) if is_list else feature


def _feature_at(feature: Any, path: list[str]) -> Any:
    """The feature at the end of `path`, from that of its column. It is `None` where the dataset declares no fields."""
    for name in path[1:]:
        fields = _element(feature)
        if not isinstance(fields, dict) or "_type" in fields:
            return None
        if name not in fields:
            raise ConfigError(f"target_key names {'/'.join(path)!r}, but the fields there are {format_names(fields)}")
        feature = fields[name]
    return _element(feature)


def _names_in(feature: Any) -> list[str]:
    return list(feature["names"]) if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" else []


def _class_map(class_map: Any, root: str | None) -> dict[Any, int]:
    if isinstance(class_map, Mapping):
        return dict(class_map)
    if isinstance(class_map, str | os.PathLike):
        if os.fspath(class_map).lower().endswith((".pkl", ".pickle")):
            raise ConfigError(f"feedline never unpickles {class_map}; give a dict, or a text file with one name a line")
        if root and not os.path.exists(class_map):
            class_map = os.path.join(root, class_map)
    return read_class_map(class_map, {})
