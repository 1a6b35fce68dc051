"""Contents end to end, and side by side."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.dataset._columns import Columns, materialize
from feedline.dataset._content import Content, digest
from feedline.dataset._form import Form, join_forms
from feedline.dataset._location import Location
from feedline.dataset._protocols import Layout
from feedline.dataset._request import Request
from feedline.dataset._runner import StageRunner
from feedline.errors import ConfigError
from feedline.plan._keys import fold, fold_each
from feedline.plan._types import Ids


def group_rows(owners: Ids) -> Iterator[tuple[int, Any]]:
    """Each value of `owners`, with an index of the rows that have it."""
    if (owners == owners[0]).all():
        yield int(owners[0]), slice(None)
    else:
        for owner in np.unique(owners).tolist():
            yield owner, np.flatnonzero(owners == owner)


def starts_of(sizes: Sequence[int]) -> Ids:
    """Where each part begins when they lie end to end, and where the last one ends."""
    if sum(sizes) >= 2**63:
        raise ConfigError(f"these datasets hold {sum(sizes)} samples in all, and ids end at 2**63; use smaller ones")
    return np.cumsum([0, *sizes])


class _Several(Content):
    def fingerprint(self) -> str:
        return digest(*(child.fingerprint() for child in self.children))

    def classes(self) -> list[str] | None:
        known = [classes for child in self.children if (classes := child.classes()) is not None]
        return known[0] if known and all(classes == known[0] for classes in known) else None


class Concatenated(_Several):
    def __init__(self, children: Sequence[Content], mix_names: Sequence[str] = ()) -> None:
        self._mix_names = mix_names
        self.starts = starts_of([child.size for child in children])
        super().__init__(int(self.starts[-1]), *children)

    def _owners(self, ids: Any) -> Any:
        return np.searchsorted(self.starts, ids, side="right") - 1

    def fetch(self, request: Request, runner: StageRunner) -> Iterable[Any]:
        owners = self._owners(request.ids)
        request = request._replace(ids=request.ids - self.starts[owners])
        parts = {owner: self.children[owner].fetch(request.take(rows), runner) for owner, rows in group_rows(owners)}
        if len(parts) == 1:
            return parts.popitem()[1]
        samples = {owner: iter(part) for owner, part in parts.items()}
        return (next(samples[owner]) for owner in owners.tolist())

    def describe(self, sample: int) -> str:
        owner = self._owners(sample)
        return self.children[owner].describe(sample - int(self.starts[owner]))  # type: ignore[no-any-return]

    def locate(self, sample: int, tokens: range | None) -> Iterator[Location]:
        owner = int(self._owners(sample))
        for location in self.children[owner].locate(sample - int(self.starts[owner]), tokens):
            if self._mix_names:
                name = self._mix_names[owner]
                location["source"] = name if location.source is None else f"{name}/{location.source}"
            yield location

    def layout(self) -> Layout | None:
        return join_layouts([child.layout() for child in self.children if child.size])

    def lengths(self, field: str | None) -> Ids | None:
        parts = [lengths for child in self.children if (lengths := child.lengths(field)) is not None]
        return np.concatenate(parts) if len(parts) == len(self.children) else None

    def form(self) -> Form:
        return join_forms(child.form() for child in self.children if child.size or not self.size)

    def stored_fields(self, ids: Ids) -> list[frozenset[Any]] | None:
        found: dict[int, frozenset[Any]] = {}
        for owner, rows in group_rows(self._owners(ids)):
            if (fields := self.children[owner].stored_fields(ids[rows] - self.starts[owner])) is None:
                return None
            found.update(zip(ids[rows].tolist(), fields, strict=True))
        return [found[sample] for sample in ids.tolist()]

    def read_ahead(self, ids: Ids) -> None:
        for owner, rows in group_rows(self._owners(ids)):
            self.children[owner].read_ahead(ids[rows] - self.starts[owner])

    def replacements(self, sample: int, key: int) -> Ids:
        owner = int(self._owners(sample))
        start = int(self.starts[owner])
        return self.children[owner].replacements(sample - start, key) + start


def first_id_of(node: Content, root: Content) -> int:
    """What turns the ids of `node` into those of `root`, where only mixes and maps lie between them."""
    for index, child in enumerate(root.children if root is not node else ()):
        if node in child.walk():
            return first_id_of(node, child) + (int(root.starts[index]) if isinstance(root, Concatenated) else 0)
    return 0


def join_layouts(layouts: Sequence[Layout | None]) -> Layout | None:
    known = [layout for layout in layouts if layout is not None]
    if not known or len(known) < len(layouts):
        return None
    sizes, nbytes, wants = zip(*known, strict=True)
    return Layout(np.concatenate(sizes), sum(nbytes), any(wants))


def _side(request: Request, key: int) -> Request:
    return request._replace(keys=fold_each(key, request.keys), passes=fold_each(key, request.passes), wanted=None)


class Zipped(_Several):
    def __init__(self, children: Mapping[str, Content]) -> None:
        super().__init__(next(iter(children.values())).size, *children.values())
        self.names = tuple(children)

    def fetch(self, request: Request, runner: StageRunner) -> Iterable[Any]:
        columns = {
            name: materialize(child.fetch(_side(request, fold(name)), runner))
            for name, child in zip(self.names, self.children, strict=True)
            if request.wanted is None or name in request.wanted
        }
        return Columns._of(columns, len(request.ids))

    def form(self) -> Form:
        return {name: child.form() for name, child in zip(self.names, self.children, strict=True)}

    def locate(self, sample: int, tokens: range | None) -> Iterator[Location]:
        return (location for child in self.children for location in child.locate(sample, tokens))

    def layout(self) -> Layout | None:
        known = [layout for child in self.children if (layout := child.layout()) is not None]
        return max(known, key=lambda layout: layout.nbytes, default=None)

    def lengths(self, field: str | None) -> Ids | None:
        known = [
            lengths
            for name, child in zip(self.names, self.children, strict=True)
            if field in (None, name) and (lengths := child.lengths(None)) is not None
        ]
        return known[0] if len(known) == 1 else None
