"""`filter` and `measure`: one parallel pass over the samples, whose result is an array."""

import collections
import contextlib
import functools
import operator
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from feedline._checks import check_callable, check_choice
from feedline._ordered_map import ordered_map
from feedline._retry import retry
from feedline.dataset._content import Content
from feedline.dataset._map import MapEach, name_of
from feedline.dataset._order import Stored, pass_of
from feedline.dataset._request import Request
from feedline.dataset._runner import StageRunner
from feedline.dataset._subset import Subset
from feedline.errors import ConfigError
from feedline.plan._types import Ids
from feedline.storage import _cache
from feedline.storage._index import CachedIndex, IndexArray
from feedline.storage._progress import Progress
from feedline.workers._context import NO_SAMPLE
from feedline.workers._cpus import usable_cpus
from feedline.workers._generators import preserve_globals
from feedline.workers._open import open_pool

_KIND = "scan1"
# A chunk is a task, and what an interrupted pass keeps. Its size follows from the data alone.
_CHUNKS = 256
_LARGEST_CHUNK = 1 << 14
_ROWS_AT_ONCE = 128
_WORTH_A_POOL = 1.0  # seconds of work left
_TIMEOUT = 600.0


class Measured(Content):
    def __init__(self, child: Content, lengths: Any) -> None:
        super().__init__(child.size, child)
        self._lengths = lengths

    def fetch(self, request: Request, runner: StageRunner) -> Iterable[Any]:
        return self.children[0].fetch(request, runner)

    def lengths(self, field: str | None) -> Ids:
        return np.asarray(self._lengths)

    def replacements(self, sample: int, key: int) -> Ids:
        return self.children[0].replacements(sample, key)


def filter_samples(content: Content, fn: Callable[[Any], object], cache_key: str | None, backend: str) -> Content:
    kept = _scan(content, "filter", fn, cache_key, backend)
    if content.size and not len(kept):
        warnings.warn(f"filter(`{name_of(fn)}`) kept none of the {content.size:,} samples", stacklevel=3)
    return Subset(content, kept)


def measure_samples(content: Content, fn: Callable[[Any], int], cache_key: str | None, backend: str) -> Content:
    return Measured(content, _scan(content, "measure", fn, cache_key, backend))


def _scan(content: Content, operation: str, fn: Callable[[Any], Any], cache_key: str | None, backend: str) -> Any:
    check_callable(f"{operation}'s argument", fn)
    check_choice("backend", backend, ("auto", "thread", "process", "ray"))
    if cache_key is not None and not (isinstance(cache_key, str) and cache_key):
        raise ConfigError(f'cache_key={cache_key!r} must be a name for what the function does, such as "english-v1"')
    if content.is_random:
        raise ConfigError(
            f"{operation} looks at each sample once, so it cannot follow a random transform, whose results change "
            f"every pass; write ds.{operation}(...).random_map(...)"
        )
    scan = _Scan(content, operation, fn)
    if cache_key is None:
        return np.concatenate([np.empty(0, np.int64), *_run(scan, backend, scan.chunks)])
    key = (operation, cache_key, content.fingerprint(), content.size)
    built: list[bool] = []
    index = CachedIndex(_KIND, key, functools.partial(_build, scan, backend, key, built), copy_small=True)
    index.open()
    for chunk in scan.chunks if built else ():
        _cache.discard(_KIND, (*key, chunk))
    return IndexArray(index, "values")


def _length(fn: Callable[[Any], Any], sample: Any) -> int:
    value = fn(sample)
    with contextlib.suppress(TypeError):
        if 0 <= (length := operator.index(value)) < 2**48:
            return length
    raise ValueError(f"it returned {value!r:.60}; a length is a whole number that is not negative")


def _keeps(fn: Callable[[Any], Any], sample: Any) -> bool:
    return bool(fn(sample))


class _Scan:
    """The job. A task is a chunk's first id, and gives the ids that it keeps, or its lengths."""

    def __init__(self, content: Content, operation: str, fn: Callable[[Any], Any]) -> None:
        self.filters = operation == "filter"
        call = functools.partial(_keeps if self.filters else _length, fn)
        self.stage = MapEach(content, call, None, None, random=False)
        self.stage.label = f"{operation} `{name_of(fn)}`"
        self.chunks = range(0, content.size, min(content.size // _CHUNKS + 1, _LARGEST_CHUNK))

    def ids(self, chunk: int) -> Ids:
        return np.arange(chunk, min(chunk + self.chunks.step, self.chunks.stop))

    def __call__(self, task: tuple[int, bool]) -> Ids:
        return retry(lambda: self._attempt(*task))

    def _attempt(self, chunk: int, seeded: bool) -> Ids:
        ids, keys, passes, _ = Stored(self.stage).draw(self.ids(chunk), pass_of(0, 0))
        request, runner = Request(ids, keys, passes, ids), StageRunner(seeded=seeded)
        values: list[int] = []
        for start in range(0, len(ids), _ROWS_AT_ONCE):
            values.extend(self.stage.fetch(request.take(slice(start, start + _ROWS_AT_ONCE)), runner))
        return ids[np.array(values, bool)] if self.filters else np.array(values, np.int64)

    def blame(self, task: tuple[int, bool], stage: int, sample: int) -> str:
        node = next((node for node in self.stage.walk() if node.number == stage), self.stage)
        ids = self.ids(task[0])
        who = f"one of the samples {ids[0]} to {ids[-1]}" if sample == NO_SAMPLE else node.describe(sample)
        return f"{who} in {node.label}"


def _build(scan: _Scan, backend: str, key: tuple[Any, ...], built: list[bool]) -> dict[str, Any]:
    """Runs under the entry's lock, so a machine's other ranks wait for it. Each chunk is kept as it ends."""

    def values() -> Iterator[Ids]:
        saved = {chunk for chunk in scan.chunks if _cache.lookup(_KIND, (*key, chunk)) is not None}
        with contextlib.closing(_run(scan, backend, [chunk for chunk in scan.chunks if chunk not in saved])) as fresh:
            for chunk in scan.chunks:
                # A saved chunk is worked out again only if it was evicted a moment ago.
                found = None if chunk in saved else next(fresh)
                yield _cache.arrays(_KIND, (*key, chunk), functools.partial(_chunk, scan, chunk, found))["values"]

    built.append(True)
    return {"values": values()}


def _chunk(scan: _Scan, chunk: int, found: Ids | None) -> dict[str, Ids]:
    return {"values": _inline(scan, chunk) if found is None else found}


def _inline(scan: _Scan, chunk: int) -> Ids:
    with preserve_globals():
        return scan((chunk, True))


def _run(scan: _Scan, backend: str, chunks: Sequence[int]) -> Generator[Ids, None, None]:
    """The results of `chunks`, in order. "auto" stays in this process while the rest looks too short for a pool."""
    waiting = collections.deque(chunks)
    with Progress(scan.stage.label, sum(len(scan.ids(chunk)) for chunk in chunks), unit="samples") as bar:
        spent = 0.0
        while backend == "auto" and waiting and _stays_inline(spent, len(chunks) - len(waiting), len(waiting)):
            start = time.perf_counter()
            result = _inline(scan, chunk := waiting.popleft())
            spent += time.perf_counter() - start
            bar.advance(len(scan.ids(chunk)))
            yield result
        if waiting:
            for chunk, result in zip(waiting, _on_pool(scan, backend, waiting), strict=True):
                bar.advance(len(scan.ids(chunk)))
                yield result


def _stays_inline(spent: float, done: int, left: int) -> bool:
    return spent < _WORTH_A_POOL / 4 or spent * left / done < _WORTH_A_POOL


def _on_pool(scan: _Scan, backend: str, chunks: Sequence[int]) -> Iterator[Ids]:
    backend = "process" if backend == "auto" else backend
    if backend == "ray":
        from feedline.workers.ray._pool import machine_cpus

        workers = min(sum(machine_cpus()) or 1, len(chunks))
    else:
        workers = min(usable_cpus(), len(chunks))
    seeded, remote = backend != "thread", scan.stage.is_remote() and backend != "ray"
    with contextlib.closing(open_pool(backend, scan, workers=workers, timeout=_TIMEOUT)) as pool:

        def submit(chunk: int) -> "Future[Ids]":
            if remote:
                scan.stage.read_ahead(scan.ids(chunk))
            return pool.submit((chunk, seeded))

        for future in ordered_map(submit, chunks, ahead=4 * workers):
            yield future.result().copy()  # frees the worker's shared buffer
