"""One yield as several tasks: slices, which load some rows each, and a join, which collates them all.

    Slice(rows 0-7)  --.
    Slice(rows 8-15) --+--> Join: collate, map_batch --> LoadResult
    ...              --'

On one machine, slices let many workers share a few batches, and write their large fields straight into the batch. On a
cluster they keep each lane's reads on one machine: a yield's rows are sorted by lane, so equal slices of it hold the
same lanes step after step, as the ranks' shares do.
"""

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline.collation._join import SliceJoiner, chain_rows, is_padded_by_slice, outline
from feedline.dataset._joined import Concatenated
from feedline.dataset._map import MapMany
from feedline.dataset._protocols import declares
from feedline.dataset._read import Read, ReadItems
from feedline.loader._active_workers import WaitTimer
from feedline.loader._footprint import LARGE_ARRAY
from feedline.loader._job import LoadAttempt, LoadJob
from feedline.loader._room import find_span, leave_room, move_to_room
from feedline.loader._task import BatchSpec, LoadResult, LoadTask, Replacement
from feedline.report._trace import Trace
from feedline.workers._buffers import Buffer, aligned
from feedline.workers._context import current
from feedline.workers._pool import Job

NO_ROOM = np.empty(0, np.uint8)


class BlockKey(NamedTuple):
    """Names a large field by how a slice asks for its memory: as the n-th large array, with such rows."""

    shape: tuple[int, ...]
    dtype: "np.dtype[Any]"
    ordinal: int


class Slice(NamedTuple):
    task: LoadTask  # of these rows alone
    start: int
    total: int  # the yield's rows
    # The rest is for a pool that lends memory.
    keep: int | None = None  # see `Context.borrow`
    blocks: dict[BlockKey, NDArray[Any]] | None = None  # large fields, with the rows of all slices
    lasting: frozenset[int] = frozenset()  # the ordinals of the large arrays that are not just a stage's input
    room: NDArray[np.uint8] = NO_ROOM  # for all else that this slice gives
    most_copied: int = 0  # bytes; a slice whose samples need more is of no use


class SliceResult(NamedTuple):
    samples: Any  # packed, if there was room
    keys: frozenset[BlockKey]  # of the blocks that it could fill
    copied: int  # bytes, or those that it would have had to copy
    nbytes: int  # those, and what it made in place
    replaced: list[Replacement]
    trace: Trace
    notes: dict[str, str]


class Join(NamedTuple):
    """A worker empties the lists, so that the memory can take the result. With no `samples`, it loads them itself."""

    task: LoadTask
    samples: list[Any]  # of each slice
    earlier: LoadResult | None = None  # the slices' replacements, traces and notes
    keep: int | None = None
    blocks: list[NDArray[Any]] | None = None
    rooms: list[NDArray[Any]] | None = None  # one array, which holds those of all slices
    spares: list[NDArray[Any]] | None = None
    has_items: bool = True  # whether a stream's task is complete, and so can be loaded again


class SlicesDiffer(Exception):
    """What the user's code makes of a row depends on the other rows in its call."""


def cut(task: LoadTask, ways: int, least_rows: int = 1) -> list[Slice] | None:
    """Up to `ways` slices, or `None` if there would be only one."""
    count = len(task.rows.ids)
    ways = min(ways, count // least_rows)
    # Under `split_by` each field has rows of its own.
    if ways < 2 or len(task.parts) > 1 or task.parts[0].fields is not None:
        return None
    edges = [count * way // ways for way in range(ways + 1)]
    return [
        Slice(LoadTask(task.rows.cut(start, stop), [BatchSpec(0, stop - start, False, None)]), start, count)
        for start, stop in itertools.pairwise(edges)
    ]


def gather(task: LoadTask, results: Sequence[SliceResult]) -> Join:
    replaced, notes, start = [], dict[str, str](), 0
    for result in results:
        replaced += [one._replace(row=start + one.row) for one in result.replaced]
        notes, start = result.notes | notes, start + result.trace.rows
    earlier = LoadResult([], replaced, [result.trace for result in results], notes)
    return Join(task, [result.samples for result in results], earlier)


def _calls_user_on_many(node: object) -> bool:
    if isinstance(node, MapMany):
        return not declares(node.fn, "_pure_")
    return isinstance(node, Read) and not type(node.source).__module__.startswith("feedline.")


def _calls_getitems(node: object) -> bool:
    return isinstance(node, ReadItems) and callable(getattr(node.source, "__getitems__", None))


class SliceJob:
    """Runs slices and joins of `job`'s tasks, and leaves all other work to `rest`.

    With `lanes`, it tells a cluster how to divide a task.
    """

    def __init__(self, job: LoadJob, rest: Job, *, lanes: bool = False) -> None:
        self._job, self._rest, self._lanes = job, rest, lanes
        nodes = list(job.content.walk())
        self.calls_user_on_many = any(map(_calls_user_on_many, nodes))
        # Unlike a source or transform, torch's `__getitems__` is promised a whole batch, and may pad to its longest.
        self.needs_whole = not job.seeded and any(map(_calls_getitems, nodes))
        self._one_outline = self.calls_user_on_many and not any(isinstance(node, Concatenated) for node in nodes)

    def __call__(self, task: Any) -> Any:
        if not isinstance(task, (Slice, Join)):
            return self._rest(task)
        timer = WaitTimer()
        result = self._slice(task) if isinstance(task, Slice) else self._join(task)
        if result is not None:
            timer.record(result.trace if isinstance(result, SliceResult) else result.traces[-1])
        return result

    def blame(self, task: Any, stage: int, sample: int) -> str:
        return self._rest.blame(task.task if isinstance(task, Slice | Join) else task, stage, sample)

    def split(self, task: LoadTask, ways: int) -> list[Slice] | None:
        return cut(task, ways) if self._lanes and not self.needs_whole else None

    def join(self, task: LoadTask, results: list[SliceResult]) -> Join:
        return gather(task, results)

    def _slice(self, work: Slice) -> SliceResult:
        context = current()
        if work.keep is not None:
            context.borrow(work.keep, alone=False)

        def load(attempt: LoadAttempt) -> tuple[Any, frozenset[BlockKey], int, int]:
            context.allocator = allocator = _BlockAllocator(work)
            try:
                samples = attempt.fetch(stack_early=self._job.collate is None)
            finally:
                context.allocator = None
            keys, copied = allocator.find_in_use(), 0
            places = allocator.homes, allocator.room, work.most_copied
            if work.keep is not None and context.has_own_process:
                samples, copied = context.pack(samples, *places)
            elif work.keep is not None:
                samples, copied = move_to_room(samples, *places, copies_all=self.calls_user_on_many)
            return samples, keys, copied, copied + sum(home.nbytes for home in allocator.homes)

        found, (_, replaced, [trace], notes, _) = self._job.run(work.task, load)
        trace.yields = 0
        return SliceResult(*found, replaced, trace, notes)

    def _join(self, work: Join) -> LoadResult | None:
        """`None` if the task must be loaded again, and lacks the items for that."""
        context, earlier = current(), work.earlier or LoadResult([], [], [], {})
        blocks, reused = work.blocks or [], 0
        if work.keep is not None:
            context.borrow(work.keep, alone=True)
        room = find_span(work.rooms.pop()) if work.rooms else range(0)
        if work.spares:
            work.spares.clear()

        def load(attempt: LoadAttempt) -> bool:
            """`collate` and `map_batch` may change the samples, so only the first try can use them."""
            nonlocal reused
            slices, joiner = [] if context.careful else work.samples[:], SliceJoiner(blocks)
            work.samples.clear()
            blocks.clear()
            if slices:
                attempt.replaced += earlier.replaced
                slices = slices if work.keep is None else list(map(context.unpack, slices))
                attempt.finish(
                    self._samples(slices, joiner, has_replaced=bool(earlier.replaced)), joiner, is_apart=True
                )
                attempt.batches[0] = leave_room(attempt.batches[0], room, len(work.task.rows.ids))
                reused = joiner.count_reused(attempt.batches[0])
            elif work.has_items:
                attempt.load()
            return bool(slices)

        was_joined, result = self._job.run(work.task, load)
        if not was_joined:
            return result if work.has_items else None
        result.traces[0].rows = 0
        if footprint := result.footprint:
            result = result._replace(footprint=footprint._replace(inputs=max(0, footprint.inputs - reused)))
        return result._replace(traces=earlier.traces + result.traces, notes=earlier.notes | result.notes)

    def _samples(self, slices: list[Any], joiner: SliceJoiner, *, has_replaced: bool) -> Any:
        first = outline(slices[0])
        is_alike = all(outline(rows) == first for rows in slices)
        is_checked = self._one_outline and not has_replaced and not self._lanes
        if is_checked and (not is_alike or (first is None and is_padded_by_slice(slices))):
            raise SlicesDiffer("a source or transform gives other shapes or types for other rows")
        return joiner.join(slices) if is_alike and self._job.collate is None else chain_rows(slices)


class _BlockAllocator:
    """Gives a slice its rows of the batch's blocks, and finds out which blocks the next batch should have.

    A large field that has no block is made in the room. A wrong guess costs only a copy, since the join looks at where
    the rows really lie.
    """

    def __init__(self, work: Slice) -> None:
        self._context, self._total, self._lasting = current(), work.total, work.lasting
        self._rows = range(work.start, work.start + len(work.task.rows.ids))
        self._blocks, self.room = work.blocks or {}, work.room
        if self._context.careful:  # a thread that was given up on may yet write to that memory
            self._blocks, self.room = {}, NO_ROOM
        self._given: dict[BlockKey, weakref.ref[NDArray[np.uint8]]] = {}
        self.homes: list[NDArray[Any]] = []

    def __call__(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        key = BlockKey(tuple(shape[1:]), dtype := np.dtype(dtype), len(self._given))
        size = math.prod(shape) * dtype.itemsize
        if shape[:1] != (len(self._rows),) or size * self._total < LARGE_ARRAY * shape[0] or dtype.hasobject:
            return self._context.allocate(shape, dtype)
        if key in self._blocks:
            rows = self._settle(self._blocks[key][self._rows.start : self._rows.stop])
        elif key.ordinal in self._lasting and size <= len(self.room):
            rows, self.room = self._settle(self.room[:size]), self.room[aligned(size) :]
        else:
            rows = self._context.allocate(shape, dtype)
        memory = Buffer(rows, rows.ctypes.data, rows.nbytes).lend()
        self._given[key] = weakref.ref(memory)
        return np.ndarray(shape, dtype, memory)

    def _settle(self, rows: NDArray[Any]) -> NDArray[Any]:
        self.homes.append(rows)
        self._context.prepare(rows)
        return rows

    def find_in_use(self) -> frozenset[BlockKey]:
        """Leaves out what only served a stage on the way."""
        return frozenset(key for key, memory in self._given.items() if memory() is not None)
