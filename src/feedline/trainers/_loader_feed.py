"""A `fl.Loader` as a feed for Accelerate."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from feedline.errors import ConfigError
from feedline.loader._info import make_info
from feedline.loader._loader import Loader
from feedline.loader._planner import make_label
from feedline.loader._prefetcher import ReadyBatch
from feedline.loader._session import LoaderSession
from feedline.plan._mesh import Mesh
from feedline.trainers._accelerate_feed import AccelerateFeed, FedBatch, find_data_place
from feedline.trainers._gather import HeldRows


class _NotingSession(LoaderSession):
    """Keeps the info of the newest batch, whether or not the caller gets it."""

    valid: Any = None
    remainder = 0

    def _deliver(self, ready: ReadyBatch) -> Any:
        step, part = ready.slot.step, ready.part._replace(label=make_label(ready.slot))
        self.valid = make_info(ready.rows, part, ready.replaced, keyed=False).valid
        self.remainder = step.rows if step.rows < step.size and self.options.accumulate == 1 else 0
        return super()._deliver(ready)


class LoaderFeed(AccelerateFeed):
    """Sets the caller's own loader up for the accelerator, so that there is only one position."""

    loader: Loader

    def __init__(self, accelerator: Any, loader: Loader) -> None:
        self.loader, old = loader, loader._session
        options = dataclasses.replace(old.options, **_find_changes(accelerator, loader))
        session = _NotingSession(options)
        _check_options(accelerator, session)
        if old.shard_spec is not None and (old.cursor.has_moved or old.cursor.epoch):
            session.load(old.state())
        self._was_measured = bool(old._told_steps)
        if self._was_measured and (steps := session.schedule.length(session.cursor.epoch)) not in old._told_steps:
            warnings.warn(
                f"prepare makes an epoch of this loader {steps} steps, which is not the len() that you took before, so "
                "a schedule made from that has the wrong length; take len() of the prepared loader",
                stacklevel=4,
            )
        old.close()
        loader._adopt(session)
        ranks, self.batch_size = session.settle().ranks, loader.batch_size
        self.total_batch_size = None if self.batch_size is None else self.batch_size * ranks
        if options.global_batch_size is not None:
            self.total_batch_size = -(-options.global_batch_size // options.accumulate)

    @property
    def _session(self) -> _NotingSession:
        assert isinstance(self.loader._session, _NotingSession)
        return self.loader._session

    @property
    def epoch(self) -> int:
        return self.loader.epoch

    def __len__(self) -> int:
        return len(self.loader)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def read(self, skip: int) -> Iterator[FedBatch]:
        session, epoch = self._session, self.epoch
        rank, accumulate = session.settle().rank, session.options.accumulate
        if skip:
            session.begin_loop()
            steps = session.schedule.length(epoch)
            # Only reading a finite stream shows where its epoch ends.
            steps = skip // accumulate * session.schedule.endless if steps is None else min(steps, skip // accumulate)
            session.skip(steps)
            skip -= steps * accumulate
            if self.epoch != epoch:
                return
        for batch in itertools.islice(self.loader, skip, None):
            rows = HeldRows(np.asarray(session.valid), rank, self.batch_size)
            yield FedBatch(batch, rows, self.epoch != epoch, session.remainder)

    def count_received(self) -> int:
        return self._session.cursor.step * self.loader._accumulate

    def count_resumed(self) -> int:
        session = self._session
        return (session.cursor if session.schedule.endless else session._rewind_to).step * self.loader._accumulate

    def save(self) -> Any:
        return self.loader.state_dict()

    def load(self, state: Any, epoch: int, batches: int) -> None:
        self.loader.load_state_dict(state)

    def choose_state(self, first: Any, own: Any, read_all: Callable[[], list[Any]]) -> Any:
        if not isinstance(first, dict) or not first.get("bookmarks"):
            return first
        return [state for state in read_all() if state.get("checksum") == first.get("checksum")]

    def is_inside_step(self) -> bool:
        return self._session.micro > 0

    def suits_scheduler(self) -> bool:
        options = self._session.options
        return not (self._was_measured or options.global_batch_size or options.global_batch_tokens)


def _find_changes(accelerator: Any, loader: Loader) -> dict[str, Any]:
    options, place = loader._session.options, find_data_place(accelerator)
    if options.output not in ("numpy", "torch"):
        raise ConfigError(f"Accelerate trains on torch tensors; drop the loader's output={options.output!r}")
    changes: dict[str, Any] = {"output": "torch"}
    if options.device is None and accelerator.device_placement:
        changes["device"] = accelerator.device
    if options.rank is None and options.mesh is None:
        changes["mesh"] = Mesh({"dp": place.ranks, "tp": place.peers}, rank=accelerator.process_index)
    if accelerator.split_batches and options.batch_tokens is not None:
        raise ConfigError(
            "split_batches=True makes a batch size that of all processes together, and batch_tokens is a limit for "
            "each; turn split_batches off, or use global_batch_tokens"
        )
    if accelerator.split_batches and options.batch_size is not None:
        changes |= {"batch_size": None, "global_batch_size": options.batch_size * options.accumulate}
    return changes


def _check_options(accelerator: Any, session: LoaderSession) -> None:
    spec, place, steps = session.settle(), find_data_place(accelerator), accelerator.gradient_accumulation_steps
    if place.peers > 1 and spec.ranks > 1 and (spec.rank, spec.ranks) != place[:2] and not session.options.split_by:
        raise ConfigError(
            f"each {place.peers} neighbouring processes form a tensor- or context-parallel group and need the same "
            f"rows, but this loader makes process {accelerator.process_index} data rank {spec.rank} of {spec.ranks}; "
            "leave its rank, world_size and mesh out"
        )
    if steps % spec.accumulate:
        raise ConfigError(
            f"the loader has accumulate={spec.accumulate} but gradient_accumulation_steps={steps}, so the optimizer "
            "would step inside one of the loader's steps; make the two equal"
        )
