"""Samples' lengths. A lookup goes through subsets and concatenations, and so needs no table of all ids."""

import hashlib
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.dataset._content import Content
from feedline.dataset._form import Form
from feedline.dataset._joined import Concatenated, group_rows
from feedline.dataset._request import Request
from feedline.dataset._runner import StageRunner
from feedline.dataset._subset import Subset
from feedline.errors import ConfigError
from feedline.plan._keys import fold, fold_each
from feedline.plan._types import Ids

_USUAL_FIELDS = (None, "tokens", "input_ids")
_HASHED_AT_ONCE = 1 << 14
LONGEST = 2**48


class Unchanged(Content):
    """A node whose samples are those of its child."""

    def __init__(self, child: Content) -> None:
        super().__init__(child.size, child)

    def fetch(self, request: Request, runner: StageRunner) -> Iterable[Any]:
        return self.children[0].fetch(request, runner)

    def form(self) -> Form:
        return self.children[0].form()

    def stored_fields(self, ids: Ids) -> list[frozenset[Any]] | None:
        return self.children[0].stored_fields(ids)

    def replacements(self, sample: int, key: int) -> Ids:
        return self.children[0].replacements(sample, key)


class Measured(Unchanged):
    """Its lengths are int64 or, for `batch_tokens` alone, float64."""

    def __init__(self, child: Content, lengths: Any, column: str | None = None) -> None:
        super().__init__(child)
        self._lengths, self.column = lengths, column

    def lengths(self, field: str | None) -> Ids:
        return np.asarray(self._lengths)


def unwrap_array(values: Any) -> Any:
    """Any kind of array as NumPy's, or as a list with `None` in its gaps if it is masked. The rest stays as it is."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return values.tolist()
    return np.asarray(values) if hasattr(values, "__array__") else values


def _is_number(kind: type) -> bool:
    return kind is not np.timedelta64 and issubclass(kind, numbers.Real)  # a time span's unit would be a guess


def check_lengths(content: Content, values: Any) -> NDArray[Any]:
    """`values` as a new vector with a length for each sample."""
    values = unwrap_array(values)
    if not (values.ndim if isinstance(values, np.ndarray) else isinstance(values, list | tuple | range)):
        raise ConfigError(f"measure takes a function, a column's name or an array of lengths; got {values!r:.60}")
    if len(values) != content.size:
        raise ConfigError(f"measure got {len(values):,} lengths for {content.size:,} samples")
    if not (isinstance(values, np.ndarray) and values.dtype.kind in "iuf" and values.ndim == 1):
        if not all(map(_is_number, set(map(type, values)))):
            wrong = next(index for index, value in enumerate(values) if not _is_number(type(value)))
            raise _no_length(content, wrong, values[wrong])
        values = np.array(list(values))
    if not (fits := (values >= 0) & (values < np.float64(LONGEST))).all():
        raise _no_length(content, int(fits.argmin()), float(values[fits.argmin()]))
    lengths: NDArray[Any] = np.abs(values.astype(np.int64 if values.dtype.kind in "biu" or not len(values) else float))
    return lengths


def _no_length(content: Content, sample: int, value: Any) -> ConfigError:
    return ConfigError(
        f"measure got {value!r:.60} for {content.describe(sample)}; a length is a number that is not negative. "
        "To count the items of a field, write measure(lambda sample: len(sample[...]))"
    )


def find_holders(content: Content) -> list[Content]:
    """The nodes below any subsets and concatenations."""
    if isinstance(content, Subset | Concatenated):
        return [holder for child in content.children for holder in find_holders(child)]
    return [content]


def resolve_ids(content: Content, ids: Ids, rows: Ids) -> Iterator[tuple[Content, Ids, Ids]]:
    """Each node from `find_holders` that `ids` fall in, with its own ids for them and their entries of `rows`."""
    if isinstance(content, Subset):
        yield from resolve_ids(content.children[0], content._inner(ids), rows)
    elif isinstance(content, Concatenated):
        for owner, part in group_rows(content._owners(ids)):
            yield from resolve_ids(content.children[owner], ids[part] - content.starts[owner], rows[part])
    else:
        yield content, ids, rows


def _passes_lengths_on(content: Content) -> bool:
    return bool(content.children) and type(content).lengths is Content.lengths


def find_recorders(content: Content, *, mapped: bool = False) -> list[Content]:
    """The nodes that recorded lengths which a later `map` may have changed."""
    if isinstance(content, Subset | Concatenated) or _passes_lengths_on(content):
        mapped |= _passes_lengths_on(content)
        return [recorder for child in content.children for recorder in find_recorders(child, mapped=mapped)]
    return [content] if mapped else []


def resolve_recorders(
    content: Content, ids: Ids, rows: Ids | None = None, *, mapped: bool = False
) -> Iterator[tuple[Content, Ids]]:
    """Each node from `find_recorders` that `ids` fall in, with the places in `ids` of those that do."""
    for holder, inner, part in resolve_ids(content, ids, np.arange(len(ids)) if rows is None else rows):
        if _passes_lengths_on(holder):
            yield from resolve_recorders(holder.children[0], inner, part, mapped=True)
        elif mapped:
            yield holder, part


def length_lookup(content: Content) -> "_Lookup | None":
    """A function from ids to their samples' lengths, if all are known."""
    lookup = _Lookup(content)
    return lookup if lookup.is_complete else None


class _Lookup:
    """It pickles as its content, since the tables may be large mapped indexes."""

    def __init__(self, content: Content) -> None:
        self._content = content
        self._tables = {holder: _table_of(holder) for holder in find_holders(content) if holder.size}
        self.is_complete = all(table is not None for table in self._tables.values())
        none = np.empty(0, np.int64)
        self.is_fractional = any(table(none).dtype.kind == "f" for table in self._tables.values() if table)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Lookup, (self._content,)

    def __call__(self, ids: Ids) -> NDArray[Any]:
        lengths = np.empty(len(ids), np.float64 if self.is_fractional else np.int64)
        for holder, inner, rows in resolve_ids(self._content, ids, np.arange(len(ids))) if len(ids) else ():
            table = self._tables[holder]
            assert table is not None
            lengths[rows] = table(inner)
        return lengths


def _table_of(holder: Content) -> Callable[[Ids], Ids] | None:
    if _passes_lengths_on(holder):
        return length_lookup(holder.children[0])
    known = (lengths for field in _USUAL_FIELDS if (lengths := holder.lengths(field)) is not None)
    return None if (table := next(known, None)) is None else table.__getitem__


def lengths_digest(lengths: NDArray[Any]) -> str:
    """A hash of every length. Runs of them are first reduced by a random dot product, which goes at memory speed."""
    weights = fold_each(fold("lengths"), np.arange(min(len(lengths), _HASHED_AT_ONCE))) | np.uint64(1)
    hasher = hashlib.sha256(b"%d" % len(lengths))
    for start in range(0, len(lengths), _HASHED_AT_ONCE):
        run = np.asarray(lengths[start : start + _HASHED_AT_ONCE])
        if run.dtype.kind == "f":  # its low bits are often 0, and a product would lose the high ones
            run = fold_each(0, run.view(np.uint64))
        run = run.astype(np.uint64)
        hasher.update(int(run @ weights[: len(run)]).to_bytes(8, "little"))
    return hasher.hexdigest()[:16]
