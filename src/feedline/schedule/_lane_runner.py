"""Keeps a rank's counted lanes supplied: reader threads fetch their windows, and workers run their chunks.

All of it runs on the planner's thread, while a task is being planned. Chunks share the workers with batches, in order
of arrival, so only a few are submitted at a time, and first those of the lanes that are shortest of rows.
"""

import contextlib
import queue
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any, Protocol

from feedline.dataset._chunk import Chunk, ChunkRows, run_chunk
from feedline.dataset._file_stream import FileStream
from feedline.dataset._iterable_stream import IterableStream
from feedline.dataset._order import Front
from feedline.dataset._runner import StageRunner
from feedline.errors import FeedlineError, WorkerError
from feedline.schedule._bookmarks import REACH, Bookmarks, floor_of
from feedline.schedule._counted_lane import ChunkPlace, CountedLane
from feedline.schedule._stream_reader import LaneLengths
from feedline.schedule._windows import FileWindows, ItemWindows, Window, WindowReader
from feedline.storage._forward import PIECE
from feedline.storage._progress import Progress
from feedline.workers._context import current

# A chunk's time grows with the work done, so that the first batch, which waits for one of each lane, comes soon.
_LEAST_SECONDS, _MOST_SECONDS, _WORK_SHARE = 0.01, 0.1, 0.5
_SMALLEST_CHUNK, _LARGEST_CHUNK = 1 << 13, 4 << 20  # bytes of records, or of their results
_CHUNK_BYTES = 64 << 20  # for the results of one chunk of each lane, or of each worker, together
_FIRST_RECORDS = 4  # in a chunk, until it is known how large they become
_BYTES_AHEAD, _MOST_BYTES_AHEAD = 64 << 20, 8 << 20  # of remote files: for all lanes, and for one
_PATIENCE = 0.1  # seconds
_LEAST_RESERVE = 0.6  # of a chunk
_FAR_BEHIND = 64  # rows
_RECOUNTING = (
    "counting a stream again, since the state has no bookmark near here for some lanes (to avoid it, save while "
    "torch.distributed or JAX is initialised, or load a list of all ranks' states)"
)


class LaneServices(Protocol):
    """What a loader does for its lanes. With no workers, the futures are done when they are returned."""

    tolerance: int | None  # as `CountedLane` takes it

    @property
    def workers(self) -> int:
        """Those that get chunks now."""

    def read(self, reader: WindowReader) -> "Future[Window]": ...

    def run(self, chunk: Chunk) -> "Future[Any]": ...

    def unwrap(self, result: Any) -> tuple[ChunkRows, float]:
        """From the result of `run`: the rows, and the seconds that they took."""


class _Yield:
    """What one stream's chunks have given and cost lately. It decides when work is done, and never what it gives."""

    def __init__(self) -> None:
        self.chunk_bytes = 2 * _SMALLEST_CHUNK
        self.count_per_byte: float | None = None
        self.most_records = _FIRST_RECORDS  # it limits a chunk whose stages make small records large
        self._bytes = self._records = self._count = self._result_bytes = self._seconds = 0.0

    def note(self, place: ChunkPlace, rows: ChunkRows, seconds: float, lanes: int, workers: int) -> None:
        if place.size:
            self._bytes, self._count = 0.9 * self._bytes + place.size, 0.9 * self._count + rows.count_added
            self.count_per_byte = self._count / self._bytes
            self._seconds += seconds
            allowed = min(max(_LEAST_SECONDS, _WORK_SHARE * self._seconds / lanes), _MOST_SECONDS)
            most = min(_CHUNK_BYTES / max(lanes, workers), _LARGEST_CHUNK)
            fits = min(place.size * min(allowed / max(seconds, 1e-6), most / max(rows.nbytes, 1)), _LARGEST_CHUNK)
            self.chunk_bytes = int(max(_SMALLEST_CHUNK, min((self.chunk_bytes + fits) / 2, 2 * self.chunk_bytes)))
            self._records = 0.9 * self._records + place.records
            self._result_bytes = 0.9 * self._result_bytes + rows.nbytes
            self.most_records = max(1, int(most * self._records / max(self._result_bytes, 1)))

    def chunk_count(self) -> float:
        """What a chunk adds to its lane's count."""
        return min(self.chunk_bytes / max(self._bytes, 1), self.most_records / max(self._records, 1)) * self._count

    def count_in(self, nbytes: float) -> float:
        """What a lane counts for results of so many bytes."""
        return nbytes * self._count / max(self._result_bytes, 1)


class _Supply:
    """A lane with its reader."""

    def __init__(self, lane: CountedLane, reader: WindowReader, record: _Yield) -> None:
        self.lane, self.reader, self.record = lane, reader, record
        self.reading: Future[Window] | None = None
        self.step = 0  # what the last task took of it
        self.running_bytes = 0

    def surplus(self) -> float:
        """What the lane has and is about to have, beyond what is wanted."""
        rate, lane = self.record.count_per_byte, self.lane
        if rate is None:
            return float("inf") if lane.running else lane.count - lane.wanted
        return lane.count + self.running_bytes * rate - lane.wanted


class LaneRunner:
    """It is also the `ReadPace` of its lanes' readers."""

    def __init__(self, services: LaneServices) -> None:
        self._services = services
        self._supplies: dict[CountedLane, _Supply] = {}
        self._yields: dict[int, _Yield] = {}
        self._hungry: dict[_Supply, None] = {}
        self._news: queue.SimpleQueue[tuple[_Supply, bool]] = queue.SimpleQueue()
        self._running = 0
        self.bytes_ahead = 0

    def tick(self) -> None:
        current().mark(1, 0)

    def open(self, front: Front, number: int, bookmarks: Bookmarks, lengths: LaneLengths) -> CountedLane:
        stream, services = front.stream, self._services
        lane = CountedLane(stream, number, bookmarks, floor_of(front), services.tolerance)
        reader: WindowReader
        if isinstance(stream, FileStream):
            reader = FileWindows(stream, number, front.at, lane.start.anchor, self)
        else:
            assert isinstance(stream, IterableStream)
            reader = ItemWindows(stream, number, front.at, lane.start.anchor, lengths)
        self._supplies[lane] = supply = _Supply(lane, reader, self._yields.setdefault(front.at.stream, _Yield()))
        self.bytes_ahead = max(PIECE, min(_BYTES_AHEAD // len(self._supplies), _MOST_BYTES_AHEAD))
        if isinstance(reader, FileWindows):
            self._start_reading(supply)
        return lane

    def fill(self, wanted: dict[CountedLane, tuple[int, int]]) -> None:
        """Returns once each lane has the rows from the first number to the second, or has failed."""
        behind = []
        for lane, (first, last) in wanted.items():
            supply = self._supplies[lane]
            lane.wanted = max(lane.wanted, (last + 1) * lane.stride)
            supply.step = (last + 1 - first) * lane.stride
            self._hungry[supply] = None
            if first - lane.count // lane.stride > _FAR_BEHIND + REACH:
                behind.append((lane, first))

        def count_missing() -> int:
            return sum(max(first - lane.count // lane.stride, 0) for lane, first in behind)

        waiting, missing = list(wanted), count_missing()
        with Progress(_RECOUNTING, missing, unit="rows") if behind else contextlib.nullcontext() as progress:
            self._take_news(0)
            while True:
                self._start_work()
                self._take_news(0)
                if not (waiting := [lane for lane in waiting if not lane.is_settled()]):
                    break
                if progress is not None:
                    progress.advance(missing - (missing := count_missing()))
                if not self._hungry or self._running >= self._most_running:
                    self._take_news(_PATIENCE)
                self.tick()  # reads and chunks have timeouts of their own

    @property
    def _most_running(self) -> int:
        return 2 * self._services.workers or 1

    def _take_news(self, patience: float) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                supply, was_chunk = self._news.get(timeout=patience) if patience else self._news.get_nowait()
                patience, self._running = 0, self._running - was_chunk
                self._collect(supply)
                self._hungry[supply] = None

    def _collect(self, supply: _Supply) -> None:
        def result_of(place: ChunkPlace, future: "Future[Any]") -> ChunkRows:
            supply.running_bytes -= place.size
            result = _result(future)
            rows, seconds = result if supply.lane.stream.gathering is None else self._services.unwrap(result)
            supply.record.note(place, rows, seconds, len(self._supplies), self._services.workers)
            return rows

        supply.lane.collect(result_of)

    def _is_hungry(self, supply: _Supply) -> bool:
        lane, workers = supply.lane, self._services.workers
        if lane.error is not None or len(lane.running) >= self._most_running:
            return False
        if not workers:
            return not lane.is_settled()
        chunks = 0 if lane.stream.gathering is None else max(self._most_running / len(self._supplies), _LEAST_RESERVE)
        step = min(supply.step, supply.record.count_in(_CHUNK_BYTES / len(self._supplies)))
        reserve = step + chunks * supply.record.chunk_count()
        return supply.surplus() < reserve or not (lane.running or lane.count >= lane.wanted)

    def _start_work(self) -> None:
        if self._running >= self._most_running:
            return
        ready = [supply for supply in self._hungry if self._is_hungry(supply) and self._has_window(supply)]
        ready.sort(key=lambda supply: supply.surplus() / supply.lane.stride)
        self._hungry = dict.fromkeys(ready)
        for supply in ready:
            if self._running >= self._most_running:
                break
            self._start_chunk(supply)

    def _has_window(self, supply: _Supply) -> bool:
        lane = supply.lane
        if lane.window is None:
            if supply.reading is None:
                self._start_reading(supply)
            assert supply.reading is not None
            if not supply.reading.done():
                return False
            try:
                lane.take_window(_result(supply.reading))
            except FeedlineError as error:
                if not lane.running:  # the chunks before it count first
                    lane.error = error
                return False
            supply.reading = None
        return True

    def _start_reading(self, supply: _Supply) -> None:
        if isinstance(supply.reader, FileWindows):
            supply.reading = self._services.read(supply.reader)
            supply.reading.add_done_callback(lambda _: self._news.put((supply, False)))
        else:  # the user's iterators are read on one thread
            supply.reading = _attempt(supply.reader.read)

    def _start_chunk(self, supply: _Supply) -> None:
        lane, stage = supply.lane, supply.lane.stream.gathering
        assert lane.window is not None
        # Among many lanes a window lasts long, and to read all their next ones early would take much memory.
        due = len(lane.window.keys) - len(lane.window.keys) // (2 + len(self._supplies) // 16)
        place, records, keys = lane.cut_chunk(supply.record.chunk_bytes, supply.record.most_records)
        is_due = (
            place.record + place.records >= due and self._services.workers and isinstance(supply.reader, FileWindows)
        )
        if is_due and supply.reading is None:
            self._start_reading(supply)
        chunk = Chunk(stage.number if stage else 0, lane.stream.bundle(records), records.origins(), keys)
        future = _attempt(lambda: _run_here(chunk)) if stage is None else self._services.run(chunk)
        lane.running.append((place, future))
        supply.running_bytes += place.size
        if future.done():
            self._collect(supply)
        else:
            self._running += 1
            future.add_done_callback(lambda _: self._news.put((supply, True)))


def _run_here(chunk: Chunk) -> tuple[ChunkRows, float]:
    """Without `filter` or `pack` a chunk is only parsed, which costs less than a trip to a worker and back."""
    start = time.perf_counter()
    return run_chunk(chunk, None, StageRunner(seeded=False)), time.perf_counter() - start


def _attempt(work: Callable[[], Any]) -> "Future[Any]":
    future: Future[Any] = Future()
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
    return future


def _result(future: "Future[Any]") -> Any:
    try:
        return future.result()
    except CancelledError:
        raise WorkerError("the loader was closed while it waited for a batch") from None
