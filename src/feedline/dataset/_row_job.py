"""The work of `cache`'s pass: samples are made, encoded and measured, a few megabytes at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from feedline.dataset._content import Content
from feedline.dataset._request import Request
from feedline.dataset._row_format import encode_row
from feedline.dataset._runner import StageRunner
from feedline.dataset._scan_job import PassJob
from feedline.dataset._tree import is_tensor
from feedline.plan._types import Ids

Field: TypeAlias = str | int | None  # `None` is a sample that is itself a sequence

NO_SEQUENCE = -1  # the length of `None`

_TASK_BYTES = 4 << 20
_FIRST_TASK, _LARGEST_TASK = 32, 4096  # samples


class RowTable(NamedTuple):
    """The sizes of consecutive rows in bytes, and their lengths in each field that has one in all of them."""

    sizes: Ids
    lengths: dict[Field, Ids]


def join_tables(tables: Sequence[RowTable]) -> RowTable:
    fields = [field for field in tables[0].lengths if all(field in table.lengths for table in tables)]
    lengths = {field: np.concatenate([table.lengths[field] for table in tables]) for field in fields}
    return RowTable(np.concatenate([table.sizes for table in tables]), lengths)


class _Encode(Content):
    label = "cache"

    def fetch(self, request: Request, runner: StageRunner) -> Iterable[Any]:
        return runner.call_each(self, request, _encode, self.children[0].fetch(request, runner), user=False)


def _encode(sample: Any) -> tuple[bytes, dict[Field, int]]:
    fields: Iterable[tuple[Any, Any]]
    if type(sample) is dict:
        fields = ((name, value) for name, value in sample.items() if type(name) in (str, int))
    else:
        fields = enumerate(sample) if type(sample) is tuple else [(None, sample)]
    return encode_row(sample), {name: length for name, value in fields if (length := _length(value)) is not None}


def _length(value: Any) -> int | None:
    if isinstance(value, list | tuple) or ((isinstance(value, np.ndarray) or is_tensor(value)) and value.ndim):
        return len(value)
    return NO_SEQUENCE if value is None else None


class RowJob(PassJob[tuple[bytes, RowTable]]):
    """A task gives its rows end to end. Its size follows that of the last rows, which bounds the memory in flight."""

    effect_of_draws = "every epoch gets the same draws"

    def __init__(self, content: Content) -> None:
        super().__init__(_Encode(content.size, content), "cache")
        self._task_rows = _FIRST_TASK

    def tasks(self, chunk: int) -> Iterator[range]:
        rest = self.span(chunk)
        while task := rest[: self._task_rows]:
            yield task
            rest = rest[len(task) :]

    def _result(self, ids: Ids, values: list[Any]) -> tuple[bytes, RowTable]:
        rows, lengths = zip(*values, strict=True)
        fields = [field for field in lengths[0] if all(field in each for each in lengths)]
        by_field = {field: np.array([each[field] for each in lengths], np.int64) for field in fields}
        return b"".join(rows), RowTable(np.array(list(map(len, rows)), np.int64), by_field)

    def receive(self, result: tuple[bytes, RowTable]) -> tuple[bytes, RowTable]:
        data, table = result
        self._task_rows = min(_TASK_BYTES * len(table.sizes) // len(data) + 1, _LARGEST_TASK)
        return result
