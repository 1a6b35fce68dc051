"""Notices what Lightning does that would give a loader's user the wrong rows."""

import inspect
import sys
import warnings
from collections.abc import Callable

from feedline.errors import ConfigError

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def warn_if_lightning_read_ahead(is_inside_unsized: Callable[[], bool], remedy: str) -> None:
    """For a loader's `state_dict`. Only under Lightning is it asked whether it is inside an epoch of no length."""
    if str(sys._getframe(2).f_globals.get("__name__")).startswith(_PACKAGES) and is_inside_unsized():
        warnings.warn(
            "Lightning reads one batch ahead of a loader that has no length, so a resume from this checkpoint "
            f"would leave that batch out; {remedy}",
            stacklevel=3,
        )


def check_lightning_strategy(world_size: int) -> None:
    """Lightning tells only torch's `DataLoader` of its data ranks, so its trainer is sought among the callers."""
    frame = inspect.currentframe() if world_size > 1 and any(name in sys.modules for name in _PACKAGES) else None
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_PACKAGES) and "trainer" in frame.f_code.co_varnames:
            mesh = getattr(getattr(frame.f_locals.get("trainer"), "strategy", None), "_device_mesh", None)
            if mesh is not None and "tensor_parallel" in (mesh.mesh_dim_names or ()):
                if (peers := mesh["tensor_parallel"].size()) > 1:
                    raise ConfigError(
                        f"Lightning runs groups of {peers} tensor-parallel ranks, which need the same rows, and this "
                        "loader would give each its own; make it in train_dataloader() or val_dataloader() with "
                        'mesh=self.trainer.strategy.device_mesh, split_by="data_parallel"'
                    )
                return
        frame = frame.f_back
