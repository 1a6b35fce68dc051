"""WebDataset shards as `datasets` gives them: every sample has every field."""

from collections.abc import Container
from typing import Any

import numpy as np

from feedline.dataset._columns import Columns, to_columns
from feedline.dataset._form import LISTED, Form
from feedline.plan._types import Ids
from feedline.sources._huggingface._builder import Split
from feedline.sources._tar import TarSource
from feedline.sources._wrapper import SourceWrapper
from feedline.storage._file import File


class HfTarSource(SourceWrapper):
    _inner: TarSource

    def __init__(self, files: list[File], split: Split, *, raw: bool) -> None:
        super().__init__(TarSource(files, fill=True, decode="webdataset" if raw else "common"))
        self._raw = raw
        self.names = [*self._inner.field_names, *(["__url__"] if raw else [])]
        self._media = split.media
        self.fingerprint = self._inner.fingerprint

    def read(self, ids: Ids, wanted: Container[Any] | None = None) -> Columns:
        rows = to_columns(self._inner.read(ids, wanted))
        assert rows is not None
        if not self._raw:
            return rows
        columns = rows._by_name
        for name, values in columns.items():
            cells = zip(columns["__key__"], values, strict=True)
            columns[name] = [as_raw(key, name, value, self._media) for key, value in cells]
        return Columns._of(columns | {"__url__": [self._locate_(index)[0] for index in ids.tolist()]}, len(ids))

    def _form_(self) -> Form:
        return dict.fromkeys(self.names, LISTED) if self._raw else self._inner._form_()


def as_raw(key: str, name: str, value: Any, media: Container[str]) -> Any:
    """A member's value as `datasets` gives it. `media` are the suffixes of images, sounds and such."""
    if value is not None and name.rpartition(".")[2].lower() in media:
        return {"bytes": value, "path": f"{key}.{name}"}
    if isinstance(value, dict):
        return {name: part.tolist() if isinstance(part, np.ndarray) else part for name, part in value.items()}
    if isinstance(value, list):
        return [part.tolist() if isinstance(part, np.ndarray) else part for part in value]
    return value.tolist() if isinstance(value, np.ndarray) else value
