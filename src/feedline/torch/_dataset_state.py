"""Takes and restores the `state_dict` of a dataset and of its iterator, in the process that reads them.

A reader is a worker or, without workers, the trainer. Each has its own copy of the dataset, and so its own state.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from torch.utils.data import IterableDataset

from feedline.dataset._iterators import onward
from feedline.dataset._value_digest import digest
from feedline.torch._hugging_face import is_hugging_face_stream, resume_stream
from feedline.torch._randomness import Snapshot, decode_globals, encode_globals
from feedline.torch._values import has_state, is_same
from feedline.workers._generators import capture_globals, drew_since, restore_globals
from feedline.workers.serialization._codec import Codec

SnapshotInterval = int | Literal["auto"] | None
_BYTES_A_BATCH = 2**20  # the most state that "auto" copies for a batch, on average
_END = object()
_CODEC = Codec((), in_trainer=False)


class ReaderState(NamedTuple):
    """A snapshot of one reader. A resume restores it, and loads again whatever the reader has given since."""

    # The states of "dataset" and "iterator", pickled so that they stay as they were. The pickle is never stored.
    values: bytes | None = None
    # A state from the start of a pass may still be that of the end of the last, since a generator begins lazily.
    stage: Literal["start", "inside", "end"] = "start"
    batches: int = 0  # how many a stream's reader had given
    next_digest: int | None = None  # of the batch that followed
    keys: tuple[Any, ...] = ()  # of the map-style batches that followed
    generators: Snapshot | None = None  # a worker's global ones, from which a stream may have drawn its order
    error: str | None = None  # why there is no later snapshot

    def for_next_pass(self) -> "ReaderState":
        return self._replace(stage="start", batches=0) if self.stage == "end" else self


def freeze(values: dict[str, Any] | None) -> bytes | None:
    return _CODEC.dumps(values) if values else None


def thaw(values: bytes | None) -> dict[str, Any]:
    return {} if values is None else dict(_CODEC.loads(values))


def take_values(dataset: Any, iterator: Any = None) -> bytes | None:
    parts = {"dataset": None if iterator is dataset else dataset, "iterator": iterator}
    states = {name: part.state_dict() for name, part in parts.items() if has_state(part)}
    return freeze({name: state for name, state in states.items() if state is not None})


def try_values(dataset: Any, iterator: Any = None) -> bytes | None:
    """Many datasets can give a state only once they have begun, or only in a worker."""
    try:
        return take_values(dataset, iterator)
    except Exception:
        return None


def same_values(first: bytes | None, second: bytes | None) -> bool:
    """Equal values may pickle differently, once they have been stored."""
    return first == second or is_same(thaw(first), thaw(second))


def load_between_passes(dataset: Any, values: bytes | None) -> bytes | None:
    """Returns `values` if the dataset does not show them yet, as one that applies them in `__iter__` does not."""
    if values is None or is_hugging_face_stream(dataset) or same_values(values, try_values(dataset)):
        return None
    dataset.load_state_dict(thaw(values)["dataset"])
    return None if same_values(values, try_values(dataset)) else values


class StateKeeper:
    """Opens the passes of one reader, and takes its snapshots."""

    def __init__(self, dataset: Any, every: SnapshotInterval, worker: int = 0, workers: int = 0) -> None:
        self._dataset = dataset
        self._every = every
        self._worker, self._workers = worker, workers
        self._stream = isinstance(dataset, IterableDataset)
        self._iterator: Any = None
        self._opened: bytes | None = None
        self._next_start: ReaderState | None = None
        self.last: ReaderState | None = None  # `None` if there is no state to keep
        self.loaded_generators = False  # whether the state that was loaded has set the global ones

    def open(self, saved: ReaderState | None, batch_size: int | None) -> Iterator[Any] | None:
        """Begins a pass, or goes on from `saved`. Returns a stream's items."""
        dataset, generators = self._dataset, saved and saved.generators
        if generators:
            restore_globals(decode_globals(generators))
        saved, self._next_start, self._iterator = saved or self._next_start, None, None
        if saved is not None and saved.stage == "end":
            self._next_start = ReaderState(load_between_passes(dataset, saved.values))
            self.last = saved
            return None
        before = capture_globals() if self._every and self._stream and self._workers else None
        values = self._values_to_load(saved)
        if saved is not None and values and is_hugging_face_stream(dataset):
            self._iterator = resume_stream(dataset, values["dataset"], saved.batches * (batch_size or 1))
        else:
            self._load(dataset, values, "dataset")
            self._iterator = iter(dataset) if self._stream else None
            self._load(self._iterator, values, "iterator")
        self.last = None
        if self._every and (has_state(dataset) or has_state(self._iterator)):
            self._opened = try_values(dataset, self._iterator)
            self.last = saved if saved is not None and saved.values else ReaderState(self._opened)
            self.last = self.last._replace(generators=before and encode_globals(before))
        if not self._stream:
            return None
        if saved is not None and saved.stage == "start":
            return itertools.chain.from_iterable(self._reopen_if_spent())
        return onward(self._iterator)

    def _values_to_load(self, saved: ReaderState | None) -> dict[str, Any]:
        if saved is None:
            return {}
        # Many datasets take any loaded state for the middle of a pass, so a start is loaded only if it has to be.
        if saved.stage == "start" and (
            is_hugging_face_stream(self._dataset) or same_values(saved.values, try_values(self._dataset))
        ):
            return {}
        return thaw(saved.values)

    def _load(self, part: Any, values: dict[str, Any], name: str) -> None:
        if name in values:
            before = capture_globals()
            part.load_state_dict(values[name])
            self.loaded_generators |= drew_since(before)

    def _reopen_if_spent(self) -> Iterator[Iterable[Any]]:
        before = capture_globals()
        if (first := next(self._iterator, _END)) is not _END:
            yield [first]
        else:  # the state was that of the end of the last pass
            restore_globals(before)
            self._iterator = iter(self._dataset)
        yield onward(self._iterator)

    def after(self, batch: Any, batches: int, *, ended: bool) -> ReaderState | None:
        """What has changed with a worker's `batches`-th batch, if anything."""
        last = self.last
        assert last is not None
        if ended or self._is_due(last, batches):
            self.snapshot(batches, ended=ended)
        if self._stream and self.last is last and last.stage == "inside" and last.batches + 1 == batches:
            self.last = last._replace(next_digest=digest(batch))
        return None if self.last is last else self.last

    def _is_due(self, last: ReaderState, batches: int) -> bool:
        if last.error:
            return False
        if isinstance(self._every, int):
            # While the workers take turns, this is each one's last batch up to a multiple of the interval.
            step = (batches - 1) * self._workers + self._worker + 1
            return -step % self._every < self._workers
        return batches % (1 + len(last.values or b"") // _BYTES_A_BATCH) == 0

    def snapshot(self, batches: int, *, ended: bool) -> ReaderState:
        last = self.last
        assert last is not None
        if last.stage == "end":
            return last
        try:
            values = take_values(self._dataset, None if ended else self._iterator)
        except Exception as error:  # torch never calls it, so its failure must not stop a pass
            self.last = (last if self._stream else ReaderState())._replace(error=f"{type(error).__name__}: {error}")
            return self.last
        if ended:
            generators = encode_globals(capture_globals()) if self._workers else None
            self.last = ReaderState(values, "end", batches, generators=generators)
        # A state that a stream's batches leave as it was, such as an epoch alone, holds no position.
        elif not self._stream or (values is not None and (last.stage == "inside" or values != self._opened)):
            self.last = ReaderState(values, "inside", batches if self._stream else 0)
        return self.last or last
