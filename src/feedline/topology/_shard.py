"""Which rows of a step fall to this process."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from feedline._checks import check_int
from feedline.errors import ConfigError
from feedline.plan._mesh import Mesh, coordinates, find_piece, slice_evenly
from feedline.plan._types import Ids, as_ids
from feedline.topology._detect import detect
from feedline.topology._lightning import check_lightning_strategy

DATA_AXES = ("dp", "dp_replicate", "dp_shard", "fsdp", "data")


class FieldRows(NamedTuple):
    """For a split by field: which of the loaded rows each named field keeps, and which the others do."""

    named: dict[Any, Ids]
    others: Ids


class RowSlice(NamedTuple):
    rows: range | Ids  # of the step, ascending
    total: int  # rows in the array that they become, or are part of
    fields: FieldRows | None = None


@dataclasses.dataclass(frozen=True)
class ShardSpec:
    """A step is cut among data ranks, and each rank's part into micro-batches."""

    rank: int
    ranks: int
    accumulate: int
    # For each named field: whether it cuts this data rank's rows further (or else all ranks'), the piece, the pieces.
    fields: tuple[tuple[Any, bool, int, int], ...] = ()
    addressed: Callable[[int], Ids] | None = dataclasses.field(default=None, compare=False)

    def _cell(self, rank: int, micro: int, rows: int, edges: Ids | None) -> range:
        if edges is not None:
            return range(*edges[rank * self.accumulate + micro :][:2].tolist())
        return slice_evenly(slice_evenly(range(rows), rank, self.ranks), micro, self.accumulate)

    def _across_ranks(self, micro: int, rows: int, edges: Ids | None) -> Ids:
        if self.accumulate == 1:
            return np.arange(rows)
        return np.concatenate([as_ids(self._cell(rank, micro, rows, edges)) for rank in range(self.ranks)])

    def row_slice(self, micro: int, rows: int, edges: Ids | None) -> RowSlice:
        """`edges`, if given, cut the step's `rows` into ranks x accumulate unequal shares."""
        if self.addressed is not None:
            everyone = self._across_ranks(micro, rows, edges)
            return RowSlice(everyone[self.addressed(len(everyone))], len(everyone))
        own = self._cell(self.rank, micro, rows, edges)
        if not self.fields:
            return RowSlice(own, len(own))
        named = {}
        for name, nested, index, count in self.fields:
            within = as_ids(own) if nested else self._across_ranks(micro, rows, edges)
            named[name] = within[as_ids(slice_evenly(range(len(within)), index, count))]
        loaded = np.unique(np.concatenate([as_ids(own), *named.values()]))
        places = {name: np.searchsorted(loaded, kept) for name, kept in named.items()}
        return RowSlice(loaded, len(own), FieldRows(places, np.searchsorted(loaded, as_ids(own))))


def _grid(rank: Any, world_size: Any, mesh: Any) -> tuple[dict[str, int], dict[str, int]]:
    """The axes' sizes, and this process's place on them."""
    if mesh is None:
        if (rank is None) != (world_size is None):
            raise ConfigError("give both rank= and world_size=, or neither to have them detected")
        if rank is None:
            rank, world_size = detect()
            check_lightning_strategy(world_size)
        elif check_int("rank", rank, least=0) >= check_int("world_size", world_size):
            raise ConfigError(f"rank={rank} is out of range for world_size={world_size}; use 0 to {world_size - 1}")
        return {"dp": int(world_size)}, {"dp": int(rank)}
    if rank is not None or world_size is not None:
        raise ConfigError(
            "give rank= and world_size=, or mesh=, not both; a mesh takes its rank as fl.Mesh(axes, rank=)"
        )
    if isinstance(mesh, Mesh):
        if (rank := mesh._rank) is None:
            rank, world_size = detect()
            if world_size != mesh._size:
                raise ConfigError(
                    f"{mesh} has {mesh._size} ranks, but the job has {world_size}; resize it, or give it rank="
                )
        return mesh._axes, coordinates(mesh._axes, rank)
    if not hasattr(mesh, "get_coordinate"):
        raise ConfigError(f"mesh must be a fl.Mesh or a torch DeviceMesh, not a {type(mesh).__name__}")
    if not mesh.mesh_dim_names:
        raise ConfigError('the DeviceMesh has no axis names; make it with mesh_dim_names=("dp", ...)')
    if (place := mesh.get_coordinate()) is None:
        raise ConfigError("this rank is not part of the DeviceMesh; pass a mesh that holds it")
    names = mesh.mesh_dim_names
    return dict(zip(names, mesh.shape, strict=True)), dict(zip(names, place, strict=True))


def _axis_names(value: Any, axes: Mapping[str, int]) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else value
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f'split_by takes axis names, such as "dp" or ("dp", "tp"); got {value!r}')
    for name in names:
        if name not in axes:
            raise ConfigError(f"split_by names the axis {name!r}, but the mesh's axes are {list(axes)}; use those")
    if len(set(names)) < len(names):
        raise ConfigError(f"split_by names an axis twice in {value!r}; name each once")
    return tuple(names)


def find_shard_spec(rank: Any, world_size: Any, mesh: Any, split_by: Any, accumulate: int) -> ShardSpec:
    axes, place = _grid(rank, world_size, mesh)
    if split_by is not None and not isinstance(split_by, Mapping):
        return ShardSpec(*find_piece(axes, place, _axis_names(split_by, axes)), accumulate)
    data = tuple(name for name in axes if name in DATA_AXES)
    if not data and not split_by:
        raise ConfigError(
            f"the mesh's axes {list(axes)} include no data axis; name one of them {' or '.join(DATA_AXES)}, "
            "or say which split the rows with split_by= (or split_by=() to give every rank all rows)"
        )
    fields = []
    for field, value in (split_by or {}).items():
        names = _axis_names(value, axes)
        nested = names[: len(data)] == data
        fields.append((field, nested, *find_piece(axes, place, names[len(data) :] if nested else names)))
    return ShardSpec(*find_piece(axes, place, data), accumulate, tuple(fields))
