"""Reads the lanes of `from_iterable`: raw items in order, through a shuffle buffer, with a short memory."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from feedline._retry import retry
from feedline.dataset._iterable_stream import IterableStream
from feedline.dataset._iterators import read_items
from feedline.dataset._order import Pass
from feedline.dataset._origin import RecordOrigin
from feedline.dataset._tree import copy_sample
from feedline.dataset._value_digest import digest
from feedline.errors import SourceError
from feedline.plan._keys import fold, fold_each
from feedline.plan._permutation import permute
from feedline.workers._context import current

Item = tuple[int, Any, Any]  # its id, its value, and where there are shards, its origin
_DRAWS = 1024  # made at a time
_UNEVEN = 1.25  # how much longer than another a lane may be without a warning


class LaneLengths:
    """The items in a cycle of each lane that has been read through. It warns the first time that they are uneven."""

    def __init__(self) -> None:
        self._lengths: list[int] = []

    def add(self, length: int) -> None:
        lengths = self._lengths
        was_even = not lengths or max(lengths) <= _UNEVEN * min(lengths)
        lengths.append(length)
        if was_even and max(lengths) > _UNEVEN * min(lengths):
            warnings.warn(
                f"one of the stream's lanes holds {min(lengths):,} items and another {max(lengths):,}, and lanes give "
                "rows at the same rate, so the samples of the first come more often; use shards of equal size, in a "
                "multiple of the lanes, or shuffle(lanes=) with fewer lanes",
                stacklevel=1,
            )


def warn_of_uneven_deal(shards: int, lanes: int) -> None:
    """Unlike the lanes' lengths, this is known at once, and to a rank that reads a single lane."""
    even = lanes
    while -(-shards // even) > _UNEVEN * (shards // even):
        even //= 2
    if even != lanes:
        warnings.warn(
            f"the stream's {shards} shards are dealt to {lanes} lanes, which get {shards // lanes} or "
            f"{shards // lanes + 1} each and give rows at the same rate, so some samples come more often; "
            f"use {1 << shards.bit_length()} shards or another power of two, or shuffle(lanes={even})",
            stacklevel=1,
        )


def _read_shard(stream: IterableStream, shard: int | None) -> Iterator[Any]:
    """One reading of the stream or of a shard. After a transient error it starts again and skips what it has given."""
    name = "the stream" if shard is None else f"shard {shard} of the stream"
    arguments = () if shard is None or stream.shards is None else (stream.shards[shard],)
    stage = (shard or 0) + 1
    seen = given = 0

    def read() -> Iterator[Any]:
        nonlocal seen, given
        mark = current().mark
        mark(stage, seen := 0)
        for seen, value in enumerate(read_items(functools.partial(stream.make, *arguments)), 1):
            if seen == 1 and stream.first_items is not None:
                first = digest(value)
                if stream.first_items.setdefault(shard, first) != first:
                    warnings.warn(
                        "the stream began with another item when it was read again, so ranks and resumed runs may "
                        "repeat or omit samples; make it give the same items each time, and leave randomness to "
                        "shuffle() and random_map()",
                        stacklevel=1,
                    )
            if seen > given:
                yield copy_sample(value)  # the iterator may fill the same dict or array again
                given = seen
            mark(stage, seen)

    def read_again() -> Iterator[Any]:
        """A try succeeds once it reaches a new item, or the end."""
        values = read()
        return itertools.chain(list(itertools.islice(values, 1)), values)

    values = read()
    while True:
        try:
            yield from values
            break
        except Exception as first:
            try:
                values = retry(read_again, after=first)
            except Exception as error:
                raise SourceError(f"{name} failed at item {given}: {type(error).__name__}: {error}") from error
    if seen < given:
        raise SourceError(f"{name} gave {given} items and then, read again, {seen}; it must give the same each time")


def _shuffle(items: Iterator[Item], size: int, key: int) -> Iterator[Item]:
    buffer = list(itertools.islice(items, size))
    for start in itertools.count(0, _DRAWS):
        for slot in (fold_each(key, np.arange(start, start + _DRAWS)) % np.uint64(size)).tolist():
            if (item := next(items, None)) is None:
                yield from (buffer[index] for index in permute(np.arange(len(buffer)), len(buffer), key).tolist())
                return
            yield buffer[slot]
            buffer[slot] = item


def lane_items(stream: IterableStream, lane: int, at: Pass, on_cycle: Callable[[int], None]) -> Iterator[Item]:
    """A plain stream's ids are places in one reading. A sharded one's count on through the lane's cycles."""
    if stream.shards is not None:
        count = len(stream.shards)
        dealt = permute(np.arange(count), count, fold(at.stream, "deal")) if stream.shuffled else np.arange(count)
        own, ids = dealt[lane :: stream.lanes], itertools.count(lane, stream.lanes)
    for cycle in itertools.count() if stream.times is None else range(stream.times):
        key = fold(at.stream, "stream", at.number * (stream.times or 0) + cycle, lane)
        items: Iterator[Item]
        if stream.shards is None:
            items = zip(itertools.count(), _read_shard(stream, None), itertools.repeat(None))
        else:
            shards = own[permute(np.arange(len(own)), len(own), fold(key, "shards"))] if stream.shuffled else own
            items = (
                (next(ids), value, RecordOrigin(shard, row))
                for shard in shards.tolist()
                for row, value in enumerate(_read_shard(stream, shard))
            )
        if (first := next(items, None)) is None:
            empty = "the stream is" if stream.shards is None else f"the stream's shards {own.tolist()} are"
            raise SourceError(f"{empty} empty; `make` must return a fresh iterator over the same items each time")
        items = itertools.chain([first], items)
        yield from _shuffle(items, stream.buffer, key) if stream.buffer else items
        if stream.shards is not None and not cycle:
            following = next(ids)
            on_cycle(following // stream.lanes)
            ids = itertools.count(following, stream.lanes)


class Lane:
    """Random access to the items at and after a floor that only rises."""

    def __init__(self, stream: IterableStream, lane: int, at: Pass, on_cycle: Callable[[int], None]) -> None:
        """`on_cycle` is told the length of a lane of shards, once that has been read through."""
        self._items = lane_items(stream, lane, at, on_cycle)
        self._held: dict[int, Item] = {}
        self._floor = self.read = 0

    def forget_before(self, floor: int) -> None:
        for index in range(self._floor, min(floor, self.read)):
            del self._held[index]
        self._floor = max(self._floor, floor)

    def get(self, index: int) -> Item | None:
        while self.read <= index and (item := next(self._items, None)) is not None:
            if self.read >= self._floor:
                self._held[self.read] = item
            self.read += 1
        return self._held.get(index)
