"""Notices a Lightning strategy under which some ranks must take the same rows."""

import inspect
import sys

from feedline.errors import ConfigError

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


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
