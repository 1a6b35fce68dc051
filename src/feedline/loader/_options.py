"""A loader's arguments, checked and with their defaults settled, and the schedule that they give on a topology."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

from feedline._checks import check_amount, check_callable, check_choice, check_int, check_optional_int
from feedline.collation._pad import PadCollate
from feedline.dataset._dataset import Dataset
from feedline.dataset._stream import Stream
from feedline.delivery._open import make_delivery
from feedline.errors import ConfigError
from feedline.plan._mesh import Mesh
from feedline.schedule._base import FixedSchedule, Schedule
from feedline.schedule._stream import StreamSchedule
from feedline.topology._detect import cpu_share
from feedline.topology._shard import ShardSpec, find_shard_spec

_SIZES = ("batch_size", "global_batch_size", "global_batch_tokens")


@dataclasses.dataclass
class LoaderOptions:
    dataset: Dataset
    batch_size: int | None
    global_batch_size: int | None
    global_batch_tokens: int | None
    accumulate: int
    seed: int
    tail: str
    steps_per_epoch: int | None
    collate: Callable[[list[Any]], Any] | None
    with_info: bool
    rank: int | None
    world_size: int | None
    mesh: Any
    split_by: Any
    workers: int | None
    backend: str
    prefetch: int | None
    timeout: float | None
    worker_init: Callable[[int], object] | None
    seed_globals: Any
    on_error: str
    max_errors: int
    output: str
    device: Any

    def __post_init__(self) -> None:
        self._check_values()
        self._settle_backend()
        delivery = make_delivery(self.output, self.device)
        delivery.close()
        self._sharded_device = delivery.ranks is not None
        given = (self.rank, self.world_size, self.mesh, self.split_by)
        if self._sharded_device and any(value is not None for value in given):
            raise ConfigError(
                "a JAX sharding already says how rows are split; drop rank, world_size, mesh and split_by"
            )
        # A topology that is given is checked now; one that is detected waits for its launcher.
        if self.mesh is not None:
            if not isinstance(self.mesh, Mesh) or self.mesh._rank is not None or self.rank is not None:
                self._global_batch(self.shard_spec())
        elif self.rank is not None or self.world_size is not None or self._sharded_device:
            self._global_batch(self.shard_spec())

    def _check_values(self) -> None:
        given = [name for name in _SIZES if getattr(self, name) is not None]
        if len(given) != 1:
            raise ConfigError(f"give exactly one of {', '.join(_SIZES)}; got {' and '.join(given) or 'none'}")
        for name in (*_SIZES, "steps_per_epoch"):
            setattr(self, name, check_optional_int(name, getattr(self, name)))
        self.accumulate = check_int("accumulate", self.accumulate)
        self.seed = check_int("seed", self.seed, least=0)
        if self.seed >= 2**64:
            raise ConfigError(f"seed={self.seed} must be below 2**64")
        self.workers = check_optional_int("workers", self.workers, least=0)
        self.prefetch = check_optional_int("prefetch", self.prefetch, least=0)
        self.max_errors = check_int("max_errors", self.max_errors, least=0)
        self.timeout = None if self.timeout is None else check_amount("timeout", self.timeout) or None
        check_choice("tail", self.tail, ("keep", "drop", "pad"))
        check_choice("on_error", self.on_error, ("raise", "replace"))
        check_choice("backend", self.backend, ("auto", "thread", "process", "ray"))
        if self.seed_globals not in (None, True, False):
            raise ConfigError(f"seed_globals={self.seed_globals!r} must be True, False or None; the seed is seed=")
        if self.tail == "pad" and not self.with_info:
            raise ConfigError('tail="pad" adds copies of rows; pass with_info=True, so that info.valid marks them')
        for name in ("collate", "worker_init"):
            if getattr(self, name) is not None:
                check_callable(name, getattr(self, name))

    @property
    def runs_user_code(self) -> bool:
        return self.dataset._content.needs_seeds or not isinstance(self.collate, PadCollate | None)

    def _settle_backend(self) -> None:
        if self.workers == 0:
            self.backend = "inline"
        elif self.backend == "auto":
            heavy = self.dataset._content.holds_gil
            self.backend = "process" if self.runs_user_code or heavy else "thread"
        elif self.backend == "thread" and self.seed_globals:
            raise ConfigError(
                "seed_globals=True cannot work on threads, which share the global generators; "
                'use backend="process", or draw from the rng that random_map passes'
            )
        self.seed_globals = self.seed_globals in (None, True) and self.runs_user_code and self.backend != "thread"

    def worker_count(self) -> int:
        if self.workers is not None:
            return self.workers
        if self.backend == "ray":
            from feedline.workers.ray._pool import default_workers

            return default_workers(self.shard_spec().ranks)
        return cpu_share()

    def shard_spec(self) -> ShardSpec:
        """This process's part of each step, on the topology as it is now."""
        if not self._sharded_device:
            return find_shard_spec(self.rank, self.world_size, self.mesh, self.split_by, self.accumulate)
        delivery = make_delivery(self.output, self.device)
        return ShardSpec(0, delivery.ranks or 1, self.accumulate, addressed=delivery.addressed)

    def _global_batch(self, shard_spec: ShardSpec) -> int:
        """0 under a token budget."""
        shares = shard_spec.ranks * shard_spec.accumulate
        if self.global_batch_size is None:
            return (self.batch_size or 0) * shares
        described = f"{shard_spec.ranks} data ranks" + (
            f" x accumulate={shard_spec.accumulate}" if shard_spec.accumulate > 1 else ""
        )
        if self.global_batch_size < shares:
            raise ConfigError(
                f"global_batch_size={self.global_batch_size} is smaller than the {described}; use at least {shares}"
            )
        if self._sharded_device and self.global_batch_size % shares:
            raise ConfigError(
                f"a JAX sharding needs equal shares, and global_batch_size={self.global_batch_size} does not divide "
                f"among its {described}; use a multiple of {shares}"
            )
        return self.global_batch_size

    def schedule(self, shard_spec: ShardSpec) -> Schedule:
        data = self.dataset if self.steps_per_epoch is None else self.dataset.repeat()
        common = (data._content.fingerprint(), self.seed, self.steps_per_epoch)
        if self.global_batch_tokens is not None:
            from feedline.schedule._pooled import TokenSchedule

            return TokenSchedule(data, *common, self.global_batch_tokens, self.tail)
        batch = self._global_batch(shard_spec)
        if isinstance(data._order, Stream):
            return StreamSchedule(data._order, *common, batch, self.tail, replacements=self.on_error == "replace")
        return FixedSchedule(data._order, *common, batch, self.tail)


def warn_of_surprises(schedule: Schedule, shard_spec: ShardSpec) -> None:
    """Says up front what this topology does to the steps."""
    shares, size, messages = shard_spec.ranks * shard_spec.accumulate, schedule.order.size, []
    if schedule.is_empty():
        messages.append(f"the dataset's {size} samples make no step, so the loader yields nothing")
    elif isinstance(schedule, FixedSchedule):
        if schedule.batch % shares:
            messages.append(
                f"global_batch_size={schedule.batch} does not divide into {shares} shares, so batches differ by a row; "
                "scale the loss by info.global_rows"
            )
        left = 0 if size is None else (size - schedule.anchor.position) % schedule.batch or size % schedule.batch
        if schedule.tail == "keep" and 0 < left < shares and shard_spec.addressed is None:
            messages.append(
                f"an epoch's last step has {left} rows for {shares} shares, so some batches will have zero rows; "
                'use tail="pad" or tail="drop" if the training step cannot take them'
            )
    if 0 < schedule.order.lanes < shard_spec.ranks:
        messages.append(
            f"{shard_spec.ranks} data ranks share {schedule.order.lanes} lanes, so together they read the data about "
            f"{shard_spec.ranks / schedule.order.lanes:.3g} times a pass; give shuffle() more lanes"
        )
    for message in messages:
        warnings.warn(message, stacklevel=5)
