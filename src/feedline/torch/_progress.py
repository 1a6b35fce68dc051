"""How far the caller has come through one pass of a DataLoader, and how a later run gets back there."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import BatchSampler

from feedline.dataset._iterators import onward
from feedline.dataset._value_digest import digest
from feedline.errors import StateError
from feedline.torch._dataset_state import ReaderState
from feedline.torch._randomness import Randomness, Snapshot

SamplerBatch = tuple[int, Any, Any]  # a batch's number, its indices, and the sampler's own state just after it
_END = object()


class PassProgress:
    """`opened` and `first_draw` are taken before `iter` and the first `next`: a sampler may shuffle in either."""

    def __init__(self, randomness: Randomness, seed: int, opened: Snapshot) -> None:
        self.randomness = randomness
        self.seed = seed
        self.opened = opened
        self.first_draw: Snapshot | None = None
        self.finished = False
        self.reader_states: Callable[[], list[ReaderState | None]] = list  # as of the batches received

    def receive(self, batch: Any, /) -> None:
        """Notes that the caller has had a batch."""
        raise NotImplementedError

    def save(self) -> dict[str, Any]:
        """The position within an unfinished pass."""
        return {"seed": self.seed, "opened": self.opened, "first_draw": self.first_draw}

    def sampler_state(self) -> Any:
        return None


class IndexProgress(PassProgress):
    """A pass over map-style data."""

    def __init__(self, randomness: Randomness, seed: int, opened: Snapshot, indices: Iterator[Any]) -> None:
        super().__init__(randomness, seed, opened)
        self._indices = onward(indices)
        self._drawn = 0
        self._last: SamplerBatch = (-1, None, None)  # the caller has had this batch and all before it
        self._last_digest: int | None = None  # of `_last`'s indices, while only a saved state knows them
        self._ahead: dict[int, SamplerBatch] = {}  # later ones that it has had too, with `in_order=False`
        self._skipped: set[int] = set()

    def draw(self) -> SamplerBatch | None:
        if self.first_draw is None:
            self.first_draw = self.randomness.capture()
        while (keys := next(self._indices, _END)) is not _END:
            draw = self._drawn, keys, self.randomness.sampler_state()
            self._drawn += 1
            if draw[0] not in self._skipped:
                return draw
            self._skipped.remove(draw[0])
            self.receive(draw)
        return None

    def receive(self, draw: SamplerBatch) -> None:
        if draw[0] != self._last[0] + 1:
            self._ahead[draw[0]] = draw
            return
        while self._ahead and draw[0] + 1 in self._ahead:
            draw = self._ahead.pop(draw[0] + 1)
        self._last, self._last_digest = draw, None

    def sampler_state(self) -> Any:
        return self._last[2]

    def save(self) -> dict[str, Any]:
        return super().save() | {
            "batches": [self._last[0] + 1],
            "ahead": sorted({*self._ahead, *self._skipped}),
            "digests": [digest(self._last[1]) if self._last_digest is None else self._last_digest],
        }

    @classmethod
    def resume(
        cls, randomness: Randomness, sampler: Iterable[Any], state: dict[str, Any], *, same_rank: bool
    ) -> "tuple[IndexProgress, SamplerBatch | None]":
        """Returns the saved pass and its next batch. It belongs inside `preserve_globals`."""
        saved, own = state["pass"], state["sampler"]
        (batches,), (expected,) = saved["batches"], saved["digests"]
        randomness.restore(saved["opened"])
        stateful = None if own is None else randomness.stateful
        indices = iter(sampler) if stateful is None else open_at(sampler, stateful, own)
        resumed = cls(randomness, saved["seed"], saved["opened"], indices)
        if saved["first_draw"] is not None:
            resumed.first_draw = saved["first_draw"]
            randomness.restore(saved["first_draw"])
        if batches and own is None:
            keys = next(itertools.islice(resumed._indices, batches - 1, None), _END)
            if keys is _END or (same_rank and digest(keys) != expected):
                raise StateError(
                    f"the sampler did not repeat the {batches} batches that the state has passed, so the rest of the "
                    "pass is unknown; seed it from its epoch or its `generator`, or give it state_dict and "
                    "load_state_dict"
                )
        resumed._drawn, resumed._skipped = batches, set(saved["ahead"])
        resumed._last, resumed._last_digest = (batches - 1, None, own), expected
        return resumed, resumed.draw()


def open_at(sampler: Any, stateful: Any, state: Any) -> Iterator[Any]:
    """Opens `sampler`, which is `stateful` or a plain `BatchSampler` of it, at a state of the latter's own."""
    stateful.load_state_dict(copy.deepcopy(state))
    if hasattr(stateful, "__next__"):
        if (indices := iter(stateful)) is stateful:
            stateful.load_state_dict(copy.deepcopy(state))  # its `__iter__` may have rewound it
        rest = onward(indices)
        sampler = rest if sampler is stateful else BatchSampler(rest, sampler.batch_size, sampler.drop_last)
    return onward(iter(sampler))


class StreamProgress(PassProgress):
    """A pass over an `IterableDataset`, of which each worker has a copy."""

    def __init__(self, randomness: Randomness, seed: int, opened: Snapshot, readers: int) -> None:
        super().__init__(randomness, seed, opened)
        self.batches = [0] * readers
        self.digests: list[int | None] = [None] * readers  # of each reader's first batch

    def receive(self, reader: int) -> None:
        self.batches[reader] += 1

    def save(self) -> dict[str, Any]:
        return super().save() | {"batches": list(self.batches), "ahead": [], "digests": list(self.digests)}

    @classmethod
    def resume(cls, randomness: Randomness, state: dict[str, Any]) -> "StreamProgress":
        saved = state["pass"]
        resumed = cls(randomness, saved["seed"], saved["opened"], len(saved["batches"]))
        resumed.first_draw = saved["first_draw"]
        resumed.batches, resumed.digests = list(saved["batches"]), list(saved["digests"])
        return resumed
