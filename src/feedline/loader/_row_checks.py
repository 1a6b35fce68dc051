"""Stages that a loader puts last, to hold each row to what was planned for it."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from feedline.dataset._columns import Columns
from feedline.dataset._content import Content
from feedline.dataset._fetch import fetch_examples
from feedline.dataset._lengths import Unchanged, find_recorders, length_lookup, resolve_recorders
from feedline.dataset._request import Request
from feedline.dataset._runner import StageRunner
from feedline.dataset._tree import get_children, is_tensor
from feedline.errors import SampleError
from feedline.plan._types import Ids
from feedline.report._trace import COLLATE, STAGE_LABELS

_VOTERS = 255  # samples whose fields decide the usual ones
_TOKEN_FIELDS = ("tokens", "input_ids")
_SPECIAL_TOKENS = 2  # a BOS and an EOS, which pass a budget by so little that the batches can still be used


class _RowCheck(Unchanged):
    label = STAGE_LABELS[COLLATE]

    def __init__(self, child: Content) -> None:
        super().__init__(child)
        self.number = COLLATE

    def fetch(self, request: Request, runner: StageRunner) -> Iterable[Any]:
        samples = self.children[0].fetch(request, runner)

        def check(row: tuple[Any, Any]) -> Any:
            self._check(*row, runner)
            return row[0]

        rows = zip(samples, self._expectations(request.ids), strict=True)
        checked = runner.call_each(self, request, check, rows, user=False)
        if not isinstance(samples, Columns | np.ndarray):
            return checked
        collections.deque(checked, maxlen=0)
        return samples

    def _expectations(self, ids: Ids) -> Iterable[Any]:
        raise NotImplementedError

    def _check(self, sample: Any, expected: Any, runner: StageRunner) -> None:
        raise NotImplementedError


class _UsualFields(_RowCheck):
    def __init__(self, child: Content, usual: frozenset[Any]) -> None:
        super().__init__(child)
        self._usual = usual

    def _expectations(self, ids: Ids) -> Iterable[Any]:
        return [self._usual] * len(ids)

    def _check(self, sample: Any, expected: Any, runner: StageRunner) -> None:
        if sample.keys() != expected:
            if lacking := sorted(expected - sample.keys()):
                raise SampleError(f"it lacks {lacking}, which most samples have")
            raise SampleError(f"it has {sorted(sample.keys() - expected)}, which most samples lack")


def require_usual_fields(content: Content) -> Content:
    """Makes a sample fail if its fields differ from those of most, where the source knows them ahead.

    Collation would refuse it beside others but not alone, which depends on the topology.
    """
    ids = np.unique(np.linspace(0, content.size - 1, min(content.size, _VOTERS)).astype(np.int64))
    if not content.size or (fields := content.stored_fields(ids)) is None:
        return content
    [(usual, count)] = collections.Counter(fields).most_common(1)
    return _UsualFields(content, usual) if 2 * count > len(fields) else content


def _sizes(sample: Any) -> dict[Any, int]:
    """The length of each field that has one. A sample without fields is its own field, `None`."""
    fields = get_children(sample) or {None: sample}
    return {
        name: len(value)
        for name, value in fields.items()
        if isinstance(value, list | str | bytes) or ((isinstance(value, np.ndarray) or is_tensor(value)) and value.ndim)
    }


def _find_counting(content: Content) -> set[int]:
    """The numbers of the recorders whose lengths may be counts of values, as fractions are not."""
    lookups = {recorder.number: length_lookup(recorder) for recorder in find_recorders(content)}
    return {number for number, lookup in lookups.items() if lookup and not lookup.is_fractional}


class _RecordedLengths(_RowCheck):
    def __init__(self, child: Content, option: str) -> None:
        super().__init__(child)
        self._option, self._spare = option, 0 if option == "batch_tokens" else _SPECIAL_TOKENS
        self._lengths = length_lookup(child)
        self._counting = _find_counting(child)
        self._measured: dict[int, list[Any]] = {}

    def _expectations(self, ids: Ids) -> Iterator[tuple[Content | None, int]]:
        assert self._lengths is not None
        recorders: list[Content | None] = [None] * len(ids)
        for recorder, rows in resolve_recorders(self.children[0], ids):
            for row in rows.tolist() if recorder.number in self._counting else ():
                recorders[row] = recorder
        return zip(recorders, self._lengths(ids).tolist(), strict=True)

    def _check(self, sample: Any, expected: Any, runner: StageRunner) -> None:
        (recorder, length), sizes = expected, _sizes(sample)
        if recorder is None or max(sizes.values(), default=0) <= length:
            return
        measured = self._measured_fields(recorder, runner.seeded)
        kept = [name for name in measured if name in sizes]
        tokens = [name for name in _TOKEN_FIELDS if name in (kept or sizes)]
        names = tokens[:1] or kept
        if not names or min(sizes[name] for name in names) <= length:
            return
        where = "" if names[0] is None else f" in {names[0]!r}"
        message = (
            f"has {sizes[names[0]]:,} values{where}, but {self._option} counted it as {int(length):,}; "
            "put `measure` after the last `map` that changes lengths, with a new cache_key"
        )
        # If no field had the recorded lengths, they may count something else, such as seconds.
        if measured and sizes[names[0]] > length + self._spare:
            raise SampleError(f"it {message}")
        runner.context.warn("budget", f"a sample {message}")

    def _measured_fields(self, recorder: Content, seeded: bool) -> list[Any]:
        """The fields whose lengths were recorded, as far as a few samples show."""
        if recorder.number not in self._measured:
            lengths, found = length_lookup(recorder), None
            assert lengths is not None
            for index, sample in fetch_examples(recorder, seeded=seeded):
                sizes, [length] = _sizes(sample), lengths(np.array([index]))
                found = [name for name in (sizes if found is None else found) if sizes.get(name) == length]
            self._measured[recorder.number] = found or []
        return self._measured[recorder.number]


def require_recorded_lengths(content: Content, option: str = "global_batch_tokens") -> Content:
    """Makes a sample fail if a `map` has made it longer than a token budget takes it to be."""
    return _RecordedLengths(content, option) if _find_counting(content) else content
