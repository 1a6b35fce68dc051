"""A folder whose files a sample names and does not hold, since a decoder may need only a small part of each."""

from collections.abc import Container
from typing import Any

import numpy as np

from feedline.dataset._columns import Columns
from feedline.dataset._protocols import Source
from feedline.plan._types import Ids
from feedline.sources._folders import Listing
from feedline.storage._file import File
from feedline.storage._media import ListedUrl
from feedline.storage._read import read_ahead

# A file up to this size is fetched whole ahead of need. Of a larger one, a sample needs only a small part.
_READ_AHEAD_BYTES = 2**23


def read_small_ahead(files: list[File], *, exact: bool = False) -> None:
    files = [file for file in files if file.size <= _READ_AHEAD_BYTES]
    sizes = np.array([file.size for file in files], np.int64)
    read_ahead(files, np.arange(len(files)), np.zeros_like(sizes), sizes, exact=exact)


class PathSource(Source):
    releases_gil = True
    field: str  # for each file's path or URL

    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self.classes, self.fingerprint = listing.classes, listing.fingerprint

    def __len__(self) -> int:
        return len(self.listing)

    def read(self, ids: Ids, wanted: Container[Any] | None = None) -> Columns:
        listing = self.listing
        columns: dict[str, Any] = {}
        if wanted is None or self.field in wanted:
            columns[self.field] = list(map(ListedUrl.of, listing.files(ids))) if listing.remote else listing.urls(ids)
        if (labels := listing.labels(ids)) is not None:
            columns["label"] = labels
        if wanted is None or "path" in wanted:
            columns["path"] = listing.names(ids)
        return Columns._of(columns, len(ids))

    def describe(self, index: int) -> str:
        return self.listing.describe(index)

    def _locate_(self, index: int) -> tuple[str | None, int]:
        return self.describe(index), 0

    def _version_(self) -> list[Any]:
        return self.listing.version

    def _is_remote_(self) -> bool:
        return self.listing.remote

    def read_ahead(self, ids: Ids) -> None:
        read_small_ahead(self.listing.files(ids))
