"""`varlen_collate`: all documents of a batch in one row, with the offsets that variable-length attention takes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.collation._survey import as_sequence
from feedline.dataset._token_fields import IGNORED_LABEL
from feedline.dataset._tree import is_tensor
from feedline.errors import ConfigError
from feedline.workers._context import current

_TOKEN_NAMES = ("tokens", "input_ids")
# The offsets take the place of these. Transformers would ignore the offsets if it were given a mask too.
_REPLACED = frozenset({"segment_ids", "positions", "position_ids", "attention_mask"})
Row = Mapping[Any, Any]


@dataclasses.dataclass(frozen=True)
class VarlenCollate:
    shift: bool

    releases_gil = True

    def __call__(self, samples: Sequence[Any]) -> dict[Any, Any]:
        rows = [sample if isinstance(sample, Mapping) else {"tokens": sample} for sample in samples]
        token_names = list(map(_find_token_name, rows))
        tokens = [_to_integers(name, row[name]) for name, row in zip(token_names, rows, strict=True)]
        lengths = list(map(len, tokens))

        def join(name: str, default: Callable[[NDArray[Any]], NDArray[Any]]) -> NDArray[Any]:
            parts = [
                default(ids) if row.get(name) is None else _to_integers(name, row[name])
                for row, ids in zip(rows, tokens, strict=True)
            ]
            _check_lengths(name, parts, lengths, "give it one value for each token")
            return _concatenate(parts)

        names = dict.fromkeys(name for row in rows for name in row)
        segments = join("segment_ids", np.ones_like)
        if "attention_mask" in names:
            segments *= join("attention_mask", np.ones_like) != 0
        begins = np.ones(len(segments), bool)
        np.not_equal(segments[1:], segments[:-1], out=begins[1:])
        row_starts = np.cumsum([0, *lengths])
        begins[row_starts[row_starts < len(begins)]] = True
        if "position_ids" in names:
            begins |= join("position_ids", np.ones_like) == 0
        kept = slice(None) if segments.all() else np.flatnonzero(segments)

        batch = self._describe(_concatenate(tokens)[kept], join("labels", np.asarray)[kept], begins[kept])
        for name in names:
            if name not in batch and name not in _REPLACED and name not in token_names:
                values = [row.get(name) for row in rows]
                if any(_is_per_token(name, row, row[key]) for row, key in zip(rows, token_names, strict=True)):
                    batch[name] = _flatten(name, values, lengths)[kept][None]
                else:
                    batch[name] = values
        return batch

    def _describe(self, tokens: NDArray[Any], labels: NDArray[Any], begins: NDArray[Any]) -> dict[Any, Any]:
        """The fields that every batch has. `begins` is true at the first token of each document."""
        offsets = np.append(np.flatnonzero(begins), len(tokens))
        starts, sizes = offsets[:-1], np.diff(offsets)
        inputs, targets, positions = (current().empty((1, len(tokens)), np.int64) for _ in range(3))
        inputs[0] = tokens
        np.subtract(np.arange(len(tokens)), np.repeat(starts, sizes), out=positions[0])
        if self.shift:
            targets[0, :-1] = labels[1:]
            targets[0, offsets[1:] - 1] = IGNORED_LABEL
        else:
            targets[0] = labels
            targets[0, starts] = IGNORED_LABEL
        longest = int(sizes.max(initial=0))
        return {
            "input_ids": inputs,
            "labels": targets,
            "position_ids": positions,
            "cu_seq_lens_q": offsets.astype(np.int32),
            "cu_seq_lens_k": offsets.astype(np.int32),
            "max_length_q": longest,
            "max_length_k": longest,
        }


def _find_token_name(row: Row) -> str:
    for name in _TOKEN_NAMES:
        # Tagging datasets keep their words in "tokens", beside the ids.
        if (value := row.get(name)) is not None and not (isinstance(value, list) and value and type(value[0]) is str):
            return name
    raise ValueError(
        f'varlen_collate needs token ids in "tokens" or "input_ids", and a row has none there among {list(row)}; '
        "tokenise it with fl.text.Tokenize, or rename the field in a `map`"
    )


def _to_integers(name: str, value: Any) -> NDArray[Any]:
    array = as_sequence(list(value) if isinstance(value, tuple | range) else value)
    if array is None or array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise ValueError(
            f"varlen_collate needs one whole number for each token in {name!r}, and a row has {value!r:.60}; "
            "convert or rename that field in a `map`"
        )
    return array


def _concatenate(parts: list[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate(parts, dtype=np.int64, casting="unsafe") if parts else np.empty(0, np.int64)


def _is_per_token(name: Any, row: Row, tokens: Any) -> bool:
    """Goes by types and names. A ragged row's length may equal that of any other field by chance."""
    value = row.get(name)
    if isinstance(value, list):
        alike = isinstance(tokens, list) or str(name).endswith(("mask", "masks"))
        return alike and bool(value) and isinstance(value[0], int | float | np.number | np.bool_)
    if not (isinstance(value, np.ndarray) or is_tensor(value)) or (array := as_sequence(value)) is None:
        return False
    return len(array) == len(tokens) if "segment_ids" in row else array.ndim == 1


def _flatten(name: Any, values: list[Any], lengths: list[int]) -> NDArray[Any]:
    parts = [np.empty(0) if (array := as_sequence(value)) is None else array for value in values]
    remedy = (
        "varlen_collate flattens such a field, so give it one number for each token in every row; to have it listed "
        f"instead, wrap it with ds.map(lambda value: [value], field={name!r})"
    )
    _check_lengths(name, parts, lengths, remedy)
    flat = np.concatenate([part for part in parts if len(part)] or parts)
    return flat.astype(np.int64, copy=False) if flat.dtype.kind in "iu" and flat.ndim == 1 else flat


def _check_lengths(name: Any, parts: list[NDArray[Any]], lengths: list[int], remedy: str) -> None:
    for part, length in zip(parts, lengths, strict=True):
        if len(part) != length:
            raise ValueError(f"a row has {length} tokens but {len(part)} values in {name!r}; {remedy}")


def varlen_collate(*, shift: bool = False) -> Callable[[Sequence[Any]], dict[Any, Any]]:
    """A `collate` that lays the documents of packed or ragged rows end to end, with no padding.

    The batch has `input_ids`, `labels` and `position_ids` of shape (1, tokens), the documents' offsets in
    `cu_seq_lens_q` and `cu_seq_lens_k`, and the longest one's length in `max_length_q` and `max_length_k`. Labels are
    unshifted, as Transformers takes them; with `shift`, each is the next token of its document.
    """
    if not isinstance(shift, bool):
        raise ConfigError(f"shift={shift!r} must be True or False")
    return VarlenCollate(shift)
