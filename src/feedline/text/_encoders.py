"""One interface to the tokenizer libraries, each through its fastest call."""

import array
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._optional import require

Span = tuple[int, int]

_WORTH_A_CALL = 1024  # characters; after each call a thread must wait for the GIL


class Encoder(ABC):
    """Turns text into ids, and adds, cuts and pads nothing. It is thread-safe, and unpickles without the network."""

    # Whether the library raises for lone surrogates by itself, so that no text need be checked ahead.
    rejects_surrogates = True
    # Whether a call spends nearly all its time without the GIL, and on the calling thread.
    suits_threads = False

    def encode(self, texts: list[str]) -> Sequence[Any]:
        """Each text's ids, as a contiguous buffer of int64."""
        return self._call_checked(self._encode, texts)

    def encode_marked(self, texts: list[str], spans: list[list[Span]]) -> list[tuple[Any, list[Span]]]:
        """Each text's ids, and the tokens that overlap each of its spans of characters."""
        marked = []
        for text, buffer, parts in zip(texts, self.encode(texts), spans, strict=True):
            ids = np.asarray(buffer)
            found = [(self._find_cut(text, ids, start)[0], self._find_cut(text, ids, end)[1]) for start, end in parts]
            marked.append((ids, found))
        return marked

    @abstractmethod
    def find_id(self, token: str) -> int | None: ...

    def list_added_tokens(self) -> dict[str, bool]:
        """The tokens that are matched whole, and whether each is special."""
        return {}

    def encode_framed(self, text: str) -> list[int]:
        """The ids with the special tokens that the tokenizer adds by default."""
        return list(self.encode([text])[0])

    @abstractmethod
    def _encode(self, texts: list[str]) -> Sequence[Any]: ...

    def _call_checked(self, call: Callable[[list[str]], Sequence[Any]], texts: list[str]) -> Sequence[Any]:
        if not self.rejects_surrogates:
            _check_unicode(texts)
        try:
            return call(texts)
        except (TypeError, ValueError):
            _check_unicode(texts)
            raise
        except BaseException as error:
            # A panic in Rust is no `Exception`, so it would end the worker and blame no sample.
            if type(error).__name__ == "PanicException":
                raise RuntimeError(f"the tokenizer failed: {error}") from error
            raise

    def _find_cut(self, text: str, ids: NDArray[Any], place: int) -> Span:
        """The token boundaries on either side of a place in the text, for libraries that give no offsets."""
        head = np.asarray(self.encode([text[:place]])[0])
        shared = min(len(head), len(ids))
        before = int(np.argmax(np.append(head[:shared] != ids[:shared], True)))
        if before == len(head):
            return before, before
        # White space at the end of a text may be split in another way than it is before a word.
        tail = np.asarray(self.encode([text[place:]])[0])
        if (cut := len(ids) - len(tail)) >= before and np.array_equal(ids[cut:], tail):
            return cut, cut
        return before, before + 1


def _check_unicode(texts: list[str]) -> None:
    for text in texts:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the text has the lone surrogate {text[error.start]!r} at character {error.start}, which is not valid "
                'Unicode; filter such samples out, or map them through text.encode(errors="replace").decode()'
            ) from None


class _TokenizersEncoder(Encoder):
    _tokenizer: Any

    def find_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found


class Tokenizers0Encoder(_TokenizersEncoder):
    """`tokenizers` 0.x, on a copy of its own."""

    rejects_surrogates = False  # its early releases replace them silently
    suits_threads = True

    def __init__(self, definition: str, split_special: bool) -> None:
        self._tokenizer = require("tokenizers", "This tokenizer", extra="text").Tokenizer.from_str(definition)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = split_special

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizers0Encoder, (self._tokenizer.to_str(), self._tokenizer.encode_special_tokens)

    def _encode(self, texts: list[str]) -> Sequence[Any]:
        # The library encodes a batch of one on the calling thread, which is faster than its pool among busy workers.
        calls = [[text] for text in texts] if sum(map(len, texts)) >= _WORTH_A_CALL * len(texts) else [texts]
        encode = self._tokenizer.encode_batch_fast
        return [array.array("q", one.ids) for some in calls for one in encode(some, add_special_tokens=False)]

    def encode_marked(self, texts: list[str], spans: list[list[Span]]) -> list[tuple[Any, list[Span]]]:
        encodings = self._call_checked(lambda some: self._tokenizer.encode_batch(some, add_special_tokens=False), texts)
        marked = []
        for encoding, parts in zip(encodings, spans, strict=True):
            starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            found = [(int(ends.searchsorted(start, "right")), int(starts.searchsorted(end))) for start, end in parts]
            marked.append((encoding.ids, found))
        return marked

    def list_added_tokens(self) -> dict[str, bool]:
        return {token.content: token.special for token in self._tokenizer.get_added_tokens_decoder().values()}

    def encode_framed(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)


class Tokenizers1Encoder(_TokenizersEncoder):
    """`tokenizers` 1.x, whose compiled tokenizers cannot be changed and so need no copy."""

    def __init__(self, compiled: Any, split_special: bool) -> None:
        self._tokenizer, self._split_special = compiled, split_special
        # Worker processes are told so to keep to one thread, and 1.x does not read the variable.
        if os.environ.get("TOKENIZERS_PARALLELISM", "").lower() in ("false", "0"):
            require("tokenizers", "This tokenizer", extra="text").set_max_threads(1)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizers1Encoder, (self._tokenizer, self._split_special)

    def _encode(self, texts: list[str]) -> Sequence[Any]:
        encodings = self._tokenizer.encode_batch(
            texts, add_special_tokens=False, encode_special_tokens=self._split_special, padding=None, truncation=None
        )
        return [np.from_dlpack(one.ids_dlpack) for one in encodings]

    def list_added_tokens(self) -> dict[str, bool]:
        return {token.content: token.special for token in self._tokenizer.added_tokens.values()}

    def encode_framed(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, padding=None, truncation=None).ids)


class TiktokenEncoder(Encoder):
    """`tiktoken`, whose batched calls only start a pool of Python threads over the calls for one text."""

    def __init__(self, encoding: Any) -> None:
        self._encoding = encoding
        self.rejects_surrogates = hasattr(encoding, "encode_to_numpy")

    def __reduce__(self) -> tuple[Any, ...]:
        # tiktoken pickles a well-known encoding as its name, and downloads it again from that.
        own = self._encoding
        return _rebuild_tiktoken, (own.name, own._pat_str, own._mergeable_ranks, own._special_tokens)

    def _encode(self, texts: list[str]) -> Sequence[Any]:
        if not hasattr(self._encoding, "encode_to_numpy"):
            return [array.array("q", self._encoding.encode_ordinary(text)) for text in texts]
        return [self._encoding.encode_to_numpy(text, disallowed_special=()).astype(np.int64) for text in texts]

    def find_id(self, token: str) -> int | None:
        return self._encoding.encode_single_token(token) if token in self._encoding.special_tokens_set else None


def _rebuild_tiktoken(name: str, pattern: str, ranks: dict[bytes, int], special: dict[str, int]) -> TiktokenEncoder:
    build = require("tiktoken", "This tokenizer").Encoding
    return TiktokenEncoder(build(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=special))


class TransformersEncoder(Encoder):
    """A tokenizer of Transformers that runs Python code of its own, so that a worker must import Transformers."""

    rejects_surrogates = False

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def _encode(self, texts: list[str]) -> Sequence[Any]:
        options = {"add_special_tokens": False, "truncation": False, "padding": False, "verbose": False}
        return [array.array("q", self._tokenizer.encode(text, **options)) for text in texts]

    def find_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.convert_tokens_to_ids(token)
        return found

    def list_added_tokens(self) -> dict[str, bool]:
        return {token.content: token.special for token in self._tokenizer.added_tokens_decoder.values()}

    def encode_framed(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text))
