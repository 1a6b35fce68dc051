"""Finds the object that kept something from being pickled, and says where it is held."""

import functools
import io
import itertools
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import cloudpickle

from feedline.errors import ConfigError

_MOST_OBJECTS = 200_000
_MOST_ITEMS = 1000
_REMEDIES = {
    "dataset": 'create it on first use or in `worker_init`, leave it out in `__getstate__`, or use backend="thread"',
    "batch": 'return plain data in its place, or use backend="thread"',
    "task": 'yield plain data in its place, or use backend="thread"',
}


def unsendable(what: str, root: object, cause: Exception, culprit: object = None) -> ConfigError:
    """The error for a dataset, batch or task `root` whose pickling raised `cause`, at `culprit` if that is known."""
    if culprit is None:
        culprit = _last_pickled(root)
    kind = type(culprit)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    where = _path(root, culprit)
    where = what + where if where.startswith("[") and what == "batch" else where
    subject = f"`{where}`, a `{name}`," if where else f"a `{name}`"
    remedy = _REMEDIES[what]
    if what == "dataset" and kind.__module__ == "multiprocessing.synchronize":
        remedy = 'make it with multiprocessing.get_context("spawn")'
    error = ConfigError(f"{subject} cannot be pickled ({cause}), so the {what} cannot pass between processes; {remedy}")
    error.__cause__ = cause
    return error


def _last_pickled(root: object) -> object:
    class Tracker(cloudpickle.Pickler):  # type: ignore[misc]
        last = root

        def reducer_override(self, value: object) -> Any:
            self.last = value
            return super().reducer_override(value)

    tracker = Tracker(io.BytesIO(), protocol=5, buffer_callback=lambda buffer: False)
    try:
        tracker.dump(root)
    except Exception:
        return tracker.last
    return root


def _path(root: object, target: object) -> str:
    """The way to `target` from the nearest of the user's own objects or functions."""
    seen = {id(root)}
    queue = deque([(root, "")])
    while queue and len(seen) < _MOST_OBJECTS:
        holder, path = queue.popleft()
        if holder is target:
            return path.lstrip(".")
        for route, held in _held(holder, path):
            if id(held) not in seen:
                seen.add(id(held))
                queue.append((held, route))
    return ""


def _held(holder: Any, path: str) -> Iterator[tuple[str, object]]:
    kind = type(holder)
    if issubclass(kind, dict):
        yield from ((f"{path}[{key!r}]", value) for key, value in itertools.islice(holder.items(), _MOST_ITEMS))
    elif issubclass(kind, tuple) and kind.__module__.startswith("feedline."):  # our own wrapping is no part of the way
        yield from (("", item) for field in holder for item in (field if type(field) is list else [field]))
    elif issubclass(kind, list | tuple | set | frozenset | deque):
        yield from ((f"{path}[{i}]", value) for i, value in enumerate(itertools.islice(holder, _MOST_ITEMS)))
    elif kind is types.FunctionType:
        code, names = holder.__code__, holder.__globals__
        used = [(name, names[name]) for name in code.co_names if name in names]
        used += zip(code.co_freevars, holder.__closure__ or (), strict=True)
        used += [("a default", value) for value in holder.__defaults__ or ()]
        yield from ((f"{name} in {holder.__name__}", value) for name, value in used)
    elif kind is types.CellType:
        yield from ((path, holder.cell_contents),) if holder != types.CellType() else ()
    elif kind is types.MethodType:
        yield from ((path, holder.__self__), (path, holder.__func__))
    elif kind is functools.partial:
        yield from ((path, holder.func), (f"{path}.args", holder.args), (f"{path}.keywords", holder.keywords))
    elif not issubclass(kind, types.ModuleType):
        owner = holder if issubclass(kind, type) else kind
        root = str(owner.__module__).partition(".")[0]
        prefix = "" if root == "feedline" else path if root == "multiprocessing" else owner.__name__
        yield from ((f"{prefix}.{name}", value) for name, value in _attributes(holder))
        if holder is not owner and (root == "__main__" or "<locals>" in kind.__qualname__):
            yield path, kind


def _attributes(holder: object) -> list[tuple[str, object]]:
    """Reads past `__getattr__`, which may be anything on a dataset."""
    try:
        found = list(object.__getattribute__(holder, "__dict__").items())
    except AttributeError:
        found = []
    for base in type(holder).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, types.MemberDescriptorType):
                try:
                    found.append((name, slot.__get__(holder)))
                except AttributeError:
                    continue
    return found
