"""Sees to it that the documents of a packed row stay apart in a model of Transformers, and warns where they do not."""

import functools
import warnings
from typing import Any

from feedline._optional import require
from feedline.dataset._dataset import Dataset
from feedline.dataset._token_fields import IGNORED_LABEL
from feedline.dataset._tree import is_tensor

# The trial rows hold two documents of this many tokens.
_TRIAL_TOKENS = 4
# Experts that get other numbers of tokens round differently, so documents that are apart need not be equal bit for bit.
_ROUNDING = 0.01


def is_packed(dataset: Dataset) -> bool:
    return any(node.label == "packing" for node in dataset._content.walk())


def is_of_transformers(model: Any) -> bool:
    """Also true of a wrapper that passes on attributes, such as PEFT's."""
    return hasattr(model, "get_input_embeddings") and hasattr(getattr(model, "config", None), "get_text_config")


def passes_inputs_on(trainer: Any) -> bool:
    """Whether the model is sure to get a batch whole. A user's step may ignore a new field, or need a dropped one."""
    steps = trainer.compute_loss, trainer.training_step
    return is_of_transformers(trainer.model) and all(
        step.__module__.startswith(("transformers.", "trl.")) for step in steps
    )


def has_boundaries(inputs: dict[str, Any]) -> bool:
    """Whether the inputs can tell a model where documents start."""
    return "position_ids" in inputs or "cu_seq_lens_q" in inputs or getattr(inputs.get("attention_mask"), "ndim", 0) > 2


def count_context_peers(accelerator: Any) -> int:
    return int(getattr(getattr(accelerator, "parallelism_config", None), "cp_size", 1))


def _labels_first_tokens(inputs: dict[str, Any], starts: Any) -> bool:
    """As when a collator copies the tokens. Labels that differ from the tokens are shifted, or are no tokens at all."""
    ids, labels = inputs.get("input_ids"), inputs.get("labels")
    if ids is None or labels is None or getattr(labels, "shape", None) != ids.shape:
        return False
    counted = labels != IGNORED_LABEL
    return bool((counted[:, 1:] & starts).any() and (labels == ids)[counted].all())


class BoundaryKeeper:
    """Transformers reads boundaries from `position_ids`, but only in some models, and only without a mask or a cache.

    Nothing declares which models do, so the model is tried. A sharded model needs all ranks for that, so the trial
    comes with the first batch that has positions, whatever their values.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._torch = require("torch", "TrainerMixin", extra="torch")
        self._fault: str | None = None
        self._tried = False
        self.warn = functools.cache(self._warn)

    def keep(self, inputs: dict[str, Any], positions: Any = None) -> dict[str, Any]:
        """`positions` are those of packed rows. They become `position_ids` only for a model that heeds them."""
        positions, mask = inputs.get("position_ids", positions), inputs.get("attention_mask")
        if not is_tensor(positions) or positions.ndim != 2 or getattr(mask, "ndim", 2) != 2:
            return inputs
        if not self._tried:
            self._tried, self._fault = True, self._find_fault(inputs)
        starts = positions[:, 1:] == 0
        real = self._torch.ones_like(positions, dtype=bool) if mask is None else mask != 0
        if positions.shape != real.shape or positions.shape != inputs.get("input_ids", positions).shape:
            self.warn("the collator changed the rows' shape, so their positions do not fit; use fl.varlen_collate()")
        elif not (starts & real[:, 1:] & real[:, :-1]).any():
            pass
        elif self._fault is not None:
            self.warn(self._fault)
        elif ((real[:, 1:] != real[:, :-1]) & ~starts).any() or not (mask is None or passes_inputs_on(self._trainer)):
            self.warn(
                "Transformers ignores the starts in `position_ids` beside an `attention_mask`; leave the mask out"
            )
        else:
            if _labels_first_tokens(inputs, starts):
                self.warn(
                    "`labels` has each one predict the next one's first token, and may cover the padding; give the "
                    "rows `labels` before `pack`, and use no collator that makes its own"
                )
            # The padding is a document of its own, so the mask says nothing more.
            unmasked = {name: value for name, value in inputs.items() if name != "attention_mask"}
            return unmasked | {"position_ids": positions} | self._without_cache()
        return inputs

    def _warn(self, reason: str) -> None:
        warnings.warn(f"the documents in a row may see each other: {reason}", stacklevel=2)

    def _without_cache(self) -> dict[str, bool]:
        return {"use_cache": False} if getattr(self._trainer.model.config.get_text_config(), "use_cache", 0) else {}

    def _find_fault(self, inputs: dict[str, Any]) -> str | None:
        model = self._trainer.model
        if count_context_peers(self._trainer.accelerator) > 1:
            return "context parallelism drops the mask between them; give each document a row of its own"
        modes = {module: module.training for module in model.modules()}
        try:
            model.eval()
            change = (self._run_trial(inputs, 0) - self._run_trial(inputs, 1)).abs()
            # Counted from the end, since prompt tuning puts tokens of its own in front.
            changed, leaked = change[:, -2 * _TRIAL_TOKENS : -_TRIAL_TOKENS].mean(), change[:, -_TRIAL_TOKENS:].mean()
        except Exception as error:  # a model may need more than tokens, and must still train
            return f"{type(model).__name__} could not be tried on a packed row ({type(error).__name__}: {error})"
        finally:
            for module, mode in modes.items():
                module.training = mode
        if leaked <= _ROUNDING * changed:
            return None
        return (
            f"in a trial, {type(model).__name__} let one document change the next in spite of `position_ids`; give "
            "each document a padded row of its own, or try another attn_implementation"
        )

    def _run_trial(self, inputs: dict[str, Any], first: int) -> Any:
        # Some models draw even in evaluation. Both trials need the same draws, and training must not lose any.
        device = self._trainer.args.device
        with self._torch.no_grad(), self._torch.random.fork_rng([device] if device.type == "cuda" else []):
            return self._trainer.model(**self._make_trial(inputs, first))[0].float()

    def _make_trial(self, inputs: dict[str, Any], first: int) -> dict[str, Any]:
        """Rows in the form of `inputs`, in which only the first document depends on `first`."""
        torch, rows = self._torch, 1 if len(inputs["input_ids"]) == 1 else 2
        places = torch.arange(2 * _TRIAL_TOKENS * rows, device=self._trainer.args.device).view(rows, -1)
        documents = places // _TRIAL_TOKENS
        # Special tokens lie at a vocabulary's ends.
        size = self._trainer.model.config.get_text_config().vocab_size
        ids = (size // 3 + places + first * (documents % 2 == 0)) % size
        offsets = (torch.arange(2 * rows + 1, device=places.device) * _TRIAL_TOKENS).int()
        optional = {
            "cu_seq_lens_q": offsets,
            "cu_seq_lens_k": offsets,
            "max_length_q": _TRIAL_TOKENS,
            "max_length_k": _TRIAL_TOKENS,
            "seq_idx": documents.int(),
        }
        given = {name: value for name, value in optional.items() if name in inputs}
        return {"input_ids": ids, "position_ids": places % _TRIAL_TOKENS} | given | self._without_cache()
