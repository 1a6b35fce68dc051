"""Looks through subsets and concatenations, so that a few ids can be resolved without a table of all of them."""

import hashlib
from collections.abc import Callable, Iterator

import numpy as np

from feedline.dataset._content import Content
from feedline.dataset._joined import Concatenated, groups
from feedline.dataset._subset import Subset
from feedline.plan._keys import fold, fold_each
from feedline.plan._types import Ids

_USUAL_FIELDS = (None, "tokens", "input_ids")
_HASHED_AT_ONCE = 1 << 14


def holders(content: Content) -> list[Content]:
    """The nodes below any subsets and concatenations."""
    if isinstance(content, Subset | Concatenated):
        return [holder for child in content.children for holder in holders(child)]
    return [content]


def resolved(content: Content, ids: Ids, rows: Ids) -> Iterator[tuple[Content, Ids, Ids]]:
    """Each of the `holders` that `ids` fall in, with its own ids for them and their entries of `rows`."""
    if isinstance(content, Subset):
        yield from resolved(content.children[0], content._inner(ids), rows)
    elif isinstance(content, Concatenated):
        for owner, part in groups(content._owners(ids)):
            yield from resolved(content.children[owner], ids[part] - content.starts[owner], rows[part])
    else:
        yield content, ids, rows


def length_lookup(content: Content) -> Callable[[Ids], Ids] | None:
    """A function from ids to their samples' lengths, if all are known."""
    if type(content).lengths is Content.lengths:
        return length_lookup(content.children[0])
    if not isinstance(content, Subset | Concatenated):
        known = (lengths for field in _USUAL_FIELDS if (lengths := content.lengths(field)) is not None)
        return None if (table := next(known, None)) is None else table.__getitem__
    lookups = {holder: lookup for holder in holders(content) if (lookup := length_lookup(holder)) is not None}
    if any(holder.size and holder not in lookups for holder in holders(content)):
        return None

    def gather(ids: Ids) -> Ids:
        lengths = np.empty(len(ids), np.int64)
        for holder, inner, rows in resolved(content, ids, np.arange(len(ids))):
            lengths[rows] = lookups[holder](inner)
        return lengths

    return gather


def lengths_digest(lengths: Ids) -> str:
    """A hash of every length. Runs of them are first reduced by a random dot product, which goes at memory speed."""
    weights = fold_each(fold("lengths"), np.arange(min(len(lengths), _HASHED_AT_ONCE))) | np.uint64(1)
    hasher = hashlib.sha256(b"%d" % len(lengths))
    for start in range(0, len(lengths), _HASHED_AT_ONCE):
        run = np.asarray(lengths[start : start + _HASHED_AT_ONCE], np.int64).view(np.uint64)
        hasher.update(int(run @ weights[: len(run)]).to_bytes(8, "little"))
    return hasher.hexdigest()[:16]
