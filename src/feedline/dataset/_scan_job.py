"""One parallel pass over every sample, as `filter`, `measure` and `cache` make it."""

import contextlib
import functools
import itertools
import numbers
import operator
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

import numpy as np

from feedline._ordered_map import ordered_map
from feedline._retry import retry
from feedline.dataset._content import Content
from feedline.dataset._lengths import LONGEST
from feedline.dataset._map import MapEach, MapMany, name_of
from feedline.dataset._order import Stored, pass_of
from feedline.dataset._request import Request
from feedline.dataset._runner import StageRunner
from feedline.plan._types import Ids
from feedline.storage._progress import Progress
from feedline.workers._context import NO_SAMPLE, collect_notes, show_notes
from feedline.workers._cpus import usable_cpus
from feedline.workers._generators import preserve_globals
from feedline.workers._open import open_pool

# A chunk is what an interrupted pass keeps. Its size follows from the data alone.
_CHUNKS = 256
_LARGEST_CHUNK = 1 << 14
_ROWS_AT_ONCE = 128
_WORTH_A_POOL = 1.0  # seconds of work left
_TIMEOUT = 600.0
_RECHECKED = 32  # first samples

T = TypeVar("T")


class PassJob(ABC, Generic[T]):
    """A task is a range of ids within one chunk. Its result is made from what `stage` gives for each of them."""

    effect_of_draws: str  # ends the warning about a transform that turns out to be random

    def __init__(self, stage: Content, operation: str) -> None:
        self.stage, self.operation = stage, operation
        self.chunks = range(0, stage.size, min(stage.size // _CHUNKS + 1, _LARGEST_CHUNK))
        self.topics_shown: set[str] = set()
        self._may_use_keys = any(isinstance(node, MapMany) and node.may_use_keys for node in stage.walk())

    @abstractmethod
    def _result(self, ids: Ids, values: list[Any]) -> T: ...

    def receive(self, result: T) -> T:
        """Runs on each result, in order, in the process that leads the pass."""
        return result

    def span(self, chunk: int) -> range:
        return range(chunk, min(chunk + self.chunks.step, self.chunks.stop))

    def tasks(self, chunk: int) -> Iterator[range]:
        yield self.span(chunk)

    def __call__(self, task: tuple[range, bool]) -> tuple[T, dict[str, str]]:
        return self._run(ids_of(task[0]), task[1])

    def run_here(self, ids: Ids) -> T:
        with preserve_globals():
            values, notes = self._run(ids, seeded=True)
        show_notes(notes, self.topics_shown)
        return self.receive(values)

    def _run(self, ids: Ids, seeded: bool) -> tuple[T, dict[str, str]]:
        """The result, with the warnings that arose."""
        with collect_notes() as notes:
            return retry(lambda: self._attempt(ids, seeded)), notes

    def _attempt(self, ids: Ids, seeded: bool) -> T:
        first = ids[ids < _RECHECKED]
        runner = StageRunner(seeded=seeded, watch_draws=bool(len(first)))
        values = self._values(ids, 0, runner)
        drew = runner.drew - {self.stage.number}  # the function itself may draw, to take a random subset
        if len(first) and (drew or self._may_use_keys) and self._values(first, 1, runner) != values[: len(first)]:
            runner.context.warn(
                "random scan",
                f"{self.stage.label} looks at each sample once, but a transform before it is random, so "
                f"{self.effect_of_draws}; apply that transform after {self.operation}()",
            )
        return self._result(ids, values)

    def _values(self, ids: Ids, pass_number: int, runner: StageRunner) -> list[Any]:
        ids, keys, passes, _ = Stored(self.stage).draw(ids, pass_of(0, pass_number))
        request = Request(ids, keys, passes, ids)
        values: list[Any] = []
        for start in range(0, len(ids), _ROWS_AT_ONCE):
            values.extend(self.stage.fetch(request.take(slice(start, start + _ROWS_AT_ONCE)), runner))
            runner.watch_draws = False
        return values

    def blame(self, task: tuple[range, bool], stage: int, sample: int) -> str:
        node = next((node for node in self.stage.walk() if node.number == stage), self.stage)
        ids = task[0]
        who = f"one of the samples {ids[0]} to {ids[-1]}" if sample == NO_SAMPLE else node.describe(sample)
        return f"{who} in {node.label}"


def _length(fn: Callable[[Any], Any], sample: Any) -> int:
    """A whole number as it is, and a float as the complement of its bits, which is negative."""
    value = fn(sample)
    with contextlib.suppress(TypeError):
        if 0 <= (length := operator.index(value)) < LONGEST:
            return length
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, numbers.Real) and 0 <= float(number) < LONGEST:
        return ~int(np.float64(abs(float(number))).view(np.int64))
    raise ValueError(f"it returned {value!r:.60}; a length is a number that is not negative")


def decode_lengths(values: Any) -> Any:
    """The lengths that a scan's results stand for. Whole ones stay where they are, which may be in the cache."""
    coded = np.asarray(values)
    return values if coded.min(initial=0) >= 0 else np.where(coded < 0, (~coded).view(np.float64), coded)


def _keeps(fn: Callable[[Any], Any], sample: Any) -> bool:
    return bool(fn(sample))


class ScanJob(PassJob[Ids]):
    """A task gives the ids that `fn` keeps, or their lengths."""

    effect_of_draws = "the samples that are loaded do not match its result"

    def __init__(self, content: Content, operation: str, fn: Callable[[Any], Any]) -> None:
        self.fn, self.filters = fn, operation == "filter"
        call = functools.partial(_keeps if self.filters else _length, fn)
        super().__init__(MapEach(content, call, None, None, random=False), operation)
        self.stage.label = f"{operation} `{name_of(fn)}`"

    def _result(self, ids: Ids, values: list[Any]) -> Ids:
        return ids[np.array(values, bool)] if self.filters else np.array(values, np.int64)

    def receive(self, result: Ids) -> Ids:
        return result.copy()  # frees the worker's shared buffer


def ids_of(span: range) -> Ids:
    return np.arange(span.start, span.stop)


def run_scan(scan: PassJob[T], backend: str, chunks: Sequence[int]) -> Generator[T, None, None]:
    """The results of the tasks of `chunks`, in order. "auto" stays here while the rest looks too short for a pool."""
    tasks = itertools.chain.from_iterable(map(scan.tasks, chunks))
    total = sum(len(scan.span(chunk)) for chunk in chunks)
    with Progress(scan.stage.label, total, unit="samples") as bar:
        spent, done = 0.0, 0
        while backend == "auto" and done < total and _stays_inline(spent, done, total - done):
            start = time.perf_counter()
            result = scan.run_here(ids_of(task := next(tasks)))
            spent, done = spent + time.perf_counter() - start, done + len(task)
            bar.advance(len(task))
            yield result
        if done < total:
            chunks_left = -((done - total) // scan.chunks.step)
            with contextlib.closing(_on_pool(scan, backend, tasks, chunks_left)) as results:
                for task, result in results:
                    bar.advance(len(task))
                    yield result


def _stays_inline(spent: float, done: int, left: int) -> bool:
    return spent < _WORTH_A_POOL / 4 or spent * left / done < _WORTH_A_POOL


def _on_pool(
    scan: PassJob[T], backend: str, tasks: Iterable[range], most_workers: int
) -> Generator[tuple[range, T], None, None]:
    backend = "process" if backend == "auto" else backend
    if backend == "ray":
        from feedline.workers.ray._pool import machine_cpus

        workers = min(sum(machine_cpus()) or 1, most_workers)
    else:
        workers = min(usable_cpus(), most_workers)
    seeded, remote = backend != "thread", scan.stage.is_remote() and backend != "ray"
    with contextlib.closing(open_pool(backend, scan, workers=workers, timeout=_TIMEOUT)) as pool:

        def submit(task: range) -> "Future[tuple[T, dict[str, str]]]":
            if remote:
                scan.stage.read_ahead(ids_of(task))
            return pool.submit((task, seeded))

        submitted, finished = itertools.tee(tasks)
        for future, task in zip(ordered_map(submit, submitted, ahead=4 * workers), finished, strict=True):
            values, notes = future.result()
            show_notes(notes, scan.topics_shown)
            yield task, scan.receive(values)
