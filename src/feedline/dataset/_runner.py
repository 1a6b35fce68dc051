"""Calls the stages of one task: marks, times and seeds each call, and names the sample when one fails."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from feedline._retry import TransientError, is_transient
from feedline.dataset._columns import Columns, materialize
from feedline.dataset._request import Request
from feedline.errors import ConfigError, FeedlineError, SampleError, SourceError
from feedline.plan._keys import fold, fold_each
from feedline.workers._context import NO_SAMPLE, current
from feedline.workers._generators import capture_globals, drew_since, seed_globals


class Stage(Protocol):
    """A node of a dataset, as far as running it goes."""

    number: int
    label: str
    user_stages: int
    was_watched: bool

    def describe(self, sample: int) -> str: ...


def wrap_error(stage: Stage, sample: int, origin: int, error: Exception, place: object = None) -> FeedlineError:
    """The error that tells the caller about `error`. `place` names a stream's sample, which its id cannot."""
    cause = str(error) if isinstance(error, FeedlineError) else f"{type(error).__name__}: {error}"
    name = stage.describe(sample) if place is None else str(place)
    if place is None and not f"{name} ".startswith(f"sample {origin} "):
        name += f", id {origin} in this dataset,"
    message = f"{name} failed in {stage.label}: {cause}"
    if is_transient(error):
        return TransientError(message)
    if isinstance(error, ConfigError | SourceError):
        return (ConfigError if isinstance(error, ConfigError) else SourceError)(message)
    wrapped = SampleError(message)
    wrapped.id, wrapped.stage = origin, stage.label
    return wrapped


def _check_count(results: Any, count: int) -> Any:
    if isinstance(results, Mapping | str | bytes) or not isinstance(results, Iterable):
        hint = "; wrap a dict of columns in fl.Columns" if isinstance(results, Mapping) else ""
        raise TypeError(f"it returned a {type(results).__name__} instead of a sequence of {count} samples{hint}")
    results = materialize(results)
    if len(results) != count:
        raise ValueError(f"it returned {len(results)} samples for {count}")
    return results


class StageRunner:
    """Goes through a dataset's stages with one task. With `seeded`, user code finds the global generators seeded."""

    def __init__(self, *, seeded: bool, items: Mapping[int, Any] | None = None, watch_draws: bool = False) -> None:
        self.context = current()
        self.seeded = seeded
        self.items: Any = items or {}  # a stream's raw items, which travel with the task
        self.origins: Any = {}  # whose `get` tells where an id lies
        self.watch_draws = watch_draws
        self.drew: set[int] = set()  # the stages that were seen to draw from the global generators
        self.times: dict[int, float] = {}
        self.slowest: dict[int, tuple[float, int, int]] = {}

    def _seeds(self, stage: Stage, request: Request) -> list[int]:
        seeds: list[int] = fold_each(fold("globals", stage.user_stages), request.keys).tolist()
        return seeds

    def record(self, stage: int, seconds: float, worst: float, sample: int) -> None:
        self.times[stage] = self.times.get(stage, 0.0) + seconds
        if sample != NO_SAMPLE and worst > self.slowest.get(stage, (0.0,))[0]:
            self.slowest[stage] = (worst, stage, sample)

    def _call_watched(self, stage: Stage, fn: Callable[[Any], Any], value: Any) -> Any:
        before, result = capture_globals(), fn(value)
        if drew_since(before):
            self.drew.add(stage.number)
        return result

    def call_each(
        self, stage: Stage, request: Request, fn: Callable[[Any], Any], inputs: Iterable[Any], *, user: bool = True
    ) -> Iterator[Any]:
        """Calls `fn` on one input at a time, on demand, so that a sample meets every stage while it is in the cache."""
        mark, number = self.context.mark, stage.number
        ids = request.ids.tolist()
        seeds = self._seeds(stage, request) if user and self.seeded else None
        if seeds and self.watch_draws:
            fn = functools.partial(self._call_watched, stage, fn)
        total, worst, slowest = 0.0, 0.0, NO_SAMPLE
        for row, value in enumerate(inputs):
            mark(number, ids[row])
            start = perf_counter()
            if seeds:
                seed_globals(seeds[row])
            try:
                result = fn(value)
            except Exception as error:
                origin = int(request.origin[row])
                raise wrap_error(stage, ids[row], origin, error, self.origins.get(origin)) from error
            took = perf_counter() - start
            total += took
            if took > worst:
                worst, slowest = took, ids[row]
            if row + 1 == len(ids):
                self.record(number, total, worst, slowest)
            yield result

    def call_batched(self, stage: Stage, request: Request, fn: Callable[[slice], Sequence[Any]], *, user: bool) -> Any:
        """Calls `fn` on all rows at once. If that fails, or has killed a worker before, it goes row by row."""
        count, failure = len(request.ids), None
        if count > 1 and not self.context.careful:
            self.context.mark(stage.number, NO_SAMPLE)
            start = perf_counter()
            try:
                call = functools.partial(self._call_seeded, stage, request, fn) if user and self.seeded else fn
                return _check_count(call(slice(None)), count)
            except (SourceError, ConfigError):
                raise
            except Exception as error:
                failure = None if is_transient(error) else f"{type(error).__name__}: {error}"
            finally:
                self.record(stage.number, perf_counter() - start, 0.0, NO_SAMPLE)
        rows = list(
            self.call_each(stage, request, lambda i: _check_count(fn(slice(i, i + 1)), 1), range(count), user=user)
        )
        if failure is not None:
            self.context.warn(
                f"row by row {stage.number}",
                f"{stage.label} failed on {count} rows at once but on none of them alone, so it runs row by row, "
                f"which is slower: {failure}",
            )
        return rows[0] if count == 1 else _join_rows(rows)

    def _call_seeded(self, stage: Stage, request: Request, fn: Callable[[slice], Any], rows: slice) -> Any:
        seed_globals(self._seeds(stage, request.take(slice(1)))[0])
        if stage.was_watched:
            return fn(rows)
        result, stage.was_watched = self._call_watched(stage, fn, rows), True
        if stage.number in self.drew:
            self.context.warn(
                f"draws {stage.number}",
                f"{stage.label} draws from the global random generators in a call that covers many rows, so a row "
                "depends on which others share its batch; draw in a function of one sample given to random_map, "
                "or from the keys that a Transform gets",
            )
        return result


def _join_rows(rows: list[Any]) -> Any:
    """One-row results as one result of the same form."""
    first = rows[0]
    if all(isinstance(row, np.ndarray) and (row.shape, row.dtype) == (first.shape, first.dtype) for row in rows):
        return np.concatenate(rows)
    if all(isinstance(row, Columns) and row._by_name.keys() == first._by_name.keys() for row in rows):
        return Columns._of(
            {name: _join_rows([row._by_name[name] for row in rows]) for name in first._by_name}, len(rows)
        )
    return [row[0] for row in rows]
