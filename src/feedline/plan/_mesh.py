"""A grid of ranks with named axes."""

import math
from collections.abc import Iterable, Mapping

from feedline._checks import check_int
from feedline.errors import ConfigError


class Mesh:
    """The sizes of a job's parallel axes, the last varying fastest, and this process's rank among them."""

    def __init__(self, axes: Mapping[str, int], *, rank: int | None = None) -> None:
        """Without `rank`, the loader detects it at first use."""
        if not isinstance(axes, Mapping) or not axes or not all(isinstance(name, str) for name in axes):
            raise ConfigError(f"a mesh maps axis names to sizes, as in {{'dp': 4, 'tp': 2}}; got {axes!r}")
        self._axes = {name: check_int(f"mesh axis {name}", size) for name, size in axes.items()}
        self._size = math.prod(self._axes.values())
        self._rank = None if rank is None else check_int("rank", rank, least=0)
        if self._rank is not None and self._rank >= self._size:
            raise ConfigError(f"rank={rank} is outside the mesh {self._axes}; use 0 to {self._size - 1}")

    def __repr__(self) -> str:
        return f"Mesh({self._axes}, rank={self._rank})"


def coordinates(axes: Mapping[str, int], rank: int) -> dict[str, int]:
    place = {}
    for name in reversed(list(axes)):
        rank, place[name] = divmod(rank, axes[name])
    return place


def find_piece(axes: Mapping[str, int], place: Mapping[str, int], names: Iterable[str]) -> tuple[int, int]:
    """Which of how many pieces falls to `place` when rows are split over `names`, the first varying slowest."""
    index, count = 0, 1
    for name in names:
        index, count = index * axes[name] + place[name], count * axes[name]
    return index, count


def slice_evenly(rows: range, index: int, count: int) -> range:
    """Piece `index` of `count`. Pieces differ by at most one row, and the first ones are the longer."""
    size, extra = divmod(len(rows), count)
    start = index * size + min(index, extra)
    return rows[start : start + size + (index < extra)]
