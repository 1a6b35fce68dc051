"""Progress of long work, on standard error."""

import contextlib
import math
import threading
import time
from typing import Any, Self

_QUIET_SECONDS = 2.0
_LONG_LABEL = 120
_NO_STDERR = (AttributeError, OSError, ValueError)  # which is no reason to stop the work


class Progress:
    """A tqdm bar that appears once the work has taken a while, so that short work is spared even the import."""

    def __init__(self, label: str, total: int | None, *, unit: str = "files") -> None:
        self._options = {"desc": f"feedline: {label}", "total": total, "unit": f" {unit}"}
        if len(label) > _LONG_LABEL:
            self._options["ncols"] = 0  # no bar, or tqdm would cut the label to the terminal's width
        self._done = 0
        self._due = time.monotonic() + _QUIET_SECONDS
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            with contextlib.suppress(*_NO_STDERR):
                self._bar.close()

    def advance(self, count: int = 1) -> None:
        self._done += count
        with contextlib.suppress(*_NO_STDERR):
            if self._bar is not None:
                self._bar.update(count)
            elif time.monotonic() >= self._due:
                self._due = math.inf
                self._bar = _open_bar(initial=self._done, **self._options)


def _open_bar(**options: Any) -> Any:
    import tqdm

    # By default tqdm leaves a thread behind, and takes a lock that fixes the start method of `multiprocessing`.
    bar: Any = type("Bar", (tqdm.tqdm,), {"monitor_interval": 0})
    bar.set_lock(threading.RLock())
    return bar(mininterval=1, miniters=1, **options)
