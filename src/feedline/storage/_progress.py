"""Progress of long work, on standard error."""

import sys
import threading
import time
from typing import Self

_QUIET_SECONDS = 2.0
_TERMINAL_INTERVAL = 0.2
_LOG_INTERVAL = 30.0


class Progress:
    """Silent for short work. A terminal gets one line that is redrawn, and a log gets a line now and then."""

    def __init__(self, label: str, total: int | None, *, unit: str = "files") -> None:
        self._label, self._total, self._unit = label, total, unit
        self._done = 0
        self._start = time.monotonic()
        self._due = self._start + _QUIET_SECONDS
        self._shown = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._shown:
            self._show(last=True)

    def advance(self, count: int = 1) -> None:
        with self._lock:
            self._done += count
            if time.monotonic() >= self._due:
                self._show(last=False)

    def _show(self, *, last: bool) -> None:
        now = time.monotonic()
        elapsed = now - self._start
        total = "" if self._total is None else f" of {self._total:,}"
        line = f"feedline: {self._label}: {self._done:,}{total} {self._unit} in {elapsed:.0f} s"
        if self._total and 0 < self._done < self._total and not last:
            line += f", about {elapsed * (self._total / self._done - 1):.0f} s left"
        try:
            terminal = sys.stderr.isatty()
            sys.stderr.write(f"\r{line}\x1b[K" + "\n" * last if terminal else line + "\n")
            sys.stderr.flush()
        except (AttributeError, OSError, ValueError):  # no standard error is no reason to stop the work
            terminal = False
        self._due = now + (_TERMINAL_INTERVAL if terminal else _LOG_INTERVAL)
        self._shown = True
