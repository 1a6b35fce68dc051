"""Chooses a backend by name."""

from collections.abc import Callable

from feedline.errors import ConfigError
from feedline.workers._heap import keep_memory
from feedline.workers._inline import InlinePool
from feedline.workers._pool import Job, WorkerPool
from feedline.workers._threads import ThreadPool


def open_pool(
    backend: str, job: Job, *, workers: int, timeout: float | None, init: Callable[[int], object] | None = None
) -> WorkerPool:
    """Starts `workers` workers, each of which calls `init(index)` first. It does not wait for them."""
    if backend not in ("inline", "thread", "process", "ray"):
        raise ConfigError(f'backend={backend!r} is unknown; use "thread", "process" or "ray"')
    keep_memory()
    if backend == "inline" or workers == 0:
        return InlinePool(job, init)
    if backend == "process":
        from feedline.workers.process._pool import ProcessPool

        return ProcessPool(job, workers, timeout, init)
    if backend == "ray":
        from feedline.workers.ray._pool import RayPool

        return RayPool(job, workers, timeout, init)
    return ThreadPool(job, workers, timeout, init)
