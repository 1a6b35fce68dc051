"""Divides a DataLoader's steps among processes by Accelerate's rules, and says which rows are only padding."""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DistributedSampler

from feedline.dataset._value_digest import digest
from feedline.errors import ConfigError, StateError
from feedline.torch._pass_start import fit_start
from feedline.torch._randomness import Randomness
from feedline.torch._sampler import DistributedSampler as ResumableDistributedSampler
from feedline.torch._sampler_state import (
    OTHER_SAMPLER,
    SamplerKeeper,
    SamplerState,
    drop_foreign_iterator,
    get_sampler_state,
)


def split_size(batch_size: int | None, ranks: int) -> int:
    """The rows for each rank under `split_batches`."""
    if batch_size is None or batch_size % ranks:
        raise ConfigError(
            f"split_batches=True cuts each batch into {ranks} equal shares, and the loader has "
            f"batch_size={batch_size}; give it, or its batch sampler, a batch_size that is a multiple of {ranks}"
        )
    return batch_size // ranks


def count_real(total: int, size: int, rank: int) -> int:
    """How many of a step's `total` rows fall to a rank, when each takes `size` in turn."""
    return min(max(total - rank * size, 0), size)


def _take_share(rows: Sequence[Any], filler: Sequence[Any], size: int, rank: int) -> list[Any]:
    own, start = list(rows[rank * size : (rank + 1) * size]), max(rank * size - len(rows), 0)
    return own + [filler[row % len(filler)] for row in range(start, start + size - len(own))]


class StepCollator:
    """Takes the samples of a whole step of a stream, and collates the shares of some ranks.

    Returns those batches, the step's real rows, and the rows of a share. A short step is padded with its own rows.
    """

    def __init__(self, collate: Callable[[Any], Any], ranks: int, wanted: Sequence[int], *, batched: bool) -> None:
        self._collate, self._ranks, self._wanted, self._batched = collate, ranks, wanted, batched

    def __call__(self, samples: list[Any]) -> Any:
        size = -(-len(samples) // self._ranks)
        # A collator may change its samples in place, so filler must not be the row that it copies.
        filler = copy.deepcopy(samples[: size * self._ranks - len(samples)])
        shares = [_take_share(samples, filler, size, rank) for rank in self._wanted]
        return [self._collate(share if self._batched else share[0]) for share in shares], len(samples), size


class StepShare(NamedTuple):
    """What a batch of indices is to its rank. Without batching, an index counts as one row."""

    rows: int
    real: int  # filler follows them
    remainder: int = 0
    last: bool = False  # of the pass
    wanted: bool = True  # false for a batch that only keeps the ranks' positions alike
    next_wanted: bool = True


class StepSampler:
    """Reads a loader's sampler a step at a time, and yields one rank's batch of each.

    Its position counts the sampler's items, so it holds on any number of ranks. Those are indices for a plain
    `BatchSampler`, and else whole batches. `dealt` gets an entry for each batch, which the reader takes in order.
    """

    _restores_its_pass = True  # so the reader's `SamplerKeeper` need not draw it again

    def __init__(self, loader: Any, rank: int, ranks: int, *, sharded: bool, split: bool, even_batches: bool) -> None:
        """With `sharded`, the sampler already gives this rank its share."""
        self.batch_sampler = source = loader._index_sampler  # by this name `Randomness` finds its generators
        self.even_batches = even_batches
        self.epoch = self.skip = 0
        self.dealt: deque[StepShare] = deque()
        self.first_digest = 0  # of the newest pass's first step
        self._keeper = SamplerKeeper(Randomness(loader))
        self._owner = [rank, ranks] if sharded else [0, 1]  # whose items the position counts
        self._rank, self._ranks = (0, 1) if sharded else (rank, ranks)
        self._flat, self._split = type(source) is BatchSampler, split and not sharded
        self._listed = loader.batch_sampler is not None or isinstance(source, BatchSampler)
        self._items = self._keeper.source
        self._drop_last = getattr(source, "drop_last", False)
        size = getattr(source, "batch_size", None) if self._listed else None
        self.size: int | None = split_size(size, self._ranks) if self._split else size
        self._width = self._ranks * (self.size or 1) if self._flat else 1 if self._split else self._ranks
        padding = (DistributedSampler.__iter__, ResumableDistributedSampler.__iter__)
        pads = sharded and self._flat and getattr(type(self._items), "__iter__", None) in padding
        self.interleaved = pads and [self._items.rank, self._items.num_replicas] == self._owner
        self._position: dict[str, Any] | None = None  # inside a pass
        self._loaded: dict[str, Any] | None = None
        self._epochs: list[int] = []  # the sampler's and dataset's, in the newest pass
        self._saved = SamplerState()  # of the sampler in a loaded state, until a pass begins

    def __len__(self) -> int:
        steps, left = divmod(len(self._items), self._width)
        if not left or self._drop_last:
            return steps
        return steps + (self.even_batches or self._rank * (self.size or 1 if self._flat else 1) < left)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch, self._position, self._loaded = epoch, None, None

    def warn_if_sampler_changed(self) -> None:
        if self._position is not None and self._loaded is None and self._epochs == self._keeper.randomness.epochs():
            self._keeper.warn_if_changed()

    def state_dict(self) -> dict[str, Any]:
        position = self._position or {"items": 0, "digest": None, **self._keeper.take().as_entries()}
        return {"epoch": self.epoch, "owner": self._owner, **position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = dict(state)
        if state["owner"] != self._owner:
            drop_foreign_iterator(state)
            fit_start(state, state["owner"], self._owner)
        saved = get_sampler_state(state)
        if saved.own is not None and not self._keeper.has_own:
            raise StateError(OTHER_SAMPLER)
        if not saved.holds_position() and state["items"] and state["owner"][1] != self._owner[1]:
            raise StateError(
                f"the state was saved with a sampler that shards over {state['owner'][1]} rank(s) and has no state of "
                f"its own, so it cannot go on with {self._owner[1]}; to change the number of processes inside an "
                "epoch, use feedline.torch.DistributedSampler, or no distributed sampler"
            )
        self.epoch, self._saved = state["epoch"], saved
        self._keeper.load_own(saved)
        self._position = self._loaded = state if state["items"] else None

    def __iter__(self) -> Iterator[Any]:
        loaded, self._loaded = self._loaded, None
        self.dealt = dealt = deque[StepShare]()
        saved, self._saved = self._saved, SamplerState()
        if loaded is None:
            self._keeper.leave(saved)
        generators = loaded.get("generators") if loaded else self._keeper.randomness.generators()
        epochs = self._keeper.randomness.epochs()
        head, items = self._open(loaded, saved if loaded else SamplerState())
        if saved.own is not None and not loaded:
            self._keeper.warn_if_epoch_went_back(epochs)
        self.first_digest, self._epochs = digest(head), self._keeper.randomness.epochs()
        passed = loaded["items"] if loaded else 0
        # Where a distributed sampler's next index lies among those of all ranks.
        rank, ranks = self._owner
        is_ours = isinstance(self._items, ResumableDistributedSampler)
        place = rank + (loaded["sampler"]["position"] if is_ours and loaded and loaded["sampler"] else passed * ranks)
        steps = self._read_steps(items)
        coming, skip = next(steps, None), self.skip
        while coming is not None:
            (step, sampler), coming = coming, next(steps, None)
            if coming is None:
                self._keeper.note_end()
            keys, share = self._cut(step, head, last=coming is None)
            if self.interleaved:
                left = len(self._items.dataset) - place
                remainder = left + rank if left + rank < len(step) * ranks else 0
                share = share._replace(real=min(max(-(-left // ranks), 0), len(step)), remainder=remainder)
            passed, place = passed + len(step), place + len(step) * ranks
            self._position = {"items": passed, "digest": digest([head[0], step[-1]]), **sampler.as_entries()}
            if generators and sampler.holds_position():
                self._position["generators"] = generators  # as the pass found them, if the sampler shuffles anew
            if skip:
                skip -= 1
                continue
            follows = coming is None or self.even_batches or self._cut(coming[0], head, last=True)[1].wanted
            dealt.append(share._replace(last=coming is None, next_wanted=follows))
            yield keys
        self._position = None

    def _open(self, loaded: dict[str, Any] | None, saved: SamplerState) -> tuple[list[Any], Iterator[Any]]:
        """The first step's items, from which filler is taken, and the items that are left."""
        randomness = self._keeper.randomness
        before = randomness.capture() if saved.is_origin else None
        items = self._open_source(saved, loaded.get("generators", []) if loaded else [])
        if self._listed and not self._flat:
            items = (list(batch) if type(batch) is list else batch for batch in items)  # a sampler may refill its list
        head = list(itertools.islice(items, self._width))
        items = itertools.chain(head, items)
        if loaded and not saved.holds_position():
            last = list(itertools.islice(items, loaded["items"] - 1, loaded["items"]))
            if not last or (loaded["owner"] == self._owner and digest([head[0], *last]) != loaded["digest"]):
                if before is not None:
                    randomness.restore(before)
                    return self._open(loaded, SamplerState())
                raise StateError(
                    "the sampler did not repeat the part of the epoch that the state has passed, so the rest is "
                    "unknown; keep the batches of a batch sampler as they were, and seed a sampler from its epoch "
                    "or its `generator`, or give it state_dict and load_state_dict"
                )
        return head, items

    def _open_source(self, saved: SamplerState, generators: list[str]) -> Iterator[Any]:
        """`generators` are those with which the saved pass began, if its state holds a position."""
        keeper = self._keeper
        if generators or saved.start:
            first_draw = keeper.randomness.capture() | {"generators": generators}
            if (items := keeper.retrace(saved, first_draw)) is not None:
                return items
            if not any(keeper.load_at(saved, first_draw, first_draw, ended=False) or ()):
                keeper.randomness.restore(first_draw)
        else:
            keeper.load_own(saved)
        return keeper.open(saved)

    def _read_steps(self, items: Iterator[Any]) -> Iterator[tuple[list[Any], SamplerState]]:
        """Each step's items, with the sampler's state just after them."""
        while step := list(itertools.islice(items, self._width)):
            if len(step) < self._width and self._drop_last:
                return
            yield step, self._keeper.take_after_items(step)
            if len(step) < self._width:
                return

    def _cut(self, step: list[Any], head: list[Any], *, last: bool) -> tuple[Any, StepShare]:
        rank, size = self._rank, self.size
        if self._ranks == 1:
            keys = step if self._flat else step[0]
            return keys, StepShare(self._count(keys), self._count(keys))
        if size is not None and not self._flat:
            is_regular = all(len(batch) == size for batch in step[:-1]) and len(step[-1]) <= size
            if self._split and len(step[0]) > size * self._ranks:
                raise ConfigError(f"split_batches=True got a batch of {len(step[0])} rows, more than its batch_size")
            if self._split or (last and is_regular):
                step, head = (list(itertools.chain.from_iterable(batches)) for batches in (step, head))
            else:
                size = None
        if size is None:
            [keys], real = _take_share(step, head, 1, rank), int(rank < len(step))
            remainder = sum(map(self._count, step)) if len(step) < self._ranks else 0
            rows = self._count(keys)
            return keys, StepShare(rows, rows * real, remainder, wanted=bool(real) or self.even_batches)
        keys, real = _take_share(step, head, size, rank), count_real(len(step), size, rank)
        if real and not self.even_batches:
            keys = keys[:real]
        remainder = len(step) % (size * self._ranks)
        return keys, StepShare(len(keys), real, remainder, wanted=bool(real) or self.even_batches)

    def _count(self, keys: Any) -> int:
        return len(keys) if self._listed else 1
