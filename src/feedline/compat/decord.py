"""decord's loader for one process that feeds several devices, without MXNet."""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._checks import check_amount, check_choice, check_int
from feedline._ordered_map import ordered_map
from feedline.collation._default import collate
from feedline.errors import ConfigError
from feedline.report._trace import COLLATE
from feedline.workers._context import NO_SAMPLE, current
from feedline.workers._open import open_pool

__all__ = ["ShardedDataLoader", "cpu", "gpu"]

_READ = 2
_CPU, _GPU = 1, 2  # DLPack's numbers, which decord uses


@dataclass(frozen=True, repr=False)
class _Device:
    device_type: int
    device_id: int

    def __repr__(self) -> str:
        return f"{'cpu' if self.device_type == _CPU else 'gpu'}({self.device_id})"


def cpu(dev_id: int = 0) -> Any:
    """A context that names a CPU: decord's own if decord has been imported."""
    return _context(_CPU, dev_id)


def gpu(dev_id: int = 0) -> Any:
    """A context that names a GPU: decord's own if decord has been imported."""
    return _context(_GPU, dev_id)


def _context(device_type: int, dev_id: int) -> Any:
    # decord's VideoReader takes no other kind.
    kind = getattr(sys.modules.get("decord.ndarray"), "DECORDContext", _Device)
    return kind(device_type, check_int("dev_id", dev_id, least=0))


_ONE_CPU = [_Device(_CPU, 0)]


def _batchify(samples: list[Any]) -> Any:
    """As in Gluon, samples that are tuples give a list of fields."""
    first = samples[0]
    if isinstance(first, tuple):
        if any(not isinstance(sample, tuple) or len(sample) != len(first) for sample in samples):
            raise ValueError(f"the first sample is a tuple of {len(first)} fields, and another is not")
        return [_batchify(list(field)) for field in zip(*samples, strict=True)]
    if hasattr(first, "asnumpy"):  # the frames of decord's own VideoReader
        samples = [sample.asnumpy() for sample in samples]
    return collate(samples)


@dataclass(frozen=True)
class _ShardJob:
    """Loads and collates `(indices, ctx)`."""

    dataset: Any
    batchify: Callable[[list[Any]], Any]

    def __call__(self, task: tuple[list[Any], Any]) -> Any:
        (indices, ctx), context = task, current()
        samples: list[Any] = []
        try:
            for row, index in enumerate(indices):
                context.mark(_READ, row)
                samples.append(self.dataset[index, ctx])
            context.mark(COLLATE, 0)
            return self.batchify(samples)
        except Exception as error:
            place = self.blame(task, _READ if len(samples) < len(indices) else COLLATE, len(samples))
            error.add_note(f"raised by {place}")
            raise

    def blame(self, task: tuple[list[Any], Any], stage: int, sample: int) -> str:
        indices, ctx = task
        if stage == COLLATE or sample == NO_SAMPLE:
            return f"the collation of samples {', '.join(map(str, indices))} for {ctx}"
        return f"sample {indices[sample]} for {ctx}"


class ShardedDataLoader:
    """Yields each batch as a list of collated shards, one for each context that gets rows.

    `dataset` is indexed with `(index, ctx)`. Workers are threads, whatever `thread_pool` says; `prefetch` counts steps,
    and defaults to two for each worker.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        shuffle: bool = False,
        sampler: Iterable[Any] | None = None,
        last_batch: str | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        batchify_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        pin_device_id: int = 0,
        prefetch: int | None = None,
        thread_pool: bool = False,
        timeout: float = 120,
        ctx_list: Sequence[Any] = _ONE_CPU,
    ) -> None:
        if batch_sampler is not None:
            if batch_size is not None or shuffle or sampler is not None or last_batch is not None:
                raise ConfigError("batch_sampler makes the batches; drop batch_size, shuffle, sampler and last_batch")
        elif batch_size is None:
            raise ConfigError("give batch_size or batch_sampler")
        elif shuffle and sampler is not None:
            raise ConfigError("sampler decides the order; drop either sampler or shuffle=True")
        if not check_amount("timeout", timeout):
            raise ConfigError("timeout=0 gives a sample no time; use a positive number of seconds")
        if isinstance(ctx_list, str) or not isinstance(ctx_list, Sequence) or not ctx_list:
            raise ConfigError(f"ctx_list must be a list of one or more contexts, such as [cpu()], not {ctx_list!r}")
        if pin_memory:
            warnings.warn("pin_memory has no effect here, as in decord; fl.Loader(device=[...]) pins", stacklevel=2)
        self._dataset = dataset
        self._batch_size = 0 if batch_size is None else check_int("batch_size", batch_size)
        self._shuffle = shuffle
        self._sampler: Any = sampler
        self._batch_sampler: Any = batch_sampler
        self._last_batch = check_choice("last_batch", last_batch or "keep", ("keep", "discard", "rollover"))
        self._job = _ShardJob(dataset, _batchify if batchify_fn is None else batchify_fn)
        self._workers = check_int("num_workers", max(0, num_workers), least=0)
        ahead = 2 * self._workers if prefetch is None else check_int("prefetch", max(0, prefetch), least=0)
        self._prefetch = ahead if self._workers else 0
        self._timeout = timeout
        self._contexts = [cpu()] if ctx_list is _ONE_CPU else list(ctx_list)
        self._leftovers: list[Any] = []

    def __len__(self) -> int:
        if self._batch_sampler is not None:
            return len(self._batch_sampler)
        samples = len(self._leftovers) + len(self._dataset if self._sampler is None else self._sampler)
        return -(-samples // self._batch_size) if self._last_batch == "keep" else samples // self._batch_size

    def __iter__(self) -> Iterator[list[Any]]:
        pending, self._leftovers = self._leftovers, []
        pool = open_pool("thread", self._job, workers=self._workers, timeout=self._timeout)
        try:
            steps = map(self._shards, self._batches(pending))
            for futures in ordered_map(lambda shards: list(map(pool.submit, shards)), steps, ahead=self._prefetch):
                yield [future.result() for future in futures]
        finally:
            pool.close()
        # Only now, so that reading ahead does not change what `len` or an abandoned pass sees.
        if self._last_batch == "rollover":
            self._leftovers = pending

    def _batches(self, pending: list[Any]) -> Iterator[list[Any]]:
        """Starts from the indices in `pending`, and leaves in it those that filled no batch."""
        if self._batch_sampler is not None:
            yield from map(list, self._batch_sampler)
            return
        order = self._sampler
        if order is None:
            # The global generator, as in Gluon, so that `numpy.random.seed` still fixes the order.
            order = map(int, np.random.permutation(len(self._dataset))) if self._shuffle else range(len(self._dataset))
        for index in order:
            pending.append(index)
            if len(pending) == self._batch_size:
                yield pending.copy()
                pending.clear()
        if pending and self._last_batch == "keep":
            yield pending

    def _shards(self, batch: list[Any]) -> Iterator[tuple[list[Any], Any]]:
        rows = -(-(self._batch_size or len(batch)) // len(self._contexts))
        for device, ctx in enumerate(self._contexts):
            if indices := batch[device * rows : (device + 1) * rows]:
                yield indices, ctx
