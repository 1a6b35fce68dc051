"""Turns indices, or the next items of a stream, into a batch, as torch's fetchers do."""

import itertools
import numbers
import operator
import reprlib
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from feedline.dataset._value_digest import digest
from feedline.report._trace import COLLATE, Trace
from feedline.torch._dataset_state import ReaderState, SnapshotInterval
from feedline.torch._stack import TorchStacker
from feedline.workers._context import NO_SAMPLE, Context

READ = 2  # the stage number of the dataset's own code
_WORTH_TIMING = 20e-6  # seconds a sample from which it is cheap to mark and time each one


@dataclass(frozen=True)
class FetchSpec:
    """What a `DataLoader` says about making one batch."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    batch_size: int | None
    drop_last: bool
    stream: bool
    snapshot_every: SnapshotInterval

    def name(self, keys: Any, row: int) -> str:
        """Words for one row of a batch, or for all of them. In a stream, `row` counts the items of the pass."""
        if self.stream:
            return "a batch of the stream" if row == NO_SAMPLE else f"item {row} of the stream"
        if not self.batched:
            return f"sample {reprlib.repr(keys)}"
        if row == NO_SAMPLE:
            return f"the batch of samples {reprlib.repr(keys)}"
        return f"sample {reprlib.repr(next(itertools.islice(keys, row, None), None))}"


class FetchResult(NamedTuple):
    batch: Any
    trace: Trace
    digest: int | None = None  # given for the first batch of a stream
    state: ReaderState | None = None  # given when a worker has a new one


class Fetcher:
    """Loads the batches of one pass, in one worker or in the trainer's own process."""

    def __init__(
        self, spec: FetchSpec, items: Iterator[Any] | None, context: Context, stacker: TorchStacker, *, watched: bool
    ) -> None:
        self._spec = spec
        self._context = context
        self._stacker = stacker
        self._watched = watched  # whether a timeout or a death must name its sample at the first try
        self._stacks = spec.batched and spec.collate_fn is default_collate
        self._collate = stacker.collate if self._stacks else spec.collate_fn
        self._slow = True
        self._items = items
        self._taken = 0
        self._first = spec.stream

    @property
    def ended(self) -> bool:
        """Whether a stream has run out, as it has by the time that it gives a short batch."""
        return self._spec.stream and self._items is None

    def fetch(self, keys: Any) -> FetchResult | None:
        """Returns `None` at the end of a stream."""
        spec, context = self._spec, self._context
        trace = Trace(context.worker, 1, time.time())
        cpu, stage = time.thread_time(), READ
        try:
            context.mark(READ, NO_SAMPLE)
            if spec.stream:
                samples = self._take(trace)
                if not samples:
                    return None
                samples = samples if spec.batched else samples[0]
            else:
                samples = self._look_up(keys, trace)
            read, stage = time.time(), COLLATE
            context.mark(COLLATE, NO_SAMPLE)
            batch = self._collate(samples)
        except StopIteration as error:
            # Left as it is, it would pass for the end of the epoch.
            culprit = "collate_fn" if stage == COLLATE else "the dataset"
            raise RuntimeError(f"{culprit} raised StopIteration on {spec.name(keys, NO_SAMPLE)}") from error
        except Exception as error:
            if stage == COLLATE:
                error.add_note(f"raised while collating {spec.name(keys, NO_SAMPLE)}")
            raise
        finally:
            self._stacker.release()
        trace.ended, trace.cpu = time.time(), time.thread_time() - cpu
        trace.stages = {READ: read - trace.started, COLLATE: trace.ended - read}
        self._slow = read - trace.started > _WORTH_TIMING * trace.rows
        first, self._first = self._first, False
        return FetchResult(batch, trace, digest(batch) if first else None)

    def catch_up(self, saved: ReaderState | None, batches: int) -> int | None:
        """Loads and drops what followed `saved`, up to a stream's `batches`. Returns the digest of the first."""
        found, saved = None, saved or ReaderState()
        for keys in itertools.repeat(None, batches - saved.batches) if self._spec.stream else saved.keys:
            try:
                loaded = self.fetch(keys)
            except Exception:
                continue  # it was raised, and counted as a batch, before the state was saved
            if loaded is None:
                break
            found = loaded.digest if found is None else found
        return found

    def _look_up(self, keys: Any, trace: Trace) -> Any:
        dataset = self._spec.dataset
        samples: list[Any] = []
        together = self._spec.batched and getattr(dataset, "__getitems__", None)
        try:
            if together:
                trace.rows = len(keys) if hasattr(keys, "__len__") else 1
                return together(keys)
            wanted = list(keys) if self._spec.batched else [keys]
            if self._attentive():
                self._gather(
                    map(operator.getitem, itertools.repeat(dataset), wanted), len(wanted), samples, trace, wanted
                )
            else:
                for key in wanted:
                    samples.append(dataset[key])
        except Exception as error:
            error.add_note(f"raised while reading {self._spec.name(keys, NO_SAMPLE if together else len(samples))}")
            raise
        if len(samples) < len(wanted):
            raise StopIteration  # the dataset's own, which `map` took for its end
        trace.rows = len(samples)
        return samples if self._spec.batched else samples[0]

    def _take(self, trace: Trace) -> list[Any]:
        if self._items is None:
            return []
        rows = self._spec.batch_size or 1
        samples: list[Any] = []
        try:
            if self._attentive():
                self._gather(itertools.islice(self._items, rows), rows, samples, trace, None)
            else:
                samples.extend(itertools.islice(self._items, rows))
        except Exception as error:
            error.add_note(f"raised while reading {self._spec.name(None, self._taken + len(samples))}")
            raise
        finally:
            self._taken += len(samples)
        trace.rows = len(samples)
        if len(samples) < rows:
            self._items = None
            if self._spec.drop_last:
                return []
        return samples

    def _attentive(self) -> bool:
        return self._slow or self._watched or self._context.careful

    def _gather(
        self, items: Iterable[Any], rows: int, samples: list[Any], trace: Trace, keys: list[Any] | None
    ) -> None:
        """Marks, times and appends each item. After a failure, the length of `samples` tells the culprit."""
        mark, first, plan = self._context.mark, self._taken, None
        slowest, slowest_row, before = 0.0, 0, time.perf_counter()
        mark(READ, first)
        for row, sample in enumerate(items):
            if row == 0 and self._stacks:
                plan = self._stacker.plan(sample, rows)
            if plan is not None:
                sample = self._stacker.adopt(plan, sample, row)
            samples.append(sample)
            now = time.perf_counter()
            if now - before > slowest:
                slowest, slowest_row = now - before, row
            before = now
            if row + 1 < rows:
                mark(READ, first + row + 1)
        key = keys[slowest_row] if keys else first + slowest_row
        if isinstance(key, numbers.Integral):
            trace.slowest.append((slowest, READ, int(key)))
