"""A loader's arguments, checked and with their defaults settled, and the schedule that they give on a topology."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from feedline._checks import check_amount, check_callable, check_choice, check_flag, check_int, check_optional_int
from feedline.batching._groups import number_groups
from feedline.batching._like_samples import LikeSamples, SampleTraits
from feedline.batching._policy import FixedSize, PoolPolicy
from feedline.batching._replacements import LikeReplacements
from feedline.dataset._field_values import warn_if_listed_shuffled
from feedline.dataset._protocols import declares
from feedline.dataset._stream_stages import Gathering, is_laid_out
from feedline.delivery._open import make_delivery
from feedline.errors import ConfigError
from feedline.loader._info import KeyedBatchInfo
from feedline.loader._row_checks import require_recorded_lengths, watch_grouped_column, watch_measured_columns
from feedline.plan._mesh import Mesh
from feedline.schedule._base import Schedule
from feedline.schedule._open import make_schedule
from feedline.sources._sequence import from_sequence
from feedline.topology._machine import cpu_share
from feedline.topology._shard import ShardSpec, find_shard_spec

_SIZES = ("batch_size", "global_batch_size", "global_batch_tokens")


@dataclasses.dataclass(eq=False, repr=False)
class LoaderOptions:
    """Its fields are the parameters of `Loader`, which are declared here alone."""

    data: Any
    batch_size: int | None = None
    _: dataclasses.KW_ONLY
    global_batch_size: int | None = None
    global_batch_tokens: int | None = None
    batch_tokens: float | None = None
    count_padding: bool = False
    group_by: Any = None
    accumulate: int = 1
    seed: int = 0
    tail: str = "keep"
    steps_per_epoch: int | None = None
    collate: Callable[[list[Any]], Any] | None = None
    map_batch: Callable[[Any, KeyedBatchInfo], Any] | None = None
    with_info: bool = False
    rank: int | None = None
    world_size: int | None = None
    mesh: Any = None
    split_by: str | Sequence[str] | Mapping[Any, str | Sequence[str]] | None = None
    workers: int | None = None
    backend: str = "auto"
    prefetch: int | None = None
    timeout: float | None = 600
    worker_init: Callable[[int], object] | None = None
    seed_globals: bool | None = None
    on_error: str = "raise"
    max_errors: int = 100
    output: str = "numpy"
    device: Any = None

    def __post_init__(self) -> None:
        self.dataset = self.data = from_sequence(self.data)
        self._check_values()
        self._traits = None if self.group_by is None and self.batch_tokens is None else self._find_traits()
        content = self.dataset._content
        plain_callbacks = any(
            fn is not None and not declares(fn, "releases_gil") for fn in (self.collate, self.map_batch)
        )
        self.needs_seeds = content.needs_seeds or plain_callbacks
        self._batches_hold_gil = content.holds_gil or plain_callbacks
        chunks_hold_gil = any(isinstance(node, Gathering) and node.chunks_hold_gil for node in content.walk())
        self.chosen_backend = self._choose_backend(holds_gil=self._batches_hold_gil or chunks_hold_gil)
        self.seeded = self.seed_globals in (None, True) and self.needs_seeds and self.chosen_backend != "thread"
        delivery = make_delivery(self.output, self.device)
        delivery.close()
        self._sharded_device = delivery.ranks is not None
        given = (self.rank, self.world_size, self.mesh, self.split_by)
        if self._sharded_device and any(value is not None for value in given):
            raise ConfigError(
                "a JAX sharding already says how rows are split; drop rank, world_size, mesh and split_by"
            )
        if self._sharded_device and self.batch_tokens is not None:
            raise ConfigError(
                "a JAX sharding gives each device equally many rows, and batch_tokens does not; "
                "use a batch size, with group_by= to keep like lengths together"
            )
        # A topology that is given is checked now; one that is detected waits for its launcher.
        if self.mesh is not None:
            if not isinstance(self.mesh, Mesh) or self.mesh._rank is not None or self.rank is not None:
                self._global_batch(self.shard_spec())
        elif self.rank is not None or self.world_size is not None or self._sharded_device:
            self._global_batch(self.shard_spec())

    def _check_values(self) -> None:
        sizes = (*_SIZES, "batch_tokens")
        given = [name for name in sizes if getattr(self, name) is not None]
        if len(given) != 1:
            raise ConfigError(f"give exactly one of {', '.join(sizes)}; got {' and '.join(given) or 'none'}")
        if self.batch_tokens is not None:
            if not (limit := check_amount("batch_tokens", self.batch_tokens)):
                raise ConfigError("batch_tokens=0 must be above 0")
            self.batch_tokens = int(limit) if limit == int(limit) else limit
        if check_flag("count_padding", self.count_padding) and self.batch_tokens is None:
            raise ConfigError("count_padding=True says what batch_tokens counts; give batch_tokens= as the size")
        if self.group_by is not None and self.global_batch_tokens is not None:
            raise ConfigError("group_by cannot be combined with global_batch_tokens; use batch_tokens")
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
        for name in ("collate", "map_batch", "worker_init"):
            if getattr(self, name) is not None:
                check_callable(name, getattr(self, name))
        if isinstance(self.split_by, Mapping) and declares(self.map_batch, "_paired_fields_"):
            for name in self.split_by.keys() & vars(self.map_batch)["_paired_fields_"]:
                raise ConfigError(
                    f"Mixup needs the same rows of its images and labels, and split_by gives {name!r} rows of its own; "
                    'split all fields alike, as in split_by=("dp", "tp")'
                )

    def _find_traits(self) -> SampleTraits:
        """Also adds to `dataset` the stages that keep a batch within its group and its limit. `data` stays as given."""
        content = self.dataset._content
        if self.dataset._order.streams:
            option, needs = ("group_by", "group") if self.batch_tokens is None else ("batch_tokens", "length")
            raise ConfigError(
                f"{option} needs each sample's {needs} before it is read, which a stream cannot tell; read the files "
                "with one of the fl.read_* functions, without stream=True" + (", or pack them" * (needs == "length"))
            )
        if not isinstance(self.group_by, str | None):
            warn_if_listed_shuffled(content, "group_by", stacklevel=5)
        groups = None if self.group_by is None else number_groups(content, self.group_by)
        traits = SampleTraits(content, groups, self.batch_tokens, padded=bool(self.count_padding))
        if self.batch_tokens is not None:
            content = watch_measured_columns(require_recorded_lengths(content, "batch_tokens"))
        if groups is not None and isinstance(self.group_by, str):
            content = watch_grouped_column(content, self.group_by, groups)
        if self.on_error == "replace":
            content = LikeReplacements(content, groups)
        self.dataset = self.dataset._with_content(content)
        return traits

    def _choose_backend(self, *, holds_gil: bool) -> str:
        if self.workers == 0:
            return "inline"
        if self.backend == "auto":
            return "process" if holds_gil else "thread"
        if self.backend == "thread" and self.seed_globals:
            raise ConfigError(
                "seed_globals=True cannot work on threads, which share the global generators; "
                'use backend="process", or leave seed_globals out and draw from the rng that random_map passes'
            )
        return self.backend

    def batch_backend(self) -> str:
        """A stream's rows come back from its chunks, and to send them out again may cost more than all that is left."""
        is_built_in = self.collate is None or type(self.collate).__module__.startswith("feedline.")
        if is_laid_out(self.dataset._content) and is_built_in and self.map_batch is None:
            return "inline"  # on the planner's thread
        if (self.backend, self.chosen_backend) == ("auto", "process") and not (
            self._batches_hold_gil or self.worker_init
        ):
            return "thread"
        return self.chosen_backend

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

    def _policy(self, shard_spec: ShardSpec) -> FixedSize | PoolPolicy | LikeSamples:
        if self._traits is not None:
            width = self._global_batch(shard_spec) or shard_spec.ranks * shard_spec.accumulate
            return LikeSamples(self._traits, width, self.tail)
        if self.global_batch_tokens is None:
            return FixedSize(self._global_batch(shard_spec), self.tail)
        if self.dataset._order.streams:
            raise ConfigError("global_batch_tokens needs random access, which a stream lacks; use global_batch_size")
        from feedline.batching._token_budget import TokenBudget

        return TokenBudget(self.dataset._content, self.global_batch_tokens, self.tail)

    def schedule(self, shard_spec: ShardSpec) -> Schedule:
        return make_schedule(
            self.dataset,
            self._policy(shard_spec),
            seed=self.seed,
            steps_per_epoch=self.steps_per_epoch,
            replacements=self.on_error == "replace",
        )
