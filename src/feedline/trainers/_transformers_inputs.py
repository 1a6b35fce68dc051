"""Makes a model's arguments from a loader's batches, as Hugging Face's `Trainer` would from samples."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.collation._pad import PadCollate
from feedline.collation._varlen import VarlenCollate
from feedline.delivery._open import make_delivery
from feedline.errors import ConfigError
from feedline.loader._loader import Loader
from feedline.trainers._transformers_boundaries import (
    BoundaryKeeper,
    has_boundaries,
    is_of_transformers,
    is_packed,
    passes_inputs_on,
)
from feedline.workers._context import current

# For each row, whether it is real and no filler; `None` if the loader does not say.
Valid = NDArray[np.bool_] | None

_BOUNDARIES = ("positions", "segment_ids")
# The field in which packed rows' positions pass a collator that would drop them.
_CARRIED = "_feedline_positions"


def _loses_boundaries(row: Any, fields: frozenset[str]) -> bool:
    """Trainer drops the fields that the model does not name. Without these two, packed documents run together."""
    packed = isinstance(row, Mapping) and all(name in row for name in _BOUNDARIES)
    return packed and not any(name in row for name in fields & {*_BOUNDARIES, "position_ids"})


def _warn_of_lost_boundaries() -> None:
    current().warn(
        "packed boundaries",
        "remove_unused_columns drops `positions` and `segment_ids`, so the model sees each packed row as one "
        "document; rename `positions` to `position_ids` with `map`, or leave both fields out if that is meant",
    )


def _select_fields(row: Any, fields: frozenset[str]) -> Any:
    if not isinstance(row, Mapping):
        return row
    if "tokens" in row and "input_ids" not in row and "input_ids" in fields and "tokens" not in fields:
        row = {**row, "input_ids": row["tokens"]}
    return {name: value for name, value in row.items() if name in fields}


class CheckedCollator:
    """Trainer's collator, on the fields of each sample that the model names."""

    def __init__(self, collate: Callable[[list[Any]], Any], fields: frozenset[str], trainer: Any) -> None:
        self._collate = collate
        self._fields = fields | {"tokens", "segment_ids"} if isinstance(collate, VarlenCollate) else fields
        self._carries = passes_inputs_on(trainer)

    def __call__(self, samples: list[Any]) -> Any:
        batch = self._collate([_select_fields(sample, self._fields) for sample in samples])
        if not (samples and _loses_boundaries(samples[0], self._fields)):
            return batch
        alike = len({len(sample["positions"]) for sample in samples}) == 1
        if self._carries and alike and isinstance(batch, Mapping) and "position_ids" not in batch:
            return {**batch, _CARRIED: np.stack([sample["positions"] for sample in samples])}
        _warn_of_lost_boundaries()
        return batch


class ModelInputs:
    """`fields` are those that the model names, or `None` if Trainer is to keep them all."""

    def __init__(self, trainer: Any, loader: Loader, fields: frozenset[str] | None, *, training: bool) -> None:
        self._training = training
        self._fields, self._collate = fields, loader._session.options.collate
        self._packed = is_packed(loader.dataset)
        self._tensors = make_delivery("torch", None)
        self._carries = passes_inputs_on(trainer)
        self._keeper = BoundaryKeeper(trainer) if is_of_transformers(trainer.model) else None

    def __call__(self, batch: Any, valid: Valid) -> tuple[dict[str, Any], Valid]:
        inputs = self._to_dict(batch)
        is_plain = isinstance(self._collate, PadCollate | None)
        if is_plain:
            # What Trainer and its default collator do to samples. A collator's own result is passed on whole.
            inputs = self._select(inputs)
        inputs = self._tensors.finish(inputs)
        if not self._training and "cu_seq_lens_q" in inputs and valid is not None and valid.any() and not valid.all():
            warnings.warn(
                "the copies that fill the last step count in this evaluation, since the rows are joined; pass a "
                'fl.Loader with tail="keep"',
                stacklevel=2,
            )
        positions = inputs.pop(_CARRIED, None)
        if self._keeper is None:
            return inputs, valid
        if positions is None and not has_boundaries(inputs):
            if all(name in inputs for name in _BOUNDARIES):
                self._keeper.warn("the model gets `positions` and `segment_ids`; rename the first to `position_ids`")
            elif self._packed and not (is_plain or isinstance(self._collate, CheckedCollator)):
                self._keeper.warn("the collator gives no `position_ids`; use fl.varlen_collate()")
        return self._keeper.keep(inputs, positions), valid

    def _to_dict(self, batch: Any) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise ConfigError(
                f"Trainer needs each batch as a dict of the model's arguments, not a {type(batch).__name__}; "
                "name the fields with `map`"
            )
        return dict(batch)

    def _select(self, batch: dict[str, Any]) -> dict[str, Any]:
        inputs: dict[str, Any] = batch if self._fields is None else _select_fields(batch, self._fields)
        if self._fields is not None and _loses_boundaries(batch, self._fields):
            if self._carries:
                inputs[_CARRIED] = batch["positions"]
            else:
                _warn_of_lost_boundaries()
        if "label" in inputs and "labels" not in inputs:
            inputs["labels"] = inputs.pop("label")
        return inputs
