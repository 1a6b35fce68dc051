"""Where a recipe starts: samples as a source stores them."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from feedline.dataset._columns import Columns
from feedline.dataset._content import Content, digest
from feedline.dataset._form import Form
from feedline.dataset._location import Location, make_location
from feedline.dataset._ownership import own_result
from feedline.dataset._protocols import Layout, Source, SupportsRead, declares, inherits, overrides, takes_wanted
from feedline.dataset._request import Projection, Request
from feedline.dataset._runner import StageRunner
from feedline.dataset._sampled import sampled_digest
from feedline.errors import ConfigError
from feedline.plan._types import Ids
from feedline.storage._refetching import take_refetch_warning
from feedline.workers._context import current


class Read(Content):
    """A `Source`, or any object with its two required methods, for which the base's defaults apply."""

    def __init__(self, source: SupportsRead) -> None:
        if not isinstance(source, Source):
            raise ConfigError(
                f"a {type(source).__name__} is not a Source, which has `__len__()` and `read(ids)`; "
                "for an object with `__getitem__`, use fl.from_sequence"
            )
        super().__init__(len(source))
        self.source: Any = source
        self.holds_gil = self.needs_seeds = not declares(source, "releases_gil")
        self._takes_wanted = takes_wanted(source)
        self._describes, self._reads_ahead = overrides(source, "describe"), overrides(source, "read_ahead")

    @property
    def _hooks(self) -> type[Source]:
        return type(self.source) if inherits(self.source, Source) else Source

    def fetch(self, request: Request, runner: StageRunner) -> Iterable[Any]:
        samples: Iterable[Any] = runner.call_batched(
            self, request, lambda rows: self._read(request.ids[rows].copy(), request.wanted), user=self.needs_seeds
        )
        return samples

    def _read(self, ids: Ids, wanted: Projection | None) -> Any:
        options = {"wanted": wanted} if self._takes_wanted else {}
        samples = own_result(lambda: self.source.read(ids, **options))
        if message := take_refetch_warning():
            current().warn("refetching", message)
        if wanted is not None and isinstance(samples, Columns) and not samples._by_name:
            return Columns._of({}, len(ids))
        return samples

    def fingerprint(self) -> str:
        return digest(self.size, getattr(self.source, "fingerprint", None))

    def describe(self, sample: int) -> str:
        with contextlib.suppress(Exception):  # it must not hide the failure that is being described
            if self._describes and (place := self.source.describe(sample)):
                return f"sample {sample} ({place})"
        return f"sample {sample}"

    def locate(self, sample: int, tokens: range | None) -> Iterator[Location]:
        yield make_location(*self._hooks._locate_(self.source, sample), tokens)

    def layout(self) -> Layout | None:
        if (layout := self._hooks._layout_(self.source)) is None:
            return None
        sizes = np.asarray(layout.block_sizes, np.int64)
        return Layout(sizes[sizes > 0], int(layout.nbytes), layout.wants_lanes)

    def lengths(self, field: str | None) -> Ids | None:
        return self._hooks._lengths_(self.source, field)

    def form(self) -> Form:
        return self._hooks._form_(self.source)

    def stored_fields(self, ids: Ids) -> list[frozenset[Any]] | None:
        return self._hooks._stored_fields_(self.source, ids)

    def version(self) -> list[Any]:
        parts = self._hooks._version_(self.source)
        return [sampled_digest(self)] if parts is None else list(parts)

    def classes(self) -> list[str] | None:
        return getattr(self.source, "classes", None)

    def is_remote(self) -> bool:
        return self._hooks._is_remote_(self.source)

    def read_ahead(self, ids: Ids) -> None:
        if self._reads_ahead:
            try:
                self.source.read_ahead(ids.copy())
            except Exception as error:  # it is a hint, and `read` reports what is really wrong
                self._reads_ahead = False
                name = type(self.source).__name__
                warnings.warn(f"{name}.read_ahead failed, and will not be called again: {error!r}", stacklevel=1)


class ReadItems(Content):
    """An object of the user's with `__getitem__`. It is no `Source`, so the names of one may mean anything on it."""

    def __init__(self, items: Any) -> None:
        super().__init__(len(items))
        self.source = items
        self.holds_gil = self.needs_seeds = True

    def fetch(self, request: Request, runner: StageRunner) -> Iterable[Any]:
        ids = request.ids.tolist()
        many = getattr(self.source, "__getitems__", None)
        if callable(many) and not runner.seeded:
            samples: Iterable[Any] = runner.call_batched(self, request, lambda rows: many(ids[rows]), user=True)
            return samples
        return runner.call_each(self, request, self.source.__getitem__, ids)

    def fingerprint(self) -> str:
        return digest(self.size, None)

    def describe(self, sample: int) -> str:
        return f"sample {sample}"

    def locate(self, sample: int, tokens: range | None) -> Iterator[Location]:
        yield make_location(None, sample, tokens)

    def layout(self) -> None:
        return None

    def lengths(self, field: str | None) -> None:
        return None

    def version(self) -> list[Any]:
        return [sampled_digest(self)]

    def classes(self) -> list[str] | None:
        return getattr(self.source, "classes", None)
