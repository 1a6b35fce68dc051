"""The Ray actor: one on each machine, running an ordinary process pool there.

So timeouts, crashes and sharing of the dataset work as they do locally, and Ray adds only transport and placement.
"""

import asyncio
import contextlib
import dataclasses
import functools
import os
import sys
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from feedline.workers._buffers import Buffer, Buffers
from feedline.workers._context import current
from feedline.workers._pool import Divisible
from feedline.workers._tasks import start_failed
from feedline.workers.process._pool import ProcessPool
from feedline.workers.serialization._arrays import memory_order
from feedline.workers.serialization._codec import Codec
from feedline.workers.serialization._payload import WorkerPayload, load_payload

_TURN_SECONDS = 2.0  # how long a call that Ray may have lost holds up those after it


@dataclasses.dataclass
class HostPayload:
    """The pickled job, and what it needs of the trainer's surroundings."""

    data: bytes
    buffers: list[NDArray[np.uint8]]
    folder: str
    path: list[str]
    variables: dict[str, str]


class SerializedResult(NamedTuple):
    """A result or an exception. Large arrays stay out of the pickle, so the object store takes them as they are."""

    failed: bool
    data: bytes
    arrays: list[NDArray[Any]]


def serialize(codec: Codec, value: Any, *, failed: bool = False) -> SerializedResult:
    arrays: list[NDArray[Any]] = []

    def place(array: NDArray[Any]) -> tuple[Any, ...]:
        order = memory_order(array)
        arrays.append(np.ascontiguousarray(array.transpose(order)))
        return len(arrays) - 1, np.argsort(order).tolist()

    return SerializedResult(failed, codec.dumps(value, place), arrays)


def view(codec: Codec, serialized: SerializedResult) -> Any:
    return codec.loads(serialized.data, lambda index, axes: serialized.arrays[index].transpose(axes))


def deserialize(codec: Codec, serialized: SerializedResult, buffers: Buffers[Buffer]) -> Any:
    """Copies the arrays: those in the object store are read-only, and a kept batch must not fill it."""

    def fetch(index: int, axes: list[int]) -> NDArray[Any]:
        stored = serialized.arrays[index]
        array = buffers.empty(stored.shape, stored.dtype)
        np.copyto(array, stored)
        return array.transpose(axes)

    try:
        return codec.loads(serialized.data, fetch)
    finally:
        buffers.end_task()


def _start_worker(first: int, payload: WorkerPayload, index: int) -> None:
    current().worker = first + index
    with payload.starting(first + index):
        if payload.init is not None:
            payload.init(first + index)


class _Turns:
    """Ray delivers an asynchronous actor's calls in any order, but the batch that is needed first must start first."""

    def __init__(self) -> None:
        self._next = 0
        self._moved = asyncio.Condition()

    async def take(self, turn: int) -> None:
        async with self._moved:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TURN_SECONDS):
                    await self._moved.wait_for(lambda: self._next >= turn)
            self._next = max(self._next, turn + 1)
            self._moved.notify_all()


class Host:
    async def start(
        self, host_payload: HostPayload, first: int, workers: int, timeout: float | None
    ) -> SerializedResult | None:
        """Starts workers `first` to `first + workers - 1`. Returns the reason if that cannot be done."""
        self._turns = _Turns()
        try:
            _adopt_environment(host_payload)
            payload = load_payload(host_payload.data, [buffer.copy() for buffer in host_payload.buffers])
            self._job = payload.job
            self._codec = Codec(payload.classes, in_trainer=False)
            self._pool = ProcessPool(payload.job, workers, timeout, functools.partial(_start_worker, first, payload))
        except Exception as cause:
            remedy = "Every machine needs the dataset's modules and files; Ray's `runtime_env` can ship code"
            return serialize(Codec((), in_trainer=False), start_failed(cause, remedy), failed=True)
        return None

    async def ping(self) -> None:
        pass

    async def run(self, turn: int, body: bytes) -> SerializedResult:
        """Runs a task, or a part of one. `turn` counts this host's calls."""
        await self._turns.take(turn)
        return await self._run(body, ())

    async def join(self, body: bytes, *parts: SerializedResult) -> SerializedResult:
        """Finishes a task from the results of its parts."""
        for part in parts:
            if part.failed:
                return part
        return await self._run(body, parts)

    async def _run(self, body: bytes, parts: tuple[SerializedResult, ...]) -> SerializedResult:
        try:
            task = self._codec.loads(body)
            if parts:
                results = [view(self._codec, part) for part in parts]
                task = cast(Divisible, self._job).join(task, results)
            future = self._pool.submit(task)
            # `asyncio.wrap_future` cannot carry a StopIteration.
            loop, done = asyncio.get_running_loop(), asyncio.Event()
            future.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set))
            await done.wait()
            return serialize(self._codec, future.result())
        except Exception as error:
            return serialize(self._codec, error, failed=True)


def _adopt_environment(host_payload: HostPayload) -> None:
    """Takes over the trainer's folder and import path where this machine has them. Its own variables win."""
    if os.path.isdir(host_payload.folder):
        os.chdir(host_payload.folder)
    sys.path += [entry for entry in host_payload.path if entry not in sys.path and os.path.exists(entry or ".")]
    for name, value in host_payload.variables.items():
        os.environ.setdefault(name, value)
