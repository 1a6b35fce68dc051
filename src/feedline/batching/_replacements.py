"""Replacements for a sample that fails, under `group_by` and `batch_tokens`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.dataset._content import REPLACEMENTS, Content
from feedline.dataset._joined import Concatenated
from feedline.dataset._lengths import Unchanged, length_lookup
from feedline.plan._keys import fold_each
from feedline.plan._types import Ids

_NEARBY = 64  # candidates
_FIRST_SEARCH, _LONGEST_SEARCH = 1 << 10, 1 << 20  # ids


class LikeReplacements(Unchanged):
    """The last stage of a loader's data. It brings the groups to the workers, which search them after a failure."""

    def __init__(self, child: Content, groups: NDArray[Any] | None) -> None:
        super().__init__(child)
        self._groups = groups

    def find(self, sample: int, key: int, ceiling: float | None) -> Ids:
        """Samples of its group that are no longer than `ceiling`: those nearest in length, then those stored near."""
        lengths_of = None if ceiling is None else length_lookup(self.children[0])
        own = 0 if lengths_of is None else lengths_of(np.array([sample]))[0]
        best, gaps = np.empty(0, np.int64), np.empty(0)
        for ids, is_far in self._search(sample):
            if len(best) >= REPLACEMENTS and (is_far or (len(best) == _NEARBY and not gaps[-1])):
                break
            if self._groups is not None:
                ids = ids[self._groups[ids] == self._groups[sample]]
            lengths = np.zeros(len(ids)) if lengths_of is None else lengths_of(ids)
            fits = lengths <= (ceiling or 0)
            # A file that is listed as empty is likely to be bad too.
            new_gaps = np.where((lengths == 0) & (ceiling is not None), np.inf, np.abs(lengths - own))
            best, gaps = np.append(best, ids[fits]), np.append(gaps, new_gaps[fits])
            nearest = np.argsort(gaps, kind="stable")[:_NEARBY]
            best, gaps = best[nearest], gaps[nearest]
        return best[np.lexsort((fold_each(key, best), gaps))[:REPLACEMENTS]]

    def _search(self, sample: int) -> Iterator[tuple[Ids, bool]]:
        """All other ids in growing runs, those of its own source first, and whether a run is a last resort."""
        source = _source_of(self.children[0], sample)
        yield from _following(sample, source, len(source) - 1, is_far=False)
        yield from _following(source.stop - 1, range(self.size), self.size - len(source), is_far=True)


def _following(sample: int, ring: range, count: int, *, is_far: bool) -> Iterator[tuple[Ids, bool]]:
    done = 0
    while done < count:
        stop = min(done + min(max(done, _FIRST_SEARCH), _LONGEST_SEARCH), count)
        ids = ring.start + (sample + 1 - ring.start + np.arange(done, stop)) % len(ring)
        yield ids, is_far or done >= _LONGEST_SEARCH
        done = stop


def _source_of(content: Content, sample: int) -> range:
    """The ids of the part of a concatenation or a mix that holds a sample."""
    if isinstance(content, Concatenated):
        start = int(content.starts[owner := int(content._owners(sample))])
        inner = _source_of(content.children[owner], sample - start)
        return range(start + inner.start, start + inner.stop)
    if type(content).replacements is not Content.replacements:  # it keeps its child's ids
        return _source_of(content.children[0], sample)
    return range(content.size)


def find_replacements(content: Content, sample: int, key: int, ceiling: float | None) -> Ids:
    """The ids to try in place of a sample of a loader's data."""
    like = next((node for node in content.walk() if isinstance(node, LikeReplacements)), None)
    return content.replacements(sample, key) if like is None else like.find(sample, key, ceiling)
