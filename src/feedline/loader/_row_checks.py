"""Stages that a loader puts last, to hold each row to what was planned for it."""

import collections
import contextlib
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.batching._groups import make_hashable
from feedline.dataset._columns import Columns
from feedline.dataset._content import Content
from feedline.dataset._fetch import fetch_examples
from feedline.dataset._field_values import may_be_overwritten
from feedline.dataset._lengths import Measured, Unchanged, find_recorders, length_lookup, resolve_recorders
from feedline.dataset._request import Request
from feedline.dataset._runner import StageRunner
from feedline.dataset._tree import get_children, is_tensor
from feedline.errors import ConfigError, SampleError
from feedline.plan._types import Ids
from feedline.report._trace import COLLATE, STAGE_LABELS

_VOTERS = 255  # samples whose fields decide the usual ones
_TOKEN_FIELDS = ("tokens", "input_ids")
_SPECIAL_TOKENS = 2  # a BOS and an EOS, which pass a budget by so little that the batches can still be used
_ROUNDING = 1.01  # how much a `map` may raise a column of lengths unnoticed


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


class _GroupedColumn(_RowCheck):
    """A `map` may rename the groups, as by turning names into numbers, but not split one."""

    def __init__(self, child: Content, name: str, groups: NDArray[Any]) -> None:
        super().__init__(child)
        self._name, self._groups, self._values = name, groups, dict[int, Any]()

    def _expectations(self, ids: Ids) -> Iterable[Any]:
        groups: list[int] = self._groups[ids].tolist()
        return groups

    def _check(self, sample: Any, expected: Any, runner: StageRunner) -> None:
        if self._name not in (fields := get_children(sample) or {}):
            return
        with contextlib.suppress(ConfigError):  # the value could not name a group
            if (value := make_hashable(fields[self._name])) != (first := self._values.setdefault(expected, value)):
                runner.context.warn(
                    "groups",
                    f"group_by={self._name!r} takes that column as it is stored, and a `map` has given samples of one "
                    f"group the values {first!r:.40} and {value!r:.40}; to group by what the `map` makes, "
                    f"write map(fn, out={self._name!r})",
                )


class _MeasuredColumn(_RowCheck):
    """Only warns, since the column may just have been given another unit."""

    def __init__(self, child: Content) -> None:
        super().__init__(child)
        self._lengths = length_lookup(child)

    def _expectations(self, ids: Ids) -> Iterable[Any]:
        assert self._lengths is not None
        names = np.full(len(ids), None)
        for recorder, rows in resolve_recorders(self.children[0], ids, mapped=True):
            names[rows] = recorder.column if isinstance(recorder, Measured) else None
        return zip(names.tolist(), self._lengths(ids).tolist(), strict=True)

    def _check(self, sample: Any, expected: Any, runner: StageRunner) -> None:
        name, length = expected
        value = (get_children(sample) or {}).get(name)
        number = value.item() if value is not None and getattr(value, "ndim", None) == 0 else value
        if isinstance(number, numbers.Real) and float(number) > length * _ROUNDING:
            runner.context.warn(
                "measured column",
                f"a `map` has raised a sample's {name!r} to {number}, but batch_tokens counted it as {length}, so "
                f"batches may be over the limit; make the column with map(fn, out={name!r}), and then `measure` it",
            )


def watch_grouped_column(content: Content, name: str, groups: NDArray[Any]) -> Content:
    return _GroupedColumn(content, name, groups) if may_be_overwritten(content, name) else content


def watch_measured_columns(content: Content) -> Content:
    names = {node.column for node in content.walk() if isinstance(node, Measured) and node.column is not None}
    return _MeasuredColumn(content) if any(may_be_overwritten(content, name) for name in names) else content
