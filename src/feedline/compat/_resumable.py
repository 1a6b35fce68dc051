"""The position and state that the distributed samplers share."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from feedline._checks import check_int
from feedline.errors import ConfigError, StateError
from feedline.plan._types import Ids
from feedline.topology._accelerate import warn_if_sharded_again
from feedline.topology._detect import detect

_VERSION = 1
_CHUNK = 4096
LEAST_SEED = -(2**63)  # torch takes negative seeds, and so negative epochs


def resolve_replicas(num_replicas: int | None, rank: int | None) -> tuple[int, int]:
    """Checks both values, taking one that is `None` from the detected topology."""
    if num_replicas is None or rank is None:
        found_rank, found_replicas = detect()
        num_replicas = found_replicas if num_replicas is None else num_replicas
        rank = found_rank if rank is None else rank
    num_replicas, rank = check_int("num_replicas", num_replicas), check_int("rank", rank, least=0)
    if rank >= num_replicas:
        raise ConfigError(f"rank={rank} is out of range for num_replicas={num_replicas}; use 0 to {num_replicas - 1}")
    return num_replicas, rank


class _PassPosition:
    """How many positions of a pass all ranks together have handed out."""

    def __init__(self, position: int = 0) -> None:
        self.position = position


class ResumableSampler:
    """Deals the positions of a pass to the ranks in turn, and can go on from a saved position."""

    num_replicas: int
    rank: int
    epoch: int

    def __init__(self) -> None:
        self._progress = _PassPosition()
        self._resume_at = 0

    def _settings(self) -> dict[str, Any]:
        """Everything but the epoch that decides the order."""
        raise NotImplementedError

    def _rounds(self, start: int) -> int:
        """How many indices each rank gets from position `start` on."""
        raise NotImplementedError

    def _order(self) -> Callable[[Ids], Ids]:
        """This epoch's map from positions to indices."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[int]:
        remedy = "drop the sampler, or pass a feedline.torch.DataLoader to feedline.torch.prepare(accelerator, loader)"
        warn_if_sharded_again(self.num_replicas, type(self).__name__, remedy)
        # Each iterator counts by itself, so that an abandoned one cannot disturb the state of the newest.
        self._progress = _PassPosition(self._resume_at)
        return self._deal(self._progress, self._order())

    def _deal(self, progress: _PassPosition, order: Callable[[Ids], Ids]) -> Iterator[int]:
        # A loaded position is spent on first use, not by `iter`, which torch's DataLoader calls twice.
        self._resume_at = 0
        start, stride = progress.position, self.num_replicas
        rounds = self._rounds(start)
        for first in range(0, rounds, _CHUNK):
            positions = start + self.rank + stride * np.arange(first, min(first + _CHUNK, rounds), dtype=np.int64)
            for index in order(positions).tolist():
                progress.position += stride
                yield index
        progress.position = 0

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next pass. Naming the current epoch keeps a loaded position."""
        epoch = check_int("epoch", epoch, least=LEAST_SEED)
        if epoch != self.epoch:
            self.epoch, self._resume_at, self._progress = epoch, 0, _PassPosition()

    def state_dict(self) -> dict[str, Any]:
        """The epoch and the indices handed out in it, as JSON that is the same on every rank."""
        return {"version": _VERSION, "epoch": self.epoch, "position": self._progress.position, **self._settings()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next pass go on where `state_dict` was taken."""
        name, settings = type(self).__name__, self._settings()
        if not isinstance(state_dict, Mapping) or "version" not in state_dict:
            raise StateError(f"this is not a state from {name}.state_dict(): it has no version")
        if state_dict["version"] != _VERSION:
            raise StateError(f"the state has version {state_dict['version']!r}, and this feedline reads {_VERSION}")
        if missing := [key for key in ("epoch", "position", *settings) if key not in state_dict]:
            raise StateError(f"this is not a state from {name}.state_dict(): it lacks {', '.join(missing)}")
        epoch, position = state_dict["epoch"], state_dict["position"]
        if type(epoch) is not int or type(position) is not int or position < 0:
            raise StateError(f"the state is damaged: it has epoch={epoch!r} and position={position!r}")
        for key, value in settings.items():
            if state_dict[key] != value:
                raise StateError(
                    f"the state was saved with {key}={state_dict[key]!r}, and this {name} has {key}={value!r}; "
                    "restore that setting, or call set_epoch to start an epoch afresh"
                )
        self.epoch, self._resume_at, self._progress = epoch, position, _PassPosition(position)
