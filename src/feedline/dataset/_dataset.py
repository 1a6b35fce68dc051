"""The immutable recipe: a `Content`, which says what the samples are, and an `Order`, which says when they come."""

import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from feedline._checks import check_callable, check_int
from feedline.dataset import _subset
from feedline.dataset._content import Content
from feedline.dataset._fetch import fetch_samples
from feedline.dataset._field_values import find_column, note_listed, read_column, warn_if_listed_shuffled
from feedline.dataset._lengths import Measured, check_lengths
from feedline.dataset._map import make_map
from feedline.dataset._order import Order, Stored
from feedline.dataset._pack_options import PackOptions
from feedline.dataset._protocols import SupportsApply, SupportsRead
from feedline.dataset._read import Read
from feedline.dataset._repeat import Repeated
from feedline.dataset._request import Projection
from feedline.dataset._shuffle import Custom, Shuffled
from feedline.dataset._stream import Stream
from feedline.dataset._stream_stages import Filtered, Gathering
from feedline.errors import ConfigError


class UnsizedError(ConfigError, TypeError):
    """Also a `TypeError`, which is how frameworks learn that an iterable has no length."""


class Dataset:
    """A recipe for samples. Each operation returns a new one, and nothing is read until a loader asks."""

    _content: Content
    _order: Order

    def __init__(self, source: SupportsRead) -> None:
        self._content = Read(source)
        self._order = Stored(self._content)

    @staticmethod
    def _of(content: Content, order: Order | None = None) -> "Dataset":
        dataset = Dataset.__new__(Dataset)
        dataset._content, dataset._order = content, order or Stored(content)
        return dataset

    def _finite(self, operation: str) -> int:
        if isinstance(self._order, Stream):
            if self._order.has_shards:
                remedy = "to have it, read the files with one of the fl.read_* functions, without stream=True"
            elif operation in ("filter", "pack", "fl.mix"):
                remedy = "or else shards: fl.from_iterable(make, shards=[...]), where one shard is enough"
            else:
                remedy = "do that inside the stream's `make`, or read the files with one of the fl.read_* functions"
            raise UnsizedError(f"{operation} needs random access, which a stream lacks; {remedy}")
        if self._order.size is None:
            raise UnsizedError(
                f"{operation} needs finite data, and this is endless; "
                f"apply it before repeat() or fl.mix, as in ds.{operation.removeprefix('fl.')}(...).repeat()"
                if operation.isidentifier() and operation not in ("split", "column", "repeat")  # which do not chain
                else f"{operation} needs finite data, and this is endless; use it before repeat() or fl.mix"
            )
        return self._order.size

    def _stored_content(self, operation: str) -> Content:
        """The content, for an operation that works on samples in stored order."""
        self._finite(operation)
        if not isinstance(self._order, Stored):
            each = ', taking each part by name: ds.split(...)["train"].shuffle()' if operation == "split" else ""
            raise ConfigError(
                f"{operation} works on samples in stored order, so it cannot follow shuffle, order or repeat; "
                f"write ds.{operation}(...).shuffle(), and likewise for order and repeat{each}"
            )
        return self._content

    def _fetch(self, positions: range, wanted: Projection | None = None) -> Any:
        return fetch_samples(self._content, self._order, positions, wanted)

    def __len__(self) -> int:
        return self._finite("len()")

    def __bool__(self) -> bool:
        return self._order.size != 0

    def __getitem__(self, index: int) -> Any:
        """The sample at a position of the first pass with seed 0."""
        size = self._finite("ds[i]")
        if isinstance(index, slice | str):
            raise TypeError(f"a dataset takes one whole-number index; for {index!r}, use select() or column()")
        if not -size <= (index := operator.index(index)) < size:
            raise IndexError(f"index {index} is outside a dataset of {size} samples")
        return self._fetch(range(index % size, index % size + 1))[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(self._finite("a plain loop")))

    def __repr__(self) -> str:
        return f"<feedline.Dataset: {self._order.recipe()}>"

    @property
    def classes(self) -> list[str] | None:
        """The class names in label order, where the source has any."""
        return self._content.classes()

    def column(self, name: str | int) -> Any:
        """One field of every sample, in the order of `ds[i]`: an array of numbers, or else a list."""
        self._finite("column")
        note_listed(self._content, self._order)
        return read_column(self._content, self._order, name, f"column({name!r})")

    def shuffle(self, *, lanes: int | None = None, window: int | None = None) -> "Dataset":
        """A new order every pass, from the loader's seed. `lanes` and `window` trade randomness for local reads."""
        if isinstance(self._order, Stream):
            return self._of(self._content, self._order.shuffle(lanes, window))
        return self._of(self._content, Shuffled(self._order, self._finite("shuffle"), lanes, window))

    def order(self, fn: Callable[[int, np.random.Generator], Any]) -> "Dataset":
        """`fn(pass_number, rng)` lists each pass's ids, equally many each time."""
        check_callable("order's argument", fn)
        size = self._finite("order")
        if self._order.shuffled:
            raise ConfigError(
                "after shuffle, ids no longer name fixed samples; write ds.order(fn), or ds.order(fn).shuffle()"
            )
        return self._of(self._content, Custom(self._order, size, fn))

    def repeat(self, times: float | None = None) -> "Dataset":
        """`times` passes as one, rounded to whole samples; `None` is endless."""
        if isinstance(self._order, Stream):
            return self._of(self._content, self._order.repeat(times))
        if times is None and self._order.size is None:
            return self
        return self._of(self._content, Repeated(self._order, self._finite("repeat"), times))

    def select(self, ids_or_slice: Any) -> "Dataset":
        """The samples with these ids, in this slice, or under this boolean mask."""
        return self._of(_subset.select(self._stored_content("select"), ids_or_slice))

    def split(self, fractions: Mapping[str, float], *, seed: int = 0) -> dict[str, "Dataset"]:
        """Random subsets that share no sample, by name."""
        parts = _subset.split(self._stored_content("split"), fractions, check_int("seed", seed, least=0))
        return {name: self._of(part) for name, part in parts.items()}

    def map(
        self, fn: Callable[[Any], Any] | SupportsApply, *, field: str | int | None = None, out: str | int | None = None
    ) -> "Dataset":
        """`fn(sample)`, or `sample[out or field] = fn(sample[field])` on a copy."""
        return self._with_content(make_map(self._content, fn, field, out, random=False))

    def random_map(
        self,
        fn: Callable[[Any, np.random.Generator], Any] | SupportsApply,
        *,
        field: str | int | None = None,
        out: str | int | None = None,
    ) -> "Dataset":
        """As `map`, with `fn(x, rng)`. The generator depends on the seed, the pass and the sample's position."""
        return self._with_content(make_map(self._content, fn, field, out, random=True))

    def _with_content(self, content: Content) -> "Dataset":
        return self._of(content, self._order)

    def _gathered(self, stream: Stream, stage: Gathering) -> "Dataset":
        return self._of(stage, dataclasses.replace(stream, gathering=stage))

    def filter(self, fn: Callable[[Any], object], *, cache_key: str | None = None, backend: str = "auto") -> "Dataset":
        """The samples for which `fn` is true, found in one parallel pass that `cache_key` lets the cache keep.

        A stream needs no pass: the loader's workers filter it as it is read.
        """
        if isinstance(self._order, Stream) and self._order.has_shards:
            check_callable("filter's argument", fn)
            return self._gathered(self._order, Filtered(self._content, fn))
        from feedline.dataset._scan import filter_samples  # late, like the next two, to keep start-up short

        return self._of(filter_samples(self._stored_content("filter"), fn, cache_key, backend))

    def measure(
        self, fn: Callable[[Any], float] | str | ArrayLike, *, cache_key: str | None = None, backend: str = "auto"
    ) -> "Dataset":
        """The same samples with a length for each, for `pack` and token budgets: `fn(sample)`, a column or an array."""
        content = self._stored_content("measure")
        if isinstance(fn, str):
            return self._of(Measured(content, check_lengths(content, find_column(content, fn, f"measure({fn!r})")), fn))
        if not callable(fn):
            warn_if_listed_shuffled(content, "measure", stacklevel=2)
            return self._of(Measured(content, check_lengths(content, fn)))
        from feedline.dataset._scan import measure_samples

        return self._of(measure_samples(content, fn, cache_key, backend))

    def cache(self, cache_key: str | None = None, *, backend: str = "auto") -> "Dataset":
        """The same samples, made in one parallel pass and kept on disk with their lengths."""
        from feedline.dataset._cached import cache_samples

        return self._of(cache_samples(self._stored_content("cache"), cache_key, backend))

    def pack(
        self,
        length: int,
        *,
        field: str = "tokens",
        mode: str = "concat",
        overlong: str = "split",
        pad: Mapping[str, float] | None = None,
        first: Mapping[str, float | None] | None = None,
        keep: Sequence[str] | None = None,
    ) -> "Dataset":
        """Rows of `length` tokens, with `positions` and `segment_ids`. Each field in `keep` is listed by segment."""
        from feedline.dataset._pack import pack
        from feedline.dataset._stream_pack import pack_stream

        options = PackOptions(length, field, mode, overlong, pad, first, keep)
        if isinstance(self._order, Stream) and self._order.has_shards:
            return self._gathered(self._order, pack_stream(self._content, self._order, options.checked()))
        return self._of(pack(self._stored_content("pack"), options.checked()))
