"""Warns of what is lost when Accelerate replaces a DataLoader by a copy."""

import warnings
from typing import Any

from feedline.topology._accelerate import is_asked_by
from feedline.topology._detect import detect
from feedline.torch._randomness import Randomness

_REMEDY = "use feedline.torch.prepare(accelerator, loader) in place of accelerator.prepare"


class CopyWatch:
    """Stands for `_is_accelerate_prepared`, which Accelerate reads from a loader just before it copies it."""

    def __get__(self, loader: Any, owner: object = None) -> bool:
        if loader is not None and is_asked_by("accelerate.accelerator"):
            loader._stand_in = f"a copy that accelerator.prepare made; {_REMEDY}"
            if loader._pass_history.loaded is not None:
                warnings.warn(f"Accelerate copies this DataLoader without its loaded state; {_REMEDY}", stacklevel=2)
            shares = [getattr(sampler, "num_replicas", None) for sampler in Randomness(loader).samplers]
            if detect()[1] > 1 and any(isinstance(count, int) and count > 1 for count in shares):
                warnings.warn(
                    "the data is sharded twice, so samples are left out: Accelerate shards this DataLoader again, "
                    f"though it has a distributed sampler; {_REMEDY}",
                    stacklevel=2,
                )
        return False


def warn_if_replaced(loader: Any) -> None:
    if loader._stand_in is not None:
        warnings.warn(
            f"this DataLoader's state has nothing to do with your loop, which reads {loader._stand_in}", stacklevel=3
        )
