"""One process feeding several devices: each batch becomes a list of balanced shards."""

from typing import Any

from feedline.dataset._tree import branches, rebuilt
from feedline.loader._target import Delivery
from feedline.plan._mesh import share


class DeviceList(Delivery):
    """Shard d holds the d-th run of rows. Sizes differ by at most one, and a shard may be empty."""

    moves = True

    def __init__(self, targets: list[Delivery]) -> None:
        self._targets = targets

    def stage(self, batch: Any, total_rows: int) -> Any:
        shards = (_shard(batch, total_rows, index, len(self._targets)) for index in range(len(self._targets)))
        return [
            target.stage(shard, total_rows) if target.moves else shard
            for target, shard in zip(self._targets, shards, strict=True)
        ]

    def finish(self, batch: Any) -> Any:
        return [target.finish(shard) for target, shard in zip(self._targets, batch, strict=True)]


def _shard(node: Any, rows: int, index: int, count: int) -> Any:
    if isinstance(node, list) and _lists_fields(node, rows):
        return [_shard(child, rows, index, count) for child in node]
    if (children := branches(node)) is not None:
        return rebuilt(node, {name: _shard(child, rows, index, count) for name, child in children.items()})
    if not isinstance(node, list) and not getattr(node, "ndim", 0):
        return node
    kept = share(range(len(node)), index, count)
    return node[kept.start : kept.stop]


def _lists_fields(items: list[Any], rows: int) -> bool:
    """Whether a list holds a batch's fields, as torch's collation gives them, and not one entry for each row."""
    arrays = [item for item in items if getattr(item, "ndim", 0)]
    if len(items) != rows:
        return bool(arrays) or any(branches(item) is not None for item in items)
    return len(arrays) == rows > 1 and all(len(array) == rows for array in arrays)
