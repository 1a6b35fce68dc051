"""What a running task can ask of its worker."""

import contextlib
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

NO_SAMPLE = -1


class Context:
    """One worker's services. Backends subclass it; this base serves code that runs outside any pool."""

    worker = 0
    has_own_process = False
    # Set while a task is run again after it killed or stalled a worker: it then marks every sample by itself.
    careful = False
    # The pass that the task's rows belong to, which tells a transform whether it has met them before.
    pass_number = 0
    # Whether this machine meets most samples again in the next pass, so that indexing them pays.
    revisits = True
    last_mark = (0, NO_SAMPLE, 0.0)
    # The running task's warnings by topic, where its result will carry them to the trainer.
    notes: dict[str, str] | None = None
    # Set by a task that has a place ready for some of what `empty` is asked for.
    allocator: Callable[[tuple[int, ...], DTypeLike], NDArray[Any]] | None = None

    def warn(self, topic: str, message: str) -> None:
        """Warns in the trainer's process. A loader shows only the first message on each `topic`."""
        if self.notes is None:
            warnings.warn(message, stacklevel=2)
        else:
            self.notes.setdefault(topic, message)

    def mark(self, stage: int, sample: int) -> None:
        """Says that `stage` starts on `sample` (`NO_SAMPLE`: on many at once). The timeout counts from here."""
        self.last_mark = (stage, sample, time.monotonic())

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Memory for a field of a batch. Such an array, or a view of it, reaches the trainer without a copy."""
        return (self.allocator or self.allocate)(shape, dtype)

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """The worker's own memory for `empty`."""
        return np.empty(shape, dtype)

    def borrow(self, keep: int, *, alone: bool) -> None:
        """Says that this task works in the pool's memory, and that the worker keeps at most `keep` bytes after it.

        If the task is `alone` in the buffers that it views, its result may go in those that it lets go of.
        """

    def prepare(self, lent: NDArray[Any]) -> None:
        """Says that a dense array in the pool's memory is about to be filled."""

    def pack(self, value: Any, homes: Sequence[NDArray[Any]], room: NDArray[np.uint8], most: int) -> tuple[Any, int]:
        """`value` in the form in which it best reaches a later task of the same pool, which calls `unpack`.

        Its arrays that lie in `homes` stay there, and the rest may be moved to `room`. Both are the pool's memory.
        It also returns the bytes of room that this takes, and packs nothing if they are more than `most`.
        """
        return value, 0

    def unpack(self, parcel: Any) -> Any:
        return parcel


class _Current(threading.local):
    def __init__(self) -> None:
        self.context = Context()


_current = _Current()


def current() -> Context:
    return _current.context


@contextlib.contextmanager
def collect_notes() -> Iterator[dict[str, str]]:
    """Keeps what `Context.warn` is told on this thread, for a task's result."""
    context, notes = _current.context, dict[str, str]()
    outer, context.notes = context.notes, notes
    try:
        yield notes
    finally:
        context.notes = outer


def show_notes(notes: Mapping[str, str], shown: set[str]) -> None:
    for topic, message in notes.items():
        if topic not in shown:
            shown.add(topic)
            warnings.warn(message, stacklevel=2)


def install(context: Context) -> Context:
    """Makes `context` this thread's, and returns the one before."""
    previous, _current.context = _current.context, context
    return previous
