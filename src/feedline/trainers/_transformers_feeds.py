"""A loader as Hugging Face's `Trainer` sees it, in training and in evaluation.

Neither feed has `set_epoch` or is a torch `DataLoader`, so Trainer and Accelerate can neither move nor shard them.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline._optional import require
from feedline.dataset._tree import is_tensor, map_leaves
from feedline.errors import ConfigError
from feedline.loader._loader import Loader
from feedline.trainers._gather import gather_uneven
from feedline.trainers._transformers_inputs import ModelInputs, Valid


class _Feed:
    def __init__(self, loader: Loader, inputs: ModelInputs) -> None:
        self.loader = loader
        self.dataset = loader.dataset
        self._inputs = inputs

    def __len__(self) -> int:
        return len(self.loader)

    def _pass(self) -> Iterator[tuple[dict[str, Any], Valid]]:
        for item in self.loader:
            batch, info = item if self.loader._with_info else (item, None)
            yield self._inputs(batch, None if info is None else np.asarray(info.valid))


class TrainingFeed(_Feed):
    """One unbroken stream, from which Trainer counts out its epochs.

    Trainer derives its place from `global_step`, which is wrong once the batch size has changed; the stream still
    repeats and skips nothing.
    """

    def __init__(self, loader: Loader, inputs: ModelInputs) -> None:
        super().__init__(loader, inputs)
        self._stream = self._passes()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self._stream

    def _passes(self) -> Iterator[dict[str, Any]]:
        # A resumed pass may be empty, but two empty ones in a row mean that there is no data.
        empty = 0
        while empty < 2:
            empty += 1
            for inputs, _ in self._pass():
                empty = 0
                yield inputs


class EvaluationFeed(_Feed):
    """One pass, with a gather that takes uneven ranks and leaves out filler, so that each row counts once."""

    # Accelerate reads these two from the active loader.
    end_of_dataloader = False
    remainder = -1

    # Trainer gathers the loss first, as `eval_batch_size` copies of the batch's mean.
    loss_is_next = False

    def __init__(self, loader: Loader, inputs: ModelInputs, accelerator: Any, peers: int) -> None:
        super().__init__(loader, inputs)
        loader._session.settle()
        if loader._session.schedule.endless and not loader._session.options.steps_per_epoch:
            raise ConfigError(
                "this data is endless, so its evaluation would be; pass a fl.Loader with steps_per_epoch="
            )
        self._torch = require("torch", "TrainerMixin", extra="torch")
        self._accelerator = accelerator
        self._reports = accelerator.process_index % peers == 0
        self._real = np.zeros(0, bool)
        accelerator.gradient_state._add_dataloader(self)

    def close(self) -> None:
        self._accelerator.gradient_state._remove_dataloader(self)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # Every evaluation sees the same rows with the same random draws.
        self.loader.set_epoch(0)
        batches = self._pass()
        coming = next(batches, None)
        while coming is not None:
            (inputs, valid), coming = coming, next(batches, None)
            self.end_of_dataloader = coming is None
            yield self._without_filler(inputs, valid)

    def _without_filler(self, inputs: dict[str, Any], valid: Valid) -> dict[str, Any]:
        sizes = [len(value) for value in inputs.values() if is_tensor(value) and value.ndim]
        self._real = np.ones(sizes[0] if sizes else 0, bool) if valid is None else valid
        # A rank that has only filler still runs on it, since the model may hold collectives.
        if self._real.all() or not self._real.any() or set(sizes) != {len(self._real)}:
            return inputs
        keep, self._real = self._torch.from_numpy(np.flatnonzero(self._real)), self._real[self._real]
        return {name: value[keep] if is_tensor(value) and value.ndim else value for name, value in inputs.items()}

    def gather(self, results: Any) -> Any:
        """Every rank's real rows of `results`, in rank order."""
        if self.loss_is_next:
            self.loss_is_next = False
            results = results[:1].expand(len(self._real))
        return map_leaves(lambda leaf: self._gather_tensor(leaf) if is_tensor(leaf) else leaf, results)

    def _gather_tensor(self, tensor: Any) -> Any:
        torch, accelerator = self._torch, self._accelerator
        tensor = torch.atleast_1d(tensor)
        if not (self._reports and self._real.any()):
            tensor = tensor[:0]
        elif len(tensor) == len(self._real) and not self._real.all():
            tensor = tensor[torch.from_numpy(np.flatnonzero(self._real))]
        if accelerator.num_processes == 1:
            return tensor
        counts = accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        return gather_uneven(accelerator, tensor, counts)
