"""`map` and `random_map`."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from feedline.dataset._columns import Columns, materialize, to_columns
from feedline.dataset._content import Content, Request
from feedline.dataset._protocols import BuiltinTransform, Transform
from feedline.dataset._runner import StageRunner
from feedline.dataset._tree import copy_sample, field_of, with_field
from feedline.errors import ConfigError
from feedline.plan._keys import fold, fold_each
from feedline.plan._types import Ids, Keys


def name_of(fn: Any) -> str:
    if isinstance(fn, functools.partial):
        return name_of(fn.func)
    return str(getattr(fn, "__name__", type(fn).__name__))


class _MapStage(Content):
    def __init__(self, child: Content, fn: Any, field: Any, out: Any, *, user: bool, keyed: bool) -> None:
        super().__init__(child.size, child)
        self.fn, self.field, self.out = fn, field, field if out is None else out
        self.label = f"transform `{name_of(fn)}`"
        self.runs_user_code |= user
        self.user_stages += user
        self.keyed_stages += keyed

    def fetch(self, request: Request, runner: StageRunner) -> Iterable[Any]:
        wanted = request.wanted
        if wanted is not None:
            # An index may be another name for a wanted field, as in a named tuple, so only names are skipped.
            if isinstance(self.out, str) and self.out not in wanted and all(isinstance(n, str) for n in wanted.names):
                return self.children[0].fetch(request, runner)
            wanted = wanted.minus(self.out).plus(self.field) if isinstance(self.field, str) else None
        return self._apply(self.children[0].fetch(request._replace(wanted=wanted), runner), request, runner)

    def _apply(self, samples: Iterable[Any], request: Request, runner: StageRunner) -> Iterable[Any]:
        raise NotImplementedError

    def _keys(self, request: Request) -> Keys:
        return fold_each(fold("stage", self.keyed_stages), request.keys)

    def _input(self, sample: Any) -> Any:
        return sample if self.field is None else field_of(sample, self.field)

    def _output(self, sample: Any, value: Any) -> Any:
        return value if self.out is None else with_field(sample, self.out, value)

    def replacements(self, sample: int, key: int) -> Ids:
        return self.children[0].replacements(sample, key)


class MapEach(_MapStage):
    """A function of one sample."""

    def __init__(self, child: Content, fn: Any, field: Any, out: Any, *, random: bool) -> None:
        super().__init__(child, fn, field, out, user=True, keyed=random)
        self.takes_rng = random
        self.is_random |= random

    def _apply(self, samples: Iterable[Any], request: Request, runner: StageRunner) -> Iterable[Any]:
        if self.takes_rng:
            return runner.call_each(
                self, request, self._call_random, zip(samples, self._keys(request).tolist(), strict=True)
            )
        return runner.call_each(self, request, self.fn if self.out is None else self._call, samples)

    def _call(self, sample: Any) -> Any:
        return self._output(sample, self.fn(self._input(sample)))

    def _call_random(self, pair: tuple[Any, int]) -> Any:
        sample, key = pair
        return self._output(sample, self.fn(self._input(sample), np.random.Generator(np.random.PCG64(key))))


class MapMany(_MapStage):
    """A `Transform`."""

    def __init__(self, child: Content, fn: Any, field: Any, out: Any) -> None:
        self.user = not isinstance(fn, BuiltinTransform)
        super().__init__(child, fn, field, out, user=self.user, keyed=self.user or fn._is_random)
        self.is_random |= not self.user and fn._is_random
        self.prefers_processes = not self.user and fn._prefers_processes

    def _apply(self, samples: Iterable[Any], request: Request, runner: StageRunner) -> Iterable[Any]:
        rows, keys = materialize(samples), self._keys(request)
        columns = None if self.out is None else to_columns(rows)
        if columns is not None and self.field in columns.columns:
            inputs = columns.columns[self.field]
        elif self.field is None:
            inputs = rows
        else:
            inputs = list(runner.call_each(self, request, self._input, rows, user=False))

        def call(part: slice) -> Any:
            # A user's transform gets copies: one that fails halfway must not have changed the rows for the retry.
            return self.fn.apply([copy_sample(x) for x in inputs[part]] if self.user else inputs[part], keys[part])

        values: Iterable[Any] = runner.call_batched(self, request, call, user=self.user)
        if self.user and isinstance(values, np.ndarray):
            values = np.array(values)  # it may be a buffer that the transform fills again
        if self.out is None:
            return values
        if columns is not None:
            return Columns(columns.columns | {self.out: values}, len(columns))
        return runner.call_each(
            self, request, lambda pair: self._output(*pair), zip(rows, values, strict=True), user=False
        )


def make_map(child: Content, fn: Any, field: Any, out: Any, *, random: bool) -> Content:
    for option, name in (("field", field), ("out", out)):
        if not isinstance(name, Hashable):
            raise ConfigError(f"{option}={name!r} must name one field; for several, map each, or the whole sample")
    if isinstance(fn, type) and issubclass(fn, Transform):
        raise ConfigError(f"{fn.__name__} is a class; pass an instance: {fn.__name__}(...)")
    # torch modules have an unrelated `apply`, so a callable is a Transform only if it says so by inheritance.
    if (
        isinstance(fn, BuiltinTransform)
        or Transform in type(fn).__mro__
        or (isinstance(fn, Transform) and not callable(fn))
    ):
        return MapMany(child, fn, field, out)
    if not callable(fn):
        raise ConfigError(f"{fn!r:.80} is neither a function nor a Transform, which has `apply(samples, keys)`")
    return MapEach(child, fn, field, out, random=random)
