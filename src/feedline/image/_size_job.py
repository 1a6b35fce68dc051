"""The pass that measures the pictures in one field."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from feedline.dataset._columns import materialize
from feedline.dataset._content import Content
from feedline.dataset._lengths import resolve_ids
from feedline.dataset._protocols import FilePart
from feedline.dataset._read import Read
from feedline.dataset._request import Projection, Request
from feedline.dataset._runner import StageRunner
from feedline.dataset._scan_job import PassJob, ScanJob
from feedline.errors import ConfigError, SampleError
from feedline.image._batch import Size
from feedline.image._file_parts import measure_parts
from feedline.image._headers import measure_image
from feedline.image._inputs import is_image_list
from feedline.image._joint import get_field
from feedline.image._named_files import get_path
from feedline.plan._types import Ids

UNREADABLE = (0, 0)
NAMES_A_FILE = (-1, -1)  # whose version is no part of the dataset's, so its size must not be kept under that


def fetch_values(content: Content, field: Any, request: Request, runner: StageRunner) -> Iterator[Any]:
    """Each sample's value in `field`, or the `SampleError` that says why it has none."""
    if isinstance(field, str):
        request = request._replace(wanted=Projection([field, field.partition(".")[0]]))
    try:
        samples = materialize(content.fetch(request, runner))
    except SampleError as error:
        if len(request.ids) == 1:
            yield error
        else:
            for row in range(len(request.ids)):
                yield from fetch_values(content, field, request.take(slice(row, row + 1)), runner)
        return
    for row, sample in enumerate(samples):
        try:
            yield sample if field is None else get_field(sample, field)
        except SampleError:
            yield SampleError(f"{content.describe(int(request.ids[row]))} has no field {field!r}")


class SizeStage(Content):
    """Each sample is a size, `NAMES_A_FILE`, or the `SampleError` that says why it has neither."""

    label = "measuring pictures"

    def __init__(self, child: Content, field: Any, orient: bool) -> None:
        super().__init__(child.size, child)
        self._field, self._orient = field, orient

    def fetch(self, request: Request, runner: StageRunner) -> Iterable[Any]:
        sizes: list[Any] = measure_parts(self._find_parts(request.ids), self._orient)
        if rest := [row for row, size in enumerate(sizes) if size is None]:
            values = fetch_values(self.children[0], self._field, request.take(np.array(rest)), runner)
            for row, value in zip(rest, values, strict=True):
                runner.context.mark(self.number, sample := int(request.ids[row]))
                sizes[row] = value if isinstance(value, SampleError) else self._measure(value, sample)
        return sizes

    def _find_parts(self, ids: Ids) -> list[FilePart | None]:
        [(holder, inner, _)] = resolve_ids(self.children[0], ids, ids)
        parts = holder._hooks._file_parts_(holder.source, inner, self._field) if isinstance(holder, Read) else None
        return [None] * len(ids) if parts is None else parts

    def _measure(self, value: Any, sample: int) -> Size | SampleError:
        if get_path(value) is not None:
            return NAMES_A_FILE
        if is_image_list(value):
            raise ConfigError(
                f"{self.describe(sample)} has a list of pictures, and sizes gives one size for each sample; "
                "for a size for each picture, call fl.image.sizes(pictures) inside a map"
            )
        try:
            return measure_image(value, self._orient)
        except SampleError as error:
            return SampleError(f"{self.describe(sample)}: {error}")

    def read_ahead(self, ids: Ids) -> None:
        """Only for the samples that will be read whole."""
        if len(rest := ids[np.array([part is None for part in self._find_parts(ids)])]):
            self.children[0].read_ahead(rest)


class SizeJob(ScanJob):
    """A task gives a row for each id. `content` is one node, or a subset of one."""

    effect_of_draws = "the pictures that are loaded may have other sizes"

    def __init__(self, content: Content, field: Any, orient: bool) -> None:
        PassJob.__init__(self, SizeStage(content, field, orient), "sizes")
        self.fn, self.filters = int, False  # no function of the user's, whose changes the cache would warn of

    def _result(self, ids: Ids, values: list[Any]) -> Ids:
        return np.array([UNREADABLE if isinstance(value, SampleError) else value for value in values], np.int64)
