"""The order of `from_iterable`: fixed shards for each lane, and a shuffle buffer."""

import dataclasses
import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from feedline._checks import check_int, check_optional_int
from feedline.dataset._content import digest
from feedline.dataset._iterators import read_items
from feedline.dataset._location import Location, make_location
from feedline.dataset._order import Order, Pass
from feedline.dataset._origin import RecordOrigin
from feedline.dataset._records import Bundle, RecordTable, records_of_items
from feedline.dataset._shuffle import check_lanes
from feedline.dataset._stream import Stream
from feedline.dataset._tree import copy_sample
from feedline.errors import ConfigError, StateError
from feedline.plan._lanes import floor_power_of_two

_DEFAULT_BUFFER = 1024
_MOST_DEFAULT_LANES = 64
_PEEKED_ITEMS = 10_000


@dataclasses.dataclass(frozen=True)
class IterableStream(Stream):
    make: Callable[..., Iterable[Any]]
    shards: tuple[Any, ...] | None
    buffer: int = 0  # items in each lane's shuffle buffer
    # A digest of the first item of each shard read so far; `None` if readings may differ.
    first_items: dict[int | None, int] | None = dataclasses.field(default_factory=dict, compare=False)

    @staticmethod
    def of(make: Callable[..., Iterable[Any]], shards: tuple[Any, ...] | None) -> "IterableStream":
        if shards is None:
            return IterableStream(make, None, times=1)
        return IterableStream(make, shards, lanes=min(_MOST_DEFAULT_LANES, floor_power_of_two(len(shards))))

    @property
    def has_shards(self) -> bool:
        return self.shards is not None

    @property
    def is_counted(self) -> bool:
        return self.gathering is not None

    def shuffle(self, lanes: int | None, window: int | None) -> Stream:
        lanes = check_lanes(lanes)
        if self.shards is None and (lanes or 0) > 1:
            raise ConfigError(f"lanes={lanes} needs shards: use fl.from_iterable(make, shards=[...])")
        if self.shards is None and self.times != 1:
            raise ConfigError("shuffle a stream before repeating it: stream.shuffle().repeat()")
        if self.shards is not None and (lanes or 0) > len(self.shards):
            raise ConfigError(f"lanes={lanes} exceeds the {len(self.shards)} shards; use at most {self.lanes}")
        lanes = self.lanes if lanes is None or self.shards is None else max(lanes, 1)
        buffer = check_optional_int("window", window) or _DEFAULT_BUFFER
        return dataclasses.replace(self, lanes=lanes, buffer=buffer, shuffled=True)

    def repeat(self, times: Any) -> Stream:
        if self.times is None:
            return super().repeat(times)
        if times is None:
            return dataclasses.replace(self, times=None)
        return dataclasses.replace(self, times=self.times * check_int("a stream's times", times))

    def peek(self) -> Iterator[RecordTable]:
        """A filter may leave out whole shards, so only the last is read to its end."""
        for shard, entry in enumerate(shards := self.shards or ()):
            rows = range(_PEEKED_ITEMS) if shard + 1 < len(shards) else itertools.count()
            for row, value in zip(rows, read_items(functools.partial(self.make, entry)), strict=False):
                yield records_of_items([copy_sample(value)], [RecordOrigin(shard, row)])

    def bundle(self, records: RecordTable) -> Bundle:
        return functools.partial(list, records.pop_values())

    def locate(self, place: RecordOrigin, tokens: range | None) -> Location:
        from feedline.storage._urls import redact

        assert self.shards is not None
        entry = self.shards[place.shard]
        file = redact(os.fsdecode(entry)) if isinstance(entry, str | os.PathLike) else entry
        return make_location(file, place.row, tokens)

    @functools.cached_property
    def _files(self) -> list[str | None] | None:
        """Where the shards are paths: digests of their names and, if all are local, of their sizes."""
        from feedline.storage._urls import redact

        if self.shards is None or not all(isinstance(entry, str | os.PathLike) for entry in self.shards):
            return None
        paths = [os.fsdecode(entry) for entry in self.shards]
        names = digest([os.path.basename(redact(path)) for path in paths])
        return [names, digest(list(map(os.path.getsize, paths))) if all(map(os.path.isfile, paths)) else None]

    def file_identity(self) -> object:
        return self._files and self._files[0]

    def save(self, position: int, at: Pass, fingerprint: str) -> list[Any]:
        saved = super().save(position, at, fingerprint)
        return saved if self._files is None else [*saved, ["files", *self._files]]

    def restore(self, saved: list[Any], position: int, fingerprint: str, name: str) -> Order:
        super().restore(saved, position, fingerprint, name)
        if position and len(saved) > 2 and self._files is not None:
            for what, then, now in zip(("names or order", "sizes"), saved[2][1:], self._files, strict=True):
                if then and now and then != now:
                    if self.is_counted:  # its bookmarks would be wrong too
                        raise StateError(
                            f"the {what} of the shards of {name} have changed since the state was saved; "
                            "restore the shards, or start without the state"
                        )
                    warnings.warn(
                        f"the {what} of the stream's shards have changed since the state was saved, so the resumed "
                        "run may repeat or omit samples; restore the shards, or start without the state",
                        stacklevel=1,
                    )
                    break
        return self

    def recipe(self) -> str:
        recipe = "stream" if self.shards is None else f"stream({len(self.shards)} shards, lanes={self.lanes})"
        recipe += f".shuffle(window={self.buffer})" if self.buffer else ""
        return recipe + self.operations + ("" if self.times == 1 else f".repeat({self.times or 'endlessly'})")
