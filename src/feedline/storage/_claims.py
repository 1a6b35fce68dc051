"""Lets one process do a piece of work while others wait for it, though never for a process that has stopped.

A claim is a file that its holder locks, signs with its name, and touches every second. The lock settles matters among
the processes that see it. The name and the time serve where locks are missing or local to each machine, and show a
holder that is suspended. Claims only save work: two processes may hold one, and nothing may go wrong if they do.
"""

import contextlib
import functools
import os
import re
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable

from feedline.storage._locks import open_to_write, status_at, try_lock

_BEAT_SECONDS = 1.0
_STALLED_SECONDS = 20.0
_QUIET_SECONDS = 5.0
_FIRST_POLL, _LAST_POLL = 0.001, 0.1
_SIGNATURE = re.compile(rb"process \d+ on [ -~]{1,255}")
_UNSIGNED = "another process"


class _Heartbeat:
    """Touches this process's claims, from a thread that ends when there are none."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()  # the garbage collector may close a draft at any point
        self._claims: weakref.WeakSet[Claim] = weakref.WeakSet()  # one that an interrupt dropped must fall silent
        self._running: tuple[threading.Thread, threading.Event] | None = None

    def add(self, claim: "Claim") -> None:
        with self._lock:
            self._claims.add(claim)
            if self._running is None:
                stop = threading.Event()
                thread = threading.Thread(target=self._run, args=(stop,), name="feedline-heartbeat", daemon=True)
                with contextlib.suppress(RuntimeError):  # at exit, or at the limit of threads
                    thread.start()
                    self._running = thread, stop

    def remove(self, claim: "Claim", *, linger: bool) -> None:
        with self._lock:
            self._claims.discard(claim)
            if self._claims or linger or self._running is None:
                return
            (thread, stop), self._running = self._running, None
            stop.set()
        if thread is not threading.current_thread():
            thread.join()

    def _run(self, stop: threading.Event) -> None:
        while not stop.wait(_BEAT_SECONDS):
            with self._lock:
                if not (paths := [claim.path for claim in self._claims]) and not stop.is_set():
                    self._running = None
                    return
            for path in paths:
                with contextlib.suppress(OSError):
                    os.utime(path)


_heartbeat = _Heartbeat()
os.register_at_fork(after_in_child=_heartbeat.reset)
_watched: dict[str, tuple[tuple[int, int], float]] = {}  # others' claims: the inode and time, and since when


class Claim:
    """A `brief` one is one of very many. It leaves the heartbeat running, and its file unsigned for other use."""

    def __init__(self, path: str, fd: int, brief: bool, taken_over: bool) -> None:
        self.path, self.fd, self.brief, self.taken_over = path, fd, brief, taken_over
        if not brief:
            with contextlib.suppress(OSError):  # on a full disk
                os.write(fd, f"process {os.getpid()}{_here()}".encode())
        _heartbeat.add(self)

    def close(self, *, moved: bool = False) -> None:
        if not moved:
            with contextlib.suppress(OSError):
                os.unlink(self.path)
        with contextlib.suppress(OSError):  # NFS reports a failed write only now
            os.close(self.fd)
        _heartbeat.remove(self, linger=self.brief)


def try_claim(path: str, *, brief: bool) -> Claim | str:
    """The claim, or else who has it."""
    taken_over = False
    while True:
        fd, claim = open_to_write(path), None
        try:
            locked = try_lock(fd)
            if (status := status_at(fd, path)) is None:  # given up since it was opened
                continue
            if locked is not False and not status.st_size:
                _watched.pop(path, None)
                return (claim := Claim(path, fd, brief, taken_over))
            holder = _signature(fd)
            if not (locked and _shows_its_lock(holder)):  # or else it died
                if not _is_stalled(path, status):
                    return holder
                _warn_stalled(holder, os.path.dirname(path))
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            taken_over = True
        finally:
            if claim is None:
                os.close(fd)


def wait_for_claim(path: str, work: str, is_done: Callable[[], bool] = lambda: False) -> Claim | None:
    """`None` if the work `is_done` first. `work` names it for the user."""
    delay, due = _FIRST_POLL, time.monotonic() + _QUIET_SECONDS
    while isinstance(found := try_claim(path, brief=False), str):
        if time.monotonic() > due:
            _say_waiting(found, work)
        time.sleep(delay)
        delay = min(2 * delay, _LAST_POLL)
        if is_done():
            _watched.pop(path, None)
            return None
    return found


def is_abandoned(fd: int) -> bool:
    """Whether the holder of this claim is known to have died. If so, `fd` is left locked."""
    return bool(try_lock(fd)) and _shows_its_lock(_signature(fd))


def _shows_its_lock(holder: str) -> bool:
    return holder == _UNSIGNED or holder.endswith(_here())


def _here() -> str:
    return f" on {os.uname().nodename}"


def _signature(fd: int) -> str:
    with contextlib.suppress(OSError):
        if _SIGNATURE.fullmatch(text := os.pread(fd, 300, 0)):
            return text.decode()
    return _UNSIGNED


def _is_stalled(path: str, status: os.stat_result) -> bool:
    """The file system's clock may differ from ours, so an old time counts only once it has missed a few beats."""
    mark, now = (status.st_ino, status.st_mtime_ns), time.monotonic()
    if (seen := _watched.get(path)) is None or seen[0] != mark:
        seen = _watched[path] = mark, now
    is_old = time.time() - status.st_mtime > _STALLED_SECONDS
    return now - seen[1] > (3 * _BEAT_SECONDS if is_old else _STALLED_SECONDS)


@functools.lru_cache(maxsize=256)
def _say_waiting(holder: str, work: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # there may be no standard error
        sys.stderr.write(f"feedline: waiting for {holder}, which is {work}\n")
        sys.stderr.flush()


@functools.lru_cache(maxsize=256)
def _warn_stalled(holder: str, folder: str) -> None:
    warnings.warn(
        f"{holder} has left its work in {folder} untouched for {_STALLED_SECONDS:g} s, as a suspended job would, so "
        "this process does the work itself",
        RuntimeWarning,
        stacklevel=1,
    )
