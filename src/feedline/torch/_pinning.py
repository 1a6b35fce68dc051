"""Pins finished batches on a thread of their own, so that the trainer does not wait for the copy."""

from concurrent.futures import Future
from typing import Any

import torch

from feedline.delivery._copy_thread import allow_graph_capture, use_one_torch_thread
from feedline.torch._fetch import FetchResult
from feedline.torch._internals import pin_memory
from feedline.workers._future import new_future
from feedline.workers._threads import ThreadPool


class _PinJob:
    def __init__(self, device: str | None) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        self._index = self._module.current_device() if hasattr(self._module, "current_device") else None

    def start(self, worker: int) -> None:
        use_one_torch_thread()
        # A new thread starts on device 0, where every rank would then build a context.
        if self._index is not None:
            self._module.set_device(self._index)
        if self._module is torch.cuda:
            allow_graph_capture()

    def __call__(self, task: "Future[Any]") -> Any:
        loaded = task.result()
        if not isinstance(loaded, FetchResult):
            return loaded
        return loaded._replace(batch=pin_memory(loaded.batch, self._device))

    def blame(self, task: Any, stage: int, sample: int) -> str:
        return "pinning a batch"


class Pinner:
    def __init__(self, device: str | None) -> None:
        job = _PinJob(device)
        self._pool = ThreadPool(job, 1, None, job.start)

    def after(self, loading: "Future[Any]") -> "Future[Any]":
        """A future for the pinned form of what `loading` gives."""
        pinned = new_future()

        def finish(pinning: "Future[Any]") -> None:
            try:
                pinned.set_result(pinning.result())
            except Exception as error:
                pinned.set_exception(error)

        loading.add_done_callback(lambda done: self._pool.submit(done).add_done_callback(finish))
        return pinned

    def close(self) -> None:
        self._pool.close()
