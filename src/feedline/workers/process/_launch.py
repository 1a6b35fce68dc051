"""Starts and ends the fork server, from the trainer's side."""

import contextlib
import ctypes
import io
import multiprocessing
import multiprocessing.context
import multiprocessing.reduction
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from feedline.errors import WorkerError
from feedline.workers._buffers import ALIGNMENT
from feedline.workers._heap import KEEP_MEMORY
from feedline.workers._pool import Job
from feedline.workers.process import _fork_server
from feedline.workers.process._channel import Channel
from feedline.workers.process._shared_memory import anonymous_file
from feedline.workers.serialization._payload import JobPickler, WorkerPayload

# Parallelism comes from the workers. A thread pool in each would fight over the CPUs, and is not safe to fork.
_ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "NUMEXPR_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_BOOT = (
    "import sys; sys.path[:] = sys.argv[5:]; "
    "from feedline.workers.process._fork_server import main; main(*map(int, sys.argv[1:5]))"
)


class ForkServerProcess:
    """A running fork server. It leads the process group that holds all its workers."""

    def __init__(self, pid: int, connection: socket.socket, popen: "subprocess.Popen[bytes] | None" = None) -> None:
        self.pid = pid
        self.control = Channel(connection, blocking=False)
        self._popen = popen
        self._status: int | None = None

    def exit_code(self, *, wait: bool = False) -> int | None:
        if self._popen is not None:
            return self._popen.wait() if wait else self._popen.poll()
        if self._status is None:
            try:
                pid, status = os.waitpid(self.pid, 0 if wait else os.WNOHANG)
                self._status = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:  # the trainer ignores SIGCHLD, or reaps children itself
                self._status = 0
        return self._status

    def end(self) -> int:
        """Kills whatever is left of the group, and returns the fork server's exit code."""
        with contextlib.suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)
        self.control.close()
        return self.exit_code(wait=True) or 0


class CleanLauncher:
    """Makes fork servers from a fresh interpreter, which has none of the trainer's threads, locks or CUDA state."""

    can_relaunch = True

    def __init__(self, job: Job, init: Callable[[int], object] | None) -> None:
        pickler = _LocalPickler()
        previous = multiprocessing.context.get_spawning_popen()
        multiprocessing.context.set_spawning_popen(pickler)
        try:
            data = pickler.dump_payload(job, init)
        finally:
            multiprocessing.context.set_spawning_popen(previous)
        self.classes = pickler.classes
        self._inherited = pickler.inherited
        self._keeps_those_open = (job, init)
        self._environment = {**KEEP_MEMORY, **os.environ, **_ONE_THREAD}
        self._path = pickler.path
        self._folder = ""  # a later fork server starts where the first did, wherever the trainer has gone since
        with contextlib.suppress(FileNotFoundError):
            self._folder = os.getcwd()
        self._file = os.fdopen(anonymous_file(0), "wb")
        spans = []
        for piece in [memoryview(data), *pickler.buffers]:
            start = self._file.seek(-self._file.tell() % ALIGNMENT, os.SEEK_CUR)
            spans.append((start, start + self._file.write(piece)))
        self._manifest_at = self._file.tell()
        pickle.dump((spans, sys.argv, bytes(multiprocessing.current_process().authkey)), self._file)
        self._file.flush()

    def launch(self) -> ForkServerProcess:
        ours, theirs = socket.socketpair()
        with theirs:
            fds = [theirs.fileno(), self._file.fileno()]
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            numbers = map(str, [os.getpid(), *fds, self._manifest_at])
            try:
                popen = subprocess.Popen(
                    [sys.executable, *flags, "-c", _BOOT, *numbers, *self._path],
                    stdin=subprocess.DEVNULL,
                    cwd=self._folder if os.access(self._folder, os.X_OK) else None,
                    env=self._environment,
                    pass_fds=[*fds, *self._inherited],
                    process_group=0,
                )
            except OSError as error:
                ours.close()
                raise WorkerError(f"worker processes could not start: {error}") from error
        return ForkServerProcess(popen.pid, ours, popen)

    def close(self) -> None:
        self._file.close()


class _LocalPickler(JobPickler):
    """Stands where a `multiprocessing` child being spawned would, so that what is made for sharing stays shared."""

    def __init__(self) -> None:
        super().__init__()
        self.inherited: list[int] = []

    def duplicate_for_child(self, fd: int) -> int:
        self.inherited.append(fd)
        return fd

    def DupFd(self, fd: int) -> "_Inherited":  # the name is `multiprocessing`'s
        return _Inherited(fd)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        package = str(kind.__module__).partition(".")[0]
        shared = package == "multiprocessing" or issubclass(kind, ctypes._SimpleCData | ctypes.Array | ctypes.Structure)
        if package == "torch":
            shared = _in_shared_memory(value)
        if shared and (reduce := multiprocessing.reduction.ForkingPickler(io.BytesIO()).dispatch_table.get(kind)):
            self._last = value
            return reduce(value)
        return super().reducer_override(value)


def _in_shared_memory(value: Any) -> bool:
    """Whether it is a tensor after `share_memory_()`, or the storage of one. torch would move any other there too."""
    torch = sys.modules["torch"]
    if type(value) is torch.TypedStorage:
        value = value._untyped_storage  # each public way to ask gives a deprecation warning
    dense = type(value) is torch.UntypedStorage or (type(value) is torch.Tensor and value.layout is torch.strided)
    return bool(dense and value.device.type == "cpu" and value.is_shared())


class _Inherited:
    def __init__(self, fd: int) -> None:
        self.fd = fd

    def detach(self) -> int:
        return os.dup(self.fd)


class ForkLauncher:
    """Forks the trainer to make the fork server, so nothing is pickled and all is inherited, locks included."""

    can_relaunch = False  # the trainer has moved on, and only its own thread knows a safe moment to fork

    def __init__(self, job: Job, init: Callable[[int], object] | None) -> None:
        self.classes = _unimportable_classes()
        self._payload = WorkerPayload(job, init, self.classes)

    def launch(self) -> ForkServerProcess:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        trainer = os.getpid()
        ours, theirs = socket.socketpair()
        with theirs:
            if (pid := os.fork()) == 0:
                try:
                    ours.close()
                    _fork_server.main_after_fork(trainer, theirs, self._payload)
                finally:
                    os._exit(1)
        with contextlib.suppress(OSError):  # both sides do it, so that the group exists whichever runs first
            os.setpgid(pid, pid)
        return ForkServerProcess(pid, ours)

    def close(self) -> None:
        pass


def _unimportable_classes() -> list[type]:
    found: dict[int, type] = {}
    unvisited: list[type] = [object]
    while unvisited:
        children: list[type] = type.__subclasses__(unvisited.pop())
        for kind in children:
            if id(kind) not in found:
                found[id(kind)] = kind
                unvisited.append(kind)
    return [
        kind for kind in found.values() if "<locals>" in kind.__qualname__ or vars(kind).get("__module__") == "__main__"
    ]
