"""Makes the batches that TRL's `SFTTrainer` takes from feedline's rows of tokens."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feedline.collation._pad import PadCollate
from feedline.collation._varlen import VarlenCollate
from feedline.dataset._token_fields import IGNORED_LABEL
from feedline.dataset._tree import is_tensor
from feedline.errors import ConfigError
from feedline.loader._loader import Loader
from feedline.trainers._transformers_boundaries import count_context_peers, has_boundaries
from feedline.trainers._transformers_inputs import ModelInputs, Valid
from feedline.trainers._trl_setup import is_set
from feedline.workers._context import current

_TOKENS = frozenset({"tokens", "input_ids"})
_ANY_BOUNDARIES = frozenset({"segment_ids", "positions", "position_ids", "seq_lengths"})
_PER_TOKEN = _TOKENS | _ANY_BOUNDARIES | {"labels", "attention_mask", "assistant_masks", "completion_mask"}
# What a rank with no rows runs on, since the other ranks wait for its gradients and metrics.
_BLANK = {"input_ids": [0, 0], "labels": [IGNORED_LABEL] * 2}


def _is_trls(collator: Any) -> bool:
    return type(collator).__name__ == "DataCollatorForLanguageModeling" and type(collator).__module__.startswith("trl.")


class SftRows:
    """Does to a row what TRL's preparation does to a tokenised one. It goes to workers, so it holds no trainer."""

    def __init__(self, args: Any) -> None:
        self._max_length, self._limits_packed = args.max_length, is_set(args, "max_length")
        self._keeps_end = getattr(args, "truncation_mode", None) == "keep_end"
        self._keeps_all = not args.remove_unused_columns
        self.masks = ["assistant_masks"] + ["completion_mask"] * (args.completion_only_loss is not False)
        self._needed = {"assistant_masks": "assistant_only_loss", "completion_mask": "completion_only_loss"}
        self._needed = {mask: option for mask, option in self._needed.items() if getattr(args, option)}

    def convert(self, row: Any, warn: Callable[[str, str], None]) -> dict[str, Any]:
        """`input_ids` and `labels` without padding, and for a packed row its `seq_lengths`."""
        row = row if isinstance(row, Mapping) else {"tokens": row}
        fields = {name: row[name] for name in _PER_TOKEN & row.keys() if row[name] is not None}
        for mask, option in self._needed.items():
            if not fields.keys() & {mask, "labels"}:
                raise ConfigError(
                    f"{option}=True needs `labels` or `{mask}` in each row, and one has only {list(row)}; "
                    "tokenise with fl.text.Chat, or add the field with `map`"
                )
        fields |= {name: np.asarray(fields[name]) for name in fields.keys() & self.masks}
        is_packed = bool(fields.keys() & _ANY_BOUNDARIES)
        if "seq_lengths" in fields:
            fields["segment_ids"] = np.repeat(np.arange(len(lengths := fields.pop("seq_lengths"))) + 1, lengths)
        if "positions" in fields and "segment_ids" not in fields:
            fields.setdefault("position_ids", fields["positions"])
        try:
            flat = VarlenCollate(shift=False)([fields])
        except ValueError as error:
            raise ConfigError(
                f"SFTTrainer does not tokenise feedline data, and a row with {list(row)} is not ready for it; "
                f"map fl.text.Chat or fl.text.Tokenize over the dataset ({error})"
            ) from error
        ids, labels = flat["input_ids"][0], flat["labels"][0]
        for name in flat.keys() & self.masks:
            labels[flat[name][0] == 0] = IGNORED_LABEL
        result = {name: row[name] for name in row if name not in _PER_TOKEN and self._keeps_all}
        kept = slice(None)
        if is_packed:
            result["seq_lengths"] = np.diff(flat["cu_seq_lens_q"]).tolist()
            self.check_uncut(len(ids), warn)
        elif self._max_length is not None and len(ids) > self._max_length:
            kept = slice(-self._max_length, None) if self._keeps_end else slice(self._max_length)
            warn(
                "truncated", f"rows are cut to max_length={self._max_length} tokens; set it to None to keep them whole"
            )
        return result | {"input_ids": ids[kept].tolist(), "labels": labels[kept].tolist()}

    def check_uncut(self, length: int, warn: Callable[[str, str], None]) -> None:
        if self._limits_packed and self._max_length is not None and length > self._max_length:
            warn(
                "uncut",
                f"max_length={self._max_length} does not cut rows that are packed or collated already, and one has "
                f"{length} tokens; give that length to `pack`",
            )


@dataclasses.dataclass
class SftCollator:
    """A collator of the user's, which gets tokenised rows in TRL's form, and other rows as they are."""

    collate: Callable[[list[Any]], Any]
    rows: SftRows

    def __call__(self, samples: list[Any]) -> Any:
        if samples and isinstance(samples[0], Mapping) and not samples[0].keys() & _TOKENS:
            return self.collate(samples)
        return self.collate([self.rows.convert(sample, current().warn) for sample in samples])


def choose_collate(trainer: Any) -> Callable[[list[Any]], Any]:
    """The cheap collators run in the trainer, where filler is known and can be left out before rows are joined."""
    collator = trainer.data_collator
    return (
        list
        if _is_trls(collator) or isinstance(collator, VarlenCollate)
        else SftCollator(collator, SftRows(trainer.args))
    )


class SftInputs(ModelInputs):
    def __init__(self, trainer: Any, loader: Loader, *, training: bool) -> None:
        super().__init__(trainer, loader, None, training=training)
        self._trainer, self._rows, self._warned = trainer, SftRows(trainer.args), set[str]()
        self._packing = "packing" if training else "eval_packing"
        if any(isinstance(one, VarlenCollate) and one.shift for one in (self._collate, trainer.data_collator)):
            raise ConfigError("SFTTrainer shifts the labels itself; use fl.varlen_collate() without shift=True")

    def __call__(self, batch: Any, valid: Valid) -> tuple[dict[str, Any], Valid]:
        assert self._keeper is not None
        if self._collate is list or isinstance(self._collate, PadCollate | None):
            inputs, valid = self._collate_rows(batch, valid)
        else:
            inputs, valid = self._check_collated(batch, valid)
        if self._packed and count_context_peers(self._trainer.accelerator) > 1:
            raise ConfigError("context parallelism drops the mask between a packed row's documents; do not `pack`")
        if getattr(self._trainer.args, self._packing) and not self._packed:
            raise ConfigError(
                f"{self._packing}=True does not pack feedline data; call `.pack(length)` on the dataset, after "
                "`measure` or `cache` unless it is a stream"
            )
        if self._packed and not has_boundaries(inputs):
            self._keeper.warn("the model gets no `position_ids`; keep `segment_ids`, and use no collator of your own")
        if "cu_seq_lens_q" in inputs and "seq_idx" not in inputs:
            # Convolutions along the sequence take their boundaries from this.
            sizes = inputs["cu_seq_lens_q"].diff()
            numbers = sizes.new_tensor(range(len(sizes)))
            inputs["seq_idx"] = numbers.repeat_interleave(sizes).view_as(inputs["input_ids"])
        return self._keeper.keep(inputs), valid

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=2)

    def _collate_rows(self, batch: Any, valid: Valid) -> tuple[dict[str, Any], Valid]:
        if self._collate is list:
            rows, names = batch, {name for row in batch if isinstance(row, Mapping) for name in row}
        else:
            rows, names = self._split(self._to_dict(batch)), set(batch)
        self._packed |= bool(names & {"segment_ids", "seq_lengths"})
        rows = [self._rows.convert(row, self._warn) for at, row in enumerate(rows) if valid is None or valid[at]]
        rows = [row for row in rows if row["input_ids"]]
        # A rank with no rows sees no names, yet must give positions like the others, to join them in the model's trial.
        packed = bool(names & _ANY_BOUNDARIES) if names else self._packed
        return self._join(rows or [dict(_BLANK)], packed=packed), np.ones(len(rows), bool)

    def _join(self, rows: list[dict[str, Any]], *, packed: bool) -> dict[str, Any]:
        collator = self._trainer.data_collator
        for row in rows if packed else ():
            row.setdefault("seq_lengths", [len(row["input_ids"])])
            if isinstance(collator, VarlenCollate):
                row["position_ids"] = np.concatenate(list(map(np.arange, row.pop("seq_lengths"))))
        layers = set(getattr(self._trainer.model.config.get_text_config(), "layer_types", None) or ())
        if packed and _is_trls(collator) and layers - {"full_attention", "sliding_attention"}:
            # The kernels of recurrent layers take boundaries only in a single row.
            collator = dataclasses.replace(collator, padding_free=True)
        return dict(self._tensors.finish(self._to_dict(collator(rows))))

    def _split(self, batch: dict[str, Any]) -> list[dict[str, Any]]:
        """The rows of a batch that feedline stacked or padded."""
        tokens = next((name for name in ("input_ids", "tokens") if name in batch), None)
        if tokens is None:
            return [batch]  # to be refused, with its fields named
        if isinstance(pad := self._collate, PadCollate):
            mask = pad.mask.get(tokens) if isinstance(pad.mask, Mapping) else pad.mask
            if mask is not None:
                batch["attention_mask"] = batch.pop(mask)
            elif not (batch.keys() & {"segment_ids", "attention_mask"} or ("labels" in batch and pad.side == "right")):
                raise ConfigError('SFTTrainer cannot tell padding from tokens; give pad_collate mask="attention_mask"')
        columns = {name: value.cpu() if is_tensor(value) else value for name, value in batch.items()}
        columns = {name: value for name, value in columns.items() if not isinstance(value, Mapping)}
        return [{name: value[at] for name, value in columns.items()} for at in range(len(batch[tokens]))]

    def _check_collated(self, batch: Any, valid: Valid) -> tuple[dict[str, Any], Valid]:
        inputs = self._tensors.finish(self._to_dict(batch))
        if not inputs.keys() >= {"input_ids", "labels"} or "seq_lengths" in inputs:
            raise ConfigError(
                f"SFTTrainer needs `input_ids`, `labels` and any boundaries as `position_ids`, and the collator gives "
                f"{list(inputs)}; leave the collator out"
            )
        if not inputs["input_ids"].numel():
            return self._join([dict(_BLANK)], packed=has_boundaries(inputs)), np.zeros(0, bool)
        for name in inputs.keys() & self._rows.masks:
            inputs["labels"] = inputs["labels"].masked_fill(inputs.pop(name) == 0, IGNORED_LABEL)
        self._rows.check_uncut(inputs.get("max_length_q", inputs["input_ids"].shape[-1]), self._warn)
        if valid is None:
            offsets = inputs.get("cu_seq_lens_q")
            return inputs, None if offsets is None else np.ones(len(offsets.unique()) - 1, bool)
        if not valid.all():
            if len(inputs["labels"]) == len(valid) or not valid.any():
                inputs["labels"] = inputs["labels"].clone()
                inputs["labels"][np.flatnonzero(~valid[: len(inputs["labels"])]).tolist()] = IGNORED_LABEL
            else:
                self._warn("filler", 'the copies that tail="pad" adds count once rows are joined; use tail="keep"')
        return inputs, valid
