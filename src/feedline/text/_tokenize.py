"""`Tokenize`: text to token ids."""

import itertools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.dataset._columns import Ragged
from feedline.dataset._form import Form
from feedline.dataset._protocols import Transform
from feedline.errors import ConfigError
from feedline.plan._types import Keys
from feedline.text._fields import replace_field, replace_form, take_field
from feedline.text._open import OpenTokenizer, open_tokenizer

_ID_BYTES = 8


class Tokenize(Transform):
    """Replaces the text in `field` by "tokens", an int64 array. Other fields stay, and a bare `str` becomes a dict.

    `tokenizer` is a tokenizer.json or its folder, a name on the Hugging Face Hub, or a tokenizer of `tokenizers`,
    `transformers` or `tiktoken`. `bos` and `eos` are ids to put before and after each text, or `True` for the
    tokenizer's own. Nothing else is added, and nothing is truncated or padded.
    """

    # Texts and ids are converted under the GIL, which would hold back a pass on many cores.
    releases_gil = False
    random = False
    _pure_ = True

    def __init__(
        self, tokenizer: Any, *, field: str = "text", bos: int | bool | None = None, eos: int | bool | None = None
    ) -> None:
        if not isinstance(field, str):
            raise ConfigError(f"field={field!r} must name one field; to tokenise several, join them in a `map` first")
        opened = open_tokenizer(tokenizer)
        self._encoder, self._field = opened.encoder, field
        self._bos, self._eos = _encode_frame("bos", bos, opened), _encode_frame("eos", eos, opened)

    @property
    def _chunks_suit_threads_(self) -> bool:
        """A stream's texts and tokens pass through the trainer anyway, so processes would spare it little."""
        return self._encoder.suits_threads and type(self).apply is Tokenize.apply

    def apply(self, samples: Sequence[Any], keys: Keys) -> Sequence[Any]:
        texts = take_field(samples, self._field)
        # The libraries would take a list for a pair of texts, and have only obscure errors for the rest.
        if not all(issubclass(kind, str) for kind in set(map(type, texts))):
            raise TypeError(self._describe_odd(next(text for text in texts if not isinstance(text, str))))
        return replace_field(samples, self._field, {"tokens": self._frame(self._encoder.encode(texts))})

    def _frame(self, documents: Sequence[Any]) -> Ragged:
        """Each with BOS and EOS."""
        parts = [self._bos, b"", self._eos] * len(documents)
        parts[1::3] = documents
        # NumPy would give up the GIL for each document that it copies, and then wait to get it back.
        flat = np.frombuffer(bytearray().join(parts), np.int64)
        added = (len(self._bos) + len(self._eos)) // _ID_BYTES
        return Ragged(flat, [0, *itertools.accumulate([len(ids) + added for ids in documents])])

    def _describe_odd(self, value: Any) -> str:
        if value is None:
            return f"the text in {self._field!r} is None, not a str; filter such samples out first"
        remedy = "decode it in a `map` first" if isinstance(value, bytes) else "name the text with field=, or map it"
        return f"the text in {self._field!r} is of type {type(value).__name__}, not a str: {value!r:.40}; {remedy}"

    def _result_form_(self, given: Form) -> Form:
        return replace_form(given, self._field, ["tokens"])


def _encode_frame(role: str, given: Any, tokenizer: OpenTokenizer) -> bytes:
    """The bytes of the id that goes before or after each text, if any does."""
    if given is None or given is False:
        return b""
    if not isinstance(given, numbers.Integral) or not 0 <= int(given) < 2**63:
        raise ConfigError(f"{role}={given!r} must be a token's id, True for the tokenizer's own, or None")
    return np.int64(tokenizer.find_own_id(role) if given is True else int(given)).tobytes()
