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
from feedline.workers.serialization._payload import Cargo, unship

_TURN_SECONDS = 2.0  # how long a call that Ray may have lost holds up those after it


@dataclasses.dataclass
class Shipment:
    """The pickled job, and what it needs of the trainer's surroundings."""

    data: bytes
    buffers: list[NDArray[np.uint8]]
    folder: str
    path: list[str]
    variables: dict[str, str]


class Parcel(NamedTuple):
    """A result or an exception. Large arrays stay out of the pickle, so the object store takes them as they are."""

    failed: bool
    data: bytes
    arrays: list[NDArray[Any]]


def wrap(codec: Codec, value: Any, *, failed: bool = False) -> Parcel:
    arrays: list[NDArray[Any]] = []

    def place(array: NDArray[Any]) -> tuple[Any, ...]:
        order = memory_order(array)
        arrays.append(np.ascontiguousarray(array.transpose(order)))
        return len(arrays) - 1, np.argsort(order).tolist()

    return Parcel(failed, codec.dumps(value, place), arrays)


def view(codec: Codec, parcel: Parcel) -> Any:
    return codec.loads(parcel.data, lambda index, axes: parcel.arrays[index].transpose(axes))


def unwrap(codec: Codec, parcel: Parcel, buffers: Buffers[Buffer]) -> Any:
    """Copies the arrays: those in the object store are read-only, and a kept batch must not fill it."""

    def fetch(index: int, axes: list[int]) -> NDArray[Any]:
        stored = parcel.arrays[index]
        array = buffers.empty(stored.shape, stored.dtype)
        np.copyto(array, stored)
        return array.transpose(axes)

    try:
        return codec.loads(parcel.data, fetch)
    finally:
        buffers.end_task()


def _start_worker(first: int, cargo: Cargo, index: int) -> None:
    current().worker = first + index
    with cargo.starting(first + index):
        if cargo.init is not None:
            cargo.init(first + index)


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
    async def start(self, shipment: Shipment, first: int, workers: int, timeout: float | None) -> Parcel | None:
        """Starts workers `first` to `first + workers - 1`. Returns the reason if that cannot be done."""
        self._turns = _Turns()
        try:
            _settle(shipment)
            cargo = unship(shipment.data, [buffer.copy() for buffer in shipment.buffers])
            self._job = cargo.job
            self._codec = Codec(cargo.classes, in_trainer=False)
            self._pool = ProcessPool(cargo.job, workers, timeout, functools.partial(_start_worker, first, cargo))
        except Exception as cause:
            remedy = "Every machine needs the dataset's modules and files; Ray's `runtime_env` can ship code"
            return wrap(Codec((), in_trainer=False), start_failed(cause, remedy), failed=True)
        return None

    async def ping(self) -> None:
        pass

    async def run(self, turn: int, body: bytes) -> Parcel:
        """Runs a task, or a part of one. `turn` counts this host's calls."""
        await self._turns.take(turn)
        return await self._run(body, ())

    async def join(self, body: bytes, *parts: Parcel) -> Parcel:
        """Finishes a task from the results of its parts."""
        for part in parts:
            if part.failed:
                return part
        return await self._run(body, parts)

    async def _run(self, body: bytes, parts: tuple[Parcel, ...]) -> Parcel:
        try:
            task = self._codec.loads(body)
            if parts:
                results = [view(self._codec, part) for part in parts]
                task = cast(Divisible, self._job).joined(task, results)
            future = self._pool.submit(task)
            # `asyncio.wrap_future` cannot carry a StopIteration.
            loop, done = asyncio.get_running_loop(), asyncio.Event()
            future.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set))
            await done.wait()
            return wrap(self._codec, future.result())
        except Exception as error:
            return wrap(self._codec, error, failed=True)


def _settle(shipment: Shipment) -> None:
    """Takes over the trainer's folder and import path where this machine has them. Its own variables win."""
    if os.path.isdir(shipment.folder):
        os.chdir(shipment.folder)
    sys.path += [entry for entry in shipment.path if entry not in sys.path and os.path.exists(entry or ".")]
    for name, value in shipment.variables.items():
        os.environ.setdefault(name, value)
