"""What a loader does for a stream's lanes: the threads that read them, and their chunks on its workers."""

import collections
import time
from concurrent.futures import Future
from typing import Any, NamedTuple

from feedline.dataset._chunk import Chunk, ChunkRows, run_chunk
from feedline.dataset._runner import StageRunner
from feedline.dataset._stream_stages import Gathering
from feedline.loader._active_workers import ActiveWorkers, WaitTimer
from feedline.loader._job import LoadJob, run_seeded
from feedline.loader._task import LoadResult, LoadTask
from feedline.report._trace import Trace
from feedline.schedule._windows import Window, WindowReader
from feedline.workers._context import current
from feedline.workers._open import open_pool
from feedline.workers._pool import LendingPool, WorkerPool

# The least and most threads that read local and remote files. Each has a heap of its own, which takes memory.
_READERS = {False: (2, 8), True: (16, 16)}
_REMEMBERED = 16  # chunks, whose waits decide how many workers get the next


class ChunkResult(NamedTuple):
    rows: ChunkRows
    trace: Trace
    notes: dict[str, str]


class StreamJob:
    """A `LoadJob` that also runs chunks."""

    def __init__(self, job: LoadJob) -> None:
        self._job = job
        self._stages = {node.number: node for node in job.content.walk()}

    def __call__(self, task: LoadTask | Chunk) -> LoadResult | ChunkResult:
        if isinstance(task, LoadTask):
            return self._job(task)
        timer = WaitTimer()
        trace, cpu = Trace(current().worker, 0, time.time(), yields=0), time.thread_time()
        (rows, runner), notes = run_seeded(
            lambda: self._attempt(task), seeded=self._job.seeded, inline=self._job.inline
        )
        trace.ended, trace.cpu, trace.stages = time.time(), time.thread_time() - cpu, runner.times
        timer.record(trace)
        return ChunkResult(rows, trace, notes)

    def _attempt(self, chunk: Chunk) -> tuple[ChunkRows, StageRunner]:
        stage, runner = self._stages[chunk.stage], StageRunner(seeded=self._job.seeded)
        assert isinstance(stage, Gathering)
        return run_chunk(chunk, stage, runner), runner

    def blame(self, task: LoadTask | Chunk, stage: int, sample: int) -> str:
        if isinstance(task, LoadTask):
            return self._job.blame(task, stage, sample)
        node, files = self._stages.get(stage), " and ".join(task.origins.files.values()) or "the stream"
        who = (
            str(task.origins[sample]) if 0 <= sample < len(task.keys) else f"one of {len(task.keys)} samples of {files}"
        )
        return who if node is None else f"{who} in {node.label}"


class _ReadJob:
    def __call__(self, task: WindowReader) -> Window:
        current().mark(1, 0)  # with a sample, a stall is reported at once: a reader cannot be run twice
        return task.read()

    def blame(self, task: WindowReader, stage: int, sample: int) -> str:
        return task.describe()


class StreamServices:
    """The `LaneServices` of one prefetcher. `results` holds the traces and notes that it has yet to pass on."""

    def __init__(self, pool: WorkerPool, workers: int, timeout: float | None, tolerance: int | None) -> None:
        self._pool, self._timeout, self._workers, self.tolerance = pool, timeout, workers, tolerance
        self._lender = pool if isinstance(pool, LendingPool) else None  # one whose workers share this machine's CPUs
        self._active = ActiveWorkers(workers)
        self._traces: collections.deque[Trace] = collections.deque(maxlen=_REMEMBERED)
        self._readers: dict[bool, WorkerPool] = {}
        self._submitted: set[Future[Any]] = set()
        self._closed = False
        self.results: collections.deque[tuple[Trace, dict[str, str]]] = collections.deque()

    @property
    def workers(self) -> int:
        return self._workers if self._lender is None else self._active.count

    def read(self, reader: WindowReader) -> "Future[Window]":
        if (pool := self._readers.get(reader.is_remote)) is None:
            least, most = _READERS[reader.is_remote]
            count = self._workers and min(max(self._workers, least), most)
            pool = self._readers[reader.is_remote] = open_pool(
                "thread", _ReadJob(), workers=count, timeout=self._timeout
            )
            if self._closed:
                pool.close()
        return pool.submit(reader)

    def run(self, chunk: Chunk) -> "Future[Any]":
        future = self._pool.submit(chunk) if self._lender is None else self._lender.submit(chunk, among=self.workers)
        self._submitted.add(future)
        future.add_done_callback(self._submitted.discard)
        return future

    def unwrap(self, result: ChunkResult) -> tuple[ChunkRows, float]:
        rows, trace, notes = result
        self.results.append((trace, notes))
        self._traces.append(trace)
        self._active.note(self._traces)
        return rows, trace.ended - trace.started

    def close(self) -> None:
        self._closed = True
        for future in self._submitted.copy():
            future.cancel()
        for pool in self._readers.copy().values():
            pool.close()
