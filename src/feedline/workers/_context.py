"""What a running task can ask of its worker."""

import threading
import time
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

NO_SAMPLE = -1


class Context:
    """One worker's services. Backends subclass it; this base serves code that runs outside any pool."""

    worker = 0
    # Set while a task is run again after it killed or stalled a worker: it then marks every sample by itself.
    careful = False
    # The pass that the task's rows belong to, which tells a transform whether it has met them before.
    pass_number = 0
    # Whether this machine meets most samples again in the next pass, so that indexing them pays.
    revisits = True
    last_mark = (0, NO_SAMPLE, 0.0)

    def mark(self, stage: int, sample: int) -> None:
        """Says that `stage` starts on `sample` (`NO_SAMPLE`: on many at once). The timeout counts from here."""
        self.last_mark = (stage, sample, time.monotonic())

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Memory for a field of a batch. Such an array, or a view of it, reaches the trainer without a copy."""
        return np.empty(shape, dtype)


class _Current(threading.local):
    def __init__(self) -> None:
        self.context = Context()


_current = _Current()


def current() -> Context:
    return _current.context


def install(context: Context) -> Context:
    """Makes `context` this thread's, and returns the one before."""
    previous, _current.context = _current.context, context
    return previous
