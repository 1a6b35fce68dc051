"""The decoded blocks of a source that a process keeps open, within the limits of the disk cache and of memory."""

import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from feedline.storage._store import local_store, size_text

# What one source may hold in a process, beyond what the disk cache can take.
MEMORY_BYTES = 2 << 30
# A process may have only some 65,000 mappings.
_MAX_OPEN = 16_384
# To decode a block again this often in one pass, each time for a small share of its rows, is to thrash.
_MAX_DECODES = 4
_SMALL_SHARE = 1 / 16

T = TypeVar("T")


@dataclass(slots=True)
class CachedBlock(Generic[T]):
    value: T
    rows: int
    cache_bytes: int = 0
    memory_bytes: int = 0
    served: int = 0


class BlockCache(Generic[T]):
    """Blocks by number and by `variant`, such as their columns. The least recently used are closed first."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._blocks: OrderedDict[tuple[int, Hashable], CachedBlock[T]] = OrderedDict()
        self._counts: Counter[Hashable] = Counter()  # of each variant's open blocks
        self._joined: dict[Hashable, T] = {}
        self._claims: dict[Hashable, threading.Lock] = {}
        self._cache_bytes = self._memory_bytes = 0
        # For each block closed after little use: the pass, and the rows for which it was then decoded again.
        self._wasted: dict[Hashable, tuple[int, set[int]]] = {}
        self._pid = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockCache, ()

    def take(self, rows: Mapping[int, int], variant: Hashable) -> dict[int, T]:
        """Those of the blocks that are open. `rows` says how many each will now serve."""
        if self._pid != os.getpid():  # a thread that the fork left behind may hold a lock
            self._reset()
        found = {}
        with self._lock:
            for number, count in rows.items():
                if (block := self._blocks.get(key := (number, variant))) is not None:
                    self._blocks.move_to_end(key)
                    block.served += count
                    found[number] = block.value
        return found

    def join_all(self, count: int, variant: Hashable, join: Callable[[list[T]], T]) -> T | None:
        """While all `count` blocks are open, what `join` makes of them. It spares a batch a look-up for each block."""
        if self._pid != os.getpid():
            self._reset()
        if (found := self._joined.get(variant)) is not None or self._counts[variant] < count:
            return found
        with self._lock:
            if self._counts[variant] == count and variant not in self._joined:
                numbers = sorted(number for number, other in self._blocks if other == variant)
                self._joined[variant] = join([self._blocks[number, variant].value for number in numbers])
            return self._joined.get(variant)

    def has(self, number: int, variant: Hashable) -> bool:
        return (number, variant) in self._blocks

    def open(self, number: int, variant: Hashable, rows: int, make: Callable[[], CachedBlock[T]]) -> T:
        """Calls `make` in one thread only. A thread opens one block at a time, so threads cannot deadlock."""
        key = number, variant
        with self._claims.setdefault(key, threading.Lock()):
            if found := self.take({number: rows}, variant):
                return found[number]
            block = make()
            block.served = rows
            self._add(key, block)
            return block.value

    def _add(self, key: tuple[int, Hashable], block: CachedBlock[T]) -> None:
        cache_limit = local_store().limit
        with self._lock:
            self._claims.pop(key, None)
            if self._blocks.setdefault(key, block) is not block:
                return
            self._counts[key[1]] += 1
            self._cache_bytes += block.cache_bytes
            self._memory_bytes += block.memory_bytes
            # A mapping outlives its entry's eviction, so what the cache cannot keep counts as memory.
            while len(self._blocks) > _MAX_OPEN or (
                len(self._blocks) > 1 and self._memory_bytes + max(self._cache_bytes - cache_limit, 0) > MEMORY_BYTES
            ):
                self._close_oldest()

    def _close_oldest(self) -> None:
        key, block = self._blocks.popitem(last=False)
        self._counts[key[1]] -= 1
        self._joined.pop(key[1], None)
        self._cache_bytes -= block.cache_bytes
        self._memory_bytes -= block.memory_bytes
        if block.served < block.rows * _SMALL_SHARE:
            self._wasted.setdefault(key, (-1, set()))
        else:
            self._wasted.pop(key, None)

    def is_thrashing(self, number: int, variant: Hashable, pass_number: int, row: int) -> bool:
        """Notes that a block is decoded for `row`. A repeated pass over a few rows asks for the same one each time."""
        key = number, variant
        with self._lock:
            if key not in self._wasted:
                return False
            if self._wasted[key][0] != pass_number:
                self._wasted[key] = pass_number, set()
            self._wasted[key][1].add(row)
            return len(self._wasted[key][1]) >= _MAX_DECODES


def thrashing_message(file: object, size: int) -> str:
    return (
        f"the cache is too small for this order: {file} is decoded again and again for a few rows each time. "
        f"The data takes about {size_text(size)} and the cache's limit is {size_text(local_store().limit)}; "
        "raise FEEDLINE_CACHE_SIZE, or keep reads together with `shuffle(lanes=8, window=1)`"
    )
