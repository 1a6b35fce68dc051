"""Notices what Accelerate does to a loader or a sampler. It tells them nothing, so it is sought among the callers."""

import inspect
import sys
import warnings

_ACCELERATE = "accelerate.data_loader"
_SHARDING_MODULES = (_ACCELERATE, "feedline.torch._drop_in_feeds")


def is_asked_by(module: str) -> bool:
    """Whether the function that calls this was itself called from `module`."""
    return sys._getframe(2).f_globals.get("__name__") == module


def warn_if_passed_to_prepare() -> None:
    caller = sys._getframe(1).f_back
    if caller and (caller.f_globals.get("__name__"), caller.f_code.co_name) == ("accelerate.accelerator", "prepare"):
        warnings.warn(
            "accelerator.prepare leaves a fl.Loader as it is: Accelerate will not move its batches, see its epochs "
            "end, gather its short steps or save its state; use feedline.torch.prepare(accelerator, loader)",
            stacklevel=4,
        )


def _count_shards(owner: object) -> int:
    """Of a sharding sampler or dataset, or of a loader that holds one or dispatches batches."""
    parts = [owner, *(getattr(owner, name, None) for name in ("state", "batch_sampler", "sampler"))]
    return max(getattr(part, "num_processes", 1) for part in parts)


def warn_if_sharded_again(ranks: int, name: str, remedy: str) -> None:
    """A worker that was forked has its trainer's callers too."""
    frame = inspect.currentframe() if ranks > 1 and _ACCELERATE in sys.modules else None
    while frame is not None:
        is_sharding = frame.f_globals.get("__name__") in _SHARDING_MODULES
        if is_sharding and (shards := _count_shards(frame.f_locals.get("self"))) > 1:
            warnings.warn(
                f"the data is sharded twice, so samples are left out: this {name} gives one of {ranks} ranks its "
                f"share, and the prepared loader around it divides that among {shards} processes; {remedy}",
                stacklevel=3,
            )
            return
        frame = frame.f_back
