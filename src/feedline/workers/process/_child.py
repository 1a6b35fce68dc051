"""The life of a worker process."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline.workers._context import NO_SAMPLE, Context, install
from feedline.workers._pool import Job
from feedline.workers._tasks import NO_STAGE, blame, init_failed, worker_error
from feedline.workers.process._channel import Channel, Message
from feedline.workers.process._lent_memory import BorrowedMemory
from feedline.workers.process._parcel import Packer, unpack
from feedline.workers.process._results import MessageKind, Sender
from feedline.workers.process._serialized_task import read_task
from feedline.workers.process._shared_memory import SharedStatus
from feedline.workers.serialization._codec import Codec
from feedline.workers.serialization._payload import WorkerPayload
from feedline.workers.serialization._unpicklable import unsendable

_PR_SET_PDEATHSIG = 1
_FAULT_AROUND = 64 << 10
_BEATS, _STAGE, _SAMPLE, _CLOSING = SharedStatus.BEATS, SharedStatus.STAGE, SharedStatus.SAMPLE, SharedStatus.CLOSING


class WorkerProcess(Context):
    has_own_process = True

    def __init__(self, worker: int, channel: Channel, status: SharedStatus, codec: Codec) -> None:
        self.worker = worker
        self._channel = channel
        self._codec = codec
        self._words, self._unsigned = status.words, status.unsigned
        self._sender = Sender(channel, codec)
        self._borrowed = BorrowedMemory()
        self._keep: int | None = None

    def mark(self, stage: int, sample: int) -> None:
        words = self._words
        if words[_CLOSING]:
            raise SystemExit
        self._unsigned[_STAGE] = stage
        words[_SAMPLE] = sample
        words[_BEATS] += 1
        self.last_mark = (stage, sample, time.monotonic())

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        return self._sender.buffers.empty(shape, dtype)

    def borrow(self, keep: int, *, alone: bool) -> None:
        self._keep = keep
        if alone:
            self._sender.buffers.spare += self._borrowed.lent

    def prepare(self, lent: NDArray[Any]) -> None:
        # Linux maps one page when it is written, and its neighbours too when it is read, which takes a fifth as long.
        lent.reshape(-1).view(np.uint8)[::_FAULT_AROUND].sum()

    def pack(self, value: Any, homes: Sequence[NDArray[Any]], room: NDArray[np.uint8], most: int) -> tuple[Any, int]:
        packer = Packer(self._codec, value, homes)
        if (size := packer.size) > most:
            return None, size
        if size > len(room):
            return packer.fill(self.allocate((size,), np.uint8)), size
        self.prepare(room[:size])
        return packer.fill(room[:size]), size

    def unpack(self, parcel: Any) -> Any:
        return unpack(self._codec, parcel)

    def serve(self, payload: WorkerPayload) -> None:
        """Runs tasks until the trainer hangs up."""
        install(self)
        with contextlib.suppress(Exception):  # there may be no stderr to print a crash's stack to
            faulthandler.enable(2)
        with payload.starting(self.worker):
            try:
                if payload.init is not None:
                    self.mark(NO_STAGE, NO_SAMPLE)  # the timeout counts from here
                    payload.init(self.worker)
            except Exception as error:
                self._channel.send(MessageKind.INIT_FAILURE, 0, self._sender.encode(init_failed(self.worker, error)))
                return
        self._words[SharedStatus.READY] = 1
        while not self._channel.ended:
            for message in self._channel.receive() or ():
                if message.kind == MessageKind.RELEASE:
                    self._borrowed.end_task()
                    self._sender.end_task(0)
                    continue
                self.mark(NO_STAGE, NO_SAMPLE)
                self._words[SharedStatus.RUNNING] = message.number
                kind, body = self._run(payload.job, message)
                self._borrowed.end_task()
                self._words[SharedStatus.RUNNING] = 0
                self._words[SharedStatus.FINISHED] += 1
                self._channel.send(kind, message.number, body)
                self._sender.end_task(self._keep)
                self._keep = None

    def _run(self, job: Job, message: Message) -> tuple[MessageKind, bytes]:
        self.careful = message.kind == MessageKind.CAREFUL_TASK
        try:
            task = read_task(self._codec, message, self._borrowed)
            self._sender.buffers.taken += self._borrowed.lent
            result = job(task)
        except Exception as error:
            return MessageKind.FAILURE, self._sender.encode(error)
        except SystemExit:
            raise
        except BaseException as error:
            return MessageKind.FAILURE, self._sender.encode(worker_error(f"worker {self.worker} was stopped", error))
        try:
            return MessageKind.RESULT, self._sender.encode(result)
        except Exception as error:
            failure = unsendable("batch", result, error)
            failure.args = (f"{blame(job, task, NO_STAGE, NO_SAMPLE)}: {failure}",)
            return MessageKind.FAILURE, self._sender.encode(failure)


def die_with_parent(parent: int) -> None:
    """Covers a fork server that is killed together with the trainer, and so cannot end its workers. Linux only."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        raise SystemExit
