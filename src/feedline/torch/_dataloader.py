"""torch's DataLoader on feedline's workers."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import torch.utils.data

from feedline._checks import check_int
from feedline.report._report import Report
from feedline.topology._lightning import warn_if_lightning_read_ahead
from feedline.torch import _state
from feedline.torch._copies import CopyWatch, warn_if_replaced
from feedline.torch._dataset_state import SnapshotInterval
from feedline.torch._fetch import READ
from feedline.torch._iterator import Batches, InlineBatches, PassHistory
from feedline.torch._prefetch import IndexBatches, StreamBatches

_Sample = TypeVar("_Sample", covariant=True)


class _DatasetStage:
    label = "the dataset"

    def __init__(self, noun: str) -> None:
        self._noun = noun

    def describe(self, sample: int) -> str:
        return f"{self._noun} {sample}"


class DataLoader(torch.utils.data.DataLoader[_Sample], Generic[_Sample]):  # type: ignore[misc]
    """Takes the arguments of `torch.utils.data.DataLoader` and gives the same batches.

    Large batches come through shared buffers that are used again, a worker that dies on map-style data is replaced,
    and there are `state_dict`, `load_state_dict` and `report`. As in torchdata's `StatefulDataLoader`, the state
    includes that of the dataset and its iterator, which workers take every `snapshot_every_n_steps` batches.
    """

    _is_accelerate_prepared = CopyWatch()
    _stand_in: str | None = None  # words for a copy that has taken this loader's place
    snapshot_every_n_steps: SnapshotInterval = "auto"

    def __init__(self, *args: Any, snapshot_every_n_steps: SnapshotInterval = "auto", **kwargs: Any) -> None:
        if snapshot_every_n_steps not in ("auto", None):
            snapshot_every_n_steps = check_int("snapshot_every_n_steps", snapshot_every_n_steps, least=0)
        self.snapshot_every_n_steps = snapshot_every_n_steps
        super().__init__(*args, **kwargs)

    # Trainers rebuild a loader from its signature, so this one shows the arguments of the installed torch.
    __init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            *inspect.signature(torch.utils.data.DataLoader.__init__).parameters.values(),
            inspect.signature(__init__).parameters["snapshot_every_n_steps"],
        ]
    )

    @functools.cached_property
    def _pass_history(self) -> PassHistory:
        return PassHistory()

    def _get_iterator(self) -> Batches:
        self._stand_in = None
        if self.num_workers == 0:
            return InlineBatches(self)
        self.check_worker_number_rationality()
        return StreamBatches(self) if self._is_stream() else IndexBatches(self)

    def _is_stream(self) -> bool:
        return isinstance(self.dataset, torch.utils.data.IterableDataset)

    def state_dict(self) -> dict[str, Any]:
        """The batches that the newest loop has received, whatever the workers have loaded ahead, and its datasets."""
        warn_if_replaced(self)
        history = self._pass_history
        state = history.loaded or _state.capture(self, history.current)
        warn_if_lightning_read_ahead(
            lambda: state["pass"] is not None and _state.length(self) is None,
            "give the dataset or sampler a __len__, or save at the ends of epochs",
        )
        return _state.stored(self, state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next loop give the rest of the saved pass or, if nothing of it was left, the pass after it."""
        warn_if_replaced(self)
        self._pass_history.loaded = _state.load(self, state_dict)

    def report(self) -> Report:
        """Where the time has gone since this loader was made, and what would help."""
        stages = {READ: _DatasetStage("item" if self._is_stream() else "sample")}
        backend = "process" if self.num_workers else "inline"
        return self._pass_history.recorder.report(stages, workers=self.num_workers, backend=backend)

    def __getstate__(self) -> dict[str, Any]:
        """A copy shares neither the workers nor the position."""
        return {name: value for name, value in vars(self).items() if name != "_pass_history"} | {"_iterator": None}
