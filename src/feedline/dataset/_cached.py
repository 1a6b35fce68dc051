"""`cache`: samples that are made once, and read from the disk from then on."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from feedline.dataset._content import Content
from feedline.dataset._form import Form
from feedline.dataset._lengths import Measured, find_holders
from feedline.dataset._request import Request
from feedline.dataset._row_file import KIND, RowFile
from feedline.dataset._row_format import DamagedRow
from feedline.dataset._row_job import RowJob
from feedline.dataset._row_writer import RowWriter
from feedline.dataset._runner import StageRunner
from feedline.dataset._scan import check_pass
from feedline.dataset._scan_cache import code_of, describe_other_code, is_by_other_code
from feedline.errors import SourceError
from feedline.plan._types import Ids
from feedline.storage._cache import entry_name
from feedline.storage._file import File
from feedline.storage._store import NoRoom, local_store
from feedline.storage._versions import check_path

_TOKEN_FIELDS = ("tokens", "input_ids")


def cache_samples(content: Content, cache_key: str | None, backend: str) -> Content:
    check_pass(content, "cache", cache_key, backend)
    key = () if cache_key is None else (cache_key, content.fingerprint(), content.size, *content.version())
    store, name, code = local_store(), entry_name(KIND, key) if key else None, code_of(content)

    def check_files() -> None:
        """Rows from another version of a file must never be kept under the key of this one."""
        for part in key:
            if isinstance(part, File):
                check_path(part)

    writer = RowWriter(RowJob(content), backend, store, name, code, check_files)
    try:
        file = RowFile(store, name, writer.write)
    except NoRoom as error:
        raise SourceError(f"cache() cannot keep its rows: {error}") from None
    if cache_key is not None and (writer.took_other_code or is_by_other_code(file.values or {}, code)):
        warnings.warn(describe_other_code("cache", cache_key), stacklevel=3)
    return Cached(content, file, cache_key)


class Cached(Content):
    """The child still says what the samples are and where they came from, but is not read."""

    label = "reading cached rows"

    def __init__(self, child: Content, file: RowFile, cache_key: str | None) -> None:
        super().__init__(child.size, child)
        self._file, self._cache_key = file, cache_key
        # The counts of stages stay, so that later transforms draw what they would without `cache`.
        self.holds_gil = self.needs_seeds = False

    def fetch(self, request: Request, runner: StageRunner) -> Iterable[Any]:
        if self._file.values is None:
            runner.context.warn(f"uncached {self.number}", self._describe_unreachable("runs the transforms again"))
            return self.children[0].fetch(request, runner)
        samples: Iterable[Any] = runner.call_batched(self, request, lambda rows: self._read(request, rows), user=False)
        return samples

    def _read(self, request: Request, rows: slice) -> list[Any]:
        try:
            return self._file.read(request.ids[rows], request.wanted)
        except DamagedRow:
            self._file.discard()
            raise SourceError(
                f"the rows that cache() kept in {self._file.path} are damaged, and will not be used again; "
                "start again to make them anew, and check that disk"
            ) from None

    def _describe_unreachable(self, effect: str) -> str:
        return (
            f"this process cannot reach the rows that cache() kept in {self._file.path}, so it {effect}; "
            "for workers on other machines, put FEEDLINE_CACHE in a folder that all of them mount"
        )

    def lengths(self, field: str | None) -> Ids | None:
        if self._file.values is None:
            raise SourceError(self._describe_unreachable("lacks their lengths"))
        lengths = self._usual_lengths() if field is None else self._file.lengths().get(field)
        return self.children[0].lengths(field) if lengths is None else lengths

    def _usual_lengths(self) -> Ids | None:
        """What a token budget counts. `measure` has the last word, unless a later `map` may have changed the tokens."""
        child, known = self.children[0], self._file.lengths()
        if all(isinstance(holder, Measured) for holder in find_holders(child)):
            return None
        for field in _TOKEN_FIELDS:
            if field in known:
                return known[field]
        if not known or any(isinstance(node, Measured) for node in child.walk()):
            return None
        first, *others = known.values()
        return first if all(np.array_equal(first, other) for other in others) else None

    def form(self) -> Form:
        return self.children[0].form()

    def stored_fields(self, ids: Ids) -> list[frozenset[Any]] | None:
        return self.children[0].stored_fields(ids)

    def version(self) -> list[Any]:
        """A new key means other rows, so what later passes have cached goes with it."""
        return [*super().version(), *(() if self._cache_key is None else ("cache", self._cache_key))]

    def is_remote(self) -> bool:
        return False

    def read_ahead(self, ids: Ids) -> None:
        """Nothing below is read."""

    def replacements(self, sample: int, key: int) -> Ids:
        return self.children[0].replacements(sample, key)
