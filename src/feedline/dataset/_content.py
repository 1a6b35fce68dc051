"""What a dataset's samples are. A `Content` turns ids into samples and knows nothing of their order."""

import hashlib
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from feedline.dataset._form import Form
from feedline.dataset._location import Location
from feedline.dataset._protocols import Layout
from feedline.dataset._request import Request
from feedline.dataset._runner import StageRunner
from feedline.plan._permutation import permute
from feedline.plan._types import Ids

REPLACEMENTS = 8  # tried for a sample that fails
_NEARBY = 64


def digest(*parts: object) -> str:
    """A short hash of arrays, and of values whose `repr` is stable."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(np.ascontiguousarray(part, "<i8").data if isinstance(part, np.ndarray) else repr(part).encode())
        hasher.update(b"\0")
    return hasher.hexdigest()[:16]


class Content(ABC):
    """A node of the recipe. The defaults suit one that passes its only child's ids straight through."""

    label = "reading"
    was_watched = False  # whether this process has checked a call on many rows for draws from the global generators

    def __init__(self, size: int, *children: "Content") -> None:
        self.size, self.children = size, children
        self.number = secrets.randbits(62) | 2  # names this stage in marks and traces, in any process
        # Whether any stage so far would keep threads waiting, may draw from the global generators, or depends on keys.
        self.holds_gil: bool = any(child.holds_gil for child in children)
        self.chunks_hold_gil: bool = any(child.chunks_hold_gil for child in children)  # the same in a stream's chunk
        self.needs_seeds: bool = any(child.needs_seeds for child in children)
        self.is_random: bool = any(child.is_random for child in children)
        # Stages so far that take keys, and that get seeded globals. They are counted apart, so that adding a plain
        # `map` leaves the keys of random stages as they were.
        self.keyed_stages: int = max((child.keyed_stages for child in children), default=0)
        self.user_stages: int = max((child.user_stages for child in children), default=0)

    @abstractmethod
    def fetch(self, request: Request, runner: StageRunner) -> Iterable[Any]:
        """One sample for each id, of which there is at least one: a list, an array, `Columns`, or a lazy iterator."""

    def fingerprint(self) -> str:
        """Identifies the stored data and the choice of samples. Transforms are not part of it."""
        return self.children[0].fingerprint()

    def describe(self, sample: int) -> str:
        return self.children[0].describe(sample)

    def locate(self, sample: int, tokens: range | None) -> Iterator[Location]:
        """Where the stored samples that make up this one lie. `tokens` is the part of it that a packed row holds."""
        return self.children[0].locate(sample, tokens)

    def layout(self) -> Layout | None:
        """No block of the result is empty."""
        return self.children[0].layout()

    def lengths(self, field: str | None) -> Ids | None:
        return self.children[0].lengths(field)

    def form(self) -> Form:
        """How the fields appear in every batch, as far as the sources declare it."""
        return None

    def stored_fields(self, ids: Ids) -> list[frozenset[Any]] | None:
        """The fields of some samples, where samples may differ in them and an index tells how."""
        return None

    def version(self) -> list[Any]:
        """Parts of a cache key that tell this data from other data with the same fingerprint."""
        return [part for child in self.children for part in child.version()]

    def classes(self) -> list[str] | None:
        return self.children[0].classes()

    def is_remote(self) -> bool:
        return any(child.is_remote() for child in self.children)

    def read_ahead(self, ids: Ids) -> None:
        for child in self.children:
            child.read_ahead(ids)

    def replacements(self, sample: int, key: int) -> Ids:
        """The ids to try in place of a sample that failed: near it, so that they are cheap to read."""
        reach = min(self.size - 1, _NEARBY)
        if not reach:
            return np.empty(0, np.int64)
        return (sample + 1 + permute(np.arange(min(REPLACEMENTS, reach)), reach, key)) % self.size

    def walk(self) -> Iterator["Content"]:
        for child in self.children:
            yield from child.walk()
        yield self
