"""Builds an index for each of many files, in parallel, and keeps the recently used ones open."""

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from feedline._ordered_map import ordered_map
from feedline.sources._warn import warn_caller
from feedline.storage._file import File
from feedline.storage._index import CachedIndex
from feedline.storage._progress import Progress
from feedline.storage._store import SHARED_VARIABLE, local_store, shared_store, size_text
from feedline.workers._cpus import usable_cpus
from feedline.workers._open import open_pool

BuildFileIndex: TypeAlias = Callable[..., Mapping[str, Any]]

_MAX_OPEN = 4096
_MAX_KEPT_BYTES = 2 << 30
_BYTES_AN_ENTRY = 4096  # beside its arrays
_REMOTE_THREADS = 16
_WORTH_PROCESSES = 64 << 20
_LARGE_DOWNLOAD = 10 * 10**9
_chosen: contextvars.ContextVar[tuple[Any, int | None]] = contextvars.ContextVar("backend", default=(None, None))


@contextlib.contextmanager
def indexing_on(backend: str, workers: int | None = None) -> Iterator[None]:
    """Runs all indexing inside the block on this backend of `open_pool`."""
    token = _chosen.set((backend, workers))
    try:
        yield
    finally:
        _chosen.reset(token)


def _handle(kind: str, build: BuildFileIndex, settings: tuple[Any, ...], file: File) -> CachedIndex:
    return CachedIndex(kind, (file, *settings), functools.partial(build, file, *settings))


class FileIndexes:
    """`indexes[i]` is the index of `files[i]`. A process may have only some 65,000 mappings, so few stay open.

    Those that the cache cannot keep stay in memory, and travel by value: to build one again is to read its file again.
    """

    def __init__(
        self, handle_of: Callable[[File], CachedIndex], files: Sequence[File], kept: Mapping[int, CachedIndex] = {}
    ) -> None:
        self._handle_of, self._files = handle_of, files
        self._handles: dict[int, CachedIndex] = {}
        self._kept, self._kept_bytes = dict(kept), 0

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, number: int) -> dict[str, Any]:
        return self.handle(number).open()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        lost = {number: handle for number, handle in self._handles.copy().items() if handle.is_only_copy()}
        return FileIndexes, (self._handle_of, self._files, self._kept | lost)

    def handle(self, number: int) -> CachedIndex:
        if (handle := self._handles.get(number) or self._kept.get(number)) is None:
            if len(self._handles) >= _MAX_OPEN:
                handles = list(self._handles.items())
                self._keep_at_risk(dict(handles[: _MAX_OPEN // 4]))
                self._handles = dict(handles[_MAX_OPEN // 4 :])  # a new dict needs no lock
            handle = self._handles[number] = self._handle_of(self._files[number])
        return handle

    def _keep_at_risk(self, closing: Mapping[int, CachedIndex]) -> None:
        sizes = {number: handle.nbytes + _BYTES_AN_ENTRY for number, handle in closing.items() if handle.is_open}
        expected = sum(sizes.values()) * len(self) // max(len(sizes), 1)
        evict_each_other = expected > local_store().limit // 2 and shared_store() is None
        for number, size in sizes.items():
            if self._kept_bytes + size <= _MAX_KEPT_BYTES and (evict_each_other or closing[number].is_only_copy()):
                closing[number].keep_in_memory()
                self._kept[number] = closing[number]
                self._kept_bytes += size


def _build_index(handle_of: Callable[[File], CachedIndex], file: File) -> dict[str, Any]:
    """The index also travels back, in case the worker's cache is on another machine."""
    return handle_of(file).open()


class _FileJob:
    def __init__(self, work: Callable[[File], Any]) -> None:
        self._work = work
        common = shared_store()
        self._common = common.folder if common else None

    def __call__(self, task: File) -> Any:
        if self._common and SHARED_VARIABLE not in os.environ:  # a cluster's workers do not inherit our variables
            os.environ[SHARED_VARIABLE] = self._common
        # Indexing that `work` starts stays in this worker.
        with indexing_on("inline"):
            return self._work(task)

    def blame(self, task: File, stage: int, sample: int) -> str:
        return f"the indexing of {task}"


def index_files(
    kind: str,
    build: BuildFileIndex,
    files: Sequence[File],
    *settings: Any,
    holds_gil: bool = False,
    reads_all: bool = False,
) -> FileIndexes:
    """Builds the missing indexes. `build` returns what `storage._cache.arrays` takes, and `settings` join the key.

    Where `build` `holds_gil`, much data is indexed in processes. Where it `reads_all` of a file, a large download
    gets a warning first, unless it was asked for with `indexing_on`, as the commands that go through all files do.
    """
    handle_of = functools.partial(_handle, kind, build, settings)
    indexes = FileIndexes(handle_of, files)
    missing = [number for number in range(len(files)) if not indexes.handle(number).open_if_built()]
    if reads_all and _chosen.get()[0] is None:
        _warn_of_download([files[number] for number in missing])
    work = functools.partial(_build_index, handle_of)
    results = map_files(work, [files[number] for number in missing], holds_gil=holds_gil)
    for index, number in zip(results, missing, strict=True):
        indexes.handle(number).open(index.copy)
    return indexes


def _warn_of_download(files: Sequence[File]) -> None:
    sizes = [size for file in files if (size := _download_size(file)) > 0]
    if sum(sizes) > _LARGE_DOWNLOAD:
        count = "a remote file" if len(sizes) == 1 else f"{len(sizes):,} remote files"
        warn_caller(
            f"indexing {count} is about to download up to {size_text(sum(sizes))} before the first sample; pass "
            "stream=True to start at once without an index, or build the indexes ahead of time with `feedline index`"
        )


def _download_size(file: File) -> int:
    """`File.remote` does not tell, since it also holds for the members of a local archive."""
    if file.member is not None:
        return file.member.packed if _download_size(file.member.archive) else 0
    return file.size if file.remote else 0


def map_files(
    work: Callable[[File], Any], files: Sequence[File], *, label: str = "indexing", holds_gil: bool = False
) -> Iterator[Any]:
    """Yields `work(file)` for each file in order, computed in parallel and with progress."""
    backend, workers = _chosen.get()
    if backend is None:
        heavy = holds_gil and len(files) > 1 and sum(file.size for file in files) >= _WORTH_PROCESSES
        backend = "process" if heavy and usable_cpus() > 1 else "thread"
    job = _FileJob(work)
    if workers is None:
        waits = backend == "thread" and any(file.remote for file in files)
        workers = max(usable_cpus(), _REMOTE_THREADS if waits else 1)
    with Progress(label, len(files)) as progress:
        if backend == "inline" or not workers or not files or (backend == "thread" and len(files) == 1):
            for file in files:
                yield job(file)
                progress.advance()
            return
        with contextlib.closing(open_pool(backend, job, workers=min(workers, len(files)), timeout=None)) as pool:
            for future in ordered_map(pool.submit, files, ahead=4 * workers):
                yield future.result()
                progress.advance()
