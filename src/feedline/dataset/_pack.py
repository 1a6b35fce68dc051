"""`pack`: rows of a fixed length, made of pieces of documents."""

import contextlib
import functools
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, runtime_checkable

import numpy as np

from feedline.dataset._columns import Columns
from feedline.dataset._content import Content, digest
from feedline.dataset._fetch import fetch_samples
from feedline.dataset._lengths import find_holders, lengths_digest, resolve_ids
from feedline.dataset._location import Location
from feedline.dataset._order import Stored
from feedline.dataset._pack_options import PackOptions
from feedline.dataset._protocols import Layout
from feedline.dataset._read import Read
from feedline.dataset._request import Projection, Request
from feedline.dataset._runner import StageRunner
from feedline.dataset._token_fields import ADDED, PROBED_DOCUMENTS, PackedFields, blank_rows
from feedline.dataset._tree import copy_sample, field_of
from feedline.errors import ConfigError, SampleError
from feedline.plan import _packing
from feedline.plan._keys import fold, fold_each
from feedline.plan._packing import Spans
from feedline.plan._types import Ids
from feedline.storage._index import CachedIndex
from feedline.workers._context import NO_SAMPLE

_KIND = "pack1"
_SCAN = 1 << 16


@runtime_checkable
class SpanSource(Protocol):
    """A source whose only field is "tokens", and which can read part of a document. One may be a whole file."""

    def _read_spans_(self, ids: Ids, starts: Ids, counts: Ids) -> Ids:
        """`counts[i]` tokens from `starts[i]` of each document, end to end."""

    def _read_spans_ahead_(self, ids: Ids, starts: Ids, counts: Ids) -> None: ...


def pack(content: Content, options: PackOptions) -> Content:
    length, field, mode, overlong = options[:4]
    lengths = _lengths_of(content, field)
    if overlong == "error" and len(lengths) and lengths.max() > length:
        longest = int(lengths.argmax())
        raise ConfigError(
            f"{content.describe(longest)} has {lengths[longest]:,} tokens, more than length={length}; "
            'raise length, filter such documents out, or use overlong="split" or "truncate"'
        )
    spanned = all(isinstance(node, Read) and isinstance(node.source, SpanSource) for node in find_holders(content))
    probes = [{"tokens": [0]}] if spanned else _probes(content, lengths)
    fields = PackedFields(probes, options)
    if fields.dropped:
        warnings.warn(fields.describe_dropped(fields.dropped), stacklevel=3)
    # The plan depends on the lengths alone, so under this key it can never be stale.
    key = (lengths_digest(lengths), length, mode, overlong == "truncate")
    plan = CachedIndex(_KIND, key, functools.partial(_plan, content, field, *key[1:]), copy_small=True)
    return Packed(content, plan, key, fields, options.keep, spanned)


def _lengths_of(content: Content, field: str) -> Ids:
    lengths = content.lengths(field)
    if lengths is None:
        lengths = content.lengths(None) if content.size else np.empty(0, np.int64)
    if lengths is None:
        raise ConfigError(
            f"pack needs each sample's length in {field!r}, which this source does not record; "
            f'write ds.measure(lambda sample: len(sample[{field!r}]), cache_key="...").pack(...)'
        )
    if lengths.dtype.kind == "f":
        raise ConfigError(f"pack counts whole tokens, and `measure` gave floats; measure len(sample[{field!r}])")
    return lengths


def _probes(content: Content, lengths: Ids) -> list[Any]:
    """The first few documents that are not empty. Those that fail are left for the loader to report or replace."""
    ids: list[int] = []
    for start in range(0, len(lengths), _SCAN):
        ids += (start + np.flatnonzero(lengths[start : start + _SCAN])[: PROBED_DOCUMENTS - len(ids)]).tolist()
        if len(ids) == PROBED_DOCUMENTS:
            break

    def read(index: int) -> Any:
        return fetch_samples(content, Stored(content), range(index, index + 1))[0]

    samples = []
    for index in ids:
        with contextlib.suppress(SampleError):
            samples.append(read(index))
    return samples or [read(index) for index in ids[:1]]


def _plan(content: Content, field: str, length: int, mode: str, truncate: bool) -> dict[str, Any]:
    planner = _packing.best_fit_plan if mode == "best_fit" else _packing.concat_plan
    firsts: list[Ids] = []

    def pieces() -> Iterator[Ids]:
        count = 0
        yield np.empty((0, 3), np.int64)
        for part in planner(_lengths_of(content, field), length, truncate=truncate):
            firsts.append(part.firsts + count)
            count += len(part.pieces)
            yield part.pieces
        firsts.append(np.array([count]))

    # The cache drains the iterators in turn, so `firsts` is complete when its own starts.
    return {"pieces": pieces(), "firsts": iter(firsts)}


class Packed(Content):
    label = "packing"

    def __init__(
        self,
        child: Content,
        plan: CachedIndex,
        key: tuple[str, int, str, bool],
        fields: PackedFields,
        keep: tuple[str, ...],
        spanned: bool,
    ) -> None:
        super().__init__(len(plan["firsts"]) - 1, child)
        self._plan, self._key, self._fields, self._spanned = plan, key, fields, spanned
        self._keep = keep
        _, self._length, self._mode, self._truncate = key

    def _spans(self, rows: Ids) -> Spans:
        return _packing.spans(self._plan["pieces"], self._plan["firsts"], rows, self._length, truncate=self._truncate)

    def _sources(self, spans: Spans) -> Iterator[tuple[SpanSource, Ids, Ids]]:
        for node, ids, pieces in resolve_ids(self.children[0], spans.documents, np.arange(len(spans.rows))):
            assert isinstance(node, Read)
            yield node.source, ids, pieces

    def fetch(self, request: Request, runner: StageRunner) -> Iterable[Any]:
        spans, count = self._spans(request.ids), len(request.ids)
        per_token, wanted = self._fields.per_token, request.wanted
        names = [name for name in (*per_token, *ADDED) if wanted is None or name in wanted]
        arrays: dict[str, Any] = {name: blank_rows(per_token.get(name), count, self._length) for name in names}
        flat = {name: array.reshape(-1, *array.shape[2:]) for name, array in arrays.items()}
        fields = {name: flat[name] for name in names if name not in ADDED}
        kept: list[tuple[Any, ...]] = [(None,) * len(self._keep)] * len(spans.rows)
        if self._spanned:
            if fields:
                self._copy_spans(fields["tokens"], spans, runner)
        elif fields or self._keep:
            kept = self._copy_documents(fields, spans, request, runner)
        for name, values in fields.items():
            if (first := per_token[name].first) is not None:
                values[spans.places] = first
        if "positions" in flat or "segment_ids" in flat:
            added = (flat.get(name, np.empty(count * self._length, np.int64)) for name in ADDED)
            _packing.number_tokens(spans.rows, spans.places, spans.counts, *added)
        for number, name in enumerate(self._keep):
            arrays[name] = [[] for _ in range(count)]
            for row, values in zip(spans.rows.tolist(), kept, strict=True):
                arrays[name][row].append(values[number])
        return Columns._of(arrays, count)

    def _copy_spans(self, out: Ids, spans: Spans, runner: StageRunner) -> None:
        runner.context.mark(self.number, NO_SAMPLE)
        start = time.perf_counter()
        for source, ids, pieces in self._sources(spans):
            counts = spans.counts[pieces]
            tokens = source._read_spans_(ids, spans.starts[pieces], counts)
            _packing.place_tokens(tokens, spans.places[pieces], counts, out)
        runner.record(self.number, time.perf_counter() - start, 0.0, NO_SAMPLE)

    def _copy_documents(
        self, fields: dict[str, Any], spans: Spans, request: Request, runner: StageRunner
    ) -> list[tuple[Any, ...]]:
        """Returns each piece's kept values."""
        child, pieces = self.children[0], request.take(spans.rows)
        # Every row that holds a piece of a document must see the same draws, or the pieces would not fit together.
        keys = fold_each(fold("document", self._key[0]), pieces.passes ^ fold_each(0, spans.documents))
        pieces_of: dict[tuple[int, int], list[int]] = {}  # so that a document is read and transformed once
        for piece, identity in enumerate(zip(spans.documents.tolist(), keys.tolist(), strict=True)):
            pieces_of.setdefault(identity, []).append(piece)
        firsts = np.array([group[0] for group in pieces_of.values()])
        documents = pieces.take(firsts)
        wanted = Projection(self._fields.dropped | (self._fields.per_token.keys() - fields), others=True)
        samples = child.fetch(documents._replace(ids=spans.documents[firsts], keys=keys[firsts], wanted=wanted), runner)
        ids, starts, counts, lengths, places = (column.tolist() for column in spans[1:])
        kept: list[tuple[Any, ...]] = [()] * len(ids)

        def copy(found: tuple[Any, list[int]]) -> None:
            sample, group = found
            document, length = ids[group[0]], lengths[group[0]]
            if not self._fields.known.issuperset(sample):
                self._fields.check_others(sample, length, functools.partial(child.describe, document))
            for name, out in fields.items():
                values = field_of(sample, name)
                if len(values) != length:
                    raise SampleError(
                        f"{child.describe(document)} has {len(values)} values in {name!r}, but its recorded length is "
                        f"{length}; measure after every map that changes lengths, with a new cache_key, and give "
                        "each per-token field one value for each token"
                    )
                for piece in group:
                    start, count, place = starts[piece], counts[piece], places[piece]
                    np.copyto(out[place : place + count], np.asarray(values[start : start + count]))
            for piece in group if self._keep else ():
                kept[piece] = copy_sample(self._fields.kept_values(sample))

        for _ in runner.call_each(self, documents, copy, zip(samples, pieces_of.values(), strict=True), user=False):
            pass
        return kept

    def fingerprint(self) -> str:
        return digest(self.children[0].fingerprint(), *self._key)

    def describe(self, sample: int) -> str:
        documents = self._spans(np.array([sample])).documents
        others = f" and {len(documents) - 1} more" if len(documents) > 1 else ""
        return f"sample {sample} (a packed row of {self.children[0].describe(int(documents[0]))}{others})"

    def locate(self, sample: int, tokens: range | None) -> Iterator[Location]:
        spans, asked = self._spans(np.array([sample])), range(self._length) if tokens is None else tokens
        columns = (column.tolist() for column in (spans.documents, spans.starts, spans.counts, spans.places))
        for document, start, count, place in zip(*columns, strict=True):
            if part := range(start, start + count)[max(asked.start - place, 0) : max(asked.stop - place, 0)]:
                yield from self.children[0].locate(document, part)

    def layout(self) -> Layout | None:
        layout = self.children[0].layout()
        if layout is None or not self.size:
            return None
        pieces, firsts = self._plan["pieces"], self._plan["firsts"]
        sizes = _packing.row_blocks(pieces, firsts, layout.block_sizes, best_fit=self._mode == "best_fit")
        return layout._replace(block_sizes=sizes)

    def lengths(self, field: str | None) -> Ids:
        return np.broadcast_to(np.int64(self._length), self.size)

    def classes(self) -> None:
        return None

    def read_ahead(self, ids: Ids) -> None:
        spans = self._spans(ids)
        if not self._spanned:
            self.children[0].read_ahead(spans.documents)
            return
        for source, documents, pieces in self._sources(spans):
            source._read_spans_ahead_(documents, spans.starts[pieces], spans.counts[pieces])
