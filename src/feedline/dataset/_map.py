"""`map` and `random_map`."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from feedline.dataset._columns import Columns, materialize, to_columns
from feedline.dataset._content import Content
from feedline.dataset._form import Form, field_form
from feedline.dataset._ownership import own_result
from feedline.dataset._protocols import Transform, declared_random, declares, inherits
from feedline.dataset._request import Request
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
    def __init__(self, child: Content, fn: Any, field: Any, out: Any, *, pure: bool, keyed: bool) -> None:
        super().__init__(child.size, child)
        self.fn, self.field, self.out = fn, field, field if out is None else out
        self.label = f"transform `{name_of(fn)}`"
        self.user_stages += not pure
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

    def form(self) -> Form:
        form = self.children[0].form()
        return form | {self.out: None} if isinstance(form, dict) and self.out is not None else None

    def stored_fields(self, ids: Ids) -> list[frozenset[Any]] | None:
        fields = None if self.out is None else self.children[0].stored_fields(ids)
        return fields and [names | {self.out} for names in fields]

    def replacements(self, sample: int, key: int) -> Ids:
        return self.children[0].replacements(sample, key)


class MapEach(_MapStage):
    """A function of one sample."""

    def __init__(self, child: Content, fn: Any, field: Any, out: Any, *, random: bool) -> None:
        super().__init__(child, fn, field, out, pure=False, keyed=random)
        self.holds_gil = self.chunks_hold_gil = self.needs_seeds = True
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

    def __init__(self, child: Content, fn: Any, field: Any, out: Any, *, in_random_map: bool) -> None:
        random, releases_gil = declared_random(fn), declares(fn, "releases_gil")
        self.may_use_keys = random is None
        self._pure = declares(fn, "_pure_")
        super().__init__(child, fn, field, out, pure=self._pure, keyed=random is not False)
        self._seeded = not (self._pure or releases_gil)
        self.holds_gil |= not releases_gil
        self.chunks_hold_gil |= not (releases_gil or declares(fn, "_chunks_suit_threads_"))
        self.needs_seeds |= self._seeded
        self.is_random |= in_random_map if random is None else random

    def form(self) -> Form:
        form = super().form()
        if not inherits(self.fn, Transform):
            return form
        given = self.children[0].form()
        result: Form = self.fn._result_form_(given if self.field is None else field_form(given, self.field))
        if result is None or self.out is None:
            return form if result is None else result
        return (form if isinstance(form, dict) else {}) | {self.out: result}

    def _apply(self, samples: Iterable[Any], request: Request, runner: StageRunner) -> Iterable[Any]:
        rows, keys = materialize(samples), self._keys(request)
        columns = None if self.out is None else to_columns(rows)
        if columns is not None and self.field in columns._by_name:
            inputs = columns._by_name[self.field]
        elif self.field is None:
            inputs = rows
        else:
            inputs = list(runner.call_each(self, request, self._input, rows, user=False))

        def call(part: slice) -> Any:
            # A transform gets copies: one that fails halfway must not have changed the rows for the retry.
            given = inputs[part] if self._pure else [copy_sample(x) for x in inputs[part]]
            return own_result(lambda: self.fn.apply(given, keys[part]))

        values: Iterable[Any] = runner.call_batched(self, request, call, user=self._seeded)
        if self.out is None:
            return values
        if columns is not None:
            return Columns._of(columns._by_name | {self.out: values}, len(columns))
        return runner.call_each(
            self, request, lambda pair: self._output(*pair), zip(rows, values, strict=True), user=False
        )


def make_map(child: Content, fn: Any, field: Any, out: Any, *, random: bool) -> Content:
    for option, name in (("field", field), ("out", out)):
        if not isinstance(name, Hashable):
            raise ConfigError(f"{option}={name!r} must name one field; for several, map each, or the whole sample")
    if isinstance(fn, type) and issubclass(fn, Transform):  # type: ignore[misc]
        raise ConfigError(f"{fn.__name__} is a class; pass an instance: {fn.__name__}(...)")
    # torch modules have an unrelated `apply`, so a callable is a Transform only if it says so by inheritance.
    if inherits(fn, Transform) or (isinstance(fn, Transform) and not callable(fn)):
        return MapMany(child, fn, field, out, in_random_map=random)
    if not callable(fn):
        raise ConfigError(f"{fn!r:.80} is neither a function nor a Transform, which has `apply(samples, keys)`")
    return MapEach(child, fn, field, out, random=random)
