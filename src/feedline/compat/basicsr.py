"""BasicSR's sampler for iteration-based training on small data."""

import math
from collections.abc import Callable, Mapping, Sized
from typing import Any

import numpy as np

from feedline._checks import check_amount
from feedline._optional import require
from feedline.compat._resumable import ResumableSampler, resolve_replicas
from feedline.errors import ConfigError
from feedline.plan._types import Ids

__all__ = ["EnlargedSampler"]


class EnlargedSampler(ResumableSampler):
    """Gives this rank its share of `ratio` shuffled copies of `dataset`, in BasicSR's order."""

    def __init__(self, dataset: Sized, num_replicas: int | None, rank: int | None, ratio: float = 1) -> None:
        super().__init__()
        require("torch", "EnlargedSampler", extra="torch")
        if not isinstance(dataset, Sized):
            raise ConfigError(f"EnlargedSampler needs a dataset with a length, and a {type(dataset).__name__} has none")
        if len(dataset) == 0:
            raise ConfigError("the dataset is empty, so there is nothing to sample; check its path and filters")
        if not check_amount("ratio", ratio):
            raise ConfigError("ratio=0 leaves nothing to sample; use a positive number")
        self.dataset = dataset
        self.num_replicas, self.rank = resolve_replicas(num_replicas, rank)
        self.epoch = 0
        self.num_samples = math.ceil(len(dataset) * ratio / self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas
        self._loaded: Mapping[str, Any] | None = None
        self._has_resumed = False

    def __len__(self) -> int:
        return self.num_samples

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next pass go on where `state_dict` was taken."""
        super().load_state_dict(state_dict)
        self._loaded = dict(state_dict)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next pass. Naming the current epoch keeps a loaded position."""
        super().set_epoch(epoch)
        # BasicSR's prefetchers open a pass when they are made, and drop it with what its workers have drawn. That
        # happens once, before the training loop's first call here; a loader may load the state again in each pass.
        if self._loaded is not None and not self._has_resumed:
            self._has_resumed = True
            if self._loaded["epoch"] == self.epoch:
                super().load_state_dict(self._loaded)

    def _settings(self) -> dict[str, Any]:
        return {"samples": len(self.dataset), "total_size": self.total_size}

    def _rounds(self, start: int) -> int:
        return -((start - self.total_size) // self.num_replicas)

    def _order(self) -> Callable[[Ids], Ids]:
        torch = require("torch", "EnlargedSampler", extra="torch")
        samples, total = len(self.dataset), self.total_size
        # torch draws the same permutation for either type, and the narrow one halves the table.
        dtype = torch.int32 if total < 2**31 else torch.int64
        generator = torch.Generator().manual_seed(self.epoch)
        table = torch.randperm(total, generator=generator, dtype=dtype, device="cpu").numpy()
        return lambda positions: table[positions % total].astype(np.int64) % samples
