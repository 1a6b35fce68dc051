"""States as JSON, with the arrays and containers that a dataset's or a sampler's own state may hold.

A value that JSON lacks becomes `{"$": [kind, ...]}`. Reading builds only the kinds named here, and runs nothing.
"""

import base64
import collections
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline._optional import require
from feedline.dataset._tree import is_tensor
from feedline.errors import StateError

_TAG = "$"
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, collections.deque)}


def dump_state(state: Any) -> str:
    return json.dumps(_encode(state))


def parse_state(text: str) -> Any:
    try:
        return json.loads(text, object_hook=lambda node: _decode(*node[_TAG]) if _TAG in node else node)
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise StateError(f"the state is damaged: {type(error).__name__}: {error}") from error


def _encode(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject and value.dtype.names is None:
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {_TAG: [kind, value.dtype.str, value.shape, _encode(value.tobytes())]}
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, list):
        return [_encode(item) for item in value]
    if isinstance(value, Mapping):
        if _TAG not in value and all(type(key) is str for key in value):
            return {key: _encode(item) for key, item in value.items()}
        return {_TAG: ["dict", [[_encode(key), _encode(item)] for key, item in value.items()]]}
    if type(value) in _CONTAINERS.values():
        bound = [] if getattr(value, "maxlen", None) is None else [value.maxlen]
        return {_TAG: [type(value).__name__, [_encode(item) for item in value], *bound]}
    if isinstance(value, bytes):
        return {_TAG: ["bytes", base64.b64encode(value).decode()]}
    if is_tensor(value):
        raw = value.detach().cpu().contiguous().flatten().view(_torch().uint8).numpy()
        return {_TAG: ["tensor", str(value.dtype).removeprefix("torch."), list(value.shape), _encode(raw.tobytes())]}
    raise StateError(
        f"the state of the dataset or sampler holds a {type(value).__name__}, which only a pickle could store; have "
        "its state_dict() return numbers, text, bytes, arrays and tensors, in dicts, lists, tuples and sets"
    )


def _decode(kind: str, *parts: Any) -> Any:
    if kind == "bytes":
        return base64.b64decode(parts[0], validate=True)
    if kind in ("array", "scalar", "tensor"):
        dtype, shape, raw = parts
        if kind == "tensor":
            torch = _torch()
            flat = torch.frombuffer(bytearray(raw), dtype=torch.uint8) if raw else torch.empty(0, dtype=torch.uint8)
            return flat.view(vars(torch)[dtype]).reshape(shape)
        array = np.frombuffer(raw, dtype).reshape(shape).copy()
        return array if kind == "array" else array[()]
    return (dict if kind == "dict" else _CONTAINERS[kind])(*parts)


def _torch() -> Any:
    return require("torch", "a state that holds tensors", extra="torch")
