"""Paddle's ways to collate samples and to cut fields among ranks. This runs on workers, and never imports Paddle."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.collation._default import stack
from feedline.errors import ConfigError


def _plain(node: Any, sequence: type) -> Any:
    """`node` with NumPy arrays for Paddle's tensors, and a `sequence` for each list and tuple."""
    if isinstance(node, list | tuple):
        return sequence(_plain(child, sequence) for child in node)
    if isinstance(node, Mapping):
        return {name: _plain(child, sequence) for name, child in node.items()}
    is_tensor = isinstance(node, getattr(sys.modules.get("paddle"), "Tensor", ()))
    return node.numpy() if is_tensor else node


def _keys_of(item: Mapping[Any, Any], names: tuple[str, ...]) -> list[Any]:
    return list(names if names and all(name in item for name in names) else item)


def fields_of(item: Any, names: tuple[str, ...]) -> Sequence[Any]:
    """The fields of a sample or batch. A dict's come in the order of `names` if it has them all, else in its own."""
    if isinstance(item, Mapping):
        return [item[name] for name in _keys_of(item, names)]
    return item if isinstance(item, list | tuple) else [item]


def _stack(samples: Sequence[Any]) -> Any:
    # To Paddle a list in a sample holds fields, as a tuple does to us.
    if not isinstance(samples[0], np.ndarray | np.generic | int | float):
        samples = [_plain(sample, tuple) for sample in samples]
    return _plain(stack(list(samples)), list)


@dataclasses.dataclass(frozen=True)
class Collation:
    """One batch from its samples. Unless `batched`, the only sample is a ready batch."""

    fn: Callable[[Any], Any] | None
    batched: bool

    def __call__(self, samples: Sequence[Any]) -> Any:
        if self.fn is not None:
            return _plain(self.fn(list(samples) if self.batched else samples[0]), list)
        return _stack(samples) if self.batched else _plain(samples[0], list)


@dataclasses.dataclass(frozen=True)
class FieldSplit:
    """For each field, the number of equal pieces and the one to keep. With no entries, every field is kept whole."""

    worlds: tuple[int, ...] = ()
    ranks: tuple[int, ...] = ()

    def kept(self, field: int, rows: int) -> slice:
        if not self.worlds:
            return slice(0, rows)
        size, extra = divmod(rows, self.worlds[field])
        if extra:
            raise ConfigError(
                f"field {field} has {rows} rows, which do not divide into data_parallel_world_size[{field}]="
                f"{self.worlds[field]} equal pieces; use a batch size that does, and drop_last=True"
            )
        return slice(self.ranks[field] * size, (self.ranks[field] + 1) * size)

    def needs(self, row: int, rows: int) -> bool:
        return any(row * world // rows == rank for world, rank in zip(self.worlds, self.ranks, strict=True))


@dataclasses.dataclass(frozen=True)
class NeededRows:
    """A dataset in which the rows that no field keeps are `None`, and are never read."""

    dataset: Any
    size: int
    batch_size: int
    cuts: FieldSplit

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        row = index % self.batch_size
        return self.dataset[index] if self.cuts.needs(row, min(self.batch_size, self.size - index + row)) else None


@dataclasses.dataclass(frozen=True)
class FieldCollation:
    """This rank's piece of each field of a global batch, as a list."""

    whole: Collation
    cuts: FieldSplit
    names: tuple[str, ...]
    first_keys: list[Any] = dataclasses.field(default_factory=list)

    def __call__(self, samples: Sequence[Any]) -> list[Any]:
        if self.whole.fn is not None or not self.whole.batched:
            arrays = [np.asarray(field) for field in self._fields(self.whole(samples))]
            return [self._cut(index, array) for index, array in enumerate(arrays)]
        rows = [None if sample is None else self._fields(sample) for sample in samples]
        counts = {len(row) for row in rows if row is not None}
        if len(counts) > 1:
            raise ConfigError(f"the samples of one batch have {sorted(counts)} fields; give them equally many")
        pieces = (rows[self.cuts.kept(index, len(rows))] for index in range(max(counts, default=1)))
        return [_stack([_field(row, index) for row in piece]) for index, piece in enumerate(pieces)]

    def _cut(self, index: int, array: Any) -> Any:
        if not self.cuts.worlds or self.cuts.worlds[index] == 1:
            return array
        return array[self.cuts.kept(index, len(np.atleast_1d(array)))].copy()

    def _fields(self, item: Any) -> Sequence[Any]:
        if isinstance(item, Mapping):
            keys = _keys_of(item, self.names)
            if not self.first_keys:
                self.first_keys.extend(keys)
            if keys != self.first_keys:
                raise ConfigError(
                    f"one sample's fields are {self.first_keys} and another's are {keys}, which would be mixed up; "
                    "give every sample the same keys in one order, or name them in feed_list"
                )
        fields = fields_of(item, self.names)
        if self.cuts.worlds and len(fields) != len(self.cuts.worlds):
            raise ConfigError(
                f"the data has {len(fields)} fields and data_parallel_world_size has {len(self.cuts.worlds)} entries; "
                "give one entry for each field"
            )
        return fields


def _field(row: Sequence[Any] | None, index: int) -> Any:
    if row is None:
        raise ValueError("a sample is None")
    # A list of numbers is one field, with the rows on its first axis like any other.
    return np.asarray(row[index]) if isinstance(row[index], list | tuple) else row[index]
