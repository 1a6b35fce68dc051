"""Writes users' own states as JSON and reads them back with their types, which no checkpoint format need know."""

import base64
import pickle
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict)}
_SCALARS = {type(None), bool, int, float, str}


def has_state(part: Any) -> bool:
    return callable(getattr(part, "state_dict", None)) and callable(getattr(part, "load_state_dict", None))


def is_same(first: Any, second: Any) -> bool:
    """Values that have no JSON form are compared by their pickles, and differ if they have none."""
    objects: tuple[list[Any], list[Any]] = [], []
    try:
        is_alike = to_json(first, objects[0]) == to_json(second, objects[1])
        return is_alike and pickle.dumps(objects[0]) == pickle.dumps(objects[1])
    except Exception:
        return False


def to_json(value: Any, objects: list[Any]) -> Any:
    """Anything but a scalar or a list becomes `{tag: content}`. What has no such form is appended to `objects`."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is list:
        return [item if type(item) in _SCALARS else to_json(item, objects) for item in value]
    if kind in _SEQUENCES.values():
        return {kind.__name__: to_json(list(value), objects)}
    if kind in _MAPPINGS.values():
        return {kind.__name__: [to_json(list(pair), objects) for pair in value.items()]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcmMSU" and value.itemsize:
        tag = "array" if kind is np.ndarray else "scalar"
        return {tag: [value.dtype.str, list(value.shape), to_json(value.tobytes(), objects)]}
    if kind is torch.Tensor and _is_plain(value):
        data = torch.empty(value.shape, dtype=value.dtype).copy_(value).reshape(-1).view(torch.uint8).numpy()
        return {"tensor": [str(value.dtype).removeprefix("torch."), list(value.shape), to_json(data, objects)]}
    objects.append(value)
    return {"object": len(objects) - 1}


def _is_plain(tensor: Any) -> bool:
    special = tensor.is_nested or tensor.is_quantized or tensor.requires_grad
    return tensor.is_cpu and tensor.layout is torch.strided and not special


def from_json(value: Any, objects: Sequence[Any]) -> Any:
    if isinstance(value, list):
        return [item if type(item) in _SCALARS else from_json(item, objects) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "object":
        return objects[content]
    if tag == "bytes":
        return base64.b64decode(content, validate=True)
    content = from_json(content, objects)
    if tag not in ("array", "scalar", "tensor"):
        return (_SEQUENCES | _MAPPINGS)[tag](content)
    dtype, shape, data = content
    if tag == "tensor":
        tensor = torch.empty(shape, dtype=vars(torch)[dtype])
        tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(data))
        return tensor
    array = np.frombuffer(data, dtype).reshape(shape).copy()
    return array if tag == "array" else array[()]
