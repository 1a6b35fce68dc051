"""Where a loader stands, and the one owner of its epoch logic."""

import dataclasses
import os
import warnings
from concurrent.futures import Future
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import NotReady, SampleError
from feedline.loader._executor import Crew
from feedline.loader._options import Options, warn_of_surprises
from feedline.loader._planner import Slot
from feedline.loader._prefetcher import Ready, Window
from feedline.plan._types import Ids
from feedline.report._report import Recorder
from feedline.schedule import _state
from feedline.schedule._base import Cursor, Schedule
from feedline.topology._shard import Share, as_ids

_ERRORS_KEPT = 1000


@dataclasses.dataclass
class BatchInfo:
    ids: Ids  # each row's index in the dataset as it was before shuffle, order or repeat
    valid: NDArray[np.bool_]  # false for filler, and for a stand-in for a sample that failed
    global_rows: int  # the step's real rows on all ranks, for scaling a loss
    epoch: int
    step: int
    micro: int


class Session:
    schedule: Schedule

    def __init__(self, options: Options) -> None:
        self.options = options
        self.share: Share | None = None
        self.cursor, self.micro = Cursor(0, 0, 0), 0  # the next yield
        self.errors: list[SampleError] = []
        self.recorder = Recorder()
        self.loop = 0  # counts the loops begun, of which only the last may go on
        self.epochs_ended = 0
        self.crew: Crew | None = None
        self._window: Window | None = None
        self._rewind_to, self._yields_since = self.cursor, 0
        self._failures = 0  # in this epoch
        self._warned = False
        self._told_steps: int | None = None  # the last answer to `len`

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"crew": None, "_window": None, "recorder": Recorder()}

    def settle(self) -> Share:
        """Detects the topology anew, since a launcher may start after the loader was first asked something."""
        share = self.options.share()
        if share != self.share:
            schedule = self.options.schedule(share)
            if self.share is not None:
                schedule = _state.restored(schedule, self.state())
            self.share, self._warned = share, False
            self._go_to(schedule, schedule.anchor)
        return share

    def warn(self) -> None:
        share = self.settle()
        if not self._warned:
            self._warned = True
            warn_of_surprises(self.schedule, share)

    def length(self) -> int | None:
        self._told_steps = self.schedule.length(self.cursor.epoch)
        return self._told_steps

    def state(self, after: Cursor | None = None) -> dict[str, Any]:
        if self.share is None:
            self.settle()
        return _state.saved(self.schedule, after or self.cursor)

    def load(self, state: Any) -> None:
        schedule = _state.restored(self.options.schedule(self.settle()), state)
        self._go_to(schedule, schedule.anchor)

    def set_epoch(self, epoch: int) -> None:
        self.settle()
        if epoch == self.cursor.epoch:
            return
        if not self.schedule.endless:
            if (epoch - 1, self._told_steps) == self.cursor[:2] and self.cursor.step:
                warnings.warn(
                    f"epoch {epoch - 1} stopped after the {self._told_steps} steps that len(loader) gave for another "
                    "epoch, so its last samples are left out; under global_batch_tokens, epochs differ in length: "
                    "ask for it in every epoch, or give steps_per_epoch=",
                    stacklevel=3,
                )
            self._go_to(self.schedule.anchored(cursor := Cursor(epoch, 0, 0)), cursor)
        elif self.schedule.steps_per_epoch:
            self._go_to(self.schedule, self.schedule.locate(epoch, 0))

    def announce_epoch(self, epoch: int) -> None:
        """`set_epoch` for trainers. Resumed at an epoch's end, Lightning runs a phantom epoch of at most one step.

        Where epochs are only labels, the next one then starts right here, so that no rows are lost.
        """
        self.settle()
        cursor, loaded = self.cursor, self.schedule.anchor
        just_resumed = loaded.position > 0 and loaded[:2] == (cursor.epoch, 0) and cursor.step <= 1
        if self.schedule.steps_per_epoch and just_resumed and epoch == cursor.epoch + 1:
            self._go_to(self.schedule.anchored(cursor := cursor._replace(epoch=epoch, step=0)), cursor)
        else:
            self.set_epoch(epoch)

    def skip(self, steps: int) -> None:
        self.settle()
        if steps and not self.schedule.is_empty():
            cursor = self.schedule.advanced(self.cursor, steps)
            self.epochs_ended += cursor.epoch != self.cursor.epoch
            self._go_to(self.schedule, cursor)

    def _go_to(self, schedule: Schedule, cursor: Cursor) -> None:
        self._drop_window()
        self.schedule, self.cursor, self.micro = schedule, cursor, 0
        self._rewind_to, self._yields_since, self._failures = cursor, 0, 0

    def begin_loop(self) -> None:
        self.warn()
        if self.crew is not None and self.crew.pid != os.getpid():
            self.crew = self._window = None  # they belong to the process that this one was forked from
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

    def _open(self, cursor: Cursor, micro: int, recorder: Recorder | None) -> Window:
        assert self.share is not None
        if self.crew is None:
            self.crew = Crew(self.options, lanes=bool(self.schedule.order.lanes))
        return Window(self.crew, self.schedule, self.share, cursor, micro, recorder)

    def window(self) -> Window:
        if self._window is None:
            self._window = self._open(self.cursor, self.micro, self.recorder)
        return self._window

    def awaited(self) -> "Future[Any]":
        return self.window().head()

    def take(self, *, wait: bool, asked: float) -> Any:
        """The next yield. If this raises, the loader stands where it stood, and the next call tries again."""
        window = self._window or self.window()
        try:
            if not window.ready:
                window.refill(wait=wait)
            if (start := window.ready[0].slot.step.at).epoch != self.cursor.epoch:
                # A stream was resumed with a batch that its last items do not fill, and they were dropped.
                self._start_epoch(start)
                raise StopIteration
            ready = window.ready.popleft()
            failures = self._failures_in(ready) if ready.replaced else None
            value = self._delivered(ready)
            if failures:
                self._failures += len(failures)
                self.errors[:] = [*self.errors, *failures][-max(_ERRORS_KEPT, self.options.max_errors) :]
            self.recorder.batch(asked, perf_counter(), window.finished, window.queued)
            self._advance(ready.slot)
        except (NotReady, StopIteration):
            raise
        except BaseException:
            self._drop_window()
            raise
        return value

    def _advance(self, slot: Slot) -> None:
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

    def _failures_in(self, ready: Ready) -> list[SampleError]:
        failures = []
        for row, _, message, stage in ready.replaced:
            place = row - ready.part.start
            if 0 <= place < len(ready.slot.cut.rows) and ready.slot.cut.rows[place] < ready.slot.step.rows:
                failures.append(error := SampleError(message))
                error.id, error.stage = int(ready.ids[row]), stage
        if failures and self._failures + len(failures) > self.options.max_errors:
            error = failures[self.options.max_errors - self._failures]
            error.args = (f"more than max_errors={self.options.max_errors} samples failed in this epoch; now {error}",)
            raise error
        return failures

    def _delivered(self, ready: Ready) -> Any:
        assert self.crew is not None
        batch = self.crew.delivery.finish(ready.batch)
        return (batch, self._info(ready)) if self.options.with_info else batch

    def _info(self, ready: Ready) -> BatchInfo:
        (step, micro, cut), start = ready.slot, ready.part.start
        ids, valid = ready.ids[start : start + len(cut.rows)].copy(), as_ids(cut.rows) < step.rows
        for row, stand_in, _, _ in ready.replaced:
            if 0 <= row - start < len(ids):
                ids[row - start], valid[row - start] = stand_in, False
        if cut.fields is not None:
            ids, valid = ids[cut.fields.others], valid[cut.fields.others]
        info = BatchInfo(ids, valid, step.rows, step.at.epoch, step.at.step, micro)
        # Not a field, so that frameworks which walk a dataclass's fields leave it alone.
        vars(info)["_resumes_at"] = step.after if micro + 1 == self.options.accumulate else step.at
        return info

    def step_at(self, epoch: int, step: int) -> list[Any]:
        """A step's yields, leaving the loader where it is."""
        self.settle()
        window, values = self._open(self.schedule.locate(epoch, step), 0, None), []
        try:
            for _ in range(self.options.accumulate):
                window.refill(wait=True)
                values.append(self._delivered(window.ready.popleft()))
        finally:
            window.close()
        return values

    def _drop_window(self) -> None:
        window, self._window = self._window, None
        if window is not None:
            window.close()

    def close(self) -> None:
        crew, self.crew = self.crew, None
        if crew is not None and crew.pid == os.getpid():
            self._drop_window()
            crew.close()
        self._window = None
