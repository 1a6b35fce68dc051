"""One process feeding several devices: each batch becomes a list of balanced shards."""

from typing import Any

from feedline.dataset._tree import get_children, rebuild
from feedline.delivery._base import Delivery
from feedline.errors import ConfigError
from feedline.plan._mesh import slice_evenly

_Path = tuple[Any, ...]


class DeviceList(Delivery):
    """Shard d holds the d-th run of rows. Sizes differ by at most one, and a shard may be empty."""

    moves = True

    def __init__(self, targets: list[Delivery], *, by_field: bool) -> None:
        self._targets = targets
        self._by_field = by_field
        # Whether the sequence at a path holds fields. A batch whose sizes happen to coincide must not change that.
        self._holds_fields: dict[_Path, bool] = {}

    def stage(self, batch: Any, total_rows: int) -> Any:
        lengths: dict[int, _Path] = {}
        shards = self._shards(batch, (), total_rows, lengths)
        if len(lengths) > 1 and not self._by_field:
            found = ", ".join(f"batch{''.join(f'[{name!r}]' for name in path)} has {n}" for n, path in lengths.items())
            raise ConfigError(
                f"a `device` list cannot cut fields that differ in rows: {found}; "
                "make `collate` keep the rows on each array's first axis, or give a list with one entry for each row"
            )
        return [
            target.stage(shard, total_rows) if target.moves else shard
            for target, shard in zip(self._targets, shards, strict=True)
        ]

    def finish(self, batch: Any) -> Any:
        return [target.finish(shard) for target, shard in zip(self._targets, batch, strict=True)]

    def _shards(self, node: Any, path: _Path, rows: int, lengths: dict[int, _Path]) -> list[Any]:
        """`node` for each device. `lengths` gathers the lengths of what is cut, each with a place where it is seen."""
        count, children = len(self._targets), get_children(node)
        if isinstance(node, list) or (type(node) is tuple and path):
            if len(node) != rows or path not in self._holds_fields:
                self._holds_fields[path] = _looks_like_fields(node, rows, nested=bool(path))
            children = dict(enumerate(node)) if self._holds_fields[path] else None
        if children is not None:
            cut = {name: self._shards(child, (*path, name), rows, lengths) for name, child in children.items()}
            return [rebuild(node, {name: parts[index] for name, parts in cut.items()}) for index in range(count)]
        if not isinstance(node, list | tuple) and not getattr(node, "ndim", 0):
            return [node] * count
        if len(node) == rows or not isinstance(node, list):
            lengths.setdefault(len(node), path)
        runs = (slice_evenly(range(len(node)), index, count) for index in range(count))
        return [node[run.start : run.stop] for run in runs]


def _looks_like_fields(items: list[Any] | tuple[Any, ...], rows: int, *, nested: bool) -> bool:
    """Whether a sequence holds fields, as torch's collation gives them, and not one entry for each row."""
    has_arrays = any(getattr(item, "ndim", 0) for item in items)
    if len(items) != rows:
        return isinstance(items, tuple) or has_arrays or any(get_children(item) is not None for item in items)
    if not all(_has_rows(item, rows) for item in items):
        return False
    if isinstance(items, tuple):
        return True
    # Sizes cannot tell, as with three images of three channels. Rows are alike, and seldom the whole batch.
    kinds = {(type(item), str(getattr(item, "dtype", "")), getattr(item, "ndim", 0)) for item in items}
    return has_arrays and (len(kinds) > 1 or (not nested and rows > 1))


def _has_rows(node: Any, rows: int) -> bool:
    if (isinstance(node, list | tuple) or getattr(node, "ndim", 0) > 0) and len(node) == rows:
        return True
    children = get_children(node)
    return bool(children) and all(_has_rows(child, rows) for child in (children or {}).values())
