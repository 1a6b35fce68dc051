"""Which fields of a document have a value for each token, and what fills them in a packed row."""

import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.dataset._pack_options import PackOptions
from feedline.errors import ConfigError, SampleError
from feedline.workers._context import current

ADDED = ("positions", "segment_ids")
PROBED_DOCUMENTS = 7
IGNORED_LABEL = -100  # what torch's losses leave out


class TokenField(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # of one token's value
    pad: float
    first: float | None


class PackedFields:
    """What becomes of each field of the documents, as a few of them show."""

    def __init__(self, samples: Sequence[Any], options: PackOptions) -> None:
        self._field, self._keep = options.field, options.keep
        if taken := [name for name in self._keep if name in (options.field, *ADDED)]:
            raise ConfigError(f"keep names {taken[0]!r}, which holds a value for each token of a row; leave it out")
        if samples and all(isinstance(sample, Mapping) for sample in samples):
            if absent := [name for name in self._keep if not any(name in sample for sample in samples)]:
                warnings.warn(
                    f"keep names {absent}, but the first documents have only the fields {list(samples[0])}; "
                    "a document that lacks a kept field gives None",
                    stacklevel=4,
                )
            samples = [{name: value for name, value in one.items() if name not in self._keep} for one in samples]
        found = _token_fields(samples, options.field, options.pad, options.first) if samples else ({}, set())
        self.per_token, self.dropped = found
        self.known = self.dropped | self.per_token.keys() | set(self._keep)

    def kept_values(self, sample: Any) -> tuple[Any, ...]:
        return tuple(map(sample.get, self._keep))

    def check_others(self, sample: Any, length: int, describe: Callable[[], str]) -> None:
        """Looks at fields that the first documents lacked, or left empty."""
        for name in sample.keys() - self.known:
            if is_per_token(sample[name], range(length)):
                raise SampleError(
                    f"{describe()} has a value for each token in {name!r}, but most of the first documents do not, "
                    "so the rows have no such field; add it to every document in a `map`, or drop it"
                )
            if not is_blank(sample[name]):
                current().warn(f"pack drops {name}", self.describe_dropped([name]))

    def describe_dropped(self, names: Iterable[Any]) -> str:
        return (
            f"pack leaves out {sorted(names, key=repr)}, since it keeps only fields with a number for each of "
            f"{self._field!r}; name them in keep= to carry them along, or drop them with `columns=` or in a `map`"
        )


def blank_rows(field: TokenField | None, count: int, length: int, *, filled: bool = True) -> np.ndarray[Any, Any]:
    """A field of a batch, all padding if `filled`. `None` stands for a field of `ADDED`, which is left unfilled."""
    if field is None:
        return current().empty((count, length), np.int64)
    array = current().empty((count, length, *field.shape), field.dtype)
    if filled:
        array.fill(field.pad)
    return array


def _numbers(value: Any) -> np.ndarray[Any, Any] | None:
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__len__"):
        return None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        return None
    return array if array.ndim and array.dtype.kind in "biuf" else None


def _token_fields(
    samples: Sequence[Any], field: str, pad: Mapping[str, Any] | None, first: Mapping[str, Any] | None
) -> tuple[dict[str, TokenField], set[Any]]:
    """Judges from a few documents, once, so that a row's fields never depend on which documents it holds.

    Also returns the fields that plainly have no value for each token. The others may have one in later documents.
    """
    for sample in samples:
        if not isinstance(sample, Mapping):
            raise ConfigError(
                f"pack needs dict samples, not a {type(sample).__name__}; write ds.map(lambda x: {{{field!r}: x}})"
            )
    documents = [{name: _numbers(value) for name, value in sample.items()} for sample in samples]
    sized = [(document, len(tokens)) for document in documents if (tokens := document.get(field)) is not None]
    if not sized:
        raise ConfigError(
            f"pack(field={field!r}) needs a list or array of numbers in that field, and the samples have "
            + ", ".join(f"{name!r} ({type(value).__name__})" for name, value in samples[0].items())
            + "; name the field that holds the tokens, or tokenise with map() first"
        )
    fields = {}
    for name in dict.fromkeys(name for document in documents for name in document):
        values = [value for found, size in sized if (value := found.get(name)) is not None and len(value) == size]
        if 2 * len(values) > len(sized):
            fields[name] = _field(name, values)
        elif name == "labels" and any(found.get(name) is not None for found, _ in sized):
            raise ConfigError(f"'labels' is not as long as {field!r}, so it cannot be packed; give each token a label")
    for name in ADDED:
        if name in fields:
            raise ConfigError(f"pack adds the field {name!r}, which these samples already have; rename or drop it")
    if first is not None and not first:
        first = dict.fromkeys(fields)
    for option, given in (("pad", pad), ("first", first)):
        for name, value in (given or {}).items():
            if name not in fields:
                raise ConfigError(f"{option} names {name!r}, but the fields with a value per token are {list(fields)}")
            if (option, value) != ("first", None) and not _fits(value, fields[name].dtype):
                raise ConfigError(f"{option}[{name!r}] is {value!r}, which a field of {fields[name].dtype} cannot hold")
            change: dict[str, Any] = {option: value}
            fields[name] = fields[name]._replace(**change)
    dropped = {
        name
        for sample, document in zip(samples, documents, strict=True)
        for name, value in sample.items()
        if name not in fields and not is_blank(value) and not is_per_token(value, document.get(field))
    }
    return fields, dropped


def is_blank(value: Any) -> bool:
    return value is None or ((array := _numbers(value)) is not None and not len(array))


def is_per_token(value: Any, tokens: Any) -> bool:
    return tokens is not None and (array := _numbers(value)) is not None and len(array) == len(tokens)


def _field(name: Any, values: list[np.ndarray[Any, Any]]) -> TokenField:
    dtype, shape = np.result_type(*{value.dtype for value in values if len(value)} or [np.int64]), values[0].shape[1:]
    if dtype.kind in "iu" and not shape:
        dtype = np.dtype(np.int64)  # what embeddings and losses take, and the same for every source of a mix
    if name == "labels" and _fits(IGNORED_LABEL, dtype):
        return TokenField(dtype, shape, IGNORED_LABEL, IGNORED_LABEL)
    return TokenField(dtype, shape, 0, None)


def _fits(value: Any, dtype: np.dtype[Any]) -> bool:
    if not isinstance(value, numbers.Real | np.bool_):
        return False
    if dtype.kind == "f":
        return True
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return float(value).is_integer() and low <= float(value) <= high
