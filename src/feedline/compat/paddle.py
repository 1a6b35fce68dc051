"""The two loaders of Paddle's automatic parallelism. Importing this does not import Paddle."""

import abc
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any, Self

import numpy as np

from feedline._checks import check_int, check_optional_int
from feedline.compat._paddle_batches import Collation, FieldCollation, FieldSplit, NeededRows, fields_of
from feedline.dataset._dataset import Dataset
from feedline.errors import ConfigError
from feedline.loader._loader import Loader
from feedline.plan._types import Ids
from feedline.sources._iterable import from_varying_iterable
from feedline.sources._sequence import from_sequence
from feedline.topology._detect import detect
from feedline.workers.serialization._variables import SentValues

__all__ = ["DistributedDataLoader", "DistributedDataLoaderBase", "DistributedDataLoaderFromGenerator"]


class DistributedDataLoaderBase(abc.ABC):
    @abc.abstractmethod
    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError


class DistributedDataLoader(DistributedDataLoaderBase):
    """Batches of `batch_size` rows for each rank, in the order of Paddle's `DistributedBatchSampler`."""

    def __init__(
        self,
        dataset: Any,
        feed_list: Sequence[Any] | None = None,
        places: Any = None,
        return_list: bool = True,
        batch_size: int | None = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        num_workers: int = 0,
        use_buffer_reader: bool = True,
        use_shared_memory: bool = True,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        epochs: int = 1,
        steps_per_epoch: int | None = None,
        split_data: bool = True,
        data_parallel_world_size: Sequence[int] = [],
        data_parallel_rank: Sequence[int] = [],
    ) -> None:
        self.dataset, self.feed_list, self.places, self.return_list = dataset, feed_list, places, return_list
        self.batch_size, self.shuffle, self.drop_last = check_optional_int("batch_size", batch_size), shuffle, drop_last
        self.collate_fn, self.num_workers = collate_fn, check_int("num_workers", num_workers, least=0)
        self.use_buffer_reader, self.use_shared_memory = use_buffer_reader, use_shared_memory
        self.timeout, self.worker_init_fn = timeout, worker_init_fn
        self.epochs, self.steps_per_epoch, self.split_data = epochs, steps_per_epoch, split_data
        self.dp_world_sizes, self.dp_ranks = data_parallel_world_size, data_parallel_rank

        cuts = _checked_cuts(data_parallel_world_size, data_parallel_rank)
        self.batch_sampler: _BatchSampler | None = None
        if self.batch_size is not None:
            if _is_iterable(dataset):
                raise ConfigError("an iterable dataset needs batch_size=None, or DistributedDataLoaderFromGenerator")
            rank, world = (cuts.ranks[0], cuts.worlds[0]) if cuts.worlds else detect()
            self.batch_sampler = _BatchSampler(len(dataset), self.batch_size, world, rank, shuffle, drop_last)
        self._passes = _Passes(self._make_loader, _one_place(places), [dataset, collate_fn] if num_workers else [])

    def __len__(self) -> int:
        if steps := _positive(self.steps_per_epoch):
            return steps
        return len(_as_dataset(self.dataset) if self.batch_sampler is None else self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        sampler = self.batch_sampler
        next_epoch = sampler._next_epoch if sampler is not None and sampler.shuffle else None
        batches = self._passes.take(_positive(self.steps_per_epoch), next_epoch)
        names = _names(self.feed_list)
        if self.return_list or not names:
            return batches
        return ([_feed(names, batch)] for batch in batches)

    def __call__(self) -> Iterator[Any]:
        return iter(self)

    def _make_loader(self, **delivery: Any) -> Loader | None:
        data, sampler = _as_dataset(self.dataset), self.batch_sampler
        if sampler is not None and not len(sampler):
            return None
        return Loader(
            data if sampler is None else data.order(sampler._order),
            self.batch_size or 1,
            rank=0 if sampler is None else sampler.local_rank,
            world_size=1 if sampler is None else sampler.nranks,
            tail="drop" if self.drop_last else "keep",
            collate=Collation(self.collate_fn, sampler is not None),
            timeout=self.timeout or None,
            worker_init=self.worker_init_fn if self.num_workers else None,
            **_processes(self.num_workers),
            **delivery,
        )


class DistributedDataLoaderFromGenerator(DistributedDataLoaderBase):
    """This rank's piece of each field of unshuffled global batches. A loop yields `acc_steps` batches for each step."""

    def __init__(
        self,
        dataset: Any,
        feed_list: Sequence[Any] | None = None,
        capacity: int | None = None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = False,
        use_multiprocess: bool = False,
        drop_last: bool = True,
        places: Any = None,
        batch_size: int | None = 1,
        epochs: int = 1,
        steps_per_epoch: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        split_data: bool = True,
        data_parallel_world_size: Sequence[int] = [],
        data_parallel_rank: Sequence[int] = [],
        acc_steps: int = 1,
    ) -> None:
        self.dataset, self.feed_list, self.capacity = dataset, feed_list, check_optional_int("capacity", capacity)
        self.use_double_buffer, self.iterable, self.return_list = use_double_buffer, iterable, return_list
        self.use_multiprocess, self.drop_last, self.places = use_multiprocess, drop_last, places
        self.batch_size, self.acc_steps = (
            check_optional_int("batch_size", batch_size),
            check_int("acc_steps", acc_steps),
        )
        self.epochs, self.steps_per_epoch, self.collate_fn = epochs, steps_per_epoch, collate_fn
        self.split_data, self.dp_world_sizes, self.dp_ranks = split_data, data_parallel_world_size, data_parallel_rank

        cuts = _checked_cuts(data_parallel_world_size, data_parallel_rank)
        if feed_list and cuts.worlds and len(feed_list) != len(cuts.worlds):
            raise ConfigError(
                f"feed_list has {len(feed_list)} entries and data_parallel_world_size has {len(cuts.worlds)}; "
                "give both one entry for each field"
            )
        self._cuts = cuts if split_data else FieldSplit()
        self._size = None if _is_iterable(dataset) else len(dataset)
        # A collate function may pad or mix across the batch, so only the default one can do without the other rows.
        self._cuts_samples = self.batch_size is not None and collate_fn is None and bool(self._cuts.worlds)
        if self._cuts_samples:
            for field in range(len(cuts.worlds)):
                cuts.kept(field, self.batch_size or 1)
        self.steps = _positive(steps_per_epoch)
        if self.steps is None and self._size is not None:
            self.steps = self._size // (self.batch_size or 1) // self.acc_steps
        # Paddle's tuner passes every GPU that it sees, and the original ignores them.
        place = None if isinstance(places, list | tuple) and len(places) > 1 else _one_place(places)
        self._passes = _Passes(self._make_loader, place, [dataset, collate_fn] if use_multiprocess else [])
        self._batches: Iterator[Any] | None = None

    @property
    def index_sampler(self) -> Any:
        """The indices of each global batch; for an iterable dataset, an endless run of placeholders."""
        if self._size is None:
            return _Placeholders(self.batch_size or 1)
        if self.batch_size is None:
            return list(range(self._size))
        return _BatchSampler(self._size, self.batch_size, 1, 0, False, self.drop_last)

    def __iter__(self) -> Self:
        self._batches = self._passes.take(None if self.steps is None else self.steps * self.acc_steps)
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            return next(iter(self))
        return next(self._batches)

    def _make_loader(self, **delivery: Any) -> Loader | None:
        size, batch_size, data = self._size, self.batch_size or 1, self.dataset
        if size is not None and size < (batch_size if self.drop_last else 1):
            return None
        if size is not None and self._cuts_samples:
            data = NeededRows(data, size, batch_size, self._cuts)
        workers = _processes(int(self.use_multiprocess))
        if self.capacity and not self.use_multiprocess:
            workers |= {"workers": 1, "backend": "thread"}
        whole_batch = Collation(self.collate_fn, self.batch_size is not None)
        return Loader(
            _as_dataset(data),
            batch_size,
            rank=0,
            world_size=1,
            tail="drop" if self.drop_last else "keep",
            collate=FieldCollation(whole_batch, self._cuts, _names(self.feed_list)),
            prefetch=self.capacity,
            timeout=None,
            **workers,
            **delivery,
        )


class _Passes:
    """Runs a loader from the start of a pass. It is made at first use, by when the caller has imported Paddle."""

    def __init__(self, make: Callable[..., Loader | None], place: Any, sent: Sequence[Any]) -> None:
        """`sent` is what worker processes hold copies of."""
        self._make, self._place, self._sent = make, place, sent
        self._values = SentValues(sent)
        self._loader: Loader | None = None
        self._begun = 0

    def take(self, count: int | None, next_epoch: Callable[[], int] | None = None) -> Iterator[Any]:
        """One pass, or `count` batches from as many passes as that takes."""
        if self._loader is None:
            paddle = sys.modules.get("paddle")
            # A static program is fed with arrays.
            eager = paddle is not None and paddle.in_dynamic_mode()
            self._loader = self._make(output="paddle", device=self._place) if eager else self._make()
        elif self._values.changed():
            self._loader.close()  # Paddle starts new workers for each loop, so programs count on their seeing changes
        self._values = SentValues(self._sent)
        left = count
        while self._loader is not None and left != 0:
            self._loader.set_epoch(self._begun if next_epoch is None else next_epoch())
            self._begun += 1
            before = left
            for batch in self._loader:
                yield batch
                if left is not None and not (left := left - 1):
                    return
            if left == before:
                break
        if left:
            raise ConfigError("steps_per_epoch cannot be met, because the dataset gives no batch")


class _BatchSampler:
    """This rank's lists of indices."""

    def __init__(self, size: int, batch_size: int, nranks: int, rank: int, shuffle: bool, drop_last: bool) -> None:
        self.batch_size, self.nranks, self.local_rank = batch_size, nranks, rank
        self.shuffle, self.drop_last, self.epoch = shuffle, drop_last, 0
        self.num_samples = -(-size // nranks)
        self.total_size = self.num_samples * nranks
        self._size = size

    def set_epoch(self, epoch: int) -> None:
        self.epoch = check_int("epoch", epoch, least=0)

    def __len__(self) -> int:
        return (self.num_samples + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size

    def __iter__(self) -> Iterator[list[int]]:
        order, stride = self._order(self._next_epoch()), self.batch_size * self.nranks
        for start in range(0, len(self) * stride, stride):
            yield order[start : start + stride].reshape(self.nranks, -1)[self.local_rank].tolist()

    def _next_epoch(self) -> int:
        epoch = self.epoch
        self.epoch += bool(self.shuffle)
        return epoch

    def _order(self, epoch: int, _: object = None) -> Ids:
        """The indices of all ranks together."""
        order = np.arange(self.total_size, dtype=np.int64) % max(self._size, 1)
        if self.shuffle:
            np.random.RandomState(epoch).shuffle(order)
        return order


class _Placeholders:
    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size

    def __iter__(self) -> Iterator[list[None]]:
        while True:
            yield [None] * self.batch_size


def _checked_cuts(worlds: Sequence[int], ranks: Sequence[int]) -> FieldSplit:
    if not (isinstance(worlds, Sized) and isinstance(ranks, Sized) and len(worlds) == len(ranks)):
        raise ConfigError(
            f"data_parallel_world_size={worlds} and data_parallel_rank={ranks} must be lists, and equally long"
        )
    cuts = FieldSplit(
        tuple(check_int("data_parallel_world_size", world) for world in worlds),
        tuple(check_int("data_parallel_rank", rank, least=0) for rank in ranks),
    )
    for index, (world, rank) in enumerate(zip(cuts.worlds, cuts.ranks, strict=True)):
        if rank >= world:
            raise ConfigError(f"data_parallel_rank[{index}]={rank} is outside a world of {world}; use 0 to {world - 1}")
    return cuts


def _is_iterable(dataset: Any) -> bool:
    # Paddle's and torch's `IterableDataset` inherit a `__getitem__` that only raises.
    named = any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__)
    return named or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"))


def _as_dataset(dataset: Any) -> Dataset:
    return from_varying_iterable(dataset) if _is_iterable(dataset) else from_sequence(dataset)


def _processes(count: int) -> dict[str, Any]:
    """As in Paddle, samples draw from the trainer's generators, or from a seed that NumPy's gives the workers."""
    if not count:
        return {"workers": 0, "seed_globals": False}
    return {"workers": count, "backend": "process", "seed": int(np.random.randint(2**31))}


def _positive(steps: int | None) -> int | None:
    return check_int("steps_per_epoch", steps) if steps is not None and steps > 0 else None


def _one_place(places: Any) -> Any:
    if not isinstance(places, list | tuple):
        return places
    if len(places) > 1:
        raise ConfigError(f"places={places!r} names several devices; name this rank's, or use fl.Loader(device=[...])")
    return places[0] if places else None


def _names(feed_list: Sequence[Any] | None) -> tuple[str, ...]:
    return tuple(str(getattr(feed, "name", feed)) for feed in feed_list or ())


def _arrays_in(node: Any) -> list[Any]:
    if isinstance(node, list | tuple | Mapping):
        return [array for child in fields_of(node, ()) for array in _arrays_in(child)]
    return [node] if hasattr(node, "shape") else []


def _feed(names: tuple[str, ...], batch: Any) -> dict[str, Any]:
    fields = fields_of(batch, names)
    # Paddle feeds the arrays at any depth, as in a sample `((first, second), label)`, and leaves out text.
    if len(arrays := _arrays_in(fields)) == len(names):
        fields = arrays
    if len(fields) != len(names):
        raise ConfigError(f"the data has {len(fields)} fields and feed_list has {len(names)}; make them match")
    return dict(zip(names, fields, strict=True))
