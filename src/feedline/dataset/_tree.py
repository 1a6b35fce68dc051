"""Samples and batches as trees of dicts, tuples, named tuples and dataclasses."""

import copy
import dataclasses
import operator
import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np

_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})


def is_tensor(value: Any) -> bool:
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor is not None and isinstance(value, tensor)


def get_children(node: Any) -> Mapping[Any, Any] | None:
    """A node's children by name or index; `None` for a leaf. A list is a leaf."""
    kind = type(node)
    if kind is dict:
        return node  # type: ignore[no-any-return]
    if kind is np.ndarray or kind in _ATOMS:
        return None
    if isinstance(node, tuple):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        return node
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def rebuild(node: Any, children: dict[Any, Any]) -> Any:
    """A node of the same type as `node`, with other children."""
    if type(node) is dict:
        return children
    if isinstance(node, tuple):
        return type(node)(*children.values()) if hasattr(node, "_fields") else tuple(children.values())
    if isinstance(node, list):
        return list(children.values())
    if isinstance(node, MutableMapping):
        twin = copy.copy(node)
        # A shallow copy of a home-made mapping would share its storage with the original.
        for name, value in getattr(twin, "__dict__", {}).items():
            if type(value) is dict:
                vars(twin)[name] = dict(value)
        for name, value in children.items():
            twin[name] = value
        return twin
    if isinstance(node, Mapping):
        return children
    twin = copy.copy(node)  # no `__post_init__`, whose checks are meant for one sample
    for name, value in children.items():
        object.__setattr__(twin, name, value)
    return twin


def _looks_flat(values: list[Any]) -> bool:
    """Whether a list inside one sample is numbers or text. Its ends decide, since a list of tokens is long."""
    return len(values) > 16 and type(values[0]) is type(values[-1]) and type(values[0]) in (int, float, str)


def is_plain(values: list[Any]) -> bool:
    """Whether a list holds only text, numbers and lists of those."""
    if not (kinds := set(map(type, values)) - _ATOMS):
        return True
    return kinds == {list} and all(_looks_flat(value) or is_plain(value) for value in values if type(value) is list)


def map_leaves(
    fn: Callable[[Any], Any], node: Any, *, lists: bool = True, whole: Callable[[Any], bool] | None = None
) -> Any:
    """`node` with `fn` applied to each leaf, and to each container for which `whole` is true.

    With `lists`, a list that is not plain text or numbers is walked too.
    """
    if lists and type(node) is list and not is_plain(node):
        return [map_leaves(fn, child, whole=whole) for child in node]
    children = get_children(node)
    if children is None or (whole is not None and whole(node)):
        return fn(node)
    mapped = {name: map_leaves(fn, child, lists=lists, whole=whole) for name, child in children.items()}
    if isinstance(node, tuple) and all(map(operator.is_, node, mapped.values())):
        return node  # `rebuild` cannot make every subclass
    return rebuild(node, mapped)


def _copy_leaf(leaf: Any) -> Any:
    if type(leaf) in _ATOMS:
        return leaf
    if isinstance(leaf, np.ndarray):
        return np.array(leaf) if isinstance(leaf, np.memmap) else leaf.copy()
    if type(leaf) is list and not _looks_flat(leaf) and not _ATOMS.issuperset(map(type, leaf)):
        return list(map(copy_sample, leaf))
    if isinstance(leaf, list | bytearray | set):
        return leaf.copy()
    return leaf.clone() if is_tensor(leaf) else leaf


def copy_sample(sample: Any) -> Any:
    """A copy that a transform can change in place without changing the stored sample."""
    return sample if type(sample) in _ATOMS else map_leaves(_copy_leaf, sample, lists=False)


def copy_column(values: Any) -> Any:
    """`copy_sample` for each of a field's values."""
    if isinstance(values, np.ndarray):
        return values.copy()
    return list(values) if _ATOMS.issuperset(map(type, values)) else list(map(copy_sample, values))


def _key_of(sample: Any, field: Any) -> Any:
    if isinstance(sample, tuple | list):
        if isinstance(field, int):
            return field + len(sample) if field < 0 else field
        if field in getattr(sample, "_fields", ()):
            return sample._fields.index(field)  # type: ignore[union-attr]
    return field


def _children(sample: Any) -> Mapping[Any, Any]:
    children = dict(enumerate(sample)) if isinstance(sample, list) else get_children(sample)
    if children is None:
        raise TypeError(f"the sample is of type {type(sample).__name__}, which has no fields")
    return children


def field_of(sample: Any, field: Any) -> Any:
    children, key = _children(sample), _key_of(sample, field)
    if key not in children:
        raise LookupError(f"the sample has no field {field!r}; it has {list(children)}")
    return children[key]


def with_field(sample: Any, field: Any, value: Any) -> Any:
    children, key = _children(sample), _key_of(sample, field)
    if key not in children and not isinstance(sample, Mapping):
        raise LookupError(f"a new field {field!r} needs dict samples, and this one is a {type(sample).__name__}")
    return rebuild(sample, {**children, key: value})
