"""The loader that `prepare` returns."""

import copy
import itertools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch.utils.data

from feedline._checks import check_int
from feedline.errors import StateError
from feedline.report._report import Report
from feedline.topology._accelerate import is_asked_by
from feedline.trainers._accelerate_feed import AccelerateFeed
from feedline.trainers._gather import HeldRows

_FORMAT = "feedline.torch.prepare"
_VERSION = 1
_COUNTS = ("processes", "epoch", "batches", "ended_after")


@dataclass(eq=False)
class PreparedLoop:
    """Stands for one loop in Accelerate's `GradientState`, which reads the first two fields."""

    end_of_dataloader: bool = False
    remainder: int = -1
    rows: HeldRows | None = None


@dataclass
class _SharedProgress:
    """What a prepared loader has in common with those that `skip_first_batches` makes of it."""

    loop: PreparedLoop
    ended_after: int = 0  # the batches of the epoch before this one
    loaded: Mapping[str, Any] | None = None  # a state that no loop has taken up yet
    scheduler_checked: bool = False


def check_prepared_state(state: Any) -> None:
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise StateError("this is not the state of a loader from feedline.torch.prepare")
    if state.get("version") != _VERSION:
        raise StateError(f"the state has version {state.get('version')!r}, and this feedline reads {_VERSION}")
    if "loader" not in state or not all(type(state.get(key)) is int and state[key] >= 0 for key in _COUNTS):
        raise StateError(f"the state is damaged: it needs `loader`, and counts for {', '.join(_COUNTS)}")


# torch's class is a base only because Accelerate and its users test for it.
class PreparedLoader(torch.utils.data.DataLoader[Any]):  # type: ignore[misc]
    """Yields this process's batches, and tells Accelerate where an epoch ends. Other attributes are the loader's."""

    _is_accelerate_prepared = True
    use_stateful_dataloader = False  # or Accelerate would pickle the state too, from every process into one file

    def __init__(self, accelerator: Any, feed: AccelerateFeed) -> None:
        self._accelerator, self._feed = accelerator, feed
        self._progress = _SharedProgress(PreparedLoop())
        self._skip: int | None = None  # what `skip_first_batches` was given

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if is_asked_by("accelerate.data_loader"):
            return getattr(_NumberedBatches(self), name)
        if name == "batch_sampler" and is_asked_by("accelerate.accelerator"):
            # `join_uneven_inputs` sets this one attribute.
            return getattr(self._feed, "steps", SimpleNamespace(even_batches=True))
        if name in ("batch_size", "total_batch_size", "epoch"):
            return getattr(self._feed, name)
        if name in ("end_of_dataloader", "remainder"):
            return getattr(self._progress.loop, name)
        return getattr(self._feed.loader, name)

    @property
    def device(self) -> Any:
        return self._accelerator.device

    @property
    def iteration(self) -> int:
        """Accelerate's name for `epoch`."""
        return self._feed.epoch

    @property
    def total_dataset_length(self) -> int:
        return len(self._feed.loader.dataset)

    def __len__(self) -> int:
        return max(len(self._feed) - (self._skip or 0), 0)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        feed, progress, gradient_state = self._feed, self._progress, self._accelerator.gradient_state
        self._check_schedulers()
        if (skip := self._count_skipped()) is None:
            return
        progress.loop, progress.loaded = (loop := PreparedLoop()), None
        received = feed.count_resumed() + skip
        gradient_state._add_dataloader(loop)
        try:
            for batch, loop.rows, loop.end_of_dataloader, loop.remainder in feed.read(skip):
                received += 1
                if loop.end_of_dataloader:
                    progress.ended_after = received
                yield batch
        finally:
            gradient_state._remove_dataloader(loop)

    def _count_skipped(self) -> int | None:
        """The batches that are still to be skipped, or `None` if they are a whole epoch that a state has ended."""
        loaded, skip = self._progress.loaded, self._skip
        passed = self._feed.count_resumed() if loaded is None else loaded["batches"]
        if skip is None or not (passed or (skip and loaded)):
            return skip or 0
        if loaded is not None and not passed and skip == loaded["ended_after"]:
            return None
        if skip != passed:
            warnings.warn(
                f"skip_first_batches({skip}) skips nothing, since the loader already goes on after batch {passed} of "
                f"epoch {self._feed.epoch}; load_state restores that position, so leave the call out, and count "
                "epochs from loader.epoch",
                stacklevel=3,
            )
        return 0

    def _check_schedulers(self) -> None:
        accelerator = self._accelerator
        if self._progress.scheduler_checked or accelerator.num_processes == 1 or self._feed.suits_scheduler():
            return
        if accelerator._schedulers and accelerator.step_scheduler_with_optimizer and not accelerator.split_batches:
            self._progress.scheduler_checked = True
            warnings.warn(
                f"Accelerate advances a prepared scheduler {accelerator.num_processes} times for each optimizer step, "
                "while len() of a fl.Loader already counts one process's batches; to advance it once on any number of "
                "processes, use global_batch_size with DataLoaderConfiguration(split_batches=True), or pass "
                "step_scheduler_with_optimizer=False and step it when accelerator.sync_gradients is true",
                stacklevel=3,
            )

    def _skipping(self, batches: int) -> "PreparedLoader":
        twin = copy.copy(self)
        twin._skip = (self._skip or 0) + check_int("num_batches", batches, least=0)
        return twin

    def set_epoch(self, epoch: int) -> None:
        """Jumps to the start of an epoch. Naming the current one changes nothing."""
        before = self._feed.epoch
        self._feed.set_epoch(check_int("epoch", epoch, least=0))
        if self._feed.epoch != before:
            self._progress.loaded = None

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the loop received."""
        feed = self._feed
        counts = self._accelerator.num_processes, feed.epoch, feed.count_received(), self._progress.ended_after
        return {
            "format": _FORMAT,
            "version": _VERSION,
            **dict(zip(_COUNTS, counts, strict=True)),
            "loader": feed.save(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next loop go on from `state_dict`."""
        check_prepared_state(state_dict)
        self._feed.load(state_dict["loader"], state_dict["epoch"], state_dict["batches"])
        self._progress.loaded = {key: state_dict[key] for key in _COUNTS}
        self._progress.ended_after = state_dict["ended_after"]

    def report(self) -> Report:
        """Where the time has gone so far, and what would help."""
        report: Report = getattr(self._feed, "reader", self._feed.loader).report()
        return report


class _NumberedBatches:
    """What the function `accelerate.skip_first_batches` is shown of a prepared loader.

    It builds a plain torch DataLoader from a loader's attributes, less the first batches of its batch sampler. Here
    those batches are numbers, so the first that reaches the dataset tells how many to skip.
    """

    sampler = prefetch_factor = None

    def __init__(self, loader: PreparedLoader) -> None:
        self._loader = loader

    @property
    def dataset(self) -> "_NumberedBatches":
        return self

    batch_sampler = dataset

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[tuple[int, list[Iterator[Any]]]]:
        """Each number comes with a place for its loop's reading, which thus ends when the loop is abandoned."""
        return zip(itertools.count(), itertools.repeat([]))

    def __getitems__(self, key: tuple[int, list[Iterator[Any]]]) -> Any:
        number, reading = key
        if not reading:
            reading.append(iter(self._loader._skipping(number)))
        return next(reading[0])

    @staticmethod
    def collate_fn(batch: Any) -> Any:
        return batch
