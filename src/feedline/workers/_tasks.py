"""What every pool does about a task: end its future, and decide whether to run it again after a fault."""

import contextlib
import os
import time
from concurrent.futures import CancelledError, InvalidStateError
from typing import Any

from feedline.errors import WorkerError
from feedline.workers._context import NO_SAMPLE
from feedline.workers._future import new_future
from feedline.workers._pool import Job

CLOSE_SECONDS = 1.5  # the longest that `close` waits, which leaves a margin under the promised 2
NO_STAGE = 0  # the stage of a task that has not yet called `mark`
_DEATHS_AT_ONE_SAMPLE = 3
_DEATHS_ANYWHERE = 10


class Task:
    """One submitted piece of work and its history."""

    __slots__ = ("_started", "careful", "deaths", "future", "work")

    def __init__(self, work: Any) -> None:
        self.work = work
        self.future = new_future()
        self._started = False
        self.careful = False
        self.deaths: tuple[int | None, ...] = ()  # the sample at each death; None where it could have been any

    def start(self) -> bool:
        """Whether the task is still wanted. From here on the caller cannot cancel it."""
        # A worker and `close` may both be here, and no thread switch falls within this line.
        was_started, self._started = self._started, True
        if was_started or (self.future.done() and not self.future.cancelled()):
            return not self.future.done()
        return self.future.set_running_or_notify_cancel()

    def succeed(self, result: Any) -> None:
        try:  # noqa: SIM105 (on the path of every batch)
            self.future.set_result(result)
        except InvalidStateError:
            pass

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)

    def cancel(self) -> None:
        if self.future.cancel():
            self.start()  # only this wakes a caller of `concurrent.futures.wait`
        else:
            self.fail(CancelledError())

    def died(self, job: Job, stage: int, sample: int, how: str) -> WorkerError | None:
        """Notes that the task's worker died. Returns the error to raise, or `None` to run the task again."""
        self.deaths += (sample if self.careful or sample != NO_SAMPLE else None,)
        self.careful = True
        # Kills from outside land on any sample, so only deaths at the same one are held against it.
        if sum(place in (sample, None) for place in self.deaths) >= _DEATHS_AT_ONE_SAMPLE:
            return WorkerError(
                f"{self.blame(job, stage, sample)} killed {_DEATHS_AT_ONE_SAMPLE} workers in a row (the last {how}); "
                "mend or remove it, or run with workers=0 to debug it"
            )
        if len(self.deaths) >= _DEATHS_ANYWHERE:
            return WorkerError(
                f"{len(self.deaths)} workers died on one task, at different samples; the last {how}, at "
                f"{self.blame(job, stage, sample)}. If memory is short, use fewer workers or smaller batches"
            )
        return None

    def stalled(self, job: Job, stage: int, sample: int, timeout: float) -> WorkerError | None:
        """Notes that the task passed the timeout. Returns the error, or `None` to run it again and find the sample."""
        if sample == NO_SAMPLE and not self.careful:
            self.careful = True
            return None
        return self.timed_out(job, stage, sample, timeout)

    def timed_out(self, job: Job, stage: int, sample: int, timeout: float) -> WorkerError:
        return WorkerError(
            f"{self.blame(job, stage, sample)} timed out after {timeout:g} s; "
            "if it is slow rather than stuck, raise `timeout`"
        )

    def blame(self, job: Job, stage: int, sample: int) -> str:
        return blame(job, self.work, stage, sample)


def blame(job: Job, work: Any, stage: int, sample: int) -> str:
    try:
        return job.blame(work, stage, sample)
    except Exception:  # describing a sample may need the storage whose failure is being reported
        return "a task" if sample == NO_SAMPLE else f"sample {sample}"


class StallClock:
    """Tells when a worker has shown no progress for `timeout` seconds.

    It counts only time during which it was itself running, so a job that was suspended and resumed is not a stall.
    """

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._progress: object = None
        self._still = 0.0
        self._checked = time.monotonic()

    def expired(self, progress: object) -> bool:
        """`progress` is anything that changes when the worker advances, or `None` while it is idle."""
        now = time.monotonic()
        elapsed, self._checked = now - self._checked, now
        if self._timeout is None or progress is None or progress != self._progress:
            self._progress, self._still = progress, 0.0
            return False
        self._still += min(elapsed, 4 * tick(self._timeout))
        return self._still >= self._timeout


def tick(timeout: float | None) -> float:
    """The seconds between checks of a `StallClock`."""
    return 1.0 if timeout is None else min(1.0, max(timeout / 10, 0.005))


def start_timeout(timeout: float | None) -> float | None:
    """Imports are slow on a cold network disk, however short the timeout for a sample."""
    return None if timeout is None else max(timeout, 120.0)


def worker_error(message: str, cause: BaseException, remedy: str = "") -> WorkerError:
    error = WorkerError(f"{message}: {type(cause).__name__}: {cause}" + (remedy and f". {remedy}"))
    error.__cause__ = cause
    return error


def start_failed(cause: BaseException, remedy: str) -> WorkerError:
    return worker_error("worker processes could not start", cause, remedy)


def pool_failed(cause: BaseException) -> WorkerError:
    return cause if isinstance(cause, WorkerError) else worker_error("the worker pool failed", cause)


def init_failed(worker: int, cause: BaseException) -> WorkerError:
    return worker_error(f"worker_init failed in worker {worker}", cause)


def init_timed_out(worker: int, timeout: float) -> WorkerError:
    return WorkerError(f"worker_init timed out after {timeout:g} s in worker {worker}; mend it, or raise `timeout`")


def check_owner(pid: int) -> None:
    if os.getpid() != pid:
        raise WorkerError("this loop and its workers belong to the process that began it; start a new one after a fork")
