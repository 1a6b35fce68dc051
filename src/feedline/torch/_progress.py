"""How far the caller has come through one pass of a DataLoader, and how a later run gets back there."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from feedline.dataset._value_digest import digest
from feedline.errors import StateError
from feedline.torch._dataset_state import ReaderState
from feedline.torch._randomness import Randomness, Snapshot
from feedline.torch._sampler_state import SamplerKeeper, SamplerState

SamplerBatch = tuple[int, Any, SamplerState]  # a batch's number, its indices, and the sampler's state just after it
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

    def sampler_state(self) -> SamplerState:
        """As of the batches received, or of the end of a finished pass."""
        return SamplerState()

    def warn_if_sampler_changed(self) -> None:
        """For a pass that is being saved with the state of its last draw."""


class IndexProgress(PassProgress):
    """A pass over map-style data."""

    def __init__(self, keeper: SamplerKeeper, seed: int, opened: Snapshot, indices: Iterator[Any]) -> None:
        super().__init__(keeper.randomness, seed, opened)
        self._keeper, self._indices = keeper, indices
        self._drawn = 0
        self._last: SamplerBatch = (-1, None, SamplerState())  # the caller has had this batch and all before it
        self._last_digest: int | None = None  # of `_last`'s indices, while only a saved state knows them
        self._ahead: dict[int, SamplerBatch] = {}  # later ones that it has had too, with `in_order=False`
        self._skipped: set[int] = set()

    def draw(self) -> SamplerBatch | None:
        if self.first_draw is None:
            self.first_draw = self.randomness.capture()
        while (keys := next(self._indices, _END)) is not _END:
            draw = self._drawn, keys, self._keeper.take_after_batch(keys)
            self._drawn += 1
            if draw[0] not in self._skipped:
                return draw
            self._skipped.remove(draw[0])
            self.receive(draw)
        self._keeper.note_end()
        return None

    def receive(self, draw: SamplerBatch) -> None:
        if draw[0] != self._last[0] + 1:
            self._ahead[draw[0]] = draw
            return
        while self._ahead and draw[0] + 1 in self._ahead:
            draw = self._ahead.pop(draw[0] + 1)
        self._last, self._last_digest = draw, None

    def sampler_state(self) -> SamplerState:
        return self._keeper.take() if self.finished else self._last[2]

    def warn_if_sampler_changed(self) -> None:
        if self.first_draw is not None and self.first_draw["epochs"] == self.randomness.epochs():
            self._keeper.warn_if_changed()

    def save(self) -> dict[str, Any]:
        return super().save() | {
            "batches": [self._last[0] + 1],
            "ahead": sorted({*self._ahead, *self._skipped}),
            "digests": [digest(self._last[1]) if self._last_digest is None else self._last_digest],
        }

    @classmethod
    def resume(
        cls, randomness: Randomness, state: dict[str, Any], position: SamplerState, *, same_rank: bool, ended: bool
    ) -> "tuple[IndexProgress, SamplerBatch] | None":
        """Returns the saved pass and its next batch, if it has one. It belongs inside `preserve_globals`."""
        saved, keeper = state["pass"], SamplerKeeper(randomness)
        (batches,), (expected,) = saved["batches"], saved["digests"]
        opened, first_draw = saved["opened"], saved["first_draw"]
        if (items := keeper.retrace(position, first_draw, opened)) is not None:
            indices = keeper.batch(items)
        elif (is_loaded := keeper.load_at(position, opened, first_draw, ended=ended)) is None:
            return None
        else:
            indices = keeper.batches(iter(randomness.samplers[0]), position)
            if first_draw is not None:
                choices = zip(is_loaded, randomness.generators(), first_draw["generators"], strict=True)
                randomness.restore(first_draw | {"generators": [now if keep else then for keep, now, then in choices]})
        resumed = cls(keeper, saved["seed"], opened, indices)
        resumed.first_draw = first_draw
        if batches and not position.holds_position():
            keys = next(itertools.islice(resumed._indices, batches - 1, None), _END)
            if keys is _END or (same_rank and digest(keys) != expected):
                if position.is_origin:
                    return cls.resume(randomness, state, SamplerState(), same_rank=same_rank, ended=ended)
                raise StateError(
                    f"the sampler did not repeat the {batches} batches that the state has passed, so the rest of the "
                    "pass is unknown; seed it from its epoch or its `generator`, or give it a state_dict that holds "
                    "its position, and load_state_dict"
                )
        resumed._drawn, resumed._skipped = batches, set(saved["ahead"])
        resumed._last, resumed._last_digest = (batches - 1, None, position), expected
        return None if (batch := resumed.draw()) is None else (resumed, batch)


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
