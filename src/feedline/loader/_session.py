"""Where a loader stands, and the one owner of its epoch logic."""

import copy
import os
import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from time import perf_counter
from typing import Any

from feedline.dataset._protocols import declares
from feedline.errors import NotReady, SampleError
from feedline.loader._executor import Executor
from feedline.loader._info import BatchInfo, make_info
from feedline.loader._options import LoaderOptions
from feedline.loader._planner import BatchSlot
from feedline.loader._posting import Poster, collect_posts
from feedline.loader._prefetcher import Prefetcher, ReadyBatch
from feedline.loader._surprises import warn_of_surprises
from feedline.report._recorder import Recorder
from feedline.schedule import _state
from feedline.schedule._base import START, Cursor, Schedule
from feedline.topology._accelerate import warn_if_sharded_again
from feedline.topology._shard import ShardSpec
from feedline.topology._store import find_store
from feedline.workers.serialization._variables import SentValues

_ERRORS_KEPT = 1000


class LoaderSession:
    """Holds a loader's position, which moves only when the caller receives a batch. All else can be made again from it.

    Schedule --steps--> Planner --tasks--> Prefetcher --> Executor --> workers
                                               |
    caller <--batch-- LoaderSession.take <-----+  results, in the order planned

    A jump or an error drops the prefetcher, and the next request starts a new one at the cursor. The executor stays.
    """

    schedule: Schedule

    def __init__(self, options: LoaderOptions) -> None:
        self.options = options
        self.shard_spec: ShardSpec | None = None
        self.cursor, self.micro = START, 0  # the next yield
        self.errors: list[SampleError] = []
        self.recorder = Recorder()
        self.loop = 0  # counts the loops begun, of which only the last may go on
        self.epochs_ended = 0
        self.executor: Executor | None = None
        self._prefetcher: Prefetcher | None = None
        self._poster: Poster | None = None
        self._sent: SentValues | None = None  # while worker processes hold copies that are not known to be stale
        self._rewind_to, self._yields_since = self.cursor, 0
        self._failures = 0  # in this epoch
        self._warned = False
        self._loaded: tuple[Schedule, Any] | None = None  # the last state loaded, and the schedule that it gave
        # All answers to `len`, since Lightning asks in every epoch and yet stops each at the first answer.
        self._told_steps: set[int | None] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("executor", "_prefetcher", "_poster", "_sent")) | {"recorder": Recorder()}

    def settle(self) -> ShardSpec:
        """Detects the topology anew, since a launcher may start after the loader was first asked something."""
        if self.executor is not None and self.executor.pid != os.getpid():
            self.executor = self._prefetcher = None  # they belong to the process that this one was forked from
        shard_spec = self.options.shard_spec()
        if shard_spec != self.shard_spec:
            schedule = self.options.schedule(shard_spec)
            if self.shard_spec is not None:
                # A state that was loaded before the launcher started has not been through that batch size.
                loaded = self._loaded
                unmoved = loaded is not None and loaded[0] is self.schedule and self.cursor == self.schedule.anchor
                schedule = self._restore(schedule, loaded[1] if loaded and unmoved else self.state())
            self.shard_spec, self._warned = shard_spec, False
            self._go_to(schedule, schedule.anchor)
        return shard_spec

    def warn(self) -> None:
        shard_spec = self.settle()
        if not self._warned:
            self._warned = True
            pairs_rows = declares(self.options.map_batch, "_paired_fields_")
            warn_of_surprises(self.schedule, shard_spec, self.options.collate, pairs_rows=pairs_rows)

    def length(self) -> int | None:
        self._told_steps.add(steps := self.schedule.length(self.cursor.epoch))
        return steps

    def state(self, after: Cursor | None = None) -> dict[str, Any]:
        if self.shard_spec is None:
            self.settle()
        shared = self.shard_spec is not None and self.shard_spec.ranks > 1
        return _state.save(self.schedule, after or self.cursor, collect_posts if shared else None)

    def load(self, state: Any) -> None:
        schedule = self._restore(self.options.schedule(self.settle()), state)
        self._go_to(schedule, schedule.anchor)

    def _restore(self, schedule: Schedule, state: Any) -> Schedule:
        schedule = _state.restore(schedule, state)
        self._loaded = schedule, copy.deepcopy(dict(state) if isinstance(state, Mapping) else state)
        return schedule

    def set_epoch(self, epoch: int) -> None:
        self.settle()
        if epoch == self.cursor.epoch:
            return
        if not self.schedule.endless or (self.schedule.steps_per_epoch and not epoch):
            if epoch - 1 == self.cursor.epoch and self.cursor.step and self.cursor.step in self._told_steps:
                warnings.warn(
                    f"epoch {epoch - 1} stopped after the {self.cursor.step} steps that len(loader) gave for another "
                    "epoch, so its last samples are left out; epochs differ in length under a token budget, and after "
                    "a resume with steps of another size: use each epoch's own length, or give steps_per_epoch=",
                    stacklevel=3,
                )
            self._go_to(self.schedule.starting_epoch(epoch), Cursor(epoch, 0, 0))
        elif self.schedule.steps_per_epoch:
            self._go_to(self.schedule, self.schedule.locate(epoch, 0))

    def announce_epoch(self, epoch: int) -> None:
        """`set_epoch` for trainers. Resumed at an epoch's end, Lightning runs a phantom epoch of at most one step.

        Where epochs are only labels, the next one then starts right here, so that no rows are lost.
        """
        self.settle()
        cursor, loaded = self.cursor, self.schedule.anchor
        just_resumed = loaded.has_moved and loaded[:2] == (cursor.epoch, 0) and cursor.step <= 1
        if self.schedule.steps_per_epoch and just_resumed and epoch == cursor.epoch + 1:
            self._go_to(self.schedule.with_anchor(cursor := cursor._replace(epoch=epoch, step=0)), cursor)
        else:
            self.set_epoch(epoch)

    def skip(self, steps: int) -> None:
        self.settle()
        if steps and not self.schedule.is_empty():
            cursor = self.schedule.advance(self.cursor, steps)
            self.epochs_ended += cursor.epoch != self.cursor.epoch
            self._go_to(self.schedule, cursor)

    def _go_to(self, schedule: Schedule, cursor: Cursor) -> None:
        self._drop_prefetcher()
        self.schedule, self.cursor, self.micro = schedule, cursor, 0
        self._rewind_to, self._yields_since, self._failures = cursor, 0, 0

    def _warn_if_wrapped(self) -> None:
        assert self.shard_spec is not None
        remedy = "drop the wrapper, and pass the Loader itself to feedline.torch.prepare(accelerator, loader)"
        warn_if_sharded_again(self.shard_spec.ranks, "fl.Loader", remedy)

    def begin_loop(self) -> None:
        self.warn()
        self._warn_if_wrapped()
        if self.executor is not None and self._sent is not None and (name := self._sent.changed()):
            self._sent = None
            warnings.warn(
                f"`{name}` has changed since the worker processes got their copy, and they go on with the old value; "
                "if samples depend on it, call the loader's close() after the change, so that new workers start",
                stacklevel=4,
            )
        if not self.schedule.endless and self._yields_since:
            if self._yields_since > 1 and self.schedule.order.shuffled:
                warnings.warn(
                    f"the last loop stopped early, so this one repeats its {self._yields_since} shuffled batches of "
                    f"epoch {self.cursor.epoch}; keep the iterator to go on, or use set_epoch() or steps_per_epoch=",
                    stacklevel=4,
                )
            self._go_to(self.schedule, self._rewind_to)
        self.loop += 1
        self.recorder.pause()

    def end_empty_epoch(self) -> bool:
        if empty := self.schedule.is_empty():
            self._go_to(self.schedule, Cursor(self.cursor.epoch + 1, 0, 0))
        return empty

    def _open(self, cursor: Cursor, micro: int, recorder: Recorder | None) -> Prefetcher:
        assert self.shard_spec is not None
        if self.executor is None:
            self.executor = Executor(self.options, lanes=bool(self.schedule.order.lanes))
            if self.options.chosen_backend in ("process", "ray"):
                held = [value for node in self.options.dataset._content.walk() for value in vars(node).values()]
                self._sent = SentValues([*held, self.options.collate, self.options.map_batch])
        return Prefetcher(self.executor, self.schedule, self.shard_spec, cursor, micro, recorder)

    def prefetcher(self) -> Prefetcher:
        if self._prefetcher is None:
            self._prefetcher = self._open(self.cursor, self.micro, self.recorder)
            if self.schedule.bookmarks and self.shard_spec and self.shard_spec.ranks > 1 and (store := find_store()):
                self._poster = Poster(store, self.schedule.bookmarks.values())
        return self._prefetcher

    def next_future(self) -> "Future[Any]":
        return self.prefetcher().head()

    def take(self, *, wait: bool, asked: float) -> Any:
        """The next yield. If this raises, the loader stands where it stood, and the next call tries again."""
        prefetcher = self._prefetcher or self.prefetcher()
        try:
            if not prefetcher.ready:
                prefetcher.refill(wait=wait)
            if (start := prefetcher.ready[0].slot.step.at).epoch != self.cursor.epoch:
                # A stream was resumed with a batch that its last items do not fill, and they were dropped.
                self._start_epoch(start)
                raise StopIteration
            ready = prefetcher.ready.popleft()
            failures = self._failures_in(ready) if ready.replaced or ready.rows.skipped else None
            value = self._deliver(ready)
            if failures:
                self._failures += len(failures)
                self.errors[:] = [*self.errors, *failures][-max(_ERRORS_KEPT, self.options.max_errors) :]
            self.recorder.batch(asked, perf_counter(), prefetcher.finished, prefetcher.queued)
            self._advance(ready.slot)
        except (NotReady, StopIteration):
            raise
        except BaseException:
            self._drop_prefetcher()
            raise
        return value

    def _advance(self, slot: BatchSlot) -> None:
        step, micro, _ = slot
        self._yields_since += 1
        if micro + 1 < self.options.accumulate:
            self.cursor, self.micro = step.at, micro + 1
        else:
            self.cursor, self.micro = step.after, 0
            if step.after.epoch != step.at.epoch:
                self._start_epoch(step.after)

    def _start_epoch(self, cursor: Cursor) -> None:
        self.epochs_ended += 1
        self.cursor, self._rewind_to, self._yields_since, self._failures = cursor, cursor, 0, 0

    def _failures_in(self, ready: ReadyBatch) -> list[SampleError]:
        failures = []
        skipped = [(row, None, message, stage) for row, message, stage in ready.rows.skipped]
        for row, replacement, message, stage in (*skipped, *ready.replaced):
            place = row - ready.part.start
            if 0 <= place < len(ready.slot.row_slice.rows) and ready.slot.row_slice.rows[place] < ready.slot.step.rows:
                failures.append(error := SampleError(message))
                error.id, error.stage = None if replacement is None else int(ready.rows.ids[row]), stage
        if failures and self._failures + len(failures) > self.options.max_errors:
            error = failures[self.options.max_errors - self._failures]
            error.args = (f"more than max_errors={self.options.max_errors} samples failed in this epoch; now {error}",)
            raise error
        return failures

    def _deliver(self, ready: ReadyBatch) -> Any:
        assert self.executor is not None
        batch = self.executor.delivery.finish(ready.batch)
        return (batch, self._info(ready)) if self.options.with_info else batch

    def _info(self, ready: ReadyBatch) -> BatchInfo:
        step, micro, _ = ready.slot
        info = make_info(ready.rows, ready.part, ready.replaced, keyed=self.options.map_batch is not None)
        # Not a field, so that frameworks which walk a dataclass's fields leave it alone.
        vars(info)["_resumes_at"] = step.after if micro + 1 == self.options.accumulate else step.at
        return info

    def step_at(self, epoch: int, step: int) -> list[Any]:
        """A step's yields, leaving the loader where it is."""
        self.settle()
        self._warn_if_wrapped()
        cursor = self.schedule.locate(epoch, step)
        if epoch < self.schedule.assumed_epochs:
            warnings.warn(
                "the loaded state is from the start of an epoch and does not show how earlier ones were cut into "
                "steps, so batch_at assumes the present batch size; if the run had another, ask a loader with it",
                stacklevel=3,
            )
        prefetcher, values = self._open(cursor, 0, None), []
        try:
            for _ in range(self.options.accumulate):
                prefetcher.refill(wait=True)
                values.append(self._deliver(prefetcher.ready.popleft()))
        finally:
            prefetcher.close()
        return values

    def _drop_prefetcher(self) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher is not None:
            prefetcher.close()
        poster, self._poster = self._poster, None
        if poster is not None:
            poster.close()

    def close(self) -> None:
        executor, self.executor = self.executor, None
        if executor is not None and executor.pid == os.getpid():
            self._drop_prefetcher()
            executor.close()
        self._prefetcher = None
