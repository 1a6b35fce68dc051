"""What every backend offers, and what it asks of the work that it runs."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Protocol, runtime_checkable

from feedline.workers._buffers import PoolBuffers


class Job(Protocol):
    """The work, sent to each worker once. Running a task twice gives the same result."""

    def __call__(self, task: Any) -> Any: ...

    def blame(self, task: Any, stage: int, sample: int) -> str:
        """Words for the last `Context.mark` of a task that died or hung: `sample 7 (a.jpg) in transform `f``."""


@runtime_checkable
class Divisible(Protocol):
    """A job whose tasks a cluster may cut up, so that each machine keeps to its own share of the data."""

    def split(self, task: Any, ways: int) -> Sequence[Any] | None:
        """Up to `ways` smaller tasks, of which the i-th always runs on the same machine; `None` leaves it whole."""

    def join(self, task: Any, results: list[Any]) -> Any:
        """A task whose result is that of `task`, made from the results of its parts."""


class WorkerPool(Protocol):
    """Workers that run one `Job`."""

    def submit(self, task: Any) -> "Future[Any]":
        """Queues a task; tasks start in the order given.

        The future always ends: with the result, the job's own exception, or a `WorkerError`. A future that was
        cancelled before it started is never run. Inline, the task has run by the time this returns.
        """

    def close(self) -> None:
        """Ends the workers within 2 seconds and cancels what is unfinished. It may be called twice, from any thread."""


@runtime_checkable
class LendingPool(WorkerPool, Protocol):
    """Workers on this machine. Those whose tasks view arrays from `memory` all read and write the same bytes.

    A task that is run again after it may have changed such an array finds `Context.careful` set.
    """

    memory: PoolBuffers[Any]

    def submit(self, task: Any, *, first: bool = False, among: int | None = None) -> "Future[Any]":
        """With `first`, the task goes ahead of those that wait. With `among`, one of the first so many workers runs it.

        Every worker that has run a task keeps some memory, so the fewer take turns, the less they take.
        """

    def set_frugal(self, is_frugal: bool) -> None:
        """While this is set, workers that are left idle give back the memory that they kept for later tasks."""
