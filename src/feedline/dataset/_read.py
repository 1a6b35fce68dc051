"""The leaves of a recipe: samples as a source stores them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from feedline.dataset._content import Content, Layout, Request, digest
from feedline.dataset._protocols import BuiltinSource, Source
from feedline.dataset._runner import StageRunner
from feedline.errors import ConfigError
from feedline.plan._types import Ids

_ASSUMED_SAMPLE_BYTES = 1024  # for sources that give blocks and no size


class Read(Content):
    """A source of the user's."""

    def __init__(self, source: Any) -> None:
        super().__init__(len(source))
        self.source = source
        self.runs_user_code = True

    def fetch(self, request: Request, runner: StageRunner) -> Iterable[Any]:
        samples: Iterable[Any] = runner.call_batched(
            self, request, lambda rows: self.source.read(request.ids[rows].copy()), user=True
        )
        # An array may be a view of the source's own memory, which the batch must not share.
        return np.array(samples) if isinstance(samples, np.ndarray) else samples

    def fingerprint(self) -> str:
        return digest(self.size, getattr(self.source, "fingerprint", None))

    def describe(self, sample: int) -> str:
        return f"sample {sample}"

    def _counts(self, name: str) -> Ids | None:
        values = getattr(self.source, name, None)
        if values is None:
            return None
        counts = np.asarray(values)
        if counts.ndim != 1 or (counts.size and (counts.dtype.kind not in "iu" or counts.min() < 0)):
            raise ConfigError(f"{type(self.source).__name__}.{name} must be a sequence of whole numbers")
        return counts.astype(np.int64, copy=False)

    def layout(self) -> Layout | None:
        sizes = self._counts("block_sizes")
        if sizes is None:
            return None
        if sizes.sum() != self.size:
            raise ConfigError(
                f"{type(self.source).__name__}.block_sizes add up to {sizes.sum()}, but it has {self.size} samples"
            )
        return Layout(sizes[sizes > 0], self.size * _ASSUMED_SAMPLE_BYTES, True)

    def lengths(self, field: str | None) -> Ids | None:
        lengths = self._counts("lengths")
        if lengths is not None and len(lengths) != self.size:
            raise ConfigError(f"{type(self.source).__name__} has {len(lengths)} lengths for {self.size} samples")
        return lengths

    def classes(self) -> list[str] | None:
        return getattr(self.source, "classes", None)


class ReadBuiltin(Read):
    source: BuiltinSource

    def __init__(self, source: BuiltinSource) -> None:
        super().__init__(source)
        self.runs_user_code = False

    def fetch(self, request: Request, runner: StageRunner) -> Iterable[Any]:
        samples: Iterable[Any] = runner.call_batched(
            self, request, lambda rows: self.source.read_fields(request.ids[rows], request.wanted), user=False
        )
        return samples

    def describe(self, sample: int) -> str:
        place = self.source.describe(sample)
        return f"sample {sample} ({place})" if place else f"sample {sample}"

    def layout(self) -> Layout | None:
        if (found := self.source.layout()) is None:
            return None
        sizes = np.asarray(found[0], np.int64)
        return Layout(sizes[sizes > 0], int(found[1]), self.source.wants_lanes())

    def lengths(self, field: str | None) -> Ids | None:
        return self.source.field_lengths(field)

    def is_remote(self) -> bool:
        return self.source.is_remote()

    def read_ahead(self, ids: Ids) -> None:
        self.source.read_ahead(ids)


class ReadItems(Read):
    """An object of the user's with `__getitem__`."""

    def fetch(self, request: Request, runner: StageRunner) -> Iterable[Any]:
        ids = request.ids.tolist()
        many = getattr(self.source, "__getitems__", None)
        if callable(many) and not runner.seeded:
            samples: Iterable[Any] = runner.call_batched(self, request, lambda rows: many(ids[rows]), user=True)
            return samples
        return runner.call_each(self, request, self.source.__getitem__, ids)

    def fingerprint(self) -> str:
        return digest(self.size, None)

    def _counts(self, name: str) -> Ids | None:
        return None  # on an arbitrary object these names may mean anything


def content_of(source: Source) -> Content:
    if isinstance(source, BuiltinSource):
        return ReadBuiltin(source)
    if not isinstance(source, Source):
        raise ConfigError(
            f"a {type(source).__name__} is not a Source, which has `__len__()` and `read(ids)`; "
            "for an object with `__getitem__`, use fl.from_sequence"
        )
    return Read(source)
