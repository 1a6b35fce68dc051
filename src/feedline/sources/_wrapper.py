"""A source that changes the columns of another, and leaves its rows where they are."""

from collections.abc import Sequence
from typing import Any

from feedline.dataset._form import Form
from feedline.dataset._protocols import FilePart, Layout, Source
from feedline.plan._types import Ids


class SourceWrapper(Source):
    releases_gil = True

    def __init__(self, inner: Any) -> None:
        self._inner: Source = inner

    def __len__(self) -> int:
        return len(self._inner)

    def describe(self, index: int) -> str | None:
        return self._inner.describe(index)

    def read_ahead(self, ids: Ids) -> None:
        self._inner.read_ahead(ids)

    def _locate_(self, index: int) -> tuple[str | None, int]:
        return self._inner._locate_(index)

    def _layout_(self) -> Layout | None:
        return self._inner._layout_()

    def _lengths_(self, field: str | None) -> Ids | None:
        return self._inner._lengths_(field)

    def _is_remote_(self) -> bool:
        return self._inner._is_remote_()

    def _form_(self) -> Form:
        return self._inner._form_()

    def _file_parts_(self, ids: Ids, field: Any) -> list[FilePart | None] | None:
        return self._inner._file_parts_(ids, field)

    def _version_(self) -> Sequence[Any] | None:
        return self._inner._version_()
