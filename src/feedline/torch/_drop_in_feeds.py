"""The drop-in DataLoader as a feed for Accelerate. Each feed reads a copy that it has set up for sharding."""

import copy
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import SeedableRandomSampler
from accelerate.utils import broadcast_object_list, gather_object, send_to_device, synchronize_rng_states
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler, default_collate

from feedline.errors import ConfigError, StateError
from feedline.torch._hugging_face import is_hugging_face_stream
from feedline.torch._randomness import Randomness
from feedline.torch._sharding import StepCollator, StepSampler, count_real, split_size
from feedline.torch._state import capture, is_inside_pass, stored
from feedline.trainers._accelerate_feed import AccelerateFeed, FedBatch, find_data_place
from feedline.trainers._gather import HeldRows


class _DropInFeed(AccelerateFeed):
    def __init__(self, accelerator: Any, loader: Any) -> None:
        if loader._pass_history.loaded is not None:
            raise ConfigError("the DataLoader holds a loaded state; prepare it first, and load the prepared loader's")
        self.loader, self.reader = loader, copy.copy(loader)
        self._accelerator, self._place = accelerator, find_data_place(accelerator)
        self._epoch = self._received = 0
        self._generators: list[Any] = []  # those that must be alike on all processes
        if not getattr(loader, "in_order", True):
            warnings.warn("a prepared loader gives its batches in order; in_order=False is ignored", stacklevel=4)
            self.reader.in_order = True

    @property
    def epoch(self) -> int:
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._received, history = epoch, 0, self.reader._pass_history
            if history.current is not None:
                history.current.finished = True
            if history.loaded is not None and history.loaded["pass"] is not None:
                history.loaded = None
        self._announce_epoch()

    def _announce_epoch(self) -> None:
        for part in (*Randomness(self.reader).samplers, self.reader.dataset):
            if hasattr(part, "set_epoch"):
                part.set_epoch(self._epoch)

    def count_received(self) -> int:
        return self._received

    def count_resumed(self) -> int:
        return 0 if self.reader._pass_history.loaded is None else self._received

    def save(self) -> Any:
        return self.reader.state_dict()

    def load(self, state: Any, epoch: int, batches: int) -> None:
        self.reader.load_state_dict(state)
        self._epoch, self._received = epoch, batches

    def choose_state(self, first: Any, own: Any, read_all: Callable[[], list[Any]]) -> Any:
        return own or first

    def _begin(self, skip: int) -> None:
        self._received = self.count_resumed() + skip
        if self._accelerator.num_processes > 1:
            synchronize_rng_states([kind for kind in self._accelerator.rng_types if kind != "generator"])
            for generator in self._generators:
                synchronize_rng_states(["generator"], generator)
        self._announce_epoch()

    def _end(self) -> None:
        self._epoch, self._received = self._epoch + 1, 0

    def _move(self, batch: Any) -> Any:
        accelerator = self._accelerator
        if not accelerator.device_placement:
            return batch
        return send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)


class IndexFeed(_DropInFeed):
    """Map-style data. The end of an epoch shows in the indices, so no batch is read ahead of the state."""

    def __init__(self, accelerator: Any, loader: Any, *, shard: bool) -> None:
        super().__init__(accelerator, loader)
        reader, (rank, ranks, _) = self.reader, self._place
        slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._distributed = self._find_distributed_sampler(strict=shard)
        sharded = not shard or self._distributed is not None
        self.num_processes = 1 if sharded else ranks  # among which each step is divided
        if not sharded:
            self._share_order(slot)
        self.steps = StepSampler(
            reader, rank, ranks, sharded=sharded, split=accelerator.split_batches, even_batches=accelerator.even_batches
        )
        is_known = type(getattr(reader._index_sampler, "sampler", None)) in (SequentialSampler, RandomSampler)
        is_known = is_known and type(reader._index_sampler) is BatchSampler
        self._compares_order = accelerator.num_processes > 1 and not sharded and not is_known
        vars(reader).update({slot: self.steps, "batch_size": None})
        self.batch_size = self.steps.size
        self.total_batch_size = None if self.batch_size is None else self.batch_size * ranks
        self._sampler_epoch = 0  # the last that the distributed sampler is known to have had

    def _find_distributed_sampler(self, *, strict: bool) -> Any:
        for sampler in Randomness(self.loader).samplers:
            found = (
                getattr(sampler, "rank", None),
                getattr(sampler, "num_replicas", getattr(sampler, "world_size", None)),
            )
            if found == self._place[:2]:
                return sampler
            if strict and all(isinstance(number, int) for number in found) and found[1] != 1:
                raise ConfigError(
                    f"the {type(sampler).__name__} is that of rank {found[0]} of {found[1]}, but Accelerate makes this "
                    f"process data rank {self._place.rank} of {self._place.ranks}; give it those, or drop the sampler"
                )
        return None

    def _share_order(self, slot: str) -> None:
        """Gives random samplers a generator of their own, on one process too, so that a state fits any number."""
        source = self.reader._index_sampler
        sampler = getattr(source, "sampler", None)
        if self._accelerator.use_seedable_sampler and isinstance(sampler, RandomSampler):
            source = vars(self.reader)[slot] = copy.copy(source)
            source.sampler = SeedableRandomSampler(
                sampler.data_source,
                sampler.replacement,
                sampler._num_samples,
                sampler.generator or torch.Generator(),
                data_seed=self._accelerator.dataloader_config.data_seed,
            )
        for sampler in Randomness(self.reader).samplers:
            if getattr(sampler, "generator", True) is None:
                sampler.generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
            if isinstance(getattr(sampler, "generator", None), torch.Generator):
                self._generators.append(sampler.generator)

    def __len__(self) -> int:
        return len(self.steps)

    def _announce_epoch(self) -> None:
        super()._announce_epoch()
        self._sampler_epoch = getattr(self._distributed, "epoch", 0)

    def save(self) -> Any:
        self.steps.warn_if_sampler_changed()
        return super().save()

    def load(self, state: Any, epoch: int, batches: int) -> None:
        super().load(state, epoch, batches)
        self._announce_epoch()

    def read(self, skip: int) -> Iterator[FedBatch]:
        if (epoch := getattr(self._distributed, "epoch", 0)) != self._sampler_epoch:
            self.set_epoch(epoch)  # the caller has told the sampler, as is usual with torch
        self._begin(skip)
        steps, steps.skip = self.steps, skip
        batches = iter(self.reader)
        for number, batch in enumerate(batches):
            share = steps.dealt.popleft()
            if number == 0 and self._compares_order and len(set(gather_object([steps.first_digest]))) > 1:
                raise ConfigError(
                    "the sampler gives each process another order, so sharding it would repeat some samples and omit "
                    "others; seed it alike on all, or pass shard=False if it already gives each process its share"
                )
            self._received += 1
            if share.last:
                next(batches, None)  # the reader's state is now that of a finished pass
                self._end()
            if share.wanted:
                rows = HeldRows(np.arange(share.rows) < share.real, self._place.rank, steps.size, steps.interleaved)
                yield FedBatch(self._move(batch), rows, share.last or not share.next_wanted, share.remainder)
            if share.last:
                return
        self._end()


class StreamFeed(_DropInFeed):
    """An `IterableDataset`. Its end shows only on reading on, so the state is noted before each look ahead.

    The reader takes a whole step as one batch, so that a state fits any number of processes that keep the step's size.
    """

    def __init__(self, accelerator: Any, loader: Any, *, shard: bool) -> None:
        super().__init__(accelerator, loader)
        reader, (rank, ranks, _), dataset = self.reader, self._place, loader.dataset
        is_hugging_face = is_hugging_face_stream(dataset)
        self._sharded = not shard or (is_hugging_face and dataset._distributed is not None)
        self._dispatches = not self._sharded and accelerator.dispatch_batches is not False
        divides_files = is_hugging_face and not (self._sharded or self._dispatches or accelerator.split_batches)
        if divides_files and 1 < ranks <= dataset.num_shards:
            vars(reader)["dataset"], self._sharded = dataset.shard(num_shards=ranks, index=rank), True
        self._dispatches &= accelerator.num_processes > 1
        self.num_processes = 1 if self._sharded else ranks  # among which each step is divided
        self._noted: Any = None

        size = loader.batch_size
        self.batch_size = split_size(size, ranks) if accelerator.split_batches and not self._sharded else size
        self.total_batch_size = None if self.batch_size is None else self.batch_size * ranks
        # The reader recognises the default collator, and stacks for it straight into shared memory.
        self._collates_steps = self.num_processes > 1 or size is None or loader.collate_fn is not default_collate
        width = (self.batch_size or 1) * self.num_processes
        vars(reader).update(batch_size=width, batch_sampler=BatchSampler(loader.sampler, width, loader.drop_last))
        if self._collates_steps:
            wanted = range(ranks) if self._dispatches else [0 if self._sharded else rank]
            reader.collate_fn = StepCollator(loader.collate_fn, self.num_processes, wanted, batched=size is not None)
        # The reader's state records these as the share of the stream that it has read.
        share = (rank, ranks) if self._sharded else (0, 1)
        reader.batch_sampler.rank, reader.batch_sampler.num_replicas = share
        if self._dispatches:
            reader.pin_memory = False  # the broadcast would undo it
        elif not self._sharded and isinstance(getattr(dataset, "generator", None), torch.Generator):
            self._generators.append(dataset.generator)
        self._reads = accelerator.is_main_process or not self._dispatches
        self._is_resumed = False

    def __len__(self) -> int:
        return len(self.reader)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._noted, self._is_resumed = None, False
        super().set_epoch(epoch)

    def count_resumed(self) -> int:
        return self._received if self._is_resumed else 0

    def save(self) -> Any:
        if not self._reads:
            return None
        return self.reader.state_dict() if self._noted is None else stored(self.reader, self._noted)

    def load(self, state: Any, epoch: int, batches: int) -> None:
        if state is None and self._reads:
            raise StateError("this state is from a process that was sent its batches; load the main process's")
        if state is not None:
            self.reader.load_state_dict(state)
        self._epoch, self._received, self._noted, self._is_resumed = epoch, batches, None, True

    def choose_state(self, first: Any, own: Any, read_all: Callable[[], list[Any]]) -> Any:
        if own is None and self._sharded and first is not None and is_inside_pass(first):
            raise StateError(
                "each process reads a stream of its own, and the checkpoint lacks this one's position; call "
                "save_state on every process, and resume inside an epoch on as many"
            )
        return first if self._dispatches else own or first

    def read(self, skip: int) -> Iterator[FedBatch]:
        self._begin(skip)
        self._noted, self._is_resumed = None, False
        rank = 0 if self._sharded else self._place.rank
        steps = self._look_ahead(itertools.islice(self.reader, skip, None)) if self._reads else iter(())
        while True:
            step = next(steps, None)
            if self._dispatches:
                [step] = broadcast_object_list([step])
            if step is None:
                self._end()
                return
            (batches, total, size), last = step
            self._received += 1
            if last:
                self._end()
            rows = HeldRows(np.arange(size) < count_real(total, size, rank), self._place.rank, self.batch_size)
            remainder = total if total < size * self.num_processes else 0
            yield FedBatch(self._move(batches[rank if self._dispatches else 0]), rows, last, remainder)
            if last:
                return

    def _look_ahead(self, steps: Iterator[Any]) -> Iterator[tuple[Any, bool]]:
        """Each step, and whether it is the last. The next one's failure waits for its turn."""
        coming = list(itertools.islice(steps, 1))
        while coming:
            step = coming[0] if self._collates_steps else ([coming[0]], *[_count_rows(coming[0])] * 2)
            state, failure = capture(self.reader, self.reader._pass_history.current), None
            try:
                coming = list(itertools.islice(steps, 1))
            except Exception as error:
                failure = error
            self._noted = state if coming else None
            yield step, not coming
            if failure is not None:
                raise failure


def _count_rows(batch: Any) -> int:
    """Of a batch from the default collator, whose leaves are tensors and sequences of text."""
    if isinstance(batch, Mapping):
        return max(map(_count_rows, batch.values()), default=0)
    if isinstance(batch, list | tuple) and batch and not isinstance(batch[0], str | bytes):
        return max(map(_count_rows, batch))
    return len(batch)
