"""A loader's running workers, and the thread that moves batches to a device."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from feedline.collation._pad import PadCollate
from feedline.dataset._content import Content
from feedline.delivery._base import Delivery
from feedline.delivery._copy_thread import use_one_torch_thread
from feedline.delivery._open import make_delivery
from feedline.loader._budget import MemoryBudget
from feedline.loader._divider import Divider
from feedline.loader._job import LoadJob
from feedline.loader._options import LoaderOptions
from feedline.loader._planner import BatchSlot
from feedline.loader._row_checks import require_recorded_lengths, require_usual_fields
from feedline.loader._slices import SliceJob
from feedline.loader._surveyor import Surveyor
from feedline.loader._task import LoadResult, LoadTask
from feedline.report._verdict import Limits
from feedline.topology._machine import on_one_machine
from feedline.workers._generators import capture_globals, drew_since
from feedline.workers._open import open_pool
from feedline.workers._pool import Job, LendingPool

if TYPE_CHECKING:
    from feedline.loader._stream_work import StreamServices


class _MoveJob:
    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery

    def start(self, worker: int) -> None:
        use_one_torch_thread()

    def __call__(self, task: tuple[LoadResult, list[BatchSlot]]) -> LoadResult:
        result, slots = task
        pairs = zip(result.batches, slots, strict=True)
        return result._replace(batches=[self._delivery.stage(batch, slot.row_slice.total) for batch, slot in pairs])

    def blame(self, task: Any, stage: int, sample: int) -> str:
        return "moving a batch to the device"


def _checked_content(options: LoaderOptions) -> Content:
    content = options.dataset._content
    if options.on_error == "replace" and isinstance(options.collate, PadCollate | None):
        content = require_usual_fields(content)
    return content if options.global_batch_tokens is None else require_recorded_lengths(content)


class Executor:
    """Runs the tasks that a prefetcher submits. It lasts across epochs and jumps, until the loader is closed."""

    def __init__(self, options: LoaderOptions, *, lanes: bool) -> None:
        self.pid = os.getpid()
        self.topics_shown: set[str] = set()
        self.backend, self.timeout = options.chosen_backend, options.timeout
        self.workers = options.worker_count()
        spare = 2 * self.workers if self.backend == "ray" else max(2, self.workers // 2)
        self._prefetch = self.workers + spare if options.prefetch is None else options.prefetch
        if self.backend == "inline":
            self._prefetch = 0
        self._content = options.dataset._content
        streams = options.dataset._order.streams
        self.reads_ahead = self.backend != "ray" and self._content.is_remote()
        self.may_group = options.prefetch is None and not options.needs_seeds and not self._content.is_remote()
        self.delivery = make_delivery(options.output, options.device, by_field=isinstance(options.split_by, Mapping))
        self.needs_info = options.with_info or options.map_batch is not None
        self.moves = self.delivery.moves
        user_code = options.needs_seeds or self._content.user_stages or options.map_batch is not None
        self.watches_draws = self.backend == "thread" and options.seed_globals is None and bool(user_code)
        job = LoadJob(
            _checked_content(options),
            options.collate,
            options.map_batch,
            seeded=options.seeded,
            inline=self.backend == "inline",
            replace=options.on_error == "replace",
            revisits=self.backend != "ray" and on_one_machine(),
            form=self._content.form(),
            surveyor=Surveyor(None if streams else self._content, seeded=options.seeded),
        )
        rest: Job = job
        if streams:
            from feedline.loader._stream_work import StreamJob

            rest = StreamJob(job)
        routed = SliceJob(job, rest, lanes=self.backend == "ray" and lanes and not streams)
        self._tolerance = options.max_errors if options.on_error == "replace" else None
        self._pool = open_pool(
            self.backend, routed, workers=self.workers, timeout=self.timeout, init=options.worker_init
        )
        self._batch_pool = self._pool
        if (backend := options.batch_backend()) != self.backend:
            job = dataclasses.replace(job, seeded=False, inline=False)
            routed = SliceJob(job, job)
            self._batch_pool = open_pool(backend, routed, workers=self.workers, timeout=self.timeout)
        self._divider = None
        if isinstance(self._batch_pool, LendingPool):
            # The user's own code on many rows may see slices, and its samples may refer to much that is never copied.
            is_plain = isinstance(options.collate, PadCollate | None) and not routed.calls_user_on_many
            given = options.prefetch is not None
            budget = MemoryBudget(self.workers, self._prefetch, given=given, shares_first=is_plain)
            self._divider = Divider(self._batch_pool, job, routed, budget, on_threads=backend == "thread")
        mover = _MoveJob(self.delivery)
        self._mover = open_pool("thread", mover, workers=1, timeout=None, init=mover.start) if self.moves else None

    @property
    def prefetch(self) -> int:
        """The tasks to keep in flight now."""
        return self._prefetch if self._divider is None else self._divider.budget.tasks

    @property
    def limits(self) -> Limits:
        if self._divider is None or not (budget := self._divider.budget).large:
            return Limits()
        return Limits(budget.fitting if budget.limits else None, budget.active.count)

    def limit_yields(self, yields: int) -> int:
        """How many of them one task may hold."""
        return yields if self._divider is None else min(yields, self._divider.budget.most_yields)

    def learn(self, task: LoadTask, result: LoadResult) -> None:
        if self._divider is not None:
            self._divider.learn(task, result)

    @contextlib.contextmanager
    def watch_draws(self) -> Iterator[None]:
        """Surrounds the trainer's wait for a batch, in which only the workers can draw from the global generators."""
        before, self.watches_draws = capture_globals(), False
        yield
        if drew_since(before):
            warnings.warn(
                "code on the worker threads draws from the global random generators, which threads share, so "
                'batches will differ between runs and after a resume; use backend="process", draw from the rng '
                "that random_map passes, or accept it with seed_globals=False",
                stacklevel=1,
            )

    def load(self, task: LoadTask) -> "Future[Any]":
        return self._batch_pool.submit(task) if self._divider is None else self._divider.load(task)

    def serve_lanes(self) -> "StreamServices":
        from feedline.loader._stream_work import StreamServices

        return StreamServices(self._pool, self.workers, self.timeout, self._tolerance)

    def read_ahead(self, task: LoadTask) -> None:
        self._content.read_ahead(task.rows.ids)

    def move(self, result: LoadResult, slots: list[BatchSlot]) -> "Future[Any]":
        assert self._mover is not None
        return self._mover.submit((result, slots))

    def close(self) -> None:
        self._pool.close()
        self._batch_pool.close()
        if self._mover is not None:
            self._mover.close()
        self.delivery.close()
