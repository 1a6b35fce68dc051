"""One process feeding several devices: each batch becomes a list of balanced shards."""

from typing import Any

from feedline.loader._target import Delivery
from feedline.loader._tree import map_leaves


class DeviceList(Delivery):
    """Shard d holds the d-th run of rows. Sizes differ by at most one, and a shard may be empty."""

    def __init__(self, targets: list[Delivery]) -> None:
        self._targets = targets
        self.moves = any(target.moves for target in targets)

    def stage(self, batch: Any, total_rows: int) -> Any:
        shards = [_shard(batch, index, len(self._targets)) for index in range(len(self._targets))]
        return [
            target.stage(shard, total_rows) if target.moves else shard
            for target, shard in zip(self._targets, shards, strict=True)
        ]

    def finish(self, batch: Any) -> Any:
        staged = batch if self.moves else self.stage(batch, 0)
        return [target.finish(shard) for target, shard in zip(self._targets, staged, strict=True)]


def _shard(batch: Any, index: int, count: int) -> Any:
    def cut(leaf: Any) -> Any:
        if not isinstance(leaf, list) and not getattr(leaf, "ndim", 0):
            return leaf
        size, extra = divmod(len(leaf), count)
        start = index * size + min(index, extra)
        return leaf[start : start + size + (index < extra)]

    return map_leaves(cut, batch)
